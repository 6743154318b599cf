import copy
import gc
import re
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.monitor.helpers import FRACTIONS, fit, problems
from tfthroughput import ThroughputMonitor
from tfthroughput._monitor import attachment, ledger, sampler, session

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


def test_arrays_with_a_short_last_batch_are_counted_exactly(model):
    x = np.ones((32 * 9 + 5, 8), "float32")
    report = fit(model, x, y=x[:, :1], epochs=2, validation_data=(w.X, w.Y))
    assert (report.verdict, report.steps, problems(report)) == ("compute-bound", 20, {})
    assert report.batch_bytes == 32 * 9 * 4
    assert 0.06 < report.validation_s < 10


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


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_evaluate_and_predict_are_measured(model, method, tmp_path):
    monitor = ThroughputMonitor(verbose=0, log_dir=tmp_path)
    getattr(model, method)(w.Indexed(0.1, 8), callbacks=[monitor], verbose=0)
    report = monitor.report
    assert (report.mode, report.verdict, report.steps) == (method, "input-bound", 8)
    assert [path.parent.name for path in tmp_path.rglob("report.json")] == [method]


def test_validation_is_kept_apart_and_named_when_it_takes_over(model):
    report = fit(model, w.generator(0), 8, validation_data=w.Indexed(0.15, 7))
    assert (report.verdict, report.steps) == ("validation-bound", 8)
    assert report.validation_s > 0.15 * 6
    assert report.step_ms < 100
    assert "Validation waits for data" in report.next_step
    assert report.hot_lines[0]["source"] == "self.work(self.seconds)"


@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_execution": 3}, {"jit_compile": True}, {"run_eagerly": True}],
    ids=str,
)
def test_the_weights_and_history_are_the_same_with_the_monitor(options):
    def train(*callbacks):
        keras.utils.set_random_seed(7)
        layers = [keras.layers.Dropout(0.3)]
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
    deadline = time.monotonic() + 30  # Nothing here tells the monitor; it has to notice.
    while not (tmp_path / "report.json").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (tmp_path / "report.json").exists()
    assert monitor.report.steps == 6
    assert fit(model, w.generator(0), 3, monitor=monitor).steps == 3


def test_a_fault_in_the_monitor_does_not_end_the_run(model, monkeypatch, capsys):
    monkeypatch.setattr(ledger.Ledger, "add", lambda *_, **__: 1 / 0)
    monitor = ThroughputMonitor()
    history = model.fit(w.Indexed(0, 3), epochs=2, validation_data=(w.X, w.Y), callbacks=[monitor])
    assert len(history.history["val_loss"]) == 2
    assert capsys.readouterr().err.count("the monitor has stopped") == 1
    assert monitor.report is None


def test_the_monitor_keeps_neither_the_data_nor_the_users_callback_list(model):
    data, monitor = w.Indexed(0, 3), ThroughputMonitor(verbose=0)
    own = keras.callbacks.CallbackList([monitor], add_history=True, model=model)
    listed, names, alive = own.callbacks, set(vars(own)), weakref.ref(data)
    model.fit(data, callbacks=own)
    assert monitor.report.steps == 3
    assert (own.callbacks is listed, set(vars(own))) == (True, names)
    model.fit(unwatched := w.Indexed(0, 3), verbose=0)
    control = weakref.ref(unwatched)  # An old TensorFlow keeps the data by itself.
    del data, unwatched
    gc.collect()
    assert alive() is None or control() is not None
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
    model.evaluate(w.X, w.Y, verbose=0)  # Tracing it must not make the run validation-bound.
    monkeypatch.setattr(attachment, "_enumerator", lambda epochs: None)
    report = fit(model, w.generator(0.06), 6, epochs=2, validation_data=(w.X, w.Y))
    assert (report.verdict, report.steps, report.data_wait_fraction) == ("unknown", 12, None)
    assert 40 < report.step_ms < 200
    assert report.validation_s > 0.06
    assert "not available" in report.summary


def test_a_keras_whose_insides_only_look_familiar_gets_no_split_either(model, monkeypatch):
    monkeypatch.setattr(attachment.Attachment, "_probe", lambda *_: lambda iterator: iterator)
    report = fit(model, w.generator(0.06), 8)
    assert (report.verdict, report.steps, report.data_wait_fraction) == ("unknown", 8, None)


def test_the_report_comes_early_between_the_lines_of_the_progress_bar(model, monkeypatch, capsys):
    monkeypatch.setattr(session, "FIRST_REPORT_S", 0.2)
    fit(model, w.generator(0.6), 5, monitor=ThroughputMonitor(), verbose=1)
    output = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out)
    early, last = (found.start() for found in re.finditer(r"(?m)^Input-bound: ", output))
    assert early < output.index("5/5") < last
    assert not re.search(r"Next: .*\d/5", output)
    assert output.count("[no-gpu]") <= 1


@pytest.mark.parametrize("per_call", [1, 2])
def test_a_long_stall_shows_the_sources_current_line(per_call, monkeypatch, capsys):
    def source():
        yield from [(w.X, w.Y)] * 4
        time.sleep(1.5)  # The share hangs.
        yield from [(w.X, w.Y)] * 2

    monkeypatch.setattr(sampler, "STALL_S", 0.4)
    fit(w.model_of(steps_per_execution=per_call), source(), 6, monitor=ThroughputMonitor())
    assert re.search(r"It is at test_fit.py:\d+  time.sleep\(1.5\)", capsys.readouterr().out)


def test_a_long_validation_is_announced(model, monkeypatch, capsys):
    monkeypatch.setattr(sampler, "STALL_S", 0.3)
    fit(model, w.Indexed(0, 2), validation_data=w.Indexed(0, 25), monitor=ThroughputMonitor())
    assert capsys.readouterr().out.count("Validating, which the progress bar does not show") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"log_dir": 3}, "must be a path"),
        ({"log_dir": "gs://bucket/logs"}, "local folder"),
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
