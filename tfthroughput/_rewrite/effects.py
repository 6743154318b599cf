"""What one statement reads, writes and costs.

A *path* is a variable or one attribute of it: `order`, `self.position`. A *step* is a call that
returns a value and also changes state, such as `next(ids)` or `self.next_id()`. A statement with
steps has a *thin* form, which takes the steps and computes nothing else.
"""

import ast
from dataclasses import dataclass, field
from typing import Protocol

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.normalise import (
    RUNTIME,
    SCOPES,
    appended,
    contains,
    is_copy_of_part,
    name_of,
)

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
STREAM = "<random>"


@dataclass
class Summary:
    """What calling a function does. Paths are rooted at `0`, `1`, ... for its parameters."""

    cost: float = calls.UNKNOWN
    thin_cost: float = calls.UNKNOWN
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    is_method: bool = False
    rewinds: bool = False


class Scope(Protocol):
    """Looks up what the names in a function stand for."""

    @property
    def has_arrays_on_disk(self) -> bool: ...
    def is_module(self, name: str) -> bool: ...
    def is_repositioned(self, path: str | None) -> bool: ...
    def callees(self, function: ast.expr) -> list[Summary]: ...
    def iteration(self) -> Summary: ...


def path_of(node: ast.AST) -> str | None:
    """The path of the object that an expression is, or is a part of."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Call) and name_of(node.func) == "super":
        return "self"
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        return path_of(node.value)
    return None


def root_of(path: str) -> str:
    return path[0] + path[1:].partition(".")[0]


def sliced_iterator(call: ast.Call) -> ast.Call | None:
    """The inner call of `list(islice(items, n))`, which is a step like `next(items)`."""
    inner = call.args[0] if call.args and name_of(call.func) in ("list", "tuple") else None
    return inner if isinstance(inner, ast.Call) and name_of(inner.func) == "islice" else None


def overlap(one: str, other: str) -> bool:
    return one == other or root_of(one) == other or root_of(other) == one


class Effects:
    """The effects of a simple statement, or of the header of a compound one.

    Attributes:
        reads: Paths whose values are used.
        counts: Paths used only for their length, or to see whether an iterator has ended.
        binds: Names that are assigned.
        changes: Paths changed in place by the statement in its full form.
        advances: Paths changed by its steps, so by the thin form too.
        steps: The step calls.
        captures: Names that a function defined here may read later.
        thin_reads: Paths that the thin form uses; None if there is no such form.
        may_draw: Whether it may draw random numbers or run a rewritten function.
        rewinds: Whether it is there to put a random stream at a given place. Seeding a shared
            stream does not count: the cursor does that, and hands the stream on to the payload.
    """

    def __init__(self, scope: Scope, *nodes: ast.AST) -> None:
        self._scope = scope
        self.reads: set[str] = set()
        self.counts: set[str] = set()
        self.binds: set[str] = set()
        self.changes: set[str] = set()
        self.advances: set[str] = set()
        self.captures: set[str] = set()
        self.steps: list[ast.Call] = []
        self.thin_reads: set[str] | None = set()
        self.cost, self.thin_cost, self.may_draw = calls.TINY / 10, 0.0, False
        self.rewinds = False
        self._hidden: frozenset[str] = frozenset()
        self._weight = 1.0
        for node in nodes:
            self._visit(node)

    def _add(self, paths: set[str], path: str | None) -> None:
        if path and root_of(path) not in self._hidden and root_of(path) != RUNTIME:
            paths.add(path)

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Store):
                self._add(self.reads, node.id)
            if not isinstance(node.ctx, ast.Load):
                self._add(self.binds, node.id)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            self._part(node)
        elif isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, COMPREHENSIONS):
            self._comprehension(node)
        elif isinstance(node, SCOPES):
            used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            self.captures |= used
            self.reads |= used - self._hidden
            self._add(self.binds, getattr(node, "name", None))
        elif isinstance(node, ast.alias):
            self.binds.add(node.asname or root_of(node.name))
        elif isinstance(node, ast.Compare) and path_of(node.comparators[0]) == f"{RUNTIME}.END":
            self._add(self.counts, path_of(node.left))
        else:
            self._other(node)

    def _part(self, node: ast.Attribute | ast.Subscript) -> None:
        is_stream = (name_of(node.value), name_of(node)) == ("bit_generator", "state")
        if not isinstance(node.ctx, ast.Load):
            self._add(self.changes, path_of(node))
            self.rewinds |= is_stream
        self.may_draw |= is_stream
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            self._add(self.reads, path_of(node))
        else:
            self._children(node)

    def _children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self._visit(child)

    def _other(self, node: ast.AST) -> None:
        taken = len(self.steps)
        if isinstance(node, ast.AugAssign):
            self._add(self.reads, path_of(node.target))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            self.cost += calls.UNKNOWN * self._weight
        if is_copy_of_part(node) and self._scope.has_arrays_on_disk:
            self.cost += calls.UNKNOWN
        if isinstance(node, ast.AnnAssign):
            for part in [node.target, node.value] if node.value else []:
                self._visit(part)
        elif call := appended(node):
            # The thin form appends a placeholder, which keeps the length right.
            self._needed(call.func.value)  # type: ignore[attr-defined]
            self._visit(call.args[0])
        else:
            self._children(node)
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Assert) and len(self.steps) > taken:
            self.thin_reads = None
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._discarded(node.value)

    def _discarded(self, call: ast.Call) -> None:
        """A call whose result is thrown away is there to change something."""
        name, receiver = name_of(call.func), self._receiver(call)
        if name == "seed" and name_of(getattr(call.func, "value", call)) == "random":
            self.changes.add(STREAM)
        elif callees := self._scope.callees(call.func):
            self.rewinds = any(callee.rewinds for callee in callees)
        elif not self._scope.is_repositioned(receiver):
            self.rewinds = name in calls.REWINDS
            self._add(self.changes, None if name in calls.HARMLESS else receiver)

    def _receiver(self, call: ast.Call) -> str | None:
        path = path_of(call.func.value) if isinstance(call.func, ast.Attribute) else None
        return None if path is None or self._scope.is_module(root_of(path)) else path

    def _needed(self, node: ast.AST) -> None:
        """Visits an expression that the thin form evaluates too."""
        inner = Effects(self._scope)
        inner._hidden, inner._weight, inner.cost = self._hidden, self._weight, 0.0
        inner._visit(node)
        for kind in ("reads", "counts", "binds", "captures"):
            getattr(self, kind).update(getattr(inner, kind))
        self.advances |= inner.advances | inner.changes
        self.cost += inner.cost
        self.thin_cost += inner.cost
        self.may_draw |= inner.may_draw
        if self.thin_reads is not None:
            self.thin_reads |= inner.reads | inner.counts

    def _comprehension(self, node: ast.AST) -> None:
        clauses: list[ast.comprehension] = node.generators  # type: ignore[attr-defined]
        values = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        stepped = Effects(self._scope, *values, *(c.iter for c in clauses)).steps
        visit = self._needed if stepped else self._visit
        outer = self._hidden, self._weight
        for clause in clauses:
            visit(clause.iter)
            self._hidden |= Effects(self._scope, clause.target).binds
            self._weight *= calls.LOOP_FACTOR
            for test in clause.ifs:
                visit(test)
        for value in values:
            self._visit(value)
        self._hidden, self._weight = outer
        if isinstance(node, ast.GeneratorExp):  # Only its first iterable is evaluated at once.
            later = set(ast.walk(node)) - set(ast.walk(clauses[0].iter))
            self.captures |= {part.id for part in later if isinstance(part, ast.Name)}

    def _call(self, call: ast.Call) -> None:
        name, receiver = name_of(call.func), self._receiver(call)
        first = path_of(call.args[0]) if call.args else None
        if name == "len" and first and not contains(call.args[0], ast.Subscript, ast.Call):
            self._add(self.counts, first)
            return
        callees = self._scope.callees(call.func)
        reads, written = set(), set()
        for callee in callees:
            # A bound method that is held in a variable changes whatever that variable leads to.
            bound_to = receiver or path_of(call.func)
            given = [bound_to] * callee.is_method + [path_of(value) for value in call.args]
            reads |= _bound(callee.reads, given)
            written |= _bound(callee.writes, given)
        if not callees:
            callees = [self._library_call(call, written)]
        written = {path for path in written if root_of(path) not in self._hidden}
        self.may_draw |= name not in calls.INERT or any(callee.reads for callee in callees)
        self.cost += self._weight * max(callee.cost for callee in callees)
        is_own_method = receiver is not None and receiver == root_of(receiver) and reads
        if is_own_method and callees[0].is_method:
            parts: list[ast.AST] = []  # It reads the attributes that it names, not all of them.
            self._add(reads, path_of(call.func))  # The guards find its globals through the object.
        else:
            parts = [call.func.value if receiver else call.func]  # type: ignore[attr-defined]
        for part in [*parts, *call.args, *call.keywords]:
            (self._needed if written else self._visit)(part)
        for path in reads | written:
            self._add(self.reads, path)
        if written:
            self.steps.append(call)
            self.advances |= written
            self.thin_cost += self._weight * max(callee.thin_cost for callee in callees)
            if self.thin_reads is not None:
                self.thin_reads |= reads | written

    def _library_call(self, call: ast.Call, written: set[str]) -> Summary:
        name, receiver = name_of(call.func), self._receiver(call)
        first = call.args[0] if call.args else None
        if inner := sliced_iterator(call):
            name, first = "next", inner.args[0]
        if name in calls.CHANGES_FIRST_ARGUMENT and first is not None:
            self._add(written, path_of(first))
        elif self._scope.is_repositioned(receiver):
            pass  # Where it is left does not matter.
        elif name in calls.ADVANCING or (name == "get" and first is None):
            self._add(written, receiver)
        for keyword in call.keywords:
            if keyword.arg in ("out", "dst") or keyword.arg == "inplace":
                self._add(self.changes, path_of(keyword.value) or receiver)
        if name in ("next", "__next__"):
            return self._scope.iteration()
        cost = calls.cost_of(name)
        return Summary(cost, cost)


def _bound(paths: set[str], given: list[str | None]) -> set[str]:
    """A callee's paths in the caller's terms."""
    bound = set()
    for path in paths:
        root = root_of(path)
        if not root.isdigit():
            bound.add(path)
        elif int(root) < len(given) and (argument := given[int(root)]):
            bound.add(argument + path[len(root) :] if argument == root_of(argument) else argument)
    return bound
