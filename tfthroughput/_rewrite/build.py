"""Rewrites a source: picks the function whose loop is split, and emits it and its helpers."""

import ast
import linecache
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.effects import STREAM, root_of
from tfthroughput._rewrite.emit import Emitter, Region, reporting_errors
from tfthroughput._rewrite.flow import Flow, Node, is_endless
from tfthroughput._rewrite.normalise import contains, is_yield, name_of, template
from tfthroughput._rewrite.opened import unused_files
from tfthroughput._rewrite.program import Function, Program, names_of, yield_weight
from tfthroughput._rewrite.slicing import THIN, WHOLE, Slice, Slicer, lasting_writes, whole_cost
from tfthroughput._rewrite.split import Candidate, Splitter
from tfthroughput._rewrite.text import (
    INLINE,
    USE_MAP_FN,
    CodeKey,
    Refusal,
    Text,
    key_of,
)
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_own_file

Compiler = Callable[[Text, list[ast.stmt]], CodeType]


@dataclass(frozen=True)
class Rewrite:
    """A split source.

    Attributes:
        host: The function that holds the blocks.
        patches: New code for the host and for the helpers that have a thin form.
        lasting: For each patched generator, the variables that last across a `yield`.
        one_per_iteration: Whether each iteration gives one element, and leaves nothing else.
        is_light: Whether the payload only calls functions that are cheap on small data.
        expects_scratch: Whether the split is right only if some attributes are scratch.
        lasting_attributes: Attributes that are not scratch, such as those that the cursor sets.
        memos: The names of hand-written memos.
        listing: (role, file, line, text) for the lines of the split functions.
        allows_chunks: Whether one task may hold several iterations.
    """

    host: CodeKey
    regions: tuple[Region, ...]
    patches: dict[CodeKey, CodeType]
    lasting: dict[tuple[str, int], frozenset[str]]
    one_per_iteration: bool
    is_light: bool
    listing: tuple[tuple[str, str, int, str], ...]
    expects_scratch: bool
    lasting_attributes: frozenset[str]
    memos: frozenset[str]
    allows_chunks: bool = False


@dataclass
class _Option:
    function: Function
    body: list[ast.stmt]
    flow: Flow
    splitter: Splitter

    @property
    def gain(self) -> float:
        # A block that steps through other functions is the second choice: it needs more checks.
        handicap = 0.9 if is_own_file(self.function.code.co_filename) else 1.0
        if not self.function.is_generator:  # Its results would be copied through the leader.
            handicap = 0.8
        steps = any(node.effects.steps for block in self.splitter.blocks for node in block.nodes)
        return self.splitter.gain / yield_weight(self.flow) * handicap * (0.95 if steps else 1.0)


def rewrite(
    functions: Mapping[str, list[FunctionType]],
    indexables: set[str],
    root: CodeType,
    compile_body: Compiler = Text.compile,
    has_arrays_on_disk: bool = False,
) -> Rewrite:
    """Splits the source that starts in `root`. Raises `Refusal` if nothing can be."""
    program = Program(functions, indexables, has_arrays_on_disk)
    best = _attempt(program, root)
    if program.has_scratch or program.has_repositioned:
        margin = 0.99 if program.has_repositioned else 1.2  # Tracking scratch costs a little.
        other = _attempt(Program(functions, indexables, has_arrays_on_disk, True), root)
        if isinstance(other, _Option) and (
            isinstance(best, Refusal) or other.gain > margin * best.gain
        ):
            best = other
    if isinstance(best, Refusal):
        raise best
    return _emit(best, compile_body)


def _attempt(program: Program, root: CodeType) -> _Option | Refusal:
    if root not in program.all:
        return _obstacle([])
    program.root = program.all[root]
    hosts = [program.root, *program.iterators]
    hosts += [f for f in _reached(hosts) if f not in hosts and f.summary.writes]
    options = []
    for function in hosts:
        if (analysis := function.analyse()) and not _is_library(function):
            body, flow = analysis
            options.append(
                _Option(function, body, flow, Splitter(flow, body, function.outer_names))
            )
    refusals = [f.refusal for f in hosts if f.refusal and (f.is_generator or f.code is root)]
    # A split must save a fair part of its own function, and not be a sideshow in the program.
    least = min(calls.UNKNOWN / 10, max(map(_load, options), default=0.0) / 20)
    useful = [option for option in options if option.gain > max(least, _load(option) / 20)]
    best = max(useful, key=lambda option: option.gain, default=None)
    if best is None:
        return refusals[0] if refusals else _obstacle(options)
    if refusals and is_own_file(best.function.code.co_filename):
        return refusals[0]
    return best


def _is_library(function: Function) -> bool:
    return function.namespace.get("__name__", "").startswith(("keras.", "tf_keras."))


def _load(option: _Option) -> float:
    """The cost of one result of a function, without what it does once at its start."""
    nodes = [n for n in option.flow.nodes if n.loop or not option.function.is_generator]
    return whole_cost(nodes) / yield_weight(option.flow)


def _reached(functions: list[Function]) -> list[Function]:
    found = list(functions)
    for function in found:
        _ = function.summary
        found += sorted(
            function.called - set(found),
            key=lambda f: (f.code.co_filename, f.code.co_firstlineno, f.code.co_code),
        )
    return found


def _obstacle(options: list[_Option]) -> Refusal:
    """Names the statement that ties the costliest line to the iterations before it."""
    ours = [o for o in options if not is_own_file(o.function.code.co_filename)]
    if not ours:
        why = "it is not a Python loop that can be read"
        return Refusal(why, f"Write it as a generator function, or {USE_MAP_FN}")
    option = max(reversed(ours), key=_load)
    flow, file = option.flow, option.function.code.co_filename
    nodes = [n for n in flow.nodes[1:-1] if n.loop] or flow.nodes[1:-1]
    costly = max(nodes, key=lambda node: node.weight * node.effects.cost)
    lasting = dict(lasting_writes(flow, nodes, option.function.outer_names))
    needed = Slicer(flow).close([(costly, WHOLE)])
    for node in sorted(nodes, key=lambda n: (n.index < costly.index, n is costly, n.index)):
        follows = costly in Slicer(flow).close([(node, WHOLE)])
        effects = node.effects
        paths = effects.changes | effects.advances
        carried = effects.binds & costly.loop.live if costly.loop else set()
        written = sorted((paths if node in lasting else set()) | carried)
        names = [p.removeprefix("::") for p in written if not p.startswith(("_tft", STREAM))]
        if follows and names and (node in needed or node in lasting):
            why = f"`{names[0]}` carries loaded data from one loop iteration to the next"
            fix = f"Make each iteration independent of `{names[0]}`, or {USE_MAP_FN}"
            return Refusal(why, fix, file, node.statement.lineno)
    fix = f"Load inside the loop that yields, or {USE_MAP_FN}"
    return Refusal("no part of its loop can run ahead", fix, file, costly.statement.lineno)


def _region(option: _Option, block: Candidate) -> Region:
    flow, kept, function = option.flow, option.splitter.kept, option.function
    members = set(block.nodes)
    exits = {to for node in block.nodes for to in node.successors if to not in members}
    if any(block.nodes[0] in node.successors for node in block.nodes[1:]):
        exits.add(block.nodes[0])
    live = {name for node in exits for name in node.live} | flow.captured
    inputs = {root_of(path) for path in block.inputs if not path.startswith(("::", STREAM))}
    bound = {name for node in block.nodes for name in node.effects.binds}
    computed = {
        root_of(path)
        for node in block.nodes
        if kept.get(node) != WHOLE
        for path in node.effects.binds | node.effects.changes
    }
    outputs = bound & computed & live
    mentions = [part for statement in block.statements for part in ast.walk(statement)]
    named = [part for part in mentions if isinstance(part, ast.Attribute | ast.Name)]
    start = block.statements[0].lineno
    places = sorted(((getattr(p, "lineno", start), name_of(p)) for p in named), reverse=True)
    names = {name: line for line, name in places}
    after = flow.nodes[block.nodes[-1].index + 1]
    yielded = None
    if is_yield(after.statement) and after.parents == block.nodes[0].parents:
        handed = after.effects.reads
        if outputs == handed and not any(handed & node.live for node in after.successors):
            yielded = next(iter(handed), None)
    return Region(
        line=start,
        inputs=tuple(sorted(inputs | (bound & function.outer_names))),
        names=names,
        ignored=_only_for_tail(option, set(names)),
        cursors=tuple(sorted(bound & (live | function.outer_names) - outputs)),
        outputs=tuple(sorted(outputs)),
        unset=tuple(sorted((block.fresh | outputs) - inputs - flow.captured)),
        cursor_state=tuple(sorted({root_of(p) for node in kept if node.loop for p in node.used})),
        has_cursor=any(node in kept for node in block.nodes),
        yielded=yielded,
        opened=dict(unused_files(option.body))[block.statements[0]] - live - function.outer_names,
    )


def _only_for_tail(option: _Option, names: set[str]) -> frozenset[str]:
    """Attributes that the tail writes and that no code run by the block can name."""
    tail = [node for node in option.flow.nodes if option.splitter.kept.get(node) != WHOLE]
    written = {path.partition(".")[2] for node in tail for path in node.effects.changes}
    for function in option.function.program.all:
        is_setup = function.co_name in ("__init__", "on_epoch_end")
        if function not in nested_code(option.function.code) and not is_setup:
            names = names | set(function.co_names)
    nested = [name for code in nested_code(option.function.code) for name in code.co_names]
    if (names | set(nested)) & calls.REFLECTION or option.flow.captured & {"self"}:
        return frozenset()
    inner = {n for code in list(nested_code(option.function.code))[1:] for n in code.co_names}
    return frozenset(written - names - inner - {""})


def _stepped(function: Function, nodes: Iterable[Node], kept: Slice) -> list[Function]:
    """The functions that the thin forms of these statements may call."""
    found = []
    for node in sorted(nodes, key=lambda node: node.index):
        for step in node.effects.steps if kept.get(node) == THIN else []:
            found += function.functions_for(step.func) or function.program.iterators
    return found


def _emit(option: _Option, compile_body: Compiler) -> Rewrite:
    host, flow, kept = option.function, option.flow, option.splitter.kept
    blocks = option.splitter.blocks
    regions = tuple(_region(option, block) for block in blocks)
    inside = {node for block in blocks for node in block.nodes}
    listing = _listing(host, flow, kept, inside)
    one_per_iteration = _is_one_per_iteration(flow, blocks, regions, kept, host)
    waiting = _stepped(host, inside, kept)
    by_start = {b.statements[0]: (n, b.statements, regions[n]) for n, b in enumerate(blocks)}
    body = Emitter(flow, host, kept, by_start).body(option.body)
    body = template("with _tft.finishing: BODY", option.body[0], BODY=reporting_errors(body))
    assert host.text
    patches = {key_of(host.code): compile_body(host.text, [*host.declarations, *body])}
    lasting: dict[tuple[str, int], frozenset[str]] = {}
    attributes = _stored(kept)
    for helper in waiting:
        if key_of(helper.code) not in patches and (analysis := helper.analyse()) and helper.text:
            body, helper_flow = analysis
            thin, names = helper.thin(helper_flow)
            listing += _listing(helper, helper_flow, thin, set(helper_flow.nodes))
            attributes |= _stored(thin)
            waiting += _stepped(helper, helper_flow.nodes, thin)
            body = Emitter(helper_flow, helper, thin, {}).body(body) or [ast.Pass()]
            if helper not in host.program.iterators:
                text = "if _tft.is_stepped(): SPLIT\nelse: PLAIN"
                plain = helper.body(declarations=False)
                body = template(text, helper.text.tree, SPLIT=body, PLAIN=plain)
            body = [*helper.declarations, *body]
            code = patches[key_of(helper.code)] = compile_body(helper.text, body)
            place = code.co_filename, code.co_firstlineno  # Two may share a line.
            lasting[place] = lasting.get(place, frozenset()) | names
    memos = host.program.memos
    for user in host.program.all.values() if memos else ():
        is_whole = user.code.co_name not in INLINE and key_of(user.code) not in patches
        if is_whole and not memos.isdisjoint(names_of(user.code)) and user.text:
            patches[key_of(user.code)] = compile_body(user.text, user.body())
    iteration_cost = option.splitter.gain / max(block.nodes[0].weight for block in blocks)
    loops = any(contains(s, ast.For, ast.While) for block in blocks for s in block.statements)
    is_light = iteration_cost < 10 * calls.TINY and not loops
    scratch = host.program.expects_scratch, frozenset(attributes), memos
    return Rewrite(
        key_of(host.code), regions, patches, lasting, one_per_iteration, is_light, listing, *scratch
    )


def _stored(kept: Slice) -> set[str]:
    """The attributes that these statements set themselves."""
    whole = [node for node, level in kept.items() if level == WHOLE]
    return {path.partition(".")[2] for node in whole for path in node.effects.changes}


def _is_one_per_iteration(
    flow: Flow, blocks: list[Candidate], regions: tuple[Region, ...], kept: Slice, host: Function
) -> bool:
    start = blocks[0].nodes[0]
    skipped = [node for node in flow.nodes if node not in kept and node not in blocks[0].nodes]
    jumps = [n for n in blocks[0].nodes if isinstance(n.statement, ast.Break | ast.Continue)]
    return (
        len(regions) == len(skipped) == 1
        and regions[0].yielded is not None
        and all(node in kept for node in jumps if node.loop is start.loop)
        and not any(isinstance(n.statement, ast.Continue) and n.loop is start.loop for n in jumps)
        and (not start.may_raise_to or is_own_file(host.code.co_filename))
    )


def _listing(
    function: Function, flow: Flow, kept: Slice, inside: set[Node]
) -> tuple[tuple[str, str, int, str], ...]:
    file = function.code.co_filename
    if is_own_file(file):
        return ()
    roles: dict[int, str] = {function.code.co_firstlineno: ""}
    for node in flow.nodes[1:-1]:
        role = "cursor" if kept.get(node) == WHOLE else "payload" if node in inside else "tail"
        statement = node.statement
        last = statement.lineno if node.end > node.index + 1 else statement.end_lineno or 0
        for line in range(statement.lineno, last + 1):
            if roles.get(line) != "payload":
                roles[line] = role
    lines = range(min(roles), max(roles) + 1)
    return tuple((roles.get(n, ""), file, n, linecache.getline(file, n).rstrip()) for n in lines)


def never_ends(function: FunctionType) -> bool:
    """Whether a generator function plainly yields for ever."""
    text = Function(Program({}, set()), function.__code__, {}).text
    body = text.tree.body if text else []
    exits = any(contains(statement, ast.Return) for statement in body)
    return not exits and any(is_endless(s) and not contains(s, ast.Break) for s in body)
