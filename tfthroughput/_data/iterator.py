"""Iterators over a loader: each owns its position, and takes its epoch when it is first read."""

import collections
import gc
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._core.spec import ElementSpec
from tfthroughput._data.pipeline import Epoch, Pipeline
from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify

PAST_A_PEEK = 8  # An iterator that is dropped before this element may be only a peek.
_WAIT_S, _ABANDONED_S, _BLOCK_COUNT = 0.1, 1.0, 256
_ONE_AT_A_TIME = (
    "This source runs in this process, and can serve one iterator at a time. Drop the other "
    "iterator, or convert a second source."
)


def _is_evaluating() -> bool:
    """Whether Keras is in `evaluate` or `predict`, which want the same start each time."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.walk_stack(top) if top else ()
    return any(frame.f_code.co_name in ("evaluate", "predict") for frame, _ in frames)


class Epochs:
    """Numbers a loader's epochs, hands them to its iterators, and takes unfinished ones back.

    The lock guards only this object's fields: a finalizer may need it on any thread.

    Attributes:
        spec: What elements are checked against, if anything.
    """

    def __init__(self, pipeline: Pipeline, first: Epoch) -> None:
        self.pipeline = pipeline
        self.spec: ElementSpec | None = None
        self._lock = threading.RLock()
        self._unread: Epoch | None = first
        self._next_number = first.number + 1
        self._readers: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._was_dropped = self._was_dropped_late = self._is_closed = False

    @property
    def continues(self) -> bool:
        """Whether a new iterator goes on where the last stopped, as it must if none can restart."""
        runner = self.pipeline.runner
        return runner.is_in_process and runner.source.kind in ("iterator", "callable")

    @property
    def replays_a_peek(self) -> bool:
        """Whether a peek's elements must be kept, since the source is not to run them again."""
        runner = self.pipeline.runner
        is_generator = runner.is_in_process and runner.source.kind == "generator"
        return self.continues or (is_generator and not self._was_dropped)

    def acquire(self, reader: "LoaderIterator") -> Epoch:
        runner = self.pipeline.runner
        if self._is_closed:
            raise RuntimeError("This loader has been closed. Make a new one.")
        if runner.is_in_process and runner.source.kind != "indexed" and not runner.is_local:
            self._end_other_readers()
        with self._lock:
            epoch, self._unread = self._unread, None
            number = epoch.number if epoch else self._next_number
            self._next_number = max(self._next_number, number + 1)
            self._readers.add(reader)
        if epoch and epoch.source.capture is runner.capture():
            return epoch
        if epoch:  # The user has changed the source since it was read ahead.
            epoch.output.close()
        if self._was_dropped_late and self.pipeline.is_endless and not _is_evaluating():
            runner.notify_once(
                "An endless generator starts from its beginning, with new random draws, each "
                "time it is iterated over. To train on all of it, call `fit` once, with "
                "`steps_per_epoch` and several epochs."
            )
        return self.pipeline.open(number)

    def _end_other_readers(self) -> None:
        if self._readers:
            gc.collect()
        for other in list(self._readers):
            if time.monotonic() - other.read_at < _ABANDONED_S:
                raise RuntimeError(_ONE_AT_A_TIME)
            other.close(RuntimeError(_ONE_AT_A_TIME))

    def finish(self, reader: "LoaderIterator", epoch: Epoch) -> None:
        """All of an epoch has been delivered."""
        self._readers.discard(reader)
        self._was_dropped = False
        epoch.output.close()
        self.pipeline.runner.end_epoch(epoch.source)

    def release(
        self, reader: "LoaderIterator", epoch: Epoch, is_short: bool, unused: list[Block] | None
    ) -> None:
        """Takes back an unfinished epoch. With `unused` blocks, the next iterator goes on in it."""
        with self._lock:
            self._readers.discard(reader)
            is_peek, self._was_dropped = is_short and not self._was_dropped, True
            self._was_dropped_late |= not is_short
            if unused is not None and not (self._unread or self._is_closed):
                epoch.output.put_back(unused)
                self._unread = epoch
                return
            if is_peek and self._next_number == epoch.number + 1:
                self._next_number = epoch.number
        epoch.output.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed, unread, self._unread = True, self._unread, None
        for reader in list(self._readers):
            reader.close(RuntimeError("This loader has been closed. Make a new one."))
        if unread:
            unread.output.close()
        self.pipeline.close()


class LoaderIterator(Iterator[Any]):
    """One epoch of a loader.

    `next` gives one element. A consumer with a buffer of its own calls `take` instead, says what
    has really been used through `delivered`, and calls `finish` when all has.

    Args:
        owner: Kept alive for as long as this iterator is.
        ahead: How many blocks to hold ready.

    Attributes:
        taken: How many elements have been taken from the epoch.
        delivered: How many of those the consumer is known to have had.
    """

    def __init__(self, epochs: Epochs, owner: object, ahead: int) -> None:
        self._epochs, self._owner, self._ahead = epochs, owner, ahead
        self._lock = threading.RLock()
        self._epoch: Epoch | None = None
        self._ending: Exception | None = None
        self._replay: collections.deque[Block] | None = None
        self._block: Block | None = None
        self._elements: Iterator[Any] = iter(())
        self.taken = self.delivered = 0
        self.length: int | None = None
        self.read_at = time.monotonic()

    def __next__(self) -> Any:
        while self.delivered == self.taken or self._ending:
            self._block, self._elements = None, iter(())
            try:
                self._block = self.take(_WAIT_S, _BLOCK_COUNT)
            except StopIteration:
                self.finish()
                raise
            if self._block:
                self._elements = self._block.elements()
        element = next(self._elements)
        self.delivered += 1
        if self.delivered == self.length:
            self.finish()
        return element

    def begin(self) -> Epoch:
        """Takes the epoch, if that has not been done. Raises whatever has ended this iterator."""
        if self._ending:
            ending, self._ending = self._ending, StopIteration()
            raise ending
        if self._epoch is None:
            self._epoch = self._epochs.acquire(self)
            output = self._epoch.output
            output.size = self._ahead
            self.length = None if output.length is None else output.length - output.get_state()
            self._replay = collections.deque() if self._epochs.replays_a_peek else None
        return self._epoch

    def take(self, timeout_s: float, most: int) -> Block | None:
        """Up to `most` elements; None after the timeout. Raises `StopIteration` at the end."""
        with self._lock:
            self.read_at = time.monotonic()
            try:
                output, spec = self.begin().output, self._epochs.spec
                if (block := output.take(timeout_s, most)) is None:
                    return None
                self._keep_for_replay(block)
                block = spec.conform(block, output.get_state() - block.count) if spec else block
            except StopIteration:
                raise
            except Exception:
                self._release(None)
                raise
            self.taken += block.count
            self._epochs.pipeline.elements += block.count
            if reuse := self._epochs.pipeline.reuse:
                reuse.warn()
            return block

    def _keep_for_replay(self, block: Block) -> None:
        if self._replay is None:
            return
        size = block.nbytes + sum(kept.nbytes for kept in self._replay)
        if self.delivered < PAST_A_PEEK and (size < 64 << 20 or size < free_memory_bytes()):
            self._replay.append(block.copy())  # The consumer may write to its own.
        else:
            self._replay = None

    def finish(self) -> None:
        """Ends the epoch, if nothing is left of it. This runs the user's `on_epoch_end`."""
        with self._lock:
            epoch = self._epoch
            if epoch is None or not isinstance(epoch.output.ending, StopIteration):
                return
            self._epoch, self._ending, self._block = None, StopIteration(), None
        self._epochs.finish(self, epoch)

    def close(self, ending: Exception | None = None) -> None:
        """Drops the rest of the epoch. `ending` is raised if this iterator is read again."""
        with self._lock:
            unused = None
            if self._replay is not None and self.delivered < PAST_A_PEEK:
                unused = list(self._replay)
            elif self._epoch and self._epochs.continues:
                left = self.taken - self.delivered
                unused = [self._block.part(slice(-left, None))] if self._block and left else []
                if 0 < self.delivered < PAST_A_PEEK:
                    notify("The batches that were peeked at are too large to keep, and are lost.")
            self._release(unused)
            self._ending = ending or self._ending

    def _release(self, unused: list[Block] | None) -> None:
        epoch, self._epoch, self._ending = self._epoch, None, self._ending or StopIteration()
        self._replay = self._block = None
        self._elements = iter(())
        if epoch:
            self._epochs.release(self, epoch, self.delivered < PAST_A_PEEK, unused)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()
