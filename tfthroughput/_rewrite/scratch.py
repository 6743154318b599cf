"""Guesses what is scratch: attributes and positions that each call sets before it uses them."""

import ast
from collections.abc import Container, Iterable, Iterator

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.effects import path_of
from tfthroughput._rewrite.normalise import LOOPS, bodies, contains, own_nodes


def _field(node: ast.AST) -> str | None:
    """`size` for `self.size`, and `params['size']` for `self.params["size"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        owner = _field(node.value)
        return owner and f"{owner}[{node.slice.value!r}]"
    return node.attr if isinstance(node, ast.Attribute) else None


def _reads(nodes: Iterable[ast.AST]) -> list[str | None]:
    parts = [part for node in nodes for part in own_nodes(node)]
    found = [_field(part) for part in parts if isinstance(getattr(part, "ctx", None), ast.Load)]
    return found + [_field(part.target) for part in parts if isinstance(part, ast.AugAssign)]


def _targets(statement: ast.stmt) -> list[ast.expr]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    return [part for part in parts if not isinstance(part, ast.Name)]


def _assignments(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Each assignment to a field, with the statements that surely come after it."""
    for index, statement in enumerate(body):
        if _targets(statement):
            yield statement, body[index + 1 :]
        for inner in bodies(statement):
            yield from _assignments(inner)


def scratch_assignments(body: list[ast.stmt]) -> set[ast.stmt]:
    """Those whose fields this function reads only after them, or which belong to another object."""
    reads, found = _reads(body), set()
    for statement, later in _assignments(body):
        after = _reads(later)
        if all(
            (name := _field(target))
            and (
                reads.count(name) == after.count(name)
                or (isinstance(target, ast.Attribute) and isinstance(target.value, ast.Attribute))
            )
            for target in _targets(statement)
        ):
            found.add(statement)
    return found


def _method_calls(node: ast.AST, names: Container[str]) -> list[str | None]:
    """The receivers of the calls to methods with these names."""
    methods = (part.func for part in own_nodes(node) if isinstance(part, ast.Call))
    return [path_of(m.value) for m in methods if isinstance(m, ast.Attribute) and m.attr in names]


def repositioned(function: ast.FunctionDef, is_generator: bool) -> set[str]:
    """The files, videos and cursors that are read only where they have just been positioned."""
    whole = ast.Module(function.body, [])
    loops = [node for node in own_nodes(whole) if isinstance(node, LOOPS)]
    found = set()
    for scope in [whole] * (not is_generator) + loops:
        inner = [loop for loop in own_nodes(scope) if loop in loops and loop is not scope]
        if not any(contains(loop, ast.Yield, ast.YieldFrom) for loop in inner):
            reads, all_reads = (_method_calls(part, calls.ADVANCING) for part in (scope, whole))
            moved = filter(None, _method_calls(scope, calls.POSITIONING))
            found |= {path for path in moved if 0 < reads.count(path) == all_reads.count(path)}
    return found
