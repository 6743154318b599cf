"""Writes a split function. The calls on `_tft` are answered by `_speculate`.

A payload or tail statement goes under `if _tft.full:`, and a block becomes:

    with _tft.iteration(REGION) as iteration:
        if iteration.looks: iteration.open(locals(), globals())
        ...the block's statements...
        if iteration.looks: iteration.close(locals())
    if "x" in turn.results: x = iteration.results.pop("x")

With `_tft.full` true throughout, the function does what the original does.
"""

import ast
import copy
from dataclasses import dataclass
from typing import Any

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.effects import COMPREHENSIONS, Effects, Scope, root_of, sliced_iterator
from tfthroughput._rewrite.flow import Flow, Node
from tfthroughput._rewrite.normalise import (
    appended,
    bodies,
    contains,
    is_yield,
    own_nodes,
    template,
)
from tfthroughput._rewrite.slicing import THIN, WHOLE, Slice, is_fetch
from tfthroughput._rewrite.text import REPORTS
from tfthroughput._util import syntax


@dataclass(frozen=True)
class Region:
    """A parallel region: statements of a loop that a worker can run for one iteration.

    Attributes:
        line: Where it starts.
        inputs: Variables that it reads from before it.
        names: Every name and attribute that it mentions, with the first line that does.
        ignored: Attributes that only the tail uses.
        cursors: Variables that it sets, in every process alike, for later.
        outputs: Variables that it sets for later, whose values come from the worker that ran it.
        unset: Variables that a worker must not see from an earlier iteration.
        cursor_state: Variables that the cursor goes on using, of which each worker has a copy.
        has_cursor: Whether any of it runs in processes that were not given the iteration.
        yielded: The variable that is yielded next, if that is its only output.
        opened: Variables with a file that a `with` has opened for this iteration alone.
    """

    line: int
    inputs: tuple[str, ...]
    names: dict[str, int]
    ignored: frozenset[str]
    cursors: tuple[str, ...]
    outputs: tuple[str, ...]
    unset: tuple[str, ...]
    cursor_state: tuple[str, ...]
    has_cursor: bool
    yielded: str | None
    opened: frozenset[str]


def _expression(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    return template(text, at, **parts)[0].value  # type: ignore[attr-defined]


def reporting_errors(body: list[ast.stmt]) -> list[ast.stmt]:
    """Has each `except` and `finally` tell of its error, which may be a write that was refused."""
    nodes = (node for statement in body for node in own_nodes(statement))
    for node in {node: None for node in nodes if isinstance(node, ast.ExceptHandler | ast.Try)}:
        if clause := node.finalbody if isinstance(node, ast.Try) else node.body:
            clause[:0] = template(f"_tft.{REPORTS}()", node)
    return body


class Emitter:
    """Emits one function; `regions` maps the first statement of each block to that block."""

    def __init__(
        self,
        flow: Flow,
        scope: Scope,
        kept: Slice,
        regions: dict[ast.stmt, tuple[int, list[ast.stmt], Region]],
    ) -> None:
        self._flow, self._scope, self._kept, self._sites = flow, scope, kept, dict(regions)
        self._is_host = bool(regions)
        self._holds_region = {parent for first in regions for parent in flow.of[first].parents}
        self._block_loops = {flow.of[first].loop for first in regions}

    def body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        rest = list(statements)
        while rest:
            if rest[0] in self._sites:
                number, block, region = self._sites.pop(rest[0])
                out += self._block(number, block, region)
                del rest[: len(block)]
            else:
                out += self._statement(self._flow.of[rest.pop(0)])
        return out

    def _block(self, number: int, statements: list[ast.stmt], region: Region) -> list[ast.stmt]:
        loop = self._flow.of[statements[0]].loop
        body = self.body(statements)
        iteration = f"_tft_iteration{number}"
        jumps = {
            node.statement: type(node.statement).__name__.lower()
            for node in self._flow.inside(statements)
            if isinstance(node.statement, ast.Break | ast.Continue) and node.loop is loop
        }

        class Redirect(ast.NodeTransformer):
            def visit(self, node: Any) -> Any:
                if node in jumps:
                    return [*template(f"{iteration}.jump = {jumps[node]!r}", node), ast.Break()]
                return self.generic_visit(node)

        if jumps:
            body = Redirect().visit(ast.Module(body, [])).body
            body = template("for _tft_once in (0,): BODY", statements[0], BODY=body)
        unset = "; ".join(f"{name} = None; del {name}" for name in region.unset) or "pass"
        lines = [
            f"with _tft.iteration({number}) as {iteration}:",
            f" if {iteration}.looks and {iteration}.open(_tft.locals(), _tft.globals()): {unset}",
            " BODY",
            f" if {iteration}.looks: {iteration}.close(_tft.locals())",
            *(
                f"if {n!r} in {iteration}.results: {n} = {iteration}.results.pop({n!r})"
                for n in region.outputs
            ),
            *(f"if {iteration}.jump == {jump!r}: {jump}" for jump in sorted(set(jumps.values()))),
        ]
        return template("\n".join(lines), statements[0], BODY=body)

    def _statement(self, node: Node) -> list[ast.stmt]:
        statement, level = node.statement, self._kept.get(node, 0)
        if isinstance(statement, ast.Global | ast.Nonlocal):
            return []
        inside = self._flow.inside([statement])
        if bodies(statement) and (
            node in self._holds_region or any(n in self._kept for n in inside)
        ):
            return [self._compound(node)]
        if is_yield(statement) and self._is_host:
            return template("if _tft.leaving(): IT", statement, IT=[statement])
        if level == WHOLE:
            text = "with _tft.cursor: IT" if node.effects.may_draw else "IT"
            if names := self._assigned_ahead(node):
                reads = tuple(sorted(map(root_of, node.effects.reads)))
                text = (
                    f"if _tft.once.computes({node.index}, {reads}):\n {text}\n"
                    f" _tft.once.computed({node.index}, {names})\n"
                    f"else: {names}, = _tft.once.received"
                )
            return template(text, statement, IT=[statement])
        thin: list[ast.stmt] = []
        if level == THIN:
            thin = self._thin(node)
        for part in own_nodes(statement):
            if isinstance(part, ast.ExceptHandler):
                part.body[:0] = template("_tft.caught()", part)
        yields = self._is_host and any(is_yield(n.statement) for n in inside)
        draws = yields or any(n.effects.may_draw for n in inside)
        test = "_tft.payload()" if draws else "_tft.full"
        return template(f"if {test}: IT\nelse: THIN", statement, IT=[statement], THIN=thin)

    def _assigned_ahead(self, node: Node) -> str:
        """The variables, if this is a costly assignment in a loop round the loop of each block."""
        effects = node.effects
        is_ahead = node.loop in self._holds_region and self._block_loops.isdisjoint(node.parents)
        is_simple = isinstance(node.statement, ast.Assign) and not (
            contains(node.statement, ast.NamedExpr)
            or effects.changes
            or effects.advances
            or effects.captures
        )
        is_costly = effects.cost >= calls.UNKNOWN
        return ", ".join(sorted(effects.binds)) if is_ahead and is_simple and is_costly else ""

    def _compound(self, node: Node) -> ast.stmt:
        statement: Any = copy.copy(node.statement)
        if isinstance(statement, ast.If | ast.While):
            test = self._pinned(statement.test)
            if node not in self._kept:  # Only the leader can tell; the others go on.
                test = _expression("TEST if _tft.payload() else True", test, TEST=statement.test)
            statement.test = test
        elif isinstance(statement, ast.For):
            items = self._pinned(statement.iter)
            statement.iter = _expression("_tft.pinned(ITEMS)", statement.iter, ITEMS=items)
        elif isinstance(statement, ast.With):
            for item in statement.items:
                item.context_expr = self._pinned(item.context_expr)
        else:
            for handler in statement.handlers:
                handler.body = template("_tft.caught()", handler) + self.body(handler.body)
        for part in ("body", "orelse", "finalbody"):
            if getattr(statement, part, None):
                setattr(statement, part, self.body(getattr(statement, part)) or [ast.Pass()])
        return statement

    def _pinned(self, value: ast.expr) -> ast.expr:
        """`value`, evaluated as part of the cursor."""
        if isinstance(value, ast.Starred):
            return ast.Starred(self._pinned(value.value), ast.Load())
        if not Effects(self._scope, value).may_draw:
            return value
        return _expression("_tft.unpin(_tft.pin(), VALUE)", value, VALUE=value)

    def _thin(self, node: Node) -> list[ast.stmt]:
        """The thin form of a statement. Marks the steps in the statement itself on the way."""
        statement = node.statement
        if is_yield(statement):
            return template("yield", statement)
        if isinstance(statement, ast.Return):
            return template("return", statement)
        keeps_result = is_fetch(node)
        steps = self._steps(statement, node.effects)
        if keeps_result:
            return [syntax.copied(statement)]
        thin: list[ast.stmt] = [ast.copy_location(ast.Expr(step), statement) for step in steps]
        if (call := appended(statement)) and call not in node.effects.steps:
            thin += template("APPEND(None)", statement, APPEND=syntax.copied(call.func))
        return thin

    def _steps(self, node: ast.AST, effects: Effects) -> list[ast.expr]:
        if isinstance(node, ast.Call) and node in effects.steps:
            inner = sliced_iterator(node) or node
            inner.args = list(map(self._pinned, inner.args))
            for keyword in node.keywords:
                keyword.value = self._pinned(keyword.value)
            node.func = _expression("_tft.step(CALLEE)", node, CALLEE=self._pinned(node.func))
            return [syntax.copied(node)]
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Assign):
            children = [node.value, *node.targets]
        if not isinstance(node, COMPREHENSIONS):
            return [step for child in children for step in self._steps(child, effects)]
        values = [child for child in children if isinstance(child, ast.expr)]
        steps = [step for value in values for step in self._steps(value, effects)]
        if not steps and not Effects(self._scope, *(c.iter for c in node.generators)).steps:
            return []
        for clause in node.generators:
            items = self._pinned(clause.iter)
            clause.iter = _expression("_tft.pinned(ITEMS)", clause.iter, ITEMS=items)
            clause.ifs = list(map(self._pinned, clause.ifs))
        return [ast.ListComp(ast.Tuple(steps, ast.Load()), syntax.copied(node.generators))]
