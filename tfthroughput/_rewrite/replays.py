"""Finds the statements that rewind a random stream, so as to draw the same numbers twice.

state = rng.get_state()         The cursor and the payload have streams of their own. So all
rng.shuffle(images)             four of these must be cursor, or else all must be the payload
rng.set_state(state)            of one iteration.
rng.shuffle(labels)
"""

import ast
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tfthroughput._rewrite import calls
from tfthroughput._rewrite.effects import root_of
from tfthroughput._rewrite.normalise import LOOPS, bodies, contains, is_yield, name_of

if TYPE_CHECKING:
    from tfthroughput._rewrite.flow import Node

_SAVES = calls.SAVES_STREAM - {"state"} | {"bit_generator"}  # Any variable may be called `state`.


def _names_any(node: "Node", names: frozenset[str]) -> bool:
    parts = (part for part in ast.walk(node.statement) if isinstance(part, ast.expr))
    return not names.isdisjoint(map(name_of, parts))


def _starts_replay(node: "Node", rewind: "Node") -> bool:
    """Tells whether `node` saves the state that `rewind` goes back to, or is the same statement."""
    if not node.effects.binds.isdisjoint(map(root_of, rewind.effects.reads)):
        return _names_any(node, calls.SAVES_STREAM)
    return node.effects.rewinds and ast.dump(node.statement) == ast.dump(rewind.statement)


def _start_of(rewind: "Node", nodes: Sequence["Node"]) -> "Node":
    """Returns where the draws begin that `rewind` repeats, if no element is yielded in between."""
    for node in reversed(nodes[: rewind.index]):
        if is_yield(node.statement):
            break
        if _starts_replay(node, rewind):
            loops = (p for p in rewind.parents if isinstance(p.statement, LOOPS))
            if any(p not in node.parents and contains(p.statement, ast.Yield) for p in loops):
                break
            return node
    return rewind


def _draws_after(rewind: "Node", nodes: Sequence["Node"]) -> Iterator["Node"]:
    """Yields the statements that may draw in the rest of its block, up to one that yields."""
    for node in nodes[rewind.end : rewind.parents[-1].end if rewind.parents else None]:
        if contains(node.statement, ast.Yield):
            return
        if node.effects.may_draw:
            yield node


def _until_saved_again(rewind: "Node", nodes: Sequence["Node"]) -> list["Node"]:
    """Returns the statements that may draw before its loop saves the stream for the next turn."""
    end = rewind.loop.end if rewind.loop else rewind.end
    rest = [node for node in nodes[rewind.end : end] if node.effects.may_draw]
    is_saved = [_names_any(node, _SAVES) and not bodies(node.statement) for node in rest]
    return rest[: max((n + 1 for n, saves in enumerate(is_saved) if saves), default=0)]


def replays(nodes: Sequence["Node"]) -> Iterator[tuple["Node", "Node", list["Node"]]]:
    """Yields each rewind, where its replay starts, and all the statements that take part."""
    for rewind in (node for node in nodes if node.effects.rewinds):
        start = _start_of(rewind, nodes)
        first = [node for node in nodes[start.end : rewind.index] if node.effects.may_draw]
        later = list(_draws_after(rewind, nodes))
        plain = next((n for n, node in enumerate(later) if _names_any(node, calls.DRAWS)), 0)
        later = later[: max(len(first), plain + 1)]
        carried = _until_saved_again(rewind, nodes) if start is rewind else []
        yield rewind, start, [start, *first, rewind, *later, *carried]
