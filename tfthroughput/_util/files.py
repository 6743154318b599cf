"""Stamps files, to tell later whether they are still the same."""

import io
import os
import stat
import time
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tfthroughput._util.log import tolerating

Stamp = tuple[int, ...]  # Empty for a file that does not exist.

# A file that is written twice within one tick of its file system's clock keeps its stamp.
TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000

READ_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
IMPORTING = ("importlib._bootstrap", "importlib.metadata", "_frozen_importlib", "zipimport")


def is_write(event: str, args: tuple[Any, ...]) -> bool:
    """Tells whether one of the `READ_EVENTS` opens a file for writing."""
    return event == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR))


def database_path(name: str) -> str:
    """Returns the file that SQLite opens for this name, which may be a URI."""
    if not name.startswith("file:"):
        return name
    path = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
    return path.lstrip("/") if os.name == "nt" else path


Opened = tuple[str, Stamp, str]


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
    return stamp_from(status)


def stamp_from(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def just_opened(value: Any) -> Opened | None:
    """For an unread file or Pillow image: its path, its stamp and how it will be decoded."""
    is_image = type(value).__module__.startswith("PIL.") and getattr(value, "tile", None)
    file = value.fp if is_image else value
    if type(file) is not io.BufferedReader or file.closed or not isinstance(file.name, str):
        return None
    if value.tell() or stamp_of(file.name) != (stamp := stamp_from(os.fstat(file.fileno()))):
        return None
    return file.name, stamp, repr((type(value), value.mode, getattr(value, "size", None)))


def _tick_of(stamp: Stamp) -> tuple[int, int]:
    """Returns when the file last changed, and the step of its file system's clock."""
    changed_ns = stamp[-1] if os.name == "posix" else stamp[-2]
    return changed_ns, TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS


def is_settled(stamp: Stamp) -> bool:
    """Tells whether the next write to the file is sure to give it another stamp."""
    if not stamp:
        return True
    changed_ns, tick_ns = _tick_of(stamp)
    return abs(time.time_ns() - changed_ns) > tick_ns


class WritableMaps:
    """The files that a process has mapped for writing. Only the first such write moves a stamp."""

    def __init__(self, pid: int) -> None:
        self._path, self._read_ns, self._inodes = Path(f"/proc/{pid}/maps"), 0, set[int]()

    def __contains__(self, stamp: Stamp) -> bool:
        if not stamp:
            return False
        if sum(_tick_of(stamp)) >= self._read_ns:  # That first write may have come since.
            self._read_ns = time.time_ns()
            with tolerating("list a process's maps, as only Linux can", OSError):
                rows = (line.split() for line in self._path.read_bytes().splitlines())
                self._inodes = {int(row[4]) for row in rows if row[1][1::2] == b"ws"}
        return stamp[0] in self._inodes


def wait_for_tick(stamp: Stamp) -> None:
    """Waits until this file is settled, and any other that has been written so far."""
    time.sleep(_tick_of(stamp)[1] / 1e9)


def are_unchanged(stamps: Iterable[tuple[str, Stamp]]) -> bool:
    try:
        return all(stamp_of(path) == stamp for path, stamp in stamps)
    except Unstampable:
        return False
