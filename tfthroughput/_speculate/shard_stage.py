"""In the training process: mixes the elements that workers read from shards, in a fixed order."""

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._exec.errors import error_of
from tfthroughput._exec.executor import Worker
from tfthroughput._exec.messages import Failure, Result
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.audit import HIDDEN_STATE, Audit
from tfthroughput._speculate.guarded import Validator
from tfthroughput._state.journal import Entry
from tfthroughput._state.source import RoundRobin


@dataclass
class _Shard:
    """`tasks` are its tasks, oldest first; `items` its elements, and last None or a failure.

    `entries` are for the elements that have not been given, by their place in the shard.
    """

    worker: Worker | None = None
    position: int = 0
    given: int = 0
    is_asked: bool = False
    has_ended: bool = False
    tasks: collections.deque[int] = field(default_factory=collections.deque)
    items: collections.deque[Any] = field(default_factory=collections.deque)
    entries: collections.deque[Entry] = field(default_factory=collections.deque)


class ShardStage(Stage):
    """The elements of all shards, in round-robin order. Each shard stays with one worker.

    Args:
        schedule: Makes the scheduler, given how to name a task and who listens to it.
        journal: Gets what the shards change in their arguments.
        holds_back: Whether that waits for a shard's end, since closing it may undo some of it.

    Attributes:
        changed: If the stage has ended early: the name of shared state that a shard changed, or
            else the audit's finding.
    """

    def __init__(
        self,
        schedule: Callable[..., Scheduler],
        count: int,
        definitions: list[Any],
        audit: Audit,
        journal: collections.deque[Entry],
        holds_back: bool,
    ) -> None:
        super().__init__()
        self._shards: dict[int, _Shard] = collections.defaultdict(_Shard)
        self._shard_of: dict[int, int] = {}
        self._order, self._numbers = RoundRobin(count), itertools.count()
        self._scheduler = schedule(
            lambda n: f"shard {self._shard_of.get(n, self._order.open[0])}",
            listener=self._note_result,
        )
        self._definitions, self._validator = definitions, Validator(only_handles=True)
        self._audit, self._count, self._journal = audit, count, journal
        self._holds_back = holds_back
        self.changed: str | Refusal | None = None

    def _blocks(self) -> Blocks:
        journal = self._journal
        try:
            while self._order.open and not self.changed:
                shard = self._shards[self._order.open[0]]
                if not shard.items:
                    yield from self._fetch(shard)
                    continue
                item, shard.given = shard.items.popleft(), shard.given + 1
                is_last = not isinstance(item, Block)
                due = 0 if self._holds_back else shard.given
                while shard.entries and (is_last or shard.entries[0].position <= due):
                    journal.append(shard.entries.popleft()._replace(position=self.position + 1))
                if isinstance(item, Failure):
                    raise error_of(item, self._definitions)
                if item is None:
                    del self._shards[self._order.open[0]]
                self._order.advance(has_ended=item is None)
                if item is not None:
                    yield item
            while self.changed and journal and journal[-1].position > self.position:
                journal.pop()  # The next reader tells of it.
        finally:
            self._scheduler.close()

    def _fetch(self, shard: _Shard) -> Iterator[None]:
        for timeout_s in (0.0, HEARTBEAT_S):
            self._scheduler.wait(timeout_s)
            self._submit_more()
            if result := self._scheduler.tasks[shard.tasks[0]].result:
                del self._shard_of[shard.tasks.popleft()]
                self.changed = self._validator.changed(result.details)
                blocks = self._scheduler.take(result.number)
                shard.entries += result.details.entries if result.details else ()
                yield from self._audited(shard, result, blocks)
                for block in blocks or ():
                    shard.items.extend(block.singles())
                if result.failure or result.details.has_ended:
                    shard.items.append(result.failure)
                return
        yield None

    def _audited(self, shard: _Shard, result: Result, blocks: list[Block]) -> Iterator[None]:
        """Only a shard's first element is read again. A later one would need all before it."""
        assert shard.worker
        is_fit = not (shard.given or self.changed or result.failure or result.details.has_acted)
        task = (-1, lambda _: (self._order.open[0] - self._count, 0)) if is_fit else None
        if (yield from self._audit.check(self._scheduler, task, blocks, shard.worker)):
            self.changed = HIDDEN_STATE

    def _submit_more(self) -> None:
        for index in self._order.open:
            shard = self._shards[index]
            is_needed = index == self._order.open[0] and not shard.tasks
            if not (shard.is_asked or shard.has_ended or len(shard.tasks) > 1) and (
                is_needed or self._scheduler.has_room()
            ):
                number, work = next(self._numbers), (index, shard.position)
                self._shard_of[number], shard.is_asked = index, True
                shard.tasks.append(number)
                task = self._scheduler.submit(number, lambda _, w=work: w, shard.worker)  # type: ignore[misc]
                shard.worker = task.worker

    def _note_result(self, worker: Worker, result: Any) -> None:
        if isinstance(result, Result) and result.number >= 0:
            shard = self._shards[self._shard_of[result.number]]
            shard.worker, shard.is_asked = worker, False
            shard.has_ended = bool(result.failure or result.details.has_ended)
            shard.position += result.details.count if result.details else 0
