"""Finds the line of the user's to show with a reason for running serially."""

import dis
import functools
import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from tfthroughput._rewrite.text import Refusal
from tfthroughput._state import loops
from tfthroughput._state.source import Source
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_user_file

_ENTRIES = ("__getitem__", "__next__", "__iter__", "__call__")


def codes_of(source: Source) -> list[CodeType]:
    """The user's function that gives the elements, and then the other methods of its class."""
    value: Any = source.value
    if source.kind == "generator":
        is_map = value.function in (loops.by_mapping, loops.by_strict_mapping)
        value = value.args[0] if is_map else value.function
    while isinstance(value, functools.partial):
        value = value.func
    owner = source.roots.get("self", getattr(value, "__self__", value))
    methods = [member for kind in type(owner).__mro__ for member in vars(kind).values()]
    functions = [value, *(getattr(type(value), name, None) for name in _ENTRIES), *methods]
    codes = [f.__code__ for f in functions if inspect.isfunction(f) or inspect.ismethod(f)]
    codes += [value.gi_code] if inspect.isgenerator(value) else []
    return [code for code in codes if is_user_file(code.co_filename)]


def _line_naming(code: CodeType, name: str) -> int | None:
    for part in nested_code(code):
        starts = {offset: line for offset, line in dis.findlinestarts(part) if line}
        for step in dis.get_instructions(part):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname.startswith(("LOAD", "STORE")) and name in names:
                return starts[max(offset for offset in starts if offset <= step.offset)]
    return None


def located(refusal: Refusal, codes: Sequence[CodeType]) -> Refusal:
    """With the first line that uses what it names, or else the line where the code starts."""
    if refusal.line or not codes:
        return refusal
    for name in reversed(re.findall(r"\w+", "".join(refusal.why.split("`")[1:2]))):
        for code in codes if name not in ("self", "source") else ():
            if line := _line_naming(code, name):
                return replace(refusal, file=code.co_filename, line=line)
    return replace(refusal, file=codes[0].co_filename, line=codes[0].co_firstlineno)
