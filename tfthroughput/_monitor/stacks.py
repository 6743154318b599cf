"""Looks at this process's threads and says which of them run the user's source, and where."""

import functools
import gc
import inspect
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from itertools import chain, starmap, tee
from types import CodeType, FrameType
from typing import NamedTuple

from tfthroughput._util import usercode, versions
from tfthroughput._util.log import tolerating

Line = tuple[str, int]

_BLOCKERS = re.compile(r"/(threading|queue|selectors|multiprocessing/\w+|futures/_base)\.py$")
_MACHINERY = re.compile(
    r"-packages/(tensorflow|jax|jaxlib|torch|numpy|optree|ml_dtypes|absl|"
    rf"{versions.KERAS_FILES})[/.]"
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LOOKING = threading.RLock()


class _File(NamedTuple):
    is_users: bool
    package: str | None  # An installed package that may be a loader.
    feeds: bool
    calls_python: bool
    blocks: bool


class Sighting(NamedTuple):
    """A thread in the source. `running` is whether it wants a core, if that can be known."""

    thread: int
    line: Line
    running: bool | None


class Look(NamedTuple):
    """One look at the threads.

    Attributes:
        body: The training thread's stack inside the anchor, unless that is in the source.
        is_shared: Whether another thread is in `fit` too. Nothing says whose a source's thread is.
    """

    sightings: list[Sighting]
    body: list[FrameType]
    sources: list[list[FrameType]]
    compiling: bool
    anchored: bool
    is_shared: bool


class _Stack(NamedTuple):
    line: Line | None
    feeds: bool
    mapped: CodeType | None  # The user's function that a TensorFlow operation has called.
    blocked: bool


@functools.lru_cache(maxsize=4096)
def _classify(path: str) -> _File:
    posix, users = path.replace("\\", "/"), usercode.is_user_file(path)
    installed = re.search(r"-packages/([^/]+)", posix)
    loader = installed and not _MACHINERY.search(posix) and not usercode.is_own_file(path)
    return _File(
        is_users=users,
        package=installed[1] if installed and loader else None,
        feeds=not users and bool(versions.FEEDER_FILES.search(posix)),
        calls_python=not users and posix.endswith("/ops/script_ops.py"),
        blocks=not users and bool(_BLOCKERS.search(posix)),
    )


@functools.lru_cache(maxsize=1024)
def _autograph_origin(path: str, number: int) -> Line:
    with tolerating("read AutoGraph's source map", KeyError, AttributeError, RuntimeError):
        cache = sys.modules["tensorflow.python.autograph.impl.api"]._TRANSPILER._cache._cache
        for factories in list(cache.values()):
            for factory in list(factories.values()):
                if origin := factory.source_map.get((path, number)):
                    return origin.loc.filename, origin.loc.lineno
    return path, number


def _origin(path: str, number: int | None) -> Line:
    """A function that is defined inside a `map` function runs as TensorFlow's rewritten copy."""
    rewritten = "__autograph_generated_file" in path
    return _autograph_origin(path, number or 0) if rewritten else (path, number or 0)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _read(frames: list[FrameType]) -> _Stack:
    """The innermost line of the user's or, failing that, of an installed loader."""
    lines = [_origin(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    files = [_classify(path) for path, _ in lines]
    loader = next((file.package for file in reversed(files) if file.package), None)
    line = None
    for place, file in zip(lines, files, strict=True):
        if place[1] and (file.is_users or (not line and loader and file.package == loader)):
            line = place
            if file.is_users:
                break
    mapped = None
    if any(file.calls_python for file in files):
        pairs = zip(reversed(frames), reversed(files), strict=True)
        mapped = next((f.f_code for f, file in pairs if file.is_users or file.package), None)
    feeds = any(
        file.feeds or (not file.is_users and frame.f_code.co_name in versions.FEEDER_FUNCTIONS)
        for frame, file in zip(frames, files, strict=True)
    )
    return _Stack(
        line,
        feeds=feeds,
        mapped=mapped,
        blocked=bool(files) and files[0].blocks,
    )


def _snapshot() -> tuple[dict[int, FrameType], dict[int, int]]:
    if sys.platform != "linux":
        return sys._current_frames(), {}
    # Asking for the clock of a thread that has ended is undefined. These iterators run in C, in
    # one call, so the GIL is held from the listing of the threads to the last answer.
    listing, again = tee(starmap(sys._current_frames, [()]))
    idents, keys = tee(chain.from_iterable(listing))
    clocks = dict(zip(keys, map(time.pthread_getcpuclockid, idents), strict=True))
    return next(again), clocks


def _threads() -> tuple[dict[int, list[FrameType]], dict[int, int]]:
    """Each thread's frames, innermost first, and on Linux its CPU clock.

    Python 3.11 makes frame objects on demand, and may collect garbage as it does. That can let the
    other thread run on and free the frame, or deadlock, so the collector is held off meanwhile.
    """
    with _LOOKING:
        paused = sys.version_info < (3, 12) and gc.isenabled()
        if paused:
            gc.disable()
        try:
            tops, clocks = _snapshot()
            # A frame of this call that held its own stack would keep every frame in a cycle.
            del tops[threading.get_ident()]
            return {ident: list(frames_from(top)) for ident, top in tops.items()}, clocks
        finally:
            if paused:
                gc.enable()


class Stacks:
    """Samples stacks. Only one thread may use it.

    Args:
        fetch: The function through which the training thread calls the source.
    """

    def __init__(self, fetch: CodeType) -> None:
        self._fetch = fetch
        self._helpers: set[int] = set()
        self._has_feeder = False
        self._mapped: set[CodeType] = set()
        self._stat_files: dict[int, int] = {}

    def close(self) -> None:
        while self._stat_files:
            os.close(self._stat_files.popitem()[1])

    def _is_running(self, clock: int | None) -> bool | None:
        """Reading releases the GIL, which wakes a thread that was waiting for nothing else."""
        if clock is None:
            return None
        task = ~clock >> 3  # Linux builds a thread's clock id from its task id.
        with tolerating("read a thread's state", OSError):  # It has ended.
            if task not in self._stat_files:
                if len(self._stat_files) >= 32:
                    self.close()
                self._stat_files[task] = os.open(f"/proc/self/task/{task}/stat", os.O_RDONLY)
            return os.pread(self._stat_files[task], 64, 0).rpartition(b") ")[2][:1] == b"R"
        return None

    def look(
        self,
        trainer: int,
        anchor: FrameType | None,
        sources: Collection[int],
        *,
        in_graph: bool,
        is_loading: Callable[[list[FrameType]], bool],
        states: bool,
    ) -> Look:
        """Looks once.

        Args:
            trainer: The training thread.
            anchor: A frame to look for in its stack.
            sources: Threads that are known to run the source.
            in_graph: Whether the fetches are made inside the model's graph.
            is_loading: Says whether the training thread's stack is all the source's work.
            states: Whether to find out which threads want a core.
        """
        tops, clocks = _threads()
        own = tops.pop(trainer, [])
        codes = [frame.f_code for frame in own]
        stacks = {ident: _read(frames) for ident, frames in tops.items()}
        stacks = {ident: stack for ident, stack in stacks.items() if stack.line}
        self._helpers &= tops.keys()
        self._has_feeder = self._has_feeder or any(stack.feeds for stack in stacks.values())
        # `numpy_function` serves a dataset's `map` and a model's layer alike. What runs during a
        # fetch is the dataset's; in a graph that cannot be seen, and it is the last resort.
        if self._fetch in codes or (in_graph and not self._has_feeder and not sources):
            self._mapped.update(stack.mapped for stack in stacks.values() if stack.mapped)
        elif in_graph:
            self._mapped.clear()
        found = {
            ident: stack
            for ident, stack in stacks.items()
            if stack.feeds or ident in sources or stack.mapped in self._mapped
        }
        in_source = own if is_loading(own) else []
        if self._fetch in codes:
            in_source = own[: codes.index(self._fetch)]
        if (stack := _read(in_source)).line:
            found[trainer] = stack
        if states and any(stack.blocked for stack in found.values()):
            # The source waits for threads of its own: those that are seen to work meanwhile.
            self._helpers.update(
                ident
                for ident in stacks.keys() - found.keys() - self._helpers
                if not stacks[ident].blocked and self._is_running(clocks.get(ident))
            )
        found |= {i: stacks[i] for i in self._helpers if i in stacks and not stacks[i].blocked}
        working = {ident: stack for ident, stack in found.items() if not stack.blocked}
        sightings = [
            Sighting(i, stack.line, self._is_running(clocks.get(i)) if states and working else None)
            for i, stack in (working or found).items()
            if stack.line
        ]
        body = own[: own.index(anchor)] if anchor in own else own
        fit = anchor.f_code if anchor and anchor.f_code.co_name == "fit" else None
        return Look(
            sightings,
            body=[] if in_source or self._fetch in codes else body,
            sources=[tops.get(one.thread, in_source) for one in sightings],
            compiling=any(code.co_name in versions.COMPILER_FUNCTIONS for code in codes),
            anchored=anchor is None or _may_hold(own, anchor),
            is_shared=any(frame.f_code is fit for frames in tops.values() for frame in frames),
        )


def _may_hold(stack: list[FrameType], anchor: FrameType) -> bool:
    """A stack that is walked while its thread runs breaks off at a generator that has yielded."""
    broken = bool(stack and stack[-1].f_code.co_flags & _SUSPENDS)
    return broken or anchor in stack


def all_stacks() -> list[list[FrameType]]:
    """Returns the stacks of the other threads, innermost frame first."""
    return list(_threads()[0].values())


def stack_of(thread: int) -> list[FrameType]:
    """Returns another thread's frames, innermost first."""
    return _threads()[0].get(thread, [])


def current_line(thread: int) -> Line | None:
    """The innermost line of the user's that another thread is running."""
    return _read(stack_of(thread)).line


def is_on_stack(anchor: FrameType, thread: int) -> bool:
    """False only if the function of `anchor` has surely been left."""
    if thread == threading.get_ident():
        return anchor in frames_from(sys._getframe())
    return _may_hold(_threads()[0].get(thread, []), anchor)
