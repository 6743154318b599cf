"""Databases, archives, tables on disk and videos that are only read: each worker opens its own.

For each kind there is a fingerprint, and a way to open it again. One that has a position is given,
in worker processes, a form that keeps it in the attribute `position`. Seeking and then reading is
thereby seen as scratch (see `scratch`), and reading on from the last call as state.
"""

import functools
import gc
import importlib
import io
import os
import sqlite3
import sys
import tarfile
import zipfile
from collections.abc import Iterable
from typing import Any

from tfthroughput._state import scratch
from tfthroughput._state.handles import databases, videos
from tfthroughput._state.handles.databases import Connection
from tfthroughput._state.handles.databases import writes_sql as writes_sql
from tfthroughput._state.handles.reopening import NotReopenable as NotReopenable
from tfthroughput._state.handles.reopening import open_path
from tfthroughput._state.handles.videos import Video
from tfthroughput._state.kinds import package_of
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_users_function

_TAR_OPTIONS = ("encoding", "errors", "ignore_zeros", "dereference", "errorlevel")
_environments: dict[str, Any] = {}


def may_write(handle: Any, names: Iterable[str], strings: Iterable[str]) -> bool:
    if _kind(handle) == "lmdb":
        environment = handle if hasattr(handle, "flags") else None
        is_read_only = environment is not None and environment.flags()["readonly"]
        return not is_read_only and bool({"put", "putmulti"} & set(names))
    return _kind(handle) == "sqlite" and writes_sql(names, strings)


def _kind(value: Any) -> str | None:
    package, name = package_of(value), type(value).__name__
    if isinstance(value, sqlite3.Connection | sqlite3.Cursor):
        return "sqlite"
    if isinstance(value, zipfile.ZipFile | tarfile.TarFile) or name == "NpzFile":
        return "archive" if package in ("zipfile", "tarfile", "numpy") else None
    if isinstance(value, Video) or (package, name) == ("cv2", "VideoCapture"):
        return "video"
    if (package, name) == ("pyarrow", "ParquetFile"):
        return "parquet"
    is_lmdb = name in ("Environment", "Transaction") and hasattr(value, "stat")
    return "lmdb" if is_lmdb and package in ("lmdb", "builtins") else None


def is_handle(value: Any) -> bool:
    return _kind(value) is not None


def has_position(value: Any) -> bool:
    return isinstance(value, sqlite3.Cursor | tarfile.TarFile) or _kind(value) == "video"


def fingerprint(value: Any) -> tuple[Any, ...]:
    """Raises `NotReopenable`."""
    kind = _kind(value)
    if kind in ("sqlite", "video"):
        return (databases if kind == "sqlite" else videos).fingerprint(value)
    if kind == "parquet":
        return value.closed, value.metadata.num_rows, value.metadata.serialized_size
    if kind == "lmdb":
        return (value.path(),) if hasattr(value, "path") else (value.id(), repr(value.stat()))
    return _archive_path(value), getattr(value, "offset", None)


def functions_of(value: Any) -> tuple[Any, ...]:
    """Returns the user's functions that a handle calls."""
    names = ("row_factory", "text_factory") if _kind(value) == "sqlite" else ()
    return tuple(filter(is_users_function, (getattr(value, name, None) for name in names)))


def reduce(value: Any, others: Iterable[Any]) -> tuple[Any, ...]:
    """How to pickle a handle. `others` is all that the source holds. Raises `NotReopenable`."""
    kind = _kind(value)
    if kind in ("sqlite", "video"):
        return databases.reduce(value) if kind == "sqlite" else videos.reduce(value)
    if kind == "parquet":
        return type(value), (open_path(value, (".parquet", ".pq"), _is_same_parquet),)
    if kind == "lmdb" and hasattr(value, "path"):
        flags = value.flags()
        return _environment, (os.path.abspath(value.path()), flags["subdir"], flags["lock"])
    if kind == "lmdb":
        found = [e for e in others if _kind(e) == "lmdb" and hasattr(e, "path")]
        found = [environment for environment in found if environment.stat() == value.stat()]
        if len(found) != 1:
            raise NotReopenable("an LMDB transaction, but not the one environment that it is from")
        return _transaction, (found[0],)
    path = _archive_path(value)
    if isinstance(value, zipfile.ZipFile):
        encoding = getattr(value, "metadata_encoding", None)
        options = {"metadata_encoding": encoding} if encoding else {}
        return functools.partial(zipfile.ZipFile, **options), (path,), {"pwd": value.pwd}
    if isinstance(value, tarfile.TarFile):
        is_loaded, count = value._loaded, len(value.members)  # type: ignore[attr-defined]
        members_read = None if is_loaded else count - bool(value.firstmember)  # type: ignore[attr-defined]
        return _tar, (path, {name: getattr(value, name) for name in _TAR_OPTIONS}, members_read)
    options = {n: v for n, v in vars(value).items() if n in ("pickle_kwargs", "max_header_size")}
    return importlib.import_module("numpy").load, (path, None, value.allow_pickle), options


def _archive_path(archive: Any) -> str:
    inner = getattr(archive, "zip", archive)
    is_zip = isinstance(inner, zipfile.ZipFile)
    path = getattr(inner, "filename" if is_zip else "name", None)
    is_open = inner and (inner.fp if is_zip else not inner.closed)
    is_stream = type(getattr(inner, "fileobj", None)).__name__ == "_Stream"
    if not is_open or inner.mode != "r" or is_stream or not (path and os.path.isfile(path)):
        raise NotReopenable("an archive that is not a file open for reading")
    return os.path.abspath(path)


def _tar(path: str, options: dict[str, Any], members_read: int | None) -> tarfile.TarFile:
    archive = tarfile.open(path, **options)  # noqa: SIM115
    for _ in range(members_read or 0):
        archive.next()
    if members_read is None:
        archive.getmembers()
    return archive


def _open_once(path: Any, *args: Any, **options: Any) -> Any:
    """LMDB lets a process open an environment only once, and each epoch loads a new copy."""
    lmdb, path = importlib.import_module("lmdb"), os.path.abspath(os.fsdecode(path))
    with tolerating("use an LMDB environment again", KeyError, lmdb.Error):
        _environments[path].info()
        return _environments[path]
    gc.collect()  # One that a trial run opened may still be there.
    _environments[path] = lmdb.Environment(path, *args, **options)
    return _environments[path]


def _environment(path: str, subdir: bool, lock: bool) -> Any:
    return _open_once(path, readonly=True, subdir=subdir, lock=lock, max_dbs=128)


def _transaction(environment: Any) -> Any:
    return environment.begin()


def _is_same_parquet(file: Any, path: str) -> bool:
    with tolerating("open a Parquet file", OSError, ValueError), type(file)(path) as other:
        return bool(
            other.metadata.equals(file.metadata) and other.schema_arrow == file.schema_arrow
        )
    return False


class BinaryFile(io.BufferedReader):
    """A file open for reading, whose offset is in `position`."""

    def __init__(self, raw: Any) -> None:
        super().__init__(raw)
        self.position = super().tell()
        scratch.adopt(self)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        base = self.position if whence == os.SEEK_CUR else 0
        self.position = found = super().seek(base + offset, whence if whence == os.SEEK_END else 0)
        return found


def _reading(name: str) -> None:
    def method(self: BinaryFile, *args: Any) -> Any:
        io.BufferedReader.seek(self, self.position)
        result = getattr(io.BufferedReader, name)(self, *args)
        self.position = io.BufferedReader.tell(self)
        return result

    setattr(BinaryFile, name, method)


for _name in ("read", "read1", "readinto", "readinto1", "readline", "peek", "tell", "fileno"):
    _reading(_name)


def use_worker_forms() -> None:
    """In a worker process: has the handles that the source itself opens take these forms."""
    if not isinstance(sqlite3.connect, functools.partial):
        sqlite3.connect = functools.partial(sqlite3.connect, factory=Connection)  # type: ignore[assignment]
    if lmdb := sys.modules.get("lmdb"):
        lmdb.open = _open_once  # type: ignore[attr-defined]
    cv2: Any = sys.modules.get("cv2")
    if cv2 and cv2.VideoCapture is not Video:
        Video.original, cv2.VideoCapture = cv2.VideoCapture, Video
