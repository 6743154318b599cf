"""Takes an element apart into a structure, a form, leaves and extras (see `forms`)."""

import collections
import copy
import copyreg
import dataclasses
import enum
import functools
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfthroughput._core.forms import LIST, NUMBER, Form, Rule, Structure
from tfthroughput._core.opaque import Opaque, class_of
from tfthroughput._core.stand_ins import StandIn
from tfthroughput._util.log import tolerating

MOST_DEPTH = 64
_NUMBERS = (bool, int, float, complex)
_SCALARS = (*_NUMBERS, str, bytes, np.generic)
_TENSORS = {
    ("torch", "Tensor"): "torch",
    ("tensorflow", "EagerTensor"): "tensorflow",
    ("jaxlib", "ArrayImpl"): "jax",
}
_Node = tuple[Structure, Form | None]


class _TooDeep(ValueError):
    pass


def _deeper(depth: int) -> int:
    if depth >= MOST_DEPTH:
        raise _TooDeep(
            f"An element may be nested at most {MOST_DEPTH} deep. Received: one that is deeper, or "
            "that contains itself. Yield arrays, in a tuple or a dict."
        )
    return depth + 1


def _is_plain_list(value: Any, depth: int) -> bool:
    return all(
        isinstance(item, _SCALARS)
        or (isinstance(item, list | tuple) and _is_plain_list(item, _deeper(depth)))
        for item in value
    )


def _is_list_of(value: Any, array: np.ndarray) -> bool:
    """Tells whether `array.tolist()` gives this list, with the same types throughout."""
    items = [value]
    for _ in range(array.ndim):
        if set(map(type, items)) != {list}:
            return False
        items = items[0] if len(items) == 1 else [item for part in items for item in part]
    kinds = set(map(type, items))
    if array.dtype.hasobject:
        return kinds <= {str, bytes}
    return not array.size or kinds == {type(array.flat[0].item())} <= set(_NUMBERS)


def tensor_key(key: Any) -> Any:
    """Returns a dict's key as a dataset has it."""
    if isinstance(key, enum.Enum):
        return key.value if isinstance(key.value, str) else key.name
    if isinstance(key, tuple):
        return tuple(map(tensor_key, key))
    key = key.item() if isinstance(key, np.generic) else key
    return key if key is None or type(key) in (*_NUMBERS, str, bytes) else str(key)


def _ordered(keys: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[int, ...], tuple[int, ...]]:
    """Returns the sorted tensor keys, where each comes from, and where each of `keys` goes."""
    names = list(map(tensor_key, keys))
    order = tuple(sorted(range(len(keys)), key=lambda at: str(names[at])))
    places = tuple(sorted(range(len(keys)), key=order.__getitem__))
    return tuple(names[at] for at in order), order, places


_ordered_strings = functools.lru_cache(maxsize=256)(_ordered)


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns what is in an object's `__dict__` and in its slots."""
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **filled}


def _packed(attributes: dict[str, Any]) -> Opaque | None:
    return Opaque.of(attributes) if attributes else None


def is_record(kind: type) -> bool:
    """Tells whether a class declares that its objects are just their named fields."""
    is_declared = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__array__")
    return (is_declared and is_plain) or kind is types.SimpleNamespace


def as_array(value: Any) -> np.ndarray:
    """Returns numbers as they are, text as an array of objects, and all else as an `Opaque`."""
    with tolerating("make an array of a field", ValueError, TypeError, RuntimeError):
        array = np.asarray(value)
        if array.dtype.kind in "UST":
            array = array.astype(object) if hasattr(value, "dtype") else np.array(value, object)
        if not array.dtype.hasobject or all(isinstance(item, str | bytes) for item in array.flat):
            return array
        if array.dtype == object:
            array = np.array(array.tolist())  # Numbers that were held as objects.
            if array.dtype.kind in "fiubc":
                return array
    return np.array(Opaque.of(value), object)


class Flattener:
    """Takes one element apart. Its arrays are not copied."""

    def __init__(self) -> None:
        self.leaves: list[np.ndarray] = []
        self.extras: list[np.ndarray] = []
        self._is_in_record = False

    def add(self, value: Any, depth: int = 0) -> _Node:
        """Returns the structure and the form. A list of numbers is an array; any other, a tuple."""
        kind = type(value)
        if kind is np.ndarray and value.ndim and value.dtype.kind in "fiub":
            self.leaves.append(value)
            return "array", None
        if kind is float or (kind is int and abs(value) < 1 << 63):
            self.leaves.append(np.asarray(value))
            return "array", NUMBER
        if kind is str:
            self.leaves.append(np.array(value, object))
            return "array", None
        if isinstance(value, StandIn):
            return self.add(copy.copy(value), depth)
        if kind is list and depth and value and {*map(type, value)} in ({int}, {float}):
            leaf = np.array(value)
            if leaf.dtype.kind == ("i" if type(value[0]) is int else "f"):
                self.leaves.append(leaf)
                return "array", LIST
        if isinstance(value, tuple) or (
            isinstance(value, list) and not (depth and value and _is_plain_list(value, depth))
        ):
            return self._sequence(value, depth)
        if value is None:
            return "none", None
        if kind is dict or (isinstance(value, Mapping) and not hasattr(kind, "tocoo")):
            return self._mapping(value, depth)
        if isinstance(value, np.ndarray):
            return "array", self._array(value)
        if isinstance(value, (*_SCALARS, list)):
            return "array", self._leaf(value)
        if is_record(kind):
            return self._record(value, depth)
        return self._composite(value) or ("array", self._leaf(value))

    def _parts(self, values: Any, depth: int) -> tuple[tuple[Structure, ...], tuple[Any, ...]]:
        depth, structures, forms = _deeper(depth), [], []
        for value in values:
            structure, form = self.add(value, depth)
            structures.append(structure)
            forms.append(form)
        return tuple(structures), tuple(forms)

    def _extra(self, array: np.ndarray) -> int:
        self.extras.append(array)
        return len(self.extras) - 1

    def _copy(self, value: Any) -> int:
        return self._extra(np.array(Opaque.of(value), object))

    def _sequence(self, value: Any, depth: int) -> _Node:
        kind, (parts, forms) = type(value), self._parts(value, depth)
        if kind is tuple:
            return ("tuple", parts), Form(Rule.SEQUENCE, None, None, forms) if any(forms) else None
        attributes = None if kind is list else _packed(attributes_of(value))
        return ("tuple", parts), Form(Rule.SEQUENCE, class_of(kind), attributes, forms)

    def _mapping(self, value: Any, depth: int) -> _Node:
        keys, values = tuple(value), list(value.values())
        are_strings = set(map(type, keys)) <= {str}
        names, order, places = (_ordered_strings if are_strings else _ordered)(keys)
        parts, forms = self._parts([values[at] for at in order], depth)
        structure, kind = ("dict", parts, names), type(value)
        own_keys = keys if are_strings else Opaque.of(keys)
        if kind is dict:
            if are_strings and names == keys and not any(forms):
                return structure, None
            return structure, Form(Rule.MAPPING, None, (own_keys, places, None), forms)
        state = extra = None
        if isinstance(value, dict | collections.UserDict):
            state = _packed(_mapping_state(value, dict(zip(keys, values, strict=True))))
        elif kind is not types.MappingProxyType:
            extra = self._copy(value)
        details = own_keys, places, state
        return structure, Form(Rule.MAPPING, class_of(kind), details, forms, extra)

    def _record(self, value: Any, depth: int) -> _Node:
        attributes, was_in_record = attributes_of(value), self._is_in_record
        counts, self._is_in_record = (len(self.leaves), len(self.extras)), True
        try:
            parts, forms = self._parts(attributes.values(), depth)
        except _TooDeep:  # Records may point at each other, which a pickle can follow.
            if was_in_record:
                raise
            del self.leaves[counts[0] :], self.extras[counts[1] :]
            return "array", self._leaf(value)
        finally:
            self._is_in_record = was_in_record
        form = Form(Rule.RECORD, class_of(type(value)), None, forms)
        return ("record", parts, tuple(attributes)), form

    def _composite(self, value: Any) -> _Node | None:
        """Adds a ragged or sparse value, which takes several leaves."""
        if hasattr(value, "nested_row_splits"):
            self.leaves += map(as_array, (value.flat_values, *value.nested_row_splits))
            return f"ragged {value.ragged_rank}", None
        if type(value).__name__ == "SparseTensor" and hasattr(value, "dense_shape"):
            self.leaves += map(as_array, (value.indices, value.values, value.dense_shape))
            return "sparse", Form(Rule.SPARSE)
        if not hasattr(value, "tocoo") or len(getattr(value, "shape", ())) != 2:
            return None
        matrix = value.tocsr().tocoo()
        order = np.lexsort((matrix.col, matrix.row))
        indices = np.stack([matrix.row, matrix.col], axis=1).astype(np.int64)
        self.leaves += [indices[order], matrix.data[order], np.array(matrix.shape, np.int64)]
        return "sparse", Form(Rule.SPARSE, class_of(type(value)), getattr(value, "blocksize", None))

    def _array(self, value: Any) -> Form | None:
        kind = type(value)
        if isinstance(value, np.ma.MaskedArray):
            # Reading `fill_value` sets it, so it is read from a view.
            fill = None if value is np.ma.masked else value.view().fill_value
            has_mask = np.ma.getmask(value) is not np.ma.nomask
            details = len(self.leaves), has_mask, Opaque.of((fill, bool(value.hardmask)))
            data, mask = self._array(value.data), self._extra(np.ma.getmaskarray(value))
            return Form(Rule.MASKED, class_of(kind), details, (data,), mask)
        if kind is not np.ndarray:
            attributes = None if kind is np.memmap else _packed(attributes_of(value))
            data = self._array(np.asarray(value))
            return Form(Rule.SUBCLASS, class_of(kind), attributes, (data,))
        self.leaves.append(leaf := as_array(value))
        if leaf is value:
            return None if value.ndim else Form(Rule.ARRAY)
        if value.dtype.kind in "UST":
            is_named = value.dtype.kind != "T"
            return Form(Rule.ARRAY, None, value.dtype.str if is_named else Opaque.of(value.dtype))
        return self._copied(value, leaf)

    def _leaf(self, value: Any) -> Form | None:
        kind = type(value)
        self.leaves.append(leaf := as_array(value))
        if kind in (np.str_, np.bytes_):
            return Form(Rule.TEXT, class_of(kind))
        if kind in (str, bytes) or isinstance(value, np.generic):
            return None
        if _is_opaque(leaf):
            return None
        if kind in _NUMBERS:
            return NUMBER
        if kind is list and _is_list_of(value, leaf):
            return LIST
        if framework := _TENSORS.get((kind.__module__.partition(".")[0], kind.__name__)):
            return Form(Rule.TENSOR, None, framework)
        return self._copied(value, leaf)

    def _copied(self, value: Any, leaf: np.ndarray) -> Form | None:
        """Keeps a copy of a value that its leaf does not wholly describe."""
        if _is_opaque(leaf):
            return None
        is_labelled = isinstance(value, enum.Enum | str | bytes) or hasattr(value, "keys")
        return Form(Rule.COPY, None, not is_labelled, (), self._copy(value))


def _is_opaque(leaf: np.ndarray) -> bool:
    return not leaf.ndim and isinstance(leaf[()], Opaque)


def _mapping_state(value: Any, items: dict[Any, Any]) -> dict[str, Any]:
    """Returns what a dict's subclass holds beside its items, which its attributes may repeat."""
    if getattr(value, "__dict__", None) is value:
        return {"is_own_dict": True}
    attributes = attributes_of(value)
    if isinstance(value, collections.UserDict):
        del attributes["data"]
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    aliases = [name for name, part in attributes.items() if name in items and items[name] is part]
    others = {name: part for name, part in attributes.items() if name not in aliases}
    return {"aliases": aliases, "attributes": others} if attributes else {}
