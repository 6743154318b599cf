"""Reads and writes the cache format. Nothing in it is pickled.

Format 1 is: the magic line; runs of fixed-size records, each run holding elements of one layout;
an index in JSON; the index's length (8 bytes, little-endian); an XXH3-128 digest of all before it.
A file gets its name only when it is complete, and one that fails the digest is built again.
"""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from tfthroughput._core.elements import Block, Opaque, field_names
from tfthroughput._core.shared_memory import aligned_copy

MAGIC = b"tfthroughput cache 1\n"
_BLOCK_BYTES, _PAGE_BYTES = 1 << 20, 8 << 10


class Damaged(ValueError):
    """A cache is not, or is no longer, what was written."""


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


class Stored:
    """A complete epoch, in a buffer or a file. Raises `Damaged` if it is not one.

    A file is checked whole here, and each page of it again whenever it is read.

    Attributes:
        count: Its elements.
        facts: What the writer was told about the epoch.
        digest: Of all of it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._buffer = file.getbuffer() if isinstance(file, io.BytesIO) else None
        size, whole, pages = file.seek(0, io.SEEK_END), xxh3_128(), []
        file.seek(0)
        for start in range(0, size - 16, _BLOCK_BYTES):
            data = memoryview(file.read(min(_BLOCK_BYTES, size - 16 - start)))
            whole.update(data)
            starts = range(0, len(data), _PAGE_BYTES)
            pages += [xxh3_64_intdigest(data[at : at + _PAGE_BYTES]) for at in starts]
        self._size, self._pages, self.digest = size - 16, np.array(pages, "u8"), whole.digest()
        if size < 64 or file.read(16) != self.digest or self._read(file, 0, len(MAGIC)) != MAGIC:
            raise Damaged("not a complete cache")
        length = int.from_bytes(self._read(file, size - 24, 8), "little")
        self.facts = json.loads(bytes(self._read(file, size - 24 - length, length)))
        self._runs = self.facts.pop("runs")
        self._starts = np.cumsum([0, *(run["count"] for run in self._runs)])
        self.count = int(self._starts[-1])

    def _read(self, file: IO[bytes] | None, offset: int, size: int) -> memoryview:
        if self._buffer is not None:
            return self._buffer[offset : offset + size]
        assert file
        first, end = offset // _PAGE_BYTES, -(-(offset + size) // _PAGE_BYTES)
        start = file.seek(first * _PAGE_BYTES)
        data = memoryview(file.read(min(end * _PAGE_BYTES, self._size) - start))
        for page, expected in enumerate(self._pages[first:end].tolist()):
            if xxh3_64_intdigest(data[page * _PAGE_BYTES : (page + 1) * _PAGE_BYTES]) != expected:
                raise Damaged("it has changed since it was opened")
        return data[offset - start : offset - start + size]

    def _records(self, file: IO[bytes] | None, run: Any, rows: np.ndarray) -> np.ndarray:
        kind = _record_type(run["columns"])
        if self._buffer is not None and len(rows) > 1:
            return np.frombuffer(self._buffer, kind, run["count"], run["offset"])[rows]
        size, spans = kind.itemsize, np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        parts = [self._read(file, run["offset"] + int(s[0]) * size, len(s) * size) for s in spans]
        return np.ndarray(len(rows), kind, parts[0] if len(parts) == 1 else b"".join(parts))

    def blocks(self, file: IO[bytes] | None, order: np.ndarray) -> Iterator[Block]:
        """The elements at these positions, a block at a time. A buffer needs no `file`."""
        runs = np.searchsorted(self._starts, order, side="right") - 1
        parts = np.split(np.arange(len(order)), np.flatnonzero(np.diff(runs)) + 1)
        for part in parts if len(order) else ():
            run, rows = self._runs[runs[part[0]]], order[part] - self._starts[runs[part[0]]]
            step = max(1, _BLOCK_BYTES // max(1, _record_type(run["columns"]).itemsize))
            for start in range(0, len(rows), step):
                taken = self._records(file, run, rows[start : start + step])
                leaves = [_decoded(taken[f"f{n}"], c) for n, c in enumerate(run["codings"])]
                yield Block(_tuples(run["structure"]), leaves, len(taken))


class Writer:
    """Writes one epoch. Raises `OSError` past `budget_bytes`."""

    def __init__(self, file: IO[bytes], budget_bytes: int) -> None:
        self.file, self._budget_bytes = file, budget_bytes
        self._digest, self._size = xxh3_128(), 0
        self._runs: list[dict[str, Any]] = []
        self._write(MAGIC)

    def _write(self, data: Any) -> None:
        self._size += len(data)
        if self._size > self._budget_bytes:
            raise OSError(f"an epoch takes more than the {self._budget_bytes >> 20} MB allowed")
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
