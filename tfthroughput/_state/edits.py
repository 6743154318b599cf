"""Carries what the user changes in a running source, such as a callback's setting, to its copies.

Both sides know the source's short containers, small arrays and plain objects by position. The
training process keeps a shallow copy of each, and sends what is no longer the same object.
"""

import io
import operator
import pickle
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfthroughput._state import large, scratch
from tfthroughput._state.code import MISSING, Slot, names_in
from tfthroughput._state.pickling import SourcePickler, Uncopyable
from tfthroughput._state.snapshot import Capture, Loaded

_ALL = Ellipsis  # The key that stands for all of a list or an array.


@dataclass(frozen=True)
class Edit:
    """Changes to a source. `name` is that of one of them, and `data` a pickle of them all."""

    name: str
    data: bytes


def _parts(loaded: Loaded) -> list[Any]:
    return [*loaded.slots, *loaded.editable]


def _contents(part: Any) -> dict[Any, Any]:
    if isinstance(part, Slot):
        return {part.name: part.get()}
    if isinstance(part, list | np.ndarray):
        return {_ALL: part.copy()}
    return dict(part if isinstance(part, dict) else vars(part))


def _is_same(key: Any, old: Any, new: Any) -> bool:
    """A list or an array that is only reordered is the same: some other loop is shuffling it."""
    if key is not _ALL:
        return old is new or (type(old) is type(new) and type(old) in large.ATOMS and old == new)
    if isinstance(old, np.ndarray):
        is_equal = old.tobytes() == new.tobytes()
        return is_equal or (old.size > 8 and np.array_equal(np.sort(old, None), np.sort(new, None)))
    if len(old) != len(new):
        return False
    is_equal = all(map(operator.is_, old, new))
    return is_equal or (len(old) > 8 and sorted(map(id, old)) == sorted(map(id, new)))


class _Pickler(SourcePickler):
    """Refers to what the copies have already. They cannot be given new code."""

    def __init__(self, file: Any, loaded: Loaded) -> None:
        super().__init__(file)
        known = [MISSING, *loaded.editable, *loaded.definitions]
        self._known = {id(value): number for number, value in enumerate(known)}

    def persistent_id(self, value: Any) -> Any:
        return self._known.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        recipe = super().reducer_override(value)
        if self.definitions or isinstance(value, types.ModuleType):
            raise Uncopyable("a new function or class")
        return recipe


class EditWatch:
    """In the training process: finds what has been changed since it last looked."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._parts = capture, _parts(capture.own)
        codes = [code for code in capture.walk.codes if code.co_name != "__init__"]
        self._own = {name for code in codes for name in names_in(code).stored}
        self._seen = list(map(_contents, self._parts))

    def _changes(self) -> Iterator[tuple[int, Any, Any]]:
        for number, (part, old) in enumerate(zip(self._parts, self._seen, strict=True)):
            new = self._seen[number] = _contents(part)
            for key in {**old, **new}:
                if not _is_same(key, old.get(key, MISSING), value := new.get(key, MISSING)):
                    yield number, key, value

    def _name(self, number: int, key: Any) -> str:
        part, labels = self._parts[number], self._capture.walk.labels
        owner = "" if isinstance(part, Slot) else labels.get(id(part), "")
        if key is _ALL or not owner:
            return owner or str(key)
        return f"{owner}[{key!r}]" if isinstance(part, dict) else f"{owner}.{key}"

    def edit(self) -> Edit | None:
        """Raises `Uncopyable`, with the name of what was changed, if it cannot be sent."""
        names = self._capture.walk.names
        changes = [
            (number, key, value)
            for number, key, value in self._changes()
            # An attribute that the source's code never names is none of its business.
            if key is _ALL or key in names or isinstance(self._parts[number], Slot | dict)
        ]
        if not changes:
            return None
        for number, key, _ in changes:
            if key in self._own:  # This process's value is out of date: the copies have moved on.
                raise Uncopyable(self._name(number, key))
        name, file = self._name(*changes[0][:2]), io.BytesIO()
        try:
            _Pickler(file, self._capture.own).dump(changes)
        except Exception as error:  # Pickling runs the user's code.
            raise Uncopyable(name) from error
        return Edit(name, file.getvalue())


@scratch.paused()
def apply(edit: Edit, loaded: Loaded) -> None:
    """In a worker process: makes the same changes to its copy."""
    known, parts = [MISSING, *loaded.editable, *loaded.definitions], _parts(loaded)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return known[number]

    for number, key, value in Unpickler(io.BytesIO(edit.data)).load():
        part = parts[number]
        if key is _ALL:
            part[slice(None) if isinstance(part, list) else _ALL] = value
            continue
        slot = part
        if not isinstance(part, Slot):
            slot = Slot(part if isinstance(part, dict) else vars(part), key)
        if value is not MISSING:
            slot.set(value)
        elif slot.is_set():
            slot.unset()
