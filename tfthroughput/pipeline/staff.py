"""The processes that one stage of a dataset has at its disposal."""

import contextlib
from collections.abc import Iterator

from tfthroughput.options import Options
from tfthroughput.workers.crew import Crew, Totals
from tfthroughput.workers.launch import Launcher
from tfthroughput.workers.sizing import Sizing

_BLOCKS_IN_TRANSIT = 7  # Between a worker and the training step, apart from the prefetch buffer.


class Staff:
    """Keeps one crew from pass to pass. A second live iterator gets a crew of its own."""

    def __init__(self, options: Options, totals: Totals) -> None:
        self._options, self._totals = options, totals
        self._spare: list[Crew] = []
        self._is_closed = False
        self.sizing = Sizing(options.workers, totals)
        self._remote: Launcher | None = None
        if options.executor == "ray":
            from tfthroughput.workers.ray import RayLauncher

            self._remote = RayLauncher()

    @contextlib.contextmanager
    def crew(self) -> Iterator[Crew]:
        most_lent = self._options.prefetch + _BLOCKS_IN_TRANSIT
        crew = self._spare.pop() if self._spare else Crew(self._remote, self._totals, most_lent)
        try:
            yield crew
        finally:
            if self._spare or self._is_closed:
                crew.close()
            else:
                self._spare.append(crew)

    def close(self) -> None:
        self._is_closed = True
        while self._spare:
            self._spare.pop().close()
