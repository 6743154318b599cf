"""SQLite's connections and cursors."""

import collections
import contextlib
import ctypes
import functools
import os
import re
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tfthroughput._state import scratch
from tfthroughput._state.handles.reopening import NotReopenable
from tfthroughput._util.log import tolerating

_SQL_WRITE = re.compile(
    r"\s*((insert|replace)(\s+or\s+\w+)?\s+into|update\s+\S+\s+set|delete\s+from|attach\s"
    r"|(create|drop|alter)\s+(temp\w*\s+|unique\s+)?(table|index|view|trigger))",
    re.IGNORECASE,
)
# A connection can be asked for its file only on its own thread, so the latest answers are kept.
_databases: collections.deque[tuple[sqlite3.Connection, str]] = collections.deque(maxlen=32)


def writes_sql(names: Iterable[str], strings: Iterable[str]) -> bool:
    """Whether code with these names and strings may write to an SQL database."""
    return "commit" in names or any(map(_SQL_WRITE.match, strings))


def _database_of(connection: sqlite3.Connection) -> str:
    try:
        if connection.in_transaction:
            raise NotReopenable("a database with changes that are not committed")
        for known, path in _databases:
            if known is connection:
                return path
        cursor = sqlite3.Cursor(connection)
        cursor.row_factory = None
        (_, _, path), *others = cursor.execute("pragma database_list")
    except sqlite3.Error as error:
        raise NotReopenable(f"a database connection that cannot be used here ({error})") from None
    if others or not path:
        raise NotReopenable("a database that is, at least in part, in memory or attached")
    _databases.append((connection, path := os.fsdecode(path)))
    return path


def _fields(connection: sqlite3.Connection) -> list[int]:
    count = sqlite3.Connection.__basicsize__ // ctypes.sizeof(ctypes.c_int)
    return list((ctypes.c_int * count).from_address(id(connection)))


def _extensions(connection: sqlite3.Connection) -> set[str]:
    """Returns the names of the functions and collations that are not built into SQLite."""
    cursor = sqlite3.Cursor(connection)
    cursor.row_factory = None
    functions = [row[0] for row in cursor.execute("pragma function_list") if not row[1]]
    collations = [row[1] for row in cursor.execute("pragma collation_list")]
    return set(map(os.fsdecode, functions + collations))


@functools.cache
def _new_connection() -> tuple[int | None, set[str]]:
    """Returns where a connection keeps `detect_types`, which is no attribute, and what it has."""
    mark = 0x5A5A5A00
    with contextlib.closing(sqlite3.connect(":memory:", detect_types=mark)) as connection:
        fields = _fields(connection)
        return fields.index(mark) if mark in fields else None, _extensions(connection)


def _options_of(connection: sqlite3.Connection) -> tuple[str, int]:
    """Returns a connection's file and its `detect_types`. Raises `NotReopenable`."""
    place, usual = _new_connection()
    if place is None or type(connection) not in (sqlite3.Connection, Connection):
        raise NotReopenable("a database connection whose options cannot be read")
    with tolerating("list the functions of another thread's connection", sqlite3.Error):
        if added := _extensions(connection) - usual:
            raise NotReopenable(f"a database connection that has been given `{min(added)}`")
    return _database_of(connection), _fields(connection)[place]


class Cursor(sqlite3.Cursor):
    """`position` is its query and how often it has been fetched from; None if that is unknown."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self.position: tuple[str, int] | None = ("", 0)
        scratch.adopt(self)

    def execute(self, sql: str, parameters: Any = (), /) -> "Cursor":
        self.position = repr((sql, parameters)), 0
        return super().execute(sql, parameters)


def _fetching(name: str) -> None:
    def method(self: Cursor, *args: Any, **kwargs: Any) -> Any:
        if self.position is None:
            raise AttributeError(
                "a copy of a database cursor cannot go on with the original's rows"
            )
        self.position = self.position[0], self.position[1] + 1
        return getattr(sqlite3.Cursor, name)(self, *args, **kwargs)

    setattr(Cursor, name, method)


for _name in ("fetchone", "fetchmany", "fetchall", "__next__"):
    _fetching(_name)


class Connection(sqlite3.Connection):
    def cursor(self, factory: Any = Cursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)


def _connect(path: str, detect_types: int, row_factory: Any, text_factory: Any) -> Any:
    options: Any = {"detect_types": detect_types, "check_same_thread": False, "factory": Connection}
    connection = sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True, **options)
    connection.row_factory, connection.text_factory = row_factory, text_factory
    return connection


def _cursor(connection: sqlite3.Connection, row_factory: Any) -> Cursor:
    cursor = Cursor(connection)
    cursor.row_factory, cursor.position = row_factory, None
    return cursor


def fingerprint(value: Any) -> tuple[Any, ...]:
    connection = getattr(value, "connection", value)
    return _database_of(connection), connection.total_changes, getattr(value, "position", None)


def reduce(value: Any) -> tuple[Any, ...]:
    if isinstance(value, sqlite3.Cursor):
        return _cursor, (value.connection, value.row_factory)
    return _connect, (*_options_of(value), value.row_factory, value.text_factory)
