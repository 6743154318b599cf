"""Copies a started generator that keeps all its state in its parameters, by calling it again.

def transforms(rng=None):
    if rng is None:
        rng = np.random.RandomState()
    while True:
        yield random_transform(rng)
"""

import ast
import inspect
import types
from collections.abc import Iterable
from typing import Any

from tfthroughput._rewrite.flow import is_endless
from tfthroughput._rewrite.normalise import RUNTIME, contains, is_yield
from tfthroughput._rewrite.text import Refusal, Text, parameters_of
from tfthroughput._state.generators import call_with
from tfthroughput._state.large import is_immutable
from tfthroughput._state.pickling import Uncopyable

Place = tuple[str, int, str]


def _place(code: types.CodeType) -> Place:
    """What the leader's rewritten code has in common with the parent's."""
    return code.co_filename, code.co_firstlineno, code.co_name


def state_of(generator: Any) -> tuple[Place, dict[str, Any]] | None:
    """In the leader: which generator this is, and its variables. None unless it is suspended."""
    if inspect.getgeneratorstate(generator) != inspect.GEN_SUSPENDED:
        return None
    variables = dict(generator.gi_frame.f_locals)
    return _place(generator.gi_code), {n: v for n, v in variables.items() if RUNTIME not in n}


def _does_nothing(statement: ast.stmt, values: dict[str, Any]) -> bool:
    if isinstance(statement, ast.If) and not statement.orelse:
        name, _, rest = ast.unparse(statement.test).partition(" ")
        return rest == "is None" and values.get(name) is not None
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_at_its_start(code: types.CodeType, values: dict[str, Any]) -> bool:
    try:
        *setup, loop = Text(code).tree.body
    except Refusal:
        return False
    if not isinstance(loop, ast.While) or not is_endless(loop) or not is_yield(loop.body[-1]):
        return False
    return (
        all(_does_nothing(statement, values) for statement in setup)
        and not any(contains(s, ast.Yield, ast.YieldFrom) for s in loop.body[:-1])
        and values.keys() == {*parameters_of(code), *code.co_freevars}
        and all(is_immutable(values[name]) for name in code.co_freevars)
    )


def restarted(functions: Iterable[types.FunctionType], place: Place, values: dict[str, Any]) -> Any:
    """In the parent: a new generator that goes on as that one would. Raises `Uncopyable`."""
    function = next((f for f in functions if _place(f.__code__) == place), None)
    if function is None or not _is_at_its_start(code := function.__code__, values):
        raise Uncopyable(f"an epoch moves the generator `{place[2]}` on, which cannot be copied")
    cells = tuple(types.CellType(values[name]) for name in code.co_freevars)
    return call_with(types.FunctionType(code, function.__globals__, closure=cells), values)()
