"""A walk that is brought up to date, for state that is fingerprinted in every iteration.

Each label of the walk keeps *probes* of all that was read for it. Only the labels whose probes fail
are walked again. If that leads to other code than before, all of the walk is done anew. So the
result is always what a new walk would give, whatever this process has walked before.
"""

import builtins
import collections
import copyreg
import heapq
import itertools
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._state import large, scratch
from tfthroughput._state.code import MISSING, Slot
from tfthroughput._state.kinds import is_dispatcher
from tfthroughput._state.probes import Probes, are_same
from tfthroughput._state.process import is_of_process
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import logger
from tfthroughput._util.usercode import is_library

_DATA = frozenset({list, dict, set, frozenset, collections.deque, np.ndarray})
# Roots of these types are walked last. Their size tends to vary, which renumbers all that follows.
_LATE = (list, dict, tuple)


@dataclass(slots=True)
class _Section:
    """What the walk found under one label.

    Attributes:
        key: Its name among the digests.
        top: The value that it starts from.
        slot: Where that was found, if it is a global's or a class's.
        start: The number of its first object.
        found: Its share of the walk's arrays, large arrays and random generators.
        links: The number of each object that it met again, by `id`.
        leads: The code, classes and the like that decide what else is walked, by their `id`.
        children: The sections of its top's attributes.
    """

    label: str
    key: str
    top: Any
    slot: Slot | None
    start: int
    probes: Probes = field(default_factory=Probes)
    objects: list[Any] = field(default_factory=list)
    found: tuple[list[Any], ...] = ()
    links: dict[int, int | None] = field(default_factory=dict)
    leads: dict[object, Any] = field(default_factory=dict)
    children: list[int] = field(default_factory=list)


def _slots_of(value: Any) -> list[Any]:
    return [getattr(value, name, MISSING) for name in copyreg._slotnames(type(value))]  # type: ignore[attr-defined]


class LiveWalk(Walk):
    """A walk of a worker's private copy, with `update`.

    It has a `Walk`'s digests, objects and lists of them, but not its functions or labels. An update
    makes new collections, so that those from before it stay as they were.
    """

    def __init__(self, roots: Mapping[str, object], **options: Any) -> None:
        self._sections: list[_Section] = []
        self._roots: dict[str, int] = {}
        self._slot_of: dict[int, Slot] = {}
        self._layout = self._probes = Probes()  # For what decides which labels there are.
        self._probed: set[int] = set()
        self._changing: set[int] = set()
        self._steady: Probes | None = None  # Those of all the other sections together.
        self._is_complete = False
        self._layout.add_facts(len, vars(builtins))
        if not self._layout.add_version(sys.modules):
            self._layout.add_facts(len, sys.modules)
        super().__init__(roots, digests=large.digests, **options)

    def _run(self) -> None:
        roots, self._waiting = self._waiting, collections.deque()
        self._late = [root for root in roots if type(root[1]) in _LATE]
        self._queue([root for root in roots if type(root[1]) not in _LATE])
        self._follow_named()
        super()._run()
        self._is_complete = True
        self._overridden.clear()
        self._gather()

    def _queue(self, roots: list[tuple[str, object]]) -> None:
        self._roots |= zip((label for label, _ in roots), itertools.count(len(self._sections)))
        self._waiting += roots

    def _follow_named(self) -> None:
        super()._follow_named()
        if not self._waiting:
            self._queue(self._late)
            self._late = []

    def _take_in(self, label: str, top: Any) -> None:
        key, index = label, len(self._sections)
        while key in self.digests:
            key += " "
        section = _Section(label, key, top, self._slot_of.get(index), len(self.objects))
        self._sections.append(section)
        first = len(self._sections) + len(self._waiting)
        self._walk_through(section)
        queued = range(first, len(self._sections) + len(self._waiting))
        section.children = [number for number in queued if number not in self._slot_of]

    def _walk_through(self, section: _Section) -> None:
        self._probes, self._leads, memos = section.probes, section.leads, len(self.memo_dicts)
        self.arrays, self.large_arrays, self.random_generators = section.found = [], [], []
        self.shared = set()
        if (slot := section.slot) and is_of_process(slot):
            self._probes.add_facts(Slot.get, slot)
        elif slot:
            namespace = slot.owner if isinstance(slot.owner, dict) else vars(slot.owner)
            self._probes.add_entry(namespace, slot.name, MISSING)
        self.digests[section.key] = large.atoms_digest(self._look_at(section.label, section.top))
        section.objects = self.objects[section.start :]
        section.links = {identity: self.numbers.get(identity) for identity in self.shared}
        kinds = (kind for kind in map(type, section.objects) if kind not in _DATA)
        self._leads |= ((("met", id(lead)), lead) for lead in (*kinds, *self.memo_dicts[memos:]))
        self._probes = self._layout

    def _gather(self) -> None:
        """Joins what the sections have found, and drops what only a first walk has a use for."""
        self.shared = {identity for section in self._sections for identity in section.links}
        self._lists = [
            [v for section in self._sections for v in section.found[n]] for n in range(3)
        ]
        self._tidy()

    def _tidy(self) -> None:
        self.arrays, self.large_arrays, self.random_generators = self._lists
        for spent in (self.functions, self.labels, self._by_name, self._in_libraries.modules):
            spent.clear()
        self._parts, self._top = [], None

    def probes(self) -> Probes:
        """Returns probes that hold for as long as an update would find nothing to walk again."""
        return Probes([self._layout, *(section.probes for section in self._sections)])

    def update(self, roots: Mapping[str, object]) -> bool:
        """Walks again from roots of the same names. Returns False if that takes a new walk."""
        try:
            with scratch.paused():
                if self._layout.hold() and self._revise(self._changed(roots)):
                    return True
        except Exception:  # A new walk meets it too, and says what it means.
            logger.debug("Could not update a walk", exc_info=True)
        self._sections, self._steady, self._probes = [], None, Probes()  # They refer back to it.
        return False

    def _changed(self, roots: Mapping[str, object]) -> dict[int, Any]:
        """Returns the present top of each section that may not be as it was, by its index."""
        sections, suspects = self._sections, self._changing
        if self._steady is None:
            self._steady = Probes(s.probes for n, s in enumerate(sections) if n not in suspects)
        tops = {}
        for index in suspects if self._steady.hold() else range(len(sections)):
            if not (section := sections[index]).probes.hold():
                tops[index] = section.slot.get() if section.slot else section.top
        for label, index in self._roots.items():
            if roots[label] is not sections[index].top:
                tops[index] = roots[label]
        return tops

    def _revise(self, tops: dict[int, Any]) -> bool:
        if not tops:
            return True
        self.digests, shared, has_moved = self.digests.copy(), self.shared, False
        waiting = sorted(tops)
        while waiting:
            index = heapq.heappop(waiting)
            old, top = self._sections[index], tops[index]
            if index not in self._changing:
                self._changing.add(index)
                self._steady = None
            if type(top) in large.ATOMS and type(old.top) in large.ATOMS and not old.slot:
                old.top, parts = top, self._look_at(old.label, top)
                self.digests[old.key] = large.atoms_digest(parts)
                continue
            if (type(top) in _LATE) != (type(old.top) in _LATE) and old.label in self._roots:
                return False
            if (new := self._walk_again(old, top)) is None:
                return False
            self._sections[index] = new
            for child, (_, value) in zip(new.children, self._waiting, strict=True):
                if value is not self._sections[child].top:
                    if child not in tops:
                        heapq.heappush(waiting, child)
                    tops[child] = value
            self._waiting.clear()
            for later in (
                self._sections[index + 1 :] if len(new.objects) != len(old.objects) else ()
            ):
                later.start += len(new.objects) - len(old.objects)
            has_moved |= new.links != old.links or not are_same(new.objects, old.objects)
            has_moved |= not all(map(are_same, new.found, old.found))
        if not has_moved:
            self.shared = shared
            self._tidy()
            return True
        self._gather()
        links = (link for section in self._sections for link in section.links.items())
        return all(self.numbers.get(identity) == number for identity, number in links)

    def _walk_again(self, old: _Section, top: Any) -> _Section | None:
        """Returns a section as it is now; None if it bears on other sections otherwise."""
        new = _Section(old.label, old.key, top, old.slot, old.start, children=old.children)
        later, memo_dicts = self.objects[old.start + len(old.objects) :], self.memo_dicts
        self.objects, self.numbers = self.objects[: old.start], self.numbers.copy()
        self.memo_dicts, seeds = memo_dicts.copy(), len(self._seeds)
        for value in old.objects:
            del self.numbers[id(value)]
        self._walk_through(new)
        self.memo_dicts = memo_dicts
        labels = [self._sections[child].label for child in old.children]
        if list(new.leads) != list(old.leads) or self._flags or len(self._seeds) != seeds:
            return None
        if labels != [label for label, _ in self._waiting]:
            return None
        for identity, number in new.links.items():  # A new walk has yet to meet the later objects.
            if number is not None and identity not in map(id, self.objects[number : number + 1]):
                return None
        if len(new.objects) != len(old.objects):
            self.numbers.update(zip(map(id, later), itertools.count(len(self.objects))))
        self.objects += later
        return new

    def _facts(self, read: Callable[[Any], Any], value: Any) -> Any:
        return self._probes.add_facts(read, value)

    def _facts_of_long(self, container: Any) -> tuple[int, object]:
        if self._depth == "outline" or large.version_of(container) is None:
            return super()._facts_of_long(container)
        if isinstance(container, dict):
            self._probes.add_version(container)
        else:
            self._probes.add_facts(large.version_of, container)
        return self._long_container(container)

    def _parts_of(self, read: Callable[[Any], Any], value: Any) -> Any:
        return self._probes.add_parts(read, value)

    def _has_read(self, read: Callable[[Any], object], value: Any) -> None:
        self._probes.add_parts(read, value)

    def _will_read(self, value: Any) -> None:
        probes = self._probes
        if isinstance(value, np.ndarray):  # Of objects. The list keeps them alive.
            probes.add_facts(lambda pair: pair[0].tobytes(), (value, value.tolist()))
            return
        if isinstance(value, dict):
            probes.add_items(dict.keys(value), dict.values(value))
        if type(value) is not dict:
            # Asking for the attributes may make the dict, which is then one of the references.
            has_dict = type(value).__dictoffset__ and isinstance(vars(value), dict)
            if has_dict and (attributes := vars(value)) is not value:
                probes.add_items(dict.keys(attributes), dict.values(attributes))
            probes.add_references(value)
            if copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
                probes.add_parts(_slots_of, value)

    def _will_read_random(self, generator: Any) -> None:
        self._facts(seeding.quick_digest, generator)

    def _probe_names(self, namespace: Any, owner: object) -> None:
        if id(owner) not in self._probed and not self._is_complete:
            self._probed.add(id(owner))
            self._layout.add_items(namespace.keys())

    def _slot(self, owner: Any, name: str, label: str) -> None:
        count = len(self._waiting)
        super()._slot(owner, name, label)
        if len(self._waiting) > count:
            self._slot_of[len(self._sections) + count] = Slot(owner, name)

    def _code(self, value: Any) -> None:
        lead = value.__code__ if isinstance(value, types.FunctionType) else value
        self._leads["code", id(lead)] = lead
        if isinstance(value, types.FunctionType):
            self._will_read(value)
            for cell in value.__closure__ or ():
                self._probes.add_references(cell)
            if is_dispatcher(value):
                self._probes.add_items((registry := vars(value)["registry"]), registry.values())
        elif isinstance(value, types.ModuleType) and not is_library(value.__name__):
            self._probe_names(vars(value), vars(value))
        super()._code(value)

    def _follow(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._leads["follow", id(code), id(namespace)] = code, namespace
        self._probe_names(namespace, namespace)
        super()._follow(code, namespace)

    def _class(self, kind: type, is_called: bool) -> None:
        if not issubclass(kind, type):  # A metaclass comes with its class.
            self._leads["class", id(kind), is_called] = kind
        if not self._is_complete:
            super()._class(kind, is_called)
            for base in kind.__mro__ if id(kind) not in self._probed else ():
                if not is_library(base.__module__):
                    self._probe_names(vars(base), base)
                    self._layout.add_references(base)  # Its parents are among them.
            self._probed.add(id(kind))

    def _set_aside(self, name: str, model: Any) -> None:
        self._leads["model", id(model), name] = model
        if not self._is_complete:
            super()._set_aside(name, model)


class LiveWalks:
    """The latest walk from each set of roots, all with these options of `Walk`'s."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._latest: dict[tuple[str, ...], LiveWalk] = {}

    def walk(self, roots: Mapping[str, object], depth: str = "all") -> LiveWalk:
        """Returns the state as it is now. It may be the walk that an earlier call returned."""
        walk = self._latest.pop(key := (depth, *roots), None)
        if walk is None or not walk.update(roots):
            walk = LiveWalk(roots, depth=depth, **self._options)
        self._latest[key] = walk
        return walk
