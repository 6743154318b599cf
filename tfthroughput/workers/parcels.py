"""A value on its way to another process: a small pickle, and its arrays in a segment."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ALIGNMENT = 64  # TensorFlow copies an array that is not aligned like this.
_SMALL = 4096


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_copy(data: np.ndarray) -> np.ndarray:
    if data.dtype.hasobject or not data.size:
        return data.copy()
    raw = np.empty(data.nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    copy = raw[start : start + data.nbytes].view(data.dtype).reshape(data.shape)
    copy[...] = data
    return copy


@dataclass(frozen=True)
class Parcel:
    head: bytes
    sizes: tuple[int, ...]
    inline: list[bytes] | None

    @property
    def size(self) -> int:
        """The room that its arrays take in a segment."""
        return sum(map(aligned, self.sizes))


class _Pickler(pickle.Pickler):
    refer: Any

    def persistent_id(self, value: Any) -> Any:
        return self.refer(value)


class _Unpickler(pickle.Unpickler):
    resolve: Any

    def persistent_load(self, reference: Any) -> Any:
        return self.resolve(reference)


def pack(value: Any, memory: Any, refer: Callable[[Any], Any] | None = None) -> Parcel:
    """Packs `value`. `refer` returns a reference for any object that the receiver has already."""
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _SMALL:
            buffers.append(buffer.raw())
            return False
        return True

    file = io.BytesIO()
    pickler = (_Pickler if refer else pickle.Pickler)(file, 5, buffer_callback=keep_in_band)
    if isinstance(pickler, _Pickler):
        pickler.refer = refer
    pickler.dump(value)
    parcel = Parcel(file.getvalue(), tuple(buffer.nbytes for buffer in buffers), None)
    if memory is None or not 0 < parcel.size <= len(memory):
        return Parcel(parcel.head, parcel.sizes, list(map(bytes, buffers)))
    for buffer, place in zip(
        buffers, _places(np.frombuffer(memory, np.uint8), parcel), strict=True
    ):
        place[:] = np.frombuffer(buffer, np.uint8)
    return parcel


def _places(root: np.ndarray, parcel: Parcel) -> list[np.ndarray]:
    starts = np.cumsum([0, *map(aligned, parcel.sizes)]).tolist()
    return [root[start : start + size] for start, size in zip(starts, parcel.sizes, strict=False)]


def unpack(
    parcel: Parcel, root: Any, copy: bool = True, resolve: Callable[[Any], Any] | None = None
) -> Any:
    """Unpacks a parcel whose segment is `root`. Without `copy`, the arrays are views of it."""
    if parcel.inline is not None:
        buffers = [aligned_copy(np.frombuffer(data, np.uint8)) for data in parcel.inline]
    else:
        root = root if isinstance(root, np.ndarray) else np.frombuffer(root, np.uint8)
        buffers = _places(root, parcel)
        buffers = list(map(aligned_copy, buffers)) if copy else buffers
    if resolve is None:
        return pickle.loads(parcel.head, buffers=buffers)
    unpickler = _Unpickler(io.BytesIO(parcel.head), buffers=buffers)
    unpickler.resolve = resolve
    return unpickler.load()
