"""One live iterator over a dataset: a thread that keeps the stages moving, and its outlet."""

import collections
import sys
import threading
import time
from collections.abc import Iterator

from tfthroughput.pipeline.elements import Block, join
from tfthroughput.pipeline.feed import Feed, Pass
from tfthroughput.pipeline.signature import Signature

PAST_A_PEEK = 8  # An iteration that is dropped before this element may be only a peek.
_MOST_WAITING, _WAITING_BYTES = 16, 1 << 20
_CLOSE_S = 1.5


class Reading:
    """`take` gives blocks that fit the signature, then `StopIteration` or the error that ended it.

    Args:
        feed: The dataset.
        signature: What it promised.
        length: The length that it published.
        singly: Whether each block must hold one element.

    Attributes:
        is_well_in: Whether the consumer itself has had element `PAST_A_PEEK`.
    """

    def __init__(self, feed: Feed, signature: Signature, length: int | None, singly: bool) -> None:
        self._feed, self._signature, self._length, self._singly = feed, signature, length, singly
        self._waiting: collections.deque[Block | Exception] = collections.deque()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._pass: Pass | None = None
        self._is_closed = threading.Event()
        self._is_finished = False
        self.taken, self.is_well_in = 0, False
        self.ending: Exception | None = None
        self.taken_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _conformed(self, stream: Iterator[Block | None]) -> Iterator[Block | None]:
        """The stream, checked. The last of a known length waits until the source has ended."""
        count, last = 0, []
        for block in stream:
            for fitted in self._signature.conform(block, count) if block else []:
                count += fitted.count
                parts = list(fitted.singles()) if self._singly and fitted.count > 1 else [fitted]
                if self._length is not None and count >= self._length:
                    last += parts
                else:
                    yield from parts
            del block
            yield None
        if not count:
            raise RuntimeError(
                "The source gave no data in this pass: it has been used up and cannot be started "
                "again. Pass a generator function, or `lambda: my_generator(...)`, that makes a "
                "fresh one each time."
            )
        yield from last

    def _run(self) -> None:
        try:
            self._pass = self._feed.begin()
            if self._feed.length != self._length:
                raise ValueError(
                    f"The source's length was {self._length} and is now {self._feed.length}. If it "
                    "varies, pass a generator function that yields `source[i]` for each `i` in "
                    "`range(len(source))`, and then calls `source.on_epoch_end()`."
                )
            for block in self._conformed(self._pass.blocks()):
                if self._is_closed.is_set():
                    break
                if block:
                    self._put(block)
                    self._feed.elements += block.count
                del block
            self._put(StopIteration())
        except Exception as error:
            self._put(error)
            self._close_pass()
        self._is_closed.wait()
        self._close_pass()

    def _close_pass(self) -> None:
        if self._pass:
            ended, self._pass = self._pass, None
            ended.close(self._is_finished, is_peek=not self.is_well_in)

    def _has_room(self) -> bool:
        is_small = len(self._waiting) < _MOST_WAITING and self._waiting_bytes < _WAITING_BYTES
        return self._is_closed.is_set() or not self._waiting or (is_small and not self._singly)

    def _put(self, item: Block | Exception) -> None:
        with self._changed:
            self._changed.wait_for(self._has_room)
            self._waiting.append(item)
            self._waiting_bytes += item.nbytes if isinstance(item, Block) else 0
            self._changed.notify_all()

    def take(self, timeout_s: float) -> Block | None:
        """The blocks that are waiting, as one. None if there are none, or if `ending` is set."""
        self.taken_at = time.monotonic()
        with self._changed:
            self._changed.wait_for(
                lambda: self._waiting or self.ending or self._is_closed.is_set(), timeout_s
            )
            if self.ending or not self._waiting:
                return None
            first = self._waiting.popleft()
            self._changed.notify_all()
            if isinstance(first, Exception):
                self.ending = first
                return None
            # A marked element travels alone, so the graph can tell when it is handed over.
            marks = [mark for mark in (PAST_A_PEEK, self._length or 0) if mark > self.taken]
            room = max(1, min(marks, default=sys.maxsize) - 1 - self.taken)
            blocks = [first]
            while self._waiting and getattr(self._waiting[0], "layout", None) == first.layout:
                blocks.append(self._waiting.popleft())  # type: ignore[arg-type]
            block = join(blocks)
            if block.count > room:
                self._waiting.appendleft(block.part(slice(room, None)))
                block = block.part(slice(room))
            self._waiting_bytes -= block.nbytes
            self.taken += block.count
        return block

    def finish(self) -> None:
        """The consumer has had the whole pass."""
        if not self._is_finished and self._pass:
            self._is_finished = True
            self._feed.finish(self._pass)

    def close(self) -> None:
        if self._thread.ident and not self.is_over:
            self._feed.abandon(self.is_well_in)
        self._is_closed.set()
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_S)

    @property
    def is_over(self) -> bool:
        return self._is_finished or self._is_closed.is_set()
