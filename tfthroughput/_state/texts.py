"""Finds the state that only a text names: a query, a format string, or a module's name.

The text may be in the code, or in any variable or attribute that the walk has met.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tfthroughput._rewrite.queries import names_in_query
from tfthroughput._state.code import ANY_MODULE
from tfthroughput._util.libraries import QUERIES

_LONGEST = 1000
_ATTRIBUTES = re.compile(r"[@{]\w*((?:\.\w+|\[\w+\])+)")  # As in `@config.size` and `{0.root}`.
_COMPARES = re.compile(r"[<>]|[=!]=")
_FORMATS = ("format", "format_map", "vformat")


class Texts:
    """The texts that a walk has met, and the functions that may look names up in them."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._querying: dict[int, tuple[dict[str, Any], set[str]]] = {}

    def add(self, values: Iterable[object]) -> None:
        self._found.update(v for v in values if type(v) is str and len(v) < _LONGEST)

    def add_function(self, names: frozenset[str], namespace: dict[str, Any]) -> None:
        """Takes the names that a function mentions, and its globals."""
        for package, calls in QUERIES.items():
            if package in sys.modules and not names.isdisjoint(calls):
                self._querying.setdefault(id(namespace), (namespace, set()))[1].add(package)

    def attributes(self, names: set[str]) -> set[str]:
        """Returns the attributes that code with these names may read through a text."""
        if not self._querying and names.isdisjoint(_FORMATS):
            return set()
        paths = (path for text in self._found for path in _ATTRIBUTES.findall(text))
        return {name for path in paths for name in re.findall(r"\.(\w+)", path)}

    def globals(self) -> Iterator[tuple[dict[str, Any], str]]:
        """Yields the globals that a query may read, with their namespaces."""
        for namespace, packages in self._querying.values():
            found = names_in_query(self._found, is_marked=True)
            if packages != {"pandas"}:
                lines = (
                    text for text in self._found if "\n" not in text and _COMPARES.search(text)
                )
                found |= names_in_query(lines, is_marked=False)
            yield from ((namespace, name) for name in sorted(found & namespace.keys()))

    def modules(self, names: set[str]) -> list[str]:
        """Returns the loaded modules that code with these names may import by a text."""
        loaded = () if names.isdisjoint(ANY_MODULE) else list(sys.modules)
        paths = {text.replace(":", ".").rpartition(".")[0] for text in self._found if loaded}
        return sorted(name for name in loaded if name in self._found or name in paths)
