"""Tells what kind of source was passed, and starts an epoch over it."""

import collections
import dis
import functools
import inspect
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tfthroughput._state import loops
from tfthroughput._state.generators import Call, call_of, is_unstarted
from tfthroughput._state.kinds import is_keras_sequence, package_of
from tfthroughput._state.span import Span
from tfthroughput._util.syntax import nested_code

OPEN_SHARDS = 32  # Fixed, because it decides the order of the data.
ENDED = object()
Kind = Literal["sharded", "indexed", "generator", "iterator", "iterable", "factory", "callable"]


@dataclass(frozen=True)
class Source:
    """Something to read elements from.

    A `callable` is not yet known to be a factory or to give one batch a call; `settled` tells.
    A `generator` holds the `Call` that made it.
    """

    kind: Kind
    value: Any
    shards: tuple[Any, ...] = ()

    def length(self) -> int | None:
        if self.kind != "indexed":
            return None
        kind = type(self.value)
        is_counted = is_keras_sequence(kind) and hasattr(kind, "num_batches")
        return (
            self.value.num_batches
            if is_counted or not hasattr(kind, "__len__")
            else len(self.value)
        )

    @property
    def function(self) -> Any:
        """The generator function that an epoch runs, if that is known."""
        value = self.value.function if self.kind == "generator" else self.value
        value = type(value).__iter__ if self.kind == "iterable" else value
        while isinstance(value, functools.partial) or inspect.ismethod(value):
            value = value.func if isinstance(value, functools.partial) else value.__func__
        return value if inspect.isgeneratorfunction(value) else None

    @property
    def loop(self) -> Any:
        """The generator function of ours that can stand round the source."""
        named = {"indexed": loops.by_index, "callable": loops.by_call}
        return named.get(self.kind, loops.by_iteration)

    @property
    def roots(self) -> dict[str, Any]:
        """What the source holds, by the names that the user knows."""
        if self.kind != "generator":
            return {"source": self.value, "shards": self.shards}
        call = self.value
        names = itertools.chain(call.function.__code__.co_varnames, map(str, itertools.count()))
        return {"": call.function, **dict(zip(names, call.args, strict=False)), **call.kwargs}

    @property
    def keeps_state(self) -> bool:
        """Whether an epoch plainly goes on from what the last one left, as it would without us."""
        if self.kind == "iterator":
            return _rewinds_itself(self.value)
        return self.kind in ("indexed", "iterable", "factory", "sharded")

    @property
    def is_iterator(self) -> bool:
        """Whether a second loop over the plain source would go on where the first stopped."""
        return self.kind in ("generator", "iterator", "callable") and not self.keeps_state

    @property
    def may_rewind(self) -> bool:
        """Whether it may give more after `StopIteration`, and so keep state in that way."""
        return self.kind in ("iterator", "callable")

    @property
    def hook_names(self) -> set[str]:
        """The names in `on_epoch_end` and `on_epoch_begin`, and in the methods that they name."""
        names: set[str] = set()
        waiting = ["on_epoch_end", "on_epoch_begin"]
        for name in waiting if self.kind == "indexed" else ():
            if code := getattr(getattr(type(self.value), name, None), "__code__", None):
                found = {name for part in nested_code(code) for name in part.co_names}
                waiting += found - names
                names |= found
        return names

    def open(self, wrapped: bool = False, span: Span | None = None) -> Iterator[Any]:
        """Starts an epoch. `wrapped` puts `loop` round a source that needs none."""
        if self.kind == "indexed":
            return loops.by_index(self.value, span or Span(), self.length())
        if self.kind == "sharded":
            return interleave(Shards(self))
        if self.kind == "callable":
            return loops.by_call(self.value)
        items = self.value() if self.kind in ("generator", "factory") else self.value
        return loops.by_iteration(items) if wrapped else iter(items)

    def settled(self) -> tuple["Source", Iterator[Any]]:
        """Calls a `callable` once to see which kind it is. Returns that, and the epoch's start."""
        try:
            first = self.value()
        except StopIteration:
            return self, iter(())
        if isinstance(first, Iterator):
            return replace(self, kind="factory"), first
        return self, itertools.chain([first], self.open())


class RoundRobin:
    """Takes one element from each open shard in turn; a shard that ends makes way for the next."""

    def __init__(self, count: int) -> None:
        self._waiting = iter(range(count))
        self.open = collections.deque(itertools.islice(self._waiting, OPEN_SHARDS))

    def advance(self, has_ended: bool) -> None:
        if has_ended:
            self.open.popleft()
            self.open.extendleft(itertools.islice(self._waiting, 1))
        else:
            self.open.rotate(-1)


class Shards:
    """Reads the shards of a source, without touching any random state."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._items: dict[int, Iterator[Any]] = {}
        self.positions: dict[int, int] = collections.defaultdict(int)

    def read(self, shard: int) -> Any:
        """The shard's next element, or `ENDED`."""
        if shard not in self._items:
            self._items[shard] = iter(self.source.value(self.source.shards[shard]))
        element = next(self._items[shard], ENDED)
        self.positions[shard] += 1
        if element is ENDED:
            del self._items[shard]
        return element


def interleave(shards: Shards) -> Iterator[Any]:
    order = RoundRobin(len(shards.source.shards))
    while order.open:
        element = shards.read(order.open[0])
        order.advance(element is ENDED)
        if element is not ENDED:
            yield element


def _rewinds_itself(iterator: Any) -> bool:
    """Whether `__iter__` does something, and then returns the object itself."""
    code = getattr(type(iterator).__iter__, "__code__", None)
    if code is None or not code.co_names:
        return False
    returned, last = list(dis.get_instructions(code))[-2:]
    return last.opname == "RETURN_VALUE" and returned.argval == code.co_varnames[0]


def _refuse_data(value: object) -> None:
    """Raises for data that is already in memory or on disk, naming the right tool."""
    name = type(value).__name__
    is_table = package_of(value) in ("pandas", "tensorflow", "jax", "jaxlib") or name == "Tensor"
    are_arrays = isinstance(value, tuple) and value and all(hasattr(v, "shape") for v in value)
    if hasattr(value, "element_spec"):
        advice = "It is a tf.data.Dataset already: pass it to `fit` as it is, or through `tune`."
    elif isinstance(value, str | bytes | os.PathLike):
        advice = (
            "To read files, pass a generator that loads them, or use "
            "`keras.utils.image_dataset_from_directory` or `tf.data.TextLineDataset`."
        )
    elif (
        isinstance(value, np.ndarray | Mapping) or are_arrays or (is_table and not callable(value))
    ):
        advice = (
            "For data in memory, call `model.fit(x, y)`, or use "
            "`tf.data.Dataset.from_tensor_slices`."
        )
    else:
        return
    raise TypeError(f"`source` must produce batches. Received: a {name}. {advice}")


def source_of(value: Any, shards: tuple[Any, ...] | None = None) -> Source:
    kind = type(value)
    if shards is not None:
        if not callable(value):
            raise TypeError(
                "With `shards`, `source` must be a generator function that takes one shard. "
                f"Received: a {kind.__name__}. Pass `read`, not `read(...)`."
            )
        _check_arguments(value, [None], "With `shards`, it is called with one shard.")
        return Source("sharded", value, shards)
    _refuse_data(value)
    is_class = isinstance(value, type)
    if hasattr(kind, "__getitem__") and (hasattr(kind, "__len__") or hasattr(kind, "num_batches")):
        return Source("indexed", value)
    if is_unstarted(value):
        return Source("generator", call_of(value))
    if kind is map:
        _, arguments, *is_strict = value.__reduce__()  # Only a strict one has a third part.
        loop: Any = loops.by_strict_mapping if is_strict else loops.by_mapping
        return Source("generator", Call(loop, arguments, {}))
    if hasattr(kind, "__next__"):
        return Source("iterator" if hasattr(kind, "__iter__") else "callable", _nexts(value))
    if hasattr(kind, "__iter__"):
        return Source("iterable", value)
    if callable(value):
        _check_arguments(value, [], "Call it yourself, and pass `my_generator(files, 32)`.")
        source = Source("factory", value)
        return source if is_class or source.function else Source("callable", value)
    raise TypeError(
        "`source` must be a generator, a generator function, an object with `__len__` and "
        f"`__getitem__`, an iterable or a callable. Received: a {kind.__name__}."
    )


def _nexts(iterator: Any) -> Any:
    return iterator if hasattr(type(iterator), "__iter__") else iterator.__next__


def _check_arguments(function: Any, arguments: list[None], advice: str) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:
        return  # A builtin without a signature.
    except TypeError as error:
        raise TypeError(f"`source` cannot be called: {error}. {advice}") from None
