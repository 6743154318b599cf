"""The leader: runs the source for real, and passes its elements on."""

from collections.abc import Iterator
from typing import Any

from tfthroughput._state.changes import Changes, Tracker
from tfthroughput._state.kinds import random_state, state_digest
from tfthroughput.workers import seeding, start
from tfthroughput.workers.director import Director, Forwarded
from tfthroughput.workers.failures import failure_of
from tfthroughput.workers.link import Link, Stopped
from tfthroughput.workers.messages import Began, End, Job
from tfthroughput.workers.outbox import Outbox
from tfthroughput.workers.shards import Shards, interleave
from tfthroughput.workers.turns import runtime

_WATCHED_ELEMENTS = 4


def lead(link: Link, job: Job, actions: list[str]) -> None:
    """Runs one pass. `actions` fills up with what the cursor does to the world."""
    outbox = Outbox(link, job)
    definitions: list[Any] = []
    try:
        link.work()
        loaded, walk = start.load(job)
        definitions = loaded.definitions
        tracker = Tracker(loaded) if loaded.source.keeps_state else None
        director = Director(link, outbox, job, actions) if job.rewrite else None
        runtime.reset(director.next_turn if director else None)
        if loaded.source.kind == "sharded":
            items = interleave(Shards(loaded.source, job.key, walk), len(loaded.source.shards))
        else:
            items = start.open_pass(job, loaded)
        total = _pass_on(items, link, outbox, job, director, walk.random_generators)
        runtime.reset()
        end: object = End(total, tracker.collect() if tracker else Changes())
    except Stopped:
        raise
    except BaseException as error:
        end = failure_of(error, definitions)
    outbox.flush()
    link.rest()
    link.send(end)
    while True:
        outbox.read()


def _pass_on(
    items: Iterator[Any],
    link: Link,
    outbox: Outbox,
    job: Job,
    director: Director | None,
    held: list[Any],
) -> int:
    def draws() -> list[bytes]:
        return [state_digest(random_state(g)) for g in (*seeding.SHARED, *held)]

    (host, hosts), position = job.share, 0
    untouched = draws()
    if job.is_retry and not job.skip:
        link.send(Began())
    for element in items:
        if link.is_stopped:
            raise Stopped
        position += 1
        if position <= _WATCHED_ELEMENTS:
            outbox.has_drawn |= runtime.lanes.has_drawn or draws() != untouched
            if director:
                director.note_element(position)
        if position <= job.skip or (position - 1) % hosts != host:
            if isinstance(element, Forwarded):
                element.drop()
            if job.is_retry and position == job.skip:
                link.send(Began())
            outbox.read_all()
            continue
        if isinstance(element, Forwarded):
            outbox.forward(element.number, position)
        else:
            outbox.put(element, position)
        del element
        outbox.wait_for_room()
    return position
