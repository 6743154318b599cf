"""Iterators over a loader: each owns its position, and takes its epoch when it is first read."""

import collections
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._data.epochs import Epochs
from tfthroughput._data.pipeline import Epoch
from tfthroughput._data.reading import Reading
from tfthroughput._state import setting_values
from tfthroughput._state.mirror import Mirror
from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify

Conform = Callable[[Block, int], Block]
_WAIT_S, _BLOCK_COUNT = 0.1, 256


class LoaderIterator(Iterator[Any]):
    """One pass over a loader.

    `next` gives one element. A consumer with a buffer of its own calls `take` instead, and says
    through `deliver` what has really been used. Whatever is more than handing out blocks, such as
    an error, an end or an edit by the user, *pauses* the iterator. It is dealt with in `go_on`,
    which the consumer calls once it has used all that came before and wants more.

    Args:
        owner: Kept alive for as long as this iterator is.
        ahead: How many blocks to hold ready.
        conform: Checks and casts a block, given the position of its first element.

    Attributes:
        taken: How many elements have been taken.
        delivered: How many of those the consumer is known to have had.
        last: What `taken` is at the end of the pass, if that is known.
        has_changes_to_show: Whether delivering what was taken may change the user's objects.
        recall: Voids what a consumer's buffer holds, and brings `delivered` up to date.
        lock: Held while any of those change.
    """

    def __init__(
        self, epochs: Epochs, owner: object, reading: Reading, ahead: int, conform: Conform | None
    ) -> None:
        self.reading, self._epochs, self._owner = reading, epochs, owner
        self._ahead, self._conform = ahead, conform
        self.taken = self.delivered = 0
        self.last: int | None = None
        self.is_paused, self.has_changes_to_show = True, False
        self.recall: Callable[[], None] = lambda: None
        self.read_at = time.monotonic()
        self.lock = threading.RLock()
        self._epoch: Epoch | None = None
        self._mirror: Mirror | None = None
        self._found: Exception | None = None  # What comes after the elements that were taken.
        self._ending: Exception | None = None  # What reading again raises.
        self._held: collections.deque[Block] = collections.deque()  # Taken, and maybe not used.
        self._held_from = 0
        self._suspended_in: int | None = None
        self._keeps_peek = self._is_between_epochs = False
        self._elements: Iterator[Any] = iter(())

    @property
    def place(self) -> tuple[int, int] | None:
        """The epoch's number, and the position in it after the last delivered element."""
        epoch = self._epoch
        return (epoch.number, epoch.position - self.taken + self.delivered) if epoch else None

    def __next__(self) -> Any:
        is_due = (mirror := self._mirror) and time.monotonic() >= mirror.due
        if is_due and self.delivered < self.taken and self._is_edited():
            self._give_back()
        while self.delivered == self.taken:
            self._elements = iter(())
            if setting_values.changed_elsewhere:
                setting_values.take_over()
            if self.is_paused:
                self.go_on()
            if block := self.take(_WAIT_S, _BLOCK_COUNT):
                self._elements = block.elements()
        element = next(self._elements)
        self.delivered += 1
        if self.delivered == self.taken or self.has_changes_to_show:
            self.deliver(self.delivered)
        return element

    def take(self, timeout_s: float, most: int) -> Block | None:
        """Returns up to `most` elements; None after the timeout, or if it has paused."""
        with self.lock:
            self.read_at = time.monotonic()
            self.is_paused |= self._is_edited()
            if self.is_paused or self._epoch is None:
                return None
            if (mapper := self._epochs.pipeline.mapper) and self._epoch.mapped:
                self._epoch.mapped.is_peeked = self._keeps_peek
                mapper.follow(self._epoch.mapped)
            output, position, block = self._epoch.output, self._epoch.position, None
            output.pace.horizon = self._horizon(self._epoch)
            try:
                if (block := output.take(timeout_s, most)) is None:
                    return None
                result = self._conform(block, position) if self._conform else block
            except Exception as error:
                output.put_back([block] if block else [])
                self._found, self.is_paused = error, True
                return None
            except BaseException:  # Ctrl-C inside the source ends its run, as it ends a generator.
                if output.is_on_demand():
                    self._leave(self._epochs.discard)
                raise
            self._hold(block)
            self._note_changes(self._epoch)
            self._epochs.pipeline.elements += block.count
            if reuse := self._epochs.pipeline.reuse:
                reuse.warn()
            return result

    def _horizon(self, epoch: Epoch) -> int:
        """Returns the position in a run at which Keras's epoch ends, if the run goes on past it."""
        if not (steps := self.reading.steps) or epoch.source.run.span.stop is not None:
            return sys.maxsize
        end = -(-max(1, self.delivered) // steps) * steps  # It moves once the next has begun.
        return epoch.output.get_state() + end - self.taken

    def _is_edited(self, is_thorough: bool = False) -> bool:
        """Says whether the user has changed the source, and some of this run is still to come."""
        mirror, epoch = self._mirror, self._epoch
        if not (mirror and epoch and mirror.is_edited(is_thorough)) or self._keeps_peek:
            return False
        return epoch.output.get_state() - self.taken + self.delivered != epoch.output.length

    def _note_changes(self, epoch: Epoch) -> None:
        position = self._epochs.pipeline.source_position(epoch)
        self.has_changes_to_show = epoch.source.run.has_changes_by(position)

    def _hold(self, block: Block) -> None:
        self.taken += block.count
        if self._keeps_peek and not self.reading.is_probe:
            size = block.nbytes + sum(kept.nbytes for kept in self._held)
            if size < 64 << 20 or size < free_memory_bytes():
                block = block.copy()  # The consumer may write to its own.
            else:
                self._keeps_peek = False
                notify("The first batches are too large to keep, so a peek at them loses them.")
        self._held.append(block)

    def deliver(self, count: int) -> None:
        """Takes the first `count` elements to have been used. The user's objects then show that."""
        with self.lock:
            self.delivered = max(self.delivered, count)
            self._keeps_peek &= self.delivered < self.reading.peek_limit
            if self._epoch is None or (self._keeps_peek and self.delivered != self.last):
                return
            while self._held and self._held_from + self._held[0].count <= self.delivered:
                self._held_from += self._held.popleft().count
            pipeline, undelivered = self._epochs.pipeline, self.taken - self.delivered
            self._epoch.source.run.advance(pipeline.source_position(self._epoch, undelivered))
            self._note_changes(self._epoch)
            if self.delivered == self.last and not self.reading.is_probe:
                self.finish_if_ended()

    def _give_back(self, kept: int | None = None) -> None:
        """Pauses, and returns to the epoch all but the first `kept` elements: those delivered."""
        with self.lock:
            self.is_paused, self._found = True, None
            self.recall()
            self.deliver(self.delivered)
            self.delivered = self.delivered if kept is None else kept
            unused: list[Block] = []
            while self.taken > self.delivered and self._held:
                block = self._held.pop()
                used = max(0, block.count - self.taken + self.delivered)
                self._held += [block.part(slice(used))] if used else []
                unused.insert(0, block.part(slice(used, None)))
                self.taken -= block.count - used
            if self._epoch:
                self._epoch.output.put_back(unused)

    def go_on(self) -> None:
        """Deals with what it paused for. Raises `StopIteration`, or the source's error."""
        if self._suspended_in not in (None, self._epochs.shared_passes):
            self._ending = self._ending or StopIteration()  # Another has read its pass to the end.
        self._suspended_in = None
        if self._ending:
            ending, self._ending = self._ending, StopIteration()
            raise ending
        if self._epoch is None:  # Without the lock, since this takes those of other iterators.
            epoch = self._epochs.acquire(self)
            self._keeps_peek = not self.taken and self._epochs.keeps_peek(self.reading)
            return self._use(epoch)
        with self.lock:
            found, is_between, taken = self._found, self._is_between_epochs, self.taken
            self._give_back()
            found = found if self.taken == taken else None  # It comes after what was given back.
            if (epoch := self._epoch) is None:
                return None
            try:
                self._use(self._successor(epoch, found, is_between))
            except BaseException:
                if self._epoch:
                    self._leave(self._epochs.discard)
                raise

    def _successor(self, epoch: Epoch, found: Exception | None, is_between: bool) -> Epoch | None:
        """Returns the stages to read on from, or None if the next pass is to be read."""
        epochs, reading = self._epochs, self.reading
        if self._is_edited(is_thorough=is_between):
            revised = epochs.reviser.revised(epoch, is_between)
            if revised is not epoch:
                return revised
        if found is None:
            return epoch
        if not isinstance(found, StopIteration):
            raise found
        if epoch.source.run.span.stop is not None and not reading.is_cut:
            return epochs.next_run(self, epoch)
        is_skipped = not self.taken and epoch.position > 0
        self._leave(epochs.skip if is_skipped else epochs.finish)
        if is_skipped or (reading.rolls_over and self.delivered % (reading.steps or 1) == 0):
            self._ending = None
            return None
        raise StopIteration

    def _use(self, epoch: Epoch | None) -> None:
        with self.lock:
            self._epoch, self._mirror = epoch, epoch.source.run.mirror if epoch else None
            self.is_paused, self._is_between_epochs = epoch is None, False
            if epoch:
                output = epoch.output
                output.size = self._ahead
                is_last = output.length and (
                    epoch.source.run.span.stop is None or self.reading.is_cut
                )
                left = (output.length or 0) - output.get_state()
                self.last = self.taken + left if is_last and left > 0 else None

    def _leave(self, hand_back: Callable[["LoaderIterator", Epoch], None]) -> None:
        """Ends this iterator, and lets `hand_back` have its epoch."""
        epoch, self._epoch, self._mirror = self._epoch, None, None
        self._held.clear()
        self._held_from = self.taken = self.delivered
        self.is_paused, self._found, self._ending = True, None, StopIteration()
        self._keeps_peek, self.last = False, None
        if epoch:
            hand_back(self, epoch)

    def finish_if_ended(self) -> None:
        """Ends the pass if all of it has been delivered. This may run `on_epoch_end`."""
        with self.lock:
            epoch = self._epoch
            if epoch and epoch.output.has_ended and self.delivered == self.taken:
                if epoch.source.run.span.stop is None or self.reading.is_cut:
                    self._leave(self._epochs.finish)
                else:
                    self._epochs.end_run(epoch)

    def has_more(self) -> bool:
        """Waits to see whether the pass goes on. Call it after `pause`."""
        while (epoch := self._epoch) and not epoch.output.wait(_WAIT_S):
            pass
        return bool(epoch and epoch.output.waiting)

    def pause(self) -> None:
        """Stops after the last delivered element, so that the user may change the source."""
        with self.lock:
            self._give_back()
            self._is_between_epochs = True
            self._epochs.note_place(self)

    def pause_if_edited(self) -> None:
        if self._is_edited():
            self._give_back()

    def suspend(self, may_be_peek: bool = False) -> None:
        """Lets go of the epoch. If this iterator is read again, it is as a new one would be."""
        with self.lock:
            self._give_back()
            is_peek = may_be_peek and self._epochs.is_peek(self)
            if is_peek and self._keeps_peek:
                self._give_back(kept=0)
            self._epochs.note_place(self)
            is_kept = is_peek and self._keeps_peek
            if self._epoch and self.reading.continues:
                self._suspended_in = self._epochs.shared_passes
            self._leave(lambda _, epoch: self._epochs.release(self, epoch, is_peek, is_kept))
            self._ending = None

    def close(self, ending: Exception | None = None) -> None:
        """Ends this iterator. `ending` is raised if it is read again."""
        with self.lock:
            self.suspend(may_be_peek=True)
            self._ending = ending or StopIteration()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()
