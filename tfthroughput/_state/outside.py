"""Keeps the cursor, which every worker repeats, from acting on the world more than once.

The leader notes when its cursor writes a file, opens a connection or starts a program, and then
starts no workers. A worker is stopped before it does the same, and what its cursor prints or logs
is dropped. Calls that bypass Python's audit events, from C extensions, are not seen.
"""

import builtins
import contextlib
import functools
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfthroughput._state.handles import BinaryFile
from tfthroughput._util import audit_events
from tfthroughput._util.log import logger as own_logger
from tfthroughput._util.usercode import is_called_from

_ACTIONS = {
    "os.link": "writes a file",
    "os.remove": "deletes a file",
    "os.rename": "moves a file",
    "os.rmdir": "deletes a folder",
    "os.symlink": "writes a file",
    "os.system": "starts a program",
    "os.fork": "starts a process",
    "subprocess.Popen": "starts a program",
    "socket.connect": "opens a connection",
    "socket.bind": "opens a connection",
    "sqlite3.connect": "opens a database",
    "_thread.start_new_thread": "starts a thread",
    "_thread.start_joinable_thread": "starts a thread",
}
# Calls that act on the world and raise no audit event.
UNSEEN_ACTIONS = {"imwrite", "write_file", "create_dataset", "commit", "post", "sendall"}
_INCIDENTAL = (
    "tfthroughput._reuse.counters",
    "importlib.",
    "_frozen_importlib",
    "tqdm",
    "tfthroughput._core.shared_memory",
)
_NEWLINES = (None, "", "\n", "\r", "\r\n")
tracks_offsets = False  # Set in a worker process while scratch state is tracked.
_WRITING = os.O_WRONLY | os.O_RDWR


def watch_actions(is_watched: Callable[[str], bool], on_action: Callable[[str], None]) -> None:
    """Calls `on_action` before this process acts on the world. It cannot be undone."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        action = _ACTIONS.get(event)
        if event == "open" and args[2] & _WRITING and args[0] != os.devnull:
            action = "writes a file"
        if action and is_watched(action) and not is_called_from(_INCIDENTAL):
            on_action(action)

    audit_events.listen({"open", *_ACTIONS}.__contains__, hook)


class _Gate:
    def __init__(self, stream: Any, is_closed: Callable[[], bool]) -> None:
        self._stream, self._is_closed = stream, is_closed

    def write(self, text: str) -> int:
        return len(text) if self._is_closed() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def silence(is_silent: Callable[[], bool]) -> None:
    """Drops what this process prints whenever `is_silent` says so."""
    sys.stdout, sys.stderr = _Gate(sys.stdout, is_silent), _Gate(sys.stderr, is_silent)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drops what this thread prints or logs, for a while."""
    before, threads = (sys.stdout, sys.stderr, logging.Logger.handle), {threading.get_ident()}

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger is own_logger or threading.get_ident() not in threads:
            before[2](logger, record)

    silence(lambda: threading.get_ident() in threads)
    logging.Logger.handle = handle  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        threads.clear()  # A handler that was made meanwhile keeps the gated stream.
        sys.stdout, sys.stderr, logging.Logger.handle = before  # type: ignore[method-assign]


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """A text file's `newline`. It has no attribute, but the collector lists it before `errors`."""
    held = gc.get_referents(file)
    before = held[next(n for n, part in enumerate(held) if part is file.errors) - 1]
    return before if before in _NEWLINES else None


@functools.cache
def _can_read_newline() -> bool:
    return all(_newline_of(io.TextIOWrapper(io.BytesIO(), newline=n)) == n for n in _NEWLINES)


def decoding_of(file: io.TextIOWrapper) -> dict[str, Any]:
    """The arguments that open a text file as this one was opened. Raises `OSError`."""
    if not _can_read_newline():
        raise OSError("this Python does not show a file's `newline`")
    return {"encoding": file.encoding, "errors": file.errors, "newline": _newline_of(file)}


class _TextFile(io.TextIOWrapper):
    """A text file whose `tell` still works while it is iterated over."""

    def __next__(self) -> str:  # type: ignore[override]
        if line := self.readline():
            return line
        raise StopIteration


def open_text(file: Any, **options: Any) -> io.TextIOWrapper:
    decoding = {name: options.pop(name, None) for name in ("encoding", "errors", "newline")}
    options.pop("buffering", None)
    text = _TextFile(io.open(file, "rb", **options), **decoding)  # noqa: SIM115, UP020
    text.mode = "r"  # type: ignore[misc]
    return text


def open_binary(file: Any) -> io.BufferedReader:
    return BinaryFile(io.FileIO(file)) if tracks_offsets else io.open(file, "rb")  # noqa: UP020


def keep_offsets_readable(is_cursor: Callable[[], bool]) -> None:
    """Makes `open` give the cursor text files whose offset the guards can read."""

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode == "rb" and tracks_offsets and not args and not kwargs:
            return open_binary(file)
        if not is_cursor() or mode not in ("r", "rt") or args:
            return io.open(file, mode, *args, **kwargs)  # noqa: UP020
        return open_text(file, **kwargs)

    builtins.open = open_file
