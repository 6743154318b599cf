"""Recognises the kinds of object that both the guards and the snapshot treat specially."""

import functools
import io
import os
import pickle
import stat
import sys
import threading
import types
from typing import Any, NoReturn

from tfthroughput._util import libraries

LOCKS = (type(threading.Lock()), type(threading.RLock()))
# What stands between a reader and its file, which is looked at by itself.
_DECODERS = {("pandas", "TextReader"), ("zlib", "Decompress")}
_FRAMEWORKS = tuple(libraries.packages(lambda row: row.is_framework))
_TRAINABLE = ("Layer", "Module", "Variable", "Session", "DatasetV2", "OwnedIterator", "Function")


def package_of(value: object) -> str:
    return (type(value).__module__ or "").partition(".")[0]


def is_standard_stream(value: object) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return any(value is stream for stream in streams)


@functools.lru_cache(maxsize=1024)
def _may_be_trainable(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base.__name__ in _TRAINABLE)
    return any(base.__module__.startswith(_FRAMEWORKS) for base in bases)


def is_trainable(value: Any) -> bool:
    """Whether this is a framework's model, variable or the like, which stays in its process."""
    if not _may_be_trainable(kind := type(value)):  # type: ignore[arg-type]
        return False
    is_torch = kind.__mro__[-2].__module__.startswith("torch")
    return not is_torch or next(value.parameters(), None) is not None


class LeftBehind:
    """Stands in a worker for a model that the source holds, and that none of its code names."""

    __slots__ = ()

    def __deepcopy__(self, memo: object) -> "LeftBehind":
        return self

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("it holds a model that has stayed in the training process")


def is_rereadable(value: Any) -> bool:
    """Whether this reads a file on disk, so that each process may read it for itself."""
    kind = package_of(value), type(value).__name__
    if kind == ("tfthroughput", "Video"):
        return bool(value.is_file)
    if kind == ("cv2", "VideoCapture"):  # A camera or a stream has no frame count.
        return not value.isOpened() or value.get(sys.modules["cv2"].CAP_PROP_FRAME_COUNT) > 0
    try:
        is_file = isinstance(value, io.IOBase) and not value.writable()
        return stat.S_ISREG(os.fstat(value.fileno()).st_mode) if is_file else kind in _DECODERS
    except (OSError, ValueError, AttributeError):  # A closed `gzip` file raises the last.
        return False


def is_sealed_iterator(value: Any) -> bool:
    """Whether this is a generator or a built-in iterator, whose place cannot be set."""
    if isinstance(value, types.GeneratorType):
        return value.gi_code.co_name not in ("_flow_index", "_resumed_index")
    return package_of(value) in ("builtins", "itertools") and hasattr(type(value), "__next__")


def is_cpu_tensor(value: Any) -> bool:
    """Whether this is a PyTorch tensor, whose pickle differs from process to process."""
    kind = package_of(value), type(value).__name__
    return kind == ("torch", "Tensor") and value.device.type == "cpu"


def is_dispatcher(value: Any) -> bool:
    """Tells whether this is a `functools.singledispatch` function, whose state is its registry."""
    is_function = type(value) is types.FunctionType
    return is_function and value.__globals__ is vars(functools) and "registry" in vars(value)


def is_image_iterator(kind: type) -> bool:
    """Whether this is, or derives from, the base of `ImageDataGenerator`'s iterators."""
    return any(
        base.__name__ == "Iterator" and "preprocessing" in base.__module__ for base in kind.__mro__
    )


def is_keras_sequence(kind: type) -> bool:
    """Whether this derives from Keras's `PyDataset` or `Sequence`, in any version."""
    return any(
        base.__name__ in ("PyDataset", "Sequence") and "keras" in base.__module__
        for base in kind.__mro__
    )


def image_iterator_methods(kind: type) -> dict[str, types.FunctionType]:
    """For `ImageDataGenerator` and its iterators' base class: the library code that is split."""
    if kind.__name__ not in ("Iterator", "ImageDataGenerator") or "preproc" not in kind.__module__:
        return {}
    homes = (kind.__module__, f"{kind.__module__.rpartition('.')[0]}.iterator")
    bases = (getattr(sys.modules.get(home), "Iterator", None) for home in homes)
    members = vars(next(filter(None, bases), object))
    return {name: members[name] for name in ("__next__", "__getitem__", "next") if name in members}


def contents_of(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def function_of(code: types.CodeType, namespace: dict[str, Any]) -> types.FunctionType:
    """A function with this code and an empty closure, for reading."""
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, namespace, closure=cells)
