import importlib.util
import json

import pytest

from tests.monitor.helpers import finish, problems, start, top_line
from tfthroughput import Report

SETTINGS = {
    "jax": ({"KERAS_BACKEND": "jax"}, ["--without-tensorflow"]),
    "torch": ({"KERAS_BACKEND": "torch"}, ["--without-tensorflow"]),
    "tf_keras": ({"TF_USE_LEGACY_KERAS": "1"}, []),
}


@pytest.fixture(scope="module", params=SETTINGS)
def folder(request, tmp_path_factory):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    folder = tmp_path_factory.mktemp("runs") / request.param
    environment, flags = SETTINGS[request.param]
    finish(start("tests.monitor.backend_runs", folder, *flags, **environment))
    return folder


@pytest.mark.parametrize(
    ("name", "steps"), [("starved", 10), ("grouped", 14), ("evaluate", 8), ("predict", 8)]
)
def test_a_slow_source_is_input_bound(folder, name, steps):
    report = Report.load(folder / name)
    assert report.backend == folder.name.replace("tf_keras", "tensorflow")
    assert (report.verdict, report.steps) == ("input-bound", steps)
    assert 0.45 < report.data_wait_fraction < 0.85
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)
    assert "work(" in top_line(report)


def test_a_healthy_run_has_no_problems(folder):
    report = Report.load(folder / "healthy")
    assert (report.verdict, report.steps, problems(report)) == ("compute-bound", 20, {})
    assert report.validation_s > 0.05


def test_a_slow_callback_is_named(folder):
    assert "LambdaCallback" in problems(Report.load(folder / "callback"))["slow-callback"]


def test_watch(folder):
    report = Report.load(folder / "watch")
    assert (report.verdict, top_line(report)) == ("input-bound", "work(seconds)")


def test_a_trace_is_recorded_where_the_backend_can(folder):
    traces = list((folder / "traced").rglob("*.xplane.pb"))
    assert len(traces) == (folder.name != "torch")


def test_the_weights_are_the_same(folder):
    plain, monitored = json.loads((folder / "weights.json").read_text())
    assert plain == monitored
