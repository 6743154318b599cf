"""A worker: runs the cursor for every loop iteration, and the payload for those in its tasks."""

import collections
import contextlib
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel, Stopped
from tfthroughput._exec.errors import summary_of
from tfthroughput._exec.messages import Began, Claim, Replace, Result, Task
from tfthroughput._exec.serialization import pack
from tfthroughput._speculate import chunks
from tfthroughput._speculate.inspection import Inspection, iteration_fields, walks_for
from tfthroughput._speculate.job import SourceJob, side_effects
from tfthroughput._speculate.messages import Evidence, Waiting
from tfthroughput._speculate.once import Computed, WorkerLines
from tfthroughput._speculate.runtime import CountedIteration, Iteration, is_refused_write, runtime
from tfthroughput._speculate.steering import PendingEdits, TimedEdit
from tfthroughput._speculate.warm_up import clocks
from tfthroughput._state import journal, large
from tfthroughput._state.scratch import Accesses, Tracker
from tfthroughput._state.walk import Uncheckable
from tfthroughput._util.log import logger, tolerating

_SLOW_S = 0.03
_WRITES = "loading writes to a large array, which later batches may use"


@dataclass(frozen=True)
class WorkerJob(SourceJob):
    """Each task is a loop iteration, by number. Its work, if any, is how many to do from there.

    Attributes:
        imports: Modules that the payload needs.
        computed: The latest result of each line that the leader runs for all.
    """

    imports: Mapping[str, str | None] = field(default_factory=dict)
    computed: tuple[Computed, ...] = ()
    repeats = "cursor"

    @property
    def modules(self) -> Mapping[str, str | None]:
        return {**super().modules, **self.imports}

    def run(self, channel: Channel) -> None:
        _Worker(channel, self).run()


class _OwnIteration(CountedIteration):
    """The iteration of a task. For a chunk it is entered again for each of the others."""

    looks = True
    _inspection: Inspection

    def __init__(self, worker: "_Worker", task: Task, index: int) -> None:
        super().__init__(task.number, worker.rewrite.regions[index])
        self._worker, self._task, self._walks = worker, task, worker.walks[index]
        self._guards = contextlib.ExitStack()
        self._result, self._has_frozen = Result(task.number), False
        self._numbers = range(task.number, task.number + (task.work or 1))
        self._chunk = chunks.Elements() if len(self._numbers) > 1 else None
        self._goes_on = False

    def open(self, variables: dict[str, Any], namespace: dict[str, Any]) -> bool:
        if self._goes_on:
            self._inspection.seed(self.number)
            runtime.full, self._goes_on = True, False
            return True
        if self._task.is_retry:
            self._worker.channel.send(Began())
        assert large.digests
        try:
            large.digests.is_hasty = True
            self._inspection = Inspection(self._walks, self.region, variables, namespace)
        except Uncheckable as error:
            self._result, self.looks = Result(self.number, details=str(error)), False
            return False
        finally:
            large.digests.is_hasty = False
        self._inspection.seed(self.number)
        self._guards.enter_context(self._inspection.guarding())
        self._has_frozen = bool(self._inspection.walk.large_arrays)
        self._worker.channel.claim = Claim(self.number, time.time(), self._inspection.before)
        self._worker.channel.begin_work()
        self._inspection.begin_payload()
        runtime.full, self._started = True, self._worker.now()
        return True

    def close(self, variables: dict[str, Any]) -> None:
        if self._chunk:
            with tolerating("send an element from a worker", Exception):  # The leader will tell.
                self._chunk.add(variables[self.region.yielded or ""])
                self._goes_on = self.number + 1 in self._numbers and not self.swallowed
                if not self._goes_on:
                    self._conclude(variables)
        else:
            self._conclude(variables)

    def cut_short(self) -> None:
        """Answers with what there is, since the source has ended."""
        self._conclude({})
        self._answer(None)

    def _conclude(self, variables: dict[str, Any]) -> None:
        seconds = self._worker.now() - self._started
        self._worker.is_slow = seconds > _SLOW_S
        self._guards.close()
        inspection, region = self._inspection, self.region
        accesses = inspection.numbered(runtime.tracker.end()) if runtime.tracker else Accesses()
        if self.swallowed:
            return
        try:
            after, reads = inspection.after(variables), inspection.reads()
            memory = self._worker.channel.memory(self._task.address)
            is_element = runtime.is_top and region.yielded in variables and self.jump is None
            if self._chunk:
                value, is_element = pack(self._chunk.blocks(), memory), True
            elif self._worker.is_replay:
                value = pack(iteration_fields(region, variables, is_element), memory)
            elif is_element and region.yielded:
                value = pack([Block.of(variables[region.yielded])], memory)
            else:
                outputs = {name: variables[name] for name in region.outputs if name in variables}
                value = pack(outputs, memory, inspection.refer_past_memos())
            entries = inspection.memo_log.used(inspection.walk.memo_dicts)
            has_changed = entries is None or not inspection.has_same_items(reads)
            added = entries and inspection.memo_log.pickled(inspection.refer)
        except Exception as error:  # Pickling runs the user's code.
            why = f"what is loaded cannot be sent from a worker ({error})"
            self._result = Result(self._task.number, details=why)
        else:
            evidence = Evidence(
                inspection.before,
                after,
                reads,
                has_changed,
                self.jump,
                is_element,
                accesses,
                seconds,
                side_effects().has_acted,
                entries or [],
                added or None,
                self._numbers.index(self.number) + 1,
                runtime.streams.left_for_tail(),
            )
            self._result = Result(self._task.number, value, evidence)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        self._worker.unfinished = self if self._goes_on else None
        if not self._goes_on:
            self._answer(error)

    def _answer(self, error: BaseException | None) -> None:
        self._guards.close()
        if runtime.tracker:
            runtime.tracker.end()
        if self._has_frozen and is_refused_write(self.swallowed or error):
            self._result = Result(self._task.number, details=_WRITES)
        self._worker.payload_error = error
        self._worker.answer(self._result)


class _Worker:
    def __init__(self, channel: Channel, job: WorkerJob) -> None:
        assert job.rewrite
        self.channel, self.rewrite, self._job = channel, job.rewrite, job
        self.walks = walks_for(job.rewrite)
        self.payload_error: BaseException | None = None
        self.unfinished: _OwnIteration | None = None
        self._tasks: collections.deque[Task] = collections.deque()
        self._lines = WorkerLines(() if job.variant else job.computed, self._wait_for_leader)
        self._edits: PendingEdits | None = None
        self._count = self._answered = 0
        self.is_slow, self.is_replay = False, bool(job.variant)

    def now(self) -> float:
        """Telling work from queueing for a core takes time, and only matters for quick work."""
        return time.perf_counter() if self.is_slow else clocks(self._answered)[0]

    def run(self) -> None:
        """Answers every task, with an empty result if it cannot do it."""
        problem = None
        try:
            loaded, _ = self._job.load(self.channel)
            ledger = functools.cache(functools.partial(journal.ledger_of_copy, loaded))
            self._edits = PendingEdits(ledger, self._job.edits)
            runtime.reset(self._next_iteration, full=False)
            runtime.once = self._lines
            runtime.at_yield = self._edit_between_elements if self._job.edits else None
            if self._job.tracks_scratch:
                runtime.tracker = Tracker(self.rewrite.lasting_attributes, runtime.is_in_payload)
            self.channel.seeking_since = time.perf_counter()
            for _ in self._job.elements(loaded):
                pass
            if self.unfinished:
                self.unfinished.cut_short()
        except Stopped:
            raise
        except BaseException as error:  # The leader meets it too, if it is the source's own.
            logger.debug("A worker left the loop", exc_info=True)
            problem = f"a worker could not follow the loop ({summary_of(error)})"
            may_pass = error is self.payload_error or isinstance(error, OSError)
            if is_refused_write(error):
                problem = _WRITES
            elif may_pass and not isinstance(error, NameError) and not side_effects().actions:
                self.channel.send(Replace(problem))
                while True:
                    self.channel.receive()
        while True:
            self.channel.seeking_since = None
            self.answer(Result(self._next_task().number, details=problem))

    def answer(self, result: Result) -> None:
        self.channel.end_work()
        self._tasks.popleft()
        self._answered += 1
        self.channel.send(result)
        self.channel.seeking_since = time.perf_counter()

    def _receive(self) -> object:
        message = self.channel.receive()
        if isinstance(message, Task):
            self._tasks.append(message)
        elif isinstance(message, Computed):
            self._lines.add(message)
        elif isinstance(message, TimedEdit) and self._edits:
            self._edits.waiting.append(message)
        return message

    def _next_task(self) -> Task:
        while not self._tasks:
            self._receive()
        return self._tasks[0]

    def _wait_for_leader(self) -> bool:
        self.channel.seeking_since = None
        message = self._receive()
        self.channel.seeking_since = time.perf_counter()
        return not (isinstance(message, Waiting) and message.number >= self._count)

    def _edit_between_elements(self) -> None:
        assert self._edits
        self._edits.apply(lambda t: t.element is not None and (t.iteration or 0) <= self._count)

    def _next_iteration(self, index: int) -> Iteration:
        number, self._count = self._count, self._count + 1
        if self.unfinished:
            self.unfinished.number = number
            return self.unfinished
        self.channel.seeking_since = None
        task = self._next_task()
        if self._edits and self._edits.waiting:
            self._edits.apply(lambda timed: (timed.iteration or 0) <= number)
        if number == task.number:
            return _OwnIteration(self, task, index)
        if self.channel.is_stopped:
            raise Stopped
        self.channel.seeking_since = time.perf_counter()
        return CountedIteration(number, self.rewrite.regions[index])
