"""Compares the start of the rewritten copy with the user's own code, before the copy is trusted.

The guards compare copies with each other. They cannot see a fault of the rewriter or the pickler,
or something that the script did to a library in this process alone.

1. A worker runs the first elements of the rewritten copy, with plain random streams. It may not
   act on the world, and it tries whether its changes to the source's objects can be undone.
2. If so, this process runs the user's own code on the user's own objects, and undoes its changes.
   If not, a worker runs a copy that is not rewritten.
3. A field that differs counts only if it is the same in other runs of the copy, and so does not
   come from the clock, the process id or the order of a set.
"""

import contextlib
import dis
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block, Opaque, field_names
from tfthroughput._core.stage import StageStats
from tfthroughput._exec.channel import Channel, Job
from tfthroughput._exec.local import InlineExecutor
from tfthroughput._exec.messages import Result, Task
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._exec.process import ProcessExecutor
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._exec.worker_process import LIMITS, has_started_a_framework
from tfthroughput._rewrite.text import nested_code
from tfthroughput._speculate.job import SourceJob, side_effects
from tfthroughput._state import outside, snapshot
from tfthroughput._state.checkpoint import checkpoint
from tfthroughput._state.item_log import ItemLog
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.snapshot import Capture
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import logger, tolerating

MOST_ELEMENTS, _ENOUGH_S, _TOO_SLOW_S, _PATIENCE_S = 4, 0.05, 5.0, 60.0
# Code that asks which process it is in may well give other data in this one.
_PROCESS_NAMES = {"getpid", "getppid", "pid", "current_process", "parent_process", "modules"}
_OWN_STREAMS = {"torch", "torchvision", "torchaudio", "imgaug"}


@dataclass(frozen=True)
class _Start:
    """The details of a run: the type of the error that ended it, and where it may be repeated."""

    error: str | None
    may_repeat: bool = True
    may_repeat_here: bool = True


def _first(start: Callable[[], Iterator[Any]], count: int | None) -> tuple[list[Block], str | None]:
    """`count` elements, or as many as are quick to get, and the type of error that came instead."""
    blocks, deadline = [], time.monotonic() + _ENOUGH_S
    try:
        for element in itertools.islice(start(), count or MOST_ELEMENTS):
            blocks.append(Block.of(element).copy())
            if count is None and time.monotonic() > deadline:
                break
    except (Exception, SystemExit) as error:  # The source's own error is part of its behaviour.
        return blocks, type(error).__name__
    return blocks, None


def _may_close_something(walk: Walk) -> bool:
    """Whether dropping the user's generator may close a file, as its `yield from` would."""
    codes = (part for code in walk.codes for part in nested_code(code))
    delegates = any("YIELD_FROM" in step.opname for c in codes for step in dis.get_instructions(c))
    return delegates and any(hasattr(type(value), "close") for value in walk.objects)


@dataclass(frozen=True)
class ProbeJob(SourceJob):
    """Tells whether a callable is a factory of iterators, or gives one batch a call."""

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        source = self.load(channel)[0].source
        return lambda task: Result(task.number, details=source.settled()[0].kind)


@dataclass(frozen=True)
class _CopyJob(SourceJob):
    """The one task is the number of elements to give."""

    repeats, seeds_the_unseeded = "all", False

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        loaded, _ = self.load(channel)
        walk = snapshot.survey(loaded.source)
        restore = checkpoint(walk)

        def do(task: Task) -> Result:
            entropy, began = seeding.entropy.place, time.monotonic()
            seeding.seed_libraries(lambda: seeding.mix(self.key, task.number), {"cv2"})
            items = ItemLog(only_tables=True).start()
            blocks, error = _first(lambda: self.elements(loaded), task.work)
            may_repeat = not side_effects().actions and time.monotonic() - began < _TOO_SLOW_S
            side_effects().repeats, is_undone = "", False
            items.stop()
            restore()
            with tolerating("read the source after a trial run", Uncopyable):
                is_undone = snapshot.survey(loaded.source).digests == walk.digests
                is_undone &= not items.changed()
            # The training process cannot seed these alike, and must not start a framework.
            is_seedable = entropy == seeding.entropy.place and not walk.libraries & _OWN_STREAMS
            here = is_undone and is_seedable and not has_started_a_framework()
            return Result(task.number, channel.pack(blocks, task), _Start(error, may_repeat, here))

        return do


@dataclass(frozen=True)
class _OriginalJob(Job):
    capture: Capture
    key: int

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        def do(task: Task) -> Result:
            restore, thread = checkpoint(self.capture.walk), threading.get_ident()
            quiet = outside.silenced(lambda: threading.get_ident() == thread)
            try:
                with seeding.borrowed(self.key), quiet:
                    blocks, error = _first(self.capture.own.source.open, task.work)
            finally:
                restore()
            return Result(task.number, blocks, _Start(error))

        return do


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    """Equal, but for the rounding that the number of threads can change."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.dtype.hasobject and one.size and isinstance(one.flat[0], Opaque):
        return True
    if one.dtype.kind not in "fc" or one.tobytes() == other.tobytes():
        return one.tobytes() == other.tobytes() or np.array_equal(one, other)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=1e-4, atol=1e-5 * scale, equal_nan=True))


_Run = tuple[list[Block], _Start]


def _differences(one: _Run, other: _Run) -> list[str]:
    """The places where two runs differ, in words."""
    found = []
    for number, (a, b) in enumerate(zip(one[0], other[0], strict=False)):
        if a.structure != b.structure:
            found.append(f"the fields of element {number}")
            continue
        leaves = zip(field_names(a.structure), a.leaves, b.leaves, strict=True)
        found += [f"`{name}` of element {number}" for name, *pair in leaves if not _is_close(*pair)]
    if (len(one[0]), one[1].error) != (len(other[0]), other[1].error):
        found.append("how it ends")
    return found


class StartCheck:
    """One comparison. Its worker starts at once, and runs beside the caller after `begin`."""

    def __init__(self, pool: WorkerPool, capture: Capture, job: SourceJob) -> None:
        self._pool, self._capture = pool, capture
        self._job = _CopyJob(job.snapshot, job.key, job.rewrite)
        self._scheduler = Scheduler(pool, self._job, None)
        self._scheduler.start_worker()

    def begin(self) -> None:
        if not self._scheduler.tasks:
            self._scheduler.submit(0)

    def difference(self) -> str | None:
        """Where the copy differs from the user's own code. None if it does not, or may."""
        self.begin()
        copy = self._result(self._scheduler, 0)
        if copy is None or not copy[1].may_repeat:
            logger.info("The source's start cannot be run twice, so its copy is not compared")
            return None
        count = len(copy[0]) + bool(copy[1].error) or 1
        is_harmless = not _may_close_something(self._capture.walk)
        if copy[1].may_repeat_here and is_harmless and not self._job.strings & LIMITS.keys():
            job: Job = _OriginalJob(self._capture, self._job.key)
            original = self._run(WorkerPool(InlineExecutor(), StageStats()), job, 0, count)
        elif self._job.rewrite:
            original = self._run(self._pool, replace(self._job, rewrite=None), 0, count)
        else:
            return None
        found = _differences(copy, original) if original else []
        executors = [ProcessExecutor, lambda: ProcessExecutor(PYTHONHASHSEED="1")]
        for number, make in enumerate(executors, 1):
            if found:
                again = self._run(WorkerPool(make(), StageStats()), self._job, number, count)
                unsteady = _differences(copy, again) if again else found
                if not unsteady and self._capture.walk.names & _PROCESS_NAMES:
                    return None
                found = [place for place in found if place not in unsteady]
        return found[0] if found else None

    def _run(self, pool: WorkerPool, job: Job, number: int, count: int) -> _Run | None:
        """Runs a job in a worker that is ended afterwards."""
        with contextlib.ExitStack() as cleanup:
            if pool is not self._pool:
                cleanup.callback(pool.close)
            scheduler = Scheduler(pool, job, None)
            cleanup.callback(scheduler.close, 0.0)
            scheduler.submit(number, lambda _: count)
            return self._result(scheduler, number)

    @staticmethod
    def _result(scheduler: Scheduler, number: int) -> _Run | None:
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := scheduler.oldest_result()) and time.monotonic() < deadline:
            scheduler.wait(HEARTBEAT_S)
        if result is None or result.failure:
            logger.info("A trial run of the source gave nothing: %s", result and result.failure)
            return None
        return scheduler.take(number), result.details

    def close(self) -> None:
        """Its worker goes back to the pool, unless the pool has started its own by now."""
        self._scheduler.close(0.0 if self._pool.stats.workers else 0.2)
