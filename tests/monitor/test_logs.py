"""What lands in `log_dir`, read back with TensorBoard's and XProf's own readers."""

import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.gpu.fake_driver import card
from tests.monitor.helpers import fit
from tfthroughput import GpuMonitor, Report, ThroughputMonitor
from tfthroughput._monitor.profiler import Profiler

PARTS = [f"throughput/{part}_ms" for part in ("data_wait", "compute", "callback", "overhead")]


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.01)


def scalars(folder):
    found = defaultdict(list)
    for path in sorted(folder.glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found[value.tag].append((event.step, value.simple_value))
    return found


def logged(folder, **options):
    return ThroughputMonitor(log_dir=folder, verbose=0, **options)


def test_the_scalars_agree_with_the_report(model, on_gpu, tmp_path):
    report = fit(model, w.generator(0), 12, monitor=logged(tmp_path))
    assert Report.load(tmp_path).to_dict() == report.to_dict()
    series = scalars(tmp_path)
    steps, values = zip(*series["throughput/step_ms"], strict=True)
    assert steps[-1] == 12
    lengths = [b - a for a, b in pairwise([12 - report.measured_steps, *steps])]
    # What comes after the last step is in the report alone.
    assert 10 <= np.average(values, weights=lengths) <= 1.0001 * report.step_ms
    assert sum(series[tag][0][1] for tag in PARTS) == pytest.approx(values[0], rel=1e-4)
    assert series["throughput/samples_per_second"][0][1] == pytest.approx(
        32e3 / values[0], rel=1e-4
    )
    assert series["gpu/0/utilization_percent"][-1] == (12, 80)


def test_steps_rise_across_fits_in_a_folder_shared_with_keras(model, tmp_path):
    monitor, last_steps = logged(tmp_path), []
    board = keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)
    for first, one in ((0, monitor), (0, monitor), (10, logged(tmp_path))):
        options = {"initial_epoch": first, "epochs": first + 1}
        fit(model, w.generator(0), 4, callbacks=[board], monitor=one, **options)
        last_steps.append(scalars(tmp_path)["throughput/step_ms"][-1][0])
    steps = [step for step, _ in scalars(tmp_path)["throughput/step_ms"]]
    assert all(a < b for a, b in pairwise(steps))
    assert (last_steps[0], last_steps[2]) == (4, 44)
    assert list((tmp_path / "train").glob("events.*"))


def test_a_folder_that_cannot_be_written_is_said_once(model, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert fit(model, w.Indexed(0, 2), epochs=2, monitor=logged(tmp_path / "file" / "x")).steps == 4
    assert capsys.readouterr().err.count("cannot write to") == 1


def test_nothing_is_written_without_a_log_dir(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(model, w.Indexed(0, 2), callbacks=[GpuMonitor()])
    assert not list(tmp_path.iterdir())


def test_the_gpu_monitor_logs_and_prints_each_card(model, fake_driver, tmp_path, capsys):
    fake_driver.set(card(utilization=55), card(utilization=None))
    monitor = GpuMonitor(log_dir=tmp_path)
    model.fit(w.Indexed(0, 5), epochs=2, callbacks=[monitor], verbose=0)
    assert [gpu["utilization_percent"] for gpu in monitor.gpus] == [55, None]
    series = scalars(tmp_path)
    assert series["gpu/0/utilization_percent"][-1] == (10, 55)
    assert "gpu/1/utilization_percent" not in series
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("GPU 0 (Fake GPU 24GB): 55% busy")
    assert "utilisation not available" in second


def test_the_gpu_monitor_ends_when_fit_raises(model, fake_driver):
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):  # The fixture checks that its thread has ended.
        model.fit(w.X, w.Y, callbacks=[GpuMonitor(), failing], verbose=0)


def traced_step_ms(folder):
    convert = pytest.importorskip("xprof.convert.raw_to_tool_data")
    [trace] = folder.glob("plugins/profile/*/*.xplane.pb")
    data, _ = convert.xspace_to_tool_data(
        [str(trace)], "input_pipeline_analyzer", {"use_saved_result": False}
    )
    return float(json.loads(data)[1]["p"]["steptime_ms_average"])


def test_a_trace_has_real_step_times_and_its_steps_stay_out_of_the_figures(model, tmp_path):
    report = fit(model, w.generator(0), 20, monitor=logged(tmp_path, profile_steps=(5, 12)))
    assert traced_step_ms(tmp_path) >= 10
    assert report.steps == 20
    assert 0 < report.measured_steps <= 11
    plotted = {step for step, _ in scalars(tmp_path)["throughput/step_ms"]}
    assert not plotted & set(range(5, 13))


def test_a_profiler_that_is_running_already_is_left_to_run(model, tmp_path, capsys):
    tf.profiler.experimental.start(str(tmp_path / "theirs"))
    try:
        report = fit(model, w.generator(0), 8, monitor=logged(tmp_path, profile_steps=(2, 8)))
    finally:
        tf.profiler.experimental.stop()
    assert report.steps == 8
    assert "no trace of its own" in capsys.readouterr().err
    assert traced_step_ms(tmp_path / "theirs") >= 10


def test_a_range_past_the_end_of_the_run(model, tmp_path, capsys):
    fit(model, w.generator(0), 3, monitor=logged(tmp_path / "cut", profile_steps=(2, 50)))
    fit(model, w.generator(0), 3, monitor=logged(tmp_path / "late", profile_steps=(20, 50)))
    assert [path.parents[3].name for path in tmp_path.rglob("*.xplane.pb")] == ["cut"]
    assert "profile_steps begins at 20, and the run had 3" in capsys.readouterr().err


def test_a_backend_without_xprof_says_so(tmp_path, capsys):
    assert not Profiler((1, 2), tmp_path, "torch", marked=False).step_begins(1, 1)
    assert "needs TensorFlow or JAX" in capsys.readouterr().err
