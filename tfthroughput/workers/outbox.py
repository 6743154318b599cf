"""The leader's side of the pipe: sends elements as credit allows, and sorts what arrives."""

import collections
import threading
import time
from typing import Any

from tfthroughput.pipeline.elements import Block, Stacker
from tfthroughput.workers.link import Link
from tfthroughput.workers.messages import Chunk, Credit, Go, Job, Result
from tfthroughput.workers.parcels import pack

_HOLD_S = 0.003  # How long an element may wait for others to share its block.
_CAREFUL_COUNT = 1024


class Outbox:
    """Small elements that come quickly are sent together; the first few always go singly."""

    def __init__(self, link: Link, job: Job) -> None:
        self._link = link
        self._credits: collections.deque[Credit] = collections.deque()
        self._stacker = Stacker()
        self._lock = threading.Lock()
        self._sent_at = 0.0
        self._singly = _CAREFUL_COUNT if job.is_retry else 4
        self._hosts = job.share[1]
        self._position = 0
        self.results: dict[int, Result] = {}
        self.may_hire = job.is_proven
        self.is_clean = self.has_drawn = False
        link.on_tick = self._send_stale

    def read(self, timeout_s: float | None = None) -> None:
        message = self._link.receive(timeout_s)
        if isinstance(message, Credit):
            self._credits.append(message)
        elif isinstance(message, Result):
            self.results[message.number] = message
        elif isinstance(message, Go):
            self.may_hire = True

    def read_all(self) -> None:
        while self._link.has_mail():
            self.read()

    def wait_for_room(self) -> None:
        while not self._credits:
            self.read()

    def put(self, element: Any, position: int) -> None:
        """Sends the element that ends at `position`, now or soon."""
        with self._lock:
            blocks = self._stacker.add(element)
            self._position = position
            self._singly -= 1
            if self._singly >= 0 or time.perf_counter() - self._sent_at > _HOLD_S:
                blocks += self._stacker.flush()
            if blocks:
                self._send(blocks)

    def forward(self, turn: int, position: int) -> None:
        self.flush()
        self.wait_for_room()
        self._credits.popleft()
        self._link.send(Chunk(None, turn, position, self.is_clean, self.has_drawn))

    def flush(self) -> None:
        with self._lock:
            self._send(self._stacker.flush())

    def _send(self, blocks: list[Block]) -> None:
        unsent = len(self._stacker) + sum(block.count for block in blocks)
        for block in blocks:
            self.wait_for_room()
            unsent -= block.count
            start = time.perf_counter()
            parcel = pack(block, self._link.memory(self._credits.popleft().address))
            position = self._position - unsent * self._hosts
            self._link.send(Chunk(parcel, None, position, self.is_clean, self.has_drawn))
            self._link.waited_s += time.perf_counter() - start  # It is not the source's time.
        self._sent_at = time.perf_counter()

    def _send_stale(self) -> None:
        """Runs on the sampling thread, so that a source that blocks holds nothing back."""
        if self._credits and self._lock.acquire(blocking=False):
            try:
                if len(self._stacker) and self._credits:
                    self._send(self._stacker.flush())
            finally:
                self._lock.release()
