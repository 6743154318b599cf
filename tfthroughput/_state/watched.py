"""Forms of long containers that spare a worker from reading all of them for each fingerprint.

One with mutable items is *watched*: only the items that are read from it are checked. A list or a
set of immutable items is *counted*: it is unchanged while none of its methods has written to it.
"""

import collections
from collections.abc import Callable
from typing import Any, ClassVar

from tfthroughput._core.stand_ins import DictStandIn, StandIn
from tfthroughput._state import large

EVERYTHING = Ellipsis
_SAMPLES, _SHORTEST_COUNTED = 16, 100_000  # The addresses in a shorter list are quick to hash.


class Watched(StandIn):
    """A container that tells `on_read` which item is about to be handed out."""

    on_read: ClassVar[Callable[[Any, Any], None] | None] = None
    is_table = False  # See `tables`. A walk never looks inside one.
    is_changed = False
    kinds: tuple[type, ...] = ()  # The user's classes among a table's items.

    def peek(self, key: Any) -> Any:
        """What `key` stands for now, without counting as a read."""
        if key is EVERYTHING:
            return list(dict.items(self) if isinstance(self, dict) else self.plain.__iter__(self))
        try:
            if isinstance(self, dict):  # A defaultdict must not grow by being looked at.
                return [dict.get(self, key)] if dict.__contains__(self, key) else []
            return [self.plain.__getitem__(self, key)]
        except (LookupError, TypeError):
            return []


class WatchedList(Watched, list):
    plain = list

    def __radd__(self, other: object) -> Any:
        """Only tells of the read. A result from here would keep `+=` from working in place."""
        iter(self)
        return NotImplemented


class WatchedDict(Watched, DictStandIn, dict):
    plain: Any = dict


class WatchedDefaultDict(WatchedDict, collections.defaultdict):
    plain = collections.defaultdict


class Counted(StandIn):
    """A container whose `version` changes when it is written to."""

    __slots__ = ()
    writes: int

    def __repr__(self) -> str:
        return repr(self.plain(self))


class CountedList(Counted, list):
    __slots__ = ("writes",)
    plain = list

    @property
    def version(self) -> object:
        """`heapq` writes past a list's methods, which shows in its length or in its first item."""
        sample = self[:: 1 + len(self) // _SAMPLES]
        return self.writes, len(self), *map(object.__hash__, sample)  # `id` calls the audit hook.


class CountedSet(Counted, set):
    __slots__ = ("writes",)
    plain = set

    @property
    def version(self) -> object:
        return self.writes, len(self)


def note_write(container: Any) -> None:
    """Counts a write that was made with the methods of `list` or `set` themselves."""
    if isinstance(container, CountedList | CountedSet):
        container.writes += 1


def _count(kind: type[Counted], name: str) -> None:
    method = getattr(kind.plain, name)

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.writes += 1
        return method(self, *args, **kwargs)

    setattr(kind, name, counted)


for _counted, _fixed in ((CountedList, tuple), (CountedSet, frozenset)):
    for _name in vars(_counted.plain).keys() - {*vars(_fixed), "__init__", "__reversed__", "copy"}:
        if not _name.startswith(("__sizeof", "__class")):
            _count(_counted, _name)


def as_table(container: Any, kinds: tuple[type, ...]) -> Any:
    """Returns a very long container of plain data in the form that is cheapest to check."""
    table: Any = container
    if is_worth_watching(container):
        table = WatchedList(container) if type(container) is list else WatchedDict(container)
        if hasattr(container, "default_factory"):
            table = WatchedDefaultDict(container.default_factory, container)
        table.is_table, table.kinds = True, kinds
    elif type(container) is set or (type(container) is list and len(container) > _SHORTEST_COUNTED):
        table = CountedList(container) if type(container) is list else CountedSet(container)
        table.writes = 0
    return table


def _watch(kind: type[Watched], name: str, by_key: bool) -> None:
    method = getattr(kind.plain, name)

    def watched(self: Watched, *args: Any, **kwargs: Any) -> Any:
        if Watched.on_read is not None:
            Watched.on_read(self, args[0] if by_key else EVERYTHING)
        return method(self, *args, **kwargs)

    setattr(kind, name, watched)


NOT_READS = {"__len__", "__new__", "__init__", "__getattribute__", "__class_getitem__"}
for _kind in (WatchedList, WatchedDict):
    _keyed = {"__getitem__", "get"} | ({"__contains__"} if _kind is WatchedDict else set())
    for _name, _member in vars(_kind.plain).items():
        is_ours = _kind is WatchedDict and _name in vars(DictStandIn)
        if callable(_member) and _name not in NOT_READS and not is_ours:
            _watch(_kind, _name, _name in _keyed)


def is_worth_watching(value: Any) -> bool:
    """Tells whether a list or a dict is long, and cannot be checked quickly as a whole."""
    if type(value) not in (list, dict, collections.defaultdict) or len(value) < large.LONG:
        return False
    has_no_version = type(value) is not list and not large.has_dict_versions()
    return (has_no_version and len(value) >= 10 * large.LONG) or not large.all_immutable(value)
