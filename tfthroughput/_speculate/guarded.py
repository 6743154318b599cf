"""Tasks that run the user's code, and are valid as long as they change no shared state."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel, Stopped
from tfthroughput._exec.messages import Result, Task
from tfthroughput._state import snapshot
from tfthroughput._state.walk import Uncheckable, Walk, first_difference


@dataclass(frozen=True)
class Outcome:
    """The details of a result whose value is a list of blocks.

    Attributes:
        count: The elements in them.
        has_ended: Whether there will be no more.
        changed: The name of shared state that making them changed, if any.
    """

    count: int
    has_ended: bool
    seconds: float
    changed: str | None


def _fingerprints(roots: dict[str, Any]) -> dict[str, bytes]:
    try:
        return Walk(roots, memo=snapshot.memo, reads_random=False).digests if roots else {}
    except Uncheckable as error:
        return {str(error): b""}


def guarded(
    channel: Channel, blocks_for: Callable[[Task], Iterator[Block | None]], shared: dict[str, Any]
) -> Callable[[Task], Result]:
    """The function that does a task. `blocks_for` gives None last if there will be no more."""
    before = _fingerprints(shared)

    def do(task: Task) -> Result:
        blocks: list[Block | None] = []
        failure, start_s = None, time.perf_counter()
        try:
            blocks.extend(blocks_for(task))  # What came before an error stays in the list.
        except Stopped:
            raise
        except BaseException as error:  # `sys.exit` in the user's code must be reported too.
            failure = channel.failure(error)
        made = [block for block in blocks if block]
        outcome = Outcome(
            count=sum(block.count for block in made),
            has_ended=failure is not None or len(made) < len(blocks),
            seconds=time.perf_counter() - start_s,
            changed=first_difference(before, _fingerprints(shared)),
        )
        return Result(task.number, channel.pack(made, task), outcome, failure)

    return do
