"""What the monitor reads on real time. These checks need a quiet machine, so they are not tests.

    python -m pytest benchmarks/monitor_timed.py

The model sleeps, and the card is the fake driver.
"""

import itertools
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from tests.cases.detector import detector_batches
from tests.cases.test_python_loaders import PoseFrames, image_model, photos
from tests.gpu.fake_driver import GIB, card, fake_driver  # noqa: F401
from tests.monitor.helpers import FRACTIONS, finish, fit, problems, start, top_line, watched
from tests.monitor.test_distribute import RUNS, two_hosts
from tests.monitor.test_logs import logged, traced_step_ms
from tfthroughput import Report, to_tf_dataset
from tfthroughput._diagnosis import diagnose, find_straggler
from tfthroughput._diagnosis.thresholds import Thresholds
from tfthroughput._monitor import session

SOURCES = {
    "generator": w.generator,
    "pydataset": lambda seconds: w.Indexed(seconds, 100),
    "tf.data": w.dataset,
}


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.03)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_slow_source_is_input_bound(model, kind):
    report = fit(model, SOURCES[kind](0.12), 10)
    assert (report.verdict, report.steps) == ("input-bound", 10)
    assert 0.5 < report.data_wait_fraction < 0.8
    assert sum(getattr(report, name) for name in FRACTIONS) == pytest.approx(1)
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)
    assert report.warmup_s >= 0.03


@pytest.mark.parametrize("kind", SOURCES)
def test_a_slow_source_that_keeps_up_is_not_blamed(model, kind):
    report = fit(model, SOURCES[kind](0.01), 20)
    assert (report.verdict, problems(report)) == ("compute-bound", {})


@pytest.mark.parametrize(("source_s", "least", "most"), [(0.015, 0, 0.15), (0.09, 0.35, 0.7)])
def test_several_steps_per_execution_lose_only_the_time_that_the_model_is_idle(
    source_s, least, most
):
    report = fit(w.sleeping_model(0.03, steps_per_execution=4), w.generator(source_s), 24)
    assert report.steps == 24
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)
    assert least <= report.data_wait_fraction < most


def test_a_pure_python_source_is_not_mistaken_for_compute(model):
    report = fit(model, w.generator(0.07, w.spin), 30)
    assert report.verdict == "input-bound"
    assert report.source_cpu_fraction > 0.7


def test_validation_is_kept_apart_and_named_when_it_takes_over(model):
    report = fit(model, w.generator(0), 8, validation_data=w.Indexed(0.15, 7))
    assert (report.verdict, report.steps) == ("validation-bound", 8)
    assert report.validation_s > 0.15 * 6
    assert report.step_ms < 100
    assert "Validation waits for data" in report.next_step
    assert report.hot_lines[0]["source"] == "self.work(self.seconds)"


def test_small_steps(monkeypatch):
    # On a busy machine even the smallest step can take some milliseconds.
    limits = Thresholds(small_call_s=0.02, noise_s=0.02)
    monkeypatch.setattr(session, "diagnose", lambda run: diagnose(run, limits))
    report = fit(w.model_of(), w.generator(0), 100)
    assert (report.verdict, "small-steps" in problems(report)) == ("overhead-bound", True)
    assert "small-steps" not in problems(fit(w.sleeping_model(0.025), w.generator(0), 8))


def as_dataset(generator, is_prefetch_injected):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = is_prefetch_injected
    signature = (tf.TensorSpec((32, 8)), tf.TensorSpec((32, 1)))
    data = tf.data.Dataset.from_generator(generator, output_signature=signature)
    return data.with_options(options)


@pytest.mark.parametrize("injected", [False, True])
def test_a_missing_prefetch_matters_only_if_tf_data_does_not_add_it(model, injected):
    report = fit(model, as_dataset(lambda: w.generator(0.02), injected), 20)
    assert ("no-prefetch" in problems(report)) != injected
    assert (report.data_wait_fraction > 0.2) != injected


def test_a_converted_source_that_is_still_slow_is_not_told_to_prefetch(model):
    report = fit(model, to_tf_dataset(w.generator(0.06), workers=0), 20)
    assert (report.verdict, problems(report)) == ("input-bound", {})


def test_a_leak_and_a_source_that_gets_slower(model):
    def source(kept):
        for step in itertools.count():
            kept.append(np.ones(8 * 2**20, "uint8"))
            time.sleep(0.03 + 0.0015 * step)
            yield w.X, w.Y

    # With a prefetch, a slow warm-up would fill a buffer and hide how the first steps were fed.
    found = problems(fit(model, as_dataset(lambda: source([]), False), 28, epochs=2))
    assert "host-memory-growing" in found
    assert found["slowing-down"].endswith("The growth is in data wait.")


def test_lines_are_weighted_by_time_and_other_threads_are_not_blamed(model):
    def source():
        while True:
            time.sleep(0.025)  # Read.
            time.sleep(0.075)  # Decode.
            yield w.X, w.Y

    def bystander():
        while not done.is_set():
            time.sleep(0.01)

    done = threading.Event()
    threading.Thread(target=bystander).start()
    try:
        report = fit(model, source(), 22)
    finally:
        done.set()
    decode, read = report.hot_lines[:2]
    assert (decode["file"], decode["line"]) == (__file__, source.__code__.co_firstlineno + 3)
    assert (decode["share"], read["share"]) == pytest.approx((0.75, 0.25), abs=0.2)
    assert read["source"] == "time.sleep(0.025)  # Read."
    assert report.source_cpu_fraction < 0.25
    assert report.source_memory_bytes is None


def test_a_brief_release_of_the_gil_does_not_draw_the_blame():
    def source():
        while True:
            for _ in range(20):
                sum(n * n for n in range(30_000))
                time.sleep(0)
            yield w.X

    report = watched(source(), lambda batch: None, 25)
    assert top_line(report).startswith("sum(")
    assert report.source_cpu_fraction > 0.75


DESKTOP = {"utilization": 1, "used": GIB // 8, "processes": {}}


def watch_trainer(driver, state):
    """What `tfthroughput run` says of a program whose start puts the card in `state(its id)`."""
    driver.set(card(**DESKTOP))
    command = [sys.executable, "-m", "tfthroughput", "run", "--", "sh", "-c", "echo $$; sleep 3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ, text=True, **pipes) as process:
        driver.set(card(**DESKTOP | state(int(process.stdout.readline()))))
        _, report = process.communicate(timeout=60)
    assert process.returncode == 0
    return " ".join(report.split())


def test_darknet_keeps_the_gpu_busy_whatever_task_manager_shows(fake_driver):  # noqa: F811
    report = watch_trainer(
        fake_driver, lambda pid: {"utilization": 85, "used": 5 * GIB, "processes": {pid: 5 * GIB}}
    )
    assert "Nothing is wrong" in report
    assert "85% busy" in report


def test_a_loop_that_takes_turns_with_its_source_is_told_to_prefetch():
    report = watched(w.generator(0.06), lambda batch: time.sleep(0.03), 8)
    assert 0.5 < report.data_wait_fraction < 0.8
    assert list(problems(report)) == ["no-prefetch"]


def test_a_trace_has_the_steps_true_length(model, tmp_path):
    fit(model, w.generator(0), 20, monitor=logged(tmp_path, profile_steps=(5, 12)))
    assert 30 < traced_step_ms(tmp_path) < 200


def test_colour_jitter_is_cpu_work_on_two_lines(tmp_path):
    paths, model = photos(tmp_path, (416, 416), 6), image_model()
    plain = fit(model, detector_batches(list(paths), 3), 14)
    assert ["hsv" in line["source"] for line in plain.hot_lines[:2]] == [True, True]
    assert plain.source_cpu_fraction > 0.7
    assert "to_tf_dataset(" in plain.next_step
    converted = fit(model, to_tf_dataset(detector_batches(list(paths), 3), workers=2), 24)
    assert converted.converter["busy_fraction"] > 0.3


def test_decoding_is_cpu_work_and_the_disk_is_not(tmp_path):
    paths = photos(tmp_path, (1920, 1080), 2)
    internal = watched(PoseFrames(paths, lambda: 0).next_batch, lambda batch: None, 16)
    external = watched(PoseFrames(paths, lambda: 0.5).next_batch, lambda batch: None, 5)
    assert external.source_cpu_fraction < 0.5 < 0.8 < internal.source_cpu_fraction


@pytest.mark.parametrize("legacy", "01")
def test_the_verdicts_under_a_mirrored_strategy(tmp_path, legacy):
    finish(start(RUNS, "mirrored", tmp_path, TF_USE_LEGACY_KERAS=legacy, SLOW_SOURCE_S="0.25"))
    for name in ("starved-1", "starved-2" if legacy == "1" else "watch"):
        assert Report.load(tmp_path / name).verdict == "input-bound", name
    healthy = Report.load(tmp_path / "healthy")
    assert (healthy.verdict, problems(healthy)) == ("compute-bound", {})


@pytest.mark.parametrize(("legacy", "loop"), [("0", "watch"), ("1", "fit")])
def test_the_host_with_the_slow_source_is_the_late_one(tmp_path, legacy, loop):
    two_hosts(tmp_path, TF_USE_LEGACY_KERAS=legacy, SLOW_SOURCE_S="0.25")
    fed, starved = (Report.load(tmp_path / loop / f"worker-{n}") for n in (0, 1))
    assert (fed.verdict, starved.verdict) == ("compute-bound", "input-bound")
    assert "other hosts" in fed.next_step
    assert find_straggler([fed, starved]).host == "worker-1"


OTHER_BACKEND = """
import time
from benchmarks import monitor_workloads as w
from tests.monitor.helpers import fit, problems

model = w.sleeping_model(0.025)
for starved in (
    fit(model, w.generator(0.1), 10),
    fit(w.sleeping_model(0.025, steps_per_execution=3), w.Indexed(0.1, 14)),
):
    assert 0.45 < starved.data_wait_fraction < 0.85, starved
healthy = fit(model, w.Indexed(0, 10), epochs=2, validation_data=(w.X, w.Y))
assert (healthy.verdict, problems(healthy)) == ("compute-bound", {}), healthy
slow = w.keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: time.sleep(0.05))
assert "Lambda" in problems(fit(model, w.generator(0), 8, callbacks=[slow]))["slow-callback"]
"""


@pytest.mark.parametrize(
    "setting", [{"KERAS_BACKEND": "jax"}, {"KERAS_BACKEND": "torch"}, {"TF_USE_LEGACY_KERAS": "1"}]
)
def test_the_verdicts_on_other_backends(setting):
    subprocess.run([sys.executable, "-c", OTHER_BACKEND], env=os.environ | setting, check=True)
