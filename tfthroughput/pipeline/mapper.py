"""The `map_fn` stage: in workers, or in this process if the function cannot leave it."""

from tfthroughput._state import snapshot
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.source import Source
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput._util.notices import notify
from tfthroughput.options import Options
from tfthroughput.pipeline.elements import Stream
from tfthroughput.pipeline.staff import Staff
from tfthroughput.workers import seeding
from tfthroughput.workers.crew import Totals
from tfthroughput.workers.messages import Job
from tfthroughput.workers.task_runs import StateChanged, map_blocks
from tfthroughput.workers.tasks import mapped


class Mapper:
    def __init__(self, options: Options, totals: Totals) -> None:
        self._options, self._source = options, Source("callable", options.map_fn)
        self.staff = Staff(options, totals)
        self._stays_here = options.workers == 0

    def _stay_here(self, why: str) -> None:
        self._stays_here = True
        notify(f"`map_fn` runs on one thread, because {why}.")

    def blocks(self, upstream: Stream, number: int) -> Stream:
        key, position = seeding.mix(self._options.seed, "map_fn", number, self._options.share), 0
        try:
            if not self._stays_here:
                is_local = self._options.executor == "local"
                copy, own = snapshot.take(self._source, snapshot.survey(self._source), is_local)
                with self.staff.crew() as crew:
                    job, sizing = Job("map", copy, key), self.staff.sizing
                    yield from map_blocks(upstream, crew, job, sizing, own.definitions)
                return
        except Uncopyable as error:
            self._stay_here(f"{error}, so it cannot be copied to a worker")
        except StateChanged as change:
            self._stay_here(f"it changes `{change.name}`, which later calls may use")
            position, upstream = change.position, _resumed(change, upstream)
        yield from self._here(upstream, key, position)

    def _here(self, upstream: Stream, key: int, position: int) -> Stream:
        try:
            walk = Walk(self._source.roots, depth="outline")
        except Uncheckable:
            walk = Walk({})
        walk.libraries.clear()  # Reseeding TensorFlow here would disturb the training.
        for block in upstream:
            if block is None:
                yield None
            elif self._options.workers == 0:
                yield from (
                    b.copy() for b in mapped(self._source.value, block.copy(), 0, key, None)
                )
            else:
                for one in block.singles():
                    with seeding.borrowed(key):
                        done = list(mapped(self._source.value, one.copy(), position, key, walk))
                    position += 1
                    yield from (b.copy() for b in done)


def _resumed(change: StateChanged, upstream: Stream) -> Stream:
    yield from change.unfinished
    if change.ending is None:
        yield from upstream
    elif not isinstance(change.ending, StopIteration):
        raise change.ending
