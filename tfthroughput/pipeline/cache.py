"""Keeps one whole pass, in memory or in a file. Nothing in it is pickled.

Format 1 is: the magic line; runs of fixed-size records, each run holding elements of one layout;
an index in JSON; the index's length (8 bytes, little-endian); an XXH3-128 digest of all before it.
A file gets its name only when it is complete, and one that fails the digest is built again.
"""

import contextlib
import io
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
from xxhash import xxh3_128, xxh3_128_digest

from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify
from tfthroughput.pipeline.elements import Block, Opaque, Stream, field_names
from tfthroughput.workers.parcels import aligned_copy

MAGIC = b"tfthroughput cache 1\n"
_BLOCK_BYTES = 1 << 20


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _record_type(columns: list[Any]) -> np.dtype:
    return np.dtype([(f"f{n}", dtype, tuple(shape)) for n, (dtype, shape) in enumerate(columns)])


def _encoded(block: Block) -> tuple[list[np.ndarray], list[str]]:
    """The block's columns, and how each is coded. Text gets an end mark, to keep its NULs."""
    columns, codings = [], []
    for name, leaf in zip(field_names(block.structure), block.leaves, strict=True):
        first = leaf.flat[0] if leaf.dtype.hasobject and leaf.size else b""
        if isinstance(first, Opaque):
            raise TypeError(f"`cache` keeps arrays only, and field `{name}` is a {first.kind}.")
        codings.append(type(first).__name__.rstrip("_") if leaf.dtype.hasobject else "raw")
        if leaf.dtype.hasobject:
            texts = [
                t if isinstance(t, bytes) else t.encode(errors="surrogatepass") for t in leaf.flat
            ]
            width = 1 << max(map(len, texts), default=0).bit_length()
            leaf = np.array([text + b"." for text in texts], f"S{width}").reshape(leaf.shape)
        columns.append(leaf)
    return columns, codings


def _decoded(column: np.ndarray, coding: str) -> np.ndarray:
    if coding == "raw":
        return aligned_copy(column)
    texts = [text[:-1] for text in column.ravel().tolist()]
    if coding == "str":
        texts = [text.decode(errors="surrogatepass") for text in texts]
    return np.array(texts, object).reshape(column.shape)


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, which fails on a full disk.
        file.close()


class Stored:
    """A complete pass. Raises `ValueError` if `data` is not one."""

    def __init__(self, data: Any) -> None:
        view = memoryview(data)
        if view[: len(MAGIC)] != MAGIC or xxh3_128_digest(view[:-16]) != view[-16:]:
            raise ValueError("not a complete cache")
        index = json.loads(bytes(view[-24 - int.from_bytes(view[-24:-16], "little") : -24]))
        self.total: int = index["total"]
        self.has_drawn: bool = index["has_drawn"]
        self._runs = [
            (run, np.frombuffer(data, _record_type(run["columns"]), run["count"], run["offset"]))
            for run in index["runs"]
        ]
        self._starts = np.cumsum([0, *(len(records) for _, records in self._runs)])
        self.count = int(self._starts[-1])

    def blocks(self, order: np.ndarray) -> Iterator[Block]:
        """The elements at these positions, gathered a block at a time."""
        runs = np.searchsorted(self._starts, order, side="right") - 1
        for part in np.split(np.arange(len(order)), np.flatnonzero(np.diff(runs)) + 1):
            run, records = self._runs[runs[part[0]]]
            rows = order[part] - self._starts[runs[part[0]]]
            step = max(1, _BLOCK_BYTES // max(1, records.itemsize))
            for start in range(0, len(rows), step):
                wanted = rows[start : start + step]
                taken = records[wanted] if len(wanted) > 1 else records[wanted[0] : wanted[0] + 1]
                leaves = [_decoded(taken[f"f{n}"], c) for n, c in enumerate(run["codings"])]
                yield Block(_tuples(run["structure"]), leaves, len(wanted))


class _Writer:
    def __init__(self, file: IO[bytes], budget_bytes: int) -> None:
        self.file, self._budget_bytes = file, budget_bytes
        self._digest, self._size = xxh3_128(), 0
        self._runs: list[dict[str, Any]] = []
        self._write(MAGIC)

    def _write(self, data: Any) -> None:
        self._size += len(data)
        if self._size > self._budget_bytes:
            raise OSError(
                f"a pass is larger than the {self._budget_bytes >> 20} MB that it may take"
            )
        self.file.write(data)
        self._digest.update(data)

    def add(self, block: Block) -> None:
        leaves, codings = _encoded(block)
        columns = [(leaf.dtype.str, leaf.shape[1:]) for leaf in leaves]
        layout = {"structure": block.structure, "columns": columns, "codings": codings}
        if not self._runs or any(self._runs[-1][name] != part for name, part in layout.items()):
            self._runs.append({**layout, "count": 0, "offset": self._size})
        records = np.empty(block.count, _record_type(columns))
        for number, leaf in enumerate(leaves):
            records[f"f{number}"] = leaf
        self._write(records.view(np.uint8).data)
        self._runs[-1]["count"] += block.count

    def finish(self, facts: dict[str, Any]) -> None:
        index = json.dumps({"runs": self._runs, **facts}).encode()
        self._write(index + len(index).to_bytes(8, "little"))
        self.file.write(self._digest.digest())
        self.file.flush()


class Cache:
    """The cache of one dataset: in `folder`, or in memory if that is None."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._stored: tuple[str, Stored] | None = None
        self._is_refused = False
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"`cache` must be a folder that can be made: {error}. Choose another path."
            ) from None

    def find(self, key: str) -> Stored | None:
        if self._folder and (self._stored is None or self._stored[0] != key):
            path = self._folder / f"{key}.cache"
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
                self._stored = key, Stored(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return self._stored[1] if self._stored and self._stored[0] == key else None

    def filling(self, upstream: Stream, key: str, facts: Callable[[], dict[str, Any]]) -> Stream:
        """Passes blocks on, and keeps them if the pass reaches its end."""
        with contextlib.ExitStack() as cleanup:
            writer = None
            with self._refusing():
                writer = None if self._is_refused else self._writer(cleanup)
            for block in upstream:
                if block and writer:
                    with self._refusing():
                        writer.add(block)
                    if self._is_refused:
                        writer = None
                        cleanup.close()
                yield block
            if writer:
                with self._refusing():
                    writer.finish(facts())
                    self._publish(writer.file, key)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_refused = True
            notify(
                f"The cache was given up, and the source will run in every pass: {error}. "
                "Cache a finite source, in a folder with room for it."
            )

    def _writer(self, cleanup: contextlib.ExitStack) -> _Writer:
        if self._folder is None:
            return _Writer(io.BytesIO(), free_memory_bytes() // 3)
        self._remove_leftovers(self._folder)
        descriptor, path = tempfile.mkstemp(".partial", f"{os.getpid()}-", self._folder)
        os.close(descriptor)
        cleanup.callback(Path(path).unlink, missing_ok=True)
        file = open(path, "wb")  # noqa: SIM115
        cleanup.callback(_close_quietly, file)
        return _Writer(file, int(0.9 * shutil.disk_usage(self._folder).free))

    @staticmethod
    def _remove_leftovers(folder: Path) -> None:
        """Removes what killed runs left half written."""
        for path in folder.glob("*-*.partial"):
            with contextlib.suppress(OSError, ValueError):
                if not psutil.pid_exists(int(path.name.partition("-")[0])):
                    path.unlink()

    def _publish(self, file: IO[bytes], key: str) -> None:
        if isinstance(file, io.BytesIO):
            self._stored = key, Stored(file.getbuffer())
        elif self._folder:
            file.close()
            os.chmod(file.name, self._folder.stat().st_mode & 0o666)
            os.replace(file.name, self._folder / f"{key}.cache")
