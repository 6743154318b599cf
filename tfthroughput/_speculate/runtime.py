"""What rewritten code calls, under the builtin name `_tft`; `_rewrite.emit` shows the calls."""

import array
import collections
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.streams import RandomStreams
from tfthroughput._exec.channel import Stopped
from tfthroughput._rewrite.emit import Region
from tfthroughput._speculate.once import Lines
from tfthroughput._state.code import Slot
from tfthroughput._state.scratch import Tracker

# Stepping these draws no random numbers, which spares a change of streams.
_PLAIN_ITERATORS: tuple[type, ...] = (
    type(iter([])),
    type(iter(range(0))),
    itertools.cycle,
    itertools.count,
)
_PLAIN_CONTAINERS = (
    list,
    tuple,
    range,
    np.ndarray,
    array.array,
    collections.deque,
    dict,
    str,
    io.IOBase,
)


def is_refused_write(error: BaseException | None) -> bool:
    """Whether this may be NumPy, OpenCV or Cython refusing to write to a read-only array."""
    says_so = re.search("read.?only|not writ(e)?able", str(error), re.IGNORECASE)
    return bool(says_so) and not isinstance(error, OSError)


def unlogged(memo: Any) -> Any:
    return memo


class Iteration:
    """One execution of a parallel region. This base class runs it as it stands, unobserved."""

    looks = False
    jump: str | None = None
    results: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed

    def __enter__(self) -> "Iteration":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        pass


class CountedIteration(Iteration):
    """An iteration in which only the cursor runs, unless a subclass sets `runtime.full`."""

    def __init__(self, number: int, region: Region) -> None:
        self.number, self.region = number, region
        self.swallowed: BaseException | None = None  # An error that only a worker would meet.
        self.streams_left: dict[int, Any] = {}

    def __enter__(self) -> Iteration:
        runtime.streams.begin_iteration()
        self._was_full, runtime.full = runtime.full, False
        runtime.current, runtime.place = self, [self.number, 0]
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        runtime.streams.end_iteration(self.streams_left)
        if runtime.after_iteration:
            runtime.after_iteration(self.number)
        runtime.full, runtime.pins = self._was_full, 0
        runtime.current, runtime.place = None, [-1 - self.number, 0]


class _Cursor:
    def __init__(self) -> None:
        self._was_full: list[bool] = []

    def __enter__(self) -> None:
        self._was_full.append(runtime.pin()[0])

    def __exit__(self, *_: object) -> None:
        runtime.unpin((self._was_full.pop(), False), None)


class _Finishing(Iteration):
    """Goes round the whole of the split function."""

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not runtime.current:
            runtime.streams.to_cursor()


class _Pinned:
    """An iterator that the cursor reads."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items

    def __iter__(self) -> "_Pinned":
        return self

    def __next__(self) -> Any:
        before = runtime.pin()
        try:
            return next(self.items)
        finally:
            runtime.unpin(before, None)


class Runtime:
    """The state of the one source that this process runs.

    Attributes:
        full: Whether payload and tail statements run.
        pins: Above 0 while the cursor needs a call's result, so that all of that call is cursor.
        is_seeding: Whether payloads get random streams of their own.
        is_top: Whether what the split function yields goes straight to the consumer.
        is_watching: Whether to find out if the source draws random numbers.
        libraries: Those of the source's libraries that have random streams of their own.
        after_iteration: Sets the streams that cannot be put aside, alike in every process.
        tracker: Logs the use of attributes, if scratch state is being told from lasting state.
        freeze: In a worker, makes large arrays read-only for a payload, or writable again.
        at_yield: In a worker, is called where the leader would give an element.
        logged_memo: Returns what to use in place of a hand-written memo.
        of_process: By label, the working folder, the environment variables that the source names,
            and the library settings that it may change.
        once: Runs the cursor's costly lines.
        seeded: The `id` of each shared stream that the cursor has seeded.
    """

    END, finishing = object(), _Finishing()
    iter, next, locals, globals = iter, next, locals, globals

    def __init__(self) -> None:
        self.after_iteration: Callable[[int], None] | None = None
        self.libraries = frozenset[str]()
        self.of_process: dict[str, Slot] = {}
        self.reset()

    def reset(
        self, next_iteration: Callable[[int], Iteration] | None = None, full: bool = True
    ) -> None:
        self.next_iteration, self.full, self.is_seeding = (
            next_iteration,
            full,
            next_iteration is not None,
        )
        self.pins, self.is_top, self.is_watching = 0, False, False
        self.streams, self.cursor = RandomStreams(), _Cursor()
        self.current: CountedIteration | None = None
        self._is_stepping = self._is_in_step = False
        self.freeze: Callable[[bool], None] | None = None
        self.tracker: Tracker | None = None
        self.at_yield: Callable[[], object] | None = None
        self.logged_memo: Callable[[Any], Any] = unlogged
        self.once = Lines()
        self.seeded: set[int] = set()
        self.place = [-(1 << 62), 0]

    def iteration(self, region: int) -> Iteration:
        if self.next_iteration is None or self.pins or self.current:
            return Iteration()
        return self.next_iteration(region)

    def seed_libraries(self, key: Callable[[], int], others: Set[str] = frozenset()) -> None:
        used = self.libraries | others
        self.streams.has_drawn |= self.is_watching and seeding.have_libraries_drawn(used)
        seeding.seed_libraries(key, used)

    def is_in_cursor(self) -> bool:
        """Whether the code that is running now is run by every process."""
        if self.next_iteration is None:
            return False
        if self.current is None:
            return not self.streams.in_payload and self.is_seeding
        return bool(self.pins) or not self.full

    def is_in_payload(self) -> bool:
        return self.full and not self.pins and not self._is_in_step

    def payload(self) -> bool:
        self._is_in_step = False
        if self.is_seeding and self.full and not self.pins and not self.streams.in_payload:
            self.place[1] += 1
            self.streams.to_payload(tuple(self.place), self.current is not None, self.is_watching)
        return self.full

    def leaving(self) -> bool:
        if self.at_yield:
            self.at_yield()
        return self.full if self.is_top else self.payload()

    def pin(self) -> tuple[bool, bool]:
        before = self.full, self.streams.in_payload
        self.streams.to_cursor()
        if self.freeze and not self.pins:
            self.freeze(False)
        self.full, self.pins = True, self.pins + 1
        return before

    def unpin(self, before: tuple[bool, bool], value: Any) -> Any:
        self.full, self.pins = before[0], self.pins - 1
        if self.freeze and not self.pins:
            self.freeze(True)
        if before[1] and self.current:
            self.payload()
        return value

    def pinned(self, items: Any) -> Any:
        if isinstance(items, _PLAIN_CONTAINERS) or not self.is_seeding:
            return items
        return _Pinned(self.unpin(self.pin(), iter(items)))

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, made to draw from the cursor's streams unless it says otherwise itself."""
        if isinstance(getattr(function, "__self__", None), _PLAIN_CONTAINERS):
            return function
        is_rewritten = "_tft" in getattr(getattr(function, "__code__", None), "co_names", ())

        def call(*args: Any, **kwargs: Any) -> Any:
            is_plain = function is next and isinstance(args[0], (*_PLAIN_ITERATORS, io.IOBase))
            was_payload, self._is_stepping = self.streams.in_payload, True
            if was_payload and not (is_plain or is_rewritten):
                self.streams.to_cursor()
            was_in_step, self._is_in_step = self._is_in_step, not is_rewritten
            try:
                return function(*args, **kwargs)
            finally:
                self._is_stepping = False
                if was_payload:
                    self.payload()
                self._is_in_step = was_in_step

        return call

    def is_stepped(self) -> bool:
        """Asked by a rewritten helper as it starts. Called any other way, it runs as written."""
        is_stepping, self._is_stepping = self._is_stepping, False
        return is_stepping

    def caught(self) -> None:
        """Starts a split `except`: some errors are ours, and some only a worker would see."""
        error = sys.exc_info()[1]
        if isinstance(error, Stopped):
            raise error
        self.note_error(error)

    def handles_error(self) -> None:
        """Starts each `except` and `finally` of the split function: it may hide a refused write."""
        if self.freeze:
            self.note_error(sys.exc_info()[1])

    def note_error(self, error: BaseException | None) -> None:
        if self.current and (isinstance(error, NameError) or is_refused_write(error)):
            self.current.swallowed = error

    def note_seed(self, generator: Any) -> None:
        self.streams.note_seed(generator, self.current is not None)
        if not self.streams.in_payload:
            self.seeded.add(id(generator))

    def note_restore(self, generator: Any) -> None:
        self.streams.note_restore(generator)


runtime = Runtime()
