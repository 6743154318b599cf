"""The control-flow graph of a function, and which assignments reach which statement."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.effects import STREAM, Effects, Scope, path_of, root_of
from tfthroughput._rewrite.normalise import LOOPS, bodies, contains
from tfthroughput._rewrite.replays import replays

JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Raise)


@dataclass(eq=False)
class Node:
    """A simple statement, or the header of a compound one.

    Attributes:
        parents: The compound statements round it, outermost first.
        weight: A guess at how often it runs.
        index: Its place in `Flow.nodes`; the statements inside it run up to `end`.
        reaching: The (path, node) writes that may be in force when it starts.
        live: The variables whose values may be read from its start onwards.
        tied: The statements that must draw from the same random streams as it does.
    """

    statement: ast.stmt
    effects: Effects
    parents: tuple["Node", ...]
    weight: float
    index: int
    end: int = 0
    successors: set["Node"] = field(default_factory=set)
    reaching: set[tuple[str, "Node"]] = field(default_factory=set)
    live: set[str] = field(default_factory=set)
    may_raise_to: tuple["Node", ...] = ()
    tied: set["Node"] = field(default_factory=set)

    @property
    def loop(self) -> "Node | None":
        """The loop that a `break` or `continue` here refers to."""
        inside = self
        for parent in reversed(self.parents):
            if isinstance(parent.statement, LOOPS) and inside.statement in parent.statement.body:
                return parent
            inside = parent
        return None

    @property
    def used(self) -> set[str]:
        effects = self.effects
        return effects.reads | effects.counts | effects.changes | effects.advances

    @property
    def replaces(self) -> set[str]:
        """The names that are sure to have a new value afterwards."""
        statement = self.statement
        is_sure = not isinstance(statement, (*LOOPS, ast.Try)) and not contains(
            statement, ast.NamedExpr
        )
        return self.effects.binds if is_sure else set()


def _header(statement: ast.stmt) -> list[ast.AST]:
    if isinstance(statement, ast.If | ast.While):
        return [statement.test]
    if isinstance(statement, ast.For):
        return [statement.iter]
    if isinstance(statement, ast.With):
        return list(statement.items)
    if isinstance(statement, ast.Try):
        return [handler.type for handler in statement.handlers if handler.type]
    return [statement]


def _closed_over(node: ast.AST) -> set[str]:
    """The outer paths that the functions stored by a simple statement use when they are called."""
    if isinstance(node, ast.Call) or bodies(node):
        return set()  # A function that is passed on, such as a sort key, is mostly used at once.
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return {path for child in ast.iter_child_nodes(node) for path in _closed_over(child)}
    parts = list(ast.walk(node))
    own = {part.arg for part in parts if isinstance(part, ast.arg)}
    own |= {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)}
    own -= {name for part in parts if isinstance(part, ast.Nonlocal) for name in part.names}
    return {path for path in map(path_of, parts) if path and root_of(path) not in own}


def _until_stable(sets: list[set[Any]]) -> Iterator[None]:
    """Goes round until a round adds nothing to the sets."""
    size = -1
    while size < sum(map(len, sets)):
        size = sum(map(len, sets))
        yield


class Flow:
    """The graph of one function. `entry` stands for whatever was set before it was called."""

    def __init__(self, body: list[ast.stmt], scope: Scope, outer_names: Iterable[str]) -> None:
        self.nodes: list[Node] = []
        self.of: dict[ast.stmt, Node] = {}
        self.scratch: set[ast.stmt] = set()  # Assignments that are guessed not to last.
        self._scope = scope
        self.entry = self._node(ast.Pass(), (), 0.0)
        self._add(body, (), 1.0)
        self.exit = self._node(ast.Pass(), (), 0.0)
        self.entry.successors = {self._link(body, self.exit, {}, ())}
        self.has_replay = False
        self._tie_replays()
        self._closures = self._find_closures()
        for node in self.nodes:
            for reads in filter(None, (node.effects.reads, node.effects.thin_reads)):
                reads.update(self.through_closures(reads))
        bound = {name for node in self.nodes for name in node.effects.binds}
        used = {root_of(path) for node in self.nodes for path in node.used}
        self.entry.effects.binds = (used - bound) | set(outer_names)
        self.captured = bound & {name for node in self.nodes for name in node.effects.captures}
        self._find_reaching()
        self._find_live()

    def inside(self, statements: list[ast.stmt]) -> list[Node]:
        return self.nodes[self.of[statements[0]].index : self.of[statements[-1]].end]

    def lists(self) -> Iterator[list[ast.stmt]]:
        for node in self.nodes:
            yield from filter(None, bodies(node.statement))

    def _node(self, statement: ast.stmt, parents: tuple[Node, ...], weight: float) -> Node:
        effects = Effects(self._scope, *_header(statement))
        node = Node(statement, effects, parents, weight, len(self.nodes), len(self.nodes) + 1)
        self.nodes.append(node)
        self.of[statement] = node
        return node

    def _add(self, statements: list[ast.stmt], parents: tuple[Node, ...], weight: float) -> None:
        for statement in statements:
            node = self._node(statement, parents, weight)
            factors = [1.0]
            if isinstance(statement, LOOPS):
                factors = [calls.LOOP_FACTOR, 1.0]
            elif isinstance(statement, ast.If):
                factors = [calls.BRANCH_FACTOR] * 2
            elif isinstance(statement, ast.Try):
                factors += [calls.TINY] * len(statement.handlers) + [1.0, 1.0]
                node.effects.binds |= {h.name for h in statement.handlers if h.name}
            if isinstance(statement, ast.For):
                target = Effects(self._scope, statement.target)
                node.effects.binds |= target.binds
                node.effects.changes |= target.changes
                node.effects.reads |= target.reads
            for body, factor in zip(bodies(statement), factors, strict=False):
                self._add(body, (*parents, node), weight * factor)
            node.end = len(self.nodes)

    def _tie_replays(self) -> None:
        for rewind, start, members in replays(self.nodes):
            self.has_replay |= start is not rewind
            self._pair_with_seeds(rewind, start, members)
            for node in members:
                node.tied.update(members)
                node.effects.may_draw = True
            if len(set(members)) > 1:  # It only steers draws, and those are no change.
                rewind.effects.changes.clear()

    def _pair_with_seeds(self, rewind: Node, start: Node, members: list[Node]) -> None:
        """A restore undoes a seed since its save. Across a `yield`, the cursor does both."""
        if start.effects.binds:
            for node in members[1 : members.index(rewind)]:
                node.effects.changes.discard(STREAM)
        if set(members) == {rewind}:
            for node in self.nodes:
                if STREAM in node.effects.changes:
                    node.tied.add(rewind)

    def _find_closures(self) -> dict[str, set[str]]:
        """For each variable that holds a local function, what is written for it afterwards."""
        outer: dict[str, set[str]] = {}
        written_later: set[str] = set()
        late: set[str] = set()
        for node in reversed(self.nodes):
            effects = node.effects
            if paths := _closed_over(node.statement):
                late |= paths & written_later
                for name in effects.binds:
                    outer.setdefault(name, set()).update(paths)
            written_later |= effects.binds | effects.changes | effects.advances
        for _ in _until_stable(list(outer.values())):  # One such function may call another.
            for paths in outer.values():
                paths.update(*[outer[name] for name in paths & outer.keys()])
        return {name: paths & late for name, paths in outer.items()}

    def through_closures(self, names: set[str]) -> set[str]:
        """What the local functions among `names` read, of what is written after they are made."""
        return {path for name in names & self._closures.keys() for path in self._closures[name]}

    def _link(
        self,
        statements: list[ast.stmt],
        after: Node,
        jumps: dict[type, Node],
        catchers: tuple[Node, ...],
    ) -> Node:
        """Adds the edges of a statement list that is followed by `after`; returns its start."""
        for statement in reversed(statements):
            node = self.of[statement]
            node.may_raise_to = catchers
            if isinstance(statement, LOOPS):
                inner: dict[type, Node] = {ast.Break: after, ast.Continue: node}
                node.successors.add(self._link(statement.body, node, inner, catchers))
                if not is_endless(statement):
                    node.successors.add(self._link(statement.orelse, after, jumps, catchers))
            elif isinstance(statement, ast.Try):
                node.successors.add(self._link_try(statement, after, jumps, catchers))
            elif isinstance(statement, ast.With):
                swallows = "suppress" in ast.dump(statement.items[0])
                inner_catchers = (*catchers, after) if swallows else catchers
                node.successors.add(self._link(statement.body, after, jumps, inner_catchers))
            elif isinstance(statement, ast.If):
                node.successors |= {
                    self._link(b, after, jumps, catchers) for b in bodies(statement)
                }
            elif isinstance(statement, JUMPS):
                node.successors.add(jumps.get(type(statement), self.exit))
            else:
                node.successors.add(after)
            after = node
        return after

    def _link_try(
        self, statement: ast.Try, after: Node, jumps: dict[type, Node], catchers: tuple[Node, ...]
    ) -> Node:
        if statement.finalbody:
            after = self._link(statement.finalbody, after, jumps, catchers)
            for node in self.inside(statement.finalbody):  # It may be on the way to anywhere.
                node.successors |= set(jumps.values())
            catchers = (*catchers, after)
        handlers = [self._link(h.body, after, jumps, catchers) for h in statement.handlers]
        orelse = self._link(statement.orelse, after, jumps, catchers)
        return self._link(statement.body, orelse, jumps, (*catchers, *handlers))

    def _target(self, node: Node, successor: Node) -> set[str]:
        """The names that are sure to be replaced on the way from `node` to `successor`."""
        statement = node.statement
        if isinstance(statement, ast.For) and successor.statement is statement.body[0]:
            return Effects(self._scope, statement.target).binds
        return node.replaces

    def _edges(self) -> list[tuple[Node, Node, set[str]]]:
        normal = [(n, to, self._target(n, to)) for n in self.nodes for to in n.successors]
        return normal + [(n, to, set()) for n in self.nodes for to in n.may_raise_to]

    def _find_reaching(self) -> None:
        self.edges = sorted(self._edges(), key=lambda edge: edge[0].index)
        for _ in _until_stable([node.reaching for node in self.nodes]):
            for node, successor, replaced in self.edges:
                written = node.effects.binds | node.effects.changes | node.effects.advances
                successor.reaching |= {(path, node) for path in written}
                successor.reaching |= {w for w in node.reaching if root_of(w[0]) not in replaced}

    def _find_live(self) -> None:
        for node in self.nodes:
            node.live = {root_of(path) for path in node.used}
        for _ in _until_stable([node.live for node in self.nodes]):
            for node, successor, replaced in reversed(self.edges):
                node.live |= successor.live - replaced

    def read_on_entry(self, block: list[Node]) -> set[str]:
        """The paths that a run of statements may read before it assigns them."""
        members = set(block)
        edges = [edge for edge in reversed(self.edges) if members.issuperset(edge[:2])]
        paths = {node: node.used for node in block}
        for _ in _until_stable(list(paths.values())):
            for node, successor, replaced in edges:
                paths[node] |= {p for p in paths[successor] if root_of(p) not in replaced}
        return paths[block[0]]


def is_endless(statement: ast.AST) -> bool:
    """Whether the statement is `while True:`."""
    test = statement.test if isinstance(statement, ast.While) else None
    return isinstance(test, ast.Constant) and bool(test.value)
