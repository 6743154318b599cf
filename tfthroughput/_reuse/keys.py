"""Digests everything that some steps can read, without running them.

Terms are followed through attributes, items and the user's own functions as far as that has no
effect. Where it stops, the whole value goes into the key. A value whose state cannot be read makes
the step `Unkeyable`.
"""

import argparse
import builtins
import collections
import enum
import functools
import inspect
import logging
import operator
import pathlib
import random
import re
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from tfthroughput._reuse import purity, read_paths, transforms
from tfthroughput._reuse.program import MARK, Program
from tfthroughput._reuse.read_paths import Term
from tfthroughput._reuse.transforms import Transforms
from tfthroughput._reuse.values import is_plain_image
from tfthroughput._state import hdf5, large, watched
from tfthroughput._state.code import is_plain
from tfthroughput._state.kinds import contents_of, package_of
from tfthroughput._util import files
from tfthroughput._util.log import logger
from tfthroughput._util.usercode import is_library

UNKNOWN: Any = object()  # What the steps work out themselves.
_UNBOUND: Any = type("Unbound", (), {})()
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_MOST_PARTS, _MOST_ITEMS, _MOST_BYTES, _DEEPEST = 3000, 20_000, 128 << 20, 10
_LISTS = (list, tuple, watched.WatchedList, watched.CountedList)
_DICTS = (dict, collections.OrderedDict, watched.WatchedDict)
_BY_REPR = (np.dtype, range, types.EllipsisType, pathlib.PurePath)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_BY_DATACLASS = ("__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__")
_NEVER_IMPLICIT = ("__init__", "__post_init__", "__new__", "__init_subclass__", "__del__")


class Unkeyable(Exception):
    """A step reads something whose state cannot be put in a key."""


class Scope(NamedTuple):
    """Where names are looked up."""

    variables: dict[str, Any]
    namespace: Mapping[str, Any]


def closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in contents_of(cell)}


def is_users(function: object) -> bool:
    is_function = isinstance(function, types.FunctionType)
    return is_function and not is_library(function.__globals__.get("__name__"))  # type: ignore[attr-defined]


def mark_of(function: Any) -> str:
    """The name under which a function was instrumented; empty if it was not."""
    last = function.__code__.co_consts[-1:]
    is_marked = last and type(last[0]) is str and last[0].startswith(MARK)
    return last[0][len(MARK) :] if is_marked else ""


def _class_member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return _UNBOUND


class Key:
    """The hash of a reusable computation's code and inputs.

    Attributes:
        objects: The mutable objects that went into it.
        tables: The containers from which single items went into it.
    """

    def __init__(self, program: Program) -> None:
        self._functions = program.functions
        self._hash = xxh3_128()
        self._numbers: dict[int, int] = {}
        self._parts = self._depth = 0
        self.objects: list[Any] = []
        self.tables: list[Any] = []

    def read(self, term: Term, scope: Scope) -> bytes:
        """The digest of what `term` reads. Objects from earlier calls count only by number."""
        self._hash.reset()
        try:
            self._add(self.peek(term, scope))
        except (RecursionError, files.Unstampable) as error:
            raise Unkeyable(repr(error)) from None
        return self._hash.digest()

    def _note(self, *atoms: object) -> None:
        self._hash.update(large.atoms_digest(atoms))

    def peek(self, term: Term, scope: Scope) -> Any:
        """The value of a term; or `UNKNOWN`, once all that it depends on is in the key."""
        kind = type(term)
        if kind is read_paths.Name:
            for names in (scope.variables, scope.namespace, vars(builtins)):
                if term.name in names:
                    return names[term.name]
            return _UNBOUND
        if kind is read_paths.Constant:
            return term.value
        if kind is read_paths.Attribute:
            return self._attribute(self.peek(term.base, scope), term.name)
        if kind is read_paths.Inherited:
            function, owner, receiver = (self.peek(part, scope) for part in term[:3])
            return self._inherited(function, owner, receiver, term.name)
        if kind is read_paths.Item:
            return self._item(self.peek(term.base, scope), self.peek(term.key, scope))
        if kind is read_paths.Call:
            args = [self.peek(part, scope) for part in term.args]
            keywords = {name: self.peek(part, scope) for name, part in term.keywords}
            return self._call(self.peek(term.function, scope), args, keywords)
        if kind is read_paths.Import:
            if purity.is_known_module(term.module):
                return self._module(term.module)
            return self._unknown("refused")  # If this import is reached, nothing is stored.
        if kind is read_paths.Imported:
            return _data_at(term.path)
        values = [self.peek(part, scope) for part in term.parts]
        if kind is read_paths.Operation:
            if term.name in ("tuple", "slice") and all(map(_is_index, values)):
                return tuple(values) if term.name == "tuple" else slice(*values)
            if all(type(value) is int for value in values) and values[-1]:
                return getattr(operator, term.name)(*values)
        return self._unknown(*values)

    def _unknown(self, *values: Any) -> Any:
        for value in values:
            self._add(value)
        return UNKNOWN

    def _attribute(self, base: Any, name: str) -> Any:
        kind = type(base)
        if base is UNKNOWN:
            return UNKNOWN
        if isinstance(base, types.ModuleType):
            if name in vars(base) or is_library(base.__name__):
                return getattr(base, name, _UNBOUND)
            return self._unknown(base)
        if isinstance(base, (*GENERATORS, logging.Logger, Transforms)) and is_library(
            kind.__module__
        ):
            return getattr(base, name, _UNBOUND)
        if package_of(base) == "pandas":
            found = getattr(base, name, len)
            is_method = inspect.isroutine(found)
            return self._unknown(base) if is_method else found
        if isinstance(base, type):
            member = _class_member(base, name)
            is_simple = isinstance(member, types.FunctionType | staticmethod | classmethod)
            if member is not _UNBOUND and (is_simple or not hasattr(type(member), "__get__")):
                return getattr(base, name)
        elif isinstance(_class_member(kind, "__getattribute__"), types.WrapperDescriptorType):
            return self._instance_attribute(base, name)
        return self._unknown(base)

    def _instance_attribute(self, base: Any, name: str) -> Any:
        member = _class_member(type(base), name)
        if type(member) is property and is_users(member.fget):
            return self._implicit_call(member.fget, [base])
        if type(member) is types.MemberDescriptorType:
            return getattr(base, name, _UNBOUND)
        if not hasattr(type(member), "__set__"):
            has_dict = _class_member(type(base), "__dict__") is not _UNBOUND
            if has_dict and name in vars(base):
                return vars(base)[name]
            if is_users(member) or isinstance(member, staticmethod | classmethod):
                return member.__get__(base, type(base))
            if member is not _UNBOUND and not hasattr(type(member), "__get__"):
                return member
        return self._unknown(base)

    def _inherited(self, function: Any, kind: Any, receiver: Any, name: str) -> Any:
        """Follows `super(kind, receiver).name` if that is a method of the user's."""
        order = type(receiver).__mro__
        if function is super and any(base is kind for base in order):
            later = (vars(base) for base in order[order.index(kind) + 1 :])
            member: Any = next((members[name] for members in later if name in members), None)
            if is_users(member):
                return types.MethodType(member, receiver)
        return self._unknown(function, kind, receiver)

    def _item(self, base: Any, index: Any) -> Any:
        kind = type(base)
        if base is not UNKNOWN and is_users(method := _class_member(kind, "__getitem__")):
            return self._implicit_call(method, [base, index])
        is_table = kind in (*_LISTS, *_DICTS, np.ndarray, np.memmap) or package_of(base) == "pandas"
        if kind is collections.defaultdict:
            is_table = large.is_immutable(index) and index in base
        if is_table and _is_index(index):
            self.tables.append(base)
            try:
                return base[index]
            except (LookupError, TypeError, ValueError):
                logger.debug("A key reads a missing item: %r", index)
        return self._unknown(base, index)

    def _implicit_call(self, function: Any, args: list[Any]) -> Any:
        """Adds a call that the code does not spell out, and which nothing can refuse as it runs."""
        if self._functions.get(mark_of(function)) is None:
            raise Unkeyable(f"the function {function.__name__}")
        return self._call(function, args, {})

    def _first_steps(self, owner: Transforms, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Adds a call of `first`, which reads none of the later transforms."""
        if args[0] is UNKNOWN:
            raise Unkeyable("transforms that are made on the way")
        fixed = owner.fixed(*args[:2])
        self._note(len(fixed), len(args), *keywords)
        for step in fixed:
            if transforms.is_albumentations(step):
                self._note(type(step).__name__, *map(purity.version_of, ("albumentations", "cv2")))
                self._add(transforms.settings_of(step))
            else:
                self._call(step, [UNKNOWN], {})
        return self._unknown(*args[2:], *keywords.values())

    def _call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if type(function) is types.MethodType and type(owner := function.__self__) is Transforms:
            if function.__name__ == "first":
                return self._first_steps(owner, args, keywords)
            return self._unknown(*args)
        while function is not UNKNOWN and not isinstance(function, types.FunctionType):
            if type(function) is functools.partial:
                args, keywords = [*function.args, *args], function.keywords | keywords
                function = function.func
            elif isinstance(function, types.MethodType) and is_users(function.__func__):
                function, args = function.__func__, [function.__self__, *args]
            elif is_users(method := _class_member(type(function), "__call__")):
                function, args = method, [function, *args]
            else:
                break
        if is_users(function):
            self._enter(function, args, keywords)
        elif function is not UNKNOWN and purity.kind_of(function) is purity.Kind.UNKNOWN:
            self._note("refused")  # If this call is reached, nothing is stored.
        else:
            self._note(len(args), *keywords)
            self._unknown(function, *args, *keywords.values())
        return UNKNOWN

    def _enter(self, function: Any, args: list[Any] | None, keywords: dict[str, Any]) -> None:
        """Adds what a call of the user's function reads. `args` is None if they are not known."""
        mark, code = mark_of(function), function.__code__
        term = self._functions.get(mark)
        self._note(mark)
        if term is None:  # If this call is reached, nothing is stored.
            return
        if self._depth == _DEEPEST:
            raise Unkeyable("calls that are nested too deeply")
        scope = Scope(closure_of(function), function.__globals__)
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        defaults, keyword_defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        if args is None or stars or len(args) > code.co_argcount or keywords.keys() - named:
            self._note(*keywords)
            self._unknown(
                defaults, tuple(keyword_defaults.items()), *args or (), *keywords.values()
            )
            scope.variables.update(dict.fromkeys(code.co_varnames[: len(named) + stars], UNKNOWN))
        else:
            positional = named[: code.co_argcount]
            scope.variables.update(zip(reversed(positional), reversed(defaults), strict=False))
            scope.variables.update(keyword_defaults | dict(zip(named, args, strict=False)))
            scope.variables.update(keywords)
        self._depth += 1
        self._add(self.peek(term, scope))
        self._depth -= 1

    def _module(self, name: str) -> Any:
        if not purity.is_known_module(name):
            raise Unkeyable(f"the module {name}")
        self._note(name, purity.version_of(name))
        return UNKNOWN

    def _add(self, value: Any) -> None:
        """Puts a whole value in the key."""
        kind = type(value)
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Unkeyable("too many values")
        if kind in large.ATOMS:
            self._note(value)
        elif value is UNKNOWN or value is _UNBOUND:
            self._hash.update(b"?" if value is UNKNOWN else b"!")
        elif kind is tuple:
            self._sequence(value)
        elif kind is slice:
            self._sequence(("slice", value.start, value.stop, value.step))
        elif isinstance(value, _BY_REPR):
            self._note(kind.__name__, repr(value))
        elif isinstance(value, np.generic) and kind is not np.void:
            self._note(value.dtype.str, value.tobytes())
        elif (number := self._numbers.setdefault(id(value), len(self.objects))) < len(self.objects):
            self._note("again", number)
        else:
            self.objects.append(value)
            self._note(kind.__qualname__)
            self._mutable(value)

    def _sequence(self, items: Any) -> None:
        if len(items) > _MOST_ITEMS:
            raise Unkeyable("a long container")
        items = tuple(items)
        if large.all_atoms(items):
            self._note("atoms", items)
        else:
            self._note("items", len(items))
            self._unknown(*items)

    def _mutable(self, value: Any) -> None:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            self._array(value)
        elif kind in (types.FunctionType, types.BuiltinFunctionType):
            self._code_or_instance(value)
        elif kind in (*_LISTS, set, frozenset, collections.deque):
            self._sequence(value)
        elif kind in _DICTS:
            self._sequence(value.keys())
            self._sequence(value.values())
        elif is_plain_image(value):
            self._note(value.mode, value.size, value.getpalette(), value.tobytes())
            self._add(value.info)
        elif kind is re.Pattern:
            self._note(value.pattern, value.flags)
        elif isinstance(value, enum.Enum):
            own = [base for base in kind.__mro__ if not is_library(base.__module__)]
            if any(is_users(m) or type(m) is property for b in own for m in vars(b).values()):
                raise Unkeyable(f"the methods of {kind.__name__}")
            self._unknown(value.name, value.value)
        elif isinstance(value, types.ModuleType):
            self._module(value.__name__)
        elif place := hdf5.place_of(value):
            self._note(place[1], files.stamp_of(place[0]) or id(value))
        elif package_of(value) == "pandas" and kind.__name__ == "Series":
            self._unknown(repr(value.dtype), value.name, value.index.tolist(), value.to_numpy())
            if value.dtype == "category":  # Its `repr` leaves some out.
                self._unknown(value.dtype.categories.tolist())
        elif isinstance(value, GENERATORS) and is_library(kind.__module__):
            pass  # Its methods are never skipped, and neither is a call that is given it.
        elif kind in _NAMESPACES:
            self._add(vars(value))
        else:
            self._code_or_instance(value)

    def _array(self, array: np.ndarray) -> None:
        if array.nbytes > _MOST_BYTES:
            raise Unkeyable("a large array")
        self._note(repr(array.dtype), array.shape, array.strides)
        if array.dtype == object:
            self._sequence(array.ravel())
        elif array.dtype.hasobject or array.dtype.kind == "T":
            raise Unkeyable("an array of records or strings that are held elsewhere")
        else:
            self._hash.update(large.raw_bytes(array))  # type: ignore[arg-type]

    def _code_or_instance(self, value: Any) -> None:
        kind: Any = type(value)
        if value is builtins.open:
            return
        if is_users(value):
            if self._functions.get(mark_of(value)) is None:
                raise Unkeyable(f"the function {value.__name__}")
            self._enter(value, None, {})
            self._add(vars(value))
        elif kind is functools.partial:
            self._unknown(value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType) and is_users(value.__func__):
            self._unknown(value.__func__, value.__self__)
        elif isinstance(value, type) and not is_library(value.__module__):
            self._class(value)
        elif is_plain(kind) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            self._add(kind)
            self._add(tuple(value) if isinstance(value, tuple) else None)
            self._add(getattr(value, "__dict__", None))
            for base in kind.__mro__:
                slots = [n for n, m in vars(base).items() if type(m) is types.MemberDescriptorType]
                self._sequence([getattr(value, name, _UNBOUND) for name in slots])
        elif name := purity.name_of(value):
            if "<locals>" in getattr(value, "__qualname__", ""):
                raise Unkeyable(f"a closure from {name[0]}")
            self._note(*name, getattr(value, "__qualname__", ""), purity.version_of(name[0]))
            self._add(purity.receiver_of(value))
        else:
            raise Unkeyable(f"a {kind.__name__}")

    def _class(self, kind: type) -> None:
        self._note(kind.__qualname__)
        if hasattr(kind, "__exit__"):  # It could swallow an error half-way through a step.
            raise Unkeyable(f"the context manager {kind.__name__}")
        for base in kind.__mro__:
            for name, member in {} if is_library(base.__module__) else vars(base).items():
                is_special = name.startswith("__") and name.endswith("__")
                if isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                if name in _NEVER_IMPLICIT or name.startswith("_abc_") or _is_generated(base, name):
                    continue
                if isinstance(member, types.FunctionType) and not is_special:
                    self._note(name)
                    self._enter(member, None, {})
                elif type(member) is property:
                    self._unknown(name, member.fget)
                elif not is_special or isinstance(member, types.FunctionType):
                    self._unknown(name, member)


def _is_generated(kind: type, name: str) -> bool:
    """Whether a class member came with `dataclass`, `namedtuple` or `__slots__`."""
    member = vars(kind)[name]
    if isinstance(member, types.FunctionType) and "__dataclass_fields__" in vars(kind):
        is_written = inspect.unwrap(member).__code__.co_filename != "<string>" and is_users(member)
        return name in _BY_DATACLASS and not is_written
    return type(member).__name__ in ("member_descriptor", "_tuplegetter")


def _data_at(path: tuple[str, ...]) -> Any:
    """Returns the data that a path leads to in a library's module, or else `UNKNOWN`."""
    value = sys.modules.get(path[0])
    for name in path[1:]:
        if isinstance(value, types.ModuleType):
            value = vars(value).get(name) if is_library(value.__name__) else None
    is_code = value is None or callable(value) or isinstance(value, types.ModuleType)
    return UNKNOWN if is_code else value


def _is_index(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_index, value))
    return type(value) in (int, str, slice, type(None)) or isinstance(value, np.integer | np.str_)
