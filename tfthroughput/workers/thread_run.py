"""Runs a source that must stay in this process, untouched, on one thread of its own."""

import collections
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from tfthroughput.pipeline.elements import Block, Stacker
from tfthroughput.workers.crew import HEARTBEAT_S
from tfthroughput.workers.desk import StallWatch
from tfthroughput.workers.link import stack_text

_AHEAD_BLOCKS = 2
_SQLITE = (
    "The source runs on a thread of its own: connect inside the generator, or with "
    "`check_same_thread=False`."
)


class Producer:
    """Reads one iterator ahead of its consumers, who may come and go without losing elements.

    Args:
        start: Makes the iterator; it is called on the thread.
        is_planning: While true, nothing is read before it is asked for.
    """

    def __init__(self, start: Callable[[], Iterator[Any]], is_planning: Callable[[], bool]) -> None:
        self._is_planning = is_planning
        self._changed = threading.Condition()
        self._stacker = Stacker()
        self._ready: collections.deque[Block] = collections.deque()
        self._is_wanted = self._is_closed = False
        self._ending: BaseException | None = None
        self.has_ended = False
        self.thread = threading.Thread(target=self._run, args=[start], daemon=True)
        self.thread.start()

    def _has_room(self) -> bool:
        if self._is_planning():
            return self._is_closed or (
                self._is_wanted and not self._ready and not len(self._stacker)
            )
        return self._is_closed or len(self._ready) < _AHEAD_BLOCKS

    def _run(self, start: Callable[[], Iterator[Any]]) -> None:
        try:
            items = start()
            while True:
                with self._changed:
                    self._changed.wait_for(self._has_room)
                if self._is_closed:
                    return
                element = next(items)
                with self._changed:
                    self._ready += [block.copy() for block in self._stacker.add(element)]
                    if self._is_wanted:
                        self._changed.notify_all()
                del element
        except BaseException as error:
            if "can only be used in that same thread" in str(error):
                error.args = (f"{error} {_SQLITE}",)
            with self._changed:
                self._ending = error
                self._changed.notify_all()

    def _take(self) -> Block | None:
        with self._changed:
            self._is_wanted = True
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._ready or len(self._stacker) or self._ending, HEARTBEAT_S
            )
            self._is_wanted = False
            if not self._ready:
                self._ready += self._stacker.flush()
            self._changed.notify_all()
            if self._ready or self._ending is None:
                return self._ready.popleft() if self._ready else None
        self.has_ended = True
        if isinstance(self._ending, StopIteration):
            raise StopIteration  # The one that is kept must not come to hold the caller's frames.
        if isinstance(self._ending, Exception):
            raise self._ending
        raise RuntimeError(f"The source raised {self._ending!r}.") from self._ending

    def blocks(self) -> Generator[Block | None, None, None]:
        stall = StallWatch()
        while True:
            start = time.monotonic()
            try:
                block = self._take()
            except StopIteration:
                return
            if block:
                stall.note_progress()
            else:
                stall.note_wait(time.monotonic() - start, self._stack)
            yield block

    def put_back(self, blocks: list[Block]) -> None:
        with self._changed:
            self._ready.extendleft(reversed(blocks))
            self.has_ended &= not blocks

    def _stack(self) -> str | None:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return frame and stack_text(frame)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
