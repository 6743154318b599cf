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
from types import FrameType
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._rewrite import calls
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.normalise import RUNTIME
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.inspection import Inspection, walks_for
from tfthroughput._speculate.runtime import CountedIteration, runtime
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_user_file

Line = tuple[str, int]

_MOST_LOOKS = 48  # At one line.
_STREAM_NAMES = calls.REWINDS | {
    "RandomState",
    "Random",
    "default_rng",
    "bit_generator",
    "deepcopy",
}
_GENERATORS = (random.Random, np.random.BitGenerator)
_UNPAIRED = "it repeats random draws that were made on another line, which workers would not"
_DRAW_ONCE = "Make those draws once, and use them for both."


def may_repeat_draws(walk: Walk) -> bool:
    return len(walk.random_generators) > 1 or not _STREAM_NAMES.isdisjoint(walk.names)


class Repeats:
    """Counts, for each line, how often it has moved a generator, and how often to a known state."""

    def __init__(self, held: Iterable[Any]) -> None:
        self.moves: collections.Counter[Line] = collections.Counter()
        self.repeats: collections.Counter[Line] = collections.Counter()
        self._looks: collections.Counter[Line] = collections.Counter()
        self._line: Line | None = None
        self._states: dict[int, tuple[Any, bytes | None]] = {}
        self._seen: set[bytes] = set()
        self._watch(getattr(one, "_bit_generator", one) for one in (*seeding.SHARED, *held))

    def _watch(self, generators: Iterable[Any]) -> None:
        for generator in generators:
            if type(generator) is not random.SystemRandom:
                self._states.setdefault(id(generator), (generator, None))

    def look(self, is_counted: bool = True) -> None:
        """Books what has been drawn since the last look to the line that is running."""
        self._watch(new for new in gc.get_objects(0) if issubclass(type(new), _GENERATORS))
        gc.collect(0)  # The next look meets only what is made from here on.
        for identity, (generator, before) in self._states.items():
            if (state := seeding.quick_digest(generator)) != before:
                if is_counted and self._line:
                    self.moves[self._line] += 1
                    self.repeats[self._line] += state in self._seen
                self._states[identity] = generator, state
                self._seen.add(state)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        """Streams are switched only in rewritten code. A generator may be running beside that."""
        code = frame.f_code
        is_split = RUNTIME in code.co_names or code.co_flags & inspect.CO_GENERATOR
        return self._on_line if is_split and is_user_file(code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        running = frame.f_back if event == "return" else frame
        line = (running.f_code.co_filename, running.f_lineno or 0) if running else ("", 0)
        self._looks[line] += 1
        is_wanted = self._looks[line] <= _MOST_LOOKS
        if is_wanted or self._line:
            self.look()
        self._line = line if is_wanted else None
        return self._on_line

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        was_collecting, tracer = gc.isenabled(), sys.gettrace()
        gc.disable()
        self.look()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            if was_collecting:
                gc.enable()

    def shares(self) -> dict[Line, float]:
        return {line: self.repeats[line] / moves for line, moves in self.moves.items()}


class _Streams(seeding.RandomStreams):
    """Keeps its own changes to the generators out of the count."""

    def __init__(self, repeats: Repeats) -> None:
        super().__init__()
        self._repeats = repeats

    def to_payload(self, key: object, in_iteration: bool, watch: bool) -> None:
        self._repeats.look()
        super().to_payload(key, in_iteration, watch)
        self._repeats.look(is_counted=False)

    def to_cursor(self) -> None:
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


def unpaired(plain: Repeats, rewrite: Rewrite, start: Callable[[], Any]) -> Refusal | None:
    """Returns the line whose draws the rewrite would no longer repeat, if there is one.

    Args:
        plain: The count of a run with plain streams.
        start: Returns a new copy's random generators, and a function that runs it as far again.
    """
    expected = {line: share for line, share in plain.shares().items() if share >= 0.5}
    if not expected:
        return None
    held, run = start()
    switched = Repeats(held)
    with _switching(rewrite, switched), switched.counting():
        run()
    for line, share in switched.shares().items():
        if line in expected and (share == 0 or share < 1 == expected[line]):
            return Refusal(_UNPAIRED, _DRAW_ONCE, *line)
    return None
