"""Divides an object into its `parts`, and saves all the parts of a state to put them back."""

import collections
import copyreg
import io
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._state import large, memos, parts, watched
from tfthroughput._state.code import is_plain, pickles_as_usual
from tfthroughput._state.code_walk import CODE
from tfthroughput._state.kinds import is_cpu_tensor, is_dispatcher, is_image_iterator, is_rereadable
from tfthroughput._state.opaque import summary_of
from tfthroughput._state.parts import Part
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import tolerating

_MOST_SAVED_BYTES = 16 << 20


def _has_only_attributes(value: Any, is_shared: bool) -> bool:
    """Says whether an object's attributes are its state, and a copy has the same ones."""
    kind: Any = type(value)
    if isinstance(value, types.FunctionType):
        return is_shared and bool(value.__closure__ or vars(value)) and not is_dispatcher(value)
    if isinstance(value, (*CODE, watched.Watched, watched.Counted)):
        return False
    if kind is types.SimpleNamespace or (is_shared and (is_plain(kind) or is_image_iterator(kind))):
        return True
    has_any = hasattr(value, "__dict__") or copyreg._slotnames(kind)  # type: ignore[attr-defined]
    return bool(pickles_as_usual(kind) and has_any and summary_of(value) is None)


_CONTAINERS: dict[type, type[Part]] = {
    list: parts.Sequence,
    dict: parts.Mapping,
    set: parts.Set,
    collections.deque: parts.Deque,
}


def _contents_of(value: Any) -> Part | None:
    for container, kind in _CONTAINERS.items():
        if isinstance(value, container):
            return kind(value)
    if is_cpu_tensor(value):
        with tolerating("see a tensor as an array", TypeError, RuntimeError):
            value = value.detach().numpy()
    if type(value) is np.ndarray and value.dtype == object:  # A view's copy has no root.
        return parts.ObjectArray(value)
    if type(value) is np.ndarray and value.nbytes == large.root_array(value).nbytes:
        is_plain_data = large.is_dense(value) and not value.dtype.hasobject
        return (
            parts.Array(value)
            if is_plain_data and value.size and large.is_writable(value)
            else None
        )
    if type(value) in (io.StringIO, io.BytesIO):
        return parts.MemoryFile(value)
    if isinstance(value, io.IOBase) and is_rereadable(value):
        return parts.FileOffset(value)
    return parts.RandomState(value) if seeding.is_generator(value) else None


def parts_of(value: Any, is_shared: bool) -> list[Part]:
    """Returns the parts of an object: its contents, its attributes, both or neither.

    Args:
        is_shared: Whether both processes have had the object from the start.
    """
    if memos.is_users_memo(value):
        return [parts.Memo(value)]
    if isinstance(value, np.random.BitGenerator) and seeding.children_of(value) is not None:
        return [parts.RandomState(value), parts.Children(value)]
    if contents := _contents_of(value):
        is_container = isinstance(value, tuple(_CONTAINERS))
        if not is_container or getattr(value, "__dict__", value) is value:
            return [contents]
    has_attributes = _has_only_attributes(value, is_shared)
    return [*filter(None, [contents]), *([parts.Attributes(value)] if has_attributes else [])]


def checkpoint(walk: Walk) -> Callable[[], None]:
    """Returns a function that puts a walk's objects back as they are now, as far as it can."""
    found: list[Part] = [parts.Variable(slot) for slot in walk.slots.values()]
    for value in walk.objects:
        if isinstance(value, np.ndarray):
            value = large.root_array(value)
            found += parts_of(value, is_shared=True) if value.nbytes <= _MOST_SAVED_BYTES else []
        elif own := parts_of(value, is_shared=True):
            found += own
        elif type(getattr(value, "__dict__", None)) is dict and not isinstance(value, CODE):
            found.append(parts.Attributes(value))
    saved = [(part, part.copy()) for part in found]

    def restore() -> None:
        for part, contents in saved:
            with tolerating("undo a change", ValueError, OSError, TypeError, AttributeError):
                if isinstance(part, parts.Memo | parts.FileOffset) or part.diff() is not None:
                    part.restore(contents)

    return restore
