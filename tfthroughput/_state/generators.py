"""Takes apart a generator that has not started, so that it can be started any number of times."""

import gc
import inspect
import operator
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfthroughput._state.kinds import is_image_iterator
from tfthroughput._util.usercode import is_library


def is_unstarted(value: object) -> bool:
    return inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED


@dataclass
class Call:
    """The call that made a generator."""

    function: types.FunctionType
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def _closure(generator: Any) -> tuple[types.CellType, ...]:
    code = generator.gi_code
    holder = generator if sys.version_info >= (3, 11) else generator.gi_frame
    cells = [part for part in gc.get_referents(holder) if isinstance(part, types.CellType)]
    return tuple(cells[len(cells) - len(code.co_freevars) :])  # A frame lists them last.


def call_of(generator: Any) -> Call:
    code, frame = generator.gi_code, generator.gi_frame
    function = types.FunctionType(code, frame.f_globals, closure=_closure(generator))
    return call_with(function, frame.f_locals)


def call_with(function: types.FunctionType, values: dict[str, Any]) -> Call:
    """The call that gives the function's parameters these values."""
    code = function.__code__
    positional = code.co_argcount
    named = positional + code.co_kwonlyargcount
    args = [values[name] for name in code.co_varnames[:positional]]
    kwargs = {name: values[name] for name in code.co_varnames[positional:named]}
    starred = iter(code.co_varnames[named:])
    if code.co_flags & inspect.CO_VARARGS:
        args += values[next(starred)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        kwargs |= values[next(starred)]
    return Call(function, tuple(args), kwargs)


def _resumed_index(self: Any) -> Iterator[Any]:
    """A flow's `_flow_index`, without the reset that it starts with."""
    indices = self._flow_index()
    self.reset = lambda: None
    try:
        first = next(indices)
    finally:
        del self.reset
    yield first
    yield from indices


def reduce_flow_index(generator: Any) -> tuple[Any, ...] | None:
    """For the generator inside an `ImageDataGenerator` flow, how to pickle it.

    It keeps its place in the flow's attributes, so it can be copied even after it has started.
    """
    frame, code = generator.gi_frame, generator.gi_code
    is_resumed = code is _resumed_index.__code__
    if frame is None or not (is_resumed or code.co_name == "_flow_index"):
        return None
    flow = frame.f_locals.get("self")
    if not is_library(frame.f_globals.get("__name__")) or not is_image_iterator(type(flow)):
        return None
    is_new = is_unstarted(generator) and not is_resumed
    return operator.methodcaller("_flow_index") if is_new else _resumed_index, (flow,)
