"""Each finding planted in a real `fit`. The GPU is the fake driver."""

import itertools
import time

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.gpu.fake_driver import CALLER, GIB, card
from tests.monitor.helpers import codes, fit, problems
from tfthroughput import GpuMonitor, ThroughputMonitor, to_tf_dataset
from tfthroughput._diagnosis import diagnose
from tfthroughput._diagnosis.thresholds import Thresholds
from tfthroughput._monitor import session


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.025)


def test_a_healthy_run_on_a_busy_card_has_no_findings(model, on_gpu):
    on_gpu.set(card(used=23 * GIB, reasons=0x4, processes={CALLER: 23 * GIB}))
    report = fit(model, w.Indexed(0, 25), epochs=2)
    assert (report.verdict, report.findings) == ("compute-bound", [])
    [gpu] = report.gpus
    assert (gpu["name"], gpu["utilization_percent"]) == ("Fake GPU 24GB", 80)


def test_a_card_that_the_model_is_not_on_leads_the_report(model, fake_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    report = fit(model, w.generator(0), 2)
    assert str(report).startswith("The model is not on the GPU. CUDA_VISIBLE_DEVICES='-1' hides")
    assert list(codes(report)) == ["gpu-not-used"]


def test_no_gpu_is_said_once(model, fake_driver, monkeypatch, capsys):
    fake_driver.set(init_error=12)
    monkeypatch.setattr(session, "FIRST_REPORT_S", 0)
    monitor, alone = ThroughputMonitor(), GpuMonitor()
    for _ in range(2):
        report = fit(model, w.generator(0), 3, monitor=monitor)
        model.fit(w.X, w.Y, callbacks=[alone], verbose=0)
    assert (list(codes(report)), report.gpus) == (["no-gpu"], [])
    assert capsys.readouterr().out.count("no NVIDIA driver was found") == 2  # Once by each.


@pytest.mark.parametrize(
    ("code", "state"),
    [
        ("gpu-throttled", card(reasons=0x40, clock=700, temperature=92)),
        ("gpu-shared", card(processes={CALLER: GIB, 1: 12 * GIB})),
        ("gpu-memory-reserved", card(utilization=3, used=23 * GIB, processes={CALLER: 23 * GIB})),
    ],
)
def test_trouble_on_the_card(model, on_gpu, code, state):
    on_gpu.set(state)
    assert list(codes(fit(model, w.generator(0), 4))) == [code]


def test_only_the_recurrent_layers_that_miss_cudnn_are_named(on_gpu):
    slow = keras.layers.LSTM(2, recurrent_dropout=0.1, return_sequences=True, name="slow")
    fine = keras.layers.GRU(2, dropout=0.1, name="fine")
    report = fit(w.model_of(slow, fine, shape=(3, 2)), np.ones((4, 3, 2)), y=np.ones(4))
    assert problems(report) == {
        "rnn-without-cudnn": "cuDNN's fast kernel cannot run slow (recurrent_dropout=0.1)."
    }


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end", "on_epoch_end"])
def test_a_slow_callback_is_named_wherever_it_stands(model, hook):
    seconds = 0.5 if hook == "on_epoch_end" else 0.05
    slow = type(
        "Plotter", (keras.callbacks.Callback,), {hook: lambda *_, **__: time.sleep(seconds)}
    )
    monitor = ThroughputMonitor(verbose=0)
    callbacks = [monitor, slow()] if "end" in hook else [slow(), monitor]
    model.fit(w.generator(0), steps_per_epoch=10, callbacks=callbacks, verbose=0)
    assert monitor.report.verdict == "callback-bound"
    assert problems(monitor.report)["slow-callback"].startswith("The callback Plotter ")


def test_eager_mode():
    assert "eager-mode" in problems(fit(w.model_of(run_eagerly=True), w.Indexed(0, 2)))


def sequences(lengths):
    for length in lengths:
        yield np.ones((4, length, 2), "float32"), np.ones((4, 1), "float32")


@pytest.mark.parametrize(
    ("xla", "lengths", "found"),
    [(True, range(3, 13), True), (False, range(3, 13), False), (True, [3, 4] * 10, False)],
)
def test_changing_shapes_matter_only_if_they_keep_compiling(xla, lengths, found):
    model = w.model_of(keras.layers.GlobalAveragePooling1D(), shape=(None, 2), jit_compile=xla)
    report = fit(model, sequences(lengths))
    assert ("retracing" in problems(report)) == found
    if found:
        assert (report.verdict, list(problems(report))) == ("overhead-bound", ["retracing"])
        assert "(4, 3, 2) (4, 1); (4, 4, 2) (4, 1)" in problems(report)["retracing"]


def test_an_epoch_that_runs_out_of_data(model):
    spent = fit(model, (batch for batch in [(w.X, w.Y)] * 6), epochs=2)
    assert problems(spent)["short-epoch"] == "Epoch 2 ran out of data after 2 of 6 steps."
    unknown_length = w.dataset(0).take(4).filter(lambda x, y: True)
    asked = fit(model, unknown_length, 4, epochs=2)
    assert problems(asked)["short-epoch"] == "Epoch 2 ran out of data after 0 of 4 steps."
    assert "short-epoch" not in problems(fit(model, unknown_length, epochs=2))


def test_an_epoch_that_a_callback_stops_is_not_short(model):
    def stop(batch, logs):
        model.stop_training = batch == 2

    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    assert "short-epoch" not in problems(fit(model, w.generator(0), 9, callbacks=[stopper]))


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
