"""Tells whether closing a generator may undo something that it has done."""

import ast
import functools
import inspect
import re
from types import CodeType

from tfthroughput._rewrite.normalise import contains, name_of
from tfthroughput._rewrite.text import Refusal, Text
from tfthroughput._util.log import tolerating
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_own_file

_OF_FILES = re.compile(r"open|file|clos(e|ing)|release|print", re.IGNORECASE)


def _is_about_a_file(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and bool(_OF_FILES.search(name_of(node.func)))


def _undoes(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return not all(_is_about_a_file(item.context_expr) for item in node.items)
    last = node.finalbody if isinstance(node, ast.Try) else ()
    return not all(isinstance(step, ast.Expr) and _is_about_a_file(step.value) for step in last)


@functools.lru_cache(maxsize=4096)
def may_tidy_up(code: CodeType) -> bool:
    """Whether it has a `yield` inside a `with` or ahead of a `finally` that is not for a file."""
    for part in () if is_own_file(code.co_filename) else nested_code(code):
        if part.co_flags & inspect.CO_GENERATOR and part.co_name != "<genexpr>":
            with tolerating("read a generator", Refusal):
                nodes = filter(_undoes, ast.walk(Text(part).tree))
                if any(contains(node, ast.Yield, ast.YieldFrom) for node in nodes):
                    return True
    return False
