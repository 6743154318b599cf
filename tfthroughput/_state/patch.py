"""Patches: changes to a source's state, in a form that another process can make to its own copy.

Both processes number the source's objects alike, so a patch refers to those by number and holds
only what is new. New objects get numbers too, and later changes to them are made in place.
"""

import contextlib
import functools
import io
import itertools
import math
import pickle
import secrets
import time
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._state import large, parts, restart, scratch, watched
from tfthroughput._state.code import HEAP_TYPE
from tfthroughput._state.code_walk import CODE
from tfthroughput._state.division import parts_of
from tfthroughput._state.generators import reduce_flow_index
from tfthroughput._state.kinds import is_sealed_iterator
from tfthroughput._state.parts import Part
from tfthroughput._state.pickling import SourcePickler, Uncopyable, is_at_home, view_of
from tfthroughput._state.snapshot import Loaded
from tfthroughput._state.walk import Uncheckable, Walk

Key = tuple[int, bool]  # An object's number, and whether its attributes are meant.
Changes = list[tuple[Key, Any]]
_MOST_CHEAP_PARTS = 200


class Patch(NamedTuple):
    """Changes to a source.

    Attributes:
        changes: As they are if they hold only numbers and text, or else pickled.
        numbers: For the new objects in them.
    """

    changes: Changes | bytes
    numbers: range = range(0)


@dataclass
class Budget:
    """Holds some work to a share of the time, after a first `credit_s` of it."""

    share: float
    credit_s: float
    due: float = -math.inf

    def allows(self, cost_s: float) -> bool:
        return cost_s <= self.credit_s and time.monotonic() >= self.due + cost_s / self.share

    def spend(self, cost_s: float) -> None:
        earliest = time.monotonic() - self.credit_s / self.share
        self.due = max(self.due, earliest) + cost_s / self.share


class Share(NamedTuple):
    """Some of a copy's objects, with the number of each of the copy's by its `id`."""

    objects: list[Any]
    numbers: dict[int, int]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps our own reads of the source's objects out of the guards' logs."""
    listener, watched.Watched.on_read = watched.Watched.on_read, None
    try:
        with scratch.paused():
            yield
    finally:
        watched.Watched.on_read = listener


def mutable_in(values: Iterable[Any]) -> Iterator[Any]:
    """Yields the mutable objects among some values, and in the tuples among them."""
    for value in () if large.all_atoms(values) else values:
        if isinstance(value, tuple | frozenset):
            yield from mutable_in(value)
        elif not large.is_immutable(value) and not isinstance(value, (*CODE, np.generic)):
            yield value


def memory_behind(value: Any) -> list[np.ndarray]:
    """Returns the array that a write to this one shows in, if it is a view of only some of that."""
    root = large.root_array(value) if type(value) is np.ndarray else None
    return [root] if type(root) is np.ndarray and root.nbytes != value.nbytes else []


def views_by_root(values: Iterable[Any]) -> dict[int, list[np.ndarray]]:
    """Returns the arrays among some values, by the `id` of the array that owns their memory."""
    views: dict[int, list[np.ndarray]] = {}
    for array in (value for value in values if isinstance(value, np.ndarray) and value.size):
        views.setdefault(id(large.root_array(array)), []).append(array)
    return views


class _Pickler(SourcePickler):
    """Refers to what the other process has, and undoes what was done to a worker's copy."""

    def __init__(self, file: Any, ledger: "Ledger", restarts_generators: bool) -> None:
        super().__init__(file)
        self._number_of, self._restarts_generators = ledger.number_of, restarts_generators
        self._arrays = ledger.arrays
        self.context = list(ledger.objects.values()) if restarts_generators else []

    def persistent_id(self, value: Any) -> Any:
        return self._number_of(value)

    def reducer_override(self, value: Any) -> Any:
        is_shared = any(value is generator for generator in seeding.SHARED)
        if not is_shared and (carried := seeding.reduce_carried(value)):
            return carried
        is_generator = isinstance(value, types.GeneratorType) and not reduce_flow_index(value)
        if is_generator and self._restarts_generators and (state := restart.state_of(value)):
            return restart.restarted, state  # `Ledger.opened` gives it the user's functions.
        is_new_class = isinstance(value, type) and value.__flags__ & HEAP_TYPE
        if (is_new_class or isinstance(value, types.FunctionType)) and not is_at_home(value):
            raise Uncopyable("a new function or class")
        recipe = super().reducer_override(value)
        if isinstance(recipe, tuple) and recipe[0] is view_of:  # It would mark the user's array.
            root, shape, dtype, *place = recipe[1]
            return np.ndarray, (shape, dtype, self._arrays.get(id(root), root), *place)
        return recipe


class Ledger:
    """One process's numbered objects, and the parts that they consist of.

    The objects that a copy makes are numbered on from those that it was loaded with. Those that
    the user puts into the source get numbers below 0.

    Args:
        table_fingerprint: Shows whether one of the source's tables has changed.
        is_copy: Whether this is a worker's side.
        share: The objects to look at, if other processes look at the rest.

    Attributes:
        hot: The parts that are looked at every time, because the source is known to change them.
        arrays: For the `id` of each array that owns memory, the part's array over that memory.
    """

    def __init__(
        self,
        loaded: Loaded,
        table_fingerprint: Callable[[Any], Any],
        is_copy: bool,
        share: Share | None = None,
    ) -> None:
        self._share, self._views = share, views_by_root(share.objects if share else ())
        roots = [large.root_array(views[0]) for views in self._views.values()]
        values = [*roots, *share.objects] if share else [*loaded.objects, *loaded.slots]
        self._numbers = share.numbers if share else {id(v): n for n, v in enumerate(values)}
        numbered = {self._numbers[id(v)]: v for v in values if id(v) in self._numbers}
        self.objects: dict[int, Any] = dict(sorted(numbered.items()))
        self.parts: dict[Key, Part] = {}
        self.hot: dict[Key, Part] = {}
        self.arrays: dict[int, np.ndarray] = {}
        self._cheap: dict[Key, Part] = {}
        self._cells: set[int] = set()
        self._versions: dict[Key, object] = {}
        self._loaded_count, self._is_copy = len(loaded.objects) + len(loaded.slots), is_copy
        self._next_number = self._loaded_count if is_copy else -1
        self._next_number += secrets.randbits(64) << 32 if share else 0  # Unlike any other share's.
        for number, value in self.objects.items():
            if number >= len(loaded.objects):
                self._add(number, [parts.Variable(value)])
            elif number in loaded.table_numbers:
                self._add(number, [parts.Table(value, table_fingerprint)])
            else:
                self._add(number, parts_of(value, is_shared=True))
        self._open = {id(part.value): number for (number, _), part in self.parts.items()}
        arrays = (n for (n, _), part in self.parts.items() if isinstance(part, parts.Array))
        self._open |= {id(self.objects[number]): number for number in arrays}  # Tensors too.
        self.roots = list(mutable_in(list(loaded.source.roots.values())))
        held = (value for part in list(self.parts.values()) for value in mutable_in(part.held()))
        for value in itertools.chain(self.roots, held):
            if (at := self._numbers.get(id(value))) in self.objects and not self.parts_at(at):
                self._add(at, self._sealed(value))

    def _add(self, number: int, found: list[Part]) -> None:
        for part in found:
            if isinstance(part, parts.Array):  # One part serves all the views of some memory.
                root = large.root_array(part.value)
                if self.arrays.setdefault(id(root), part.value) is not part.value:
                    continue
                if views := self._views.get(id(root)):  # Other shares may have the rest.
                    part = parts.Array(part.value, views)
            if isinstance(part, parts.Attributes) and isinstance(part.value, types.FunctionType):
                part.claim_cells(self._cells)
            key = number, isinstance(part, parts.Attributes)
            self.parts[key] = part
            is_container = type(part) in (parts.Mapping, parts.Sequence, parts.Set)
            if is_container and len(part.seen) >= large.LONG:
                self._versions[key] = large.version_of(part.value)
            if part.is_cheap and len(self._cheap) < _MOST_CHEAP_PARTS:
                self._cheap[key] = part

    def _sealed(self, value: Any) -> list[Part]:
        if type(value) is np.ndarray or isinstance(value, np.random.Generator | types.MethodType):
            return []  # Its state is that of another part.
        return [parts.Sealed(value, self._fingerprint)]

    def _fingerprint(self, value: Any) -> bytes | None:
        options: Any = {"digests": large.digests, "stop_at": self._open, "follows_code": False}
        try:
            return Walk({"": value}, reads_random=not self._share, **options).digest
        except Uncheckable:
            return None

    def parts_at(self, number: int) -> list[Part]:
        return [self.parts[key] for key in ((number, False), (number, True)) if key in self.parts]

    def is_made_by_copy(self, number: int) -> bool:
        return number >= self._loaded_count

    def number_of(self, value: Any) -> int | None:
        """Returns the number that a patch may use. What a copy made goes when it is replaced."""
        number = self._numbers.get(id(value))
        if number is not None and (number, False) not in self.parts and is_sealed_iterator(value):
            return None  # It is inside another iterator, and moves with that.
        is_lasting = number is None or self._is_copy or not self.is_made_by_copy(number)
        return number if is_lasting else None

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            value = self.objects.pop(number, None)
            self._numbers.pop(id(value), None)
            if type(value) is np.ndarray and (number, False) in self.parts:
                self.arrays.pop(id(large.root_array(value)), None)
            for found in (self.parts, self.hot, self._cheap, self._versions):
                found.pop((number, False), None)
                found.pop((number, True), None)

    def look(self, budgets: tuple[Budget, Budget] | None, use: Callable[[Changes], None]) -> bool:
        """Calls `use` with the changes that it finds. Returns whether it looked at every part.

        Args:
            budgets: For looks at every part, and at the cheap ones. None to spare no time.
        """
        now = time.monotonic()
        budget = next((one for one in budgets or () if now >= one.due), None)
        is_whole = budgets is None or budget is budgets[0]
        started_s = time.thread_time() if budget else 0.0
        if is_whole:
            found = [(k, p.diff()) for k, p in self.parts.items() if self._may_differ(k, p)]
        else:
            chosen = self._cheap | self.hot if budget else self.hot
            found = [(key, part.quick_diff()) for key, part in chosen.items()]
        if changes := [entry for entry in found if entry[1] is not None]:
            use(changes)
        if budget:
            budget.spend(time.thread_time() - started_s)
        return is_whole

    def _may_differ(self, key: Key, part: Part) -> bool:
        """Says no for a random generator, and for a long container that nothing has written to."""
        if (version := self._versions.get(key)) is not None:
            if large.version_of(part.value) == version:
                return False
            del self._versions[key]
        return not isinstance(part, parts.RandomState)

    def _new_in(self, values: Iterable[Any]) -> list[Any]:
        """Returns the objects without a number among some values, and in what those hold."""
        found: dict[int, Any] = {}
        waiting = list(mutable_in(values))
        for value in waiting:
            if id(value) not in found and self.number_of(value) is None:
                found[id(value)] = value
                for part in parts_of(value, is_shared=False):
                    waiting += mutable_in(part.held())
                waiting += [root for root in memory_behind(value) if id(root) not in self.arrays]
        return list(found.values())

    def _number(self, numbers: range, values: list[Any]) -> None:
        for number, value in zip(numbers, values, strict=True):
            self.forget([self._numbers[id(value)]] if id(value) in self._numbers else [])
            self.objects[number], self._numbers[id(value)] = value, number
            self._add(number, parts_of(value, is_shared=False) or self._sealed(value))

    def pickled(self, value: Any, restarts_generators: bool = False) -> bytes:
        """Raises `Uncopyable`."""
        try:
            _Pickler(file := io.BytesIO(), self, restarts_generators).dump(value)
        except Uncopyable:
            raise
        except Exception as error:  # Pickling runs the user's code.
            raise Uncopyable("what cannot be copied") from error
        return file.getvalue()

    def patch(self, changes: Changes, restarts_generators: bool = False) -> Patch:
        """Packs changes for the other process. Raises `Uncopyable`."""
        values = [v for key, change in changes for v in self.parts[key].values_in(change)]
        if large.all_atoms(values):
            return Patch(changes)
        plain = [(k, c) for k, c in changes if not isinstance(self.parts[k], parts.Table)]
        new = self._new_in([v for key, c in plain for v in self.parts[key].values_in(c)])
        data = self.pickled((changes, new), restarts_generators)
        step = 1 if self._is_copy else -1
        numbers = range(self._next_number, self._next_number + step * len(new), step)
        self._next_number = numbers.stop
        self._number(numbers, new)
        return Patch(data, numbers)

    def opened(self, patch: Patch, functions: Iterable[types.FunctionType] = ()) -> Changes:
        """Unpacks the other process's patch. Raises `Uncopyable`.

        Args:
            functions: The user's, of which a generator in the patch is a call.
        """
        if not isinstance(patch.changes, bytes):
            return patch.changes
        changes, new = _unpickled(patch.changes, self.objects, functions)
        self._number(patch.numbers, new)
        return changes

    def try_to_open(self, patches: list[Patch], functions: Iterable[types.FunctionType]) -> None:
        """Raises `Uncopyable` if opening these in turn would. It changes nothing."""
        objects = dict(self.objects)
        for data, numbers in patches:
            if isinstance(data, bytes):
                objects.update(zip(numbers, _unpickled(data, objects, functions)[1], strict=True))


def _unpickled(
    data: bytes, objects: dict[int, Any], functions: Iterable[types.FunctionType]
) -> tuple[Changes, list[Any]]:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.objects, unpickler.functions = objects, functions
    try:
        return unpickler.load()
    except Uncopyable:
        raise
    except Exception as error:  # Unpickling runs the user's code.
        raise Uncopyable(f"what an epoch changes cannot be copied ({error!r})") from None


class _Unpickler(pickle.Unpickler):
    objects: dict[int, Any]
    functions: Iterable[types.FunctionType]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self.functions) if found is restart.restarted else found

    def persistent_load(self, number: int) -> Any:
        return self.objects[number]
