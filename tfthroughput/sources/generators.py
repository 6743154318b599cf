"""Takes apart a generator that has not started, so that it can be started any number of times."""

import gc
import inspect
import sys
import types
from dataclasses import dataclass
from typing import Any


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
    values = frame.f_locals
    positional = code.co_argcount
    named = positional + code.co_kwonlyargcount
    args = [values[name] for name in code.co_varnames[:positional]]
    kwargs = {name: values[name] for name in code.co_varnames[positional:named]}
    starred = iter(code.co_varnames[named:])
    if code.co_flags & inspect.CO_VARARGS:
        args += values[next(starred)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        kwargs |= values[next(starred)]
    function = types.FunctionType(code, frame.f_globals, closure=_closure(generator))
    return Call(function, tuple(args), kwargs)
