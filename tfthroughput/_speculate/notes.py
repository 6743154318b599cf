"""Notices a list that the source fills for the user, such as the file names for `predict`."""

from collections.abc import Callable
from typing import Any

from tfthroughput._state.changes import slots_of
from tfthroughput._state.snapshot import Loaded

_ADVICE = (
    "The source adds to the list `{}`, but it runs on a copy, so yours stays empty. To have it "
    "filled, pass `workers=0`."
)


class GrowingLists:
    """Watches the lists that are empty as the epoch begins."""

    def __init__(self, loaded: Loaded, notify: Callable[[str], None]) -> None:
        roots = loaded.source.roots
        given = roots | {slot.name: slot.get() for slot in loaded.slots}
        owners = [loaded.source.value, *roots.values()]
        held = {n: v for owner in owners for n, v in getattr(owner, "__dict__", {}).items()}
        if function := loaded.source.function:
            given |= {name: slot.get() for name, slot in slots_of(function).items()}
        named: dict[str, Any] = held | given
        self._lists = {
            n: v for n, v in named.items() if type(v) is list and not v and n.isidentifier()
        }
        self._given, self._notify = given.keys(), notify
        self._lengths: list[dict[str, int]] = []

    def look(self) -> None:
        """Call after each of the first elements. A buffer that is emptied again does not count."""
        self._lengths.append({name: len(items) for name, items in self._lists.items()})
        for name in list(self._lists) if len(self._lengths) >= 3 else ():
            first, second, third = (lengths[name] for lengths in self._lengths[-3:])
            if first < second < third:
                self._tell(name)

    def end(self) -> None:
        for name in [name for name, items in self._lists.items() if items and name in self._given]:
            self._tell(name)

    def _tell(self, name: str) -> None:
        del self._lists[name]
        self._notify(_ADVICE.format(name))
