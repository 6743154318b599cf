"""A pass run by a leader, with workers if it asks for them."""

import collections
import itertools
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any

from tfthroughput._rewrite.text import Refusal
from tfthroughput.pipeline.elements import Block
from tfthroughput.workers.crew import HEARTBEAT_S, Crew, Member
from tfthroughput.workers.desk import BUDGET_BYTES, Desk, StallWatch, death_error, stack_of
from tfthroughput.workers.failures import WorkerError, error_of
from tfthroughput.workers.messages import (
    Alone,
    Began,
    Chunk,
    Credit,
    Died,
    End,
    Failure,
    Go,
    Hire,
    Job,
    Result,
    Taken,
    Waiting,
)
from tfthroughput.workers.parcels import Parcel
from tfthroughput.workers.segments import Segment, address_of
from tfthroughput.workers.sizing import Sizing

_CREDITS, _SMALL_CREDITS = 3, 12
_MOST_DEATHS = 12


@dataclass
class Progress:
    """What a run tells its owner, and the one thing that the owner tells it.

    Attributes:
        on_serial: Called with the reason when the leader turns out to need to work alone.
        is_planning: While true, the run does no more work than is asked of it.
        is_clean: Whether workers did turns, and none was rejected.
        total: The elements of all hosts together, once the pass has ended.
        changed: The new values of what the source changed in itself, once the pass has ended.
        take_back: To be called if the pass was not finished, with whether that was only a peek.
    """

    on_serial: Callable[[Refusal | None], None]
    is_planning: Callable[[], bool]
    has_drawn: bool = False
    is_clean: bool = False
    end: End | None = None
    total: int = 0
    changed: dict[Any, Any] = field(default_factory=dict)
    take_back: Callable[[bool], None] = lambda is_peek: None


class SplitRun:
    """Relays between the leader and the workers. It only moves while its blocks are asked for."""

    def __init__(
        self, crew: Crew, job: Job, sizing: Sizing, progress: Progress, definitions: list[Any]
    ) -> None:
        self._crew, self._job, self._sizing = crew, job, sizing
        self._progress, self._definitions = progress, definitions
        self._ready: collections.deque[Block] = collections.deque()
        self._credits: collections.deque[Segment | None] = collections.deque()
        self._desk: Desk | None = None
        self._position, self._deaths = job.skip, 0
        self._outcome: End | Exception | None = None
        self._stall = StallWatch()

    def blocks(self) -> Generator[Block | None, None, None]:
        try:
            self._start()
            while self._ready or self._outcome is None:
                self._pump()
                if not self._ready:
                    yield None
                while self._ready:
                    yield self._ready.popleft()
            if isinstance(self._outcome, Exception):
                raise self._outcome
            self._progress.end, self._progress.total = self._outcome, self._outcome.total
        finally:
            self._stop(1.0 if isinstance(self._outcome, End) else 0.2)

    def _start(self) -> None:
        self._leader = self._crew.hire(self._job)
        self._has_said_go, self._is_forwarding = False, False
        self._tickets: Any = None

    def _stop(self, grace_s: float) -> None:
        self._crew.stand_down(grace_s)
        if self._desk:
            self._desk.close()
        while self._credits:
            self._crew.chunk_pool.give_back(self._credits.pop())
        self._desk = None

    def _restart(self, **changes: Any) -> None:
        self._stop(0.0)
        self._job = replace(self._job, skip=self._position, **changes)
        self._start()

    def _pump(self) -> None:
        """Relays messages until a block is ready, or for one heartbeat."""
        start = time.monotonic()
        while self._outcome is None:
            self._top_up()
            left_s = 0.0 if self._ready else start + HEARTBEAT_S - time.monotonic()
            leader, events = self._leader, self._crew.poll(max(0.0, left_s))
            for member, message in events:
                if self._leader is not leader or self._outcome is not None:
                    break
                try:
                    if member is leader:
                        self._from_leader(message)
                    else:
                        self._from_worker(member, message)
                except WorkerError as error:
                    self._outcome = error
            if left_s <= 0 and not (events and time.monotonic() < start + HEARTBEAT_S):
                break
        waited_s = time.monotonic() - start
        self._sizing.waited_s += waited_s
        self._stall.note_wait(waited_s, self._stack)
        if self._ready:
            self._stall.note_progress()

    def _stack(self) -> str | None:
        return (self._desk and self._desk.stack()) or stack_of(self._leader)

    def _top_up(self) -> None:
        is_planning = self._progress.is_planning()
        if not is_planning and not self._has_said_go:
            self._has_said_go = True
            self._leader.send(Go())
        size = max(self._crew.chunk_pool.size, self._crew.result_pool.size)
        room = _CREDITS if size else _SMALL_CREDITS
        room = 1 if is_planning or size > BUDGET_BYTES // 8 else room
        while len(self._credits) + len(self._ready) < room:
            segment = None if self._is_forwarding else self._crew.chunk_pool.take()
            self._credits.append(segment)
            self._leader.send(Credit(address_of(segment)))
        while self._desk and self._tickets and self._desk.has_room():
            self._desk.issue(next(self._tickets))

    def _from_worker(self, worker: Member, message: Any) -> None:
        order = self._desk.handle(worker, message) if self._desk else None
        if order and order.result and self._desk:
            result = order.result
            if result.evidence and result.evidence.is_element and result.parcel:
                result = replace(result, parcel=Parcel(b"", (), None))  # It stays here.
            address = address_of(order.segment)
            self._leader.send(replace(result, address=address, workers=len(self._desk.load)))

    def _from_leader(self, message: Any) -> None:
        if isinstance(message, Chunk):
            self._take(message)
        elif isinstance(message, Taken) and self._desk:
            self._desk.discard(message.number)
            self._stall.note_progress()
        elif isinstance(message, Hire):
            self._hire(message)
        elif isinstance(message, Waiting):
            self._check_lost(message)
        elif isinstance(message, Alone):
            self._go_alone(message)
        elif isinstance(message, Began):
            self._leader.has_begun = True
        elif isinstance(message, Died):
            self._replace_leader(message)
        elif isinstance(message, End):
            self._outcome = message
        elif isinstance(message, Failure):
            self._outcome = error_of(message, self._definitions)

    def _take(self, chunk: Chunk) -> None:
        segment, pool = self._credits.popleft(), self._crew.chunk_pool
        self._is_forwarding = chunk.parcel is None
        if chunk.parcel:
            self._ready.append(self._crew.open(chunk.parcel, segment, pool))
        elif self._desk and chunk.forwarded is not None:
            pool.give_back(segment)
            self._ready.append(self._desk.open(chunk.forwarded))
        self._position, self._deaths, self._leader.has_begun = chunk.position, 0, False
        self._progress.is_clean = chunk.is_clean
        self._progress.has_drawn |= chunk.has_drawn

    def _hire(self, hire: Hire) -> None:
        self._crew.result_pool.expect(hire.result_bytes)
        self._sizing.begin(self._crew.launcher.cores(), hire.result_bytes, hire.cpu_share)
        job = replace(self._job, role="worker")
        self._desk = Desk(self._crew, job, self._sizing, lambda number: f"turn {number}")
        self._tickets = itertools.count(hire.first, hire.stride)

    def _check_lost(self, waiting: Waiting) -> None:
        order = self._desk and self._desk.orders.get(waiting.number)
        if order and self._desk and order.result is None and (activity := order.worker.activity):
            crowding = max(1, len(self._desk.load) // self._crew.launcher.cores())
            is_recent = time.monotonic() - order.worker.heard_at < 1.0
            if is_recent and activity.lost_s > waiting.patience_s * crowding:
                self._leader.send(Result(waiting.number, problem="workers cannot follow its loop"))
                self._drop_workers()

    def _drop_workers(self) -> None:
        self._tickets = None
        for worker in list(self._desk.load if self._desk else ()):
            self._crew.dismiss(worker)
        if self._desk:
            self._desk.load.clear()
        self._crew.totals.workers.pop("worker", None)

    def _go_alone(self, alone: Alone) -> None:
        self._progress.on_serial(alone.refusal)
        self._drop_workers()
        if alone.restart_at is not None:
            self._restart(serial_from=alone.restart_at, may_jump=False, is_retry=False)

    def _replace_leader(self, died: Died) -> None:
        self._deaths += 1
        # A leader with workers may die again just because they take a while to catch up.
        if (self._leader.has_begun and not self._tickets) or self._deaths > _MOST_DEATHS:
            what = f"batch {self._position}"
            raise death_error(what, died, self._crew.totals.memory_bytes)
        self._crew.note_death(died)
        is_clean, rewrite = self._progress.is_clean, self._job.rewrite
        may_jump = self._job.may_jump or bool(is_clean and rewrite and rewrite.one_per_turn)
        self._restart(is_retry=True, may_jump=may_jump, is_proven=self._job.is_proven or is_clean)
