import copy
import gc
import importlib
import os
import re
import sys
import threading
import time
import types

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.monitor import sources
from tests.monitor.helpers import FRACTIONS, fit, fit_starved
from tfthroughput import Loader, ThroughputMonitor
from tfthroughput._diagnosis import judge
from tfthroughput._diagnosis.thresholds import Thresholds
from tfthroughput._monitor import attachment, outputs, sampler, step_statistics
from tfthroughput._util import versions

SOURCES = {"generator": sources.generator, "pydataset": sources.Indexed, "tf.data": sources.dataset}


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.01)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_slow_source_is_input_bound(model, kind):
    report, last = fit_starved(model, SOURCES[kind], sources.SLOW)
    assert last.steps == 32
    assert sum(getattr(report, name) for name in FRACTIONS) == pytest.approx(1)
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)
    assert report.warmup_s >= 0.01
    # The model's own Python function is not the source. Keras 2 runs the two in one graph.
    if kind != "tf.data" or not versions.is_keras_2(model):
        assert w.__file__ not in {line["file"] for line in report.hot_lines}


def test_arrays_with_a_short_last_batch_are_counted_exactly(model):
    x = np.ones((32 * 9 + 5, 8), "float32")
    report = fit(model, x, y=x[:, :1], epochs=2, validation_data=(w.X, w.Y))
    assert (report.steps, report.batch_bytes) == (20, 32 * 9 * 4)
    assert report.validation_s >= 2 * 0.01


def test_a_slow_source_is_seen_inside_a_call_with_several_steps():
    model = w.sleeping_model(0.005, steps_per_execution=2)
    report, last = fit_starved(model, sources.generator, sources.SLOW)
    assert last.steps == 32
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_evaluate_and_predict_are_measured(model, method, tmp_path):
    _, last = fit_starved(model, sources.Indexed, sources.SLOW, method, log_dir=tmp_path)
    assert (last.mode, last.steps) == (method, 32)
    assert [path.parent.name for path in tmp_path.rglob("report.json")] == [method]


@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_execution": 3}, {"jit_compile": True}, {"run_eagerly": True}],
    ids=str,
)
def test_the_weights_and_history_are_the_same_with_the_monitor(options):
    def train(*callbacks):
        keras.utils.set_random_seed(7)
        # Under XLA, Keras 2's dropout ignores the seed.
        seeded = keras.__version__.startswith("3.") or "jit_compile" not in options
        layers = [keras.layers.Dropout(0.3 if seeded else 0)]
        if not options:
            layers += [keras.layers.Dense(8), keras.layers.BatchNormalization()]
        model, x = w.model_of(*layers, **options), np.random.rand(150, 8).astype("float32")
        history = model.fit(
            x, x[:, 0], epochs=2, validation_split=0.1, callbacks=callbacks, verbose=0
        )
        return [a.tobytes() for a in model.get_weights()], history.history, np.random.rand()

    monitor = ThroughputMonitor(verbose=0)
    assert train(monitor) == train()
    assert monitor.report.steps == 10
    assert monitor.report.data_wait_fraction is not None


def test_batches_with_missing_ragged_and_named_parts_pass_through_a_graph():
    class Model(keras.Model):
        def build(self, shapes):
            self.scale = self.add_weight(())

        def call(self, inputs):
            return self.scale * tf.reduce_sum(inputs["tokens"], axis=1)

    part = {"tokens": tf.ragged.constant([[1.0], [2.0, 3.0], [4.0]]), "words": ["a", "b", "c"]}
    data = tf.data.Dataset.from_tensors((part, [1.0, 2.0, 3.0], None)).repeat(7)
    model = Model()
    model.build(None)
    model.compile("sgd", "mse", steps_per_execution=2, jit_compile=False)
    report = fit(model, data)
    assert report.steps == 7
    assert report.samples_per_second == pytest.approx(3000 / report.step_ms)


def failing_source():
    yield from [(w.X, w.Y)] * 6
    raise FileNotFoundError("cat.jpg")


def interrupt(batch, logs):
    if batch == 6:
        raise KeyboardInterrupt


@pytest.mark.parametrize("fault", ["source", "callback"])
def test_when_fit_raises_the_model_is_as_it_was_and_the_report_is_saved(model, fault, tmp_path):
    model.fit(w.X, w.Y, verbose=0)
    before = {name: value for name, value in vars(model).items() if "function" in name}
    monitor = ThroughputMonitor(log_dir=tmp_path, verbose=0)
    data = failing_source() if fault == "source" else w.generator(0)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)] * (
        fault != "source"
    )
    with pytest.raises((tf.errors.OpError, KeyboardInterrupt)):
        fit(model, data, 20, callbacks=callbacks, monitor=monitor)
    assert {name: vars(model)[name] for name in before} == before
    deadline = time.monotonic() + 120  # Nothing here tells the monitor; it has to notice.
    while not (tmp_path / "report.json").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (tmp_path / "report.json").exists()
    assert monitor.report.steps == 6
    assert fit(model, w.generator(0), 3, monitor=monitor).steps == 3


def test_a_fault_in_the_monitor_does_not_end_the_run(model, monkeypatch, capsys):
    monkeypatch.setattr(step_statistics.StepStatistics, "add", lambda *_, **__: 1 / 0)
    monitor = ThroughputMonitor()
    history = model.fit(w.Indexed(0, 3), epochs=2, validation_data=(w.X, w.Y), callbacks=[monitor])
    assert len(history.history["val_loss"]) == 2
    assert capsys.readouterr().err.count("the monitor has stopped") == 1
    assert monitor.report is None


def test_the_monitor_keeps_neither_the_data_nor_the_users_callback_list(model):
    data, monitor = w.Indexed(0, 3), ThroughputMonitor(verbose=0)
    own = keras.callbacks.CallbackList([monitor], add_history=True, model=model)
    listed, names = own.callbacks, set(vars(own))
    model.fit(data, callbacks=own)
    assert monitor.report.steps == 3
    assert (own.callbacks is listed, set(vars(own))) == (True, names)
    # TensorFlow may keep the data by itself, so what counts is that no way leads from the monitor.
    reached, seen = [monitor], {id(model)}
    for value in reached:
        is_shared = isinstance(value, type | types.ModuleType)
        is_shared |= type(value) is dict and "__builtins__" in value
        if id(value) not in seen and not is_shared:
            seen.add(id(value))
            reached += gc.get_referents(value)
    assert id(monitor.report) in seen and id(data) not in seen
    assert copy.deepcopy(monitor).report is None


def test_two_monitors_agree_and_a_callback_can_read_the_report_so_far(model, tmp_path):
    first, seen = ThroughputMonitor(verbose=0), []
    reader = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(first.report.steps))
    second = ThroughputMonitor(verbose=0, log_dir=tmp_path)
    data = {"epochs": 2, "validation_data": (w.X, w.Y)}
    report = fit(model, w.generator(0), 4, callbacks=[first, reader], monitor=second, **data)
    assert seen == [4, 8]
    assert report.to_dict() == first.report.to_dict()
    assert (tmp_path / "report.json").exists()


def test_a_keras_that_is_not_recognised_gets_its_step_time_and_no_split(model, monkeypatch):
    monkeypatch.setattr(versions, "epoch_enumerator", lambda epochs: None)
    report = fit(model, w.generator(0), 6, epochs=2, validation_data=(w.X, w.Y))
    assert (report.steps, report.data_wait_fraction) == (12, None)
    assert report.step_ms >= 10
    assert report.validation_s >= 2 * 0.01


def test_a_keras_whose_insides_only_look_familiar_gets_no_split_either(model, monkeypatch):
    monkeypatch.setattr(attachment.Attachment, "_probe", lambda *_: lambda iterator: iterator)
    report = fit(model, w.generator(0), 40)
    assert (report.verdict, report.steps, report.data_wait_fraction) == ("unknown", 40, None)
    assert "not available" in report.summary


def lock_until_said(pattern, monkeypatch):
    """A held lock that is released when the monitor prints `pattern`, and all that it printed."""
    lock, said = threading.Lock(), []
    lock.acquire()

    def say(self, text, **options):
        said.append(text)
        if re.search(pattern, text) and lock.locked():
            lock.release()

    monkeypatch.setattr(outputs.Console, "say", say)
    monkeypatch.setattr(sampler, "STALL_S", 0.1)
    return lock, said


def test_a_wait_for_the_first_batch_shows_the_sources_line(monkeypatch):
    def source():
        released.append(share.acquire(timeout=120))
        yield from [(w.X, w.Y)] * 6

    pattern = r"the first batch for .* It is at test_fit.py:\d+  released.append\("
    share, _ = lock_until_said(pattern, monkeypatch)
    released = []
    fit(w.model_of(), source(), 4, monitor=ThroughputMonitor())
    assert released[0]


SLOW_TO_IMPORT = """
import os, time
import numpy as np

while os.getpid() != {pid} and not os.path.exists(__file__ + ".go"):
    time.sleep(0.05)


def batches():
    while True:
        time.sleep(0.01)
        yield np.zeros({x}, "float32"), np.zeros({y}, "float32")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there do workers come from a fork server")
def test_a_wait_for_the_workers_imports_is_not_blamed_on_the_script(tmp_path, monkeypatch):
    def say(self, text, **options):
        said.append(text)
        if len(said) == 8 or "Workers are starting" in text:
            (tmp_path / "slow_to_import.py.go").touch()

    def fit(callbacks):  # Like that of `--fix`, it wraps the source when its monitor is made.
        with Loader(importlib.import_module("slow_to_import").batches(), workers=1) as loader:
            next(iter(loader))

    text = SLOW_TO_IMPORT.format(pid=os.getpid(), x=w.X.shape, y=w.Y.shape)
    (tmp_path / "slow_to_import.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(outputs.Console, "say", say)
    monkeypatch.setattr(sampler, "STALL_S", 0.1)
    said = []
    fit([ThroughputMonitor()])
    assert any("Workers are starting: they import" in text for text in said)


def late_batches(delay_s):
    time.sleep(delay_s)
    while True:
        yield w.X, w.Y


def test_a_wait_for_the_first_batch_is_part_of_the_run(monkeypatch):
    def source():
        share.acquire(timeout=120)  # The monitor has now seen the wait.
        yield from late_batches(2)

    share, _ = lock_until_said("the first batch for", monkeypatch)
    began, monitor = time.perf_counter(), ThroughputMonitor()
    w.model_of().fit(source(), steps_per_epoch=4, callbacks=[monitor], verbose=0)
    assert 2 <= monitor.report.warmup_s < monitor.report.wall_s < time.perf_counter() - began


def test_validation_that_is_cut_short_has_its_time():
    def stop(batch, logs):
        time.sleep(0.5)
        raise KeyboardInterrupt

    monitor = ThroughputMonitor(verbose=0)
    callbacks = [monitor, keras.callbacks.LambdaCallback(on_test_batch_end=stop)]
    with pytest.raises(KeyboardInterrupt):
        w.model_of().fit(w.X, w.Y, validation_data=(w.X, w.Y), callbacks=callbacks, verbose=0)
    assert 0.5 <= monitor.report.validation_s < monitor.report.wall_s


def test_a_long_wait_for_the_first_validation_batch_is_named(monkeypatch):
    monkeypatch.setattr(judge.diagnose, "__defaults__", (Thresholds(long_stall_s=1.0),))
    monitor = ThroughputMonitor(verbose=0)
    validation = {"validation_data": late_batches(1), "validation_steps": 2}
    w.model_of().fit(w.X, w.Y, **validation, callbacks=[monitor], verbose=0)
    [stall] = [found for found in monitor.report.findings if found["code"] == "long-stall"]
    assert "validation data" in stall["message"]


@pytest.mark.parametrize("per_call", [1, 2])
def test_a_long_stall_shows_the_sources_current_line(per_call, monkeypatch):
    def source():
        yield from [(w.X, w.Y)] * 4
        released.append(share.acquire(timeout=120))
        yield from [(w.X, w.Y)] * 2

    share, _ = lock_until_said(r"It is at test_fit.py:\d+  released.append\(", monkeypatch)
    released = []
    fit(w.model_of(steps_per_execution=per_call), source(), 6, monitor=ThroughputMonitor())
    assert released == [True]


def test_a_long_validation_is_announced(model, monkeypatch):
    class Slow(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            with lock:
                time.sleep(0.1)

    words = "Validating, which the progress bar does not show"
    lock, said = lock_until_said(words, monkeypatch)
    options = {"validation_data": (batch for batch in [(w.X, w.Y)] * 3), "callbacks": [Slow()]}
    fit(model, w.Indexed(0, 2), monitor=ThroughputMonitor(), **options)
    assert "".join(said).count(words) == 1
    assert "give fit() validation_steps=" in "".join(said)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"log_dir": 3}, "must be a path"),
        ({"log_dir": "nosuch://bucket/logs"}, "Cannot log to"),
        ({"log_dir": __file__}, "this is a file"),
        ({"verbose": "loud"}, "0 or 1"),
        ({"profile_steps": (2, 5)}, "needs a folder"),
        ({"profile_steps": (5, 2), "log_dir": "logs"}, r"must be \(first, last\)"),
        ({"profile_steps": 5, "log_dir": "logs"}, r"must be \(first, last\)"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ThroughputMonitor(**options)
