"""Three well-known slow loaders, written anew at a small size, and the answers that they need.

The model is a layer that sleeps, and the card is the fake driver.
"""

import re
import time

import numpy as np
import pytest
from PIL import Image

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.gpu.fake_driver import CALLER, GIB, card
from tests.monitor.helpers import codes, fit, top_line, watched
from tfthroughput import ThroughputMonitor, explain, to_tf_dataset
from tfthroughput._gpu import frameworks
from tfthroughput._monitor import session
from tfthroughput._util import machine

IDLE_AND_FULL = card(utilization=2, used=23 * GIB, processes={CALLER: 23 * GIB})


def photos(folder, size, count):
    rng = np.random.default_rng(0)
    paths = [str(folder / f"{n}.jpg") for n in range(count)]
    for path in paths:
        Image.fromarray(rng.integers(0, 255, (size[1], size[0], 3), "uint8")).save(path)
    return paths


def image_model(channels=3):
    layers = keras.layers.GlobalAveragePooling2D(), w.Sleep(0.01)
    return w.model_of(*layers, shape=(None, None, channels))


# keras-yolo3: two colour conversions in an augmenting generator.


def test_colour_jitter_in_a_generator(tmp_path, on_gpu):
    pytest.importorskip("matplotlib")
    from tests.cases.detector import detector_batches

    on_gpu.set(IDLE_AND_FULL)
    paths, model = photos(tmp_path, (416, 416), 6), image_model()
    plain = fit(model, detector_batches(list(paths), 3), 14)
    assert plain.verdict == "input-bound"
    assert {line["source"] for line in plain.hot_lines[:2]} == {
        "shades = rgb_to_hsv(pixels)",
        "images.append(hsv_to_rgb(shades))",
    }
    assert plain.source_cpu_fraction > 0.7
    assert "to_tf_dataset()" in plain.next_step or machine.usable_cores() == 1

    plan = explain(detector_batches(list(paths), 3))
    assert plan.strategy == "rewritten", plan.reason
    converted = fit(model, to_tf_dataset(detector_batches(list(paths), 3), workers=2), 24)
    assert (converted.converter["strategy"], converted.converter["workers"]) == ("rewritten", 2)
    assert converted.converter["busy_fraction"] > 0.3
    assert "hsv" in top_line(converted)


# Mask R-CNN: masks are built at the size of the raw photo, and then scaled down.


def instance_batches(declared_size, objects):
    from scipy.ndimage import zoom

    while True:
        masks = np.ones((*declared_size, objects), "float64")
        scale = 128 / declared_size[0]
        small = zoom(masks, (scale, scale, 1), order=2)
        del masks
        yield small[None].astype("float32"), np.zeros((1, 1), "float32")


def test_masks_at_the_size_of_the_raw_photo(on_gpu, monkeypatch, capsys):
    pytest.importorskip("scipy")
    on_gpu.set(IDLE_AND_FULL)
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 200 * 10**6)  # To scale.
    monkeypatch.setattr(session, "FIRST_REPORT_S", 0.1)
    printed = []
    listener = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: printed.append(capsys.readouterr().out)
    )
    batches = instance_batches((2000, 2000), 4)
    report = fit(image_model(4), batches, 6, callbacks=[listener], monitor=ThroughputMonitor())
    assert re.search(r"Input-bound.*\n.*zoom\(masks", "".join(printed))  # Before the last step.
    assert top_line(report).startswith("small = zoom(")
    assert report.source_memory_bytes > 100 * report.batch_bytes
    assert "The GPU works" in str(report)
    assert "More workers would exhaust RAM" in report.next_step
    assert "Full is not busy" in codes(report)["gpu-memory-reserved"]


# DeepLabCut: full-size frames, a shape for every batch, and no Keras loop.


class PoseFrames:
    def __init__(self, paths, disk_s):
        self.paths, self.disk_s, self.cursor = paths, disk_s, 0

    def next_batch(self):
        self.cursor += 1
        time.sleep(self.disk_s)  # The disk.
        frame = Image.open(self.paths[self.cursor % len(self.paths)]).convert("RGB")
        frame = frame.resize((900 + self.cursor, 500), Image.Resampling.LANCZOS)
        return {"inputs": np.asarray(frame)[None], "targets": np.zeros((1, 4))}


def test_decoding_is_told_from_the_disk_in_a_loop_without_keras(tmp_path, on_gpu, monkeypatch):
    on_gpu.set(IDLE_AND_FULL)
    tensors = {0: frameworks.Allocation(0, 2 * 10**9, 2 * 10**9)}
    monkeypatch.setattr(frameworks, "allocations", lambda: tensors)
    paths = photos(tmp_path, (1920, 1080), 2)
    internal, external = (
        watched(PoseFrames(paths, disk_s).next_batch, lambda batch: time.sleep(0.01), steps)
        for disk_s, steps in ((0, 16), (0.5, 5))
    )
    assert internal.verdict == external.verdict == "input-bound"
    assert internal.source_cpu_fraction > 0.8
    assert top_line(internal).startswith("frame = ")
    assert external.source_cpu_fraction < 0.5
    assert top_line(external).endswith("# The disk.")
    assert "retracing" not in codes(internal)
    assert "of which tensors use 2.0 GB" in codes(internal)["gpu-memory-reserved"]
