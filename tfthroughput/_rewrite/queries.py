"""Finds the variables that only a text names, as `df.query("size > @least")` does `least`."""

import ast
import dis
import itertools
import keyword
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType

from tfthroughput._util.libraries import QUERIES, QUERIES_IN_WHERE

_CALLS = {call for calls in QUERIES.values() for call in calls} | QUERIES_IN_WHERE
_WORD, _MARKED = re.compile(r"(?<![\w.])[^\W\d]\w*"), re.compile(r"(?<=@)[^\W\d]\w*")
_OWN_CODE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_ARRAY_MODULES = ("np", "numpy", "jnp", "tf", "torch", "ops")  # These have a `where` too.


def names_in_query(texts: Iterable[object], is_marked: bool) -> set[str]:
    """Returns the variables in these texts. In pandas's `query`, only those with `@` are."""
    pattern = _MARKED if is_marked else _WORD
    words = (word for text in texts if isinstance(text, str) for word in pattern.findall(text))
    return set(itertools.filterfalse(keyword.iskeyword, words))


def queried_names(code: CodeType) -> set[str]:
    """Returns the names in the texts that a function's own instructions give to such calls."""
    if _CALLS.isdisjoint(code.co_names):
        return set()
    found, steps = set[str](), list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.opcode in dis.hasname and step.argval in _CALLS:
            rest = itertools.islice(steps, at, None)
            given = itertools.takewhile(lambda later: not later.opname.startswith("CALL"), rest)
            texts = (later.argval for later in given if later.opcode in dis.hasconst)
            found |= names_in_query(texts, is_marked=step.argval == "query")
    return found


def _own_calls(node: ast.AST) -> Iterator[ast.Call]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _OWN_CODE):
            yield from _own_calls(child)
            if isinstance(child, ast.Call):
                yield child


def _texts_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The literal texts that go into these values. A key, as in `config["filter"]`, does not."""
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Call):
            yield from _texts_in([node.func])
        elif not isinstance(node, ast.Subscript):
            yield from _texts_in(ast.iter_child_nodes(node))


def _may_take_any_text(call: ast.Call, name: str) -> bool:
    """Whether the first argument, which is computed, may be a query. That of a k-d tree is not."""
    is_loaded = any(name in calls and package in sys.modules for package, calls in QUERIES.items())
    is_of_arrays = getattr(getattr(call.func, "value", None), "id", None) in _ARRAY_MODULES
    has_neighbours = any(argument.arg == "k" for argument in call.keywords)
    return is_loaded and len(call.args) == 1 and not (is_of_arrays or has_neighbours)


def spell_out_queries(function: ast.FunctionDef, code: CodeType) -> None:
    """Adds `**({} if True else (a, b))` to each query, so that an analysis sees what it reads.

    A text that is not in the call itself may name any of the function's variables.
    """
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for call in list(_own_calls(function)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if name not in _CALLS:
            continue
        given = [*call.args, *(argument.value for argument in call.keywords)]
        texts = list(_texts_in(given if name in QUERIES_IN_WHERE else given[:1]))
        names = names_in_query(texts, is_marked=name == "query")
        if not texts and _may_take_any_text(call, name):
            names = set(filter(str.isidentifier, variables))
        if names:
            read = ast.Tuple([ast.Name(name, ast.Load()) for name in sorted(names)], ast.Load())
            mention = ast.IfExp(ast.Constant(True), ast.Dict([], []), read)
            call.keywords.append(ast.keyword(None, mention))
    ast.fix_missing_locations(function)
