"""Has a copy of the source ask before it deletes or moves a file that it has not just made.

A copy may be dropped and run again, and a worker may load what the leader never asks for. Neither
may use up the source's input, as a loader does that takes its files from a queue.
"""

import glob
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tfthroughput._exec.channel import Channel
from tfthroughput._exec.messages import Acts, MayRemove
from tfthroughput._util import audit_events
from tfthroughput._util.files import TICK_NS
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_user_file

REMOVE_LATER = "Leave the files where they are until the epoch has ended."
_FOLDER_ARGUMENT = {"os.remove": 1, "os.rename": 2}
_COMMAND_ARGUMENT = {"os.system": 0, "subprocess.Popen": 1}
_COMMANDS = {"rm", "mv", "del", "move"}
_GO_BETWEENS = {__name__, audit_events.__name__, "os", "shutil", "subprocess"}
_GO_BETWEENS |= {"pathlib", "pathlib._abc", "pathlib._local"}


def _users_call() -> list[FrameType] | None:
    """Returns the frames below a call of the user's; None if a library, or this one, tidies up."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frames.append(frame)
        frame = frame.f_back
    return frames if frame and is_user_file(frame.f_code.co_filename) else None


def _commands_in(command: Any) -> Iterator[list[str]]:
    words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
    if len(words) > 1 and words[-2] != "-c":
        yield words
        return
    for part in re.split(r'[;&|]+|cmd\.exe /c "?', words[-1]):  # It is for a shell.
        with tolerating("split a command", ValueError):
            yield [word.strip('"') for word in shlex.split(part, posix=os.name != "nt")]


def _removed_by(command: Any) -> Iterator[str]:
    """Yields the paths that a command passes to `rm`, `mv` or the like."""
    for words in _commands_in(command):
        for word in words[1:] if words and os.path.basename(words[0]) in _COMMANDS else ():
            yield from glob.glob(word) or [word]


def _changed_at(path: Any, folder: int) -> float:
    with tolerating("look at a file that is to go", OSError):  # The call fails as well.
        return os.lstat(path, dir_fd=None if folder == -1 else folder).st_ctime
    return math.inf


def watch(channel_to_ask: Callable[[], Channel | None]) -> None:
    """Starts to ask, and to tell of a folder that could not be made twice. It cannot be undone."""

    def before_removal(event: str, args: tuple[Any, ...]) -> None:
        if not (channel := channel_to_ask()) or _users_call() is None:
            return
        if event in _COMMAND_ARGUMENT:
            paths, folder = list(_removed_by(args[_COMMAND_ARGUMENT[event]])), -1
        else:
            paths, folder = [args[0]], args[_FOLDER_ARGUMENT[event]]
        claim = channel.claim
        for path in paths:
            is_input = (changed_at := _changed_at(path, folder)) <= channel.wrapped_at
            if is_input or (claim and changed_at < claim.began_at - TICK_NS / 1e9):
                channel.ask(MayRemove(os.path.basename(os.fsdecode(path)), is_input, claim))

    def before_folder(event: str, args: tuple[Any, ...]) -> None:
        if (channel := channel_to_ask()) and (frames := _users_call()) is not None:
            may_exist = any(frame.f_locals.get("exist_ok") for frame in frames)
            if not (may_exist or os.path.lexists(args[0])):
                channel.send(Acts())

    audit_events.listen((_FOLDER_ARGUMENT | _COMMAND_ARGUMENT).__contains__, before_removal)
    audit_events.listen("os.mkdir".__eq__, before_folder)
