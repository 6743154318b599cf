"""What functions name and where classes keep state: the places that a walk must go on to."""

import collections
import copyreg
import dis
import functools
import itertools
import os
import types
from typing import Any, NamedTuple

from tfthroughput._rewrite.queries import queried_names
from tfthroughput._rewrite.text import has_handlers
from tfthroughput._state.kinds import contents_of, is_image_iterator
from tfthroughput._util import libraries
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library

MISSING = "<missing>"
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
ON_DISK = libraries.packages(lambda row: row.reads_on_indexing)
ANY_MODULE = ("import_module", "__import__", "modules")
_OWN_MODULE = ("getmodule", "__globals__", "f_globals")
_BUILT_IN_BASES = (object, list, dict, set, collections.deque)


class Slot(NamedTuple):
    """A place for state: a name in a namespace or the environment, an attribute, or a cell."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, types.CellType):
            return (contents_of(self.owner) or [MISSING])[0]
        if self.owner is os.environ:
            return os.environ.get(self.name, MISSING)
        if not isinstance(self.owner, dict | type):
            return getattr(self.owner, self.name, MISSING)
        namespace = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return namespace.get(self.name, MISSING)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict) or self.owner is os.environ:
            self.owner[self.name] = value
        elif isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        else:
            object.__setattr__(self.owner, self.name, value)  # It may be frozen.

    def unset(self) -> None:
        if isinstance(self.owner, dict) or self.owner is os.environ:
            del self.owner[self.name]
        else:
            delattr(self.owner, self.name)

    def is_set(self) -> bool:
        return self.get() is not MISSING

    def put(self, value: Any) -> None:
        """Sets it, or unsets it for `MISSING`."""
        if value is not MISSING:
            self.set(value)
        elif self.is_set():
            self.unset()


def slots_of(holder: Any) -> dict[str, Slot]:
    """Returns the attributes of an object, with the cells and defaults of a function."""
    slots = {name: Slot(vars(holder), name) for name in getattr(holder, "__dict__", ())}
    if not isinstance(holder, types.FunctionType):
        names = copyreg._slotnames(type(holder))  # type: ignore[attr-defined]
        return slots | {name: Slot(holder, name) for name in names}
    cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
    slots |= {name: Slot(cell, "cell_contents") for name, cell in cells}
    return slots | {name: Slot(holder, name) for name in ("__defaults__", "__kwdefaults__")}


class Import(NamedTuple):
    """An `import` statement. `level` is the number of dots before a relative one."""

    module: str
    level: int
    names: tuple[str, ...]


class Names(NamedTuple):
    """What some code mentions.

    Attributes:
        stored: The globals and attributes that it assigns.
        stored_outside: Those of them that are not attributes of `self`.
    """

    all: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[Import, ...]
    catches: bool
    stored: frozenset[str]
    stored_outside: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for part in nested_code(code) for step in dis.get_instructions(part)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    names = {name for part in nested_code(code) for name in part.co_names}
    used = {s.argval for s in steps if s.opname.endswith("_GLOBAL") or s.opname == "LOAD_NAME"}
    used.update(*map(queried_names, nested_code(code)))
    imports = {
        Import(step.argval, steps[at - 2].argval, steps[at - 1].argval or ())
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    }
    catches = any(map(has_handlers, nested_code(code)))
    stored = frozenset(s.argval for s in steps if s.opname in ("STORE_ATTR", "STORE_GLOBAL"))
    outside = frozenset(
        step.argval
        for last, step in itertools.pairwise(steps)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and not _loads_self(last))
    )
    ordered = tuple(sorted(used)), tuple(sorted(imports))
    return Names(frozenset(names), *ordered, catches, stored, outside)


def reaches_own_module(code: types.CodeType) -> bool:
    """Whether some code may take its globals from its module, as in `sys.modules[__name__]`."""
    names = names_in(code)
    has_name = "__name__" in names.globals or "__module__" in names.all
    is_by_name = has_name and not names.all.isdisjoint(ANY_MODULE)
    return is_by_name or not names.all.isdisjoint(_OWN_MODULE)


def _loads_self(step: dis.Instruction) -> bool:
    """From Python 3.13, one instruction may load two variables."""
    return (step.argval[-1] if step.opname.count("FAST") == 2 else step.argval) == "self"


@functools.lru_cache(maxsize=4096)
def strings_in(code: types.CodeType) -> frozenset[str]:
    """Returns the string constants in some code, those in tuples too."""
    constants = [constant for part in nested_code(code) for constant in part.co_consts]
    constants += [item for constant in constants if type(constant) is tuple for item in constant]
    return frozenset(constant for constant in constants if isinstance(constant, str))


@functools.lru_cache(maxsize=1024)
def is_plain(kind: type) -> bool:
    """Whether instances keep all their state in attributes."""
    return not is_library(kind.__module__) and all(map(is_heap_type, kind.__mro__[:-1]))


def is_heap_type(kind: type) -> bool:
    """Whether a class was made by a `class` statement, or can be changed as if it had been."""
    return bool(kind.__flags__ & HEAP_TYPE) and not kind.__flags__ & _IMMUTABLE_TYPE


@functools.lru_cache(maxsize=1024)
def pickles_as_usual(kind: type) -> bool:
    """Whether a pickle of an instance has just its attributes, and a built-in container's items."""
    bases = [base for base in kind.__mro__ if base not in _BUILT_IN_BASES]
    is_usual = all(is_heap_type(b) and vars(b).keys().isdisjoint(_PICKLING) for b in bases)
    return bool(bases) and is_usual


@functools.lru_cache(maxsize=1024)
def loads_by_index(kind: type) -> bool:
    method = getattr(kind, "__getitem__", None)
    is_own = isinstance(method, types.FunctionType) and not is_library(method.__module__)
    return is_own or is_image_iterator(kind) or kind.__module__.partition(".")[0] in ON_DISK
