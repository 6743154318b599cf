"""The stage that reads a source from a leader or a thread, and relays its workers' results."""

import collections
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._core.shared_memory import address_of
from tfthroughput._core.stacker import Stacker
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._exec.autotuner import Autotuner
from tfthroughput._exec.errors import error_of
from tfthroughput._exec.executor import Worker
from tfthroughput._exec.messages import Died, GoAhead, MayRemove, Replace, Result
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._exec.sender import Chunk
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate import audit, chunks, messages
from tfthroughput._speculate.leader import InProcessJob, LeaderJob
from tfthroughput._speculate.once import Computed
from tfthroughput._speculate.removals import REMOVE_LATER
from tfthroughput._speculate.steering import Edited, TimedEdit
from tfthroughput._speculate.worker import WorkerJob
from tfthroughput._state.journal import Entry

_HISTORY = 8  # The iterations that a new process does before one that is suspect.


@dataclass
class EpochStatus:
    """Status of one epoch, shared by the source's stage and the pipeline.

    Attributes:
        on_serial: Called with the reason when the source turns out not to run in parallel.
        on_edited: Called with the name of a late edit, and the position from which it holds.
        may_jump: Whether the cursor alone may be run to reach the first wanted element.
        late_edits: The user's changes that have yet to be sent to the running copies.
        edits: All of them, by their numbers.
        edited_at: For each that the leader has made, the elements that came before it.
        journal: What the source has changed in itself.
        definitions: The user's classes that workers know by position.
        reads_ahead: Whether the source may run further than has been asked for.
        block_count: Says how many small elements may now travel together.
        is_clean: Whether workers' results were used, and none was rejected.
        scratch: What has been learnt about scratch attributes, as in `Limits`.
        hidden: Why only the user's own objects can run later epochs, if that has been found.
        end: Set when the source has ended.
    """

    on_serial: Callable[[Refusal | None], None]
    on_edited: Callable[[str, int], None]
    may_jump: bool
    late_edits: collections.deque[TimedEdit] = field(default_factory=collections.deque)
    edits: dict[int, TimedEdit] = field(default_factory=dict)
    edited_at: dict[int, int] = field(default_factory=dict)
    journal: collections.deque[Entry] = field(default_factory=collections.deque)
    definitions: list[Any] = field(default_factory=list)
    reads_ahead: bool = True
    block_count: Callable[[], int] = lambda: Stacker.BLOCK_COUNT
    has_drawn: bool = False
    is_clean: bool = False
    scratch: str = "unknown"
    hidden: Refusal | None = None
    end: messages.End | None = None


class StreamStage(Stage):
    """The elements that a job streams. It only moves while its blocks are asked for.

    Args:
        job: Runs the source, from the element that its limits say.
        leaders: The pool that it runs in.
        workers: The pool for the loop's iterations, if a leader asks for workers.
        autotuner: How many of those to use.
        audit: Says which of their results the leader is to compute too.
    """

    def __init__(
        self,
        job: LeaderJob | InProcessJob,
        status: EpochStatus,
        leaders: WorkerPool,
        workers: WorkerPool,
        autotuner: Autotuner,
        audit: audit.Audit,
    ) -> None:
        super().__init__()
        self._audit = audit
        self._suspicion: messages.Audited | None = None
        self._status, self._workers, self._autotuner = status, workers, autotuner
        self._received = job.limits.skip
        if status.may_jump and job.limits.skip and not job.limits.may_jump:
            job = replace(job, limits=replace(job.limits, may_start_jumping=True))
        self._leader = Scheduler(leaders, job, self._describe, listener=self._from_leader)
        self._job, self._read_numbers = job, itertools.count()
        self._iterations: Scheduler | None = None
        self._numbers: range | None = None  # The iterations that have yet to be submitted.
        self._untimed: list[TimedEdit] = []
        self._late: set[int] = set()
        self._computed: dict[int, Computed] = {}
        self._replaced, self._chunk_size = 0, 1
        self._removal: MayRemove | None = None  # The leader's latest.
        self._questions = collections.defaultdict[int, list[tuple[Worker, MayRemove]]](list)
        self._has_caught_up = False  # An edit that came sooner would change what has been skipped.
        self._ready: collections.deque[list[Block]] = collections.deque()
        self._last: Result | None = None

    def _describe(self, number: int) -> str:
        return f"batch {self._received}"

    def _blocks(self) -> Blocks:
        try:
            while self._ready or not self._last:
                if self._suspicion and not self._ready:
                    yield from self._investigate(self._suspicion)
                self._relay()
                blocks: list[Any] = self._ready.popleft() if self._ready else [None]
                while blocks:  # No block is kept here, since its memory is wanted for the next.
                    yield blocks.pop(0)
            if self._last.failure:
                raise error_of(self._last.failure, self._status.definitions)
            self._status.end = self._last.details
        finally:
            self._stop_workers(1.0 if self._status.end else 0.2)
            self._leader.close(1.0 if self._status.end else 0.2)

    def _relay(self) -> None:
        """Handles messages until a block is ready and none is waiting, or for one heartbeat."""
        deadline = time.monotonic() + HEARTBEAT_S
        while not (self._last or self._suspicion) and (left_s := deadline - time.monotonic()) > 0:
            while self._leader.has_room(len(self._ready) - self._extra_room()) and (
                self._status.reads_ahead or not (self._ready or self._leader.tasks)
            ):
                self._leader.submit(next(self._read_numbers), lambda _: self._status.block_count())
            while self._status.late_edits and self._has_caught_up:
                self._steer(self._status.late_edits.popleft())
            others = [self._iterations] if self._iterations else []
            for iterations in others if self._numbers else ():
                iterations.shrink()
                while self._numbers and iterations.has_room():
                    self._submit(iterations, self._numbers)
            if not self._leader.wait(0.0 if self._ready else left_s, *others) and self._ready:
                return

    def _submit(self, iterations: Scheduler, numbers: range) -> None:
        """Submits the next task. No chunk may hold an audit, an edit or an unwanted element."""
        count = 1
        if self._chunk_size > 1 and not (self._audit.is_near or self._untimed):
            edits = [edit.iteration or 0 for edit in list(self._status.edits.values())]
            if numbers[0] >= max([self._job.limits.skip, *edits]):
                count = chunks.size_at(numbers[0], self._chunk_size, self._job.limits.batch_size)
        self._numbers = numbers[count:]
        iterations.submit(numbers[0], lambda _: count)

    def _extra_room(self) -> int:
        """The small results of many workers come in bursts, which the leader passes on at once."""
        is_small = self._iterations and not self._workers.segments.size
        return self._autotuner.count // 2 - 1 if is_small and self._autotuner.count > 4 else 0

    def _from_leader(self, leader: Worker, message: Any) -> None:
        if self._last:
            return
        if isinstance(message, Result):
            self._receive(message)
        elif isinstance(message, messages.Release) and self._iterations:
            if (task := self._iterations.tasks.get(message.number)) and task.result:
                self._iterations.discard(message.number)
        elif isinstance(message, messages.StartWorkers):
            self._start_workers(message)
            if self._removal:  # Workers would not find the files that the leader has.
                why = f"loading deletes or moves `{self._removal.name}`"
                self._give_up_on_workers(Refusal(why, REMOVE_LATER))
        elif isinstance(message, MayRemove):
            self._removal = message
        elif isinstance(message, messages.InStep):
            self._go_ahead(message.number)
        elif isinstance(message, messages.Waiting):
            self._check_for_lost_worker(message)
        elif isinstance(message, Computed):
            self._computed[message.line] = message
            self._tell_workers(message, computed=tuple(self._computed.values()))
        elif isinstance(message, messages.Audited):
            self._audit.note_done()
            self._suspicion = message if message.suspects else None
        elif isinstance(message, messages.Parallel):
            self._status.is_clean = message.is_clean
        elif isinstance(message, messages.Hidden):
            self._status.hidden = message.refusal
        elif isinstance(message, messages.HasDrawn):
            self._status.has_drawn = True
        elif isinstance(message, messages.Serial):
            self._status.on_serial(message.refusal)
            self._dismiss_workers()
        elif isinstance(message, messages.Restart):
            self._restart(**message.changes)
        elif isinstance(message, messages.Journaled):
            self._status.journal += message.entries
        elif isinstance(message, Edited):
            self._note_edited(message.timed, message.position)
        elif isinstance(message, Died) and isinstance(self._job, LeaderJob):
            # A leader with workers may die again just because they take a while to catch up.
            leader.has_begun &= self._numbers is None
            limits, is_clean = self._job.limits, self._status.is_clean
            may_jump = limits.may_jump or (is_clean and self._job.can_jump)
            self._resume(is_retry=True, may_jump=may_jump, is_proven=limits.is_proven or is_clean)

    def _receive(self, result: Result) -> None:
        blocks, chunk = self._leader.take(result.number), result.details
        if not isinstance(chunk, Chunk):
            self._last = result
            return
        if chunk.forwarded is not None and self._iterations:
            blocks = self._iterations.take(chunk.forwarded)
        self._ready.append(blocks)
        self._received, self._has_caught_up = chunk.position, True

    def _investigate(self, suspicion: messages.Audited) -> Iterator[None]:
        """Finds out why the leader's result is not a worker's. The leader waits for the answer."""
        job = self._iterations and self._iterations.job
        assert isinstance(job, WorkerJob)
        number, stride = suspicion.number, self._numbers.step if self._numbers else 1
        earlier = range(number, -1, -stride)[_HISTORY::-1]

        def used() -> Iterator[audit.Waiting[audit.Fields | None]]:
            again, executor = replace(job, variant=1), self._leader.pool.executor
            yield audit.replay_anew(executor, again, [(n, None) for n in earlier])
            self._stop_workers(1.0)
            yield audit.replay(self._workers, again, [(number, None)])

        is_hidden = yield from self._audit.explain(suspicion.suspects, job, (number, None), used())
        self._suspicion = None
        if not is_hidden:
            return self._tell_leader(messages.Cleared(self._iterations is not None))
        self._status.hidden, self._status.is_clean = audit.HIDDEN_STATE, False
        self._status.on_serial(audit.HIDDEN_STATE)
        self._leader.pool.free()  # The next leader must have no history.
        self._restart(serial_from=0, may_jump=False)

    def _restart(self, **changes: Any) -> None:
        self._leader.stop_workers(0.0)
        for number in list(self._leader.tasks):
            self._leader.discard(number)
        self._resume(is_retry=False, **changes)

    def _resume(self, **changes: Any) -> None:
        """Has the next leader go on after the last element that came."""
        self._stop_workers(0.0)
        self._has_caught_up, self._suspicion, self._computed = False, None, {}
        while self._untimed:
            self._status.late_edits.appendleft(self._untimed.pop())
        journal = self._status.journal
        while journal and journal[-1].position > self._received:
            journal.pop()
        # What has been delivered since may have changed state that a jump would miss.
        limits = replace(self._job.limits, skip=self._received, may_start_jumping=False, **changes)
        self._job, self._status.scratch = replace(self._job, limits=limits), limits.scratch
        if isinstance(self._job, LeaderJob):
            self._job = replace(self._job, tracks_scratch=limits.scratch == "tracked")
        self._leader.job = self._job

    def _steer(self, timed: TimedEdit) -> None:
        """Sends an edit for the first unsubmitted iteration, which no process can have passed."""
        self._late.add(timed.number)
        if self._numbers and not self._untimed:
            timed = replace(timed, iteration=self._numbers[0])
            self._record_edit(timed)
        else:
            self._untimed.append(timed)
        self._tell_leader(timed)

    def _note_edited(self, timed: TimedEdit, position: int) -> None:
        if timed.number in self._late:
            self._status.on_edited(timed.name, position)
        self._untimed = [other for other in self._untimed if other.number != timed.number]
        self._status.edited_at[timed.number] = position
        if self._status.edits[timed.number].iteration is None:
            self._record_edit(timed)

    def _record_edit(self, timed: TimedEdit) -> None:
        """Tells the workers, and any process that starts later."""
        assert isinstance(self._job, LeaderJob)
        self._status.edits[timed.number] = timed
        edits = tuple(edit for edit in list(self._status.edits.values()) if edit.is_timed)
        self._leader.job = self._job = replace(self._job, edits=edits)
        self._tell_workers(timed, edits=edits)

    def _tell_workers(self, message: object, **for_later_ones: Any) -> None:
        if self._iterations and isinstance(job := self._iterations.job, WorkerJob):
            self._iterations.job = replace(job, **for_later_ones) if for_later_ones else job
            for worker in self._iterations.load:
                worker.send(message)

    def _tell_leader(self, message: object) -> None:
        for leader in self._leader.load:
            leader.send(message)

    def _start_workers(self, request: messages.StartWorkers) -> None:
        job, pool = self._job, self._workers
        assert isinstance(job, LeaderJob)
        pool.segments.expect(request.result_bytes)
        self._autotuner.begin(pool.executor.cores(), request.result_bytes, request.cpu_share)
        parts = job.snapshot, job.key, job.rewrite, job.stale, job.edits
        work = WorkerJob(
            *parts,
            request.modules,
            tuple(self._computed.values()),
            reuse=job.reuse,
            tracks_scratch=job.tracks_scratch,
            is_later_epoch=job.is_later_epoch,
            held_key=job.held_key,
            span=job.span,
        )
        describe = "loop iteration {}".format
        self._iterations = Scheduler(pool, work, describe, self._autotuner, self._from_worker)
        self._numbers = range(request.first, sys.maxsize, request.stride)

    def _from_worker(self, worker: Worker, message: Any) -> None:
        iterations = self._iterations
        assert iterations
        if isinstance(message, Result):
            self._propose(message, iterations)
            self._go_ahead(message.number)  # A thread that it has left running may be waiting.
        elif isinstance(message, MayRemove) and (claim := message.claim):
            self._questions[claim.number].append((worker, message))
            if (task := iterations.tasks.get(claim.number)) and task.result is None:
                self._tell_leader(claim)  # One that listed a folder later may be at another file.
            else:
                self._go_ahead(claim.number)
        elif isinstance(message, Replace):
            self._replaced += 1
            if self._replaced > 2 * len(iterations.load) + 2 + self._received // 4:
                self._give_up_on_workers(message.why)

    def _propose(self, result: Result, iterations: Scheduler) -> None:
        job, task = self._job, iterations.tasks[result.number]
        assert isinstance(job, LeaderJob) and job.rewrite and task.work
        if job.rewrite.allows_chunks and job.limits.share[1] == 1:
            self._chunk_size = chunks.size_after(result)
        count, workers = task.work(None), len(iterations.load)
        due = self._audit.count if self._audit.is_due() and count == 1 else None
        if getattr(result.details, "is_element", False) and due is None:
            result = replace(result, value=None)  # It stays here.
        address, noise = address_of(task.segment), self._audit.noise
        self._tell_leader(messages.Proposal(result, address, workers, due, noise, count))

    def _go_ahead(self, number: int) -> None:
        for worker, question in self._questions.pop(number, ()):
            if self._iterations and worker in self._iterations.load:
                worker.send(GoAhead(question))

    def _check_for_lost_worker(self, waiting: messages.Waiting) -> None:
        if self._computed:  # A worker may be waiting for a line that the leader has not run.
            self._tell_workers(waiting)
        task = self._iterations and self._iterations.tasks.get(waiting.number)
        if task and self._iterations and task.result is None and task.worker.activity:
            crowding = max(1, len(self._iterations.load) // self._workers.executor.cores())
            is_recent = time.monotonic() - task.worker.heard_at < 1.0
            if is_recent and task.worker.activity.seeking_s > waiting.patience_s * crowding:
                self._give_up_on_workers("workers cannot follow its loop")

    def _give_up_on_workers(self, why: str | Refusal) -> None:
        """Answers for the workers, so that the leader goes serial at the first missing result."""
        if self._iterations and self._numbers:
            missing = [n for n, task in self._iterations.tasks.items() if task.result is None]
            for number in [*missing, self._numbers[0]]:
                self._tell_leader(messages.Proposal(Result(number, details=why)))
        self._dismiss_workers()

    def _dismiss_workers(self) -> None:
        """Keeps their results, which the leader may still forward."""
        self._numbers, self._workers.stats.workers = None, 0
        if self._iterations:
            self._iterations.stop_workers(0.0)

    def _stop_workers(self, grace_s: float) -> None:
        if self._iterations:
            self._iterations.close(grace_s)
        self._iterations = self._numbers = None
        self._questions.clear()
