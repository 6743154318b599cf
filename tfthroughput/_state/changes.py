"""What an epoch changed in the leader's copy of a source, packed for the parent.

State is cut into *slots*: globals, class attributes, and the attributes and closure cells of each
*holder*, which is an object or function of the user's. Both processes know them by position. Only
the values of changed slots are sent, and whatever they share with the rest stays shared.
"""

import collections
import copyreg
import functools
import io
import itertools
import operator
import pickle
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._state import large, restart, snapshot, tables
from tfthroughput._state.code import HEAP_TYPE, MISSING, Slot
from tfthroughput._state.generators import reduce_flow_index
from tfthroughput._state.item_log import ItemLog
from tfthroughput._state.pickling import SourcePickler, Uncopyable, is_at_home, view_of
from tfthroughput._state.snapshot import Loaded
from tfthroughput._state.walk import Uncheckable, Walk

Key = tuple[int, str]  # A position among the slots and then the holders, and a name.
Path = tuple[Any, ...]


@dataclass(frozen=True)
class Changes:
    """`data` has one pickle for each of `keys`. `lost` says what could not be sent, if anything."""

    keys: tuple[Key, ...] = ()
    data: bytes = b""
    lost: str | None = None


def slots_of(holder: Any) -> dict[str, Slot]:
    slots = {name: Slot(vars(holder), name) for name in getattr(holder, "__dict__", ())}
    if not isinstance(holder, types.FunctionType):
        names = copyreg._slotnames(type(holder))  # type: ignore[attr-defined]
        return slots | {name: Slot(holder, name) for name in names}
    cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
    slots |= {name: Slot(cell, "cell_contents") for name, cell in cells}
    return slots | {name: Slot(holder, name) for name in ("__defaults__", "__kwdefaults__")}


def holder_at(loaded: Loaded, key: Key) -> Any:
    """None for a global or a class attribute."""
    return loaded.holders[key[0] - len(loaded.slots)] if key[0] >= len(loaded.slots) else None


def slot_at(loaded: Loaded, key: Key) -> Slot:
    if (holder := holder_at(loaded, key)) is None:
        return loaded.slots[key[0]]
    return slots_of(holder).get(key[1]) or Slot(vars(holder), key[1])


def positions(loaded: Loaded) -> dict[int, int]:
    return {id(holder): number for number, holder in enumerate(loaded.holders)}


def own_digest(value: Any, holders: dict[int, int], depth: str = "all") -> bytes | None:
    """The digest of a value without what its holders hold; None if it cannot be read."""
    try:
        options: Any = {"memo": snapshot.memo, "stop_at": holders, "depth": depth}
        return Walk({"": value}, follows_code=False, **options).digest
    except Uncheckable:
        return None


def _parts(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Each mutable thing in a value, with the way to it through lists, tuples and dicts."""
    seen = set() if seen is None else seen
    if id(value) in seen or large.is_immutable(value):
        return
    seen.add(id(value))
    yield path, value
    kind = value.plain if isinstance(value, large.Watched) else type(value)
    if kind in (list, tuple, dict) and not (
        getattr(value, "is_table", False) or tables.is_long(value)
    ):
        items = value.values() if kind is dict else value
        if not large.all_atoms(items):
            for key, item in zip(value if kind is dict else itertools.count(), items, strict=False):
                if large.is_immutable(key):
                    yield from _parts(item, (*path, key), seen)


class _Pickler(SourcePickler):
    """Undoes what was done to the leader's copy, and refers to what the parent has already."""

    def __init__(self, file: Any, known: dict[int, Any]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_id(self, value: Any) -> Any:
        return self._known.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, large.WatchedList):
            return list, (), None, iter(value)
        if isinstance(value, large.WatchedDefaultDict):
            return (
                collections.defaultdict,
                (value.default_factory,),
                None,
                None,
                iter(value.items()),
            )
        if isinstance(value, large.WatchedDict):
            return dict, (), None, None, iter(value.items())
        is_shared = any(value is generator for generator in seeding.SHARED)
        if not is_shared and (carried := seeding.reduce_carried(value)):
            return carried
        is_generator = isinstance(value, types.GeneratorType) and not reduce_flow_index(value)
        if is_generator and (state := restart.state_of(value)):
            return restart.restarted, state  # `opened` gives it the parent's functions.
        is_new_class = isinstance(value, type) and value.__flags__ & HEAP_TYPE
        if (is_new_class or isinstance(value, types.FunctionType)) and not is_at_home(value):
            raise Uncopyable("a generator, function or class that was made during the epoch")
        recipe = super().reducer_override(value)
        if isinstance(recipe, tuple) and recipe[0] is view_of:  # It would mark the user's array.
            root, shape, dtype, *place = recipe[1]
            return np.ndarray, (shape, dtype, root, *place)
        return recipe


class Tracker:
    """In the leader: remembers how the source stood when the epoch began."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._holders = loaded, positions(loaded)
        self._rest = own_digest(loaded.source.value, self._holders)
        self._before = {key: self._look(value) for key, value in self._values()}
        self._items = ItemLog(only_tables=True).start()

    def _values(self) -> Iterator[tuple[Key, Any]]:
        slots = self._loaded.slots
        yield from (((number, slot.name), slot.get()) for number, slot in enumerate(slots))
        for number, holder in enumerate(self._loaded.holders, len(slots)):
            yield from (((number, name), slot.get()) for name, slot in slots_of(holder).items())

    def _look(self, value: Any) -> tuple[bytes | None, list[Any]]:
        return own_digest(value, self._holders), [part for _, part in _parts(value)]

    def _is_unchanged(self, key: Key, value: Any) -> bool:
        """An equal part that is another object is a change: it is shared with other things."""
        (old_digest, old), (digest, new) = self._before.get(key, (None, [])), self._look(value)
        is_same = len(old) == len(new) and all(map(operator.is_, old, new))
        return is_same and digest is not None and digest == old_digest

    def collect(self) -> Changes:
        loaded = self._loaded
        for table in self._items.changed():
            table.is_changed = True
        if self._rest != own_digest(loaded.source.value, self._holders):
            return Changes(lost="an epoch changes what it holds")
        values = dict.fromkeys(self._before, MISSING) | dict(self._values())
        changed = {key: v for key, v in values.items() if not self._is_unchanged(key, v)}
        if not changed:
            return Changes()
        known: dict[int, Any] = {id(MISSING): ("missing", None)}
        known |= {identity: ("holders", number) for identity, number in self._holders.items()}
        for number, definition in enumerate(loaded.definitions):
            if isinstance(definition, type):
                known[id(definition)] = "definitions", number
        for key in values.keys() - changed.keys():
            for path, part in _parts(values[key]):
                known.setdefault(id(part), ("slot", key, *path))
        pickler = _Pickler(file := io.BytesIO(), known)
        pickler.context = list(values.values())
        for (_, name), value in changed.items():
            try:
                pickler.dump(value)
            except Exception as error:
                what = error if isinstance(error, Uncopyable) else "what cannot be copied"
                return Changes(lost=f"an epoch changes `{name}`, which holds {what}")
        return Changes(tuple(changed), file.getvalue())


def opened(changes: Changes, loaded: Loaded, walk: Walk) -> dict[Key, Any]:
    """In the parent: the new values, with `MISSING` for one that has gone. Raises `Uncopyable`."""

    functions = [function for found in walk.functions.values() for function in found]

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return functools.partial(found, functions) if found is restart.restarted else found

        def persistent_load(self, reference: Any) -> Any:
            kind, place, *path = reference
            if kind == "slot":
                return functools.reduce(operator.getitem, path, slot_at(loaded, place).get())
            return MISSING if kind == "missing" else getattr(loaded, kind)[place]

    if changes.lost:
        raise Uncopyable(changes.lost)
    unpickler = Unpickler(io.BytesIO(changes.data))
    try:
        return {key: unpickler.load() for key in changes.keys}
    except Uncopyable:
        raise
    except Exception as error:
        raise Uncopyable(f"what an epoch changes cannot be copied ({error!r})") from None
