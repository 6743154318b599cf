"""Keeps worker processes away from pipes and standard input, whose data can be read only once."""

import io
import os
import stat
import sys
from typing import Any

from tfthroughput._util import audit_events
from tfthroughput._util.usercode import is_called_from

_OWN_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/", "/dev/tty")
_REPEATABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "nul")
_OWN_MODULES = ("tfthroughput._core.shared_memory",)


class ReadsOnce(BaseException):
    """A copy of the source was about to read a pipe. The source's own handlers do not catch it."""


def what_is_read_once(error: BaseException) -> str | None:
    """Returns what a worker was about to read, if `error` stands for its `ReadsOnce`."""
    kind, _, what = str(error).partition(": ")
    return what if type(error) is RuntimeError and kind == ReadsOnce.__name__ else None


class _NoInput(io.RawIOBase):
    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        raise ReadsOnce("standard input")


def _is_read_once(path: Any) -> bool:
    if isinstance(path, int):
        return path == 0
    name = os.fsdecode(path)
    if name.startswith(_OWN_DESCRIPTORS):
        return True
    try:
        mode = os.stat(name).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or (stat.S_ISCHR(mode) and name not in _REPEATABLE_DEVICES)


def refuse_pipes() -> None:
    """Makes this process raise `ReadsOnce` before it reads a pipe. It cannot be undone."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        is_read = not args[2] & os.O_WRONLY
        if is_read and _is_read_once(args[0]) and not is_called_from(_OWN_MODULES):
            raise ReadsOnce(
                "standard input" if args[0] == 0 else f"the pipe {os.fsdecode(args[0])}"
            )

    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BufferedReader(_NoInput()))  # type: ignore[misc]
    audit_events.listen("open".__eq__, hook)
