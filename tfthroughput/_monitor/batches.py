"""The size and shapes of a batch from any framework, without reading its data."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from tfthroughput._diagnosis.measurements import Shapes
from tfthroughput._util.log import tolerating

_MOST_FIELDS = 32
_DEPTH = 4


class Batch(NamedTuple):
    samples: int
    shapes: Shapes
    bytes: int | None


def is_per_replica(value: Any) -> bool:
    return type(value).__name__ == "PerReplica"


def _replicas_shape(value: Any) -> tuple:
    shapes = [tuple(share.shape) for share in value.values]
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()


@functools.lru_cache(maxsize=256)
def _readers(kind: type) -> tuple[Callable[[Any], Iterable] | None, Callable[[Any], tuple] | None]:
    """For a container, how to list its parts; for an array, how to get its shape."""
    if issubclass(kind, tuple | list):
        return iter, None
    if issubclass(kind, Mapping):
        return operator.methodcaller("values"), None
    if kind.__name__ == "PerReplica":
        return None, _replicas_shape
    if kind.__name__ == "EagerTensor" and hasattr(kind, "_shape_tuple"):
        return None, kind._shape_tuple  # Far cheaper than a `TensorShape`.
    return None, (lambda array: tuple(array.shape)) if hasattr(kind, "shape") else None


def _collect(value: Any, shapes: list[tuple], arrays: list[Any], depth: int) -> None:
    parts, shape_of = _readers(type(value))  # type: ignore[arg-type]
    if shape_of and len(shapes) < _MOST_FIELDS and (shape := shape_of(value)):
        shapes.append(shape)
        arrays.append(value)
    elif parts and depth:
        for part in islice(parts(value), _MOST_FIELDS):
            _collect(part, shapes, arrays, depth - 1)


def _item_bytes(array: Any) -> int:
    dtype = (array.values[0] if is_per_replica(array) else array).dtype
    return getattr(dtype, "itemsize", None) or dtype.size


class Describer:
    """Describes the batches of one loop. The first axis of the first array counts the samples."""

    def __init__(self) -> None:
        self._last = Batch(0, (), None)

    def one(self, batch: Any) -> list[Batch]:
        found: list[tuple] = []
        arrays: list[Any] = []
        _collect(batch, found, arrays, _DEPTH)
        if (shapes := tuple(found)) != self._last.shapes:
            size = 0
            with tolerating("size a batch", TypeError, AttributeError):  # Ragged, or not numbers.
                size = sum(map(operator.mul, map(math.prod, shapes), map(_item_bytes, arrays)))
            self._last = Batch((shapes[0][0] or 0) if shapes else 0, shapes, size or None)
        return [self._last]

    def stack(self, stack: Any) -> list[Batch]:
        """The batches that Keras on JAX stacks for `steps_per_execution`, or lists if too few."""
        if type(stack).__name__ == "PartialBatchList":
            return [described for batch in stack for described in self.one(batch)]
        [(count, shapes, size)] = self.one(stack)
        shapes = tuple(shape[1:] for shape in shapes)
        return [Batch(shapes[0][0] if shapes[0] else 0, shapes, size and size // count)] * count
