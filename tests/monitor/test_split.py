"""How a real `fit` is split, with a model and callbacks that take hours on a skipping clock."""

import re

import numpy as np
import pytest

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.monitor.helpers import FRACTIONS, HOUR_S, fit, problems
from tests.monitor.sources import skipping_model
from tfthroughput import ThroughputMonitor

pytestmark = pytest.mark.usefixtures("clock")
X = np.ones((32 * 9 + 5, 8), "float32")
SOURCES = {
    "generator": lambda: {"data": w.generator(0.001), "steps": 10},
    "pydataset": lambda: {"data": w.Indexed(0.001, 10)},
    "tf.data": lambda: {"data": w.dataset(0.001), "steps": 10},
    "arrays": lambda: {"data": X, "y": X[:, :1], "validation_data": (w.X, w.Y)},
}


@pytest.fixture(scope="module")
def model():
    return skipping_model()


def plotter(hook, action):
    return type("Plotter", (keras.callbacks.Callback,), {hook: lambda *_, **__: action()})()


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_that_keeps_up_is_not_blamed(model, kind):
    report = fit(model, **SOURCES[kind](), epochs=2)
    assert (report.verdict, report.steps, problems(report)) == ("compute-bound", 20, {})
    assert report.step_ms == pytest.approx(1000 * HOUR_S, rel=0.01)
    assert report.hot_lines == []


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end", "on_epoch_end"])
def test_a_slow_callback_is_named_wherever_it_stands(model, clock, hook):
    slow = plotter(hook, lambda: clock.skip(27 if hook == "on_epoch_end" else 3))
    monitor = ThroughputMonitor(verbose=0)
    callbacks = [monitor, slow] if "end" in hook else [slow, monitor]
    model.fit(w.generator(0), steps_per_epoch=10, callbacks=callbacks, verbose=0)
    report = monitor.report
    assert report.verdict == "callback-bound"
    shares = [getattr(report, name) for name in FRACTIONS]
    assert shares == pytest.approx([0, 0.25, 0.75, 0], abs=0.01)
    assert problems(report)["slow-callback"].startswith("The callback Plotter ")


def test_validation_is_kept_apart_and_named_when_it_takes_over(model):
    report = fit(model, w.generator(0), 8, validation_data=w.Indexed(0, 24))
    assert (report.verdict, report.steps) == ("validation-bound", 8)
    assert report.summary.startswith("Validation-bound: 75% of the time")
    assert report.step_ms == pytest.approx(1000 * HOUR_S, rel=0.01)


def test_a_model_that_gets_slower():
    hours = iter(range(20, 999))
    found = problems(fit(skipping_model(lambda: next(hours)), w.generator(0), 56))
    assert found["slowing-down"].endswith("The growth is in compute.")


def test_the_report_comes_early_between_the_lines_of_the_progress_bar(model, clock, capsys):
    slow = plotter("on_train_batch_end", lambda: clock.skip(3))
    fit(model, w.generator(0), 6, callbacks=[slow], monitor=ThroughputMonitor(), verbose=1)
    output = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out)
    early, last = (found.start() for found in re.finditer(r"(?m)^Callback-bound: ", output))
    assert early < output.index("6/6") < last
    assert not re.search(r"Next: .*\d/6", output)
    assert output.count("[no-gpu]") <= 1
