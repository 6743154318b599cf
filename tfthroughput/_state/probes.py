"""Tells, at C speed, that some objects are still as they were when they were read."""

import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfthroughput._state import large

_EDGE = (object(),)  # Stands between two objects' contents, so that none can move unseen.
_flattened = itertools.chain.from_iterable
_call = functools.partial.__call__


def are_same(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    """Tells whether two sequences hold the very same objects."""
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def _is_alike(old: Any, twin: Any, new: Any) -> bool:
    """Tells whether `new` has the parts that `old` has. What `twin` does not share is temporary."""
    if old is new:
        return True
    if not (kind := type(old)) is type(new) is type(twin):
        return False
    if kind in (float, complex, slice, range):
        return repr(old) == repr(new)
    if kind in large.ATOMS:
        return bool(old == new)
    if old is twin or kind not in (tuple, list, dict):
        return False
    if kind is dict:
        old, twin, new = ([*mapping, *mapping.values()] for mapping in (old, twin, new))
    return len(old) == len(twin) == len(new) and all(map(_is_alike, old, twin, new))


class Probes:
    """Ways to read some state again, each with what it gave at first.

    They keep alive all that they have seen, so that an equal address means the same object.
    """

    __slots__ = ("_facts", "_getters", "_got", "_held", "_holders", "_parts", "_viewed", "_views")

    def __init__(self, others: Iterable["Probes"] = ()) -> None:
        self._views: list[Iterable[Any]] = []
        self._viewed: list[Any] = []
        self._holders: list[Any] = []
        self._held: list[Any] = []
        self._getters: list[functools.partial[Any]] = []
        self._got: list[Any] = []
        self._facts: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._parts: list[tuple[Callable[[Any], Any], Any, Any, Any]] = []
        for other in others:
            for name in self.__slots__:
                getattr(self, name).extend(getattr(other, name))

    def add_items(self, *views: Iterable[Any]) -> None:
        """Probes the items of live views, such as a dict's keys."""
        self._views += (*views, _EDGE)
        self._viewed += itertools.chain(*views, _EDGE)

    def add_references(self, value: Any) -> None:
        """Probes all that an object refers to directly."""
        self._holders += (value, _EDGE)
        self._held += gc.get_referents(value, _EDGE)

    def add_entry(self, mapping: Any, key: str, default: object) -> None:
        """Probes which object a key stands for."""
        self._getters.append(getter := functools.partial(mapping.get, key, default))
        self._got.append(getter())

    def add_facts(self, read: Callable[[Any], Any], value: Any) -> Any:
        """Probes `read(value)`, which must be plain data, and returns it."""
        self._facts.append((read, value, facts := read(value)))
        return facts

    def add_version(self, mapping: dict[Any, Any]) -> bool:
        """Probes whether a dict has been written to. Returns whether this Python can tell."""
        if can_tell := large.has_dict_versions():
            tag = large.version_tag(mapping)
            self.add_facts(lambda _: tag.value, mapping)
        return can_tell

    def add_parts(self, read: Callable[[Any], Any], value: Any) -> Any:
        """Probes `read(value)`, which may wrap objects in new containers, and returns it."""
        self._parts.append((read, value, parts := read(value), read(value)))
        return parts

    def hold(self) -> bool:
        """Tells whether all is as it was. It raises what a `read` raises."""
        if self._getters and not are_same(list(map(_call, self._getters)), self._got):
            return False
        if self._views and not are_same(list(_flattened(self._views)), self._viewed):
            return False
        if self._holders and not are_same(gc.get_referents(*self._holders), self._held):
            return False
        for read, value, facts in self._facts:
            if read(value) != facts:
                return False
        for read, value, parts, twin in self._parts:
            is_tuple = type(new := read(value)) is type(parts) is tuple
            if not ((is_tuple and are_same(new, parts)) or _is_alike(parts, twin, new)):
                return False
        return True
