"""Carries what a source changes in itself during one epoch into the next.

The user's own objects never show those changes. They are kept beside them, laid over them while a
snapshot is taken or `on_epoch_end` runs, and dropped for any value that the user changes.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tfthroughput._state.changes import Key, holder_at, own_digest, positions, slot_at
from tfthroughput._state.code import MISSING, Slot
from tfthroughput._state.snapshot import Loaded
from tfthroughput._state.walk import Walk


def _put(slot: Slot, value: Any) -> None:
    if value is not MISSING:
        slot.set(value)
    elif slot.is_set():
        slot.unset()


@dataclass
class _Entry:
    """A carried value, and how the user's own value stood when it came."""

    slot: Slot
    holder: Any
    value: Any
    holders: dict[int, int]
    digest: bytes | None = field(init=False)

    def __post_init__(self) -> None:
        self.digest = self.users_digest()

    def users_digest(self) -> bytes | None:
        return own_digest(self.slot.get(), self.holders, "sample")


class Carried:
    """In the parent: the values that the epochs so far have left."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], _Entry] = {}

    def accept(self, loaded: Loaded, walk: Walk, values: dict[Key, Any]) -> None:
        """Takes in the changes of an epoch that began with the source as `walk` found it."""
        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if entry.holder is None or id(entry.holder) in walk.numbers
        }
        holders = positions(loaded)
        for key, value in values.items():
            slot = slot_at(loaded, key)
            entry = _Entry(slot, holder_at(loaded, key), value, holders)
            self._entries[id(slot.owner), slot.name] = entry

    def _lay(self) -> dict[tuple[int, str], Any]:
        """Returns the values that are now covered."""
        self._entries = {k: e for k, e in self._entries.items() if e.users_digest() == e.digest}
        originals = {key: entry.slot.get() for key, entry in self._entries.items()}
        for entry in self._entries.values():
            _put(entry.slot, entry.value)
        return originals

    @contextlib.contextmanager
    def laid_over(self) -> Iterator[None]:
        originals = self._lay()
        try:
            yield
        finally:
            for key, original in originals.items():
                entry = self._entries[key]
                if entry.slot.get() is entry.value:
                    _put(entry.slot, original)
                else:
                    del self._entries[key]  # The user's own hook has replaced it.
            for entry in self._entries.values():
                entry.digest = entry.users_digest()  # The hook may have written to what it shares.

    def hand_over(self) -> None:
        """Gives the values to the user's own objects, which are about to run the source."""
        self._lay()
        self._entries = {}
