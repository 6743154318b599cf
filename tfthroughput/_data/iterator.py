"""Iterators over a loader: each owns its position, and takes its epoch when it is first read."""

import collections
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._data.epochs import Epochs
from tfthroughput._data.pipeline import Epoch
from tfthroughput._data.prefetch import USED_UP
from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify

PAST_A_PEEK = 8  # An iterator that is dropped before this element may be only a peek.
_WAIT_S, _BLOCK_COUNT = 0.1, 256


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
        start: The position in the epoch of its first element.
        length: How many elements it has in all, if that is known.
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
        self.start = 0
        self.read_at = time.monotonic()

    @property
    def place(self) -> tuple[int, int] | None:
        """The epoch's number, and the position in it after the last delivered element."""
        return (self._epoch.number, self.start + self.delivered) if self._epoch else None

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
            output.size, self.start = self._ahead, output.get_state()
            self.length = None if output.length is None else output.length - self.start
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
                if self.taken or not self.start or self._epoch is None:
                    raise
                self._pass_on_to_next_epoch(self._epoch)
                return None
            except Exception:
                self._release(None)
                raise
            self.taken += block.count
            self._epochs.pipeline.elements += block.count
            if reuse := self._epochs.pipeline.reuse:
                reuse.warn()
            return block

    def _pass_on_to_next_epoch(self, epoch: Epoch) -> None:
        """Nothing of this epoch came after the start, so the next one is this iterator's."""
        self._epoch = None
        self._epochs.finish(self, epoch, was_skipped=True)
        if not self._epochs.finished[-1][1]:
            raise RuntimeError(USED_UP)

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
            if (
                not epoch
                or epoch.output.waiting
                or not isinstance(epoch.output.ending, StopIteration)
            ):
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
                if 0 < self.delivered < PAST_A_PEEK and self._epochs.replays_a_peek:
                    notify("The batches that were peeked at are too large to keep, and are lost.")
            self._release(unused)
            self._ending = ending or self._ending

    def suspend(self) -> None:
        """Lets another iterator go on from here. If read again, this one goes on after that."""
        with self._lock:
            self.close()
            self._ending, self.taken, self.delivered = None, 0, 0

    def _release(self, unused: list[Block] | None) -> None:
        if self._epoch:
            self._epochs.release(self, self._epoch, self.delivered < PAST_A_PEEK, unused)
        self._epoch = self._replay = self._block = None
        self._elements, self._ending = iter(()), self._ending or StopIteration()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()
