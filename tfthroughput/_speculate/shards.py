"""In a worker: reads shards side by side, each with random streams and a journal of its own."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._core.seeding import quick_state, set_random_state
from tfthroughput._core.stacker import Stacker
from tfthroughput._exec.channel import Channel
from tfthroughput._exec.messages import Result, Task
from tfthroughput._speculate.guarded import Guard, Outcome, guarded
from tfthroughput._speculate.job import SourceJob
from tfthroughput._state import large
from tfthroughput._state.code import is_plain
from tfthroughput._state.code_walk import CODE
from tfthroughput._state.division import checkpoint
from tfthroughput._state.journal import Entry, Journal
from tfthroughput._state.patch import Share, views_by_root
from tfthroughput._state.source import ENDED, Shards, Source
from tfthroughput._state.walk import Walk

_TASK_S = 0.005


class SeededShards(Shards):
    """Reads shards so that each gives the same elements wherever, and beside whatever, it runs."""

    def __init__(self, source: Source, job: SourceJob, walk: Walk) -> None:
        super().__init__(source)
        self._keys = job.key, job.held_key
        self._libraries = walk.libraries & {*seeding.SELF_SEEDING, "keras"}
        self._held = {id(g): (g, quick_state(g)) for g in walk.random_generators}
        self.generators = functools.cache(self._generators)
        self._in_use: list[Any] = []
        self._states: dict[int | None, tuple[list[Any], Any]] = {}
        self._current: int | None = None

    def _generators(self, index: int) -> dict[int, tuple[Any, Any]]:
        """By `id`, with their first states. The source's walk skips a long list of shards."""
        if large.is_immutable(argument := self.source.shards[index]):
            return self._held
        own = Walk({"": argument}, depth="outline", follows_code=False).random_generators
        return self._held | {id(g): (g, quick_state(g)) for g in own if id(g) not in self._held}

    def read(self, shard: int) -> Any:
        if shard != self._current:
            self._switch(shard)
        if self._libraries:
            place = self._keys[0], shard % len(self.source.shards), self.positions[shard]
            seeding.seed_libraries(lambda: seeding.mix(place), self._libraries)
        element = super().read(shard)
        if element is ENDED:
            self._current = None
        return element

    def _switch(self, shard: int) -> None:
        self._states[self._current] = list(map(quick_state, self._in_use)), seeding.entropy.place
        index = shard % len(self.source.shards)
        first = self.generators(index).values()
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

    def read_some(self, shard: int, position: int, is_enough: Callable[[], bool]) -> Iterator[Any]:
        """Blocks from `position` on, until it is enough; None last if the shard has ended."""
        while self.positions[shard] < position:  # Its earlier reader has died.
            self.read(shard)
        stacker = Stacker()
        try:
            while (element := self.read(shard)) is not ENDED:
                blocks = stacker.add(element)
                yield from blocks
                if is_enough() or blocks:
                    break
        except (Exception, SystemExit):
            yield from stacker.flush()
            raise
        yield from stacker.flush()
        if element is ENDED:
            yield None


def _divided(source: Source) -> tuple[list[Any], dict[int, list[Any]]]:
    """What the arguments share, their code included, and what each is the first to lead to."""
    seen: dict[int, int] = {}
    objects, shared, own = list[Any](), dict[int, Any](), dict[int, list[Any]]()
    for index, shard in enumerate(source.shards):
        if not large.is_immutable(shard):
            walk = Walk({"": shard}, depth="sample", stop_at=seen, follows_code=False)
            again = sorted(seen[identity] for identity in walk.shared if identity in seen)
            shared.update((id(objects[number]), objects[number]) for number in again)
            seen.update(zip(map(id, walk.objects), itertools.count(len(objects))))
            objects += own.setdefault(index, walk.objects)
    for value in objects:
        kind: Any = type(value)
        if isinstance(code := kind if is_plain(kind) else value, CODE):
            shared.setdefault(id(getattr(code, "__code__", code)), code)
    of_function = views_by_root(Walk({"": source.value}, depth="sample").arrays)
    for root, arrays in views_by_root(objects).items():
        arrays.sort(key=lambda array: array.ctypes.data)
        if root in of_function or any(map(np.may_share_memory, arrays, arrays[1:])):
            shared.update(zip(map(id, arrays), arrays, strict=True))
    return list(shared.values()), own


@dataclass(frozen=True)
class ShardJob(SourceJob):
    """Each task is a shard and a position to read it from. The audit counts shards from the end."""

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        return _Reader(self, channel).do


class _Reader:
    """In a worker: guards what shards share, and keeps a journal of what each has to itself."""

    def __init__(self, job: ShardJob, channel: Channel) -> None:
        self._loaded, walk = job.load(channel)
        self._shards = SeededShards(source := self._loaded.source, job, walk)
        self._may_spawn = "spawn" in walk.names
        common, self._own = _divided(source)
        roots = {"source": source.value, "shards": common}
        self._guard, self._is_single = Guard(roots, job.tracks_scratch), job.tracks_scratch
        self._do = guarded(channel, self._read, self._guard)
        self._shared = self._guard.walks.walk(roots).numbers
        self._numbers = {id(value): n for n, value in enumerate(self._loaded.objects)}
        for root, views in views_by_root(self._loaded.objects).items():
            whole = max(views, key=lambda view: view.nbytes)  # Unpickling may give it a new root.
            self._numbers.setdefault(root, self._numbers[id(whole)])
        self._journal, self._audited = functools.cache(self._new_journal), set[int]()

    def _new_journal(self, index: int) -> Journal | None:
        # Each epoch gives these new draws in any case, but not new children.
        seeded = {} if self._may_spawn else self._shards.generators(index)
        own = [v for v in self._own.pop(index, ()) if id(v) not in self._shared]
        share = Share([value for value in own if id(value) not in seeded], self._numbers)
        source = replace(self._loaded.source, shards=(self._loaded.source.shards[index],))
        return Journal(replace(self._loaded, source=source), False, share) if own else None

    def _read(self, task: Task) -> Iterator[Block | None]:
        (shard, position), positions = task.work, self._shards.positions
        journal = self._journal(shard) if shard >= 0 else None
        is_first = not positions[shard]
        glance = None if self._is_single or is_first else self._guard.glance()
        due = time.perf_counter() + _TASK_S

        def is_enough() -> bool:
            if journal:
                journal.note(positions[shard], is_first)
            # Other shards' elements come next, and would see a change that is undone later.
            return not glance or time.perf_counter() > due or self._guard.suspects_a_change(glance)

        return self._shards.read_some(shard, position, is_enough)

    def do(self, task: Task) -> Result:
        shard, positions = task.work[0], self._shards.positions
        journal = self._journal(index := shard % len(self._loaded.source.shards))
        if journal and (shard < 0 or (index in self._audited and not positions[shard])):
            journal.note(positions[index], is_first=True)
        if journal and journal.has_changes and not positions[shard]:  # It cannot start anew here.
            return Result(task.number, None, Outcome(changed="shards"))
        if shard < 0:  # This worker may come to read the shard, so its argument is put back.
            roots = {"": self._loaded.source.shards[index]}
            walk = Walk(roots, depth="sample", stop_at=self._shared, follows_code=False)
            restore, result = checkpoint(walk), self._do(task)
            self._shards.forget(shard)
            self._audited.add(index)
            restore()
            return result
        result = self._do(task)
        if not journal or result.details.changed:
            return result
        is_lost = result.details.has_ended and journal.end(positions[shard] + 1)
        found = (e for e in journal.entries if e.dropped or (e.patch and e.patch.changes))
        entries = [Entry(e.position, e.patch, False, e.dropped, is_of_shard=True) for e in found]
        journal.entries.clear()
        if not entries:  # A list that was shuffled once is not worth a look at each element.
            journal.ledger.hot.clear()
        outcome = replace(result.details, changed="shards" if is_lost else None, entries=entries)
        return replace(result, details=outcome)
