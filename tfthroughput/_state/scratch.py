"""Tells scratch attributes, which each call sets before it reads them, from state that lasts.

Augmenters keep the parameters of their latest call in attributes. While a payload runs, every read
and write of a tracked object's attributes, and of the keys of its dicts, is logged. A write that no
read came before is undone afterwards, and its place is marked *dirty*: the true value there is no
longer known. That is harmless for as long as nothing reads a dirty place, which the log shows.
What was written to the user's own classes is kept aside, for their objects in the training process.
"""

import collections
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tfthroughput._core.stand_ins import DictStandIn
from tfthroughput._state import large, tables, watched
from tfthroughput._state.code import MISSING, is_heap_type, is_plain
from tfthroughput._state.probes import are_same

Path = tuple[Any, ...]  # An attribute's name, and then keys. The empty path is the whole object.
Place = tuple[int, Path]  # The number stands for an object.

_DICTS = (dict, collections.defaultdict)
_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_address = object.__hash__  # It serves as `id` does, but does not go through the audit hook.
_hooked: dict[type, dict[str, Any]] = {}
_active: "Tracker | None" = None


class Places:
    """A set of places that can say whether any of them contains, or is inside, another."""

    def __init__(self) -> None:
        self.paths: dict[int, set[Path]] = collections.defaultdict(set)
        self._prefixes: dict[int, set[Path]] = collections.defaultdict(set)

    def add(self, owner: int, path: Path) -> None:
        if path not in self.paths[owner]:
            self.paths[owner].add(path)
            self._prefixes[owner].update(path[:end] for end in range(len(path)))

    def covers(self, owner: int, path: Path) -> bool:
        if not (paths := self.paths.get(owner)):
            return False
        while path and path not in paths:
            path = path[:-1]
        return path in paths

    def overlaps(self, owner: int, path: Path) -> bool:
        return owner in self.paths and (self.covers(owner, path) or path in self._prefixes[owner])

    def keep_only(self, owners: Iterable[int]) -> None:
        for owner in self.paths.keys() - set(owners):
            del self.paths[owner]
            self._prefixes.pop(owner, None)

    def __iter__(self) -> Iterator[Place]:
        return ((owner, path) for owner, paths in self.paths.items() for path in paths)


@dataclass
class Accesses:
    """What one payload read before writing it, and the scratch places that it changed.

    Attributes:
        values: What it left in those places, where that is plain data in a class of the user's.
    """

    reads: list[Place] = field(default_factory=list)
    writes: list[Place] = field(default_factory=list)
    values: list[tuple[int, Path, bytes]] = field(default_factory=list)

    def renumbered(self, number: Callable[[int], int | None]) -> "Accesses":
        """Leaves out the objects for which `number` gives None."""

        def renumber(places: list[Any]) -> list[Any]:
            new = {owner: number(owner) for owner in {place[0] for place in places}}
            return [(new[place[0]], *place[1:]) for place in places if new[place[0]] is not None]

        return Accesses(renumber(self.reads), renumber(self.writes), renumber(self.values))


class History:
    """The places that are dirty, and those that have been read, over all payloads so far.

    Attributes:
        values: The `Accesses.values` that have not been passed on.
    """

    def __init__(self) -> None:
        self.dirty, self.read = Places(), Places()
        self.values: list[tuple[int, Path, bytes]] = []

    def conflict(self, accesses: Accesses) -> str | None:
        """The name of a place that this payload shows to be no scratch."""
        found = [path for owner, path in accesses.reads if self.dirty.overlaps(owner, path)]
        found += [path for owner, path in accesses.writes if self.read.overlaps(owner, path)]
        return _name(found[0]) if found else None

    def add(self, accesses: Accesses) -> None:
        self.values += accesses.values
        for places, found in ((self.read, accesses.reads), (self.dirty, accesses.writes)):
            for place in found:
                places.add(*place)


def _name(path: Path) -> str:
    return str(path[0]) if path else "__dict__"


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and large.is_immutable(old) and old == new)


def _is_computed(key: Any) -> bool:
    """Says whether a key is not spelt out in the code that is setting it."""
    frame: Any = sys._getframe()
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    constants = [
        c for part in frame.f_code.co_consts for c in (part if type(part) is tuple else [part])
    ]
    return not isinstance(key, str) or key not in constants


class Tracker:
    """Logs the accesses of one run of a source. Only one is active in a process.

    Args:
        lasting: Names of attributes that are never scratch.
        is_payload: Whether the code that is running, between `begin` and `end`, is payload.
        on_dirty_read: Called with the name of a dirty place that is being read.
        keeps_values: Whether `Accesses.values` can reach the user's objects. If not, a key that
            the user's code computes is never scratch, since that dict is being filled.

    Attributes:
        logged: The attributes, by `_address`, of which another read in this payload tells nothing.
    """

    def __init__(
        self,
        lasting: frozenset[str],
        is_payload: Callable[[], bool] = lambda: True,
        on_dirty_read: Callable[[str], None] = lambda name: None,
        keeps_values: bool = True,
    ) -> None:
        global _active
        _active, self.history = self, History()
        self._lasting, self._is_payload, self._on_dirty_read = lasting, is_payload, on_dirty_read
        self._keeps_values = keeps_values
        self.owners: dict[int, Any] = {}
        self._is_open, self._shared = False, frozenset[int]()
        self._adopted: set[int] = set()
        self._objects: list[Any] = []
        self.logged: set[tuple[int, str]] = set()
        self._reads, self._written = Places(), Places()
        # To log a read takes time, so every later payload is taken to make these too.
        self._steady, self._steady_reads = set[tuple[int, str]](), Places()
        self._undo: dict[Place, tuple[dict[Any, Any], Any, Any]] = {}
        self._lent: list[tuple[dict[Any, Any], Any, dict[Any, Any], _LoggedDict]] = []

    def track(self, objects: list[Any]) -> bool:
        """Makes these the tracked objects. Returns whether that has changed any class."""
        if not self._adopted and are_same(objects, self._objects):
            return False
        count, self._objects = len(_hooked), objects
        with paused():
            kinds = {kind for kind in set(map(type, objects)) if _may_hook(kind)}
            owners = {id(v): v for v in objects if type(v) in kinds and _has_dict(v)}
        self.history.dirty.keep_only(self.owners.keys() - (self._adopted - owners.keys()))
        self._adopted, self._steady, self._steady_reads = set(), set(), Places()
        self.owners = owners | {n: self.owners[n] for n in self.history.dirty.paths}
        self.history.read.keep_only(self.owners)
        for kind in set(map(type, owners.values())):
            _hook(kind)
        return len(_hooked) > count

    def begin(self, shared: Iterable[int]) -> None:
        """`shared` has the `id` of each dict that can be reached in more than one way."""
        self._is_open, self._shared = True, frozenset(shared)
        self._reads, self._written, self.logged = Places(), Places(), self._steady.copy()

    @property
    def is_logging(self) -> bool:
        return self._is_open and self._is_payload()

    def note_read(self, owner: int, path: Path) -> None:
        is_logging = self.is_logging
        if not (self._is_open and self._written.covers(owner, path)):
            if self.history.dirty.overlaps(owner, path):
                self._on_dirty_read(_name(path))
            (self._reads if is_logging else self.history.read).add(owner, path)

    def note_logged(self, key: tuple[int, str], owner: int, value: Any) -> None:
        """Comes after a payload's read of an attribute, which need not be logged again."""
        self.logged.add(key)
        if not isinstance(value, dict) and not self._written.covers(owner, path := key[1:]):
            self._steady.add(key)
            if self._reads.covers(owner, path):  # A method is not.
                self._steady_reads.add(owner, path)

    def note_write(self, owner: int, path: Path, container: dict[Any, Any], key: Any) -> None:
        """Comes before the write."""
        for spared in (self.logged, self._steady):
            spared.discard((_address(self.owners.get(owner)), path[0]))
        is_filled = len(path) > 1 and not self._keeps_values and self._is_users(owner)
        if (
            self.is_logging
            and path[0] not in self._lasting
            and not (is_filled and _is_computed(key))
        ):
            if not self._written.covers(owner, path):
                self._undo[owner, path] = container, key, dict.get(container, key, MISSING)
            self._written.add(owner, path)

    def _is_users(self, owner: int) -> bool:
        kind: Any = type(self.owners[owner])
        return is_plain(kind)

    def handed_out(self, owner: int, path: Path, container: dict[Any, Any], key: Any) -> Any:
        """Logs a read. For a dict, returns one that logs the use of its keys instead."""
        value = dict.get(container, key, MISSING)
        is_own = self._is_open and self._written.covers(owner, path)
        if type(value) in _DICTS and len(value) < large.LONG and self.is_logging and not is_own:
            is_dirty = self.history.dirty.covers(owner, path)
            if id(value) not in self._shared and path[0] not in self._lasting and not is_dirty:
                logged = _LoggedDict(value, self, owner, path)
                self._lent.append((container, key, value, logged))
                dict.__setitem__(container, key, logged)
                return logged
        if not (isinstance(value, _LoggedDict) and self._is_open):
            self.note_read(owner, path)
        return value

    def end(self) -> Accesses:
        """Undoes the writes to scratch places. Any other write stays."""
        if not self._is_open:
            return Accesses()
        self._is_open, undo, self._undo = False, self._undo, {}
        self.logged.clear()
        changed = {
            place: entry
            for place, entry in undo.items()
            if not _is_same(entry[2], dict.get(entry[0], entry[1], MISSING))
        }
        was_read = (self._reads.overlaps, self._steady_reads.overlaps, self.history.read.overlaps)
        lasting = {place for place in changed if any(test(*place) for test in was_read)}
        # What is set beside something that is set up on first use is taken to be part of that.
        unset = (None, False, MISSING)
        is_set_up = {place[0] for place in lasting if any(changed[place][2] is v for v in unset)}
        scratch = [place for place in changed if place not in lasting and place[0] not in is_set_up]
        # The user's object has the last value that was sent, which may not be this copy's.
        rewritten = [p for p in undo if p not in changed and not any(t(*p) for t in was_read)]
        values = []
        for owner, path in (*scratch, *rewritten) if self._keeps_values else ():
            container, key, old = undo[owner, path]
            if self._is_users(owner) and (data := tables.plain_pickle(dict.get(container, key))):
                values.append((owner, path, data))
            elif self._is_users(owner) and len(path) > 1 and old is MISSING:
                lasting.add((owner, path))
        scratch = [place for place in scratch if place not in lasting]
        for place in reversed(scratch):
            container, key, old = changed[place]
            dict.pop(container, key) if old is MISSING else dict.__setitem__(container, key, old)
        while self._lent:
            container, key, original, logged = self._lent.pop()
            original.clear()
            original.update(dict.items(logged))
            if dict.get(container, key) is logged:
                dict.__setitem__(container, key, original)
        return Accesses([*self._reads, *self._steady_reads], scratch, values)


class _LoggedDict(DictStandIn, dict):
    """Stands in for a tracked object's dict during one payload."""

    def __init__(self, original: dict[Any, Any], tracker: Tracker, owner: int, path: Path) -> None:
        super().__init__(original)
        self._tracker, self._owner, self._path = tracker, owner, path
        self.default_factory = getattr(original, "default_factory", None)
        self.plain = type(original)

    def _path_to(self, key: Any) -> Path:
        return (*self._path, key) if type(key) in large.ATOMS else self._path

    def get(self, key: Any, default: Any = None) -> Any:
        if type(key) not in large.ATOMS:
            self._tracker.note_read(self._owner, self._path)
            return super().get(key, default)
        value = self._tracker.handed_out(self._owner, self._path_to(key), self, key)
        return value if super().__contains__(key) else default

    def __contains__(self, key: Any) -> bool:
        self._tracker.note_read(self._owner, self._path_to(key))
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        if not super().__contains__(key):
            self._tracker.note_read(self._owner, self._path_to(key))
            if self.default_factory is None:
                raise KeyError(key)
            self[key] = self.default_factory()
        return self.get(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) in large.ATOMS:
            self._tracker.note_write(self._owner, self._path_to(key), self, key)
        super().__setitem__(key, value)

    def update(self, *others: Any, **items: Any) -> None:
        for key, value in dict(*others, **items).items():
            self[key] = value


def _reading_all(name: str) -> None:
    def method(self: _LoggedDict, *args: Any, **kwargs: Any) -> Any:
        self._tracker.note_read(self._owner, self._path)
        return getattr(dict, name)(self, *args, **kwargs)

    setattr(_LoggedDict, name, method)


for _method in vars(dict).keys() - vars(_LoggedDict).keys() - vars(DictStandIn).keys():
    if callable(getattr(dict, _method)) and _method not in watched.NOT_READS:
        _reading_all(_method)
_reading_all("__len__")


def _may_hook(kind: type) -> bool:
    return is_heap_type(kind) and not issubclass(kind, type | watched.Watched)


def _has_dict(value: Any) -> bool:
    return type(getattr(value, "__dict__", None)) is dict


def _hook(kind: Any) -> None:
    if kind in _hooked:
        return
    _hooked[kind] = {name: vars(kind).get(name) for name in _HOOKS}
    read, write, delete = (_unhooked(getattr(kind, name)) for name in _HOOKS)

    def __getattribute__(self: Any, name: str) -> Any:
        tracker = _active
        is_new = tracker and (key := (_address(self), name)) not in tracker.logged
        if tracker and is_new and (owner := id(self)) in tracker.owners:
            if name == "__dict__":
                if sys._getframe(1).f_code.co_name not in ("__setattr__", "__getattr__"):
                    tracker.note_read(owner, ())
                return read(self, name)
            if name in (attributes := read(self, "__dict__")) or not _is_method(kind, name):
                tracker.handed_out(owner, (name,), attributes, name)
            if tracker.is_logging:
                tracker.note_logged(key, owner, attributes.get(name))
        return read(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if _active and (owner := id(self)) in _active.owners:
            _active.note_write(owner, (name,), read(self, "__dict__"), name)
        write(self, name, value)

    def __delattr__(self: Any, name: str) -> None:
        if _active and id(self) in _active.owners:
            _active.note_read(id(self), (name,))
        delete(self, name)

    hooks: Any = (__getattribute__, __setattr__, __delattr__)
    for hook, original in zip(hooks, (read, write, delete), strict=True):
        hook.__wrapped__, hook.is_hook = original, True
        type.__setattr__(kind, hook.__name__, hook)


def _unhooked(method: Any) -> Any:
    return method.__wrapped__ if getattr(method, "is_hook", False) else method


@functools.lru_cache(maxsize=4096)
def _is_method(kind: type, name: str) -> bool:
    return name == "__class__" or hasattr(type(inspect.getattr_static(kind, name, 0)), "__get__")


class paused:
    """For code of ours that reads or sets attributes."""

    def __enter__(self) -> None:
        global _active
        self._tracker, _active = _active, None

    def __exit__(self, *_: object) -> None:
        global _active
        _active = self._tracker


def adopt(value: Any) -> None:
    """Tracks an object that a payload has just made, in case the source keeps it."""
    if _active and _active._is_open:
        _active.owners[id(value)] = value
        _active._adopted.add(id(value))
        _hook(type(value))


def stop() -> None:
    """Ends all tracking, and puts the classes back."""
    global _active
    _active = None
    while _hooked:
        kind, originals = _hooked.popitem()
        for name, original in originals.items():
            type.__setattr__(kind, name, original) if original else type.__delattr__(kind, name)
