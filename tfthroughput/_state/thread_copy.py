"""Copies of an object that threads of the training process can run without touching the original.

A thread cannot be seeded, and shares every module with the script. So a copy is made only of code
that plainly draws no random number, sets no attribute or global, and reaches nothing but its own
data and a few libraries that are safe on threads.
"""

import collections
import copy
import dis
import functools
import pathlib
import types
from typing import Any

import numpy as np

from tfthroughput._rewrite.text import nested_code
from tfthroughput._state import large
from tfthroughput._state.code import is_plain, names_in
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_library

_SAFE_PACKAGES = frozenset(
    "PIL builtins cv2 genericpath math ntpath numpy os pathlib posixpath time".split()  # noqa: SIM905
)
# These reach what a walk cannot follow, or write to a read-only array (`at`).
_UNSAFE_NAMES = frozenset(
    {"__class__", "__dict__", "__import__", "eval", "exec", "globals", "vars"}
    | {"getattr", "setattr", "delattr", "at", "setflags"}
)
# Their rounding can depend on the number of BLAS threads, which is one in a worker process.
_BLAS_NAMES = frozenset("dot einsum inner linalg matmul tensordot vdot".split())  # noqa: SIM905
_CONTAINERS = (list, dict, set, collections.deque, np.ndarray, np.memmap, functools.partial)
_FIXED = (frozenset, staticmethod, classmethod, property, types.MethodType, pathlib.PurePath)
_MOST_OBJECTS = 2000


def survey(value: Any) -> Walk:
    """Large arrays are only sampled: a copy cannot write to them."""
    return Walk({"source": value}, depth="sample", finds_tables=False)


def _is_safe_module(name: str | None) -> bool:
    return bool(name) and str(name).partition(".")[0] in _SAFE_PACKAGES and "rand" not in str(name)


def _is_safe_code(code: types.CodeType) -> bool:
    names = names_in(code)
    if names.stored or names.all & (_UNSAFE_NAMES | _BLAS_NAMES):
        return False
    if any("rand" in name.lower() for name in names.all):
        return False
    steps = [step for part in nested_code(code) for step in dis.get_instructions(part)]
    return all(map(_is_safe_module, names.imports)) and not any(
        step.opname in ("DELETE_ATTR", "DELETE_GLOBAL")
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        or "MATRIX_MULTIPLY" in step.opname
        or step.argrepr in ("@", "@=")
        for step in steps
    )


def _may_be_shared(value: Any) -> bool:
    """Whether this is code, or a value that cannot change."""
    if isinstance(value, types.ModuleType):
        return not is_library(value.__name__) or _is_safe_module(value.__name__)
    if isinstance(value, types.FunctionType | type) and not is_library(value.__module__):
        return True
    if callable(value) and not _is_data(value) and not isinstance(value, types.MethodType):
        name = getattr(value, "__name__", "")
        is_safe_name = name not in _UNSAFE_NAMES | _BLAS_NAMES and "rand" not in name.lower()
        return is_safe_name and _is_safe_module(getattr(value, "__module__", None))
    return isinstance(value, _FIXED)


def _is_data(value: Any) -> bool:
    kind: Any = type(value)
    return kind in _CONTAINERS or (is_plain(kind) and not isinstance(value, type))


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def copy_for_thread(value: Any) -> Any | None:
    """An equal object that shares only code and read-only arrays with `value`, if one is safe."""
    with tolerating("copy the source for a thread", Exception):  # Copying runs the user's code.
        walk = survey(value)
        if len(walk.objects) > _MOST_OBJECTS or not all(map(_is_safe_code, walk.codes)):
            return None
        if not all(_is_data(part) or _may_be_shared(part) for part in walk.objects):
            return None
        views = {
            id(array): _read_only(array)
            for _, array in walk.arrays
            if array.nbytes >= large.LARGE_BYTES and not array.dtype.hasobject
        }
        twin = copy.deepcopy(value, dict(views))
        copied = survey(twin)
        shared = (part for part in copied.objects if id(part) in walk.numbers)
        if copied.digests == walk.digests and all(map(_may_be_shared, shared)):
            return twin
    return None
