"""What the monitor logs for the dashboard: slowest steps, statuses and fits."""

import shutil

import pytest

from tfthroughput import watch
from tfthroughput._diagnosis import Report
from tfthroughput._diagnosis.measurements import Times
from tfthroughput._events import STEP_TAG
from tfthroughput._events.reader import RunReader
from tfthroughput._monitor.clock import COMPUTE, WAIT, StepClock
from tfthroughput._monitor.loop import Loop
from tfthroughput._monitor.run_status import current_status
from tfthroughput._monitor.step_statistics import Step, StepStatistics
from tfthroughput.dashboard import run_data


def intervals(calls):
    """Of calls given as (steps, seconds)."""
    statistics, number = StepStatistics(), 0
    for steps, seconds in calls:
        number += steps
        statistics.add(Step(Times(steps, min(1, steps), 32, 0, seconds), {}, number), ((32,),))
    statistics.settle()
    return list(statistics.intervals)


@pytest.mark.parametrize(
    ("calls", "step", "seconds"),
    [
        ([(1, 0.02)] * 411 + [(1, 3)] + [(1, 0.02)] * 188, 412, 3),
        ([(1, 0.02)] * 400 + [(0, 3)] + [(1, 0.02)] * 200, 401, 3.02),  # Between two epochs.
        ([(8, 0.16)] * 50 + [(8, 3.14)] + [(8, 0.16)] * 24, 408, 3),
    ],
)
def test_a_stall_is_an_interval_by_itself_with_its_true_length(calls, step, seconds):
    logged = intervals(calls)
    (stall,) = [interval for interval in logged if interval.slowest_s > 0.021]
    assert (stall.slowest_step, stall.last_step, stall.times.calls) == (step, step, 1)
    assert stall.slowest_s == pytest.approx(seconds)
    assert sum(one.times.total_s for one in logged) == pytest.approx(sum(s for _, s in calls[1:]))


def test_a_brief_spike_inside_a_long_interval_keeps_its_step():
    logged = intervals([(1, 0.1)] * 9000 + [(1, 0.5)] + [(1, 0.1)] * 999)
    spike = max(logged, key=lambda interval: interval.slowest_s)
    assert (spike.slowest_step, spike.slowest_s) == (9001, 0.5)
    assert spike.times.steps > 40


@pytest.mark.parametrize(
    ("usual_s", "phase", "length_s", "stalled"),
    [
        (0.1, WAIT, 9, False),
        (0.1, WAIT, 11, True),
        (0.1, COMPUTE, 11, True),
        (60, WAIT, 170, False),
        (60, WAIT, 190, True),
        (None, WAIT, 11, True),
        (None, COMPUTE, 200, False),
        (None, COMPUTE, 400, True),
    ],
)
def test_a_step_is_a_stall_only_when_it_is_long_for_this_run(usual_s, phase, length_s, stalled):
    now = [0.0]
    loop = Loop(StepClock(lambda: now[0]))
    for _ in range(5 if usual_s else 0):
        loop.call_begins()
        now[0] += usual_s
        loop.step_ends()
    loop.catch_up()
    loop.clock.switch(phase)
    now[0] += length_s
    status = current_status(loop, False, (__file__, 1), trainer=0)
    assert status.stalled_s == (length_s if stalled else 0)
    assert status.waiting_for_data == (stalled and phase == WAIT)


def described(folder):
    reader = RunReader(folder)
    reader.catch_up()
    return run_data.describe("run", reader.log(), run_data.last_report(reader.log()), 1000)


def test_passes_of_one_watch_are_one_fit_and_a_new_watch_is_another(tmp_path):
    batches = watch(range(40), log_dir=tmp_path, verbose=0)
    assert sum(1 for _ in range(3) for _ in batches) == 120
    assert described(tmp_path)["fit_starts"] == [0]
    list(watch(range(40), log_dir=tmp_path, verbose=0))
    run = described(tmp_path)
    assert (run["fit_starts"], run["reported_fit"]) == ([0, 120], 1)
    assert run["state"]["message"] == "Finished at step 160."


def test_a_source_that_raises_is_not_a_finished_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        list(watch((1 / n for n in range(9, -1, -1)), log_dir=tmp_path, verbose=0))
    assert described(tmp_path)["state"]["name"] == "dead"


def test_a_fit_that_raises_is_not_a_finished_run(tmp_path):
    import keras

    from tfthroughput import ThroughputMonitor

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    monitor, data = ThroughputMonitor(log_dir=tmp_path, verbose=0), keras.ops.ones((8, 1))
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(data, data, batch_size=1, callbacks=[monitor, failing], verbose=0)
    assert monitor.report.steps == 8
    assert "Ended early after step 8" in described(tmp_path)["state"]["message"]


def test_a_log_folder_that_is_deleted_in_mid_run_is_made_again(tmp_path, capsys):
    folder = tmp_path / "logs" / "run"
    for step in watch(range(100), log_dir=folder, verbose=0):
        if step == 10:
            shutil.rmtree(folder.parent.rename(tmp_path / "deleted"), ignore_errors=True)
    assert capsys.readouterr().err.count("was deleted or moved") == 1
    assert Report.load(folder).steps == 100
    run = described(folder)
    assert run["series"][STEP_TAG]["steps"][-1] == 100
    assert run["state"]["name"] == "finished"
