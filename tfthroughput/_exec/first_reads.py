"""Tells whether the script has changed a file since wrapping read the start of its source.

Plain code reads nothing until it is asked for a batch, and may then keep what it read for good.
"""

import os
import weakref
from typing import Protocol

from tfthroughput._exec.reads import Read, Use, state_now


class _Scheduler(Protocol):
    def wait(self, timeout_s: float) -> bool: ...


class FirstReads:
    """The files and folders that a loader's workers have used before its first reader came.

    Attributes:
        schedulers: Those of the workers. No other thread may be using them.
        has_acted: Whether the user's code may have written or deleted something. A change may then
            be its own, as when it takes files from a queue, and its start cannot be run again.
    """

    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.schedulers = weakref.WeakSet[_Scheduler]()
        self.has_acted = False

    def have_changed(self) -> bool:
        """Says whether something else than the user's code in the workers has changed any."""
        self._catch_up()
        has_changed = not self.has_acted and any(
            state != state_now(use, os.path.join(folder, path))
            for use, folder, path, state in self.reads
            if use is not Use.WRITTEN
        )
        self._catch_up()  # A worker says that it will act before it does.
        return has_changed and not self.has_acted

    def _catch_up(self) -> None:
        for scheduler in list(self.schedulers):
            while scheduler.wait(0.0):
                pass
