"""How a child starts a pass over its copy of the source, the same in every role."""

import inspect
from collections.abc import Iterator
from typing import Any

from tfthroughput._rewrite.text import key_of, patched
from tfthroughput._state import loops, snapshot
from tfthroughput._state.kinds import random_state, state_digest
from tfthroughput._state.snapshot import Loaded
from tfthroughput._state.walk import Walk
from tfthroughput.workers import seeding
from tfthroughput.workers.messages import Job
from tfthroughput.workers.turns import runtime

_LOOPS = {f: f.__code__ for f in vars(loops).values() if inspect.isfunction(f)}


def load(job: Job) -> tuple[Loaded, Walk]:
    patches = job.rewrite.patches if job.rewrite else {}
    for function, code in _LOOPS.items():
        function.__code__ = patched(code, patches)
    loaded = snapshot.load(job.snapshot, patches)
    walk = Walk(loaded.source.roots, depth="outline", names=["num_batches"])
    held = walk.random_generators
    stale = [g for g in held if state_digest(random_state(g)) in job.stale]
    libraries = seeding.import_self_seeding(walk.libraries)
    seeding.seed_all(job.key, stale, libraries)
    runtime.after_turn = lambda n: seeding.seed_libraries(
        lambda: seeding.mix(job.key, n), libraries
    )
    return loaded, walk


def open_pass(job: Job, loaded: Loaded) -> Iterator[Any]:
    host = job.rewrite and key_of(job.rewrite.patches[job.rewrite.host])
    items = loaded.source.open(wrapped=host == key_of(loops.by_iteration.__code__))
    runtime.is_top = inspect.isgenerator(items) and key_of(items.gi_code) == host
    return items
