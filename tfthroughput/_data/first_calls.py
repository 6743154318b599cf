"""Tells whether a `map_fn` in this process has been changed since it made its first elements."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfthroughput._state import snapshot
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.source import Source
from tfthroughput._util.log import tolerating

_MOST_TASKS = 32  # More than are done for wrapping and for a peek.


class FirstCalls:
    """Notes the state that a stage's first tasks ran in.

    It gives up on a function that changes its own state, since no call of that can be made again.
    """

    def __init__(self, function: Callable[..., Any], lock: "threading.RLock") -> None:
        self._source, self._lock = Source("callable", function), lock
        self._states: set[bytes | None] = set()
        self._tasks_left = _MOST_TASKS

    def _state(self) -> bytes | None:
        # Another thread may change a container while it is read.
        with tolerating("look at `map_fn`", Uncopyable, RuntimeError):
            return snapshot.survey(self._source, "sample", reads_random=False).digest
        return None

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        """Goes round each task, and keeps any other call on the user's objects out."""
        with self._lock:
            before = self._state() if self._tasks_left else None
            yield
            if before and before == self._state():
                self._states.add(before)
                self._tasks_left -= 1
            else:
                self._states, self._tasks_left = set(), 0

    def are_outdated(self) -> bool:
        with self._lock:
            return bool(self._states and self._states - {self._state()})
