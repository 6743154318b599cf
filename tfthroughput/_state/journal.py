"""Records what a copy of the source changes in itself, element by element, as patches."""

import collections
import functools
import itertools
import pickle
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfthroughput._state import parts, watched
from tfthroughput._state.item_log import ItemLog, item_digest
from tfthroughput._state.patch import (
    Budget,
    Changes,
    Key,
    Ledger,
    Patch,
    Share,
    memory_behind,
    mutable_in,
    unobserved,
)
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.process import is_setting
from tfthroughput._state.scratch import Path
from tfthroughput._state.snapshot import Loaded

_SHARE, _CREDIT_S = 0.03, 0.01
_MOST_HOT_BYTES = 256 << 10  # A part whose patches are larger is looked at only now and then.
_FEWEST_SWEPT = 16
_OF_SHARDS = Budget(_SHARE, _CREDIT_S), Budget(_SHARE, _CREDIT_S)  # For all that a process reads.
_SENT_WHOLE = (parts.Sealed, parts.RandomState)


class Entry(NamedTuple):
    """What the source had done by the time that it gave an element.

    Attributes:
        position: How many elements it had given.
        is_exact: Whether the patches so far hold all that it had changed.
        dropped: The numbers of objects that it made and has let go of.
        is_first: Whether a copy that skipped the earlier elements has started with this.
        is_of_shard: Whether it tells only of one shard's argument. It may be told again.
    """

    position: int
    patch: Patch | None
    is_exact: bool
    dropped: tuple[int, ...] = ()
    is_first: bool = False
    is_of_shard: bool = False


def _table_fingerprint(table: Any) -> Any:
    return len(table), table.is_changed


def ledger_of_copy(loaded: Loaded, share: Share | None = None) -> Ledger:
    read_whole = functools.partial(item_digest, key=watched.EVERYTHING)
    with unobserved():
        return Ledger(loaded, read_whole if share else _table_fingerprint, True, share)


def apply(patch: Patch, ledger: Ledger) -> None:
    """Makes the user's changes to a copy. They do not count as the copy's own."""
    with unobserved():
        for key, change in ledger.opened(patch):
            if part := ledger.parts.get(key):
                part.write(change)
                part.accept(change)


class Journal:
    """The changes of one run of a copy. Looking for them takes a few percent of its time at most.

    Args:
        watches_tables: Whether to look for changes inside the items of tables, which is costly.

    Attributes:
        entries: Those that have not been sent.
        has_changes: Whether any have been found.
    """

    def __init__(self, loaded: Loaded, watches_tables: bool, share: Share | None = None) -> None:
        self.ledger, self.has_changes = ledger_of_copy(loaded, share), False
        self.entries: collections.deque[Entry] = collections.deque()
        self._budgets = (
            _OF_SHARDS if share else (Budget(_SHARE, _CREDIT_S), Budget(_SHARE, _CREDIT_S))
        )
        self._due, self._is_exact = 0.0, True
        self._was_whole = True
        self._items = ItemLog(only_tables=True).start() if watches_tables else None
        self._patch: Patch | None = None
        self._owed: dict[Key, set[Any]] = {}  # What only the end of the run can send, if anything.
        self._sweep_at = len(self.ledger.objects) + _FEWEST_SWEPT
        self._held_back: set[Key] = set()

    def hold_back_settings(self) -> None:
        """Leaves the libraries' settings to the end of the run.

        It is for a generator that may put them back as it is closed. A loop that stops early does
        not show that, and would leave the script with them.
        """
        found = ((k, p) for k, p in self.ledger.parts.items() if isinstance(p, parts.Variable))
        self._held_back = {key for key, part in found if is_setting(part.value)}

    @property
    def has_replaced(self) -> bool:
        """Whether some change could not be sent as it came, or be made in place."""
        return bool(self._owed)

    def note(self, position: int, is_first: bool = False) -> None:
        """Records the changes that came before an element."""
        if not (self._was_whole or is_first or self.ledger.hot) and time.monotonic() < self._due:
            return
        with unobserved():
            is_whole = self.ledger.look(None if is_first else self._budgets, self._record)
            # One whole look, among many that are not, is not worth telling of.
            is_exact = is_whole and (self._was_whole or is_first) and not self._owed
            is_exact &= not (self._items and self._items.reads)
            if self._patch or is_first or is_exact != self._is_exact:
                self.entries.append(Entry(position, self._patch, is_exact, self._sweep(), is_first))
        self._patch, self._is_exact, self._was_whole = None, is_exact, is_whole
        self._due = min(self._budgets[0].due, self._budgets[1].due)

    def note_scratch(self, position: int, values: Iterable[tuple[Any, Path, bytes]]) -> None:
        """Records scratch values, by owner and path. The copy itself does not keep them."""
        changes: Changes = []
        with unobserved():
            for owner, (*way, name), data in values:
                holder = (
                    functools.reduce(lambda h, k: h.get(k, {}), way, vars(owner)) if way else owner
                )
                if (number := self.ledger.number_of(holder)) is not None:
                    changes.append(((number, not way), ([], {name: pickle.loads(data)})))
        self.entries.append(Entry(position, Patch(changes), self._is_exact))

    def _record(self, changes: Changes) -> None:
        ledger, sendable, self.has_changes = self.ledger, [], True
        for key, change in (entry for entry in changes if entry[0] not in self._held_back):
            part = ledger.parts[key]
            part.accept(change)
            if isinstance(part, parts.Sealed):
                self._owed.setdefault(key, set())
            else:
                sendable.append((key, change))
        try:
            patch = ledger.patch(sendable)
        except Uncopyable:
            sendable = [(key, kept) for key, c in sendable if (kept := self._copyable(key, c))]
            patch = ledger.patch(sendable)
        is_small = not isinstance(patch.changes, bytes) or len(patch.changes) < _MOST_HOT_BYTES
        for key, _ in sendable:
            if is_small and ledger.parts[key].is_cheap:
                ledger.hot[key] = ledger.parts[key]
            else:
                ledger.hot.pop(key, None)
        self._patch = patch if sendable else None

    def _copyable(self, key: Key, change: Any) -> Any:
        """Returns as much of a change as can be sent now, and owes the rest."""
        if not isinstance(self.ledger.parts[key], parts.Mapping):
            if key in self._owed or self._why_not(change):
                self._owed[key] = set()
                return None
            return change
        names = {name for name, value in change[1].items() if self._why_not((name, value))}
        if names:
            self._owed.setdefault(key, set()).update(names)
        return change[0], {name: v for name, v in change[1].items() if name not in names}

    def _why_not(self, value: Any, is_last: bool = False) -> Uncopyable | None:
        try:
            self.ledger.pickled(value, is_last)
        except Uncopyable as error:
            return error
        return None

    def _sweep(self) -> tuple[int, ...]:
        """Forgets the objects that the copy made and no longer holds, once they are many."""
        ledger = self.ledger
        if len(ledger.objects) < self._sweep_at:
            return ()
        kept = {number for number in ledger.objects if not ledger.is_made_by_copy(number)}
        waiting = list(kept)
        for number in waiting:
            held: Any = (v for part in ledger.parts_at(number) for v in mutable_in(part.held()))
            held = itertools.chain(held, memory_behind(ledger.objects[number]))
            found = {n for value in held if (n := ledger.number_of(value)) in ledger.objects} - kept
            kept |= found
            waiting += found
        dropped = tuple(ledger.objects.keys() - kept)
        ledger.forget(dropped)
        self._sweep_at = len(kept) + len(kept) // 8 + _FEWEST_SWEPT
        return dropped

    def end(self, position: int) -> str | None:
        """Records all that is left. Returns what could not be recorded, in words, if anything."""
        for table in self._items.changed() if self._items else ():
            table.is_changed = True
        with unobserved():
            ledger, self._held_back = self.ledger, set()
            ledger.look(None, self._record)
            self.entries.append(Entry(position, self._patch, False))
            random = [(k, p) for k, p in ledger.parts.items() if isinstance(p, parts.RandomState)]
            drawn = [(key, change) for key, part in random if (change := part.diff())]
            self.entries.append(Entry(position, Patch(drawn), not self._owed))
            return self._settle_debts(position) if self._owed else None

    def _settle_debts(self, position: int) -> str | None:
        """Sends what could not be changed in place, as new objects in the places that held it."""
        ledger, changes, lost = self.ledger, [], None
        tables = {key: part for key, part in ledger.parts.items() if isinstance(part, parts.Table)}
        if not tables.keys().isdisjoint(self._owed):  # They may share their items.
            changes = [(key, table.copy()) for key, table in tables.items()]
        for key, names in self._owed.items():
            if (part := ledger.parts.get(key)) is None or key in tables:
                continue
            if isinstance(part, parts.Mapping):
                part.seen.update(dict.fromkeys(names & part.seen.keys(), parts.UNKNOWN))
            elif not isinstance(part, parts.Sealed):
                part.distrust(lambda item: True)
            elif not self._replace(key[0]):
                lost = "an epoch changes what it holds"
        found = ledger.parts.items()
        owed = [(k, c) for k, p in found if not isinstance(p, _SENT_WHOLE) and (c := p.diff())]
        for key, change in owed:
            is_mapping = isinstance(ledger.parts[key], parts.Mapping)
            for name, value in change[1].items() if is_mapping else [("a list", change)]:
                if error := self._why_not(value, is_last=True):
                    return f"an epoch changes `{name}`, which holds {error}"
        patch = ledger.patch(changes + owed, restarts_generators=True)
        self.entries.append(Entry(position, patch, lost is None))
        return lost

    def _replace(self, number: int) -> bool:
        """Has an object sent anew. Returns whether all that refers to it can be given the new."""
        old = self.ledger.objects[number]
        self.ledger.forget([number])

        def holds_it(value: Any) -> bool:
            return any(item is old for item in mutable_in([value]))

        for part in self.ledger.parts.values():
            part.distrust(holds_it)
        return not any(root is old for root in self.ledger.roots)
