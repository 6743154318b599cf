"""Finds the state inside libraries that is the script's: its settings, patches and accessors."""

import functools
import sys
import types
from collections.abc import Iterator, Set
from typing import Any

from tfthroughput._state.code import Slot, is_heap_type
from tfthroughput._state.settings import is_attribute_setting
from tfthroughput._util import libraries
from tfthroughput._util.usercode import is_library, is_users_function


class InLibraries:
    """Searches the libraries' modules that a walk has met, and those that its code names in them.

    Attributes:
        modules: Those that it has met.
    """

    def __init__(self) -> None:
        self.modules: list[types.ModuleType] = []
        self._searched: set[str] = set()  # Those whose classes have been looked at.

    def add(self, *modules: types.ModuleType | None) -> None:
        for module in modules:
            if module is not None and module not in self.modules:
                self.modules.append(module)

    def _named(self, names: Set[str]) -> Iterator[tuple[Slot, Any]]:
        for module in self.modules:
            for name in sorted(names & vars(module).keys()):
                if type(value := vars(module)[name]) is not types.ModuleType:
                    yield Slot(vars(module), name), value
                elif is_library(value.__name__):
                    self.add(value)

    def assigned(self, names: Set[str], stored: Set[str]) -> Iterator[Slot]:
        """Yields the settings that code with these names may assign to, if it stores to those."""
        for slot, value in self._named(names) if stored else ():
            if slot.name in stored and is_attribute_setting(slot.owner, slot.name, value):
                yield slot

    def patches(self, names: Set[str]) -> Iterator[Slot]:
        """Yields the places where the script has put a function instead of a library's."""
        for slot, value in self._named(names):
            inner = value.func if type(value) is functools.partial else None
            if is_users_function(inner or value) or getattr(inner, "__name__", "") == slot.name:
                yield slot

    def new_members(self, packages: Set[str]) -> Iterator[Slot]:
        """Yields, once each, the methods and accessors that the script has given their classes."""
        for module in (*self.modules, *filter(None, map(sys.modules.get, sorted(packages)))):
            row = libraries.row_of(module.__name__)
            if module.__name__ in self._searched or not (row and row.has_public_settings):
                continue
            self._searched.add(module.__name__)
            for kind in list(vars(module).values()):
                if isinstance(kind, type) and is_heap_type(kind) and is_library(kind.__module__):
                    members = list(vars(kind).items())
                    yield from (Slot(kind, name) for name, one in members if _is_scripts(one))


def _is_scripts(member: object) -> bool:
    """Tells whether it is the user's function or property, or a descriptor of their class."""
    if type(member) in (types.FunctionType, property):
        return is_users_function(getattr(member, "fget", member))
    is_descriptor = type(getattr(type(member), "__get__", None)) is types.FunctionType
    held = getattr(member, "__dict__", {}).values() if is_descriptor else ()
    kinds = (kind for kind in held if isinstance(kind, type))
    return any(is_users_function(method) for kind in kinds for method in vars(kind).values())
