"""The mutable parts of a source's state, each of which can say how it changed and be changed so.

A part is shallow: a list is its items' identities, not what those hold. A change is therefore made
in place, and whatever shared the object goes on sharing it.
"""

import collections
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from tfthroughput._core import seeding
from tfthroughput._state import large, memos, watched
from tfthroughput._state.code import MISSING, Slot, slots_of
from tfthroughput._state.code_walk import CODE
from tfthroughput._util.log import tolerating

UNKNOWN = object()  # Stands, in what was last seen, for a value that must count as changed.
_CHUNK_BYTES, _SMALL_ARRAY_BYTES = 256 << 10, 16 << 10


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in large.ATOMS and old == new)


def _starts_with(items: Iterable[Any], start: Iterable[Any]) -> bool:
    return all(map(operator.is_, items, start))


class Part:
    """One piece of state, and how it stood when a change to it was last accepted.

    As it stands, this class serves a value that is read and set whole.

    Attributes:
        is_cheap: Whether `quick_diff` takes about a microsecond.
    """

    is_cheap = False

    def __init__(self, value: Any) -> None:
        self.value = value
        self.seen = self.read()

    @property
    def identity(self) -> Hashable:
        """What every part over this piece of state has in common."""
        return id(self.value)

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, change: Any) -> None:
        raise NotImplementedError

    def diff(self) -> Any:
        """Returns what has changed since it was last seen, or None."""
        now = self.read()
        return None if now == self.seen else now

    def quick_diff(self) -> Any:
        """Like `diff`, but of a long container it sees only what was added at the end."""
        return self.diff()

    def accept(self, change: Any) -> None:
        """Takes a change as seen."""
        self.seen = self.read()

    def without_conflicts(self, change: Any) -> Any:
        """Returns as much of a change as overwrites nothing that changed unseen, or None."""
        return change if self.diff() is None else None

    def copy(self) -> Any:
        """Returns the present contents, for `restore`."""
        return self.read()

    def restore(self, contents: Any) -> None:
        self.write(contents)

    def held(self) -> Iterable[Any]:
        """Returns the objects that it was last seen to refer to."""
        return ()

    def values_in(self, change: Any) -> Iterable[Any]:
        return (change,)

    def distrust(self, is_stale: Callable[[Any], bool]) -> None:
        """Makes the next `diff` hold the objects that `is_stale` picks."""


class Mapping(Part):
    """A dict. A change is the keys that are removed, and then the items that are set."""

    is_cheap = True

    @property
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.value, collections.OrderedDict) else dict

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.value))

    def get(self, key: Any) -> Any:
        return dict.get(self.value, key, MISSING)

    def _put(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._base.__setitem__(self.value, key, value)
        elif self.get(key) is not MISSING:
            self._base.__delitem__(self.value, key)

    def write(self, change: Any) -> None:
        for key in change[0]:
            self._put(key, MISSING)
        for key, value in change[1].items():
            self._put(key, value)

    def diff(self) -> Any:
        return self._between(self.seen, self.read())

    def _between(self, old: dict[Any, Any], new: dict[Any, Any]) -> Any:
        keeps_order = len(old) <= len(new) and _starts_with(new, old)
        if keeps_order and len(old) == len(new) and _starts_with(new.values(), old.values()):
            return None
        removed = [] if keeps_order else [key for key in old if key not in new]
        if not keeps_order and self._is_reordered(old, new):
            return list(old), new
        items = {key: v for key, v in new.items() if not _is_same(old.get(key, MISSING), v)}
        return (removed, items) if removed or items else None

    def _is_reordered(self, old: dict[Any, Any], new: dict[Any, Any]) -> bool:
        kept = [key for key in old if key in new]
        return kept != list(new)[: len(kept)]

    def quick_diff(self) -> Any:
        if len(self.seen) < large.LONG:
            return self.diff()
        count = dict.__len__(self.value) - len(self.seen)
        last = list(itertools.islice(reversed(self._base.items(self.value)), max(0, count)))
        return ([], dict(reversed(last))) if last else None

    def accept(self, change: Any) -> None:
        self.update(self.seen, change)

    @staticmethod
    def update(contents: dict[Any, Any], change: Any) -> None:
        for key in change[0]:
            contents.pop(key, None)
        contents.update(change[1])

    def without_conflicts(self, change: Any) -> Any:
        def is_free(key: Any) -> bool:
            return _is_same(self.seen.get(key, MISSING), self.get(key))

        return list(filter(is_free, change[0])), {k: v for k, v in change[1].items() if is_free(k)}

    def restore(self, contents: Any) -> None:
        if change := self._between(self.read(), contents):
            self.write(change)

    def held(self) -> Iterable[Any]:
        return [*self.seen, *self.seen.values()]

    def values_in(self, change: Any) -> Iterable[Any]:
        return [*change[0], *change[1], *change[1].values()]

    def distrust(self, is_stale: Callable[[Any], bool]) -> None:
        keys = [key for key, value in self.seen.items() if is_stale(value)]
        self.seen.update(dict.fromkeys(keys, UNKNOWN))


class Attributes(Mapping):
    """The attributes of an object, or the attributes and closure cells of a function."""

    def __init__(self, value: Any) -> None:
        self._dict = getattr(value, "__dict__", {})
        self._slots = {n: s for n, s in slots_of(value).items() if s.owner is not self._dict}
        super().__init__(value)

    @property
    def identity(self) -> Hashable:
        return tuple(self._cells().values()) or (id(self.value), "attributes")

    def _cells(self) -> dict[str, int]:
        owners = ((name, slot.owner) for name, slot in self._slots.items())
        return {name: id(owner) for name, owner in owners if type(owner) is types.CellType}

    def claim_cells(self, claimed: set[int]) -> None:
        """Leaves out the closure cells that another function's part has, and adds its own."""
        for name, cell in self._cells().items():
            if cell in claimed:
                del self._slots[name]
                self.seen.pop(name, None)
            claimed.add(cell)

    def read(self) -> dict[Any, Any]:
        found = self._dict.copy()
        for name, slot in self._slots.items():
            if (value := slot.get()) is not MISSING:
                found[name] = value
        return found

    def _slot(self, name: str) -> Slot:
        return self._slots.get(name) or Slot(self._dict, name)

    def get(self, key: Any) -> Any:
        return self._slot(key).get()

    def _put(self, key: Any, value: Any) -> None:
        self._slot(key).put(value)

    def _is_reordered(self, old: dict[Any, Any], new: dict[Any, Any]) -> bool:
        return False

    def quick_diff(self) -> Any:
        return self.diff()


class Variable(Attributes):
    """A global or a class attribute. Its value is the `Slot`."""

    def __init__(self, slot: Slot) -> None:
        self._dict, self._slots = {}, {slot.name: slot}
        Part.__init__(self, slot)
        self.is_cheap = not callable(slot.get()) and not isinstance(slot.get(), CODE)

    @property
    def identity(self) -> Hashable:
        return id(self.value.owner), self.value.name


class Sequence(Part):
    """A list. A change is where its new items start, None for all of it, and those items."""

    is_cheap = True

    def read(self) -> list[Any]:
        return list.copy(self.value)

    def write(self, change: Any) -> None:
        start, items = change
        list.__setitem__(self.value, slice(0 if start is None else len(self.value), None), items)
        watched.note_write(self.value)

    def diff(self) -> Any:
        now, count = self.read(), len(self.seen)
        if len(now) < count or not _starts_with(now, self.seen):
            return None, now
        return (count, now[count:]) if len(now) > count else None

    def quick_diff(self) -> Any:
        if (count := len(self.seen)) < large.LONG:
            return self.diff()
        items = list.__getitem__(self.value, slice(count - 1, None))
        return (count, items[1:]) if len(items) > 1 and items[0] is self.seen[-1] else None

    def accept(self, change: Any) -> None:
        self.seen[0 if change[0] is None else len(self.seen) :] = change[1]

    def without_conflicts(self, change: Any) -> Any:
        return change if change[0] is not None else super().without_conflicts(change)

    def restore(self, contents: Any) -> None:
        self.write((None, contents))

    def held(self) -> Iterable[Any]:
        return self.seen

    def values_in(self, change: Any) -> Iterable[Any]:
        return change[1]

    def distrust(self, is_stale: Callable[[Any], bool]) -> None:
        self.seen = [UNKNOWN if is_stale(item) else item for item in self.seen]


class Deque(Sequence):
    def read(self) -> list[Any]:
        return list(self.value)

    def write(self, change: Any) -> None:
        if change[0] is None:
            self.value.clear()
        self.value.extend(change[1])

    def quick_diff(self) -> Any:
        return self.diff() if len(self.seen) < large.LONG else None


class ObjectArray(Deque):
    def read(self) -> list[Any]:
        return list(self.value.flat)

    def write(self, change: Any) -> None:
        for place, item in zip(np.ndindex(self.value.shape), change[1], strict=False):
            self.value[place] = item


class Set(Part):
    """A change is the items that are removed, and those that are added."""

    is_cheap = True

    def read(self) -> set[Any]:
        return set.copy(self.value)

    def write(self, change: Any) -> None:
        set.difference_update(self.value, change[0])
        set.update(self.value, change[1])
        watched.note_write(self.value)

    def diff(self) -> Any:
        now = self.read()
        return None if now == self.seen else (list(self.seen - now), list(now - self.seen))

    def quick_diff(self) -> Any:
        return self.diff() if len(self.seen) < large.LONG else None

    def accept(self, change: Any) -> None:
        self.seen.difference_update(change[0])
        self.seen.update(change[1])

    def without_conflicts(self, change: Any) -> Any:
        return change

    def restore(self, contents: Any) -> None:
        self.write((self.read() - contents, contents))

    def held(self) -> Iterable[Any]:
        return self.seen

    def values_in(self, change: Any) -> Iterable[Any]:
        return [*change[0], *change[1]]


class Array(Part):
    """An array that covers all of its memory. A change is new bytes, by their offsets.

    Args:
        views: If given, only the memory that these span is read, and no write mark is trusted.
    """

    def __init__(self, value: np.ndarray, views: Iterable[np.ndarray] = ()) -> None:
        spans, size = list(map(large.span_of, views)), value.nbytes
        self.is_cheap = size <= _SMALL_ARRAY_BYTES
        # A worker process knows a large array to be unchanged without reading it.
        self._kept = large.digests if size >= large.LARGE_BYTES and not spans else None
        step, spans = size if self._kept else _CHUNK_BYTES, spans or [(0, size)]
        self._chunks = [slice(n, min(n + step, b)) for a, b in spans for n in range(a, b, step)]
        super().__init__(value)

    def read(self) -> list[bytes]:
        if self._kept:
            return [self._kept.array(self.value)]
        data: Any = large.raw_bytes(self.value)
        return [xxh3_128_digest(data[chunk]) for chunk in self._chunks]

    def write(self, change: Any) -> None:
        data = large.raw_bytes(self.value)
        for start, chunk in change.items():
            data[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
        if self._kept:
            self._kept.distrust()

    def diff(self) -> Any:
        if (now := self.read()) == self.seen:
            return None
        data, chunks = large.raw_bytes(self.value), zip(self._chunks, self.seen, now, strict=True)
        return {at.start: data[at].tobytes() for at, old, new in chunks if old != new}

    def copy(self) -> Any:
        return {0: large.raw_bytes(self.value).tobytes()}

    def values_in(self, change: Any) -> Iterable[Any]:
        return ()


class FileOffset(Part):
    is_cheap = True

    def read(self) -> tuple[int] | None:
        with tolerating("read a file's offset", OSError, ValueError):
            return None if self.value.closed else (self.value.tell(),)
        return None

    def write(self, change: Any) -> None:
        if change and not self.value.closed:
            self.value.seek(*change)

    def values_in(self, change: Any) -> Iterable[Any]:
        return ()


class MemoryFile(Part):
    def read(self) -> tuple[Any, int] | None:
        return None if self.value.closed else (self.value.getvalue(), self.value.tell())

    def write(self, change: Any) -> None:
        if change and not self.value.closed:
            if change[0] != self.value.getvalue():
                self.value.seek(0)
                self.value.truncate()
                self.value.write(change[0])
            self.value.seek(change[1])

    def values_in(self, change: Any) -> Iterable[Any]:
        return ()


class RandomState(Part):
    """The state of a random generator."""

    def read(self) -> bytes:
        return seeding.digest_of(self.value)

    def write(self, change: Any) -> None:
        seeding.set_random_state(self.value, change[0])

    def diff(self) -> Any:
        return None if self.read() == self.seen else self.copy()

    def copy(self) -> Any:
        return (seeding.random_state(self.value),)

    def values_in(self, change: Any) -> Iterable[Any]:
        return ()


class Children(Attributes):
    """How many generators one of NumPy's has spawned, as if that were its only attribute."""

    def __init__(self, generator: Any) -> None:
        self._dict, self._slots = {}, {}
        Part.__init__(self, generator)

    def read(self) -> dict[Any, Any]:
        return {"spawn": self.get("spawn")}

    def get(self, key: Any) -> Any:
        return seeding.children_of(self.value)

    def _put(self, key: Any, value: Any) -> None:
        seeds = self.value.seed_seq
        seeds.__init__(**seeds.state | {"n_children_spawned": value})  # It cannot be assigned.


class Memo(Part):
    """A `functools` memo. A change is whether to clear it, and its result for no arguments, if any.

    Its other new entries are no change: a copy computes the same ones.
    """

    is_cheap = True

    def read(self) -> tuple[int, list[Any]]:
        entries = memo = self.value
        if type(memo) is memos.MEMO:
            entries = memos.record_of(memo)
            has_one = memo.cache_info().currsize <= 1
            entries.read(memo) if has_one else entries.update(memo)
        return entries.clears, entries.results if entries.keys == [()] else []

    def diff(self) -> Any:
        clears, result = self.read()
        is_new = bool(result) and not (self.seen[1] and result[0] is self.seen[1][0])
        return (clears != self.seen[0], result) if clears != self.seen[0] or is_new else None

    def write(self, change: Any) -> None:
        if change[0]:
            self.value.cache_clear()
        if change[1] and type(self.value) is memos.MemoCopy:
            self.value.give([()], change[1])

    def copy(self) -> Any:
        return self.value.cache_info().currsize

    def restore(self, contents: Any) -> None:
        if not contents and type(self.value) is memos.MEMO:
            memos.record_of(self.value).empty(self.value)

    def values_in(self, change: Any) -> Iterable[Any]:
        return change[1]


class Sealed(Part):
    """An object that can only be seen to have changed, by its `fingerprint`. A change is True."""

    def __init__(self, value: Any, fingerprint: Callable[[Any], Any]) -> None:
        self._fingerprint = fingerprint
        super().__init__(value)

    def read(self) -> Any:
        return self._fingerprint(self.value)

    def diff(self) -> Any:
        return None if self.read() == self.seen else True


class Table(Sealed):
    """A very long list or dict of plain data. A change is all of it."""

    def diff(self) -> Any:
        return super().diff() and self.copy()

    def copy(self) -> Any:
        return (self._container().read(),)

    def write(self, change: Any) -> None:
        self._container().restore(change[0])

    def without_conflicts(self, change: Any) -> Any:
        return change  # Writing to an item that is a part of its own has changed it too.

    def _container(self) -> Part:
        return (Sequence if isinstance(self.value, list) else Mapping)(self.value)
