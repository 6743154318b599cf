"""The state graph: walks everything that some code can reach, and digests it alike in any process.

The walk follows containers, attributes, closures, classes, memos, the user's modules and file
offsets. It stops at locks, loggers, progress bars and the standard streams, which no batch depends
on, and at the modules of `libraries`, whose state the replay audit sees. Anything else that it
cannot look into is an `Uncheckable`, which names it.
"""

import collections
import copyreg
import enum
import functools
import gc
import inspect
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_128_digest

from tfthroughput._core.seeding import SHARED, children_of, is_generator, random_state, state_digest
from tfthroughput._rewrite.calls import ANY_ATTRIBUTE, ANY_ENTRY
from tfthroughput._state import flags, handles, large, memos, opaque, scratch, tables, watched
from tfthroughput._state.arrays import ArrayReader, arrow_data
from tfthroughput._state.code import (
    MISSING,
    is_plain,
    loads_by_index,
    pickles_as_usual,
)
from tfthroughput._state.code_walk import CODE, CodeWalk
from tfthroughput._state.itertools_state import reduce_itertool
from tfthroughput._state.kinds import (
    LeftBehind,
    function_of,
    is_cpu_tensor,
    is_image_iterator,
    is_rereadable,
    is_trainable,
    package_of,
)
from tfthroughput._state.texts import Texts
from tfthroughput._util import libraries
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_library

warnings.filterwarnings("ignore", "Pickle, copy, and deepcopy support", DeprecationWarning)
T = TypeVar("T")
_LONG_TEXT = 4096
_COPY_GENERATORS = libraries.packages(lambda row: row.copies_generators)
_CONTAINERS = (list, dict, set, frozenset, collections.deque)


class Uncheckable(Exception):
    """Something reachable has state that cannot be read."""


class Walk(CodeWalk):
    """One walk from some roots.

    Args:
        roots: The values to start from, by the names that the user knows them by.
        digests: Makes repeated walks cheap. It marks arrays, so it is for private copies only.
        names: Attribute names that the calling code mentions; methods are followed by name.
        ignored: Attributes to leave out.
        memo_names: Dicts of these names are listed in `memo_dicts`, and not looked into.
        lasting: For rewritten generators, the variables that last across a `yield`.
        depth: `"all"`; `"sample"` to read only pieces of large arrays; `"outline"` to find what
            is there and skip long containers.
        opens_watched: Whether to look inside watched containers.
        follows_code: Whether to go on to globals and class attributes.
        follows_overridden: Whether to take in methods that a subclass hides and nothing calls.
        reads_environment: Whether the environment variables that the user's code names count, and
            the working folder if it changes that.
        reads_random: Whether the state of `random_generators` counts. One that is inside a long
            container is not among them, and always does.
        sees_handles: Whether a handle without a position differs from None, or from no attribute.
        finds_tables: Whether to leave tables of plain data to `tables`. The default is to, unless
            there are `digests`.
        finds_patches: Whether to take in the functions that the script has put into libraries,
            and what only a text names.
        stop_at: Objects not to look into, as a number for each `id`.

    Attributes:
        digests: A digest for each root, each attribute of a root, and each slot.
        objects: The mutable objects met, in an order that equal states share.
        memos: The `functools` memos among them.
        tables: Those tables, each with its fingerprint.
        shared: The `id` of each of them that was met more than once, and of each stop that was met.
        unused: By `id`, the models in attributes that no code names, with those names.
        labels: For the `id` of each of them, the name under which it was found, if any.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        digests: large.Digests | None = None,
        names: Iterable[str] = (),
        ignored: frozenset[str] = frozenset(),
        memo_names: frozenset[str] = frozenset(),
        lasting: Mapping[tuple[str, int], frozenset[str]] | None = None,
        depth: str = "all",
        opens_watched: bool = True,
        follows_code: bool = True,
        follows_overridden: bool = False,
        reads_environment: bool = True,
        reads_random: bool = True,
        sees_handles: bool = True,
        finds_tables: bool | None = None,
        finds_patches: bool = False,
        stop_at: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(roots, names, follows_code, follows_overridden, reads_environment)
        self._opens_watched = opens_watched
        self._reads_random = reads_random
        self._kept, self._ignored, self._lasting = digests, ignored, lasting or {}
        self._depth, self._finds_patches = depth, finds_patches
        self._texts = Texts() if finds_patches and follows_code else None
        self._reader = ArrayReader(digests, depth)
        self.memos: list[Any] = []
        self._memo_names, self.memo_dicts = memo_names, list[dict[Any, Any]]()
        self.digests: dict[str, bytes] = {}
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        finds_tables = digests is None if finds_tables is None else finds_tables
        self._finds_tables = finds_tables and depth != "outline"
        self.tables: list[tuple[Any, bytes]] = []
        self.shared: set[int] = set()
        self._flags: list[Any] = []
        self.unused: dict[int, list[tuple[str, str, Any]]] = {}
        self.labels: dict[int, str] = {}
        self._stop_at, self._sees_handles = stop_at or {}, sees_handles
        self.random_generators: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.large_arrays: list[np.ndarray] = []
        self.indexables: set[str] = set()
        self._long, self._seeds = 0, set[int]()
        with scratch.paused():
            self._run()

    @property
    def digest(self) -> bytes:
        return xxh3_128_digest(b"".join(self.digests.values()))

    def _run(self) -> None:
        while self._waiting:
            self._take_in(*self._waiting.popleft())
            if not self._waiting:
                self._follow_named()
            if self._finds_patches and not self._waiting:
                self._follow_patches()
            if self._texts and not self._waiting:
                self._follow_texts(self._texts)
            if self.unused and not self._waiting:
                self._follow_models()
            while self._flags and not self._waiting:  # All the names have come up by now.
                read = functools.partial(flags.flag_values, names=self.names)
                values = self._parts_of(read, self._flags.pop())
                self._waiting.extend((f"FLAGS.{name}", value) for name, value in values.items())

    def _take_in(self, label: str, top: Any) -> None:
        parts = self._look_at(label, top)
        self.digests[label] = large.atoms_digest([*parts, self.digests.get(label)])

    def _look_at(self, label: str, top: Any) -> list[Any]:
        """Returns what a label's digest is to be made of."""
        self._label, self._top, self._parts = label, top, []
        try:
            self._visit(top, label.rpartition(".")[2])
        except RecursionError:
            raise Uncheckable(f"`{label}` is nested too deeply") from None
        except handles.NotReopenable as error:
            raise Uncheckable(f"`{label}` holds {error}") from None
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise Uncheckable(f"`{label}` cannot be inspected ({error!r})") from None
        return self._parts

    # Whatever may change is read through one of these five, so that `LiveWalk` can probe it.

    def _facts(self, read: Callable[[Any], T], value: Any) -> T:
        """Reads plain data."""
        return read(value)

    def _parts_of(self, read: Callable[[Any], T], value: Any) -> T:
        """Reads objects that are to be visited."""
        return read(value)

    def _has_read(self, read: Callable[[Any], object], value: Any) -> None:
        """Comes after a reading that has decided how an object is taken in."""

    def _will_read(self, value: Any) -> None:
        """Comes before an object's own items and attributes are read."""

    def _will_read_random(self, generator: Any) -> None:
        """Comes before a random generator's state is read."""

    def _set_aside(self, name: str, model: Any) -> None:
        self.unused.setdefault(id(model), []).append((name, f"{self._label}.{name}", model))

    def _follow_models(self) -> None:
        is_any = not self.names.isdisjoint(ANY_ATTRIBUTE | ANY_ENTRY)
        for key, places in list(self.unused.items()):
            if named := [
                (label, model) for name, label, model in places if is_any or name in self.names
            ]:
                del self.unused[key]
                self._waiting.append(named[0])

    def _visit(self, value: Any, name: str = "") -> None:
        if not self._sees_handles and opaque.is_unset_or_open(value):
            value = None
        kind, parts = type(value), self._parts
        if kind in large.ATOMS:
            if self._texts and kind is str and not self._long:
                self._texts.add((value,))
            is_long = self._kept and (kind is str or kind is bytes) and len(value) > _LONG_TEXT
            parts.append(self._kept.fixed(value, large.atoms_digest) if is_long else value)  # type: ignore[union-attr]
        elif kind is tuple:
            self._sequence(value)
        elif kind is range or kind is slice:
            self._visit(("range", value.start, value.stop, value.step))
        elif isinstance(value, np.generic | np.dtype | enum.Enum):
            is_fixed = isinstance(value, np.number | np.bool_ | np.character)
            parts.append(repr(value) if is_fixed else self._facts(repr, value))
        elif id(value) in self._stop_at:
            parts.append(("stop", self._stop_at[id(value)]))
            self.shared.add(id(value))
        elif name in self._memo_names and _may_be_a_memo(value):
            self.memo_dicts.append(value)
            self.shared.add(id(value))  # It may have another name, which is then looked into.
            parts.append([memo is value for memo in self.memo_dicts].index(True))
        else:
            if name and loads_by_index(value if isinstance(value, type) else kind):
                self.indexables |= {name, "self"}
            if name and (callable(value) or isinstance(value, classmethod)):
                self._name(value, name)
            if id(value) in self.numbers:
                parts.append(("again", self.numbers[id(value)]))
                self.shared.add(id(value))
            else:
                self.numbers[id(value)] = len(self.objects)
                self.objects.append(value)
                parts.append(kind.__name__)
                if name or value is self._top:
                    self.labels[id(value)] = self._label if value is self._top else name
                self._mutable(value)

    def _mutable(self, value: Any) -> None:
        if isinstance(value, CODE):
            self._code(value)
        elif flags.is_flags(value):
            self._flags.append(value)
        elif isinstance(value, watched.Watched):
            self._parts += self._facts(lambda table: (len(table), table.is_changed), value)
            if self._opens_watched and not value.is_table and self._depth != "outline":
                self._will_read(value)
                self._sequence(value.peek(watched.EVERYTHING))
            for kind in value.kinds:
                self._class(kind, is_called=False)
        elif isinstance(value, _CONTAINERS) and len(value) >= large.LONG and self._at_once(value):
            return
        elif self._finds_tables and tables.is_long(value) and (digest := self._table(value)):
            self._parts += [len(value), digest]
            self.tables.append((value, digest))
        elif isinstance(value, np.ndarray):
            self._array(value)
        elif type(value) in (list, collections.deque, watched.CountedList):
            self._will_read(value)
            self._sequence(value)
        elif type(value) is dict:
            self._will_read(value)
            self._sequence(tuple(value))
            self._mapping(value)
        elif type(value) in (set, frozenset, watched.CountedSet):
            self._will_read(value)
            self._set(value)
        elif memos.is_users_memo(value):
            self._memo(value)
        elif isinstance(value, types.MethodType):
            self._visit((value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__)
        elif isinstance(value, property):
            self._visit((value.fget, value.fset))
        elif isinstance(value, types.GeneratorType):
            self._generator(value)
        elif is_generator(value):
            self._random(value)
        elif isinstance(value, np.random.Generator):
            self._visit(value.bit_generator)
        elif is_cpu_tensor(value):
            if self._depth != "outline":
                self._parts += self._facts(self._reader.tensor, value)
        elif self._kept and arrow_data(value) is not None:
            arrow = self._parts_of(arrow_data, value)
            self._parts.append(self._kept.fixed(arrow, lambda data: Walk({"": data}).digest))
        elif self._depth == "outline" and is_rereadable(value):
            self._has_read(is_rereadable, value)
        elif summary := opaque.summary_of(value):
            if summary.may_change:
                self._has_read(lambda held: tuple(opaque.summary_of(held) or ()), value)
            self._parts += summary.facts
            self.libraries.update([package_of(value)] if handles.is_handle(value) else ())
            for part in summary.parts:
                self._visit(part)
        else:
            self._instance(value)

    def _at_once(self, container: Any) -> bool:
        """Takes in a long container without visiting its items, if it can. Returns whether."""
        count, digest = self._facts_of_long(container)
        if digest:
            self._parts += [count, digest]
            if type(container) not in _CONTAINERS:
                self._class(type(container), is_called=False)
                for part in self._parts_of(_beside_items, container):
                    self._visit(part)
        return bool(digest)

    def _facts_of_long(self, container: Any) -> tuple[int, object]:
        return self._facts(self._long_container, container)

    def _long_container(self, container: Any) -> tuple[int, object]:
        is_unread = self._depth == "outline"
        return len(container), is_unread or (self._kept and self._kept.items(container))

    def _table(self, value: Any) -> bytes | None:
        kinds: dict[type, int] = {}
        digest = tables.fingerprint(value, is_sample=True, kinds=kinds)
        if digest and self._depth != "sample":
            digest = tables.fingerprint(value, kinds=kinds)
        for kind in kinds if digest else ():
            self._class(kind, is_called=False)
        return digest

    def _memo(self, memo: Any) -> None:
        """Takes in a memo's function, and the entries that it has in the training process."""
        self._will_read(memo)
        self._visit(memo.__wrapped__)
        if attributes := memos.attributes_of(memo):
            self._visit(tuple(attributes.items()))
        if type(memo) is memos.MemoCopy:
            self._parts.append(self._facts(memos.MemoCopy.check, memo))
        elif large.digests or not self._follows_code:
            return  # A worker has made it, or only the object that holds it is of interest.
        else:
            self.memos.append(memo)
            memos.record_of(memo).read(memo)
            memo = memos.record_of(memo)
        if memo.keys:
            self._visit((memo.keys, memo.results))

    def _sequence(self, items: Any) -> None:
        self._parts.append(len(items))
        if len(items) < large.LONG:
            if large.all_atoms(items):
                self._parts.append(tuple(items))
                if self._texts and not self._long:
                    self._texts.add(items)
                return
        elif self._depth == "outline":
            return
        elif digest := self._immutables(items):
            self._parts.append(digest)
            return
        self._long += len(items) >= large.LONG
        for item in items:
            self._visit(item)
        self._long -= len(items) >= large.LONG

    def _immutables(self, items: Any) -> bytes | None:
        return self._kept.items(items) if self._kept else large.immutables_digest(list(items))

    def _mapping(self, mapping: Mapping[Any, Any]) -> None:
        if len(mapping) >= large.LONG:
            return self._sequence(list(mapping.values()))
        for key, item in mapping.items():
            self._visit(item, key if isinstance(key, str) and key not in self._memo_names else "")

    def _set(self, items: Any) -> None:
        if len(items) < large.LONG or self._depth != "outline":
            self._sequence(sorted(items, key=repr))

    def _array(self, array: np.ndarray) -> None:
        self.arrays.append(array)
        shape, name, is_large, *contents = self._facts(self._reader.array, array)
        self._parts += [shape, name]
        if hasattr(array, "__dict__") and not isinstance(array, np.memmap):
            self._visit(self._parts_of(vars, array))
        self._parts += contents
        if is_large:
            self.large_arrays.append(array)
        elif (dtype := array.dtype).hasobject and not contents:
            if self._depth != "outline" or array.size < large.LONG:
                self._will_read(array)
            self._sequence(array.ravel() if dtype.kind == "O" else array.ravel().tolist())

    def _random(self, generator: Any) -> None:
        if generator in SHARED or isinstance(generator, random.SystemRandom):
            return
        if not (self._long or id(generator) in self._seeds):
            self.random_generators.append(generator)
        if children := self._facts(children_of, generator):
            self._parts.append(children)
        if (self._reads_random or self._long) and self._depth != "outline":
            self._will_read_random(generator)
            self._parts.append(state_digest(random_state(generator)))

    def _generator(self, generator: Any) -> None:
        if not (state := self._parts_of(self._frame_state, generator)):
            return
        code, namespace = generator.gi_code, generator.gi_frame.f_globals
        if not is_library(namespace.get("__name__")):
            self.functions[code.co_name].append(function_of(code, namespace))
            self._follow(code, namespace)
        self._parts.append(state[0])
        for name, value in state[1:]:
            self._visit(value, name)

    def _frame_state(self, generator: Any) -> list[Any]:
        """Returns a generator's line, and then what it holds, with names. Nothing, at its end."""
        frame, code = generator.gi_frame, generator.gi_code
        if frame is None:
            return []
        variables = dict(frame.f_locals)
        lasting = self._lasting.get((code.co_filename, code.co_firstlineno))
        if lasting is None or inspect.getgeneratorstate(generator) == inspect.GEN_CREATED:
            lasting = frozenset(variables)
        state = [(name, variables[name]) for name in sorted(variables.keys() & lasting)]
        held = {id(value) for value in variables.values()}
        for value in gc.get_referents(generator if sys.version_info >= (3, 11) else frame):
            if hasattr(type(value), "__next__") and id(value) not in held:
                state.append(("", value))  # The iterator of a `for` loop.
        return [frame.f_lineno, *state]

    def _instance(self, value: Any) -> None:
        kind: Any = type(value)
        self._class(kind, is_called=False)
        if is_plain(kind) or is_image_iterator(kind):
            self._will_read(value)
            attributes = dict(getattr(value, "__dict__", ()))
            for name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
                attributes[name] = getattr(value, name, MISSING)
            for name in sorted(attributes.keys() - self._ignored):
                if not self._sees_handles and opaque.is_unset_or_open(attributes[name]):
                    continue
                if type(part := attributes[name]) is LeftBehind or is_trainable(part):
                    self._set_aside(name, part)
                elif value is self._top and self._label.count(".") < 2:
                    self._waiting.append((f"{self._label}.{name}", attributes[name]))
                else:
                    self._parts.append(name)
                    self._visit(attributes[name], name)
            return
        if package_of(value) in _COPY_GENERATORS:
            held = getattr(value, "__dict__", {}).values()
            self._seeds.update(id(g.bit_generator) for g in held if type(g) is np.random.Generator)
        is_usual = pickles_as_usual(kind) and kind not in copyreg.dispatch_table
        if is_usual:
            self._will_read(value)
        try:
            is_probed = is_usual or large.is_immutable(value)
            recipe = _recipe(value) if is_probed else self._parts_of(_recipe, value)
        except Exception:
            raise Uncheckable(f"`{self._label}` holds a {kind.__name__}") from None
        if recipe is not None:
            self._visit(recipe)


def _recipe(value: Any) -> tuple[Any, ...] | None:
    """Returns what a pickle of an object would hold; None if only its name."""
    recipe = copyreg.dispatch_table.get(type(value), reduce_itertool)(value)
    if isinstance(recipe := recipe or value.__reduce_ex__(4), str):
        return None
    if isinstance(value, functools.partial):  # Its attributes are None until they are looked at.
        return recipe[1], (*recipe[2][:3], recipe[2][3] or None)
    return *recipe[1:3], *(None if part is None else list(part) for part in recipe[3:5])


def _beside_items(container: Any) -> tuple[Any, Any]:
    attributes = getattr(container, "__dict__", None)
    factory = getattr(container, "default_factory", None)
    return factory, None if attributes is container else attributes


def _may_be_a_memo(value: Any) -> bool:
    return type(value) is dict or (type(value) is watched.WatchedDict and not value.is_table)


def result_fingerprint(value: Any) -> tuple[bytes | None, bool]:
    """Returns the digest of a memo's result, and whether that holds a random generator.

    There is no digest of an object in C. A change to one is left to the replay audit.
    """
    with tolerating("look into a memo's result", Uncheckable):
        options: Any = {"finds_tables": True, "follows_code": False, "opens_watched": False}
        walk = Walk({"": value}, digests=large.digests, **options)
        return walk.digest, bool(walk.random_generators)
    return None, False


def first_difference(one: dict[str, bytes], other: dict[str, bytes]) -> str | None:
    """Returns the name of something that differs between two states."""
    if one == other:
        return None
    return next(name for name in {**one, **other} if one.get(name) != other.get(name)).strip()
