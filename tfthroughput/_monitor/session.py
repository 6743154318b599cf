"""One monitored run: its loops, the thread that watches them, and the reports that come of it."""

import atexit
import dataclasses
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from tfthroughput import _gpu as gpu
from tfthroughput._diagnosis import Report, diagnose, words
from tfthroughput._diagnosis.judge import rates
from tfthroughput._diagnosis.measurements import Setup
from tfthroughput._events import SLOWEST_TAG
from tfthroughput._events.status import Status
from tfthroughput._monitor import frameworks, repeated_calls, sampler, stacks
from tfthroughput._monitor.loop import Loop
from tfthroughput._monitor.memory_growth import MemoryGrowth
from tfthroughput._monitor.other_programs import OtherPrograms
from tfthroughput._monitor.outputs import Console, LogFolder, report_failure, run_folder
from tfthroughput._monitor.profiler import Profiler
from tfthroughput._monitor.run_status import current_status
from tfthroughput._util import machine
from tfthroughput._util.log import tolerating

FIRST_REPORT_S = 2.0
ALL_CLEAR_S = 15.0
_LONG_CALL_S = 60.0  # A call that takes this long gets its report even in a loop.
_SAVE_INTERVAL_S = 2.0
_POLL_S = 0.5
_PATIENCE_S = 5.0


class Session:
    """Runs between `open` and `close`, which may be repeated.

    Keras calls no hook when `fit` raises. The session's thread notices that the frame of `fit`,
    the `anchor`, has gone, and closes the session itself.

    Attributes:
        active: The loop that the training thread is in.
        mid_line: Whether a progress bar leaves the cursor in the middle of a line.
        failed: Whether the monitor has broken down. It then keeps out of the way.
        completed: Whether a close now would be the run's normal end.
        on_close: What to undo at the close.
    """

    def __init__(self, mode: str, model: Any = None) -> None:
        self.mode = mode
        self.loop = self.active = Loop()
        self.loop.has_body = mode == "watch"
        self.validation: Loop | None = None
        self.console: Console | None = None
        self.profiler: Profiler | None = None
        self.mid_line = False
        self.epochs_planned = 1
        self.failed = self.completed = False
        self.on_close: list[Callable[[], None]] = []
        self.trainer = threading.get_ident()
        self._model = model
        self._anchor: FrameType | None = None
        self._log_dirs: list[Path] = []
        self._folders: list[LogFolder] = []
        self._logged_steps = 0
        self._setup: Setup | None = None
        self._gpu = gpu.GpuSampler()
        self._others = OtherPrograms()
        self._memory = MemoryGrowth()
        self._calls: repeated_calls.RepeatedCalls | None = None
        self._warmup_cards: tuple[gpu.CardSummary, ...] = ()
        self._cause: gpu.Cause | None = None
        self._cause_finder: threading.Thread | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._closing = threading.Lock()
        self._pid = os.getpid()
        self._final: Report | None = None
        self._said: set[str] = set()
        self._opened_at = time.perf_counter()
        self._warm_at = self._check_at = 0.0
        self._earlier_s = self._resumed_at = 0.0
        self._validation_s = self._validation_began = self._validation_setup_s = 0.0
        self._validation_step = 0
        self._plotted_work = (time.perf_counter(), 0.0, 0.0)

    def guard(self, action: Callable[..., Any], *args: Any) -> Any:
        """Runs some of the monitor's own work, whose failure must not end the user's run."""
        if self.failed:
            return None
        try:
            return action(*args)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Stops measuring, and says so once."""
        said, self.failed = self.failed, True
        self._stop.set()
        if not said:
            report_failure(error)

    def log_to(self, log_dir: Path) -> None:
        if log_dir not in self._log_dirs:
            self._log_dirs.append(log_dir)

    def folder(self, log_dir: Path) -> Path:
        return run_folder(log_dir, self.mode, frameworks.find_host()[0])

    def open_logs(self, first_step: int = 0) -> None:
        for log_dir in self._log_dirs[len(self._folders) :]:
            self._folders.append(LogFolder(self.folder(log_dir), first_step))

    def open(self, anchor: FrameType | None = None) -> None:
        self.trainer, self._anchor, self._final = threading.get_ident(), anchor, None
        self.completed = self.mode == "watch"  # Its loop may be left at any step.
        if anchor and (calls := repeated_calls.count_call(self.mode, anchor)):
            self._calls, self._said = calls, calls.said
        self._logged_steps = self.loop.steps
        self._warmup_cards = self._gpu.summary()
        self._gpu.start()
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, name="tfthroughput-monitor", daemon=True
        )
        self.loop.resume()
        self._resumed_at = self.loop.clock.since
        self._thread.start()
        atexit.register(self.close)

    def add_warm_up(self, seconds: float) -> None:
        """Counts a time that the call spent before it began the run."""
        self._earlier_s += seconds
        self.loop.statistics.leave_out(0, seconds)

    def _watch(self) -> None:
        stop = self._stop
        self.guard(self._sample_until, stop)
        if self.failed or not stop.is_set():
            self.close()

    def _sample_until(self, stop: threading.Event) -> None:
        watcher = sampler.Sampler(self.trainer, self._anchor, stop)
        began = time.perf_counter()
        poll_at, save_at, saved_steps = began, began + FIRST_REPORT_S, None
        try:
            while not stop.is_set() and watcher.anchored:
                watcher.sample(loop := self.active)
                if (message := watcher.stall(loop) or self._validation_notice()) and self.console:
                    self.console.say(message, mid_line=self.mid_line)
                if self.loop.calls > 1 and loop.memory_bytes and self.mode != "predict":
                    self._memory.check(loop.memory_bytes, self._anchor)
                if loop.starved() and not stop.is_set():
                    loop.stages.poll(_POLL_S / 5)
                if (now := time.perf_counter()) >= poll_at and not stop.is_set():
                    poll_at = now + (_POLL_S if loop.calls > 10 else _POLL_S / 5)
                    self.active.profile.poll_feeds()
                    self.active.stages.poll(_POLL_S / 5)
                    self._others.poll()
                    self._plot()
                    self._log_progress(watcher.source_line(self.active))
                    # A run that is killed leaves its last report, which should not be far behind.
                    is_behind = saved_steps is not None and self.loop.steps > 2 * saved_steps
                    if (now >= save_at or is_behind) and self._folders:
                        saved_steps = self.loop.steps
                        save_at = now + min(60.0, max(_SAVE_INTERVAL_S, (now - began) / 10))
                        self._save(self._diagnose())
        finally:
            watcher.close()

    def _validation_notice(self) -> str | None:
        """Keras shows nothing during validation, so a long one looks like a freeze."""
        length_s = time.perf_counter() - self._validation_began
        if self.active is self.loop or length_s < sampler.STALL_S or "validating" in self._said:
            return None
        self._said.add("validating")
        steps = words.counted(self.active.steps - self._validation_step, "step")
        text = f"Validating, which the progress bar does not show: {steps} in {length_s:.0f} s."
        if self.active.runs_to_the_end and not self.active.has_length and self.active.epochs == 1:
            text += " If the validation data is endless, so is this: give fit() validation_steps=."
        return text

    def _plot(self) -> None:
        intervals = self.loop.statistics.intervals
        while intervals and self._folders:
            step, times, slowest_step, slowest_s = intervals.popleft()
            times = self.loop.body.rebooked(times)
            values = {f"throughput/{k}": v for k, v in rates(times, self.loop.split).items()}
            if not intervals:
                values["throughput/worker_busy_fraction"] = self._worker_busy_fraction()
                for reading in self._gpu.latest():
                    values |= reading.scalars()
            for folder in self._folders:
                folder.scalars(slowest_step - self._logged_steps, {SLOWEST_TAG: 1000 * slowest_s})
                folder.scalars(max(0, step - self._logged_steps), values)

    def _log_progress(self, source_line: stacks.Line | None) -> None:
        if self._folders:
            loop = self.active
            self._log_status(current_status(loop, loop is not self.loop, source_line, self.trainer))

    def _log_end(self) -> None:
        ending = "finished" if self.completed else "interrupted"
        self._log_status(Status("unmonitored" if self.failed else ending))

    def _log_status(self, status: Status) -> None:
        if not self.failed:
            self.loop.catch_up()
        step = self.loop.statistics.steps - self._logged_steps
        for folder in self._folders:
            folder.status(dataclasses.replace(status, step=step, continues=self._logged_steps > 0))

    def _worker_busy_fraction(self) -> float | None:
        """Since the last figure. Workers report in bursts, so a brief stretch gives none."""
        work = (time.perf_counter(), *self.loop.profile.worker_seconds())
        length_s, busy_s, capacity_s = (
            now - then for now, then in zip(work, self._plotted_work, strict=True)
        )
        if capacity_s <= 0 or length_s < 0.9 * _POLL_S:
            return None
        self._plotted_work = work
        return min(1.0, busy_s / capacity_s)

    def _save(self, report: Report) -> None:
        for folder in self._folders:
            folder.report(report.steps - self._logged_steps, report)

    def _read_setup(self) -> None:
        self._setup = setup = frameworks.read_setup(self._model, self.mode)
        if setup.on_accelerator is False:

            def find() -> None:
                self._cause = self.guard(gpu.why_not_used, setup.backend)

            # It asks the driver, which may not answer.
            self._cause_finder = threading.Thread(target=find, name="tfthroughput-why", daemon=True)
            self._cause_finder.start()

    def step_begins(self, steps: int) -> None:
        if self.profiler and not self.profiler.done:
            done = self.loop.steps
            self.loop.left_out = self.profiler.step_begins(done + 1, done + steps)

    def step_ended(self) -> None:
        """Prints the report as soon as there is something new to say."""
        if self.loop.left_out and self.profiler:
            self.loop.drain()
            self.profiler.step_ends(self.loop.steps)
            self.loop.left_out = False
            self.loop.clock.take()
        now = self.loop.step_began
        if now < self._check_at:
            return
        if self._setup is None:
            self._read_setup()
            self._warmup_cards = self._gpu.summary()
            self._gpu.reset()
            self._warm_at, self._check_at = now, now + FIRST_REPORT_S
            self.loop.clock.resume()
        elif self.console and self.loop.calls >= 3:
            age_s = now - self._warm_at
            report = self._diagnose()
            soon = report.verdict == "too-short"
            self._check_at = now if soon else now + min(60.0, age_s / 2)
            calm = _news(report) <= {"compute-bound", "unknown"}
            if not soon and (not calm or (age_s >= ALL_CLEAR_S and not self._said)):
                self._announce(report, self.mid_line, False)

    def sign_off(self, *, mid_line: bool, again: bool = True) -> None:
        """Prints the last report; unless `again`, only if it has something new to say."""
        if self._final:
            self.guard(self._say_last, self._final, mid_line, again)
        if profiler := self.profiler:
            self.guard(lambda: profiler.explain_absence(self.loop.steps))

    def _say_last(self, report: Report, mid_line: bool, again: bool) -> None:
        calls, is_brief = self._calls, time.perf_counter() - self._opened_at < _LONG_CALL_S
        if calls and calls.count > 1 and is_brief and _news(report) <= self._said:
            if self.console:
                calls.went_unprinted(self.console)
        else:
            self._announce(report, mid_line, again)

    def _announce(self, report: Report, mid_line: bool, again: bool) -> None:
        news = _news(report)
        if self.console and (again or not news <= self._said):
            self._said |= news
            self.console.show(report, mid_line=mid_line)

    def validation_begins(self) -> Loop:
        loop = self.loop
        loop.drain()
        # What Keras has done since the last step was to get validation ready.
        ready_s = loop.clock.take_overhead()
        self._validation_setup_s = max(self._validation_setup_s, ready_s)
        loop.pause()
        self.validation = self.validation or Loop()
        self.validation.epoch_begins()
        self.validation.resume()
        self._validation_began = time.perf_counter() - ready_s
        self._validation_step = self.validation.steps
        self.active, self._gpu.paused = self.validation, True
        return self.validation

    def validation_ends(self) -> None:
        if self.active is not self.loop:
            self.active.pause()
            self.loop.resume()
            self._validation_s, self.active = self._validation_so_far_s(), self.loop
            self._gpu.paused = False

    def _validation_so_far_s(self) -> float:
        is_validating = self.active is not self.loop
        return self._validation_s + is_validating * (time.perf_counter() - self._validation_began)

    def _diagnose(self, is_finished: bool = False) -> Report:
        cores = machine.usable_cores()
        other_cores, free_cores = self._others.read(cores)
        cards = self._gpu.summary()
        if not any(card.samples for card in cards):  # The run was shorter than one interval.
            cards = self._warmup_cards or cards
        return diagnose(
            dataclasses.replace(
                self.loop.measurements(),
                mode=self.mode,
                validation=self.validation.measurements() if self.validation else None,
                validation_s=self._validation_so_far_s(),
                validation_setup_s=self._validation_setup_s,
                wall_s=self._earlier_s + self.loop.clock.now() - self._resumed_at,
                setup=self._setup or Setup(host=frameworks.find_host()[0]),
                gpus=cards,
                gpu_cause=self._cause,
                gpu_unavailable=self._gpu.unavailable,
                cores=cores,
                other_cores=other_cores,
                free_cores=free_cores,
                epochs_planned=self.epochs_planned,
                repeats=self._calls.count if self._calls else 1,
                caller=self._calls.place if self._calls else None,
                growth=self._memory.growth,
                mapped_bytes=self._memory.mapped_bytes(),
                is_finished=is_finished,
                free_memory_bytes=machine.free_memory_bytes(),
            )
        )

    def is_open(self) -> bool:
        """Closes the session first, if `fit` has been left and the thread has yet to notice."""
        anchor = self._anchor
        if anchor is not None and not stacks.is_on_stack(anchor, self.trainer):
            self.close()
        return self._thread is not None

    def report(self) -> Report | None:
        return self.guard(self._diagnose) if self.is_open() else self._final

    def close(self) -> None:
        """Ends the threads and writes the last report. Any thread may call it, at any time."""
        thread = self._thread
        if thread is None or os.getpid() != self._pid:
            return
        self._stop.set()
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(_PATIENCE_S)
        with self._closing:
            if self._thread is None:
                return
            try:
                self.guard(self._gpu.wait, _PATIENCE_S / 5)
                self.guard(self._gpu.stop)
                self.guard(self._conclude)
            finally:
                self._release()

    def _release(self) -> None:
        """Gives back all that the session holds. No failure keeps back the rest, or gets out."""
        actions = [self._gpu.stop, *reversed(self.on_close), self.active.relax]
        loops = [self.loop, self.validation] if self.mode != "watch" else []
        actions += [loop.stages.release for loop in loops if loop]
        actions += [self.profiler.stop] if self.profiler else []
        actions += [self._log_end, *(folder.close for folder in self._folders)]
        self.on_close = []
        for action in actions:
            with tolerating("tidy up after the monitor", Exception):
                action()
        self._folders = []
        self._thread = self._anchor = self._model = None
        atexit.unregister(self.close)

    def _conclude(self) -> None:
        self.active.abandon()
        self.loop.statistics.settle()
        if self._cause_finder:
            self._cause_finder.join(_PATIENCE_S)
        self._final = self._diagnose(is_finished=self.completed)
        self._earlier_s = self._final.wall_s
        self.open_logs()
        self._plot()
        self._save(self._final)
        if self._calls:
            self._calls.ended(self._final)
            for folder in self._folders if self.mode == "fit" else ():
                with tolerating("keep this call's report", OSError):
                    repeated_calls.save_call(folder.path, self._final)


def _news(report: Report) -> set[str]:
    problems = {finding["code"] for finding in report.findings if finding["severity"] == "problem"}
    return {report.verdict, *problems}
