"""The size and shapes of a batch from any framework, without reading its data."""

import functools
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from tfthroughput.diagnosis.measurements import Shapes

_MOST_FIELDS = 32


class Batch(NamedTuple):
    samples: int
    shapes: Shapes
    bytes: int | None


def is_per_replica(value: Any) -> bool:
    return type(value).__name__ == "PerReplica"


def _collect(value: Any, arrays: list[tuple[tuple[int, ...], Any]], depth: int) -> None:
    if isinstance(value, tuple | list | Mapping):
        for part in islice(value.values() if isinstance(value, Mapping) else value, _MOST_FIELDS):
            if depth and len(arrays) < _MOST_FIELDS:
                _collect(part, arrays, depth - 1)
    elif is_per_replica(value):
        shares: list[tuple[tuple[int, ...], Any]] = []
        _collect(value.values, shares, 1)
        if shares:
            shape, dtype = shares[0]
            arrays.append(((sum(share[0] for share, _ in shares), *shape[1:]), dtype))
    elif hasattr(value, "dtype") and (shape := tuple(getattr(value, "shape", ()))):
        arrays.append((shape, value.dtype))


@functools.lru_cache(maxsize=64)
def _measure(arrays: tuple[tuple[tuple[int, ...], Any], ...]) -> Batch:
    shapes = tuple(shape for shape, _ in arrays)
    try:
        size = sum(math.prod(shape) * _item_bytes(dtype) for shape, dtype in arrays)
    except (TypeError, AttributeError):  # Ragged, or not numbers.
        size = 0
    return Batch((shapes[0][0] or 0) if shapes else 0, shapes, size or None)


def _item_bytes(dtype: Any) -> int:
    return getattr(dtype, "itemsize", None) or dtype.size


def describe(batch: Any) -> Batch:
    """The first axis of the first array is taken for the number of samples."""
    arrays: list[tuple[tuple[int, ...], Any]] = []
    _collect(batch, arrays, 4)
    return _measure(tuple(arrays))


def describe_stack(stack: Any) -> list[Batch]:
    """The batches that Keras on JAX stacks for `steps_per_execution`, or lists if too few."""
    if type(stack).__name__ == "PartialBatchList":
        return [describe(batch) for batch in stack]
    count, shapes, size = describe(stack)
    shapes = tuple(shape[1:] for shape in shapes)
    return [Batch(shapes[0][0] if shapes[0] else 0, shapes, size and size // count)] * count
