"""Keeps the user's own objects and a running copy of them alike, in both directions."""

import collections
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfthroughput._rewrite.calls import REFLECTION
from tfthroughput._state import large, parts, tables
from tfthroughput._state.code import is_plain, names_in
from tfthroughput._state.journal import Entry
from tfthroughput._state.kinds import is_image_iterator
from tfthroughput._state.origin import Origin
from tfthroughput._state.parts import Part
from tfthroughput._state.patch import Budget, Changes, Key, Ledger, Patch
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.process import is_of_process, is_setting, label_of
from tfthroughput._state.snapshot import Capture
from tfthroughput._util.log import tolerating

_SHARE, _CREDIT_S, _SLOW_S = 0.01, 0.05, 0.5


@dataclass(frozen=True)
class Edit:
    """What the user has changed in a source that is running.

    Attributes:
        name: Of one of the things that changed.
        patch: None if it cannot be sent to a copy.
        moves_source: Whether it sets something that the source sets too, such as its position.
    """

    name: str
    patch: Patch | None
    moves_source: bool


class Mirrors:
    """What all the copies of one source share.

    Attributes:
        origin: Undoes what they have written to the user's objects.
        lock: Held while those objects are read or written.
        has_changed_tables: Whether they have written to an object that is also in a table. A table
            that differs is then no sign of an edit by the user.
        has_changed_shards: Whether they have written to a shard's argument.
    """

    def __init__(self) -> None:
        self.origin, self.lock = Origin(), threading.RLock()
        self.budgets = Budget(_SHARE, _CREDIT_S), Budget(_SHARE, _CREDIT_S)
        self.has_changed_tables = self.has_changed_shards = False
        self.all: weakref.WeakSet[Mirror] = weakref.WeakSet()

    def expect_looks_to_take(self, seconds: float) -> None:
        """Puts off the next look at all of a source that has taken long to read."""
        if seconds > _SLOW_S:
            self.budgets[0].spend(seconds)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Gives the user's objects, for a moment, the state that the source starts from."""
        with self.lock, self.origin.restored():
            yield


class Mirror:
    """Writes one copy's changes to the user's objects, and finds the user's own changes to them.

    Args:
        is_rewound: Whether the copy starts from an earlier state than the user's objects are in.

    Attributes:
        entries: The copy's changes that have come and have not been written.
        is_exact: Whether the user's objects are all that the copy's were after those written.
        due: The time from which it is worth looking for the user's changes again.
        lost: What could not be written, in words, if anything.
    """

    def __init__(self, capture: Capture, shared: Mirrors, is_rewound: bool) -> None:
        self.entries: collections.deque[Entry] = collections.deque()
        self.lost: str | None = None
        self._capture, self._walk = capture, capture.walk
        self._shared, self._undo = shared, Origin()
        with shared.lock:
            known = {} if is_rewound else {id(t): digest for t, digest in capture.walk.tables}
            self._ledger = Ledger(
                capture.own,
                lambda t: known.pop(id(t), None) or tables.fingerprint(t),
                is_copy=False,
            )
            self._is_up_to_date, self._has_diverged = True, is_rewound
            shared.all.add(self)
        self._by_identity = {part.identity: part for part in self._ledger.parts.values()}
        self._in_tables = capture.own.tables.aliases if capture.own.tables else set()
        self._lengths: dict[Key, int] = {}  # Of the copy's lists, as far as they were written.
        self._written: set[tuple[Key, Any]] = set()
        self._edits: Changes = []
        self.due = 0.0
        self._functions = [f for found in capture.walk.functions.values() for f in found]
        source = capture.own.source
        self._indexed = source.value if source.kind == "indexed" else None
        self._unused = self._unused_objects()

    @property
    def is_exact(self) -> bool:
        return self._is_up_to_date and not self._has_diverged

    @property
    def has_written(self) -> bool:
        return bool(self._undo)

    def has_patch_by(self, position: float) -> bool:
        """Says whether `advance` to this position would write anything."""
        with contextlib.suppress(IndexError):  # Another thread adds and takes entries.
            for at in itertools.count():
                if (entry := self.entries[at]).position > position or entry.patch:
                    return entry.position <= position
        return False

    def advance(self, position: float) -> None:
        """Writes what the copy had changed by the time that it had given so many elements."""
        with self._shared.lock:
            while self.entries and self.entries[0].position <= position:
                entry, ledger = self.entries.popleft(), self._ledger
                if entry.is_first:
                    ledger.forget(list(filter(ledger.is_made_by_copy, ledger.objects)))
                try:
                    changes = ledger.opened(entry.patch, self._functions) if entry.patch else []
                except Uncopyable as error:
                    changes, self.lost, self._has_diverged = [], str(error), True
                for key, change in changes:
                    if key in ledger.parts:
                        self._write(key, self._unwritten(key, change, entry), entry.is_of_shard)
                ledger.forget(entry.dropped)
                self._is_up_to_date = entry.is_exact

    def look_ahead(self) -> None:
        """Sets `lost` if one of the changes that have come will not be written."""
        with self._shared.lock:
            patches = [entry.patch for entry in self.entries if entry.patch]
            try:
                self._ledger.try_to_open(patches, self._functions)
            except Uncopyable as error:
                self.lost = str(error)

    def _unwritten(self, key: Key, change: Any, entry: Entry) -> Any:
        """Leaves out the items that an earlier copy had added to a list."""
        if not isinstance(self._ledger.parts[key], parts.Sequence):
            return change
        (start, items), length = change, self._lengths.get(key, 0)
        is_repeated = (entry.is_first or entry.is_of_shard) and start is not None and length > start
        self._lengths[key] = max((start or 0) + len(items), length * is_repeated)
        return (start, items[length - start :]) if is_repeated else change

    def _write(self, key: Key, change: Any, is_of_shard: bool) -> None:
        part, shared = self._ledger.parts[key], self._shared
        is_lasting = not self._ledger.is_made_by_copy(key[0])
        if isinstance(part, parts.Attributes):
            self._written.update((key, name) for name in (*change[0], *change[1]))
        elif isinstance(part, parts.Sequence) and change[0] is None:
            self._written.add((key, None))
        if (change := part.without_conflicts(change)) is None:
            return  # The user has changed it too, and comes later.
        origins = (self._undo, shared.origin) if is_lasting else ()
        for origin in origins:
            origin.before_write(part)
        part.write(change)
        part.accept(change)
        shared.has_changed_shards |= is_of_shard
        shared.has_changed_tables |= id(part.value) in self._in_tables
        for origin in origins:
            origin.after_write(part, change)
        if part.is_cheap and not is_of_shard:  # There may be millions of those.
            self._ledger.hot[key], self.due = part, 0.0
        for other in shared.all if is_lasting and len(shared.all) > 1 else ():
            if other is not self and (twin := other._by_identity.get(part.identity)):
                twin.accept(change)
                other._has_diverged = True

    def undo(self) -> None:
        """Takes back all that it has written, and writes no more."""
        with self._shared.lock:
            self.entries = collections.deque()
            self._shared.origin.keep_edits()
            self._undo.restore()
            self._shared.origin.reread()

    def is_edited(self, is_thorough: bool = False) -> bool:
        """Says whether the user has changed the source. Only a thorough look is sure to tell."""
        if not is_thorough and time.monotonic() < self.due:
            return False
        budgets = self._shared.budgets
        with self._shared.lock, tolerating("look at a source that is being changed", RuntimeError):
            if not self._edits:
                self._ledger.look(None if is_thorough else budgets, self._note_edits)
        is_urgent = self._edits or self._ledger.hot
        self.due = 0.0 if is_urgent else min(budgets[0].due, budgets[1].due)
        return bool(self._edits)

    def _note_edits(self, changes: Changes) -> None:
        self._edits = []
        for key, change in changes:
            if self._matters(key, change):
                self._edits.append((key, change))
            else:
                self._ledger.parts[key].accept(change)

    def _is_used(self, part: Part, name: str) -> bool:
        """Says whether the source may read an attribute, which its own code would have to name."""
        kind: Any = type(part.value)
        if name == "batch_index" and part.value is self._indexed and is_image_iterator(kind):
            return False  # Only a flow's `next` reads it.
        bases = kind.__mro__[:-1]
        is_own = all(is_plain(b) or b.__name__ in ("PyDataset", "Sequence") for b in bases)
        names = self._walk.names
        return not is_own or name in names or not names.isdisjoint(REFLECTION)

    def _unused_objects(self) -> set[int]:
        found = (p for p in self._ledger.parts.values() if type(p) is parts.Attributes)
        held = (v for p in found for name, v in p.seen.items() if not self._is_used(p, name))
        return set(map(id, held)) - self._walk.shared

    def _matters(self, key: Key, change: Any) -> bool:
        part = self._ledger.parts[key]
        if isinstance(part, parts.Variable) and is_setting(part.value):
            return not self._capture.may_tidy_up  # It would replace what the copy has held back.
        if type(part) is parts.Attributes:
            return any(self._is_used(part, name) for name in (*change[0], *change[1]))
        if isinstance(part, parts.Table) and self._shared.has_changed_tables:
            return False
        if isinstance(part, parts.Memo) and not change[0]:
            return not large.is_immutable(change[1][0])
        if (key, None) in self._written and change[0] is None:
            # A list that the source shuffles is no different for another loop having shuffled it.
            return sorted(map(id, change[1])) != sorted(map(id, part.seen))
        return id(part.value) not in self._unused

    def take_edit(self) -> Edit | None:
        """Returns all that the user has changed, which then counts as seen."""
        with self._shared.lock:
            self._edits = []
            if not self.is_edited(is_thorough=True):
                return None
            ledger, changes, self._edits = self._ledger, self._edits, []
            name = self._name(*changes[0])
            moves_source = any(self._is_set_by_source(key, change) for key, change in changes)
            for key, change in changes:
                ledger.parts[key].accept(change)
            self._undo.keep_edits()
            self._shared.origin.keep_edits()
            patch = None
            if all(self._can_send(key) for key, _ in changes):
                with tolerating("send an edit to the workers", Uncopyable):
                    patch = ledger.patch(changes)
            return Edit(name, patch, moves_source)

    def _can_send(self, key: Key) -> bool:
        is_sealed = type(self._ledger.parts[key]) is parts.Sealed
        return not is_sealed and not self._ledger.is_made_by_copy(key[0])

    def _is_set_by_source(self, key: Key, change: Any) -> bool:
        part = self._ledger.parts[key]
        if not isinstance(part, parts.Attributes):
            return key in self._ledger.hot and not isinstance(part, parts.Sequence | parts.Memo)
        codes = (code for code in self._walk.codes if code.co_name != "__init__")
        stored = {name for code in codes for name in names_in(code).stored}
        return any(n in stored or (key, n) in self._written for n in (*change[0], *change[1]))

    def _name(self, key: Key, change: Any) -> str:
        part = self._ledger.parts[key]
        if isinstance(part, parts.Variable) and (
            is_of_process(part.value) or is_setting(part.value)
        ):
            return label_of(part.value)
        owner = self._walk.labels.get(id(part.value), "")
        if not isinstance(part, parts.Mapping):
            return owner or f"a {type(part.value).__name__}"
        name = next(iter((*change[1], *change[0])))
        if not isinstance(part, parts.Attributes):
            return f"{owner}[{name!r}]"
        return f"{owner}.{name}" if owner else name
