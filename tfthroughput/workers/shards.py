"""Reads shards, each with random streams of its own, and fixes the order in which they mix."""

import collections
import itertools
import time
from collections.abc import Iterator
from typing import Any, Protocol

from tfthroughput._state.kinds import random_state, set_random_state
from tfthroughput._state.source import Source
from tfthroughput._state.walk import Walk
from tfthroughput.pipeline.elements import Block, Stacker
from tfthroughput.workers import seeding

OPEN_SHARDS = 32  # Fixed, because it decides the order of the data.
ENDED = object()


class Reader(Protocol):
    def read(self, shard: int) -> Any:
        """The shard's next element, or `ENDED`."""


class Rota:
    """Takes one element from each open shard in turn; a shard that ends makes way for the next."""

    def __init__(self, count: int) -> None:
        self._waiting = iter(range(count))
        self.open = collections.deque(itertools.islice(self._waiting, OPEN_SHARDS))

    def advance(self, has_ended: bool) -> None:
        if has_ended:
            self.open.popleft()
            self.open.extendleft(itertools.islice(self._waiting, 1))
        else:
            self.open.rotate(-1)


def interleave(reader: Reader, count: int) -> Iterator[Any]:
    rota = Rota(count)
    while rota.open:
        element = reader.read(rota.open[0])
        rota.advance(element is ENDED)
        if element is not ENDED:
            yield element


class PlainShards:
    """Reads shards without touching any random state."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._items: dict[int, Iterator[Any]] = {}
        self.positions: dict[int, int] = collections.defaultdict(int)

    def read(self, shard: int) -> Any:
        if shard not in self._items:
            self._items[shard] = iter(self._source.value(self._source.shards[shard]))
        element = next(self._items[shard], ENDED)
        self.positions[shard] += 1
        if element is ENDED:
            del self._items[shard]
        return element


class Shards(PlainShards):
    """Reads shards so that each gives the same elements wherever, and beside whatever, it runs."""

    def __init__(self, source: Source, key: int, walk: Walk) -> None:
        super().__init__(source)
        self._key, self._libraries = key, walk.libraries
        self._held = walk.random_generators
        self._first = [random_state(generator) for generator in self._held]
        self._states: dict[int | None, tuple[list[Any], Any]] = {}
        self._current: int | None = None

    def read(self, shard: int) -> Any:
        if shard != self._current:
            self._switch(shard)
        place = self._key, shard, self.positions[shard]
        seeding.seed_libraries(lambda: seeding.mix(place), self._libraries)
        element = super().read(shard)
        if element is ENDED:
            self._current = None
        return element

    def _switch(self, shard: int) -> None:
        generators = (*seeding.SHARED, *self._held)
        self._states[self._current] = list(map(random_state, generators)), seeding.entropy.place
        self._current = shard
        if shard in self._states:
            states, seeding.entropy.place = self._states.pop(shard)
            for generator, state in zip(generators, states, strict=True):
                set_random_state(generator, state)
        else:
            for generator, state in zip(self._held, self._first, strict=True):
                set_random_state(generator, state)
            seeding.seed_all(seeding.mix(self._key, shard), self._held)

    def read_some(self, shard: int, position: int, patience_s: float) -> Iterator[Block | None]:
        """Blocks from `position` on, for about `patience_s`; None last if the shard has ended."""
        while self.positions[shard] < position:  # Its earlier reader has died.
            self.read(shard)
        stacker, deadline = Stacker(), time.perf_counter() + patience_s
        try:
            while (element := self.read(shard)) is not ENDED:
                blocks = stacker.add(element)
                yield from blocks
                if blocks or time.perf_counter() > deadline:
                    break
        except Exception:
            yield from stacker.flush()
            raise
        yield from stacker.flush()
        if element is ENDED:
            yield None
