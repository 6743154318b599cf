"""The stages that the parent schedules itself: shards, and `map_fn`."""

import collections
import functools
import itertools
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from tfthroughput.pipeline.elements import Block, Stream
from tfthroughput.workers.crew import HEARTBEAT_S, Crew, Member
from tfthroughput.workers.desk import Desk, StallWatch
from tfthroughput.workers.failures import error_of
from tfthroughput.workers.messages import Failure, Job
from tfthroughput.workers.parcels import pack
from tfthroughput.workers.shards import Rota
from tfthroughput.workers.sizing import Sizing

_TICKET_S = 0.01  # Small elements share a ticket of about this much work.


@dataclass
class StateChanged(Exception):
    """The user's function keeps state, so the stage must go on in one process.

    Attributes:
        name: What changed.
        position: How many elements were delivered.
        unfinished: For `map_fn`, the blocks taken from upstream since then.
        ending: For `map_fn`, what upstream has raised, if it has.
    """

    name: str
    position: int
    unfinished: list[Block] = field(default_factory=list)
    ending: Exception | None = None


@dataclass
class _Shard:
    worker: Member | None = None
    position: int = 0
    is_asked: bool = False
    is_over: bool = False
    replies: collections.deque[int] = field(default_factory=collections.deque)
    items: collections.deque[Any] = field(default_factory=collections.deque)


def read_shards(
    crew: Crew, job: Job, sizing: Sizing, count: int, definitions: list[Any]
) -> Generator[Block | None, None, None]:
    """The shards' elements in the order of the `Rota`. Each shard stays with one worker."""
    sizing.begin(crew.launcher.cores())
    owners: dict[int, int] = {}
    desk = Desk(crew, job, sizing, lambda number: f"shard {owners[number]}")
    shards: dict[int, _Shard] = collections.defaultdict(_Shard)
    rota, stall, numbers, delivered = Rota(count), StallWatch(), itertools.count(), 0

    def ask() -> None:
        for index in rota.open:
            shard = shards[index]
            is_needed = index == rota.open[0] and not shard.items and not shard.replies
            if not (shard.is_asked or shard.is_over or len(shard.replies) > 1) and (
                is_needed or desk.has_room()
            ):
                number, work = next(numbers), (index, shard.position)
                owners[number], shard.is_asked = index, True
                shard.worker = desk.issue(number, functools.partial(_constant, work), shard.worker)

    def take_in(timeout_s: float) -> None:
        for order in desk.poll(timeout_s, stall):
            assert order.result
            shard = shards[owners[order.number]]
            shard.worker, shard.is_asked = order.worker, False
            shard.position += order.result.count
            shard.is_over = order.result.is_last
            shard.replies.append(order.number)
        ask()

    try:
        while rota.open:
            shard = shards[rota.open[0]]
            if not shard.items:
                take_in(0.0)
                if not shard.replies:
                    take_in(HEARTBEAT_S)
                    yield from [] if shard.replies else [None]
                    continue
                stall.note_progress()
                del owners[shard.replies[0]]
                result = desk.orders[shard.replies[0]].result
                assert result
                if result.problem:
                    raise StateChanged(result.problem, delivered)
                blocks = desk.open(shard.replies.popleft())
                shard.items.extend(one for block in blocks for one in block.singles())
                shard.items.extend([result.failure] if result.is_last else [])
            item = shard.items.popleft()
            if isinstance(item, Failure):
                raise error_of(item, definitions)
            if item is None:
                del shards[rota.open[0]]
            rota.advance(has_ended=item is None)
            if item is not None:
                delivered += 1
                yield item
    finally:
        crew.stand_down(0.2)
        desk.close()


def _constant(value: Any, _: Any) -> Any:
    return value


def _packed(first: int, block: Block, memory: Any) -> Any:
    return first, pack(block, memory)


def map_blocks(
    upstream: Stream, crew: Crew, job: Job, sizing: Sizing, definitions: list[Any]
) -> Generator[Block | None, None, None]:
    """`map_fn` over `upstream`, in order. Tickets are numbered by their first element."""
    sizing.begin(crew.launcher.cores())
    desk, stall = Desk(crew, job, sizing, lambda n: f"element {n} in `map_fn`"), StallWatch()
    inputs: dict[int, Block] = {}
    rest: Block | None = None
    ending: Exception | None = None
    position, per_ticket = 0, 1
    try:
        while inputs or rest or ending is None:
            is_dry = False
            while desk.has_room() and not is_dry and (rest or ending is None):
                start = time.monotonic()
                try:
                    rest = rest or next(upstream)
                except Exception as error:  # It is raised after the elements before it.
                    ending = error
                is_dry = rest is None or time.monotonic() - start > _TICKET_S
                if rest:
                    block = inputs[position] = rest.part(slice(per_ticket))
                    rest = rest.part(slice(per_ticket, None)) if rest.count > per_ticket else None
                    crew.result_pool.expect(block.nbytes)
                    desk.issue(position, functools.partial(_packed, position, block))
                    position += block.count
            first = next(iter(inputs), None)
            is_ready = first is None or desk.orders[first].result is not None
            desk.poll(0.0 if is_ready or (is_dry and desk.has_room()) else HEARTBEAT_S, stall)
            result = None if first is None else desk.orders[first].result
            if first is None or result is None:
                yield None
                continue
            if result.problem:
                unfinished = [*inputs.values(), *filter(None, [rest])]
                raise StateChanged(result.problem, first, unfinished, ending)
            stall.note_progress()
            each_s = result.seconds / inputs.pop(first).count
            per_ticket = max(1, min(2 * per_ticket, int(_TICKET_S / max(each_s, 1e-6))))
            yield from desk.open(first)
            if result.failure:
                raise error_of(result.failure, definitions)
        if not isinstance(ending, StopIteration):
            raise ending
    finally:
        crew.stand_down(0.2)
        desk.close()
