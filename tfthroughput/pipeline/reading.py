"""One live iterator over a dataset: a thread that keeps the stages moving, and its outlet."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator

from tfthroughput.pipeline.elements import Block
from tfthroughput.pipeline.feed import Feed, Pass
from tfthroughput.pipeline.signature import Signature

_TICK_S = 0.05
_CLOSE_S = 1.5


class Reading:
    """`take` gives blocks that fit the signature, then `StopIteration` or the error that ended it.

    Args:
        feed: The dataset.
        signature: What it promised.
        length: The length that it published.
        singly: Whether each block must hold one element.
    """

    def __init__(self, feed: Feed, signature: Signature, length: int | None, singly: bool) -> None:
        self._feed, self._signature, self._length, self._singly = feed, signature, length, singly
        self._outlet: queue.Queue[Block | Exception] = queue.Queue(1)
        self._pass: Pass | None = None
        self._is_closed = threading.Event()
        self._is_finished = False
        self.is_well_in = False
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
                    "varies, pass `lambda: (source[i] for i in range(len(source)))` instead."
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
            ended.close(self._is_finished)

    def _put(self, item: Block | Exception) -> None:
        while not self._is_closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._outlet.put(item, timeout=_TICK_S)

    def take(self, timeout_s: float) -> Block | None:
        """The next block. None if there is none yet, or if `ending` has been set."""
        self.taken_at = time.monotonic()
        try:
            item = self.ending or self._outlet.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(item, Exception):
            self.ending = item
            return None
        return item

    def finish(self) -> None:
        """The consumer has had the whole pass."""
        if not self._is_finished and self._pass:
            self._is_finished = True
            self._feed.finish(self._pass)

    def close(self) -> None:
        if self.is_well_in and not self._is_finished and not self._is_closed.is_set():
            self._feed.abandon_late()
        self._is_closed.set()
        with contextlib.suppress(queue.Empty):
            self._outlet.get_nowait()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_S)

    @property
    def is_over(self) -> bool:
        return self._is_finished or self._is_closed.is_set()
