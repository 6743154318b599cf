"""Carries what a source changes in itself during one pass into the next.

The user's own objects never show those changes. They are kept beside them, laid over them while a
snapshot is taken or `on_epoch_end` runs, and dropped for any value that the user changes.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from tfthroughput.guards.code import Slot
from tfthroughput.guards.large import is_immutable
from tfthroughput.guards.state import Uncheckable, Walk
from tfthroughput.sources import snapshot
from tfthroughput.sources.snapshot import Loaded
from tfthroughput.workers.parcels import Parcel, pack, unpack

Key = tuple[int, str]


def _holders(value: Any) -> list[Any]:
    """The objects and closure cells in which a source keeps its own state."""
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
        return [holder for part in parts for holder in _holders(part)]
    if inspect.ismethod(value):
        return _holders(value.__self__)
    if inspect.isfunction(value):
        return list(value.__closure__ or ())
    return [vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else []


def _owners(loaded: Loaded) -> list[Any]:
    return [slot.owner for slot in loaded.slots] + _holders(loaded.source.value)


def _slots(loaded: Loaded) -> dict[Key, Slot]:
    slots = {(number, slot.name): slot for number, slot in enumerate(loaded.slots)}
    for number, owner in list(enumerate(_owners(loaded)))[len(slots) :]:
        names = ["cell_contents"] if isinstance(owner, types.CellType) else owner
        slots |= {(number, name): Slot(owner, name) for name in names}
    return slots


def _digest(slot: Slot, **options: Any) -> bytes | None:
    try:
        return Walk({"": slot.get()}, memo=snapshot.memo, follows_code=False, **options).digest
    except Uncheckable:
        return None


class Changes:
    """In the leader: finds the values that differ from when the pass began."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        value = loaded.source.value  # A value that refers back to it does not change with it.
        self._digest = functools.partial(
            _digest, stop_at=[value, getattr(value, "__self__", value)]
        )
        self._before = {key: self._digest(slot) for key, slot in _slots(loaded).items()}

    def collect(self) -> dict[Key, Parcel | None]:
        """The new values; None for one that cannot be sent."""
        slots = _slots(self._loaded)
        changed = [
            key for key, slot in slots.items() if self._digest(slot) != self._before.get(key, b"")
        ]
        known: dict[int, Any] = {id(value): n for n, value in enumerate(self._loaded.definitions)}
        for key, slot in slots.items():
            if key not in changed and not is_immutable(slot.get()):
                known.setdefault(id(slot.get()), key)
        known[id(self._loaded.source.value)] = "source"
        changes: dict[Key, Parcel | None] = dict.fromkeys(changed)
        for key in changed:
            with contextlib.suppress(Exception):
                changes[key] = pack(slots[key].get(), None, lambda value: known.get(id(value)))
        return changes


class Carried:
    """In the parent: the values that the last pass left."""

    def __init__(self) -> None:
        self._values: dict[Key, tuple[Slot, Any, bytes | None]] = {}

    def accept(self, loaded: Loaded, changes: dict[Key, Parcel | None]) -> list[str]:
        """Takes in a pass's changes. Returns the names of those that are lost."""
        owners, values = _owners(loaded), {}

        def resolve(reference: Any) -> Any:
            if isinstance(reference, int):
                return loaded.definitions[reference]
            if reference == "source":
                return loaded.source.value
            return Slot(owners[reference[0]], reference[1]).get()

        with self.laid_over():
            for (number, name), parcel in changes.items():
                if parcel is not None:
                    values[number, name] = unpack(parcel, None, resolve=resolve)
        for (number, name), value in values.items():
            slot = Slot(owners[number], name)
            self._values[id(slot.owner), name] = slot, value, _digest(slot, depth="sample")
        return [name for (_, name), parcel in changes.items() if parcel is None]

    @contextlib.contextmanager
    def laid_over(self) -> Iterator[None]:
        self._values = {
            key: entry
            for key, entry in self._values.items()
            if _digest(entry[0], depth="sample") == entry[2]
        }
        originals = {key: (slot.is_set(), slot.get()) for key, (slot, *_) in self._values.items()}
        for slot, value, _ in self._values.values():
            slot.set(value)
        try:
            yield
        finally:
            for key, (was_set, original) in originals.items():
                slot, value, _ = self._values[key]
                if slot.get() is not value:
                    del self._values[key]  # The user's own hook has replaced it.
                elif was_set:
                    slot.set(original)
                else:
                    slot.unset()
