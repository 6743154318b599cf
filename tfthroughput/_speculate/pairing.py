"""Sees whether draws that the source makes twice stay alike when payloads have their own streams.

Images and labels are often shuffled or augmented alike: by two generators with one seed, or by
rewinding one. However it is written, a generator then comes to a state in which one has been
before. So the first elements are run line by line, with plain streams and with switched ones, and
the lines that repeat draws in the first run must do so in the second.
"""

import collections
import contextlib
import gc
import inspect
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.streams import RandomStreams
from tfthroughput._rewrite import calls
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.normalise import RUNTIME
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.inspection import Inspection, walks_for
from tfthroughput._speculate.runtime import CountedIteration, runtime
from tfthroughput._state.kinds import package_of
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput._util import libraries
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_user_file

Place = tuple[str, int, int]  # A file, a line, and an instruction.

_MOST_LOOKS = 48  # At one place.
_FEWEST_ELEMENTS = 3  # A generator that the first one makes is switched only from the second.
_NAMES = calls.REWINDS | {"RandomState", "Random", "default_rng", "bit_generator", "deepcopy"}
_GENERATORS = (random.Random, np.random.BitGenerator)
_SEED_ALIKE = libraries.packages(lambda row: row.seeds_alike)
_UNPAIRED = "it repeats random draws that were made before, which workers would not"
_DRAW_ONCE = "Make those draws once, and use them for both."


def may_repeat_draws(walk: Walk) -> bool:
    """Says whether the source is worth following, which slows it down."""
    return len(walk.random_generators) > 1 or not _NAMES.isdisjoint(walk.names)


def _library_holders(walk: Walk) -> dict[int, bytes]:
    """By `id`, the class that holds each generator, where only those of one class can be a pair."""
    return {
        id(
            part.bit_generator if type(part) is np.random.Generator else part
        ): kind.__name__.encode()
        for value in walk.objects
        if (kind := type(value)).__dictoffset__ and package_of(value) in _SEED_ALIKE
        for part in vars(value).values()
        if isinstance(part, np.random.Generator | random.Random)
    }


def _place_of(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_lasti


@dataclass
class _Count:
    """How often a place in the code has run, and moved a generator to a new or a known state."""

    visits: int = 0
    new: int = 0
    known: int = 0

    @property
    def repeats(self) -> bool:
        return self.known >= max(1, self.new)

    def is_broken_in(self, switched: "_Count") -> bool:
        """Says whether another run has new draws here, where this one had repeated ones."""
        has_more_new = switched.new / switched.visits > self.new / self.visits + 0.2
        return self.repeats and has_more_new and not (self.new and switched.repeats)


class Repeats:
    """Follows a run, and counts for each place in the code what it does to the generators."""

    def __init__(self, walk: Walk) -> None:
        held, self._holders = walk.random_generators, _library_holders(walk)
        self.counts: dict[Place, _Count] = collections.defaultdict(_Count)
        self._place: Place | None = None
        self._is_known: dict[int, bool] = {}  # Of where each generator that it moved has got to.
        self._states: dict[int, tuple[Any, bytes | None]] = {}
        self._seen: set[bytes] = set()
        self._watch(getattr(one, "_bit_generator", one) for one in (*seeding.SHARED, *held))

    def _watch(self, generators: Iterable[Any]) -> None:
        for generator in generators:
            if not isinstance(generator, random.SystemRandom):
                self._states.setdefault(id(generator), (generator, None))

    def look(self, is_counted: bool = True) -> None:
        """Notes which generators have moved since the last look, and where to."""
        self._watch(new for new in gc.get_objects(0) if issubclass(type(new), _GENERATORS))
        gc.collect(0)  # The next look meets only what is made from here on.
        for identity, (generator, before) in self._states.items():
            state = self._holders.get(identity, b"") + seeding.quick_digest(generator)
            if state != before:
                if is_counted:
                    self._is_known[identity] = state in self._seen
                self._states[identity] = generator, state
                self._seen.add(state)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        """Streams are switched only in rewritten code. A generator may be running beside that."""
        code, caller = frame.f_code, frame.f_back
        if not is_user_file(code.co_filename):
            return None  # NumPy may be in the middle of making a generator, which cannot be read.
        if RUNTIME in code.co_names or code.co_flags & inspect.CO_GENERATOR:
            return self._on_line
        if not caller or caller.f_trace != self._on_line:
            return None
        self._come_to(_place_of(caller))  # One line may hold several calls.
        frame.f_trace_lines = False
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return" and (place := self._place):
            self._come_to((*place[:2], -place[2]))  # The rest of the line may rewind.
        return self._on_return

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        self._come_to(_place_of(frame.f_back or frame if event == "return" else frame))
        return self._on_line

    def _come_to(self, place: Place) -> None:
        is_wanted = self.counts[place].visits < _MOST_LOOKS
        if is_wanted or self._place:
            self.look()
        if self._place:
            known = sum(self._is_known.values())
            self.counts[self._place].known += known
            self.counts[self._place].new += len(self._is_known) - known
        self._is_known.clear()
        self.counts[place].visits += is_wanted
        self._place = place if is_wanted else None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        was_collecting, tracer = gc.isenabled(), sys.gettrace()
        gc.disable()
        self.look()
        self._seen.clear()  # An earlier run has left the shared streams where this one will end.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            if was_collecting:
                gc.enable()


class _Streams(RandomStreams):
    """Keeps its own changes to the generators out of the count."""

    def __init__(self, repeats: Repeats) -> None:
        super().__init__()
        self._repeats = repeats

    def to_payload(self, key: object, in_iteration: bool, watch: bool) -> None:
        self._repeats.look()
        super().to_payload(key, in_iteration, watch)
        self._repeats.look(is_counted=False)

    def to_cursor(self) -> None:
        if not self.in_payload:
            return
        self._repeats.look()
        super().to_cursor()
        self._repeats.look(is_counted=False)


@contextlib.contextmanager
def _switching(rewrite: Rewrite, repeats: Repeats) -> Iterator[None]:
    """Has every payload run here, with the streams that the leader would give it."""
    walks, numbers = walks_for(rewrite), itertools.count()

    class Seeded(CountedIteration):
        looks = True

        def __init__(self, index: int) -> None:
            super().__init__(next(numbers), rewrite.regions[index])
            self._walks = walks[index]

        def open(self, variables: dict[str, Any], namespace: dict[str, Any]) -> None:
            with tolerating("find a payload's random generators", Uncheckable):
                found = Inspection(self._walks, self.region, variables, namespace, "outline")
                runtime.streams.held = found.walk.random_generators
            runtime.full = True

        def close(self, variables: dict[str, Any]) -> None:
            pass

    runtime.reset(Seeded)
    runtime.streams = _Streams(repeats)
    try:
        yield
    finally:
        runtime.reset()


def unpaired(
    plain: Repeats, count: int, rewrite: Rewrite, start: Callable[[], Any]
) -> Refusal | None:
    """Returns the line whose draws the rewrite would no longer repeat, if there is one.

    Args:
        plain: From a run of `count` elements with plain streams.
        start: Returns the walk of a new copy, and a function that runs so many elements.
    """
    if not any(counted.repeats for counted in plain.counts.values()):
        return None
    walk, run = start()
    switched = Repeats(walk)
    with _switching(rewrite, switched), switched.counting():
        run(max(count, _FEWEST_ELEMENTS))
    for place, counted in switched.counts.items():
        if place in plain.counts and plain.counts[place].is_broken_in(counted):
            return Refusal(_UNPAIRED, _DRAW_ONCE, *place[:2])
    return None
