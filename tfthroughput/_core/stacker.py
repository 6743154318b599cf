"""Gathers small elements into blocks, so that they travel many at a time."""

from typing import Any

import numpy as np

from tfthroughput._core.elements import Block, with_first_axis
from tfthroughput._core.flatten import Flattener
from tfthroughput._core.opaque import size_of

_NUMBERS = {kind: np.asarray(kind()).dtype for kind in (bool, int, float)}


def _is_simple(value: Any, leaf: np.ndarray) -> bool:
    """Whether another value of this type, and of this shape and dtype, gives a leaf like it."""
    if (kind := type(value)) is str:
        return True
    is_known = kind is np.ndarray or isinstance(value, np.generic) or kind in _NUMBERS
    return is_known and leaf.dtype.kind in "fiub" and leaf.dtype == _NUMBERS.get(kind, leaf.dtype)


class Stacker:
    """Copies small elements as they come, since a source may reuse its buffers, into blocks."""

    SMALL_BYTES, BLOCK_BYTES, BLOCK_COUNT = 64 << 10, 1 << 20, 256

    def __init__(self) -> None:
        self._layout: Any = None
        self._columns: list[np.ndarray] = []
        self._count = self._bytes = self._capacity = 0
        self._has_objects = False
        # For an array, or a flat tuple of arrays, numbers and text: they need no flattening.
        self._kind: Any = None
        self._fields: list[tuple[Any, tuple[int, ...], np.dtype, np.ndarray]] = []

    def __len__(self) -> int:
        return self._count

    def add(self, element: Any) -> list[Block]:
        """Returns the blocks that are complete. A large element comes back at once, uncopied."""
        count = self._count
        if type(element) is not self._kind:
            return self._add_any(element)
        if type(element) is np.ndarray:
            _, shape, dtype, column = self._fields[0]
            if element.shape != shape or element.dtype != dtype:
                return self._add_any(element)
            column[count] = element
        elif not self._write_fields(element, count):
            return self._add_any(element)
        self._count = count + 1
        return self.flush() if self._count == self._capacity else []

    def _write_fields(self, values: Any, row: int) -> bool:
        """Whether the values were like those of the block's first element."""
        if len(values) != len(self._fields):
            return False
        try:
            for at, (kind, shape, dtype, column) in enumerate(self._fields):
                value: Any = values[at]
                if type(value) is not kind:
                    return False
                if kind is np.ndarray and (value.shape != shape or value.dtype != dtype):
                    return False
                column[row] = value
        except OverflowError:  # An integer that needs a wider type.
            return False
        return True

    def _add_any(self, element: Any) -> list[Block]:
        flat = Flattener()
        structure, form = flat.add(element)
        leaves = flat.leaves + flat.extras
        layout = structure, form, len(flat.leaves), [(leaf.shape, leaf.dtype) for leaf in leaves]
        done = []
        if layout != self._layout:
            done = self.flush()
            self._layout, self._bytes = layout, sum(leaf.nbytes for leaf in leaves)
            self._capacity = min(self.BLOCK_COUNT, -(-self.BLOCK_BYTES // max(1, self._bytes)))
            self._has_objects = any(leaf.dtype.hasobject for leaf in leaves)
        size = sum(map(size_of, leaves)) if self._has_objects else self._bytes
        if size > self.SMALL_BYTES:
            return [*done, *self.flush(), self._block(list(map(with_first_axis, leaves)), 1)]
        if not self._count:
            self._start_block(element, leaves)
        for number, leaf in enumerate(leaves):
            self._columns[number][self._count, ...] = leaf
        self._count += 1
        return done + self.flush() if self._count == self._capacity else done

    def _block(self, arrays: list[np.ndarray], count: int) -> Block:
        structure, form, split, _ = self._layout
        return Block(structure, arrays[:split], count, form, arrays[split:])

    def _start_block(self, element: Any, leaves: list[np.ndarray]) -> None:
        self._columns = [np.empty((self._capacity, *a.shape), a.dtype) for a in leaves]
        values = {np.ndarray: (element,), tuple: element}.get(type(element), ())
        if values and len(values) == len(leaves) and all(map(_is_simple, values, leaves)):
            self._kind = type(element)
            self._fields = [
                (type(value), leaf.shape, leaf.dtype, column)
                for value, leaf, column in zip(values, leaves, self._columns, strict=True)
            ]

    def flush(self) -> list[Block]:
        count, columns = self._count, self._columns
        self._count, self._columns, self._kind, self._fields = 0, [], None, []
        return [self._block([column[:count] for column in columns], count)] if count else []
