"""Passes over a source that stays in this process."""

import threading
from collections.abc import Iterator
from typing import Any

from tfthroughput._state.source import Source
from tfthroughput.pipeline.elements import Block, Stream
from tfthroughput.workers import seeding
from tfthroughput.workers.shards import PlainShards, interleave
from tfthroughput.workers.split_run import Progress
from tfthroughput.workers.thread_run import Producer

# A start that is abandoned within these limits is delivered again, so that a peek loses nothing.
_PEEK_BLOCKS, _PEEK_BYTES = 16, 256 << 20


class Resident:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._producer: Producer | None = None
        self._progress: Progress | None = None
        self.threads: set[threading.Thread] = set()

    def _start(self) -> Iterator[Any]:
        if self.source.kind == "callable":
            self.source, items = self.source.settled()
            return items
        if self.source.kind == "sharded":
            return interleave(PlainShards(self.source), len(self.source.shards))
        return self.source.open()

    def _is_planning(self) -> bool:
        return self._progress is not None and self._progress.is_planning()

    def blocks(self, progress: Progress) -> Stream:
        self._progress = progress
        producer, self._producer = self._producer or Producer(self._start, self._is_planning), None
        self.threads = {thread for thread in self.threads if thread.is_alive()} | {producer.thread}
        given: list[Block] | None = []
        untouched = seeding.shared_digest()
        try:
            for block in producer.blocks():
                if block and given is not None:
                    given.append(block)
                    progress.has_drawn |= len(given) == 1 and untouched != seeding.shared_digest()
                    if len(given) > _PEEK_BLOCKS or sum(b.nbytes for b in given) > _PEEK_BYTES:
                        given = None
                yield block
        except GeneratorExit:
            progress.take_back = lambda is_peek: self._keep(producer, given if is_peek else None)
            raise
        except BaseException:
            producer.close()
            raise
        progress.take_back = lambda is_peek: self._keep(producer, given if is_peek else None)

    def _keep(self, producer: Producer, given: list[Block] | None) -> None:
        """After an abandoned start: keeps the producer if starting again would lose elements."""
        is_single_use = self.source.kind in ("iterator", "callable")
        if is_single_use or (given is not None and self.source.kind == "generator"):
            producer.put_back(given or [])
            self._producer = producer
        else:
            producer.close()

    def close(self) -> None:
        if self._producer:
            self._producer.close()
