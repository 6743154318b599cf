"""Sees that a copy of the source is about to delete or move a file that was there before it.

A copy may be dropped and run again, and a worker may load what the leader never asks for. Neither
may use up the source's input, as a loader does that takes its files from a queue.
"""

import glob
import os
import shlex
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tfthroughput._util import audit_events
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_own_file, is_user_file

_FOLDER_ARGUMENT = {"os.remove": 1, "os.rename": 2}
_COMMAND_ARGUMENT = {"os.system": 0, "subprocess.Popen": 1}
_COMMANDS = {"rm", "mv", "del", "move"}
_GO_BETWEENS = ("os", "pathlib", "shutil", "subprocess")
_TICK_S = 0.02  # A file's time may be this far behind the clock.


def _is_users_call(frame: FrameType | None) -> bool:
    """Tells a call of the user's from a library's, which tidies its own locks and caches."""
    while frame and (
        is_own_file(frame.f_code.co_filename)
        or frame.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS
    ):
        frame = frame.f_back
    return frame is not None and is_user_file(frame.f_code.co_filename)


def _removed_by(command: Any) -> list[str]:
    """Returns the paths that follow `rm`, `mv` or the like in a command."""
    words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
    if len(words) == 1 or words[-2] == "-c":  # It is for a shell.
        with tolerating("split a command", ValueError):
            words = [word.strip('"') for word in shlex.split(words[-1], posix=os.name != "nt")]
    first = next((n for n, word in enumerate(words) if os.path.basename(word) in _COMMANDS), None)
    return [] if first is None else [p for w in words[first + 1 :] for p in glob.glob(w) or [w]]


class Removals:
    """Watches this process.

    Attributes:
        before: If it is set, is called with the file's name. It may raise.
        since_s: Files from this time on are the source's own temporary ones.
    """

    def __init__(self) -> None:
        self.before: Callable[[str], None] | None = None
        self.since_s = 0.0
        audit_events.listen((_FOLDER_ARGUMENT | _COMMAND_ARGUMENT).__contains__, self._check)

    def _check(self, event: str, args: tuple[Any, ...]) -> None:
        if not (self.before and _is_users_call(sys._getframe())):
            return
        if event in _COMMAND_ARGUMENT:
            paths, folder = _removed_by(args[_COMMAND_ARGUMENT[event]]), -1
        else:
            paths, folder = [args[0]], args[_FOLDER_ARGUMENT[event]]
        if old := next((path for path in paths if self._is_old(path, folder)), None):
            self.before(os.path.basename(os.fsdecode(old)))

    def _is_old(self, path: Any, folder: int) -> bool:
        with tolerating("look at a file that is to go", OSError):  # The call fails as well.
            status = os.lstat(path, dir_fd=None if folder == -1 else folder)
            return status.st_ctime < self.since_s - _TICK_S
        return False
