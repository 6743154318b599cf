"""The SQLite file that holds reused results, shared by every process that runs the source.

A row is either a result or, without a value, a note that its key has come up before. Each result
carries a checksum, so a damaged file costs time and never gives wrong data.
"""

import json
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from tfthroughput._util.files import Stamp

FORMAT = 1
FILE_NAME = f"reuse-{FORMAT}.sqlite"
DAMAGE_SUFFIX = "-damaged"  # A file of this name, beside a store, has it built again.
_BUSY_S, _PAGE_BYTES, _ROW_BYTES = 20.0, 16384, 128
_UNMAPPED_PAGES = 32  # The latest wait in the log, which is never mapped.
_LARGEST_BYTES = 900 << 20  # SQLite refuses a row of 1 GB.
# When this many results have not fitted and none has been found, earlier runs' results are useless.
_REFUSALS_BEFORE_CLEARING = 128
_TABLES = """
    CREATE TABLE IF NOT EXISTS entries (
        key BLOB NOT NULL UNIQUE, chain TEXT, run TEXT, seconds REAL, files TEXT, checksum BLOB,
        value BLOB
    );
    CREATE TABLE IF NOT EXISTS distrusted (chain TEXT, run TEXT, PRIMARY KEY (chain, run));
"""


class Entry(NamedTuple):
    """A result, the seconds that it took, and the files that it was made from."""

    value: bytes
    seconds: float
    files: list[tuple[str, Stamp]]


def _checksum(key: bytes, files: str, value: bytes) -> bytes:
    checksum = xxh3_128(key + files.encode())
    checksum.update(value)
    return checksum.digest()


def _is_intact(key: bytes, seconds: object, files: object, checksum: object, value: object) -> bool:
    if not (isinstance(value, bytes) and isinstance(files, str) and isinstance(seconds, float)):
        return False
    return checksum == _checksum(key, files, value)


class Store:
    """One process's connection. Every method may raise `sqlite3.Error`.

    Args:
        path: The file. It is made if it is missing.
        budget_bytes: The size past which nothing is added. Nothing is evicted to make room: with
            reshuffled epochs, keeping what is there gives more hits.
        run: Tells this dataset's rows from those of earlier and concurrent runs.
        is_lasting: Whether the file is in the user's folder, and must survive a power cut.
    """

    def __init__(self, path: Path, budget_bytes: int, run: str, is_lasting: bool) -> None:
        self._budget_bytes, self._run = budget_bytes, run
        self._lock = threading.Lock()
        self._refusals, self._has_found = 0, False
        self._db = sqlite3.Connection(  # A worker's `connect` gives one that tracks its cursors.
            path, timeout=_BUSY_S, isolation_level=None, check_same_thread=False
        )
        try:
            self._db.execute(f"PRAGMA synchronous = {'NORMAL' if is_lasting else 'OFF'}")
            if not is_lasting:  # A map is quicker, but kills the process if the file is cut short.
                self._db.execute(f"PRAGMA mmap_size = {budget_bytes}")
                self._db.execute(f"PRAGMA wal_autocheckpoint = {_UNMAPPED_PAGES}")
            self._db.execute("PRAGMA trusted_schema = OFF")
        except sqlite3.Error:
            self._db.close()
            raise

    def prepare(self) -> None:
        """Makes the tables if they are missing, and checks that the file can be written."""
        self._db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.executescript(f"BEGIN IMMEDIATE; {_TABLES} COMMIT;")
        self.find([b""])

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Entry | None]:
        """Those of `keys` that have come up before, each with its result if that is intact."""
        query = "SELECT key, seconds, files, checksum, value FROM entries WHERE key IN "
        with self._lock:
            rows = self._db.execute(f"{query}({','.join('?' * len(keys))})", keys).fetchall()
        found: dict[bytes, Entry | None] = {}
        for key, seconds, files, checksum, value in rows:
            found[key] = None
            if _is_intact(key, seconds, files, checksum, value):
                stamps = [(path, tuple(stamp)) for path, stamp in json.loads(files)]
                found[key], self._has_found = Entry(value, seconds, stamps), True
        return found

    def has_room(self, size: int) -> bool:
        """Whether a result of this size would fit now."""
        with self._lock:
            if self._fits(size):
                return True
            self._refusals += 1
            if self._refusals == _REFUSALS_BEFORE_CLEARING and not self._has_found:
                self._db.execute("DELETE FROM entries WHERE run != ?", [self._run])
            return False

    def _fits(self, size: int) -> bool:
        names = ("page_count", "freelist_count", "page_size")
        pages, free, page_bytes = (self._db.execute(f"PRAGMA {n}").fetchone()[0] for n in names)
        needed = (pages - free) * page_bytes + size + _ROW_BYTES
        return size < _LARGEST_BYTES and needed <= self._budget_bytes

    def put(self, chain: str, seen: Iterable[bytes], key: bytes, entry: Entry | None) -> bool:
        """Notes the keys in `seen`, and stores `entry`. Returns whether there was room."""
        files = json.dumps(entry.files) if entry else ""
        checksum = _checksum(key, files, entry.value) if entry else b""
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            query = "SELECT 1 FROM distrusted WHERE chain = ? AND run = ?"
            if self._db.execute(query, [chain, self._run]).fetchall():
                return False
            if entry:
                self._db.execute("DELETE FROM entries WHERE key = ?", [key])
            if not self._fits(len(entry.value) + len(files) if entry else 0):
                return False
            if entry:
                row = key, chain, self._run, entry.seconds, files, checksum, entry.value
                self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            self._db.executemany(
                "INSERT OR IGNORE INTO entries (key, chain, run) VALUES (?, ?, ?)",
                [(other, chain, self._run) for other in seen],
            )
        return True

    def forget(self, key: bytes) -> None:
        with self._lock:
            self._db.execute("DELETE FROM entries WHERE key = ?", [key])

    def distrust(self, chain: str) -> None:
        """Drops a chain's results, and has every process of this run store no more of them."""
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute("INSERT OR IGNORE INTO distrusted VALUES (?, ?)", [chain, self._run])
            self._db.execute("DELETE FROM entries WHERE chain = ?", [chain])
