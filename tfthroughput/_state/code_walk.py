"""The half of a walk that follows code: functions, classes and modules, and what they name."""

import builtins
import collections
import functools
import importlib.util
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tfthroughput._rewrite.calls import ANY_ATTRIBUTE, ANY_ENTRY
from tfthroughput._state.code import (
    ANY_MODULE,
    Import,
    Slot,
    names_in,
    reaches_own_module,
    strings_in,
)
from tfthroughput._state.in_libraries import InLibraries
from tfthroughput._state.kinds import image_iterator_methods, is_dispatcher
from tfthroughput._state.process import WORKING_FOLDER, label_of, settings_set_by
from tfthroughput._state.texts import Texts
from tfthroughput._util.machine import LIMITS
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library, is_user_file, is_users_function

CODE = (types.FunctionType, type, types.ModuleType)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_MOVES = ("chdir", "fchdir")
_TO_PARENTS = ("super", "__mro__", "mro", "__base__", "__bases__")
_ANY_GLOBAL = {"globals", "eval", "exec"}
# What Python, IPython and this package put among the builtins. Any other name is the script's.
_BUILT_IN = {
    *(n for n, v in vars(builtins).items() if type(v) in (type, types.BuiltinFunctionType)),
    *"open print input exit quit help copyright credits license display get_ipython".split(),  # noqa: SIM905
    *("Ellipsis", "NotImplemented", "_", "_tft", "_tft_reuse", "__name__", "__debug__"),
}
_MAKE_CLASSES = ("__new__", "__init__", "__prepare__")  # In a metaclass, they have run already.
_ANNOTATE = ("__annotate__", "__annotate_func__")  # Python 3.14 adds these, for annotations only.
_METHODS = (types.FunctionType, property, staticmethod, classmethod)


class CodeWalk:
    """Queues the globals and class attributes that code can reach. `Walk` visits their values.

    Attributes:
        names: Every name that the user's code mentions.
        functions: The user's functions, by the names under which they can be called.
        slots: The places outside the roots that hold state.
        libraries: The packages with a row in `libraries` that are used.
        unimported: Modules that the code may import and change, and that are not loaded.
        called: The own names of the functions that the code has in globals, under any name.
        has_handlers: Whether any of the user's code catches errors.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        names: Iterable[str],
        follows_code: bool,
        follows_overridden: bool,
        reads_environment: bool,
    ) -> None:
        self.names = set(names)
        self.functions: dict[str, list[types.FunctionType]] = collections.defaultdict(list)
        self.slots: dict[tuple[int, str], Slot] = {}
        self.libraries: set[str] = set()
        self.unimported: set[str] = set()
        self.called: set[str] = set()
        self.has_handlers = False
        self._in_libraries = InLibraries()
        self._follows_code, self._follows_overridden = follows_code, follows_overridden
        self._reads_environment = reads_environment
        self._waiting = collections.deque(roots.items())
        self._by_name: list[tuple[Any, str, str]] = []
        self._overridden: list[Callable[[], None]] = []
        self._classes: dict[type, None] = {}
        self._modules: list[types.ModuleType] = []  # The user's.
        self._assignable: set[str] = set()  # What may come to be an attribute of either.
        self._parts: list[Any] = []
        self._texts: Texts | None = None

    def _visit(self, value: Any, name: str = "") -> None:
        raise NotImplementedError

    @property
    def codes(self) -> set[types.CodeType]:
        return {function.__code__ for found in self.functions.values() for function in found}

    @property
    def strings(self) -> set[str]:
        """The string constants in the user's code."""
        parts = (part for code in self.codes for part in nested_code(code))
        return {text for part in parts for text in part.co_consts if isinstance(text, str)}

    def _follow_named(self) -> None:
        """Follows the methods and module attributes whose names have come up."""
        everything = not ANY_ATTRIBUTE.isdisjoint(self.names)
        any_global = everything or not ANY_ENTRY.isdisjoint(self.names)
        waiting, self._by_name = self._by_name, []
        for owner, name, label in waiting:
            is_global = type(owner) is dict
            if name in self.names or (any_global and _is_users(owner) if is_global else everything):
                self._slot(owner, name, label)
            else:
                self._by_name.append((owner, name, label))
        for kind, name in itertools.product(self._classes, sorted(self._assignable)):
            if name not in vars(kind):
                self._slot(kind, name, f"{kind.__name__}.{name}")
        for module, name in itertools.product(self._modules, sorted(self._assignable)):
            if name not in vars(module):
                self._slot(vars(module), name, f"{module.__name__}.{name}")
        if self._reads_environment and self._follows_code:
            self._follow_settings()
        if everything or not self.names.isdisjoint(_TO_PARENTS):
            overridden, self._overridden = self._overridden, []
            for follow in overridden:
                follow()
            if overridden:
                self._follow_named()

    def _follow_settings(self) -> None:
        """Follows the libraries' settings that the code may change, by a call or by assignment."""
        by_call = settings_set_by(self.names, self.libraries, self.called)
        for slot in (*by_call, *self._in_libraries.assigned(self.names, self._assignable)):
            self._slot(*slot, label_of(slot))

    def _follow_patches(self) -> None:
        """Follows the code that the script has put into libraries."""
        for slot in self._in_libraries.patches(self.names):
            self._slot(*slot, label_of(slot))
        for kind, name in self._in_libraries.new_members(self.libraries):
            is_implicit = type(vars(kind)[name]) is types.FunctionType
            self._method(kind, name, f"{kind.__name__}.{name}", is_implicit)
        self._follow_named()

    def _follow_texts(self, texts: Texts) -> None:
        self.names |= texts.attributes(self.names)
        for namespace, name in texts.globals():
            self._slot(namespace, name, name)
        for module in map(sys.modules.get, texts.modules(self.names)):
            is_new = module not in self._modules and module is not sys.modules["__main__"]
            if is_new and type(module) is types.ModuleType and _is_users_file(module):
                self._waiting.append((module.__name__, module))
        self._follow_named()

    def _slot(self, owner: Any, name: str, label: str) -> None:
        if self._follows_code and (id(owner), name) not in self.slots:
            slot = self.slots[id(owner), name] = Slot(owner, name)
            self._waiting.append((label, slot.get()))

    def _name(self, value: Any, name: str) -> None:
        """Notes that calling `name` runs this function."""
        while isinstance(value, functools.partial | staticmethod | classmethod | types.MethodType):
            value = value.func if isinstance(value, functools.partial) else value.__func__
        if is_dispatcher(value):
            value = value.__wrapped__
        if not isinstance(value, CODE):
            value = getattr(type(value), "__call__", None)  # noqa: B004
        if isinstance(value, types.FunctionType) and not is_library(value.__module__):
            self.functions[name].append(value)

    def _code(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            self._parts.append(value.__name__)
            if is_library(value.__name__):
                self.libraries.add(value.__name__.partition(".")[0])
                self._in_libraries.add(value)
            else:
                self._modules.append(value)
                names = [name for name in vars(value) if not name.startswith("__")]
                self._by_name += [(vars(value), name, name) for name in sorted(names)]
        elif isinstance(value, type):
            self._parts.append(value.__qualname__)
            self._class(value, is_called=True)
        elif is_dispatcher(value):
            self._visit(tuple(value.registry.items()))
        elif is_library(value.__module__) and not is_users_function(value):
            self._parts.append(value.__qualname__)
            self.libraries.add(value.__module__.partition(".")[0])
            self._visit(getattr(value, "__wrapped__", None))
            if "<locals>" in value.__qualname__ and not value.__module__.startswith("tfthroughput"):
                self._closure(value)
        else:
            self.functions[value.__name__].append(value)
            self._follow(value.__code__, value.__globals__)
            self._closure(value)
            self._visit((value.__defaults__, value.__kwdefaults__, vars(value) or None))

    def _closure(self, function: types.FunctionType) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._visit(Slot(cell, "cell_contents").get(), name)

    def _follow(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names = names_in(code)
        self.names |= names.all
        self.has_handlers |= names.catches
        if self._texts:
            self._texts.add(strings_in(code))
            self._texts.add_function(names.all, namespace)
        self._assignable |= names.stored_outside.difference(names.globals)
        for name in names.globals:
            if name in namespace or (name in names.stored_outside and name not in vars(builtins)):
                self._slot(namespace, name, name)
            elif name not in _BUILT_IN and name in vars(builtins):
                self._slot(vars(builtins), name, name)
        values = (namespace[name] for name in names.globals if name in namespace)
        called = {value.__name__ for value in values if type(value) in _FUNCTIONS}
        self.called |= called
        for statement in names.imports:
            self._import(statement, namespace.get("__package__"))
            if any(map(str.isupper, names.stored_outside)):  # It may set a library's attribute.
                inner = (f"{statement.module}.{name}" for name in statement.names)
                self.unimported |= {statement.module, *inner} - sys.modules.keys()
        if is_user_file(code.co_filename):
            if self._reads_environment and not names.all.isdisjoint(("environ", "getenv")):
                for name in sorted(filter(str.isidentifier, strings_in(code) - LIMITS.keys())):
                    self._slot(os.environ, name, label_of(Slot(os.environ, name)))
            if self._reads_environment and not called.union(names.all).isdisjoint(_MOVES):
                self._slot(*WORKING_FOLDER, label_of(WORKING_FOLDER))
            if not _ANY_GLOBAL.isdisjoint(names.globals):
                self._look_up_by_text(code, namespace)
            if not names.all.isdisjoint(ANY_MODULE):
                self._import_by_text(strings_in(code))
            if reaches_own_module(code) and (home := namespace.get("__name__", "")) != "__main__":
                self._visit(sys.modules.get(home))

    def _import(self, statement: Import, package: str | None) -> None:
        module = statement.module
        if statement.level and package:
            module = importlib.util.resolve_name("." * statement.level + module, package)
        if is_library(module):
            self.libraries.add(package := module.partition(".")[0])
            self._in_libraries.add(sys.modules.get(module), sys.modules.get(package))
        elif (loaded := sys.modules.get(module)) is None:
            self.unimported |= {module, *(f"{module}.{name}" for name in statement.names)}
        else:
            self._visit(loaded)
            missing = (name for name in statement.names if name not in vars(loaded))
            self.unimported.update(f"{module}.{name}" for name in missing)
            if "." in module and not statement.names:  # The statement binds the top package.
                self._visit(sys.modules.get(module.partition(".")[0]))

    def _look_up_by_text(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Follows the globals that `globals()` or `eval` may give: its functions, and any named."""
        text = " ".join(strings_in(code))
        for name, value in sorted(namespace.items()):
            if not name.startswith("__") and (name in text or is_users_function(value)):
                self._slot(namespace, name, name)

    def _import_by_text(self, strings: frozenset[str]) -> None:
        """Follows the user's modules whose names start with one of these strings."""
        starts = tuple(text for text in strings if len(text) > 2)
        for name in sorted(name for name in list(sys.modules) if name.startswith(starts)):
            if _is_users_file(sys.modules[name]):
                self._visit(sys.modules[name])

    def _class(self, kind: type, is_called: bool) -> None:
        """Follows a class's members. An overridden one runs only if code reaches for a parent."""
        if isinstance(home := type(kind).__module__, str) and not is_library(home):
            self._class(type(kind), is_called=True)
        defined: set[str] = set()  # By the user's classes, since the last that is a library's.
        for base in kind.__mro__:
            if is_library(base.__module__):
                defined -= vars(base).keys()  # Its method may call the next class's.
                self.libraries.add(base.__module__.partition(".")[0])
                for name, method in image_iterator_methods(base).items():
                    self.functions[name].append(method)
                continue
            if not str(base.__module__).startswith("_cython_"):  # Nothing can be set on those.
                self._classes[base] = None
            inherited = {n for b in kind.__mro__ if is_library(b.__module__) for n in vars(b)}
            for name, member in vars(base).items():
                if name in _ANNOTATE or (name in _MAKE_CLASSES and issubclass(kind, type)):
                    continue
                label = f"{base.__name__}.{name}"
                is_special = name.startswith("__") and name.endswith("__")
                if isinstance(member, _METHODS) or _is_users_descriptor(member):
                    hook = name in ("__init__", "on_epoch_end", "on_epoch_begin")
                    is_implicit = (is_special or name in inherited) and (is_called or not hook)
                    if name in defined and not self._follows_overridden:
                        follow = functools.partial(self._method, base, name, label, is_implicit)
                        self._overridden.append(follow)
                    else:
                        self._method(base, name, label, is_implicit)
                elif not is_special and not name.startswith("_abc_") and _is_data(member):
                    self._slot(base, name, label)
                    if name not in defined and base is not kind:  # The subclass may get its own.
                        self._slot(kind, name, f"{kind.__name__}.{name}")
            defined |= vars(base).keys()

    def _method(self, owner: type, name: str, label: str, is_implicit: bool) -> None:
        """`is_implicit` means that Python or a library calls it, with no mention of its name."""
        if is_implicit:
            self._slot(owner, name, label)
        else:
            self._by_name.append((owner, name, label))


def _is_users(namespace: dict[str, Any]) -> bool:
    """Tells whether these are the globals of a module that is not an installed package's."""
    return is_user_file(namespace.get("__file__") or "<script>")


def _is_users_file(module: object) -> bool:
    namespace = getattr(module, "__dict__", {})
    return "__file__" in namespace and _is_users(namespace)


def _is_data(member: object) -> bool:
    return hasattr(member, "__wrapped__") or not hasattr(type(member), "__get__")


def _is_users_descriptor(member: object) -> bool:
    """Tells whether reading a member may run code, as reading a `cached_property` does."""
    getter = getattr(type(member), "__get__", None)
    return type(getter) is types.FunctionType and not _is_data(member)
