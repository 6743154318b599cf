"""Notes the files that a job reads and the folders that it lists, so that a change to one is seen.

Python's own reads show in audit events. Tests for a file, and libraries that open one from C,
raise none. In a worker process those calls are wrapped. The user's own process is never patched:
there, the job's thread is profiled, and the paths that pass to and from libraries are noted.
"""

import collections
import enum
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import FrameType
from typing import Any

from tfthroughput._util import audit_events, files, libraries
from tfthroughput._util.imports import when_imported
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_called_from, is_user_file

_READERS = libraries.by_module(lambda row: row.readers)
_READERS["tfthroughput._state.handles.videos"] = frozenset({"_capture"})
_TESTS = frozenset({"exists", "lexists", "isfile", "isdir", "stat", "getsize", "getmtime"})
_TEST_MODULES = ("genericpath", "posixpath", "ntpath", "pathlib")
_INCIDENTAL = (
    *files.IMPORTING,
    "linecache",
    "psutil",
    "tfthroughput._core.shared_memory",
    "tfthroughput._exec.activity_sampler",
    "tfthroughput._reuse.store",
    "tfthroughput._reuse.counters",
    "tfthroughput._util.usercode",
)
_LOCKS = ("lock.mdb", "-shm")  # Readers of a database write to these.
LONGEST_PATH = 1024
_FIRST_PATHS, FIRST_RESULTS = 5000, 16
FOLDER = (0,)  # The state of a folder that was only looked for.


class Use(enum.Enum):
    """What was done with a path. Caches store the names."""

    READ = enum.auto()  # Or looked for.
    LISTED = enum.auto()
    NAMED = enum.auto()  # It may have been read, from C.
    WRITTEN = enum.auto()


class Watch(enum.Enum):
    """How closely a job's use of files is followed."""

    NOTHING = enum.auto()
    START = enum.auto()  # As events, for the job's first results and paths.
    EVENTS = enum.auto()
    CALLS = enum.auto()  # As well as events. Worker processes always do both.


# A use, the working folder if the path is relative, the path, and its state just before.
Read = tuple[Use, str, str, Any]


def state_of(use: Use, path: str) -> Any:
    """Returns a folder's names, or a file's stamp. Either is empty if the path leads nowhere.

    Raises `Unstampable`.
    """
    stamp = files.stamp_of(path)
    if not stamp or use is Use.WRITTEN:
        return ()
    if not os.path.isdir(path):
        if path.endswith("-wal"):  # Merely reading a database makes this file, or touches it.
            return stamp[:3] if stamp[1] else ()
        return stamp
    try:
        return (".", *sorted(os.listdir(path))) if use is Use.LISTED else FOLDER
    except OSError:
        raise files.Unstampable(path) from None


def state_now(use: Use, path: str) -> Any:
    """Like `state_of`, with a state of its own for what cannot be stamped."""
    try:
        return state_of(use, path)
    except files.Unstampable:
        return ("unknown",)


class _Thread(threading.local):
    recorder: "Recorder | None" = None
    is_noting = False


_thread = _Thread()
_of_process: "Recorder | None" = None
_of_started_threads: "weakref.WeakKeyDictionary[Any, Recorder]" = weakref.WeakKeyDictionary()


def _recorder() -> "Recorder | None":
    found = _of_process or _thread.recorder
    if found is None and _of_started_threads:
        found = _of_started_threads.get(threading.current_thread())
    return None if _thread.is_noting else found


class Recorder:
    """The first use of each of `most` paths in a job, but not by the `incidental` modules."""

    def __init__(self, incidental: tuple[str, ...] = (), most: float = math.inf) -> None:
        self._incidental, self._most = incidental, most
        self._seen: set[tuple[Use, str, str]] = set()
        self._unsent: collections.deque[Read] = collections.deque()
        self._has_waited = False

    def note(self, use: Use, value: Any) -> None:
        """Notes a path's state. Anything that is not a path is ignored."""
        if not isinstance(value, str | bytes | os.PathLike) or len(self._seen) >= self._most:
            return
        was_noting, _thread.is_noting = _thread.is_noting, True
        try:
            with tolerating("look at a file", files.Unstampable, OSError, TypeError):
                path = os.fsdecode(value)
                key = use, "" if os.path.isabs(path) else os.getcwd(), path
                is_new = key not in self._seen and not path.endswith(_LOCKS)
                if is_new and not is_called_from(self._incidental):
                    self._seen.add(key)
                    self._unsent.append((*key, self._settled_state(use, path)))
        finally:
            _thread.is_noting = was_noting

    def _settled_state(self, use: Use, path: str) -> Any:
        """Waits, once, for a file that is so new that another write might keep its stamp."""
        state = state_of(use, path)
        if self._has_waited or use is Use.LISTED or len(state) < 4 or files.is_settled(state):
            return state
        self._has_waited = True
        files.wait_for_tick(state)
        return state_of(use, path)

    def note_opened(self, value: Any) -> None:
        """Notes what a library opens from C: a file, a database, or a folder of them."""
        for path in value if type(value) in (list, tuple) else [value]:
            if hasattr(path, "numpy") and not getattr(path, "shape", True):
                path = path.numpy()  # One of TensorFlow's strings.
            if isinstance(path, str | bytes | os.PathLike):
                self.note(Use.READ, path)
                if os.path.isdir(path):
                    self.note_tree(Use.READ, os.fsdecode(path))

    def note_database(self, name: Any) -> None:
        if isinstance(name, str | bytes | os.PathLike):
            path = files.database_path(os.fsdecode(name))
            self.note(Use.READ, path)
            self.note(Use.NAMED, f"{path}-wal")

    def note_tree(self, use: Use, top: str, most: int = 1_000_000) -> None:
        """Notes a folder's files and listings, at any depth, but for hidden folders and logs."""
        for folder, folders, names in os.walk(top):
            folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
            self.note(Use.LISTED, folder)
            for name in names:
                if not name.endswith(".log"):
                    self.note(use, os.path.join(folder, name))
            if (most := most - len(names)) < 0 or len(self._seen) >= self._most:
                return

    def note_if_file(self, value: Any) -> None:
        is_short = isinstance(value, str) and len(value) < LONGEST_PATH
        if (is_short or isinstance(value, PurePath)) and os.path.isfile(value):
            self.note(Use.NAMED, value)

    def take(self) -> tuple[Read, ...]:
        """Returns what has been noted since the last call."""
        return tuple(self._unsent.popleft() for _ in range(len(self._unsent)))


_EVENTS = files.READ_EVENTS | {
    "os.mkdir",
    "os.rename",
    "sqlite3.connect",
    "subprocess.Popen",
    "_thread.start_new_thread",
    "_thread.start_joinable_thread",
}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if (recorder := _recorder()) is None:
        return
    if event in files.READ_EVENTS:
        if files.is_write(event, args):
            recorder.note(Use.WRITTEN, args[0])
        if not files.is_write(event, args) or not args[2] & (os.O_WRONLY | os.O_TRUNC):
            use = Use.READ if event == "open" else Use.LISTED
            recorder.note(use, "." if args[0] is None else args[0])
    elif event in ("os.mkdir", "os.rename"):
        recorder.note(Use.WRITTEN, args[event == "os.rename"])
    elif event == "sqlite3.connect":
        recorder.note_database(args[0])
    elif event == "subprocess.Popen":
        for argument in args[1] if isinstance(args[1], list | tuple) else ():
            recorder.note_if_file(argument)
    elif isinstance(thread := getattr(args[0], "__self__", None), threading.Thread):
        _of_started_threads[thread] = recorder


@functools.cache
def _listen() -> None:
    audit_events.listen(_EVENTS.__contains__, _audit)


def _wrap(owner: Any, name: str, note: Callable[[Recorder, Any], None]) -> None:
    """Has `note` see the first argument of each call."""
    function = getattr(owner, name, None)
    if function is None or hasattr(function, "notes_reads"):
        return

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if recorder := _recorder():
            given = args[name == "__init__" :] or tuple(kwargs.values())
            note(recorder, given[0] if given else None)
        return function(*args, **kwargs)

    wrapper.notes_reads = True  # type: ignore[attr-defined]
    if not isinstance(owner, type):
        wrapper.__module__ = function.__module__ or owner.__name__
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if function in supported:
            supported.add(wrapper)
    setattr(owner, name, wrapper)


@functools.cache
def wrap_readers() -> None:
    """Wraps the calls that test for files, and those that open them from C.

    Every worker process does, watched or not, since their fingerprints must agree.
    """
    for name in ("stat", "lstat", "access"):
        _wrap(os, name, lambda recorder, path: recorder.note(Use.READ, path))
    for module, readers in _READERS.items():
        when_imported(module, functools.partial(_wrap_all, readers))


def _wrap_all(readers: Iterable[str], module: Any) -> None:
    for *path, name in (reader.split(".") for reader in readers):
        owner = functools.reduce(lambda found, part: getattr(found, part, None), path, module)
        if owner is not None:
            _wrap(owner, name, Recorder.note_opened)


def _profile(frame: FrameType, event: str, value: Any) -> None:
    """Notes tests for files, and the files that the user's calls are given or give back."""
    code, caller = frame.f_code, frame.f_back
    if event == "c_call":
        if value.__name__.startswith("imread") and (recorder := _recorder()):
            for variable in list(frame.f_locals.values()):
                recorder.note_if_file(variable)
    elif event == "call" and code.co_name in _TESTS and code.co_argcount:
        is_test = frame.f_globals.get("__name__", "").startswith(_TEST_MODULES)
        if is_test and (recorder := _recorder()):
            recorder.note(Use.READ, frame.f_locals.get(code.co_varnames[0]))
    elif event in ("call", "return"):
        is_users = caller is not None and is_user_file(caller.f_code.co_filename)
        if is_users and code.co_name != "<module>" and (recorder := _recorder()):
            for part in list(frame.f_locals.values()) if event == "call" else [value]:
                recorder.note_if_file(part)


def start_in_process(watch: Watch) -> Recorder:
    """Starts to note what any thread of this worker process reads."""
    global _of_process
    _listen()
    _of_process = Recorder(_INCIDENTAL, _FIRST_PATHS if watch is Watch.START else math.inf)
    return _of_process


def start_on_thread(watch: Watch) -> Recorder:
    """Starts to note what this thread reads, and the threads that it starts."""
    _listen()
    _thread.recorder = Recorder(_INCIDENTAL)
    if watch is Watch.CALLS:
        sys.setprofile(_profile)
    return _thread.recorder


def stop(recorder: Recorder) -> None:
    global _of_process
    _of_process = _thread.recorder = None
    if sys.getprofile() is _profile:
        sys.setprofile(None)
    for thread, its in list(_of_started_threads.items()):
        if its is recorder:
            del _of_started_threads[thread]
