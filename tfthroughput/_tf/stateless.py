"""Tells from its bytecode that a Python function keeps nothing from one call to the next.

The guards check a function as it runs in a worker. This is for where they cannot: on threads, and
in a step that a later one reads ahead of. It says no whenever it is not sure.
"""

import dis
import functools
import gc
import os
import re
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.traced_function import closure_of
from tfthroughput._tf.python_calls import is_pipe
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library

_CONSTANTS = (str, bytes, int, float, complex, range, os.PathLike, np.generic, np.dtype, type(None))
_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
# These change a file or the process, which any other code may see.
_WRITES = re.compile(
    r"set_?state|putenv|chdir|(im)?write.*|(im)?save.*|dump|to_?(csv|file|pickle|parquet)"
    r"|unlink|rename|rmtree|copy(2|file|tree)|move|touch|system|Popen|popen|subprocess|memmap"
    r"|mkdir|makedirs|create_dataset|commit|post|sendall"
)
# These reach something that the bytecode does not show.
_ESCAPES = re.compile(
    r"environ|(set|get|del)attr|globals|locals|vars|eval|exec|modules|operator|__(?!name__)\w+__"
)
_SEEDS = re.compile(r".*[Ss]eed.*|random_state|default_rng|RandomState|Random|Generator")
_DRAWS = re.compile(r".*(rand|shuffle|choice|permut).*|(re)?sample|rvs")
_MUTATORS = {name for kind in (list, dict, set) for name in vars(kind) if not name.startswith("_")}
_MUTATORS -= {"get", "keys", "values", "items", "index", "count", "copy"}
_MUTATORS |= {"shuffle", "heapify", "heappush", "heappop", "heapreplace", "heappushpop"}
_MUTATORS |= {"insort", "insort_left", "insort_right", "setitem", "delitem", "iadd"}
_MOST_ITEMS, _MOST_PATHS = 10**6, 64


def _words(code: types.CodeType) -> set[str]:
    """Returns the names in some code, those of its keyword arguments included."""
    keywords = [part for value in code.co_consts if type(value) is tuple for part in value]
    return {*code.co_names, *(word for word in keywords if isinstance(word, str))}


def is_script_seeded() -> bool:
    """Tells whether the global random streams have a seed. Python's own does not show that."""
    context = sys.modules.get("tensorflow.python.eager.context")
    has_tensorflow_seed = context is not None and context.global_seed() is not None
    source = seeding.SHARED[0]._bit_generator
    return has_tensorflow_seed or (source._seed_seq is None)


def names_a_seed(code: types.CodeType) -> bool:
    """Tells whether some code seeds a random stream, or makes one."""
    return any(_SEEDS.fullmatch(word) for part in nested_code(code) for word in _words(part))


def reads_a_stream(code: types.CodeType) -> bool:
    """Tells whether some code reads standard input or a file descriptor."""
    for part in nested_code(code):
        loads = [step for step in dis.get_instructions(part) if step.opname.startswith("LOAD_")]
        for step, following in zip(loads, [*loads[1:], None], strict=True):
            is_read = following and following.argval in ("read", "readv", "fdopen")
            is_input = step.opname == "LOAD_GLOBAL" and step.argval in ("input", "fileinput")
            if (
                step.argval in ("stdin", "__stdin__")
                or is_input
                or (step.argval == "os" and is_read)
            ):
                return True
    return False


def _is_only_read(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Tells whether the value that step `at` loads only gives its length, or items one by one."""
    before = steps[at - 2] if steps[at].opname == "LOAD_ATTR" else steps[at - 1]
    if before.opname == "PUSH_NULL":
        before = steps[steps.index(before) - 1]
    following = steps[at + 1].opname
    if following in ("GET_ITER", "CONTAINS_OP"):
        return True
    if before.argval == "len" and following.startswith(("CALL", "PRECALL")):
        return True
    depth = 1
    for step in steps[at + 1 :]:
        is_view = "SLICE" in step.opname or isinstance(step.argval, slice | tuple)
        if is_view or "JUMP" in step.opname or step.argval in ("slice", "s_", "newaxis", ...):
            return False
        depth += dis.stack_effect(step.opcode, step.arg)
        if depth <= 1:
            return depth == 1 and (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]")
    return False


class _Search:
    """Goes through all that a function can reach.

    Attributes:
        containers: The lists, dicts, sets and arrays, each with the name that it was found under.
    """

    def __init__(self) -> None:
        self.codes: list[types.CodeType] = []
        self.containers: list[tuple[str, Any]] = []
        self.words: set[str] = set()
        self._seen: set[tuple[int, str]] = set()
        self._namespaces: list[Any] = []

    def is_fixed(self, root: Any) -> bool:
        """Tells whether all is of a kind that only the code that has been found can change."""
        if not self._visit(root, ""):
            return False
        while True:  # An attribute counts once some code names it.
            count = len(self._seen), len(self.words)
            for namespace in list(self._namespaces):
                names = [n for n in namespace if n in self.words or _is_operator(n, namespace[n])]
                if not all(self._visit(namespace[name], name) for name in names):
                    return False
            if count == (len(self._seen), len(self.words)):
                return True

    def _visit(self, value: Any, name: str) -> bool:
        if isinstance(value, str | bytes | os.PathLike):
            return not is_pipe(value)
        if isinstance(value, _CONSTANTS) or (id(value), name) in self._seen:
            return True
        self._seen.add((id(value), name))
        if type(value) in (list, set, dict) or type(value) is np.ndarray:
            self.containers.append((name, value))
        if type(value) is np.ndarray:
            return not value.dtype.hasobject
        if type(value) in (tuple, frozenset, list, set, dict):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            if len(items) > _MOST_PATHS:
                items = [item for item in items if not isinstance(item, _CONSTANTS)]
            return len(items) <= _MOST_ITEMS and all(self._visit(item, "") for item in items)
        if _is_from_a_library(value):
            self.words.add(getattr(value, "__name__", ""))
            self.words |= {"random"} if _is_a_draw(value) else set()
            return True
        if isinstance(value, types.FunctionType):
            return not is_library(value.__module__) and self._visit_function(value)
        if parts := _parts_of(value):
            return all(self._visit(part, "") for part in parts)
        if isinstance(value, types.ModuleType):
            self._namespaces.append(vars(value))
            return True
        kinds = type(value).__mro__[:-1]
        is_plain = not any(is_library(kind.__module__) for kind in kinds)
        if not (is_plain and hasattr(value, "__dict__")) or hasattr(value, "__slots__"):
            return False
        self._namespaces += [vars(value), *map(vars, kinds)]
        return True

    def _visit_function(self, function: types.FunctionType) -> bool:
        reached = [*closure_of(function).items(), *(function.__kwdefaults__ or {}).items()]
        reached += [("", value) for value in function.__defaults__ or ()]
        for code in nested_code(function.__code__):
            self.codes.append(code)
            self.words |= _words(code)
            reached += [("", value) for value in code.co_consts if isinstance(value, str)]
            for step in dis.get_instructions(code):
                is_outer = step.opname in ("STORE_DEREF", "DELETE_DEREF")
                if step.opname in _STORES or (is_outer and step.argval in code.co_freevars):
                    return False
                if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                    reached.append((step.argval, function.__globals__[step.argval]))
        return all(self._visit(value, name) for name, value in reached)

    def changes_a_container(self) -> bool:
        """Tells whether a container may be changed. Any call of NumPy's may change an array."""
        listings = [list(dis.get_instructions(code)) for code in set(self.codes)]
        has_mutation = bool(self.words & _MUTATORS) or any(
            _mutates(step) for steps in listings for step in steps
        )
        for name, value in self.containers:
            is_array = isinstance(value, np.ndarray)
            if not (is_array or has_mutation):
                continue
            uses = [
                (steps, at)
                for steps in listings
                for at, step in enumerate(steps)
                if step.opname.startswith("LOAD_")
                and step.opname != "LOAD_CLOSURE"
                and name in (step.argval if type(step.argval) is tuple else [step.argval])
            ]
            has_views = is_array and (value.ndim != 1 or value.dtype.names)
            if not name or has_views or not all(_is_only_read(*use) for use in uses):
                return True
        return False

    def acts_outside(self) -> bool:
        """Tells whether the code may write a file, read a pipe or change a library."""
        texts = {value for code in self.codes for value in code.co_consts if type(value) is str}
        has_mode = any(re.fullmatch(r"([wax]|r[bt]?\+)[bt+]*", text) for text in texts)
        opens = bool(self.words & {"open", "File", "GFile", "load"})
        removes = "remove" in self.words and "os" in self.words
        return (
            (opens and has_mode)
            or removes
            or any(_WRITES.fullmatch(word) or _ESCAPES.fullmatch(word) for word in self.words)
            or any(map(reads_a_stream, self.codes))
        )


def _mutates(step: dis.Instruction) -> bool:
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_in_place or step.opname.startswith("INPLACE") or step.opname in _ITEM_STORES


def _is_operator(name: Any, value: Any) -> bool:
    """Tells whether it is a method that runs without being named, such as `__getitem__`."""
    is_special = isinstance(name, str) and name.startswith("__") and name != "__init__"
    return is_special and isinstance(value, types.FunctionType)


def _parts_of(value: Any) -> list[Any]:
    """Returns what a wrapper round a function holds."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.fget] if isinstance(value, property) else []


def is_stateless(function: Any, may_reseed: bool = False) -> bool:
    """Tells whether calls of `function` can be made in any order, unseeded draws aside.

    Args:
        may_reseed: Whether draws from seeded streams may change too.
    """
    search = _Search()
    try:
        is_fixed = search.is_fixed(function)
    except ValueError:  # A variable of an enclosing function is not set yet.
        return False
    if not is_fixed or search.acts_outside() or search.changes_a_container():
        return False
    draws = any(map(_DRAWS.fullmatch, search.words))
    is_seeded = any(map(_SEEDS.fullmatch, search.words)) or (draws and is_script_seeded())
    return may_reseed or not is_seeded


def _reached(function: Any) -> tuple[set[Any], set[str]]:
    """Returns keys for the variables and mutable objects that a function reaches, and its names."""
    found: set[Any] = set()
    names: set[str] = set()
    modules: list[Any] = []
    pending, seen = [function], {}
    while pending:
        value = pending.pop()
        if not (isinstance(value, (*_CONSTANTS, types.CodeType)) or id(value) in seen):
            seen[id(value)] = value
            if isinstance(value, types.FunctionType) and not is_library(value.__module__):
                own = {name for code in nested_code(value.__code__) for name in code.co_names}
                names |= own
                modules.append(value.__globals__)
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
                found.add(id(value))
            elif isinstance(value, types.ModuleType):
                modules += [] if is_library(value.__name__) else [vars(value)]
            elif isinstance(value, np.ndarray):
                found.add(id(value))
                pending.append(value.base)
            elif isinstance(value, type):
                if not is_library(value.__module__):
                    found.add(id(value))
                    pending += [*vars(value).values(), *value.__bases__]
            elif not (isinstance(value, types.FunctionType) or _is_from_a_library(value)):
                found |= set() if isinstance(value, tuple) else {id(value)}
                pending += gc.get_referents(value)
        for variables in () if pending else {id(one): one for one in modules}.values():
            for name in names & variables.keys():
                key = id(variables), name
                if _is_a_draw(variables[name]):
                    names.add("random")
                if key not in found and not _is_from_a_library(variables[name]):
                    found.add(key)
                    pending.append(variables[name])
    return found, names


def _is_a_draw(value: Any) -> bool:
    """Tells whether it is a method of a global random stream, such as `random.uniform`."""
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    return is_method and any(value.__self__ is stream for stream in seeding.SHARED)


def _is_from_a_library(value: Any) -> bool:
    """Tells whether it is a well-known module, or a class or function of one that wraps nothing."""
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not is_library(module):
        return False
    return getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value


def may_share_state(first: Any, second: Any) -> bool:
    """Tells whether one function may change something that the other reads."""
    if is_stateless(first) and is_stateless(second):
        return False
    (objects, names), (other_objects, other_names) = _reached(first), _reached(second)
    both_draw = all(any(map(_DRAWS.fullmatch, one)) for one in (names, other_names))
    has_seed = is_script_seeded() or "seed" in names | other_names
    writes = any(map(_WRITES.fullmatch, names | other_names))
    return first is second or bool(objects & other_objects) or (both_draw and has_seed) or writes
