"""A copy of a source and of all the state that its code can reach, for another process to load."""

import functools
import gc
import importlib
import io
import itertools
import linecache
import os
import random
import sys
import types
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from tfthroughput._core import seeding
from tfthroughput._core.shared_memory import Address, Segment, attach
from tfthroughput._core.stand_ins import PLAIN_TYPE
from tfthroughput._rewrite.text import CodeKey, patched
from tfthroughput._rewrite.tidying import may_tidy_up
from tfthroughput._state import handles, large, memos, pickling, settings
from tfthroughput._state.code import MISSING, Slot, names_in, reaches_own_module
from tfthroughput._state.kinds import is_trainable
from tfthroughput._state.pickling import SourcePickler, Uncopyable, is_at_home
from tfthroughput._state.process import WORKING_FOLDER, is_of_process, is_setting
from tfthroughput._state.settings import Settings
from tfthroughput._state.source import Source
from tfthroughput._state.tables import Tables, TablesCopy
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput._util import imports
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_library, is_user_file

_DYNAMIC = {"globals", "eval", "exec"}
_TO_A_MODULE = "Move that code, and what it looks up, to a module that the script imports."

# Large arrays by content, so that epochs and datasets that use one array share one copy of it.
_shared: "weakref.WeakValueDictionary[bytes, Segment]" = weakref.WeakValueDictionary()
_patched: list[tuple[Slot, Any]] = []  # What the last copy has replaced in lasting modules.


@dataclass(frozen=True)
class Snapshot:
    """What a worker process needs in order to run the source as this process would.

    Attributes:
        modules: The modules to import, with their files.
        strings: The short strings in its code and arguments.
        lines: The text of files that are not on disk, such as notebook cells.
        unseeded: The states of the random generators that the user gave no seed.
        unimported: Modules that its code may import, and that this process has not.
    """

    data: bytes
    modules: dict[str, str | None]
    search_path: list[str]
    folder: str
    strings: frozenset[str]
    lines: dict[str, list[str]]
    tables: Tables | None
    unseeded: tuple[bytes, ...]
    unimported: frozenset[str]
    settings: Settings

    def imported(self) -> tuple[str, ...]:
        """Returns those of `unimported` that the process which calls this has by now."""
        return tuple(sorted(self.unimported & sys.modules.keys()))


@dataclass
class Loaded:
    """A source, and those of its parts that another process knows by their position.

    Attributes:
        definitions: The functions and classes that were copied.
        objects: The mutable objects that were copied.
        table_numbers: Which of those are tables that are not looked into.
    """

    source: Source
    slots: list[Slot]
    definitions: list[Any] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    table_numbers: frozenset[int] = frozenset()
    segments: list[Segment] = field(default_factory=list)
    tables: TablesCopy | None = None


@dataclass
class Capture:
    """The user's source as it stood at some moment: its fingerprints, its copy, and its parts."""

    walk: Walk
    snapshot: Snapshot
    own: Loaded

    def __post_init__(self) -> None:
        self._clears = _clears(self.walk)

    @functools.cached_property
    def may_tidy_up(self) -> bool:
        """Whether closing one of its generators may undo something. An early exit does not."""
        return any(map(may_tidy_up, self.walk.codes))

    def is_of(self, walk: Walk) -> bool:
        """Says whether `walk` found the very same objects, with the same state."""
        old = self.walk
        if (old.digest, old.codes, self._clears) != (walk.digest, walk.codes, _clears(walk)):
            return False
        return all(walk.numbers.get(id(v)) == old.numbers.get(id(v)) for v in self.own.objects)


def _clears(walk: Walk) -> list[int]:
    return [memos.record_of(memo).clears for memo in walk.memos]


def survey(source: Source, depth: str = "all", **options: Any) -> Walk:
    """Walks the user's own source. Raises `Uncopyable` if it holds what cannot be read."""
    roots = {**source.roots, **({} if source.function else {"<loop>": source.loop})}
    options |= {"depth": depth, "names": ["num_batches"]}
    options |= {"digests": large.digests, "finds_patches": not large.digests}
    try:
        walk = Walk(roots, **options)
        if entries := tuple(value for *_, value in settings.registered(walk.libraries)):
            return Walk({**roots, "what the script registered": entries}, **options)
        return walk
    except Uncheckable as error:
        raise Uncopyable(str(error)) from None


def fingerprint_here(source: Source, depth: str = "all") -> bytes | None:
    """Returns the digest of code that runs in this process, if its state can be read.

    It leaves out random state. It adds a framework's variables, which a walk does not read.
    """
    # On JAX, `fit` empties the model's variables while it trains, and reading one then raises.
    with tolerating("look at what runs in this process", Exception):
        walk = survey(source, depth, reads_random=False)
        variables = [v for v in walk.objects if is_trainable(v) and hasattr(v, "assign")]
        values = (variable.numpy() for variable in variables)
        return walk.digest + Walk({"": list(values)}, depth=depth).digest
    return None


def _share(segments: list[Segment], array: np.ndarray) -> Any:
    data = large.raw_bytes(array)
    digest = xxh3_128_digest(data)  # type: ignore[arg-type]
    segment = _shared.get(digest)
    if segment is None:
        segment = Segment.holding(data)
        if segment is None:
            return None
        _shared[digest] = segment
    segments.append(segment)
    order = "C" if array.flags.c_contiguous else "F"
    return _private_view, (segment.address, array.shape, array.dtype, order, digest)


def _private_view(address: Address, shape: Any, dtype: Any, order: Any, digest: bytes) -> Any:
    array = np.ndarray(shape, dtype, attach(address, private=True), order=order)
    if large.digests:
        large.digests.array(array, known=digest)
    return array


def _is_sentinel(value: object) -> bool:
    return type(value) is object


def _state_of(function: types.FunctionType) -> tuple[Any, ...]:
    """What an importable function holds, which may have changed since its import."""
    cells = [Slot(cell, "cell_contents").get() for cell in function.__closure__ or ()]
    return function.__defaults__, function.__kwdefaults__, vars(function), cells


def _restore(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    defaults, keyword_defaults, attributes, cells = state
    vars(function).update(attributes)
    if not any(map(_is_sentinel, defaults or ())):
        function.__defaults__ = defaults
    if not any(map(_is_sentinel, (keyword_defaults or {}).values())):
        function.__kwdefaults__ = keyword_defaults
    for cell, value in zip(function.__closure__ or (), cells, strict=True):
        if not _is_sentinel(value) and not (type(value) is str and value == MISSING):
            cell.cell_contents = value


def take(source: Source, walk: Walk, share: bool = True) -> tuple[Snapshot, Loaded]:
    """Copies `source`. Raises `Uncopyable`, naming what is in the way."""
    functions = {f: None for found in walk.functions.values() for f in found}
    if walk.names & _DYNAMIC and not all(map(_has_real_globals, functions)):
        raise Uncopyable("its code looks up names with `globals()` or `eval`")
    if any(reaches_own_module(f.__code__) for f in functions if _is_of_the_script(f)):
        raise Uncopyable("its code looks up names in the main script's module", _TO_A_MODULE)
    folder = {(id(WORKING_FOLDER.owner), WORKING_FOLDER.name): WORKING_FOLDER}
    own = Loaded(source, list((walk.slots | folder).values()))
    file = io.BytesIO()
    pickler = SourcePickler(file, walk, functools.partial(_share, own.segments) if share else None)
    if walk.tables:
        own.tables = TablesCopy.of(walk.tables, walk.objects, share)
        pickler.elsewhere = own.tables.positions
    at_home = [(f, f.__code__, _state_of(f)) for f in functions if is_at_home(f)]
    slots = [
        (pickler.namespace(s.owner) if isinstance(s.owner, dict) else s.owner, s.name, s.get())
        for s in own.slots
    ]
    try:
        pickler.has_elsewhere = False
        pickler.dump(own.tables.kinds if own.tables else ())
        pickler.has_elsewhere = True
        pickler.dump((_registered(walk), at_home, slots, source))
        own.definitions = list(pickler.definitions)
        own.objects = _copied(walk, pickler)
        closed = own.tables.watched if own.tables else ()
        own.table_numbers = frozenset(n for n, v in enumerate(own.objects) if id(v) in closed)
        pickler.dump((own.definitions, own.objects, own.table_numbers))
        asking = [f for f in functions if "type" in names_in(f.__code__).globals]
        pickler.dump([pickler.namespace(f.__globals__) for f in asking])
    except Exception as error:  # Pickling runs the user's code.
        raise _culprit(source, walk, own.slots, error) from None
    files = {f.__code__.co_filename for f in functions}
    lines = {name: linecache.getlines(name) for name in files if not os.path.exists(name)}
    details = (
        list(sys.path),
        WORKING_FOLDER.get(),
        pickler.strings.union(filter(str.isidentifier, walk.strings)),
        lines,
        own.tables.tables if own.tables else None,
        _unseeded(walk),
        frozenset(walk.unimported),
        settings.current(),
    )
    return Snapshot(file.getvalue(), pickler.modules | _submodules(walk), *details), own


def capture(
    source: Source, share: bool, last: Capture | None = None, also: Iterable[Slot] = ()
) -> Capture:
    """Returns the source as it is now: `last`, if nothing has changed. Raises `Uncopyable`.

    Args:
        also: Slots that it may depend on, though its code does not lead to them.
    """
    walk = survey(source)
    walk.slots |= {(id(slot.owner), slot.name): slot for slot in also}
    place = WORKING_FOLDER.get(), sys.path
    if not (
        last and last.is_of(walk) and place == (last.snapshot.folder, last.snapshot.search_path)
    ):
        return Capture(walk, *take(source, walk, share))
    if settings.have_changed(last.snapshot.settings, now := settings.current()):
        return replace(last, snapshot=replace(last.snapshot, settings=now))
    return last


def _registered(walk: Walk) -> tuple[Any, Any]:
    """Returns what the script has added to libraries. Code may reach `FLAGS` by its module."""
    absl = sys.modules.get("absl.flags") if "FLAGS" in walk.names else None
    return list(settings.registered(walk.libraries)), absl and absl.FLAGS


def _unseeded(walk: Walk) -> tuple[bytes, ...]:
    """Only NumPy's generators show that. Another counts if the same object holds both."""
    held = {id(generator): generator for generator in walk.random_generators}
    found = {identity for identity, generator in held.items() if seeding.is_unseeded(generator)}
    for value in walk.objects if found else ():
        parts = value.values() if type(value) is dict else getattr(value, "__dict__", {}).values()
        beside = {id(p.bit_generator if type(p) is np.random.Generator else p) for p in parts}
        if beside & found:
            found |= {n for n in beside & held.keys() if isinstance(held[n], random.Random)}
    return tuple(dict.fromkeys(seeding.digest_of(g) for n, g in held.items() if n in found))


def _copied(walk: Walk, pickler: SourcePickler) -> list[Any]:
    """Returns the objects that keep their identity in the copy. A `__dict__` does not."""
    roots = [large.root_array(array) for array in walk.arrays]
    found = {id(value): value for value in (*walk.objects, *roots, *pickler.definitions)}
    for value in walk.objects:
        if type(value) is itertools.cycle:  # Its list of what it has given is no one else's.
            for part in gc.get_referents(value):
                found.pop(id(part) if type(part) is list else 0, None)
        elif not isinstance(value, dict | type) and type(value).__dictoffset__:
            found.pop(id(getattr(value, "__dict__", None)), None)
    return [v for n, v in found.items() if n in pickler.met or n in pickler.elsewhere]


def _submodules(walk: Walk) -> dict[str, str | None]:
    """The loaded modules that the code can reach as attributes of a package, as in `xml.dom`.

    cloudpickle finds these for the names in one function. A source spans many.
    """
    found = {}
    waiting = [value for value in walk.objects if isinstance(value, types.ModuleType)]
    for package in waiting:
        for name in walk.names & vars(package).keys() if "__path__" in vars(package) else ():
            full = f"{package.__name__}.{name}"
            if full not in found and sys.modules.get(full) is vars(package)[name] is not None:
                found[full] = getattr(sys.modules[full], "__file__", None)
                waiting.append(sys.modules[full])
    return {name: found[name] for name in sorted(found) if pickling.is_importable(name)}


def set_up_here(modules: Iterable[str], calls: Iterable[memos.Call] = ()) -> bool:
    """Imports and calls what a copy has, as plain code would have. Returns whether any was new."""
    count = len(sys.modules)
    for name in modules:
        with tolerating(f"import {name}", Exception):  # The source will meet the same error.
            importlib.import_module(name)
    return any([*map(memos.call_here, calls)]) or len(sys.modules) > count


def _has_real_globals(function: types.FunctionType) -> bool:
    return pickling.is_importable(function.__globals__.get("__name__"))


def _is_of_the_script(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__") == "__main__"


def _culprit(source: Source, walk: Walk, slots: list[Slot], error: Exception) -> Uncopyable:
    """Returns the error that names the first thing that does not pickle."""
    named = list(source.roots.items())
    named[:0] = [
        (f"{name}.{attribute}", part)
        for name, value in named
        for attribute, part in getattr(getattr(value, "__self__", value), "__dict__", {}).items()
    ]
    for name, value in [*named, *((slot.name, slot.get()) for slot in slots)]:
        try:
            with open(os.devnull, "wb") as nowhere:
                pickler = SourcePickler(nowhere, walk, lambda _: (int, ()))
                pickler.elsewhere = {id(table): 0 for table, _ in walk.tables}
                pickler.dump(value)
        except Exception as cause:
            holder = f"`{name}`" if name and name != "source" else "it"
            if isinstance(cause, Uncopyable):
                return Uncopyable(f"{holder} holds {cause}", cause.fix)
            return Uncopyable(f"{holder} holds what cannot be copied ({cause})")
    return Uncopyable(f"it cannot be copied ({error})")


def load(snapshot: Snapshot, patches: dict[CodeKey, types.CodeType]) -> Loaded:
    """Makes this process's modules and a new source as they were in the snapshot's process."""
    sys.path[:] = dict.fromkeys([*snapshot.search_path, *sys.path])
    WORKING_FOLDER.set(snapshot.folder)
    for name, lines in snapshot.lines.items():
        linecache.cache[name] = (0, None, lines, name)
    while _patched:
        Slot.put(*_patched.pop())
    memos.in_use.clear()
    settings.apply(snapshot.settings)
    imports.import_again(snapshot.modules)  # Unpickling tells of a failure, if it matters.
    handles.use_worker_forms()
    pickling.patches = patches
    unpickler = pickling.SourceUnpickler(io.BytesIO(snapshot.data))
    kinds = unpickler.load()
    unpickler.elsewhere = snapshot.tables.load(kinds) if snapshot.tables else []
    (entries, _), at_home, slots, source = unpickler.load()
    settings.register(entries)
    for function, code, state in at_home:
        function.__code__ = patched(code, patches)
        _restore(function, state)
    loaded = Loaded(source, [Slot(owner, name) for owner, name, _ in slots], *unpickler.load())
    for slot, (_, _, value) in zip(loaded.slots, slots, strict=True):
        if type(value) is str and value == MISSING:
            slot.put(MISSING)
        elif is_of_process(slot):
            slot.set(value)
        elif not (_is_sentinel(value) and slot.is_set()) and (
            slot.get() is not value or is_setting(slot)  # The copy may go on to change a setting.
        ):
            is_module = isinstance(slot.owner, dict)
            if is_library(slot.owner.get("__name__") if is_module else slot.owner.__module__):
                _patched.append((slot, slot.get()))
            slot.set(value)
    for namespace in unpickler.load():
        _hide_stand_ins(namespace)
    for name in snapshot.unimported:
        imports.when_imported(name, _hide_stand_ins_after_import)
    return loaded


def _hide_stand_ins(namespace: dict[str, Any]) -> None:
    """Has `type()` in a module give plain classes, until the next copy is loaded."""
    if "type" not in namespace:
        _patched.append((Slot(namespace, "type"), MISSING))
        namespace["type"] = PLAIN_TYPE


def _hide_stand_ins_after_import(_: types.ModuleType) -> None:
    """Takes in all the user's modules, since the new one may have imported others."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if file and is_user_file(file):
            _hide_stand_ins(vars(module))
