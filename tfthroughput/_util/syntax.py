"""Parses and copies Python code, whatever other threads and libraries do with `ast`."""

import ast
import copy
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.RLock()


def parse(text: str) -> ast.Module:
    """Is `ast.parse`, which before Python 3.11.8 fails when two threads are in it."""
    with _lock:
        return ast.parse(text)


def copied(tree: T) -> T:
    """Returns a deep copy of a node or of a list of nodes.

    All trees share nodes such as `Load`. IPython's tracebacks give those a `parent`, through which
    a plain deep copy would reach the whole of some library's file.
    """
    roots: Any = tree if isinstance(tree, list) else [tree]
    nodes = (node for root in roots for node in ast.walk(root))
    return copy.deepcopy(tree, {id(n): n for n in nodes if not n._fields and not n._attributes})


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and everything defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
