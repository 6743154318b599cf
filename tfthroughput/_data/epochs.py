"""Hands a loader's epochs to its iterators, and takes unfinished ones back."""

import contextlib
import gc
import math
import threading
import time
import weakref
from dataclasses import replace
from typing import Protocol

from tfthroughput._data import resume
from tfthroughput._data.bookmarks import Bookmark, Place
from tfthroughput._data.history import History
from tfthroughput._data.hooks import Hooks
from tfthroughput._data.pipeline import Epoch, Pipeline
from tfthroughput._data.prefetch import USED_UP
from tfthroughput._data.reading import PAST_A_PEEK, Reading
from tfthroughput._data.revision import Reviser
from tfthroughput._data.used_generators import note_used
from tfthroughput._state import snapshot
from tfthroughput._state.mirror import Mirror
from tfthroughput._state.span import Span

_ABANDONED_S, _LONGEST_LINGER_S = 1.0, 600.0
_CLOSED = "This loader has been closed. Make a new one."
_ONE_AT_A_TIME = (
    "This source runs in this process, and can serve one iterator at a time. Drop the other "
    "iterator, or convert a second source."
)


class Reader(Protocol):
    """An iterator, as `Epochs` sees it."""

    reading: Reading
    read_at: float
    taken: int
    delivered: int

    @property
    def place(self) -> tuple[int, int] | None: ...

    def close(self, ending: Exception | None = None) -> None: ...

    def suspend(self, may_be_peek: bool = False) -> None: ...


class Epochs:
    """The epochs of one loader. The lock guards only fields: a finalizer may need it anywhere.

    Args:
        first: The first epoch, whose start has been read ahead.
        bookmark: Where the source stands, if it is an iterator that goes on from there.
        has_begun: Whether the source's `on_epoch_begin` has been called already.

    Attributes:
        has_stopped_early: Whether an iteration has stopped since an epoch last ended.
        shared_passes: How many epochs the iterators that go on from each other have ended.
    """

    def __init__(
        self, pipeline: Pipeline, first: Epoch, bookmark: Bookmark | None, has_begun: bool
    ) -> None:
        self.pipeline, self.reviser, self._bookmark = pipeline, Reviser(pipeline), bookmark
        self.is_closed = False
        self._lock = threading.RLock()
        self._unread: Epoch | None = first
        self._unread_state = self._state_in_process()
        pipeline.note_peek(first)
        self._stopped: Epoch | None = None  # The one that continuing iterators go on in.
        self._peeked: Mirror | None = None  # It has written what a peek changed.
        start = pipeline.options.start
        target = None if start is None else resume.Target(start)
        self._history = History((first.number, 0), first.number + 1, target)
        self.hooks = Hooks(pipeline.runner, self._history, has_begun)
        self._readers: weakref.WeakKeyDictionary[Reader, None] = weakref.WeakKeyDictionary()
        self.has_stopped_early, self.shared_passes = False, 0
        if bookmark and first.source.run.backlog:  # What it has read, no other loader can read.
            bookmark.take(self)
            if first.source.run.lead:
                self._unread, self._stopped, self.has_stopped_early = None, first, True

    def reading(self, is_evaluation: bool = False) -> Reading:
        """Returns the rules for a plain loop, or for Keras's `evaluate` or `predict`."""
        runner, options = self.pipeline.runner, self.pipeline.options
        continues = options.restart is False or runner.is_single_use
        continues |= options.restart is None and runner.source.is_iterator and not is_evaluation
        may_peek = options.restart is not False and not is_evaluation
        return Reading(continues, bool(options.shuffle), PAST_A_PEEK if may_peek else 0)

    @property
    def is_exclusive(self) -> bool:
        """Whether two iterators that each start from the beginning would disturb each other."""
        runner = self.pipeline.runner
        return runner.is_in_process and runner.source.kind != "indexed"

    def keeps_peek(self, reading: Reading) -> bool:
        """Says whether a peek's elements must be kept, since they are not to be made again."""
        may_peek = reading.peek_limit > 0 and not self.has_stopped_early
        is_made_once = self.pipeline.runner.is_in_process or self.pipeline.files.removes
        return reading.is_probe or (may_peek and is_made_once)

    def is_peek(self, reader: Reader) -> bool:
        must_go_on = self.has_stopped_early or self.pipeline.files.has_removed
        is_first = reader.reading.is_probe or not must_go_on
        return is_first and reader.delivered < reader.reading.peek_limit

    def begin_epoch(self) -> None:
        self._undo_peek()
        self.hooks.begin()

    def _undo_peek(self) -> None:
        peeked, self._peeked = self._peeked, None
        if peeked:
            peeked.undo()

    def acquire(self, reader: Reader) -> Epoch:
        """Returns the epoch for an iterator to read, at the position that it is to start from."""
        if self.is_closed:
            raise RuntimeError(_CLOSED)
        reading = reader.reading
        self._make_way(reader)
        self._undo_peek()
        is_void = self.pipeline.is_first_epoch_void()
        epoch = self._where_it_stopped(reading) if reading.continues else None
        epoch = epoch or self._from_the_start(reading, is_void)
        with self._lock:
            self._readers[reader] = None
        return epoch

    def _make_way(self, reader: Reader) -> None:
        reading = reader.reading
        if not reading.continues and self.is_exclusive and self._readers:
            gc.collect()
        for other in list(self._readers):
            if other.reading.is_probe and not reading.is_probe:
                other.suspend(may_be_peek=True)
            elif reading.continues and other.reading.continues:
                # An iterator that is still there has not just peeked, unless Keras comes after it.
                other.suspend(may_be_peek=not reading.calls_hooks)
            elif self.is_exclusive and not (reading.continues or other.reading.continues):
                if time.monotonic() - other.read_at < _ABANDONED_S:
                    raise RuntimeError(_ONE_AT_A_TIME)
                other.close(RuntimeError(_ONE_AT_A_TIME))

    def _where_it_stopped(self, reading: Reading) -> Epoch | None:
        place = self._bookmark.take(self) if self._bookmark else None
        with self._lock:
            epoch, self._stopped = self._stopped, None
        if place and not self._history.target:
            epoch = self._resumed(place, reading)
        elif epoch and not epoch.position:
            epoch = self.pipeline.with_current_map(epoch)
        self.has_stopped_early |= bool(epoch and epoch.position)
        return epoch and self.reviser.revised(epoch, is_between_epochs=True)

    def _resumed(self, place: Place, reading: Reading) -> Epoch:
        """Returns the rest of an epoch that another loader has begun."""
        pipeline, run = self.pipeline, place.run
        self._drop_unread()
        self._history.take_number(place.epoch)
        if run is None:
            return pipeline.open(place.epoch, Span(max(1, place.position * place.batch_size)))
        if run.capture and pipeline.runner.is_in_process:
            pipeline.runner.move_here(run)
        if place.batch_size == pipeline.batch_size:
            return pipeline.reopen(run, place.position)
        run.lead += place.position * place.batch_size
        return pipeline.reopen(run, 0)

    def hand_over(self) -> None:
        """Leaves the place where the source stopped with its bookmark, for another loader."""
        for reader in list(self._readers):
            if reader.reading.continues:
                reader.suspend(may_be_peek=True)
        self._undo_peek()
        with self._lock:
            epoch, self._stopped = self._stopped, None
        if epoch is None and self._unread and self._unread.source.run.backlog:
            epoch, self._unread = self._unread, None  # What it has read cannot be read again.
        if epoch is None:
            return
        epoch.output.close()
        pipeline, run, position = self.pipeline, epoch.source.run, epoch.output.get_state()
        run.bring_edits_forward(run.lead + position * pipeline.batch_size)
        stands = pipeline.runner.stands_in_objects and run.mirror and run.mirror.is_exact
        if self._bookmark and self._bookmark.holder is self:
            place = Place(epoch.number, run, position, pipeline.batch_size)
            if stands and pipeline.is_in_step:
                place = replace(place, run=None, position=epoch.position)
            self._bookmark.keep(place)

    def _from_the_start(self, reading: Reading, is_void: bool) -> Epoch:
        pipeline, target = self.pipeline, self._history.target
        if reading.calls_hooks and not self.hooks.has_begun:
            self.hooks.begin()
        position = self._history.start_position()
        with self._lock:
            epoch, self._unread = self._unread, None
            number = self._history.take_number(epoch.number if epoch else None)
        while target and target.abandoned and target.abandoned[0][0] < number:
            self._repeat_abandoned(*target.abandoned.popleft(), reading)
        span = pipeline.span(number, reading)
        if epoch and not is_void and self._can_serve(epoch, span, position):
            epoch = pipeline.with_current_map(epoch, position)
            epoch.output.discard_until(position)
            return epoch
        if epoch:
            epoch.output.close()
        epoch = pipeline.open(number, span, may_jump=not target or target.may_jump)
        epoch.output.set_state(position)
        return epoch

    def _repeat_abandoned(self, number: int, batches: int, reading: Reading) -> None:
        """Makes the changes to the source that an iteration of an earlier run made."""
        epoch = self.pipeline.open(number, self.pipeline.span(number, reading), may_jump=False)
        with contextlib.closing(epoch.output):
            epoch.output.set_state(batches - 1)
            next(filter(None, epoch.output), None)
            epoch.source.run.advance(self.pipeline.source_position(epoch))
        self._history.abandoned.append((number, batches))

    def _state_in_process(self) -> bytes | None:
        """Returns the fingerprint of an indexed source that runs here, if it can be read."""
        runner = self.pipeline.runner
        if runner.is_in_process and runner.source.kind == "indexed":
            return snapshot.fingerprint_here(runner.source, "sample")
        return None

    def _can_serve(self, epoch: Epoch, span: Span, position: int) -> bool:
        """Says whether to go on in an epoch that has been started, rather than start it again."""
        cache = self.pipeline.cache
        if epoch.source.run.span != span or (epoch.is_cached and cache and not cache.is_fresh):
            return False
        # The user may have changed the source since it was read ahead.
        if epoch.source.capture is None:
            return self._unread_state == self._state_in_process()
        return not position and epoch.source.capture is self.pipeline.runner.capture()

    def _drop_unread(self) -> None:
        with self._lock:
            unread, self._unread = self._unread, None
        if unread:
            unread.output.close()

    def note_place(self, reader: Reader) -> None:
        self._history.place = reader.place or self._history.place

    def end_run(self, epoch: Epoch) -> None:
        """Brings the user's objects to where a run that has ended left its copy."""
        run, self.hooks.last_end = epoch.source.run, epoch.source.status.end
        run.advance(math.inf)
        self.pipeline.runner.end_run(run, self.hooks.last_end)
        note_used(self.pipeline.random_generators, run.epoch)

    def next_run(self, reader: Reader, epoch: Epoch) -> Epoch:
        """Returns the part of a pass that Keras's next epoch reads."""
        pipeline, offset = self.pipeline, self.pipeline.steps_in(epoch)
        self.end_run(epoch)
        epoch.output.close()
        if self._history.target and not reader.taken:
            self._history.place = epoch.number, offset
            self.hooks.skip()
        following = pipeline.open(epoch.number, pipeline.span(epoch.number, reader.reading, offset))
        following.output.set_state(max(0, epoch.position - offset))
        return following

    def _retire(self, reader: Reader, epoch: Epoch) -> None:
        with self._lock:
            self._readers.pop(reader, None)
            self._history.finish(epoch.number, self.pipeline.steps_in(epoch))
            self.has_stopped_early = False
            self.shared_passes += reader.reading.continues
        self.end_run(epoch)
        epoch.output.close()

    def finish(self, reader: Reader, epoch: Epoch) -> None:
        """Takes back an epoch whose last element has been delivered."""
        self._history.target = None
        self._retire(reader, epoch)
        if reader.reading.calls_hooks:
            self.hooks.end()

    def skip(self, reader: Reader, epoch: Epoch) -> None:
        """Takes back an epoch that ended before the place where an iterator was to start."""
        self._retire(reader, epoch)
        if not self._history.finished[-1][1]:
            raise RuntimeError(USED_UP)
        if reader.reading.calls_hooks:
            self.hooks.end()
        elif self._history.target:
            self.hooks.skip()

    def discard(self, reader: Reader, epoch: Epoch) -> None:
        """Takes back an epoch that has failed."""
        with self._lock:
            self._readers.pop(reader, None)
            self._history.target, self.has_stopped_early = None, True
        if epoch.output.ending and not epoch.output.waiting:  # The source got as far as its error.
            epoch.source.run.advance(math.inf)
        epoch.output.close()

    def release(self, reader: Reader, epoch: Epoch, is_peek: bool, is_kept: bool) -> None:
        """Takes back an unfinished epoch. With `is_kept`, it has got a peek's elements back."""
        reading, run = reader.reading, epoch.source.run
        if is_kept:
            self.pipeline.note_peek(epoch)
        with self._lock:
            self._readers.pop(reader, None)
            is_aside = reading.is_probe or (not reading.continues and self.reading().continues)
            self.has_stopped_early |= reader.delivered > 0 and not is_aside
            if not is_peek:
                self._history.target = None
                note_used(self.pipeline.random_generators, run.epoch)
            if reading.continues and (is_kept or not is_peek) and not self._stopped:
                self._stopped = epoch
                return
            if is_kept and not self._unread:
                self._unread, self._unread_state = epoch, self._state_in_process()
                return
            if is_peek:
                self._peeked = run.mirror
                self._history.give_back(epoch.number)
            elif run.mirror and run.mirror.has_written and self.pipeline.runner.carries_state:
                self._history.abandoned.append((epoch.number, epoch.position))
        epoch.output.close()

    def state(self) -> resume.State:
        """Returns the place of the iterator that was read last."""
        readers = sorted(self._readers, key=lambda reader: reader.read_at)
        pipeline, place = self.pipeline, readers[-1].place if readers else None
        runner = pipeline.runner
        is_serial = runner.plan.strategy == "serial" or runner.mirrors.has_changed_shards
        cache = pipeline.cache.origin() if pipeline.cache else None
        return self._history.state(place, pipeline.options.seeds, is_serial, cache)

    def load_state(self, state: resume.State) -> None:
        pipeline, finished = self.pipeline, self._history.finished
        needs_history = pipeline.needs_history(state.is_serial)
        done = len(finished) if needs_history else len(state.finished)
        is_moved_on = pipeline.runner.is_in_process and (self.has_stopped_early or self._readers)
        is_elsewhere = needs_history and finished != state.finished[:done]
        if is_moved_on or is_elsewhere or self._history.abandoned:
            raise ValueError(
                "This loader has been read, and its source cannot go back. Make a new source and "
                "a new loader, and load the state before the first batch."
            )
        for reader in list(self._readers):
            reader.close(RuntimeError("A state has been loaded. Make a new iterator."))
        with self._lock:
            self._history.load(state, done)
            self.has_stopped_early = False
            stale, stopped, self._unread, self._stopped = self._unread, self._stopped, None, None
        if stale and stale.source.capture is None:  # What it has read cannot be read again.
            self._unread = replace(stale, number=self._history.next_number)
        elif stale:
            stale.output.close()
        if stopped:
            stopped.output.close()
            self._peeked = stopped.source.run.mirror
        pipeline.resume_with(state.seeds, state.cache)

    def drop(self) -> None:
        """Closes, or waits a while in case the source is wrapped again.

        Getting back to its place would take about as long as getting there took, so that is how
        long its workers are kept.
        """
        for reader in list(self._readers):
            reader.close(RuntimeError(_CLOSED))
        run = self._stopped and self._stopped.source.run
        if run and run.capture and self._bookmark:
            seconds = min(time.monotonic() - run.began_at, _LONGEST_LINGER_S)
            if self._bookmark.linger(self, seconds):
                return
        self.close()

    def close(self) -> None:
        self.is_closed = True
        for reader in list(self._readers):
            reader.close(RuntimeError(_CLOSED))
        self._peeked = None
        self.hand_over()
        self._drop_unread()
        self.pipeline.close()
