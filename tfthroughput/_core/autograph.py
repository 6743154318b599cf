"""Gets back the user's own version of a function that TensorFlow's AutoGraph has rewritten.

A `def` or a `lambda` inside a `map` function is rewritten along with it. That copy needs
TensorFlow's machinery to run, and its code hides what the user's does.
"""

import sys
from types import CellType, CodeType, FunctionType
from typing import Any

from tfthroughput._util.syntax import nested_code


def _is_rewritten(value: Any) -> bool:
    is_function = isinstance(value, FunctionType)
    return is_function and "__autograph_generated_file" in value.__code__.co_filename


def _signature(code: CodeType) -> tuple[str, ...]:
    return code.co_name, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _original_code(rewritten: CodeType) -> CodeType | None:
    """The one piece of code, in the function that was rewritten, with that name and arguments."""
    cache = sys.modules["tensorflow.python.autograph.impl.api"]._TRANSPILER._cache._cache
    found = [
        code
        for outer, factories in list(cache.items())
        if any(one.module.__file__ == rewritten.co_filename for one in factories.values())
        for code in nested_code(outer)
        if code is not outer and _signature(code) == _signature(rewritten)
    ]
    return found[0] if len(found) == 1 else None


def as_written(function: Any, _within: tuple[Any, ...] = ()) -> Any:
    """`function` with the user's code and the same variables; itself if that cannot be told."""
    if not _is_rewritten(function) or function in _within:
        return function
    code = _original_code(function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if code is None or not cells.keys() >= set(code.co_freevars):
        return function
    closure = [
        CellType(as_written(cell.cell_contents, (*_within, function)))
        if _is_rewritten(cell.cell_contents)
        else cell
        for cell in map(cells.__getitem__, code.co_freevars)
    ]
    own = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(closure))
    own.__kwdefaults__ = function.__kwdefaults__
    return own
