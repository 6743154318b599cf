"""Turns results into bytes and back, without pickle.

A restored value must behave as the original would have: an array keeps its strides and its
read-only flag, and an object that stood in two places still does. What cannot be restored so is
refused. The format is the length of a JSON outline, the outline, and the raw data.
"""

import json
import pathlib
import struct
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfthroughput._state.large import is_writable

_MOST_PARTS = 200_000
_LENGTH = struct.Struct("<I")
_PATH = type(pathlib.Path())


class Unstorable(Exception):
    """A value cannot be restored exactly."""


def is_plain_dtype(dtype: np.dtype) -> bool:
    return dtype.kind in "biufcSUmM" and dtype.metadata is None and dtype.itemsize > 0


def is_plain_image(value: object) -> bool:
    """Whether this is a Pillow image in memory. One straight from `open` is tied to its file."""
    return type(value) is getattr(sys.modules.get("PIL.Image"), "Image", None)


class Encoder:
    """Encodes one result.

    Args:
        inputs: The mutable objects that the result was made from. It must share nothing with them,
            or a later write to it would reach them, and a write to a restored copy would not.
    """

    def __init__(self, value: Any, inputs: Iterable[Any] = ()) -> None:
        self._inputs = {id(item): item for item in inputs}
        self._arrays = [item for item in self._inputs.values() if isinstance(item, np.ndarray)]
        self._numbers: dict[int, int] = {}
        self._buffers: list[Any] = []
        self._count = 0
        self.data_bytes = 0
        try:
            self.outline = json.dumps(self._node(value), separators=(",", ":")).encode()
        except (RecursionError, ValueError) as error:  # Pillow's error for a closed image, too.
            raise Unstorable(str(error)) from None

    def tobytes(self) -> bytes:
        """The encoding. Call it before the value can change: only now is the data copied."""
        parts = [part() if callable(part) else part for part in self._buffers]
        return b"".join([_LENGTH.pack(len(self.outline)), self.outline, *parts])

    def _data(self, data: Any, size: int) -> int:
        self._buffers.append(data)
        self.data_bytes += size
        return size

    def _node(self, value: Any) -> Any:
        kind = type(value)
        self._count += 1
        if self._count > _MOST_PARTS:
            raise Unstorable("too many parts")
        if value is None or kind in (bool, int) or (kind is str and value.isascii()):
            return value
        if kind is float:
            return value if value == value else ["nan", struct.pack("<d", value).hex()]
        if kind is str or kind is _PATH:
            return [
                "str" if kind is str else "path",
                str(value).encode(errors="surrogatepass").hex(),
            ]
        if kind is bytes:
            return ["bytes", self._data(value, len(value))]
        if isinstance(value, np.generic) and kind is value.dtype.type and value.dtype.kind != "O":
            if isinstance(value, str | bytes) and len(value) != len(np.array(value).item()):
                raise Unstorable("a string that ends in zeros")
            return ["scalar", self._array(np.array(value))]
        if kind is tuple:
            return ["tuple", *map(self._node, value)]
        return self._mutable(value)

    def _mutable(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._inputs:
            raise Unstorable("it is one of its own inputs")
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        self._numbers[id(value)] = len(self._numbers)
        if kind is list:
            return ["list", *map(self._node, value)]
        if kind is dict:
            return ["dict", *(self._node(part) for item in value.items() for part in item)]
        if kind is np.ndarray:
            if any(np.may_share_memory(value, other) for other in self._arrays):
                raise Unstorable("it shares memory with another array")
            if not _owns_its_memory(value) or len(self._arrays) > 2000:
                raise Unstorable("it may look into another object")
            self._arrays.append(value)
            return self._array(value)
        if is_plain_image(value):
            return self._image(value)
        raise Unstorable(f"a {kind.__name__}")

    def _array(self, array: np.ndarray) -> Any:
        if not is_plain_dtype(array.dtype) or not array.flags.aligned:
            raise Unstorable(f"an array of {array.dtype}")
        self._data(array.tobytes, array.nbytes)
        return ["array", array.dtype.str, array.shape, array.strides, is_writable(array)]

    def _image(self, image: Any) -> Any:
        palette = image.palette
        is_odd = palette is not None and (image.mode != "P" or palette.mode != "RGB")
        if is_odd or image.readonly or getattr(image, "_exif", None) or not all(image.size):
            raise Unstorable("an image that shares memory or has more than pixels")
        if image.mode == "1" and any(image.histogram()[1:255]):
            raise Unstorable("a mask whose pixels hold more than a bit")
        info, colours = self._node(image.info), image.getpalette() if palette else None
        size = len(image.crop((0, 0, image.width, 1)).tobytes()) * image.height
        return ["image", image.mode, image.size, info, colours, self._data(image.tobytes, size)]


def _owns_its_memory(array: Any) -> bool:
    """Whether nothing but other arrays can write to the memory behind `array`."""
    while isinstance(array, np.ndarray | memoryview) or type(array).__name__ == "DummyArray":
        array = array.obj if isinstance(array, memoryview) else array.base
    return array is None or type(array) is bytes or type(array).__name__ == "PyCapsule"


class Decoder:
    """Decodes what `Encoder.tobytes` gave."""

    def __init__(self, data: bytes) -> None:
        self._data, self._objects = memoryview(data), list[Any]()

    def decoded(self) -> Any:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        return self.value(json.loads(bytes(self._take(length))))

    def _take(self, size: int) -> memoryview:
        taken, self._data = self._data[:size], self._data[size:]
        return taken

    def _noted(self, value: Any) -> Any:
        self._objects.append(value)
        return value

    def value(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind == "array":
            return self._noted(self._array(*parts))
        if kind == "tuple":
            return tuple(map(self.value, parts))
        if kind == "list":
            items = self._noted([])
            items += map(self.value, parts)
            return items
        if kind == "dict":
            mapping, flat = self._noted({}), map(self.value, parts)
            mapping.update(zip(flat, flat, strict=True))
            return mapping
        if kind == "image":
            return self._image(*parts)
        return self._atom(kind, *parts)

    def _atom(self, kind: str, content: Any) -> Any:
        if kind == "scalar":
            return self._array(*content[1:])[()]
        if kind == "again":
            return self._objects[content]
        if kind == "bytes":
            return bytes(self._take(content))
        if kind == "nan":
            return struct.unpack("<d", bytes.fromhex(content))[0]
        text = bytes.fromhex(content).decode(errors="surrogatepass")
        return text if kind == "str" else pathlib.Path(text)

    def _array(self, name: str, shape: list[int], strides: list[int], writable: bool) -> np.ndarray:
        dtype = np.dtype(name)
        if not is_plain_dtype(dtype):
            raise ValueError(f"An array of {dtype} is never stored.")
        array = np.empty(shape, dtype)
        content = np.frombuffer(self._take(array.nbytes), dtype).reshape(shape)
        if array.strides != tuple(strides) and array.size:
            # Sums depend on the order in memory, and `reshape` on whether it has gaps.
            reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
            memory = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
            offset = -sum(reach for reach in reaches if reach < 0)
            array = np.ndarray(shape, dtype, memory, offset, strides)
        array[...] = content
        array.flags.writeable = writable
        return array

    def _image(self, mode: str, size: list[int], info: Any, colours: Any, length: int) -> Any:
        from PIL import Image

        image = self._noted(Image.new(mode, (size[0], size[1])))
        image.info = self.value(info)
        image.frombytes(bytes(self._take(length)))  # Pillow 10 takes no view.
        if colours is not None:
            image.putpalette(colours)
        return image


def decode(data: bytes) -> Any:
    """A new copy of the value that `Encoder.tobytes` gave `data` for."""
    return Decoder(data).decoded()
