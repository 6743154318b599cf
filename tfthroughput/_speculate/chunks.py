"""Gives a worker several of an indexed source's quick iterations as one task.

The state is checked before and after such a *chunk*, and each iteration is seeded as it is alone.
A chunk stays inside one batch, so the state is known wherever the user can see or change it.
"""

import math
from dataclasses import replace
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._core.stacker import Stacker
from tfthroughput._exec.messages import Result
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.text import key_of
from tfthroughput._speculate.messages import Evidence
from tfthroughput._state import loops

_TASK_S, _TASK_BYTES, _MOST = 0.012, 4 << 20, 64


def allowing_chunks(rewrite: Rewrite) -> Rewrite:
    """Marks a split whose cursor does nothing but step through our own indices."""
    region = rewrite.regions[0]
    if rewrite.host != key_of(loops.by_index.__code__) or region.has_cursor:
        return rewrite
    # Processes that agree on the length agree on every index, though only the first is compared.
    region = replace(region, inputs=(*region.inputs, "length"))
    return replace(rewrite, regions=(region,), allows_chunks=True)


def size_for(each_s: float, each_bytes: float) -> int:
    """Returns how many iterations of this time and size are to make a task."""
    return max(1, int(min(_MOST, _TASK_S / max(each_s, 1e-9), _TASK_BYTES / max(each_bytes, 1))))


def size_after(result: Result) -> int:
    """The same, for iterations like those that gave this result."""
    evidence = result.details
    if not isinstance(evidence, Evidence) or evidence.has_acted:
        return 1
    size = result.value.size + len(result.value.head)
    return size_for(evidence.seconds / evidence.count, size / evidence.count)


def size_at(number: int, most: int, batch_size: int) -> int:
    """Returns the size of the chunk that starts here. Those of one batch are about equal."""
    left = batch_size - number % batch_size
    return math.ceil(left / math.ceil(left / most))


class Elements:
    """Copies a chunk's elements as they come, since the source may reuse its buffers."""

    def __init__(self) -> None:
        self._stacker, self._blocks = Stacker(), list[Block]()

    def add(self, element: Any) -> None:
        for block in self._stacker.add(element):  # A large element comes back alone, uncopied.
            self._blocks.append(block.copy() if block.count == 1 else block)

    def blocks(self) -> list[Block]:
        return self._blocks + self._stacker.flush()
