"""What takes the time in a loop's body, a callback or a generator, other than the model.

Lines are found by sampling, so each loop runs until its finding appears, however slow the machine.
"""

import gc
import itertools
import time

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.monitor.helpers import codes, problems
from tfthroughput import ThroughputMonitor, watch
from tfthroughput._monitor.batch_calls import BatchCalls
from tfthroughput._monitor.outputs import Console

PATIENCE_S = 100


@pytest.fixture(scope="module")
def model():
    model = w.model_of()
    model.train_on_batch(w.X, w.Y)
    model.predict(w.X, verbose=0)
    return model


def finding(report, code):
    return next((one for one in report.findings if one["code"] == code), None)


def watch_until(code, body, words=""):
    """Runs `body(step)` until the report has `code` with these words, and returns the report."""
    deadline = time.monotonic() + PATIENCE_S
    for step in (loop := watch(itertools.count(), verbose=0)):
        body(step)
        report = loop.report
        if code in problems(report) and words in problems(report)[code]:
            return report
        assert time.monotonic() < deadline, report


def count_to(limit):
    total = 0
    for number in range(limit):
        total += number
    return total


def test_python_beside_the_model_is_named(model):
    def body(step):
        model.train_on_batch(w.X, w.Y)
        count_to(1_500_000)

    report = watch_until("slow-loop-body", body, "number")
    assert "Nothing is wrong" not in report.summary
    assert "NumPy" in finding(report, "slow-loop-body")["fix"]


def test_a_blocking_call_beside_the_model_is_named(model):
    def body(step):
        model.train_on_batch(w.X, w.Y)
        time.sleep(0.1)  # Upload.

    assert "less often" in watch_until("slow-loop-body", body, "# Upload.").next_step


def test_saving_in_every_step_is_named(model, tmp_path):
    def body(step):
        model.train_on_batch(w.X, w.Y)
        model.save(tmp_path / "model.keras")

    report = watch_until("slow-loop-body", body, "model.save(")
    assert finding(report, "slow-loop-body")["fix"].startswith("Save less often")


def test_a_slow_model_is_no_slow_body():
    slow = w.sleeping_model(0.05)
    for x, y in (loop := watch([(w.X, w.Y)] * 20, verbose=0)):
        float(slow.train_on_batch(x, y))
    assert problems(loop.report) == {}


def test_what_follows_a_loop_is_not_its_body(model):
    loop = watch(w.generator(0), verbose=0)
    for _ in range(8):
        model.train_on_batch(*next(loop))
        tf.numpy_function(lambda: time.sleep(0.04), [], [])
    count_to(20_000_000)
    assert "number" not in codes(loop.report).get("slow-loop-body", "")


def test_predict_on_one_batch_is_named_and_its_replacement_gives_the_same(model):
    report = watch_until("predict-in-a-loop", lambda _: model.predict(w.X, verbose=0), ".predict(")
    assert "predict_on_batch(x)" in report.next_step
    assert "retracing" not in codes(report)
    np.testing.assert_array_equal(model.predict_on_batch(w.X), model.predict(w.X, verbose=0))


def test_fit_on_one_batch_is_named(model):
    report = watch_until("slow-loop-body", lambda _: model.fit(w.X, w.Y, verbose=0), "calls fit()")
    assert "train_on_batch(x, y)" in report.next_step


def fit_until(code, data, *callbacks):
    monitor, trained, seen = ThroughputMonitor(verbose=0), w.model_of(), []

    def check(batch, logs):
        if code in problems(report := monitor.report):
            seen.append(report)
            trained.stop_training = True
            # Keras then leaves its iterator to the collector. If that runs on the thread that
            # reads ahead, the thread waits for itself, and stays in the generator for good.
            gc.disable()

    checker = keras.callbacks.LambdaCallback(on_train_batch_begin=check)
    try:
        trained.fit(data, steps_per_epoch=300, callbacks=[*callbacks, checker, monitor], verbose=0)
        gc.collect()
    finally:
        gc.enable()
    assert seen, monitor.report
    return seen[0]


def test_predict_in_a_generator_is_not_told_to_convert(model):
    def labelled():
        while True:
            yield w.X[:2], np.concatenate([model.predict(x[None], verbose=0) for x in w.X[:2]])

    report = fit_until("predict-in-a-loop", labelled())
    assert "model.predict(x[None]" in problems(report)["predict-in-a-loop"]
    assert "to_tf_dataset" not in report.next_step


def test_predict_in_a_callback_is_named(model):
    class Preview(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            model.predict(w.X, verbose=0)

    report = fit_until("predict-in-a-loop", w.generator(0), Preview())
    assert "model.predict(w.X" in problems(report)["predict-in-a-loop"]


def scaled(x, rate, training):
    time.sleep(0.1)  # Python runs only while tracing.
    return tf.reduce_sum(x) * rate


def test_a_python_argument_that_retraces_is_named_and_a_tensor_ends_that():
    step = tf.function(scaled, autograph=False)
    report = watch_until("retracing", lambda n: step(w.X, 0.1 * n, n % 2 == 0), "`rate`")
    assert "traces scaled()" in problems(report)["retracing"]
    assert report.next_step == "Pass `rate` as a tensor: tf.constant(rate)."
    before = step.experimental_get_tracing_count()
    for n in range(5):
        step(w.X, tf.constant(0.1 * n), True)
    assert step.experimental_get_tracing_count() == before + 1


def test_a_function_that_is_made_in_the_loop_is_named():
    def body(step):
        tf.function(lambda x: scaled(x, 1.0, True), autograph=False)(w.X)

    assert "before the loop" in watch_until("retracing", body, "made anew").next_step


def test_a_step_that_is_not_compiled_is_named():
    deep = w.model_of(*(keras.layers.Dense(4) for _ in range(10)))

    def body(step):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(deep(w.X))
        deep.optimizer.apply(tape.gradient(loss, deep.weights), deep.weights)

    assert "@tf.function" in finding(watch_until("eager-mode", body), "eager-mode")["fix"]


@pytest.mark.parametrize("loads", [False, True])
def test_under_run_only_loading_is_data_wait(model, tmp_path, loads):
    calls, x = BatchCalls(tmp_path, Console()), w.X
    for _ in range(15):
        with calls.call((x, w.Y)):
            model.train_on_batch(x, w.Y)
        if loads:
            x = time.sleep(0.15) or w.X
        else:
            time.sleep(0.15)
    report = calls.close()
    assert (report.verdict == "input-bound", "slow-loop-body" in codes(report)) == (
        loads,
        not loads,
    )
    charted = report.to_dict()["timeline"][-1]
    assert (charted["data_wait_ms"] > charted["compute_ms"]) == loads


def test_the_policy_of_the_layers_is_judged_against_the_cpu(monkeypatch):
    monkeypatch.setattr("tfthroughput._monitor.frameworks._cpu_dtypes", frozenset)
    monkeypatch.setattr("tfthroughput._monitor.frameworks.on_accelerator", lambda *_: False)
    for policy in ("mixed_float16", "float32"):
        layers = [keras.layers.Dense(8, dtype=policy) for _ in range(3)]
        monitor, slow = ThroughputMonitor(verbose=0), w.model_of(*layers, w.Sleep(0.05))
        slow.fit(w.generator(0), steps_per_epoch=6, callbacks=[monitor], verbose=0)
        assert ("slow-precision" in problems(monitor.report)) == (policy != "float32")
