"""One loop over batches as the training thread sees it: training, validation or a user's own."""

import dataclasses
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from tfthroughput._diagnosis.measurements import Measurements, ShortEpoch, Source, Times
from tfthroughput._monitor import batches, gil
from tfthroughput._monitor.batches import Batch
from tfthroughput._monitor.body_profile import BodyProfile
from tfthroughput._monitor.clock import COMPUTE, OVERHEAD, WAIT, StepClock, time_lost
from tfthroughput._monitor.exceptional_steps import ExceptionalSteps
from tfthroughput._monitor.source_profile import SourceProfile
from tfthroughput._monitor.stage_profile import StageProfile
from tfthroughput._monitor.step_statistics import Step, StepStatistics
from tfthroughput._util.log import logger, tolerating

T = TypeVar("T")

# What starting or ending a pass costs, over the cost of a fetch, with data that is all in memory.
PASS_FLOOR_S = 0.01
_GRAPH_FLOOR_S = 0.0005


class GraphFetch(NamedTuple):
    """A fetch from inside a graph, on the loop's clock."""

    asked: float
    arrived: float
    batch: Batch


class _Record(NamedTuple):
    spent: dict[str, float]
    batches: Sequence[Batch]
    steps: int
    call: tuple[float, float]
    busy_until: float
    left_out: bool
    hurried: bool
    compiles: bool
    memory_bytes: int | None


def _lost_in_graph(
    began: float, ended: float, fetches: Sequence[GraphFetch]
) -> tuple[float, list[GraphFetch]]:
    """The time that a call lost to its fetches, and which of `fetches` are its own."""
    own = [fetch for fetch in fetches if began <= fetch.arrived <= ended]
    if len(own) < 2:
        return sum(fetch.arrived - fetch.asked for fetch in own), own
    # Leaving a graph takes about as long as entering it.
    ended -= min(own[0].asked - began, 2 * _GRAPH_FLOOR_S)
    return time_lost(own[0].asked, ended, [fetch[:2] for fetch in own]), own


def _with_graph_fetches(record: _Record, fetches: Sequence[GraphFetch]) -> _Record:
    """Takes the time lost to the call's own fetches out of its compute."""
    lost_s, own = _lost_in_graph(*record.call, fetches)
    if not own:
        return record
    # While the device was still at work on the call before, waiting cost nothing.
    lost_s -= max(0.0, min(record.busy_until, own[0].arrived) - own[0].asked)
    spent = record.spent
    lost_s = max(0.0, min(lost_s, spent[COMPUTE]))
    spent[COMPUTE] -= lost_s
    spent[OVERHEAD] += min(lost_s, _GRAPH_FLOOR_S)
    spent[WAIT] += max(0.0, lost_s - _GRAPH_FLOOR_S)
    return record._replace(batches=[fetch.batch for fetch in own])


def _gaps() -> Iterator[int]:
    """Plain steps between calibration steps. Uneven, so as not to keep time with a callback."""
    return itertools.chain((0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 9, 12, 16, 22), itertools.cycle((42, 46)))


class Loop:
    """Turns the events of a loop into steps in `StepStatistics`.

    Now and then a step is a calibration step. It waits for a device that runs ahead, to time it,
    and it shortens the switch interval if the source has a thread of its own: see `gil`.

    Attributes:
        source: What is known of the source before it has been watched.
        runs_to_the_end: Whether a pass lasts until the source ends, for want of a number of steps.
        has_length: Whether the source says how many batches it has.
        has_body: Whether the user's own code runs the steps.
        script_step: If the source is the script itself, which `wait_for` cannot call: the line at
            which each of its functions was during the last step.
        split: Whether the fetches can be seen. If not, only the length of a step is known.
        graph_fetches: If the model's call fetches from inside a graph, gives its latest fetches.
        most_backlog: How many calls may wait for `catch_up`.
        blocking: Whether each step waits for its result anyway.
        compiles_shapes: Whether each new shape compiles the model again.
        wait_for_device: Given a step's result, returns when the device has finished it.
        seen_compiling, memory_bytes: Set by the sampling thread.
        left_out: Whether the present step stays out of the figures.
    """

    def __init__(self, clock: StepClock | None = None) -> None:
        self.clock = clock or StepClock()
        self.statistics = StepStatistics()
        self.profile = SourceProfile()
        self.body = BodyProfile()
        self.stages = StageProfile()
        self.source = Source()
        self.runs_to_the_end = self.has_length = False
        self.has_body = False
        self.script_step: dict[CodeType, int] | None = None
        self.split = True
        self.graph_fetches: Callable[[], Sequence[GraphFetch]] | None = None
        self.most_backlog = 256
        self.blocking = True
        self.compiles_shapes = False
        self.describe: Callable[[Any], Sequence[Batch]] = batches.Describer().one
        self.wait_for_device: Callable[[Any], None] = lambda result: None
        self.seen_compiling = False
        self.memory_bytes: int | None = None
        self.left_out = False
        self.calls = 0
        self.epochs = 0
        self.step_began = self.clock.now()
        self._exceptional = ExceptionalSteps()
        self._batches: list[Batch] = []
        self._fetches: list[tuple[float, float]] = []
        self._batch_bytes: int | None = None
        self._gaps = _gaps()
        self._to_calibration = 0
        self._hurry = gil.Hurry()
        self._running = self._has_ended = False
        self._unread: list[Any] = []
        self._backlog: deque[_Record] = deque()
        self._entering = threading.Lock()
        self._call_began = self._call_ended = self._busy_until = self._idle_compute_s = 0.0
        self._recent_wait_s = self._recent_s = 0.0
        self._epoch_began = self._first_epoch = 0
        self._short_epoch: ShortEpoch | None = None

    def wait_for(self, get: Callable[[], T], floor_s: float) -> T:
        """Calls the source. Frames below this one are not the source's."""
        clock = self.clock
        phase = clock.phase
        clock.switch(WAIT)
        try:
            return get()
        finally:
            asked = clock.since
            clock.fetched(phase, floor_s)
            if phase == COMPUTE:
                self._fetches.append((asked, clock.since))

    def received(self, batch: Any) -> None:
        try:
            self._batches += self.describe(batch)
        except Exception:  # A batch is the user's object, and may refuse any question.
            logger.debug("Could not describe a batch", exc_info=True)
            self._batches.append(Batch(0, (), None))
        if not self._to_calibration:
            self.drain()

    def drain(self) -> None:
        """Waits for the device to finish the last step, if nothing has yet."""
        if self._unread:
            phase = self.clock.phase
            self.clock.switch(COMPUTE)
            self._read(self._unread.pop())
            self.clock.switch(phase)
            self.clock.device_idle()
            self._idle_compute_s = self.clock.spent(COMPUTE)

    def _read(self, result: Any) -> None:
        # A step can fail in any way, and the framework raises that again to its own reader.
        with tolerating("wait for a step's result", Exception):
            self.wait_for_device(result)

    def _hurry_if(self, wanted: bool) -> None:
        self._hurry.hold(wanted and self._running)

    def call_begins(self) -> None:
        self._fetches.clear()
        if self.graph_fetches and not self._to_calibration:
            self.drain()
        self._busy_until = self.clock.busy_until
        self._hurry_if(not self._to_calibration and self.profile.in_background)
        self.clock.switch(COMPUTE)
        self._call_began = self.clock.since

    def call_returned(self, result: Any, overlapped: bool = False) -> None:
        """`overlapped` means that the call fetched batches while the device computed others."""
        clock = self.clock
        if self.blocking or overlapped:
            self._read(result)
            if overlapped and len(fetches := self._fetches) > 1:
                clock.rebook(time_lost(fetches[0][0], clock.now(), fetches))
        elif self._to_calibration:
            clock.dispatched()
            self._unread[:] = [result]
        else:
            clock.switch(COMPUTE)
            call_s = clock.spent(COMPUTE) - self._idle_compute_s
            returned = clock.since
            self._read(result)
            lag_s = clock.switch(COMPUTE)
            if self.graph_fetches:
                call_s -= _lost_in_graph(self._call_began, returned, self.graph_fetches())[0]
            clock.device_timed(max(0.0, call_s) if self.calls else 0.0, lag_s)
        clock.switch(OVERHEAD)
        self._call_ended = clock.since

    def step_ends(self, steps: int = 1) -> None:
        """`steps` is how many batches the call took, for when they cannot be counted."""
        self._backlog.append(
            _Record(
                self.clock.take(),
                self._batches,
                steps,
                (self._call_began, self._call_ended),
                self._busy_until,
                self.left_out,
                self._hurry.held,
                self.compiles_shapes or self.seen_compiling,
                self.memory_bytes,
            )
        )
        self._batches, self.seen_compiling = [], False
        if not self.calls:
            self.catch_up()
            self.profile.end_warmup()
            self.stages.mark("warm-up")
        elif len(self._backlog) >= self.most_backlog:
            self.catch_up()
        self.calls += 1
        self.step_began, self._idle_compute_s = self.clock.since, 0.0
        self._to_calibration = (self._to_calibration or next(self._gaps) + 1) - 1
        self._hurry_if(not self._to_calibration and self.profile.in_background)

    def catch_up(self) -> None:
        """Enters the steps in the statistics. Any thread may call it.

        Code that runs once between two steps runs on cold caches, at a tenth of its speed. So the
        training thread only notes each step down, and this is done for many at a time.
        """
        with self._entering:
            records = [self._backlog.popleft() for _ in range(len(self._backlog))]
            fetches = self.graph_fetches() if records and self.graph_fetches else ()
            for record in records:
                self._enter(_with_graph_fetches(record, fetches) if fetches else record)

    def _enter(self, record: _Record) -> None:
        got, first = record.batches, not self.statistics.steps
        if first and not got:
            self.split = False
        step = self._step(record.spent, len(got) or record.steps, got, record.memory_bytes)
        times = step.times
        if record.left_out:
            self.statistics.leave_out(times.steps)
            return
        if not first and self.profile.in_background and not self.clock.runs_ahead:
            held = self.profile.holds_gil
            self.statistics.contention.add(times, hurried=record.hurried, gil_is_held=held)
        self.statistics.add(step, got[-1].shapes if got else (), compiles=record.compiles)
        corrected = step._replace(times=self.statistics.contention.corrected(times))
        self._exceptional.add(corrected, is_first=first, in_first_epoch=self.epochs <= 1)
        if got:
            self._batch_bytes = max(self._batch_bytes or 0, got[0].bytes or 0) or None
        if not first:
            self._recent_wait_s = 0.95 * self._recent_wait_s + times.wait_s
            self._recent_s = 0.95 * self._recent_s + times.total_s

    def _step(
        self, spent: dict[str, float], steps: int, got: Sequence[Batch], memory_bytes: int | None
    ) -> Step:
        wait_s, compute_s, overhead_s = (spent.pop(p, 0.0) for p in (WAIT, COMPUTE, OVERHEAD))
        parts = (max(0.0, wait_s), compute_s, sum(spent.values()), overhead_s)
        if not self.split:
            parts, spent = (0.0, sum(parts), 0.0, 0.0), {}
        times = Times(steps, min(1, steps), sum(batch.samples for batch in got), *parts)
        return Step(times, spent, self.statistics.steps + steps, memory_bytes)

    @property
    def steps(self) -> int:
        self.catch_up()
        return self.statistics.steps

    def starved(self) -> bool:
        """Whether it is worth finding out, just now, what the source is doing."""
        if self.calls < 10 or self._recent_wait_s > 0.08 * self._recent_s:
            return True
        usual_s = self._recent_s * 0.05 / (1 - 0.95**self.calls)
        late = self.clock.now() - self.step_began > 2 * usual_s + 0.05
        return late or self.statistics.contention.found

    def pass_ends(self) -> None:
        """What comes between epochs happens too seldom to be calibrated, so it is hurried."""
        self._has_ended = True
        self.drain()
        self._hurry_if(self.statistics.contention.found)

    def epoch_begins(self) -> None:
        if self.profile.reuse and self.profile.reuse.is_filling:
            self.drain()
            self.profile.poll_feeds()
        self._epoch_began = self.steps
        self.epochs += 1
        if self.epochs == 2:
            self.stages.mark("first epoch")

    def epoch_ends(self, epoch: int, asked: int | None, skipped: int) -> None:
        """Checks the length of an epoch, which began at step `skipped`, against what was asked."""
        steps = self.steps - self._epoch_began + skipped
        self._first_epoch = self._first_epoch or steps
        # All that a spent generator still gives is the two batches that Keras has kept.
        spent = steps <= 2 and self._first_epoch > steps
        if not self._short_epoch and (steps < asked if asked else spent):
            expected = asked or self._first_epoch
            self._short_epoch = ShortEpoch(epoch + 1, steps, expected, bool(asked))

    def resume(self) -> None:
        self._running = True
        self.clock.resume()
        self.step_began = self.clock.since
        self.profile.poll_feeds(count=False)

    def pause(self) -> None:
        """Books what has been spent since the last step. Time stops until `resume`."""
        self.drain()
        self.clock.take_overhead()  # Tidying up is no part of a step.
        if self.steps and self.split:
            rest = self._step(self.clock.take(), 0, (), self.memory_bytes)
            self.statistics.add(rest)
            self._exceptional.add(rest, is_first=False, in_first_epoch=self.epochs <= 1)
        self.abandon()

    def relax(self) -> None:
        self._running = False
        self._hurry.hold(False)
        self._unread.clear()

    def abandon(self) -> None:
        """Drops the step in progress. Safe from any thread once the loop has been left."""
        self.relax()
        self.catch_up()
        self.statistics.leave_out(len(self._batches))
        self._batches = []
        self.clock.take()
        self.profile.poll_feeds()

    def measurements(self) -> Measurements:
        self.catch_up()
        stages = self.stages.read("warm-up")
        has_store = self.profile.reads_a_store() or any(s.method == "cache" for s in stages)
        run = Measurements(**self.statistics.read())
        run = self._exceptional.set_apart(run, has_store=has_store)
        run = self.body.fill_in(run, self.calls)
        step_s = run.times.per_step(run.times.total_s)
        if run.slow_first_epoch:
            stages = self.stages.read("first epoch")
        source = self.profile.read(
            dataclasses.replace(
                self.source,
                batch_bytes=self._batch_bytes,
                stages=stages,
                frozen_draws=self.stages.frozen_draws,
                leaky_split=self.stages.leaky_split,
                is_finite=self.runs_to_the_end and (self.has_length or self._has_ended),
            ),
            step_s,
            steps=run.steps,
            overlaps=self.clock.runs_ahead,
            has_states=sys.platform == "linux",
        )
        return dataclasses.replace(
            run,
            epochs=self.epochs,
            iterators=self.stages.iterators,
            split=self.split,
            short_epoch=self._short_epoch,
            source=source,
            cpu_s=self.profile.process_cpu_s(step_s),
        )


class TimedIterator(Iterator[T]):
    """A Python iterator whose fetches are booked to a loop."""

    def __init__(self, get_next: Callable[[], T], loop: Loop, floor_s: float) -> None:
        self._next = get_next
        self._loop = loop
        self._floor_s = floor_s
        self._extra_s = PASS_FLOOR_S

    def __next__(self) -> T:
        floor_s, self._extra_s = self._floor_s + self._extra_s, 0.0
        batch = self._loop.wait_for(self._next, floor_s)
        self._loop.received(batch)
        return batch
