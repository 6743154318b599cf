"""What a loader's workers do with files, as far as it decides whether its source can start again.

Plain code touches no file until it is asked for a batch, while wrapping runs the start at once.
"""

import os
import time
import weakref
from typing import Protocol

from tfthroughput._exec.reads import Read, Use, state_now


class StartAgain(Exception):
    """A stage has been moved to this process before its first reader came. What it gave is void."""


class _Scheduler(Protocol):
    def wait(self, timeout_s: float) -> bool: ...


class FileUse:
    """The record for one loader.

    Attributes:
        is_unread: Whether wrapping has begun an epoch, and no reader has come. Only then are
            reads kept.
        is_void: Whether `StartAgain` has been raised, which a later stage may hold up.
        schedulers: Those of the workers.
        has_acted: Whether the user's code may have written something. A change to a file may then
            be its own, and running its start again would make that twice.
        removes: Whether it has come to delete or move a file that is older than the loader.
        has_removed: Whether a worker has been let do so.
    """

    def __init__(self) -> None:
        self.is_unread = self.is_void = self.has_acted = False
        self.removes = self.has_removed = False
        self.wrapped_at = time.time()
        self.schedulers = weakref.WeakSet[_Scheduler]()
        self._reads: list[Read] = []

    def begin(self) -> None:
        self.is_unread, self.is_void, self.has_acted, self._reads = True, False, False, []

    def add(self, reads: tuple[Read, ...]) -> None:
        if self.is_unread:
            self._reads += reads

    def end(self, can_start_again: bool) -> bool:
        """Returns whether what was read is void. No other thread may be reading the stages."""
        try:
            return self.is_unread and can_start_again and self._has_changed()
        except StartAgain:
            return True
        finally:
            self.is_unread, self._reads = False, []

    def _has_changed(self) -> bool:
        self._catch_up()
        has_changed = not self.has_acted and any(
            state != state_now(use, os.path.join(folder, path))
            for use, folder, path, state in self._reads
            if use is not Use.WRITTEN
        )
        self._catch_up()  # A worker says that it will act before it does.
        return has_changed and not (self.has_acted or self.has_removed)

    def _catch_up(self) -> None:
        for scheduler in list(self.schedulers):
            while scheduler.wait(0.0):
                pass
