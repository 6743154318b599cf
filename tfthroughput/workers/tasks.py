"""The roles in which a child answers self-contained tickets: reading shards, and `map_fn`."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfthroughput._state import snapshot
from tfthroughput._state.kinds import random_state, set_random_state
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput.pipeline.elements import Block, Stacker
from tfthroughput.workers import seeding, start
from tfthroughput.workers.failures import failure_of
from tfthroughput.workers.inspection import first_difference
from tfthroughput.workers.link import Link, Stopped
from tfthroughput.workers.messages import Began, Job, Result, Ticket
from tfthroughput.workers.parcels import pack, unpack
from tfthroughput.workers.shards import Shards

_SHARD_PATIENCE_S = 0.005


def mapped(function: Any, block: Block, first: int, key: int, walk: Walk | None) -> Iterator[Block]:
    """`function` on each element, seeded by its place in the pass. Puts held generators back."""
    held = walk.random_generators if walk else []
    states, stacker = [random_state(generator) for generator in held], Stacker()
    try:
        for index in range(block.count):
            if walk:
                seeding.seed_all(seeding.mix(key, first + index), held, walk.libraries)
            element = block.element(index)
            try:
                result = function(*element) if isinstance(element, tuple) else function(element)
            finally:
                for generator, state in zip(held, states, strict=True):
                    set_random_state(generator, state)
            for done in stacker.add(result):
                # The function may reuse its buffer for the next element.
                yield done if index == block.count - 1 else done.copy()
    except Exception:
        yield from stacker.flush()
        raise
    yield from stacker.flush()


def _state_of(function: Any) -> dict[str, bytes]:
    try:
        return Walk({"source": function}, memo=snapshot.memo, reads_random=False).digests
    except Uncheckable as error:
        return {str(error): b""}


def serve(link: Link, job: Job) -> None:
    """Answers each ticket with a list of blocks, and says if making them changed lasting state."""
    loaded, walk = start.load(job)
    function = loaded.source.value
    shards = Shards(loaded.source, job.key, walk)

    def blocks_for(ticket: Ticket) -> Iterator[Block | None]:
        if job.role == "shards":
            shard, position = ticket.work
            return shards.read_some(shard, position, _SHARD_PATIENCE_S)
        first, parcel = ticket.work
        return mapped(function, unpack(parcel, link.memory(ticket.address)), first, job.key, walk)

    state = _state_of(function)
    while True:
        ticket = link.receive()
        if ticket.is_retry:
            link.send(Began())
        link.work()
        result = _answer(link, ticket, blocks_for, loaded.definitions)
        changed = first_difference(state, _state_of(function))
        link.rest()
        link.send(dataclasses.replace(result, problem=changed))


def _answer(
    link: Link,
    ticket: Ticket,
    blocks_for: Callable[[Ticket], Iterator[Block | None]],
    definitions: list[Any],
) -> Result:
    blocks: list[Block | None] = []
    failure, start_s = None, time.perf_counter()
    try:
        blocks.extend(blocks_for(ticket))  # What came before an error stays in the list.
    except Stopped:
        raise
    except BaseException as error:
        failure = failure_of(error, definitions)
    made = [block for block in blocks if block]
    return Result(
        ticket.number,
        pack(made, link.memory(ticket.address)),
        failure=failure,
        count=sum(block.count for block in made),
        is_last=failure is not None or len(made) < len(blocks),
        seconds=time.perf_counter() - start_s,
    )


def probe(link: Link, job: Job) -> None:
    """Tells the parent whether a callable is a factory."""
    loaded, _ = start.load(job)
    link.send(loaded.source.settled()[0].kind)
    while True:
        link.receive()
