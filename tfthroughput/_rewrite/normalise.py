"""Brings a function's body to the few statement forms that the analysis knows."""

import ast
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tfthroughput._rewrite.text import Refusal
from tfthroughput._util import syntax

RUNTIME = "_tft"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
DEFERRED = (*SCOPES, ast.GeneratorExp)  # What is inside these runs later, if at all.
LOOPS = (ast.For, ast.While)
_ACCEPTED = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Delete, ast.Assert, ast.Pass),
    *(ast.If, ast.For, ast.While, ast.With, ast.Try, ast.FunctionDef, ast.ClassDef),
    *(ast.Return, ast.Raise, ast.Break, ast.Continue),
    *(ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal),
)
_REFLECTIVE = {"locals", "globals", "eval", "exec"}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all below it, without the insides of nested functions and classes."""
    yield node
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from own_nodes(child)


def contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in own_nodes(node))


def bodies(statement: ast.AST) -> list[list[ast.stmt]]:
    """The statement lists directly inside a compound statement."""
    if isinstance(statement, ast.Try):
        handlers = [handler.body for handler in statement.handlers]
        return [statement.body, *handlers, statement.orelse, statement.finalbody]
    if isinstance(statement, ast.If | ast.For | ast.While):
        return [statement.body, statement.orelse]
    return [statement.body] if isinstance(statement, ast.With) else []


def template(text: str, at: Any, **parts: Any) -> list[ast.stmt]:
    """Statements parsed from `text`, on the line of `at`, with names replaced by `parts`."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            value = self.visit(node.value)
            if isinstance(value, list):
                return value or ast.copy_location(ast.Pass(), at)
            return ast.copy_location(ast.Expr(value), at)

    tree = syntax.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return Fill().visit(tree).body


def name_of(node: ast.expr) -> str:
    """The last name in `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def is_yield(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield)


def is_copy_of_part(statement: ast.AST) -> bool:
    """Whether the statement takes `data[i]`, as it is, for the next to store or to hand on."""
    if not (isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Subscript)):
        return False
    is_hoisted = name_of(statement.targets[0]).startswith(RUNTIME)
    return is_hoisted and not contains(statement.value.value, ast.Call)


def appended(statement: ast.AST) -> ast.Call | None:
    """The call, if the statement is `x.append(y)`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        plain = len(call.args) == 1 and not contains(call.func, ast.Call)
        if call.func.attr == "append" and plain and not isinstance(call.args[0], ast.Starred):
            return call
    return None


def spell_out_indexing(body: list[ast.stmt], indexables: set[str]) -> list[ast.stmt]:
    """Writes `data[i]` as a call wherever `data` may have a `__getitem__` that loads."""
    module, names = ast.Module(body, []), set(indexables)
    for node in ast.walk(module):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            made_by = name_of(node.value.func)
            if made_by in indexables or made_by.startswith("flow"):
                names |= {name_of(target) for target in node.targets}

    class Spell(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            self.generic_visit(node)
            is_read = isinstance(node.ctx, ast.Load) and not contains(node.slice, ast.Slice)
            if not is_read or name_of(node.value) not in names - {""}:
                return node
            method = ast.copy_location(ast.Attribute(node.value, "__getitem__", ast.Load()), node)
            return ast.copy_location(ast.Call(method, [node.slice], []), node)

    return Spell().visit(module).body


def _as_if(node: Any) -> ast.stmt:
    """`x = a if test else b` as a statement, each branch of which can have a thin form."""
    choice = node.value
    branches: list[list[ast.stmt]] = [
        [ast.copy_location(ast.Assign(syntax.copied(node.targets), value), node)]
        for value in (choice.body, choice.orelse)
    ]
    return ast.copy_location(ast.If(choice.test, *branches), node)


class Normaliser:
    """Separates computing a value from storing or yielding it.

    Args:
        file: The function's file, for refusals.
        may_change_state: Whether an expression may rebind an attribute or a global.
        may_load: Whether iterating over an expression may be costly.
    """

    def __init__(
        self,
        file: str,
        may_change_state: Callable[[ast.expr], bool],
        may_load: Callable[[ast.expr], bool],
    ) -> None:
        self._file, self._may_change_state, self._may_load = file, may_change_state, may_load
        self._names = (f"{RUNTIME}_{number}" for number in itertools.count())

    def body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        self._check(node)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.YieldFrom):
            item = next(self._names)
            node = template(f"for {item} in ITEMS: yield {item}", node, ITEMS=node.value.value)[0]
        elif isinstance(node, ast.Assign) and self._is_a_choice_of_steps(node.value):
            node = _as_if(node)
        for statements in bodies(node):
            statements[:] = self.body(statements)
        if isinstance(node, ast.For) and not node.orelse and contains(node, ast.Yield):
            return self._unrolled(node) if self._may_load(node.iter) else [node]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield) and node.value.value:
            first, node.value.value = self._hoist(node.value.value, node)
        elif isinstance(node, ast.Return) and node.value:
            first, node.value = self._hoist(node.value, node)
        elif isinstance(node, ast.Assign) and contains(node.value, ast.Call, ast.Subscript):
            if not any(contains(target, ast.Subscript, ast.Attribute) for target in node.targets):
                return [node]
            first, node.value = self._hoist(node.value, node)
        elif isinstance(node, ast.AugAssign) and self._can_go_first(node.value, node.target):
            first, node.value = self._hoist(node.value, node)
        elif (call := appended(node)) and self._can_go_first(call.args[0], call.func):
            first, call.args[0] = self._hoist(call.args[0], node)
        else:
            return [node]
        return [*self._statement(first), node]

    def _is_a_choice_of_steps(self, value: ast.expr) -> bool:
        return isinstance(value, ast.IfExp) and self._may_change_state(value)

    def _can_go_first(self, value: ast.expr, target: ast.expr) -> bool:
        if not contains(value, ast.Call) or contains(target, ast.Call):
            return False
        return not contains(value, ast.NamedExpr) and not self._may_change_state(value)

    def _hoist(self, value: ast.expr, at: ast.stmt) -> tuple[ast.stmt, ast.expr]:
        name = next(self._names)
        return template(f"{name} = VALUE", at, VALUE=value)[0], ast.Name(name, ast.Load())

    def _unrolled(self, loop: ast.For) -> list[ast.stmt]:
        """Makes fetching the next item a statement, so that it can be part of the payload."""
        items, item = next(self._names), next(self._names)
        text = (
            f"{items} = {RUNTIME}.iter(ITEMS)\n"
            "while True:\n"
            f" {item} = {RUNTIME}.next({items}, {RUNTIME}.END)\n"
            f" if {item} is {RUNTIME}.END: break\n"
            f" TARGET = {item}\n"
            " BODY"
        )
        return template(text, loop.iter, ITEMS=loop.iter, TARGET=loop.target, BODY=loop.body)

    def _check(self, node: ast.stmt) -> None:
        if not isinstance(node, _ACCEPTED):
            why = f"a `{type(node).__name__.lower()}` statement is not analysed"
            raise Refusal(why, "Move it into a helper function.", self._file, node.lineno)
        heads = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        heads += [item.context_expr for item in getattr(node, "items", [])]
        for part in (part for head in heads for part in own_nodes(head)):
            if isinstance(part, ast.Yield | ast.YieldFrom) and not (
                isinstance(node, ast.Expr) and part is node.value
            ):
                fix = "Make the `yield` a statement of its own."
                raise Refusal("the value of a `yield` is used", fix, self._file, node.lineno)
            if isinstance(part, ast.Call) and isinstance(part.func, ast.Name):
                name = part.func.id
                if name in _REFLECTIVE or (name == "vars" and not part.args):
                    why = f"`{name}()` hides which variables are used"
                    raise Refusal(why, "Name the variables.", self._file, node.lineno)
