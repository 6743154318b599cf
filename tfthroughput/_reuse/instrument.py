"""Compiles the user's functions so that chains can be skipped and calls are reported.

`x = augment(decode(path))` in a chain becomes the following, which `runtime` answers:

    with _tft_reuse.chain(ID) as run:
        if run.enters(0):
            x = augment(run.value if run.skips(0) else run.done(0, decode(path)))
            run.done(1)
        else:
            if "x" in run.variables: x = run.variables["x"]

Every call `f(...)` also becomes `_tft_reuse.callee(f)(...)`. Nothing is moved: without a hit, the
function does what the original does, in the same order.
"""

import ast
import collections
import copy
import functools
import importlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from xxhash import xxh3_128_hexdigest

from tfthroughput._reuse import chains
from tfthroughput._reuse.chains import Finder, Link, Step
from tfthroughput._reuse.liveness import Names, bound_by, mentioned
from tfthroughput._reuse.terms import Extractor, Name, Other, Term, is_private, parameters_of
from tfthroughput._rewrite.normalise import RUNTIME, bodies, template
from tfthroughput._rewrite.text import CodeKey, Refusal, Text, key_of, nested_code
from tfthroughput._util.log import logger
from tfthroughput._util.usercode import is_library, is_own_file

BUILTIN = "_tft_reuse"
MARK = "tfthroughput reuse "
# Where Keras's `flow_from_directory` loads one sample after another.
_LIBRARY_LOOP = "BatchFromFilesMixin", "_get_batches_of_transformed_samples"
_UNREAD = {"Match", "TryStar", "AsyncFunctionDef", "Await", "TypeAlias"}
_REFLECTIVE = frozenset({"locals", "globals", "eval", "exec", "vars", "dir", "__import__"})
_NESTED = {ast.Lambda: "<lambda>", ast.GeneratorExp: "<genexpr>"}
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>")
_HIDDEN_STATE = frozenset({"environ", "environb", "bit_generator", "_bit_generator", "__globals__"})
_UNREPORTED = frozenset({"super", "range", "len", "int", "float", "abs", "isinstance"})


@dataclass(frozen=True)
class Chain:
    """The steps of one chain. `draws` is as `chains.draws_behind` gives it."""

    name: str
    file: str
    steps: tuple[Step, ...]
    draws: Mapping[str, frozenset[int]]


@dataclass
class Program:
    """What the instrumented code refers to by name.

    Attributes:
        functions: What each function reads; None if a call of it can never be skipped.
        chains: Every chain.
        libraries: The modules whose `library_loop` is instrumented.
    """

    functions: dict[str, Term | None] = field(default_factory=dict)
    chains: dict[str, Chain] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()


def library_loop(module: str) -> FunctionType | None:
    """The loop over samples in a library's module, if it has one that is instrumented."""
    owner = getattr(importlib.import_module(module), _LIBRARY_LOOP[0], None)
    return getattr(owner, _LIBRARY_LOOP[1], None)


class Instrumenter:
    """Instruments the functions that a source can reach. `compile` is the rewriter's hook."""

    def __init__(self, functions: Collection[FunctionType]) -> None:
        modules = sorted({f.__module__ for f in functions if is_library(f.__module__)})
        loops = {module: loop for module in modules if (loop := library_loop(module))}
        self.program = Program(libraries=tuple(loops))
        own = [f for f in functions if not is_library(f.__globals__.get("__name__"))]
        self._shadowed = _UNREPORTED & {name for f in own for name in f.__globals__}
        found: dict[CodeKey, set[CodeType]] = collections.defaultdict(set)
        for function in [*own, *loops.values()]:
            for code in nested_code(function.__code__):
                if code.co_name not in _INLINE and not is_own_file(code.co_filename):
                    found[key_of(code)].add(code)
        self._texts: dict[CodeKey, Text] = {}
        for key, (code, *others) in found.items():
            if not others and (text := _readable(code)):
                self._texts[key] = text

    def patches(self, split: Mapping[CodeKey, CodeType]) -> dict[CodeKey, CodeType]:
        """New code for every function, beside the code that the rewriter has `split`."""
        texts = {key: text for key, text in self._texts.items() if key not in split}
        return {key: self.compile(text, text.body()) for key, text in texts.items()} | dict(split)

    def compile(self, text: Text, body: list[ast.stmt]) -> CodeType:
        """As `text.compile(body)`. A function that cannot be instrumented is never skipped."""
        if key_of(text.code) in self._texts:
            try:
                return self._instrumented(text, body)
            except (SyntaxError, RecursionError):  # Such as too many nested blocks.
                logger.debug("Could not prepare %s for reuse", text.code, exc_info=True)
        return text.compile(body)

    def _instrumented(self, text: Text, body: list[ast.stmt]) -> CodeType:
        inner = [code for code in nested_code(text.code) if code.co_name not in _INLINE]
        unseen = {(c.co_name, c.co_firstlineno) for c in inner if key_of(c) not in self._texts}
        function = _Function(text, [_unshared(node) for node in body], unseen, self._shadowed)
        code = text.compile(function.emit())
        self.program.functions[function.name] = function.term
        self.program.chains |= function.chains
        return code.replace(co_consts=(*code.co_consts, MARK + function.name))


def _readable(code: CodeType) -> Text | None:
    try:
        text = Text(code)
    except Refusal as refusal:
        logger.debug("No reuse in %s: %s", code, refusal.why)
        return None
    names = mentioned(text.tree)
    is_odd = any(type(node).__name__ in _UNREAD for node in ast.walk(text.tree))
    is_odd |= bool(names & _REFLECTIVE) or any(map(is_private, names))
    return None if is_odd else text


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
        else:
            joined.append(statement)
    statements[:] = joined


def _expression(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    return template(text, at, **parts)[0].value  # type: ignore[attr-defined]


class _Function(ast.NodeTransformer):
    """Instruments one function. Functions nested in it are left for their own turn."""

    def __init__(
        self, text: Text, body: list[ast.stmt], unseen: set[tuple[str, int]], shadowed: Names
    ) -> None:
        _join_payloads(body)
        module = ast.Module(body, [])
        parameters = parameters_of(text.tree.args)
        receiver = text.code.co_varnames[0] if text.code.co_argcount else None
        declared = [n for n in ast.walk(module) if isinstance(n, ast.Global | ast.Nonlocal)]
        outer_names = frozenset(name for node in declared for name in node.names)
        self._body, self._file, self._unseen = body, text.code.co_filename, unseen
        self._extractor = functools.partial(Extractor, text._owner, receiver)
        self._finder = Finder(body, outer_names, self._extractor, self._is_unseen)
        self._draws, bound = chains.draws_behind(body), bound_by(module)
        self._unreported = _UNREPORTED - shadowed - bound - parameters - {*text.code.co_freevars}
        self._replacements: dict[ast.AST, tuple[str, int]] = {}
        self._depth = 0
        self.name = xxh3_128_hexdigest(
            repr((text._owner, text.code.co_varnames, ast.dump(module))).encode()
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
            self.term = Other((self._extractor(None).term(module, bound), *reassigned))

    def _is_unseen(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return node.attr in _HIDDEN_STATE
        if isinstance(node, ast.FunctionDef):
            return any(name == node.name for name, _ in self._unseen)
        return (_NESTED.get(type(node)), getattr(node, "lineno", 0)) in self._unseen

    def emit(self) -> list[ast.stmt]:
        return self._block(ast.Pass(), self._body)

    def _block(self, parent: ast.AST, statements: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        for links in list(self._finder.groups(parent, statements)):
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
        return template(text, links[0].statement, BODY=body)

    def _statement(self, statement: Any) -> ast.stmt:
        if not bodies(statement):
            return self.visit(statement)
        for inner in bodies(statement):
            inner[:] = self._block(statement, inner)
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
        return _expression(f"{BUILTIN}.callee(IT)", function, IT=function)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        function = node.func
        root = function.value if isinstance(function, ast.Attribute) else None
        is_runtime = isinstance(root, ast.Name) and root.id.startswith((f"{RUNTIME}_turn", BUILTIN))
        is_runtime |= isinstance(root, ast.Name) and root.id == RUNTIME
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
        text = f"{BUILTIN}.evaluate({name!r}, lambda {run}: IT)"
        setattr(node, part, _expression(text, link.statement, IT=getattr(node, part)))
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = _comprehension


def _is_write(name: ast.Name) -> bool:
    return not isinstance(name.ctx, ast.Load)
