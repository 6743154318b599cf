"""Tells from its bytecode that a Python function keeps nothing from one call to the next.

The guards check a function as it runs in a worker. This is for where they cannot: on TensorFlow's
own threads. It says no whenever it is not sure.
"""

import dis
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfthroughput._core.traced_function import closure_of
from tfthroughput._util.usercode import is_library

_CONSTANTS = (str, bytes, int, float, complex, range, os.PathLike, np.generic, np.dtype, type(None))
_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
# These reach the state of a library, or a name that the bytecode does not show.
_ESCAPES = {"seed", "set_seed", "set_state", "setstate", "environ", "chdir", "write", "save"}
_ESCAPES |= {"setattr", "globals", "vars", "eval", "exec", "__dict__", "getattr"}
_MUTATORS = {name for kind in (list, dict, set) for name in vars(kind) if not name.startswith("_")}
_MUTATORS -= {"get", "keys", "values", "items", "index", "count", "copy"}
_MUTATORS |= {"fill", "put", "shuffle", "copyto", "resize", "partition", "heappush", "heappop"}
_MOST_ITEMS = 10**6


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


class _Search:
    """Goes through all that a function can reach."""

    def __init__(self) -> None:
        self.reaches_containers = self.changes_containers = False
        self._seen: set[int] = set()

    def is_fixed(self, value: Any) -> bool:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if isinstance(value, functools.partial):
            return all(map(self.is_fixed, (value.func, *value.args, *value.keywords.values())))
        if type(value) in (tuple, frozenset, list, set, dict):
            self.reaches_containers |= type(value) in (list, set, dict)
            items = value.values() if isinstance(value, dict) else value
            return len(value) <= _MOST_ITEMS and all(map(self.is_fixed, items))
        if type(value) is np.ndarray:
            self.reaches_containers = True
            return not value.dtype.hasobject
        if isinstance(value, types.FunctionType) and not is_library(value.__module__):
            return self._is_function_fixed(value)
        return _is_from_a_library(value)

    def _is_function_fixed(self, function: types.FunctionType) -> bool:
        reached = [*closure_of(function).values(), *(function.__defaults__ or ())]
        reached += (function.__kwdefaults__ or {}).values()
        for code in _codes(function.__code__):
            names = set(code.co_names)
            self.changes_containers |= bool(names & _MUTATORS) or "'out'" in repr(code.co_consts)
            for step in dis.get_instructions(code):
                is_outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
                if step.opname in _STORES or is_outer or names & _ESCAPES:
                    return False
                is_in_place = step.opname.startswith("INPLACE") or (
                    step.opname == "BINARY_OP" and step.argrepr.endswith("=")
                )
                self.changes_containers |= is_in_place or step.opname in _ITEM_STORES
                if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                    reached.append(function.__globals__[step.argval])
        return all(map(self.is_fixed, reached))


def is_stateless(function: Any) -> bool:
    """Whether calls of `function` can be made in any order, random draws aside."""
    search = _Search()
    return search.is_fixed(function) and not (
        search.reaches_containers and search.changes_containers
    )


def _variables(function: Any, found: set[Any]) -> set[Any]:
    """Keys for the variables and objects that a function names, or its own helpers do."""
    if isinstance(function, functools.partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        values = [function.__func__, function.__self__]
    elif isinstance(function, types.FunctionType):
        names = {name for code in _codes(function.__code__) for name in code.co_names}
        named = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        variables = {(id(function.__globals__), name): value for name, value in named.items()}
        variables |= {(id(cell), ""): cell.cell_contents for cell in function.__closure__ or ()}
        found |= {key for key, value in variables.items() if not _is_from_a_library(value)}
        values = [*variables.values(), *(function.__defaults__ or ())]
    else:
        values = [function]
    for value in values:
        if not (isinstance(value, _CONSTANTS) or _is_from_a_library(value) or id(value) in found):
            found.add(id(value))
            _variables(value, found)
    return found


def _is_from_a_library(value: Any) -> bool:
    """Whether it is a well-known module, or a class or a function of one that wraps nothing."""
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not is_library(module):
        return False
    return getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value


def may_share_state(first: Any, second: Any) -> bool:
    """Whether one function may change something that the other reads."""
    if is_stateless(first) and is_stateless(second):
        return False
    return first is second or bool(_variables(first, set()) & _variables(second, set()))
