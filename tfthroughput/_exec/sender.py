"""Streams the elements of an iterator from a worker. Each task is room for one more result."""

import collections
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tfthroughput._core.elements import Block
from tfthroughput._core.stacker import Stacker
from tfthroughput._exec.channel import Channel
from tfthroughput._exec.messages import Failure, Result, Task

_HOLD_S = 0.003  # How long an element may wait for others to share its result.


@dataclass(frozen=True)
class Chunk:
    """The details of a streamed result.

    Attributes:
        position: How many of the source's elements, of all hosts, are accounted for with it.
        forwarded: The task of another scheduler whose value is the blocks, if they are not here.
    """

    position: int
    forwarded: int | None = None


class ElementSender:
    """Sends small elements that come quickly together, as a list of blocks.

    A task's work is the most elements that one result is to have.

    Args:
        channel: The worker's channel.
        singly: How many of the first elements to send at once, whatever their size.
        stride: How far apart the positions of the elements are.

    Attributes:
        on_message: Gets every message that is not a task.
        before_send: Is called before any result goes.
    """

    def __init__(self, channel: Channel, singly: int, stride: int) -> None:
        self._channel, self._singly, self._stride = channel, singly, stride
        self._tasks: collections.deque[Task] = collections.deque()
        self._stacker = Stacker()
        self._held: list[Block] = []  # Those that ended because the next element had another shape.
        self._held_bytes = self._unsent = 0
        self._lock = threading.Lock()
        self._sent_at, self._position, self._most = 0.0, 0, 1
        self.on_message: Callable[[Any], None] = lambda message: None
        self.before_send: Callable[[], None] = lambda: None
        channel.on_tick = self._send_held

    def read(self, timeout_s: float | None = None) -> None:
        message = self._channel.receive(timeout_s)
        if isinstance(message, Task):
            self._tasks.append(message)
            self._most = message.work
        elif message is not None:
            self.on_message(message)

    def read_all(self) -> None:
        while self._channel.has_message():
            self.read()

    def wait_for_room(self) -> None:
        while not self._tasks:
            self.read()

    def put(self, element: Any, position: int) -> bool:
        """Sends the element that ends at `position`, now or soon. Returns whether any went now."""
        with self._lock:
            blocks = self._stacker.add(element)
            self._position = position
            self._singly -= 1
            self._unsent += 1
            is_due = self._singly >= 0 or self._unsent >= self._most
            if is_due or time.perf_counter() - self._sent_at > _HOLD_S:
                blocks += self._stacker.flush()
            elif not blocks or self._holds(blocks):
                return False
            self._send(blocks)
        return True

    def _holds(self, blocks: list[Block]) -> bool:
        """Keeps blocks for later, unless they fill a result. A large one is the source's own."""
        size = sum(block.nbytes for block in blocks)
        self._held_bytes += size
        is_full = self._held_bytes >= Stacker.BLOCK_BYTES or self._unsent >= Stacker.BLOCK_COUNT
        if is_full or size > Stacker.SMALL_BYTES:
            return False
        self._held += blocks
        return True

    def answer(self, details: Any, failure: Failure | None = None) -> None:
        """Sends a result without blocks, after the elements before it."""
        self.flush()
        self.wait_for_room()
        self._channel.send(Result(self._tasks.popleft().number, None, details, failure))

    def end(self, details: Any = None, failure: Failure | None = None) -> NoReturn:
        """Sends the last result, and waits to be stopped."""
        self.answer(details, failure)
        self._channel.end_work()
        while True:
            self.read()

    def flush(self) -> None:
        with self._lock:
            self._send(self._stacker.flush())

    def _send(self, blocks: list[Block]) -> None:
        self.before_send()
        blocks, self._held, self._held_bytes = self._held + blocks, [], 0
        self._unsent = len(self._stacker)
        if blocks:
            self.wait_for_room()
            task, start = self._tasks.popleft(), time.perf_counter()
            chunk = Chunk(self._position - len(self._stacker) * self._stride)
            self._channel.send(Result(task.number, self._channel.pack(blocks, task), chunk))
            self._channel.waited_s += time.perf_counter() - start
        self._sent_at = time.perf_counter()

    def _send_held(self) -> None:
        """Runs on another thread, so that a source that blocks holds nothing back."""
        if self._lock.acquire(blocking=False):
            try:
                if (len(self._stacker) or self._held) and self._tasks:
                    self._send(self._stacker.flush())
            finally:
                self._lock.release()
