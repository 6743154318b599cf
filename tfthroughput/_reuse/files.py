"""The files that a result was made from, and whether they are still the same."""

import io
import os
import stat
import time
from collections.abc import Iterable
from typing import Any

Stamp = tuple[int, ...]  # Empty for a file that does not exist.

# A file that is written twice within one tick of its file system's clock keeps its stamp.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Unstampable(Exception):
    """What is read from this path can change while its size and times do not."""


def stamp_of(path: str) -> Stamp:
    """Raises `Unstampable` for a device, a pipe, an address or a file that cannot be examined."""
    if "://" in path or (path.startswith(("/proc/", "/sys/"))):
        raise Unstampable(path)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, ValueError):
        raise Unstampable(path) from None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise Unstampable(path)
    return _stamp(status)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def just_opened(value: Any) -> tuple[str, Stamp, str] | None:
    """For an unread file or Pillow image: its path, its stamp and how it will be decoded."""
    is_image = type(value).__module__.startswith("PIL.") and getattr(value, "tile", None)
    file = value.fp if is_image else value
    if type(file) is not io.BufferedReader or file.closed or not isinstance(file.name, str):
        return None
    if value.tell() or stamp_of(file.name) != (stamp := _stamp(os.fstat(file.fileno()))):
        return None
    return file.name, stamp, repr((type(value), value.mode, getattr(value, "size", None)))


def is_settled(stamp: Stamp) -> bool:
    """Whether the next write to the file is sure to give it another stamp."""
    if not stamp:
        return True
    changed_ns = stamp[-1] if os.name == "posix" else stamp[-2]
    tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
    return abs(time.time_ns() - changed_ns) > tick_ns


def are_unchanged(stamps: Iterable[tuple[str, Stamp]]) -> bool:
    try:
        return all(stamp_of(path) == stamp for path, stamp in stamps)
    except Unstampable:
        return False
