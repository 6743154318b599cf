"""Reads shards side by side, each with random streams of its own, and mixes them in fixed order."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._core.seeding import quick_state, set_random_state
from tfthroughput._core.stacker import Stacker
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._exec.channel import Channel
from tfthroughput._exec.errors import error_of
from tfthroughput._exec.executor import Worker
from tfthroughput._exec.messages import Failure, Result, Task
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.audit import HIDDEN_STATE, Audit
from tfthroughput._speculate.guarded import Validator, guarded
from tfthroughput._speculate.job import SourceJob
from tfthroughput._state import large
from tfthroughput._state.own_shard import REORDERS, OwnShard
from tfthroughput._state.source import ENDED, RoundRobin, Shards, Source
from tfthroughput._state.walk import Walk

_TASK_S = 0.005


class SeededShards(Shards):
    """Reads shards so that each gives the same elements wherever, and beside whatever, it runs."""

    def __init__(self, source: Source, job: SourceJob, walk: Walk) -> None:
        super().__init__(source)
        self._keys, self._libraries = (job.key, job.held_key), walk.libraries
        self._held = [(g, quick_state(g)) for g in walk.random_generators]
        known = set(map(id, walk.random_generators))
        self.own = functools.cache(lambda index: OwnShard(source.shards[index], known))
        self._in_use: list[Any] = []
        self._states: dict[int | None, tuple[list[Any], Any]] = {}
        self._current: int | None = None

    def read(self, shard: int) -> Any:
        if shard != self._current:
            self._switch(shard)
        place = self._keys[0], shard % len(self.source.shards), self.positions[shard]
        seeding.seed_libraries(lambda: seeding.mix(place), self._libraries)
        element = super().read(shard)
        if element is ENDED:
            self._current = None
        return element

    def _switch(self, shard: int) -> None:
        self._states[self._current] = list(map(quick_state, self._in_use)), seeding.entropy.place
        index = shard % len(self.source.shards)
        first = self._held + self.own(index).generators
        held = [generator for generator, _ in first]
        self._current, self._in_use = shard, [*seeding.SHARED, *held]
        if shard in self._states:
            states, seeding.entropy.place = self._states.pop(shard)
            for generator, state in zip(self._in_use, states, strict=True):
                set_random_state(generator, state)
        else:
            for generator, state in first:
                set_random_state(generator, state)
            key, held_key = (seeding.mix(k, index) for k in self._keys)
            seeding.seed_all(key, held, held_key=held_key)

    def forget(self, shard: int) -> None:
        """Leaves the shard that was read last, so that it starts again if it is read once more."""
        self._items.pop(shard, None)
        self.positions[shard], self._current = 0, None

    def read_some(self, shard: int, position: int, seconds: float) -> Iterator[Block | None]:
        """Blocks from `position` on, for about that long; None last if the shard has ended."""
        while self.positions[shard] < position:  # Its earlier reader has died.
            self.read(shard)
        stacker, deadline = Stacker(), time.perf_counter() + seconds
        try:
            while (element := self.read(shard)) is not ENDED:
                blocks = stacker.add(element)
                yield from blocks
                if blocks or time.perf_counter() >= deadline:
                    break
        except (Exception, SystemExit):
            yield from stacker.flush()
            raise
        yield from stacker.flush()
        if element is ENDED:
            yield None


def shared_among(shards: tuple[Any, ...]) -> list[Any]:
    """What more than one shard's argument leads to."""
    seen: dict[int, Any] = {}
    shared: dict[int, int] = {}
    views: dict[int, list[np.ndarray]] = collections.defaultdict(list)
    for shard in itertools.filterfalse(large.is_immutable, shards):
        walk = Walk({"shards": shard}, depth="sample", stop_at=shared, opens_watched=False)
        for value in walk.objects:
            if id(value) in seen:
                shared[id(value)] = 0
            elif isinstance(value, np.ndarray) and value.size:
                views[id(large.root_array(value))].append(value)
            seen[id(value)] = value
    for arrays in views.values():
        arrays.sort(key=lambda array: array.ctypes.data)
        if any(map(np.may_share_memory, arrays, arrays[1:])):
            shared |= dict.fromkeys(map(id, arrays), 0)
    return [seen[identity] for identity in shared]


@dataclass(frozen=True)
class ShardJob(SourceJob):
    """Each task is a shard and a position to read it from. The audit counts shards from the end."""

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        loaded, walk = self.load(channel)
        shards = SeededShards(loaded.source, self, walk)
        shared = {"source": loaded.source.value, "shards": shared_among(loaded.source.shards)}

        def read(task: Task) -> Iterator[Block | None]:
            shard, position = task.work
            # Other shards' elements come between a task's, where the guards cannot look.
            is_single = self.tracks_scratch or position == 0
            yield from shards.read_some(shard, position, 0.0 if is_single else _TASK_S)
            if shard < 0:
                shards.forget(shard)

        do = guarded(channel, read, shared, self.tracks_scratch)
        may_reorder = not REORDERS.isdisjoint(walk.names)

        def do_and_check_own(task: Task) -> Result:
            """A worker cannot hand on what a shard leaves in its argument for the next epoch."""
            result, (shard, _) = do(task), task.work
            is_over = shard >= 0 and result.details.has_ended and not result.failure
            is_over = is_over and not result.details.changed
            if is_over and (name := shards.own(shard).change(may_reorder)):
                return replace(result, details=replace(result.details, changed=name))
            return result

        return do_and_check_own


@dataclass
class _Shard:
    """`tasks` are its tasks, oldest first; `items` its elements, and last None or a failure."""

    worker: Worker | None = None
    position: int = 0
    is_asked: bool = False
    has_ended: bool = False
    has_begun: bool = False
    tasks: collections.deque[int] = field(default_factory=collections.deque)
    items: collections.deque[Any] = field(default_factory=collections.deque)


class ShardStage(Stage):
    """The elements of all shards, in round-robin order. Each shard stays with one worker.

    Args:
        schedule: Makes the scheduler, given how to name a task and who listens to it.

    Attributes:
        changed: If the stage has ended early: the name of shared state that a shard changed, or
            else the audit's finding.
    """

    def __init__(
        self, schedule: Callable[..., Scheduler], count: int, definitions: list[Any], audit: Audit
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
        self._audit, self._count = audit, count
        self.changed: str | Refusal | None = None

    def _blocks(self) -> Blocks:
        try:
            while self._order.open and not self.changed:
                shard = self._shards[self._order.open[0]]
                if not shard.items:
                    yield from self._fetch(shard)
                    continue
                item = shard.items.popleft()
                if isinstance(item, Failure):
                    raise error_of(item, self._definitions)
                if item is None:
                    del self._shards[self._order.open[0]]
                self._order.advance(has_ended=item is None)
                if item is not None:
                    yield item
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
        is_fit = not (shard.has_begun or self.changed or result.failure or result.details.has_acted)
        task = (-1, lambda _: (self._order.open[0] - self._count, 0)) if is_fit else None
        shard.has_begun = True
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
