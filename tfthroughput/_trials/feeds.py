"""Takes a batch from the user's data without moving it on, and feeds the trials."""

import contextlib
import io
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from tfthroughput._state.generators import call_of, is_unstarted
from tfthroughput._trials.batches import (
    GIVE_A_BATCH,
    Feed,
    is_arrays,
    leaves_of,
    map_leaves,
    size_of,
    tiled,
)
from tfthroughput._util.log import tolerating

_DEFAULT_BATCH_SIZE = 32
_COPIED_BYTES = 32 << 20


@dataclass(frozen=True)
class ArrayFeed(Feed):
    """Feeds the arrays themselves, since slicing them is part of each step."""

    arrays: Any

    def arguments(self, steps: int, scale: int) -> dict[str, Any]:
        count, size = steps * scale * self.batch_size, size_of(self.arrays)
        part = map_leaves(lambda array: array[:count], tiled(self.arrays, -(-count // size)))
        names = ("x", "y", "sample_weight")
        return dict(zip(names, part, strict=False)) | {"batch_size": scale * self.batch_size}


def _copy_of(source: Any) -> Any:
    """Returns a deep copy, with the script's globals that it uses. Large arrays are read-only."""
    shared: list[memoryview] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _COPIED_BYTES:
            shared.append(buffer.raw().toreadonly())
        return not is_large

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.memmap):  # Its own pickle is the whole file.
                return np.asarray, (np.asarray(value),)
            if is_unstarted(value):
                return call_of(value).__call__, ()
            return super().reducer_override(value)

    with contextlib.closing(io.BytesIO()) as file:
        Pickler(file, protocol=5, buffer_callback=is_copied).dump(source)
        return pickle.loads(file.getvalue(), buffers=shared)


def _first_of_python(source: Any) -> Any:
    """Reading changes a source, if only its random generator. So a copy is read where possible."""
    is_indexed = hasattr(source, "__getitem__")
    with tolerating("read a copy of the data", Exception):  # Copying runs the user's code.
        copy = _copy_of(source)
        return copy[0] if is_indexed else next(iter(copy))
    if is_indexed:
        return source[0]
    if not isinstance(source, Iterator):
        return next(iter(source))
    raise ValueError(
        "`data` is a generator or an iterator that cannot be copied, so reading it would lose a "
        f"batch. {GIVE_A_BATCH}"
    )


def _read_arrays(data: Any, batch_size: int | None) -> ArrayFeed:
    arrays = map_leaves(lambda a: a.to_numpy() if hasattr(a, "iloc") else a, data)
    arrays = arrays if isinstance(arrays, tuple) else (arrays,)
    if len({int(leaf.shape[0]) for leaf in leaves_of(arrays)}) > 1 or len(arrays) > 3:
        raise ValueError(
            "`data` must be (x, y) or (x, y, sample_weight), with as many samples in each. "
            f"Received: shapes {[tuple(leaf.shape) for leaf in leaves_of(arrays)]}"
        )
    if not (samples := size_of(arrays)):
        raise StopIteration
    size = min(samples, batch_size or _DEFAULT_BATCH_SIZE)
    # A lone batch stands for a longer epoch.
    length = samples // size if samples > size else None
    return ArrayFeed(map_leaves(lambda array: array[:size], arrays), size, length, arrays)


def _read_batches(data: Any) -> Feed:
    length = 0
    with tolerating("ask for the data's length", TypeError, NotImplementedError):
        length = len(data)
    batch = _first_of_python(data)
    batch = tuple(batch) if isinstance(batch, list) else batch
    return Feed(batch, size_of(batch), length or None)


def _is_dataset(data: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(data, tf.data.Dataset)


def read_feed(data: Any, batch_size: int | None) -> Feed:
    """Returns a feed like `data`, whose position and random state stay as they are."""
    is_batched = not is_arrays(data)
    if is_batched and batch_size is not None:
        raise ValueError(
            "`batch_size` is for arrays, and this data is batched. "
            f"Received: batch_size={batch_size}"
        )
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if is_batched and (not is_iterable or isinstance(data, str | bytes | tuple | list)):
        raise TypeError(
            "`data` must be a tuple (x, y) of arrays, a tf.data.Dataset, a PyDataset or a "
            f"generator. Received: an object of type {type(data).__name__}"
        )
    try:
        if _is_dataset(data):
            from tfthroughput._trials import datasets  # Only it needs TensorFlow.

            return datasets.read_feed(data)
        return _read_batches(data) if is_batched else _read_arrays(data, batch_size)
    except StopIteration:
        raise ValueError("`data` has no batches. Pass the data that you train on.") from None
