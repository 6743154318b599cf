import importlib.util
import json

import pytest

from tests.monitor.helpers import finish, start, top_line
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


@pytest.mark.parametrize("name", ["starved", "grouped", "evaluate", "predict"])
def test_a_slow_source_is_input_bound(folder, name):
    report = Report.load(folder / name)
    assert report.backend == folder.name.replace("tf_keras", "tensorflow")
    assert (report.verdict, Report.load(folder / f"{name}-last").steps) == ("input-bound", 32)
    assert report.samples_per_second == pytest.approx(32_000 / report.step_ms)
    assert "The slow line" in top_line(report)


def test_validation_is_counted_apart(folder):
    report = Report.load(folder / "healthy")
    assert report.steps == 20
    assert report.validation_s >= 2 * 0.005


def test_a_callbacks_time_is_measured(folder):
    report = Report.load(folder / "callback")
    # What overlaps the work of a device that runs ahead is not lost.
    part = report.callback_fraction + report.compute_fraction * (folder.name != "tf_keras")
    assert part * report.step_ms >= 10


def test_watch(folder):
    report = Report.load(folder / "watch")
    assert (report.mode, report.verdict) == ("watch", "input-bound")


def test_a_trace_is_recorded_where_the_backend_can(folder):
    traces = list((folder / "traced").rglob("*.xplane.pb"))
    assert len(traces) == (folder.name != "torch")


def test_the_weights_are_the_same(folder):
    plain, monitored = json.loads((folder / "weights.json").read_text())
    assert plain == monitored


@pytest.mark.parametrize("folder", ["tf_keras"], indirect=True)
def test_keras_2_is_seldom_made_to_wait_for_the_device(folder):
    assert int((folder / "waits").read_text()) < 60  # In 300 steps.
