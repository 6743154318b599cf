"""What the argument of one shard leads to, which the guard of shared state does not watch."""

import io
from collections import Counter, deque
from collections.abc import Collection
from numbers import Number
from typing import Any

import numpy as np

from tfthroughput._core.seeding import quick_state
from tfthroughput._state import large, opaque, parts
from tfthroughput._state.code import is_plain
from tfthroughput._state.code_walk import CODE
from tfthroughput._state.walk import Walk

_MOST_BYTES = 16 << 20
# What these do to an order does not depend on what they did in the last epoch.
REORDERS = frozenset({"shuffle", "sort"})


def _contents(value: Any) -> Any:
    """Returns a copy of a list, a set, a deque or a small array, and None for anything else."""
    if isinstance(value, np.ndarray):
        is_fit = value.flags.writeable and value.nbytes <= _MOST_BYTES
        return np.array(value) if is_fit else None
    kind: Any = next((kind for kind in (list, set, deque) if isinstance(value, kind)), None)
    return kind and list(kind.__iter__(value))


def _is_same(old: Any, new: Any, in_any_order: bool) -> bool:
    if isinstance(old, np.ndarray) and not old.dtype.hasobject:
        if old.tobytes() == new.tobytes():
            return True
        return in_any_order and np.sort(old, None).tobytes() == np.sort(new, None).tobytes()
    gather = Counter if in_any_order else list
    return gather(map(id, getattr(old, "flat", old))) == gather(map(id, getattr(new, "flat", new)))


class OwnShard:
    """A shard's argument, as it is before the shard is read.

    Args:
        known: The `id` of each random generator that the source as a whole is seen to hold.

    Attributes:
        generators: Its other random generators, as in a long list of shards, with their states.
    """

    def __init__(self, argument: Any, known: Collection[int]) -> None:
        self.generators: list[tuple[Any, Any]] = []
        self._mappings: list[parts.Mapping] = []
        self._inner: list[parts.Mapping] = []
        self._sequences: list[tuple[Any, Any]] = []
        if large.is_immutable(argument):
            return
        walk = Walk({"": argument}, depth="outline", follows_code=False)
        self.generators = [
            (g, quick_state(g)) for g in walk.random_generators if id(g) not in known
        ]
        given = list(argument) if isinstance(argument, tuple) else [argument]
        self._mappings = [parts.Mapping(value) for value in given if isinstance(value, dict)]
        for value in walk.objects:
            kind: Any = type(value)
            if is_plain(kind) and not isinstance(value, CODE):
                self._mappings.append(parts.Attributes(value))
            elif type(getattr(value, "__dict__", None)) is dict and not isinstance(value, CODE):
                self._inner.append(parts.Attributes(value))  # A library's, such as a `Namespace`.
            if isinstance(value, dict) and not any(value is one for one in given):
                self._inner.append(parts.Mapping(value))
            elif (contents := _contents(value)) is not None:
                self._sequences.append((value, contents))

    def change(self, may_reorder: bool) -> str | None:
        """Returns the name of a change that the next epoch may need. Opening a handle is none."""
        for removed, items in filter(None, (mapping.diff() for mapping in self._mappings)):
            if removed:
                return str(removed[0])
            for name, value in items.items():
                if not (opaque.is_unset_or_open(value) or isinstance(value, io.IOBase)):
                    return str(name)
        for mapping in self._inner:
            removed, items = mapping.diff() or ([], {})
            # Any other new entry is taken for a memo's.
            changed = [k for k, v in items.items() if k in mapping.seen or isinstance(v, Number)]
            if names := [name for name in map(str, (*removed, *changed)) if name[:1] != "_"]:
                return names[0]
        for value, old in self._sequences:
            if not _is_same(old, _contents(value), may_reorder):
                return "shards"
        return None
