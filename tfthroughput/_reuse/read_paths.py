"""What a piece of code reads, as small trees that `keys` can follow without running the code.

`load(self.paths[i])` becomes `Call(Name load, Item(Attribute(Name self, paths), Name i))`, so that
the key holds one path and not the whole shuffled list.
"""

import ast
import collections
from typing import Any, NamedTuple

from tfthroughput._reuse.liveness import COMPREHENSIONS, Names, bound_by
from tfthroughput._rewrite.normalise import RUNTIME

ITERATION = f"{RUNTIME}_iteration"  # How the names of the split's own variables begin.
Term = Any  # One of the classes below.
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv"}
_OPERATORS |= {ast.Mod: "mod"}


class Name(NamedTuple):
    name: str


class Constant(NamedTuple):
    value: Any


class Attribute(NamedTuple):
    base: Term
    name: str


class Item(NamedTuple):
    base: Term
    key: Term


class Operation(NamedTuple):
    """Index arithmetic. `name` is "tuple", "slice" or a function of the module `operator`."""

    name: str
    parts: tuple[Term, ...]


class Call(NamedTuple):
    function: Term
    args: tuple[Term, ...]
    keywords: tuple[tuple[str, Term], ...]


class Inherited(NamedTuple):
    """The attribute `name` of `super(kind, receiver)`. `function` is what `super` stands for."""

    function: Term
    kind: Term
    receiver: Term
    name: str


class Import(NamedTuple):
    module: str


class Imported(NamedTuple):
    """What a function reaches from a module that it imports: a package, and then attributes."""

    path: tuple[str, ...]


class Other(NamedTuple):
    """A value that is only known by running the code, and which depends on all of `parts`."""

    parts: tuple[Term, ...] = ()


def parameters_of(arguments: ast.arguments) -> Names:
    return frozenset(node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg))


class Extractor:
    """Makes terms.

    Args:
        owner: The class that the code stands in, which private attribute names depend on.
        receiver: The first parameter of the function, which `super()` reads.
        without: A part that is left out, because an earlier step covers it.
    """

    def __init__(self, owner: str, receiver: str | None, without: ast.AST | None = None) -> None:
        self._owner, self._receiver, self._without = owner.lstrip("_"), receiver, without

    def term(self, node: ast.AST | None, hidden: Names) -> Term:
        """The term for `node`. The names in `hidden` get their values from the code itself."""
        if node is None:
            return Constant(None)
        if node is self._without:
            return Other()
        if isinstance(node, ast.Constant):
            return Constant(node.value)
        if isinstance(node, ast.Name):
            if node.id == "super" and self._receiver:
                return Other((Name(self._receiver),))
            is_own = node.id in hidden or node.id.startswith(ITERATION)
            return Other() if is_own or type(node.ctx) is ast.Store else Name(node.id)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            if arguments := self._arguments_of_super(node.value, hidden):
                return Inherited(Name("super"), *arguments, self._mangled(node.attr))
            return Attribute(self.term(node.value, hidden), self._mangled(node.attr))
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            return Item(self.term(node.value, hidden), self.term(node.slice, hidden))
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return Operation(_OPERATORS[type(node.op)], self._all([node.left, node.right], hidden))
        if isinstance(node, ast.Slice):
            return Operation("slice", self._all([node.lower, node.upper, node.step], hidden))
        if isinstance(node, ast.Tuple) and not any(type(e) is ast.Starred for e in node.elts):
            return Operation("tuple", self._all(node.elts, hidden))
        if isinstance(node, ast.Call) and not _has_stars(node):
            keywords = tuple((k.arg or "", self.term(k.value, hidden)) for k in node.keywords)
            return Call(self.term(node.func, hidden), self._all(node.args, hidden), keywords)
        return self._other(node, hidden)

    def _arguments_of_super(self, node: ast.expr, hidden: Names) -> tuple[Name, Name] | None:
        """Returns the class and the object, if this is a call of `super` with plain names."""
        if not isinstance(node, ast.Call) or getattr(node.func, "id", None) != "super":
            return None
        names = [getattr(part, "id", None) for part in node.args] or ["__class__", self._receiver]
        is_hidden = node is self._without or hidden & {"super", *names}
        if len(names) != 2 or not (names[0] and names[1]) or is_hidden:
            return None
        return Name(names[0]), Name(names[1])

    def _other(self, node: ast.AST, hidden: Names) -> Term:
        parts: list[Term] = []
        if modules := imported_by(node):
            return Other(tuple(map(Import, modules)))
        if isinstance(node, ast.AnnAssign):  # A local variable's annotation is never evaluated.
            return Other(self._all([node.target, node.value], hidden))
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            parts = [] if node.target.id in hidden else [Name(node.target.id)]
        elif isinstance(node, COMPREHENSIONS):
            parts = [self.term(node.generators[0].iter, hidden)]
            hidden = hidden.union(*(bound_by(clause.target) for clause in node.generators))
        elif isinstance(node, ast.Lambda | ast.FunctionDef):
            parts = [self.term(node.args, hidden), *self._all(_decorators(node), hidden)]
            statements = node.body if isinstance(node.body, list) else []
            hidden = hidden.union(parameters_of(node.args), *map(bound_by, statements))
        inner = [*parts, *self._all(list(ast.iter_child_nodes(node)), hidden)]
        flat = [p for term in inner for p in (term.parts if type(term) is Other else [term])]
        return Other(tuple(term for term in flat if type(term) is not Constant))

    def _all(self, nodes: list[Any], hidden: Names) -> tuple[Term, ...]:
        return tuple(self.term(node, hidden) for node in nodes)

    def _mangled(self, name: str) -> str:
        return f"_{self._owner}{name}" if self._owner and is_private(name) else name


def imported_by(node: ast.AST) -> list[str]:
    """Returns the modules that a statement names, if it is an import."""
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def reached_by_imports(function: ast.AST) -> list[Imported]:
    """Returns a term for each use of a name that one of the function's own imports binds."""
    nodes, homes = list(ast.walk(function)), collections.defaultdict[str, list[str]](list)
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                homes[name].append(f"{imported_by(node)[0]}.{alias.name}")
            else:
                homes[name].append(alias.name if alias.asname else name)
    uses = (
        ast.unparse(n).split(".")
        for n in nodes
        if homes and isinstance(n, ast.Name | ast.Attribute)
    )
    paths = {(*home.split("."), *rest) for name, *rest in uses for home in homes.get(name, ())}
    return [Imported(path) for path in sorted(paths - {path[:-1] for path in paths})]


def is_private(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def _decorators(node: ast.AST) -> list[ast.expr]:
    return getattr(node, "decorator_list", [])


def _has_stars(call: ast.Call) -> bool:
    return any(type(a) is ast.Starred for a in call.args) or any(not k.arg for k in call.keywords)
