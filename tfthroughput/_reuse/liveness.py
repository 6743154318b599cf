"""Which local variables may still be read after each statement.

A variable that is wrongly called dead would be missing after a hit, so every doubt counts as live.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from tfthroughput._rewrite.effects import COMPREHENSIONS
from tfthroughput._rewrite.flow import is_endless
from tfthroughput._rewrite.normalise import DEFERRED, RUNTIME, name_of

Names = frozenset[str]
_NONE: Names = frozenset()
_PASSES_ERRORS_ON = re.compile(r"open|\w*File|load|errstate|catch_warnings|\w*lock")


def mentioned(node: ast.AST) -> Names:
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return frozenset(names.union(*(n.names for n in ast.walk(node) if isinstance(n, ast.Nonlocal))))


def read_by(node: ast.AST, without: ast.AST | None = None) -> Names:
    """The names that `node` loads or deletes, apart from those in its part `without`."""
    if node is without:
        return _NONE
    if isinstance(node, ast.Name):
        return _NONE if isinstance(node.ctx, ast.Store) else frozenset({node.id})
    names = _NONE.union(*(read_by(child, without) for child in ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        own = _NONE.union(*(bound_by(clause.target) for clause in node.generators))
        return names - own | read_by(node.generators[0].iter, without)
    return names | mentioned(node.target) if isinstance(node, ast.AugAssign) else names


def _bindings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
        yield node.name
    if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.comprehension) and child is node.target):
                yield from _bindings(child)


def bound_by(node: ast.AST) -> Names:
    """The names that `node` may assign or delete in its own scope."""
    return frozenset(_bindings(node))


def may_swallow_errors(statement: ast.With) -> bool:
    for item in statement.items:
        manager = item.context_expr
        name = name_of(manager.func if isinstance(manager, ast.Call) else manager)
        if RUNTIME not in mentioned(manager) and not _PASSES_ERRORS_ON.fullmatch(name):
            return True
    return False


class _Exits(NamedTuple):
    """What is live where each kind of jump lands."""

    on_break: Names = _NONE
    on_continue: Names = _NONE
    on_return: Names = _NONE
    on_error: Names = _NONE


class Liveness:
    """The live variables of a list of statements.

    Attributes:
        at_start: Those that may be read before they are assigned.
        after: For each statement, those that may be read once it has ended or failed.
        on_error: For each statement, those that may be read if it fails.
    """

    def __init__(self, body: list[ast.stmt], at_end: Names = _NONE) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.on_error: dict[ast.stmt, Names] = {}
        self.at_start = self._block(body, at_end, _Exits())

    def _block(self, body: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(body):
            self.after[statement] = self.after.get(statement, _NONE) | live | exits.on_error
            self.on_error[statement] = self.on_error.get(statement, _NONE) | exits.on_error
            live = self._statement(statement, live, exits) | exits.on_error
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        if isinstance(node, ast.If):
            branches = self._block(node.body, live, exits) | self._block(node.orelse, live, exits)
            return read_by(node.test) | branches
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, live, exits)
        if isinstance(node, ast.Try):
            return self._try(node, live, exits)
        if isinstance(node, ast.With):
            if may_swallow_errors(node):
                exits = exits._replace(on_error=exits.on_error | live)
            live = self._block(node.body, live, exits)
            for item in reversed(node.items):
                live = live - _targets(item.optional_vars) | read_by(item) | exits.on_error
            return live
        if isinstance(node, ast.Break | ast.Continue):
            return exits.on_break if isinstance(node, ast.Break) else exits.on_continue
        if isinstance(node, ast.Return | ast.Raise):
            return read_by(node) | exits.on_return
        return live - replaced_by(node) | read_by(node)

    def _loop(self, node: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        at_end = _NONE if is_endless(node) else self._block(node.orelse, live, exits)
        header = node.target if isinstance(node, ast.For) else node.test
        top, previous = at_end | read_by(header) | exits.on_error, None
        while top != previous:
            inside = self._block(node.body, top, exits._replace(on_break=live, on_continue=top))
            previous, top = top, top | (inside - _targets(getattr(node, "target", None)))
        return top | read_by(node.iter) if isinstance(node, ast.For) else top

    def _try(self, node: ast.Try, live: Names, exits: _Exits) -> Names:
        if node.finalbody:
            live = self._block(node.finalbody, live, exits)
            exits = _Exits(*(self._block(node.finalbody, names, exits) for names in exits))
        on_error = exits.on_error
        for handler in node.handlers:
            on_error |= self._block(handler.body, live, exits)
            on_error |= read_by(handler.type) if handler.type else _NONE
        live = self._block(node.orelse, live, exits)
        return self._block(node.body, live, exits._replace(on_error=on_error))


def _targets(target: ast.AST | None) -> Names:
    """The plain names in an assignment's target."""
    if isinstance(target, ast.Tuple | ast.List):
        return _NONE.union(*map(_targets, target.elts))
    return frozenset({target.id}) if isinstance(target, ast.Name) else _NONE


def replaced_by(statement: ast.stmt) -> Names:
    """The names that a simple statement is sure to assign."""
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return _targets(statement.target)
    return _NONE.union(*map(_targets, statement.targets if type(statement) is ast.Assign else ()))


def captured_in(body: list[ast.stmt]) -> Names:
    """The names that functions and generator expressions in `body` may read at any later time."""
    nested = (n for statement in body for n in ast.walk(statement) if isinstance(n, DEFERRED))
    return _NONE.union(
        *(read_by(n) if isinstance(n, ast.GeneratorExp) else mentioned(n) for n in nested)
    )
