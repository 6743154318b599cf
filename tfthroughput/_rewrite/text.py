"""From a code object to its syntax tree, and back."""

import ast
import collections
import contextlib
import copy
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tfthroughput._rewrite.queries import spell_out_queries
from tfthroughput._util import syntax
from tfthroughput._util.syntax import nested_code

CodeKey = tuple[str, CodeType]  # Code objects compare by value, but without their file.

REPORTS = "handles_error"  # The method of the runtime that a rewritten `except` clause calls.
INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>")  # Such code is a part of the function round it.
# Instructions that depend on what else was compiled with a function, or on its layout.
_INCIDENTAL = ("JUMP", "FOR_ITER", "PUSH_NULL", "NOP", "EXTENDED_ARG", "SETUP", "SEND", "CALL")


USE_MAP_FN = (
    "yield only what names each batch, such as its file names, and load it in a function passed "
    "as `map_fn=`."
)


@dataclass
class Refusal(Exception):
    """Why a source cannot run in parallel, where, and the edit that would allow it."""

    why: str
    fix: str
    file: str | None = None
    line: int | None = None


def key_of(code: CodeType) -> CodeKey:
    return code.co_filename, code


def parameters_of(code: CodeType) -> list[str]:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + starred.bit_count()
    return list(code.co_varnames[:count])


@functools.lru_cache(maxsize=4096)
def has_handlers(code: CodeType) -> bool:
    """Tells whether a function's own statements may catch an error without reporting it."""
    # A `with` statement has a handler too, which only counts if it may be `suppress`.
    count = collections.Counter(dis.opname[opcode] for opcode in code.co_code[::2])
    entered = count["PUSH_EXC_INFO"] + count["SETUP_FINALLY"] + count["SETUP_WITH"]
    has_clauses = entered > count["WITH_EXCEPT_START"] and REPORTS not in code.co_names
    return has_clauses or "suppress" in code.co_names


def patched(code: CodeType, patches: Mapping[CodeKey, CodeType]) -> CodeType:
    """`code` with every rewritten function, itself included, swapped in."""
    code = patches.get(key_of(code), code)
    constants = [patched(c, patches) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_consts=tuple(constants))


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return syntax.parse(text)


def _timed_cells() -> list[str]:
    """The bodies of a notebook's `%%time` cells, which IPython runs without keeping their text."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cells = [cell.lstrip() for cell in shell.history_manager.input_hist_raw] if shell else []
    bodies = [cell.partition("\n")[2] for cell in cells if cell.startswith("%%time")]
    return [shell.transform_cell(body) for body in reversed(bodies)] if shell else []


def _modules(code: CodeType) -> Iterator[ast.Module]:
    """The parsed texts that `code` may have come from."""
    is_timed = code.co_filename.startswith("<timed ")
    for text in _timed_cells() if is_timed else ["".join(linecache.getlines(code.co_filename))]:
        with contextlib.suppress(SyntaxError):  # The caller finds no definition, and says so.
            yield _parse(text)


def _instructions(code: CodeType) -> list[object]:
    return [
        (step.opname.replace("METHOD", "ATTR"), repr(step.argval))
        for part in nested_code(code)
        for step in dis.get_instructions(part)
        if not any(word in step.opname for word in _INCIDENTAL)
        and not isinstance(step.argval, CodeType | frozenset)
        and not (isinstance(step.argval, str) and ("<locals>" in step.argval))
    ]


def _definitions(node: ast.AST, code: CodeType, owner: str) -> Iterator[tuple[ast.AST, str]]:
    """Nodes that could be `code`, each with the name of the class it stands in."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            first = min([child.lineno, *(part.lineno for part in child.decorator_list)])
            if (child.name, first) == (code.co_name, code.co_firstlineno):
                yield child, owner
        elif isinstance(child, ast.Lambda | ast.GeneratorExp):
            name = "<lambda>" if isinstance(child, ast.Lambda) else "<genexpr>"
            if (name, child.lineno) == (code.co_name, code.co_firstlineno):
                yield child, owner
        yield from _definitions(
            child, code, child.name if isinstance(child, ast.ClassDef) else owner
        )


def _at_position(found: list[tuple[Any, str]], code: CodeType) -> list[tuple[Any, str]]:
    """Of the definitions on one line, the innermost that holds the code, where Python says."""
    spans = [p for p in getattr(code, "co_positions", tuple)() if None not in p and any(p[2:])]
    if len(found) < 2 or not spans or not code.co_name.startswith("<"):
        return found
    start, end = min((p[0], p[2]) for p in spans), max((p[1], p[3]) for p in spans)
    return [
        (node, owner)
        for node, owner in found
        if (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)
    ][-1:]


def _as_function(node: ast.AST) -> ast.FunctionDef:
    """A lambda or generator expression as the `def` that it stands for."""
    node = syntax.copied(node)
    if isinstance(node, ast.FunctionDef):
        return node
    function = syntax.parse("def _(source): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    if isinstance(node, ast.Lambda):
        function.args = node.args
        body: ast.stmt = ast.copy_location(ast.Return(node.body), node.body)
    else:
        assert isinstance(node, ast.GeneratorExp)
        function.args.args[0].arg = ".0"
        node.generators[0].iter = ast.Name(".0", ast.Load())
        body = ast.copy_location(ast.Expr(ast.Yield(node.elt)), node.elt)
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = ast.copy_location(ast.If(test, [body], []), test)
            body = ast.copy_location(ast.For(clause.target, clause.iter, [body], []), clause.target)
    function.body = [body]
    return ast.fix_missing_locations(ast.copy_location(function, node))


class Text:
    """The source of one function. Raises `Refusal` if it is missing or out of date."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        found = [place for module in _modules(code) for place in _definitions(module, code, "")]
        matching = {}
        for node, self.owner in _at_position(found, code):
            self.tree = _as_function(node)
            if self._matches():
                matching[ast.dump(node)] = self.tree, self.owner
        place = code.co_filename, code.co_firstlineno
        if len(matching) == 1:
            self.tree, self.owner = matching.popitem()[1]
            spell_out_queries(self.tree, code)
            return
        if matching:
            why = "two lambdas or generator expressions on one line cannot be told apart"
            raise Refusal(why, "Put them on lines of their own.", *place)
        if found:
            why = f"the text of `{code.co_name}` is not the code that is running"
            raise Refusal(why, "Restart Python after editing the file.", *place)
        raise Refusal(
            f"the source text of `{code.co_name}` is not available",
            "Define it in a .py file or a notebook cell.",
        )

    def _matches(self) -> bool:
        try:
            fresh = self.compile(self.body())
        except SyntaxError:
            return False
        if fresh.co_freevars != self.code.co_freevars:
            return False
        if self.code.co_name == "<genexpr>":  # Compiled differently as a `def`.
            return set(fresh.co_names) == set(self.code.co_names) and set(fresh.co_varnames) == set(
                self.code.co_varnames
            )
        instrumented = any(name.startswith("@py") for name in self.code.co_names)
        return instrumented or _instructions(fresh) == _instructions(self.code)

    def body(self, declarations: bool = True) -> list[ast.stmt]:
        """A copy of the statements, with or without their `global` and `nonlocal` lines."""

        class Undeclare(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                if isinstance(node, ast.Global | ast.Nonlocal):
                    return ast.copy_location(ast.Pass(), node)
                is_scope = isinstance(node, ast.FunctionDef | ast.ClassDef)
                return node if is_scope else self.generic_visit(node)

        body = syntax.copied(self.tree.body)
        return body if declarations else [Undeclare().visit(node) for node in body]  # type: ignore[misc]

    def compile(self, body: list[ast.stmt]) -> CodeType:
        """The function's code with another body, and the same closure and line numbers."""
        function = copy.copy(self.tree)
        function.name, function.body, function.decorator_list = "_tft_function", body, []
        free = ", ".join(name for name in self.code.co_freevars if name != "__class__")
        scope = syntax.parse(f"class {self.owner or '_'}:\n def _({free}): pass")
        scope.body[0].body[0].body = [function]  # type: ignore[attr-defined]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(
                ast.fix_missing_locations(scope), self.code.co_filename, "exec", dont_inherit=True
            )
        code = next(c for c in nested_code(module) if c.co_name == function.name)
        names = {n: getattr(self.code, n) for n in ("co_name", "co_qualname") if hasattr(code, n)}
        return code.replace(**names)
