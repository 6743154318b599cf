"""The last stage: a thread that keeps the others moving while the consumer trains."""

import collections
import itertools
import threading
from collections.abc import Callable

from tfthroughput._core.elements import Block, join
from tfthroughput._core.pace import BLOCKS_ON_THEIR_WAY, Pace
from tfthroughput._core.stage import Stage
from tfthroughput._exec.scheduler import HEARTBEAT_S
from tfthroughput._util.usercode import is_own_file

_SMALL_COUNT, _SMALL_BYTES = 16, 1 << 20
_CLOSE_S = 1.5
USED_UP = (
    "The source gave no data in this epoch: it has been used up and cannot be started again. Pass "
    "a generator function, or `lambda: my_generator(...)`, that makes a fresh one each time."
)


def _without_our_frames(error: Exception) -> Exception:
    """Our frames lead back to the caller's, which would keep the loader alive for good."""
    trace = error.__traceback__
    while trace and is_own_file(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return error.with_traceback(trace)


class PrefetchStage(Stage):
    """Holds blocks ready. Until the first `take`, upstream moves only in `read_one`.

    Args:
        length: The epoch's length, if that is known. Its last element is held back until upstream
            has ended, so that delivering it can finish the epoch.
        may_be_empty: Whether an earlier stage has given the start of the epoch.
        pace: Is told of all that is taken.

    Attributes:
        size: How many blocks to hold. Small ones are held in larger numbers, and joined, if the
            consumer is quick.
        is_on_demand: Says whether `take` itself is to read, with no thread.
        waiting: The blocks that have been read and not taken.
        ending: The `StopIteration` or the error that follows them.
    """

    def __init__(self, upstream: Stage, length: int | None, may_be_empty: bool, pace: Pace) -> None:
        super().__init__(upstream)
        self.length, self.size, self._may_be_empty = length, 1, may_be_empty
        self.is_on_demand: Callable[[], bool] = lambda: False
        self.waiting: collections.deque[Block] = collections.deque()
        self.ending: Exception | None = None
        self._last: list[Block] = []
        self._changed = threading.Condition()
        self._is_closed, self.pace = False, pace
        self._thread = threading.Thread(target=self._run, name="tfthroughput", daemon=True)

    def __next__(self) -> Block | None:
        return self.take(HEARTBEAT_S)

    def read_one(self) -> None:
        """Waits a moment for upstream's next block, and keeps it."""
        ending: Exception | None = None
        try:
            if (block := next(self.upstream)) is None:
                return
            self._last.append(block)
            if self.length is not None and self.upstream.position >= self.length:
                return
        except StopIteration:
            is_used_up = not (self._may_be_empty or self.upstream.get_state())
            ending = RuntimeError(USED_UP) if is_used_up else StopIteration()
        except Exception as error:  # It is raised after the blocks before it.
            ending = _without_our_frames(error)
        with self._changed:
            self.waiting += self._last
            self._last, self.ending = [], ending
            self._changed.notify_all()

    def first(self, count: int) -> list[Block]:
        """The first `count` elements that are waiting, one to a block. They are not taken."""
        singles = (one for block in self.waiting for one in block.singles())
        return list(itertools.islice(singles, count))

    def _has_room(self) -> bool:
        if self._is_closed or len(self.waiting) < self.size:
            return True
        count = sum(block.count for block in self.waiting)
        wanted = self.pace.batches(self.position + count, BLOCKS_ON_THEIR_WAY)
        is_few = len(self.waiting) < _SMALL_COUNT and count < wanted
        return is_few and sum(block.nbytes for block in self.waiting) < _SMALL_BYTES

    def _run(self) -> None:
        try:
            while self.ending is None:
                with self._changed:
                    self._changed.wait_for(self._has_room)
                if self._is_closed:
                    break
                self.read_one()
        finally:
            self.upstream.close()
            with self._changed:
                self.ending = self.ending or RuntimeError("The loader has been closed.")
                self._changed.notify_all()

    def wait(self, timeout_s: float) -> bool:
        """Waits for an element or the ending. Returns whether one of them is there."""
        with self._changed:
            if self._thread.ident is None and not self._is_closed:
                if self.is_on_demand():
                    if not self._has_something():
                        self.read_one()
                    return self._has_something()
                self._thread.start()
            return self._changed.wait_for(self._has_something, timeout_s)

    @property
    def has_ended(self) -> bool:
        """Whether every element has been taken."""
        return not self.waiting and isinstance(self.ending, StopIteration)

    def take(self, timeout_s: float, most: int = 1) -> Block | None:
        """Up to `most` waiting elements as one block; None after the timeout. Raises `ending`."""
        with self._changed:
            if not self.wait(timeout_s):
                return None
            if not self.waiting:
                assert self.ending
                # The `StopIteration` that is kept must not come to hold the caller's frames.
                raise StopIteration if isinstance(self.ending, StopIteration) else self.ending
            blocks, most = [self.waiting.popleft()], min(most, self.pace.batches(self.position))
            while self.waiting and sum(b.count for b in blocks) < most and self._fits(blocks[0]):
                blocks.append(self.waiting.popleft())
            block = join(blocks)
            if block.count > most:
                self.waiting.appendleft(block.part(slice(most, None)))
                block = block.part(slice(most))
            self.position += block.count
            self.pace.note_taken(block.count)
            self._changed.notify_all()
        return block

    def discard_until(self, position: int) -> None:
        """Like `set_state`, for a stage that has been read: what comes before is dropped."""
        self._wanted = max(self._wanted, position)

    def _has_something(self) -> bool:
        while self.waiting and (unwanted := self._wanted - self.position) > 0:
            block = self.waiting.popleft()
            self.position += min(unwanted, block.count)
            if block.count > unwanted:
                self.waiting.appendleft(block.part(slice(unwanted, None)))
            self._changed.notify_all()
        return bool(self.waiting or self.ending)

    def _fits(self, first: Block) -> bool:
        return first.nbytes < _SMALL_BYTES and self.waiting[0].layout == first.layout

    def put_back(self, blocks: list[Block]) -> None:
        with self._changed:
            self.waiting.extendleft(reversed(blocks))
            self.position = self._wanted = self.position - sum(block.count for block in blocks)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self.waiting.clear()
            self._changed.notify_all()
        if self._thread.ident is None:
            self.ending = self.ending or RuntimeError("The loader has been closed.")
            self.upstream.close()
        elif threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_S)
