"""Rewrites one function so that its chains can be skipped and its calls are reported.

`x = augment(decode(path))` in a chain becomes the following, which `runtime` answers:

    with _tft_reuse.chain(ID) as run:
        if run.enters(0):
            x = augment(run.value if run.skips(0) else run.done(0, decode(path)))
            run.done(1)
        else:
            if "x" in run.variables: x = run.variables["x"]

Every call `f(...)` also becomes `_tft_reuse.callee(f)(...)`. Nothing is moved: without a hit, the
function does what the original does, in the same order. Once a chain has proved useless its name is
in `_tft_reuse.idle`, and a copy without the calls on `run` takes its place.
"""

import ast
import copy
import functools
import re
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_hexdigest

from tfthroughput._reuse import chains, read_paths
from tfthroughput._reuse.chains import Finder, Link
from tfthroughput._reuse.liveness import Names, bound_by, mentioned
from tfthroughput._reuse.program import BUILTIN, Chain
from tfthroughput._reuse.read_paths import Extractor, Name, Other, Term, imported_by, parameters_of
from tfthroughput._rewrite.effects import COMPREHENSIONS
from tfthroughput._rewrite.normalise import DEFERRED, RUNTIME, bodies, name_of, template
from tfthroughput._rewrite.text import Text

_RUNTIME_NAME = re.compile(rf"{RUNTIME}(_[a-z]\w*)?")  # `_tft_3` holds a value of the user's.
_NESTED = {ast.Lambda: "<lambda>", ast.GeneratorExp: "<genexpr>"}
_HIDDEN_STATE = frozenset({"environ", "environb", "bit_generator", "_bit_generator", "__globals__"})
_MOST_COPIED = 3000
UNREPORTED = frozenset({"super", "range", "len", "int", "float", "abs", "isinstance"})


def _unshared(node: Any) -> Any:
    """A copy in which no node stands in two places, as some do in the rewriter's output."""
    if isinstance(node, list):
        return [_unshared(item) for item in node]
    if isinstance(node, ast.AST):
        node = copy.copy(node)
        for name, value in ast.iter_fields(node):
            setattr(node, name, _unshared(value))
    return node


def _is_payload(statement: ast.stmt) -> bool:
    test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
    return test in (f"{RUNTIME}.full", f"{RUNTIME}.payload()")


def _is_bookkeeping(statement: ast.stmt) -> bool:
    """Whether this is a plain assignment of the cursor's, such as `i = (i + 1) % len(paths)`."""
    is_assignment = isinstance(statement, ast.Assign | ast.AugAssign)
    return is_assignment and not any(
        isinstance(node, (*DEFERRED, *COMPREHENSIONS, ast.Yield, ast.YieldFrom))
        or (isinstance(node, ast.Call) and getattr(node.func, "id", None) != "len")
        for node in ast.walk(statement)
    )


def _join_payloads(statements: list[ast.stmt]) -> None:
    """Puts consecutive statements that the split has guarded one by one under one guard."""
    joined: list[Any] = []
    for statement in statements:
        for inner in bodies(statement):
            _join_payloads(inner)
        last = joined[-1] if joined and _is_payload(joined[-1]) else None
        yields = last and any(isinstance(node, ast.Yield) for node in ast.walk(last))
        if last and not yields and isinstance(statement, ast.If) and _is_payload(statement):
            if isinstance(statement.test, ast.Call):
                last.body.append(ast.copy_location(ast.Expr(statement.test), statement))
            last.body += statement.body
            last.orelse += statement.orelse
        elif last and not yields and _is_bookkeeping(statement):
            last.body.append(statement)
            last.orelse.append(_unshared(statement))
        else:
            joined.append(statement)
    statements[:] = joined


def _expression(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    return template(text, at, **parts)[0].value  # type: ignore[attr-defined]


def _can_be_copied(node: ast.AST) -> bool:
    """A function of the user's must stand once in the new code, and copies of copies grow fast."""
    parts = list(ast.walk(node))
    nested = (part for part in parts if isinstance(part, DEFERRED))
    is_ours = (isinstance(p, ast.Lambda) and "_tft_run" in parameters_of(p.args) for p in nested)
    return len(parts) < _MOST_COPIED and all(is_ours)


def _is_path(node: ast.AST, path: str) -> bool:
    return isinstance(node, ast.Attribute) and f"{name_of(node.value)}.{node.attr}" == path


def _is_live_chain(node: ast.AST) -> bool:
    opener = node.items[0].context_expr if isinstance(node, ast.With) else None
    is_chain = isinstance(opener, ast.Call) and _is_path(opener.func, f"{BUILTIN}.chain")
    return is_chain or isinstance(node, ast.Lambda)


class _Idle(ast.NodeTransformer):
    """Takes one run's calls and the reports out of a chain, which leaves it as it was written."""

    def __init__(self, run: str) -> None:
        self._run = run

    def _is_on_run(self, node: ast.AST) -> bool:
        receiver = getattr(getattr(node, "func", None), "value", None)
        return getattr(receiver, "id", None) == self._run

    def visit(self, node: Any) -> Any:
        if _is_live_chain(node):  # Such a chain may record, and must then see its calls.
            return node
        if isinstance(node, ast.IfExp) and _is_path(node.test, f"{BUILTIN}.is_recording"):
            return node.orelse
        if isinstance(node, ast.Call) and _is_path(node.func, f"{BUILTIN}.callee"):
            return self.visit(node.args[0])
        if isinstance(node, ast.If) and self._is_on_run(node.test):
            return self.visit(ast.Module(node.body, [])).body
        if isinstance(node, ast.IfExp) and self._is_on_run(node.test):
            return self.visit(node.orelse.args[1])  # type: ignore[attr-defined]
        if isinstance(node, ast.Expr) and self._is_on_run(node.value):
            return None
        return self.generic_visit(node)


class Emitter(ast.NodeTransformer):
    """Instruments one function, but not the functions nested in it.

    Args:
        unseen: The name and line of each nested function that is not instrumented.
        shadowed: Those of `UNREPORTED` that may not be the builtins.
        splitter: Makes the `transforms.Splitter` for its statements.

    Attributes:
        name: A digest of the function's text.
        term: What it reads; None if a call of it can never be skipped.
    """

    def __init__(
        self,
        text: Text,
        body: list[ast.stmt],
        unseen: set[tuple[str, int]],
        shadowed: Names,
        splitter: Callable[[ast.Module], ast.NodeTransformer],
    ) -> None:
        body = _unshared(body)
        _join_payloads(body)
        module = ast.Module(body, [])
        body = splitter(module).visit(module).body
        parameters = parameters_of(text.tree.args)
        receiver = text.code.co_varnames[0] if text.code.co_argcount else None
        declared = [n for n in ast.walk(module) if isinstance(n, ast.Global | ast.Nonlocal)]
        outer_names = frozenset(name for node in declared for name in node.names)
        self._body, self._file, self._unseen = body, text.code.co_filename, unseen
        self._extractor = functools.partial(Extractor, text.owner, receiver)
        self._finder = Finder(body, outer_names, self._extractor, self._is_unseen)
        self._draws, bound = chains.draws_behind(body), bound_by(module)
        self._unreported = UNREPORTED - shadowed - bound - parameters - {*text.code.co_freevars}
        self._replacements: dict[ast.AST, tuple[str, int]] = {}
        self._depth = 0
        self.name = xxh3_128_hexdigest(
            repr((text.owner, text.code.co_varnames, ast.dump(module))).encode()
        )
        self.chains: dict[str, Chain] = {}
        self.term: Term | None = None
        if RUNTIME not in mentioned(module) and not any(
            chains.stores_attribute(node)
            or self._is_unseen(node)
            or isinstance(node, ast.ClassDef)
            or (isinstance(node, ast.Name) and node.id in outer_names and _is_write(node))
            or (isinstance(node, ast.FunctionDef | ast.alias) and bound_by(node) & outer_names)
            for node in ast.walk(module)
        ):
            reassigned = map(Name, sorted(parameters & bound))
            parts = self._extractor(None).term(module, bound), *reassigned
            self.term = Other((*parts, *read_paths.reached_by_imports(module)))

    def _is_unseen(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return node.attr in _HIDDEN_STATE
        if isinstance(node, ast.FunctionDef):
            return any(name == node.name for name, _ in self._unseen)
        return (_NESTED.get(type(node)), getattr(node, "lineno", 0)) in self._unseen

    def emit(self) -> list[ast.stmt]:
        return self._block(self._body)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        for links in list(self._finder.groups(statements)):
            if modules := imported_by(links[0].statement):
                out += template(f"{BUILTIN}.imports(*{modules!r})", links[0].statement)
            out += self._chain(links) if links[0].steps else [self._statement(links[0].statement)]
        return out

    def _register(self, links: list[Link]) -> str:
        name = f"{self.name}-{len(self.chains)}"
        steps = tuple(step for link in links for step in link.steps)
        self.chains[name] = Chain(name, self._file, steps, self._draws)
        return name

    def _chain(self, links: list[Link]) -> list[ast.stmt]:
        name, run = self._register(links), f"_tft_run{self._depth}"
        body: list[ast.stmt] = []
        first = 0
        self._depth += 1
        for link in links:
            self._replacements |= {part: (run, first + n) for n, part in enumerate(link.parts)}
            text, last = "IT", first + len(link.steps) - 1
            if link.is_whole:
                text = f"if {run}.enters({first}):\n IT\n {run}.done({last})\nelse:\n pass"
                for variable in sorted(link.steps[-1].binds):
                    found = f"{run}.variables"
                    text += f"\n if {variable!r} in {found}: {variable} = {found}[{variable!r}]"
            elif link.steps:
                text = f"{run}.enters({first})\nIT"
            body += template(text, link.statement, IT=[self._statement(link.statement)])
            first = last + 1
        self._depth -= 1
        text = f"with {BUILTIN}.chain({name!r}) as {run}: BODY\ndel {run}"
        chain = template(text, links[0].statement, BODY=body)
        if not _can_be_copied(module := ast.Module(body, [])):
            return chain
        text = f"if {name!r} in {BUILTIN}.idle: PLAIN\nelse: CHAIN"
        plain = _Idle(run).visit(_unshared(module)).body
        return template(text, links[0].statement, PLAIN=plain, CHAIN=chain)

    def _statement(self, statement: Any) -> ast.stmt:
        if not bodies(statement):
            return self.visit(statement)
        for inner in bodies(statement):
            inner[:] = self._block(inner)
        for name in ("test", "iter", "target"):
            if hasattr(statement, name):
                setattr(statement, name, self.visit(getattr(statement, name)))
        for item in getattr(statement, "items", ()):
            self.generic_visit(item)
        for handler in getattr(statement, "handlers", ()):
            handler.body[:0] = template(f"{BUILTIN}.caught()", handler)
        return statement

    def visit(self, node: ast.AST) -> Any:
        place = self._replacements.pop(node, None)
        if isinstance(node, ast.GeneratorExp):
            node.generators[0].iter = self.visit(node.generators[0].iter)
        elif isinstance(node, ast.Lambda | ast.FunctionDef):
            self.generic_visit(node.args)
            if isinstance(node, ast.FunctionDef):
                node.decorator_list = [self._reported(self.visit(d)) for d in node.decorator_list]
        elif not isinstance(node, ast.ClassDef):
            node = super().visit(node)
        if place is None:
            return node
        run, step = place
        text = f"{run}.value if {run}.skips({step}) else {run}.done({step}, IT)"
        return _expression(text, node, IT=node)

    def _reported(self, function: ast.expr) -> ast.expr:
        text = f"{BUILTIN}.callee(IT)"
        if chains.is_lookup(function):
            text += f" if {BUILTIN}.is_recording else SAME"
        return _expression(text, function, IT=function, SAME=_unshared(function))

    def visit_Call(self, node: ast.Call) -> ast.Call:
        function = node.func
        root = function.value if isinstance(function, ast.Attribute) else None
        root = root.value if root and _is_path(root, f"{BUILTIN}.transforms") else root  # type: ignore[attr-defined]
        is_runtime = bool(_RUNTIME_NAME.fullmatch(getattr(root, "id", "")))
        self.generic_visit(node)
        if not is_runtime and getattr(function, "id", None) not in self._unreported:
            node.func = self._reported(node.func)
        return node

    def _comprehension(self, node: Any) -> ast.AST:
        part = "value" if isinstance(node, ast.DictComp) else "elt"
        link = self._finder.expression(getattr(node, part))
        if not link.steps or not link.steps[0].may_start:
            return self.generic_visit(node)
        name, run = self._register([link]), "_tft_run"
        self._replacements |= {part: (run, number) for number, part in enumerate(link.parts)}
        self.generic_visit(node)
        plain = _Idle(run).visit(_unshared(node)) if _can_be_copied(node) else None
        text = f"{BUILTIN}.evaluate({name!r}, lambda {run}: IT)"
        setattr(node, part, _expression(text, link.statement, IT=getattr(node, part)))
        text = f"PLAIN if {name!r} in {BUILTIN}.idle else IT" if plain else "IT"
        return _expression(text, node, IT=node, PLAIN=plain)

    visit_ListComp = visit_SetComp = visit_DictComp = _comprehension


def _is_write(name: ast.Name) -> bool:
    return not isinstance(name.ctx, ast.Load)
