"""Calls in a loop, a slow first epoch, a single stall, other programs, and a run that is killed."""

import subprocess
import sys
import time

import pytest

from benchmarks import monitor_workloads as w
from tests.converter.helpers import counting
from tests.monitor.helpers import HOUR_S, codes, fit, problems, start, watched
from tfthroughput import Loader, Report, ThroughputMonitor, watch
from tfthroughput._core import activity
from tfthroughput._diagnosis.measurements import Measurements, Times
from tfthroughput._monitor import other_programs, session
from tfthroughput._monitor.exceptional_steps import ExceptionalSteps
from tfthroughput._monitor.source_profile import SourceProfile
from tfthroughput._monitor.step_statistics import Step, StepStatistics


@pytest.fixture(scope="module")
def model():
    return w.model_of()


def test_fit_in_a_loop_prints_one_report_and_keeps_them_all(model, tmp_path, at_exit, capsys):
    for _ in range(4):
        model.fit(w.X, w.Y, callbacks=[ThroughputMonitor(log_dir=tmp_path)], verbose=0)
    [summarise] = at_exit
    summarise()
    output = capsys.readouterr().out
    assert [output.count(words) for words in ("Next:", "is called in a loop")] == [1, 1]
    assert output.endswith("was called 4 times, for 4 steps: 4 too-short.\n")
    assert [Report.load(path).steps for path in tmp_path.glob("calls/*")] == [1] * 4


def test_calls_that_follow_each_other_each_get_their_report(model, capsys):
    fit(model, w.Indexed(0, 1), monitor=ThroughputMonitor())
    fit(model, w.Indexed(0, 1), monitor=ThroughputMonitor())
    assert capsys.readouterr().out.count("Next:") == 2


def test_predict_for_each_sample_is_named_once(model, capsys):
    monitor = ThroughputMonitor()
    for sample in w.X[:11]:
        model.predict(sample[None], callbacks=[monitor], verbose=0)
    assert "predict-in-a-loop" in problems(monitor.report)
    assert capsys.readouterr().out.count("[predict-in-a-loop]") == 1


class Fetches:
    """Twelve batches a pass, each of which takes `hours(number)` on the skipping clock."""

    def __init__(self, clock, hours):
        self.clock, self.hours, self.count = clock, hours, 0

    def __iter__(self):
        for _ in range(12):
            self.count += 1
            yield self.clock.skip(self.hours(self.count))


def passes(clock, hours, count):
    loop = watch(Fetches(clock, hours), verbose=0)
    for _ in range(count):
        for _ in loop:
            clock.skip(1)
    return loop.report


def test_a_first_epoch_that_fills_a_cache_is_warm_up(clock):
    report = passes(clock, lambda n: 5 * (n <= 12), 3)
    assert (report.verdict, "slow-first-epoch" in codes(report)) == ("compute-bound", True)
    assert report.warmup_s == pytest.approx(72 * HOUR_S, rel=0.01)
    assert passes(clock, lambda n: 5, 3).verdict == "input-bound"


def set_apart(waits_s, epoch, has_store=True, first_wait_s=0.0):
    """A run of 0.1 s steps with these waits, after a first step that is warm-up."""
    steps, statistics = ExceptionalSteps(), StepStatistics()
    for number, wait_s in enumerate([first_wait_s, *waits_s], 1):
        step = Step(Times(1, 1, 32, wait_s, 0.09, 0.01), {"Logger": 0.01}, number)
        statistics.add(step)
        steps.add(step, is_first=number == 1, in_first_epoch=number <= epoch)
    return steps.set_apart(Measurements(**statistics.read()), has_store=has_store)


@pytest.mark.parametrize("epoch", [10, 25, 33, 45, 999])
def test_the_pass_that_fills_a_store_is_warm_up_wherever_epochs_end(epoch):
    run = set_apart([0.5] * 32 + [0.0] * 30, epoch)
    assert (run.times.steps, run.times.wait_s) == (30, pytest.approx(0))
    assert run.warmup_s == pytest.approx(0.1 + 32 * 0.6)
    assert run.callbacks_s == {"Logger": pytest.approx(0.3)}


def test_a_store_that_only_halves_the_wait_gives_the_later_figures():
    run = set_apart([1.0] * 29 + [0.5] * 30, 30)
    assert (run.times.steps, run.times.wait_s) == (30, pytest.approx(15))


def test_a_long_start_does_not_keep_the_first_epoch_in_the_figures():
    run = set_apart([0.5] * 19 + [0.0] * 20, 20, has_store=False, first_wait_s=30)
    assert (run.stall.step, run.times.steps, run.times.wait_s) == (1, 20, pytest.approx(0))


@pytest.mark.parametrize(
    ("waits_s", "has_store"),
    [
        ([0.5] * 32 + [0.0] * 30, False),
        ([0.5] * 50 + [0.0] * 10, True),
        ([0.5, 0.4, 0.6] * 20, True),
        *((([1.0] + [0.0] * 15) * bursts, True) for bursts in (1, 2, 3, 4, 9)),
    ],
)
def test_a_wait_that_may_come_back_stays_in_the_figures(waits_s, has_store):
    run = set_apart(waits_s, 999, has_store)
    assert (run.slow_first_epoch, run.times.wait_s) == (None, pytest.approx(sum(waits_s)))


def forty():
    for number in range(40):
        time.sleep(0.005)
        yield number


@pytest.mark.parametrize(("workers", "cache"), [(0, False), (0, True), (1, False), (1, True)])
def test_a_converted_source_is_seen_to_be_cached(workers, cache):
    profile = SourceProfile()
    with Loader(forty, workers=workers, cache=cache) as loader:
        profile.poll_feeds(count=False)
        for _ in range(2):
            assert len(list(loader)) == 40
            profile.poll_feeds()
    assert profile.reads_a_store() == cache


@pytest.mark.parametrize("cache", [False, True])
def test_a_run_that_is_filling_its_cache_is_told_to_go_on(cache):
    with Loader(forty, workers=1, cache=cache) as loader:
        report = watched(loader, lambda batch: None, 35)
    assert ("the cache is filling" in report.next_step) == cache


@pytest.mark.parametrize("step", [1, 9])
def test_one_long_wait_is_named_even_in_the_first_step(clock, step):
    report = passes(clock, lambda n: 99 * (n == step), 2)
    assert problems(report)["long-stall"].startswith(f"Step {step} stood still for 356")


def test_one_long_pause_between_steps_is_not_overhead():
    steps, total = ExceptionalSteps(), Times()
    for number in range(2, 50):
        times = Times(1, 1, 32, compute_s=0.05, overhead_s=60 * (number == 20))
        steps.add(Step(times, {}, number), is_first=False, in_first_epoch=True)
        total += times
    run = steps.set_apart(Measurements(steps=49, times=total))
    assert (run.times.overhead_s, run.stall.step, run.stall.is_wait) == (0, 20, False)


def test_a_saved_report_keeps_up_with_the_first_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "FIRST_REPORT_S", 0)
    monkeypatch.setattr(session, "_SAVE_INTERVAL_S", 999)
    seen, deadline = set(), time.monotonic() + 120
    for _ in watch(iter(int, 1), log_dir=tmp_path, verbose=0):
        time.sleep(0.02)
        if (tmp_path / "report.json").exists():
            seen.add(Report.load(tmp_path).steps)
        if len(seen) > 1 or time.monotonic() > deadline:
            break
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("cores", "cpus", "busy", "runnable", "free"),
    [(2, 64, 30, 30, 2), (8, 8, 1, 1, 64 / 9), (2, 2, 1.7, 6, 0.5), (4, 4, 0, 0, 4)],
)
def test_the_cores_that_are_left(cores, cpus, busy, runnable, free):
    assert other_programs.free_cores(cores, cpus, busy, runnable) == pytest.approx(free)


def test_the_work_of_a_child_process_is_not_another_programs():
    before = other_programs._own_s(seen := {})
    burn = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", burn], **pipes) as child:
        child.stdout.readline()
        alive = other_programs._own_s(seen)
        child.communicate(b"\n")
    assert min(alive, other_programs._own_s(seen)) - before >= 0.25


def test_a_run_that_is_killed_leaves_a_report_of_its_steps(tmp_path):
    with start("tests.monitor.endless_run", tmp_path) as process:
        try:
            while not (tmp_path / "report.json").exists() or Report.load(tmp_path).steps < 20:
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.1)
        finally:
            process.kill()
    report = Report.load(tmp_path)
    assert report.steps >= 20
    assert report.step_ms >= 10


def test_an_idle_loader_is_not_blamed_for_another_loops_stall():
    with Loader(counting(), workers=1) as loader:
        while not any(status.current_line for status in activity.loader_statuses()):
            next(loader)
        profile = SourceProfile()
        profile.poll_feeds(count=False)
        assert profile.feed_line() is None
        for _ in range(30):
            next(loader)
        profile.poll_feeds()
        assert profile.feed_line()[0].endswith("helpers.py")
