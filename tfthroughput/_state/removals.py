"""Stops a copy of the source before it deletes or moves a file that was there before it.

A copy may be dropped and run again, and a worker may load what the leader never asks for. Neither
may use up the source's input, as a loader does that takes its files from a queue.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tfthroughput._util import audit_events
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_own_file, is_user_file

_FOLDER_ARGUMENT = {"os.remove": 1, "os.rename": 2}
_GO_BETWEENS = ("os", "pathlib", "shutil")
_TICK_S = 0.02  # A file's time may be this far behind the clock.


class RemovesFile(BaseException):
    """Stops the leader. Its argument is the file's name."""


def file_to_remove(error: BaseException) -> str | None:
    """Returns the file's name, if `error` stands for a leader's `RemovesFile`."""
    kind, _, name = str(error).partition(": ")
    return name if type(error) is RuntimeError and kind == RemovesFile.__name__ else None


def _is_users_call(frame: FrameType | None) -> bool:
    """Tells a call of the user's from a library's, which tidies its own locks and caches."""
    while frame and (
        is_own_file(frame.f_code.co_filename)
        or frame.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS
    ):
        frame = frame.f_back
    return frame is not None and is_user_file(frame.f_code.co_filename)


class Removals:
    """Watches this process.

    Attributes:
        refuse: If it is set, is called with the file's name, and raises.
        since_s: Files from this time on are the source's own temporary ones.
    """

    def __init__(self) -> None:
        self.refuse: Callable[[str], None] | None = None
        self.since_s = 0.0
        audit_events.listen(_FOLDER_ARGUMENT.__contains__, self._check)

    def _check(self, event: str, args: tuple[Any, ...]) -> None:
        if self.refuse and _is_users_call(sys._getframe()):
            folder, is_old = args[_FOLDER_ARGUMENT[event]], False
            with tolerating("look at a file that is to go", OSError):  # The call fails as well.
                status = os.lstat(args[0], dir_fd=None if folder == -1 else folder)
                is_old = status.st_ctime < self.since_s - _TICK_S
            if is_old:
                self.refuse(os.path.basename(os.fsdecode(args[0])))
