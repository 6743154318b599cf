"""Runs under the backend that the environment names, and saves the reports for `test_backends`."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

if "--without-tensorflow" in sys.argv:
    sys.modules["tensorflow"] = None  # Keras imports it where it can, whatever the backend.

from benchmarks import monitor_workloads as w
from tests.monitor import sources
from tests.monitor.helpers import fit, fit_starved, watch_starved
from tfthroughput import ThroughputMonitor
from tfthroughput._monitor import frameworks


def weights(*callbacks):
    w.keras.utils.set_random_seed(3)
    model, x = w.model_of(w.keras.layers.Dropout(0.3)), np.random.rand(100, 8).astype("float32")
    model.fit(
        x, x[:, :1], epochs=2, shuffle=w.BACKEND != "torch", callbacks=list(callbacks), verbose=0
    )
    return [array.tolist() for array in model.get_weights()]


def waits_for_the_device(model, steps):
    with mock.patch.object(frameworks, "read_result") as read_result:
        fit(model, w.generator(0), steps)
    return read_result.call_count


def main(folder):
    model = w.sleeping_model(0.005)
    grouped = w.sleeping_model(0.005, steps_per_execution=3)
    slow = w.keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: time.sleep(0.03))
    traced = ThroughputMonitor(log_dir=folder / "traced", profile_steps=(2, 4), verbose=0)
    reports = {
        "healthy": fit(model, w.Indexed(0, 10), epochs=2, validation_data=(w.X, w.Y)),
        "callback": fit(model, w.generator(0), 8, callbacks=[slow]),
        "watch": watch_starved(sources.generator, sources.SLOW, lambda b: model.train_on_batch(*b)),
        "traced": fit(model, w.generator(0), 8, monitor=traced),
    }
    for name, (runner, source, method) in {
        "starved": (model, sources.generator, "fit"),
        "grouped": (grouped, sources.Indexed, "fit"),
        "evaluate": (model, sources.Indexed, "evaluate"),
        "predict": (model, sources.Indexed, "predict"),
    }.items():
        reports[name], reports[f"{name}-last"] = fit_starved(runner, source, sources.SLOW, method)
    for name, report in reports.items():
        report.save(folder / name)
    monitor = ThroughputMonitor(verbose=0)
    (folder / "weights.json").write_text(json.dumps([weights(), weights(monitor)]))
    if w.LEGACY:
        (folder / "waits").write_text(str(waits_for_the_device(w.model_of(), 300)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
