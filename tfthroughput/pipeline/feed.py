"""One converted dataset: its stages, its passes, and what it has learnt by looking ahead."""

import contextlib
import inspect
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfthroughput._core import activity
from tfthroughput._rewrite.build import never_ends
from tfthroughput._state.source import Source
from tfthroughput._util.notices import notify
from tfthroughput._util.usercode import is_own_file
from tfthroughput.options import Options
from tfthroughput.pipeline import stages
from tfthroughput.pipeline.cache import Cache
from tfthroughput.pipeline.cache_key import cache_key
from tfthroughput.pipeline.elements import Block, Stream
from tfthroughput.pipeline.mapper import Mapper
from tfthroughput.pipeline.supply import Supply
from tfthroughput.plan import Plan
from tfthroughput.workers import seeding
from tfthroughput.workers.crew import Totals
from tfthroughput.workers.failures import WorkerError
from tfthroughput.workers.split_run import Progress

_PEEK_COUNT, _PEEK_S, _HIRE_AFTER_S = 4, 2.0, 0.5
# Errors that may come from being in another process, rather than from the source.
_FOREIGN = (ImportError, NameError, AttributeError, pickle.PickleError)


def _read_start(stream: Stream, blocks: list[Block], count: int) -> None:
    """Adds `count` elements to `blocks`, or as few as two if they are slow."""
    start = None
    for block in stream:
        blocks += [block] if block else []
        seen = sum(block.count for block in blocks)
        start = start or (time.monotonic() if seen else None)
        if seen >= count or (start and seen > 1 and time.monotonic() - start > _PEEK_S):
            break


def _is_evaluating() -> bool:
    """Whether Keras is in `evaluate` or `predict`, which want the same start each time."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.walk_stack(top) if top else ()
    return any(frame.f_code.co_name in ("evaluate", "predict") for frame, _ in frames)


class Pass:
    """One iteration through all the stages."""

    def __init__(self, feed: "Feed", is_planning: Callable[[], bool]) -> None:
        self.number, self._feed = feed.pass_number, feed
        feed.supply.begin_epoch(self.number)
        self.capture = feed.supply.capture()
        self.progress = Progress(feed.supply.note_serial, is_planning)
        self.peeked: list[Block] = []
        self.error: Exception | None = None
        self._stages = contextlib.ExitStack()
        self._stream = self._assemble(feed.options)

    def _add(self, stream: Stream) -> Stream:
        if inspect.isgenerator(stream):
            self._stages.callback(stream.close)
        return stream

    def _assemble(self, options: Options) -> Stream:
        feed, progress = self._feed, self.progress
        shuffle_key = seeding.mix(options.seed, "shuffle", self.number)
        key = feed.cache_key
        if stored := feed.cache and feed.cache.find(key):
            progress.total, progress.has_drawn = stored.total, stored.has_drawn
            order = stages.shuffled_order(stored.count, options.shuffle_buffer or 1, shuffle_key)
            stream: Stream = stored.blocks(
                order if options.shuffle_buffer else np.arange(stored.count)
            )
        else:
            stream = self._add(feed.supply.blocks(self.number, self.capture, progress))
            if feed.cache:
                facts = lambda: {"total": progress.total, "has_drawn": progress.has_drawn}  # noqa: E731
                stream = self._add(feed.cache.filling(stream, key, facts))
            if options.shuffle_buffer:
                stream = stages.shuffled(stream, options.shuffle_buffer, shuffle_key)
        if feed.mapper:
            stream = self._add(feed.mapper.blocks(stream, self.number))
        if options.batch_size:
            stream = stages.batched(stream, options.batch_size)
        if (hosts := options.share[1]) > 1:
            stream = stages.evened(
                stream, lambda: stages.steps_for(progress.total, hosts, options.batch_size)
            )
        return stream

    def peek(self, count: int) -> None:
        """Reads the first elements, and keeps them and any error for `blocks`."""
        try:
            _read_start(self._stream, self.peeked, count)
        except Exception as error:
            # Our frames lead back to the caller's, which would keep the dataset alive for good.
            trace = error.__traceback__
            while trace and is_own_file(trace.tb_frame.f_code.co_filename):
                trace = trace.tb_next
            self.error = error.with_traceback(trace)

    def blocks(self) -> Stream:
        while self.peeked:
            yield self.peeked.pop(0)
        if self.error:
            raise self.error
        yield from self._stream

    def close(self, is_finished: bool, is_peek: bool = True) -> None:
        self._stages.close()
        if not is_finished:
            self.progress.take_back(is_peek)


class Feed:
    """Plans at once, by reading the start of the first pass, which it keeps for delivery."""

    def __init__(self, source: Source, options: Options) -> None:
        self.options, self.pass_number, self.elements = options, 0, 0
        self._totals, self._lock = Totals(), threading.RLock()
        self._first: Pass | None = None
        self._was_left_late = self._was_left = False
        if options.cache and source.function and never_ends(source.function):
            raise ValueError(
                "`cache` keeps one whole pass, and this generator never ends. Remove its outer "
                "`while True`, or leave out `cache`."
            )
        self.cache = (
            Cache(options.cache if isinstance(options.cache, Path) else None)
            if options.cache
            else None
        )
        self.mapper = Mapper(options, self._totals) if options.map_fn else None
        self.supply = Supply(source, options, self._totals)
        try:
            # Fixed for the dataset's life, so that a reshuffle does not make the cache stale.
            self.cache_key = cache_key(source, options) if isinstance(options.cache, Path) else ""
            self.supply.begin_epoch()
            self.supply.make_plan()
            self.first_blocks = self._look_ahead()
        except BaseException:
            self.close()
            raise
        activity.register(self)

    def _is_planning(self) -> bool:
        """Whether to hold back. A slow source gets its workers before planning is over."""
        return self._first is not None and self._totals.busy_s < _HIRE_AFTER_S

    def _look_ahead(self) -> list[Block]:
        first = self._first = Pass(self, self._is_planning)
        first.peek(_PEEK_COUNT)
        is_foreign = isinstance(first.error, _FOREIGN) or not first.peeked
        if (
            first.error
            and first.capture
            and is_foreign
            and not isinstance(first.error, WorkerError)
        ):
            first.close(is_finished=False)
            self.supply.stay_here(f"a copy of it failed in another process ({first.error!r})")
            return self._look_ahead()
        if not first.peeked:
            raise first.error or ValueError(
                "The source gave no data. Check the files or the folder that it reads, and that "
                "it has not been used up already."
            )
        self.supply.announce()
        if self.cache and first.progress.has_drawn:
            notify(
                "The source draws random numbers, and `cache` will repeat the first pass's draws "
                "in every epoch. Move augmentation to `map_fn` and shuffling to `shuffle_buffer`, "
                "which run after the cache."
            )
        return list(first.peeked)

    @property
    def length(self) -> int | None:
        """The elements in a pass, if that is known beforehand."""
        total = self.supply.source.length()
        hosts = self.options.share[1]
        return None if total is None else stages.steps_for(total, hosts, self.options.batch_size)

    def begin(self) -> Pass:
        with self._lock:
            first, self._first, self.first_blocks = self._first, None, []
            if first and first.capture is self.supply.capture():
                return first
            if first:  # The user has changed the source since.
                first.close(is_finished=False)
            function = self.supply.source.function
            if self._was_left_late and function and never_ends(function) and not _is_evaluating():
                self.supply.say(
                    "An endless generator starts from its beginning, with new random draws, each "
                    "time its dataset is iterated over. To train on all of it, call `fit` once, "
                    "with `steps_per_epoch` and several epochs."
                )
            return Pass(self, lambda: False)

    def finish(self, finished: Pass) -> None:
        with self._lock:
            self.pass_number, self._was_left = self.pass_number + 1, False
            self.supply.end_epoch(finished.number, finished.capture, finished.progress)

    def abandon(self, is_well_in: bool) -> None:
        """An iteration was dropped. Only a first, short one is a peek, whose draws come again."""
        if is_well_in or self._was_left:
            self.pass_number += 1
        self._was_left = True
        self._was_left_late |= is_well_in

    def status(self) -> activity.FeedStatus:
        totals, plan, resident = self._totals, self.supply.plan, self.supply.resident
        return activity.FeedStatus(
            key=id(self),
            strategy=plan.strategy,
            reason=plan.reason,
            plan_text=str(plan),
            workers=sum(totals.workers.values()) or 1,
            elements=self.elements,
            busy_s=totals.busy_s,
            cpu_s=totals.cpu_s,
            worker_memory_bytes=totals.memory_bytes or None,
            line_seconds=dict(totals.line_seconds),
            current_line=totals.current_line,
            thread_ids=tuple(t.ident or 0 for t in list(resident.threads)) if resident else (),
        )

    def close(self) -> None:
        first, self._first = self._first, None
        if first:
            first.close(is_finished=False)
        self.supply.close()
        if self.mapper:
            self.mapper.staff.close()


def rehearse(source: Source, options: Options) -> Plan:
    """The plan for a source, after the guards have seen its first turns."""
    supply = Supply(source, options, Totals())
    with contextlib.closing(supply):
        supply.make_plan()
        if (capture := supply.capture()) and supply.plan.strategy != "serial":
            stream = supply.blocks(0, capture, Progress(supply.note_serial, lambda: False))
            with contextlib.closing(stream):  # type: ignore[type-var]
                _read_start(stream, [], 3 * _PEEK_COUNT)
        return supply.plan
