"""The idle workers and the shared memory of one stage, kept from epoch to epoch."""

import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tfthroughput._core.shared_memory import Segment, SegmentPool
from tfthroughput._core.stage import StageStats
from tfthroughput._exec.channel import Job
from tfthroughput._exec.executor import Executor, Worker, version_of
from tfthroughput._exec.file_use import FileUse, StartAgain
from tfthroughput._exec.messages import Start
from tfthroughput._exec.reads import Read, Watch
from tfthroughput._exec.serialization import Serialized, unpack

_job_numbers = itertools.count()


class WorkerPool:
    """Lends workers to schedulers, on any thread, and unpacks what they send.

    Args:
        executor: Starts the workers.
        stats: Where their activity is added up.
        most_lent: How many results may stay in their segments, each of which is reused when the
            last array or tensor that looks at it is dropped. Further results are copied, since a
            consumer may hold on to all of them.

    Attributes:
        watch: How closely jobs follow their use of files.
        is_trial: As in `Start`.
        on_reads: Gets what they find, before the results that it bears on are passed on.
        files: The loader's record, for which the start of its first jobs is watched in any case.
        on_removal: Moves the stage to this process, since it would delete the file of this name.
    """

    def __init__(self, executor: Executor, stats: StageStats, most_lent: int = 0) -> None:
        self.executor, self.stats = executor, stats
        self.segments = SegmentPool()
        self.reported_deaths: set[str] = set()
        self.watch, self.is_trial = Watch.NOTHING, False
        self.on_reads: Callable[[tuple[Read, ...]], None] = lambda reads: None
        self.files = FileUse()
        self.on_removal: Callable[[str], None] = lambda name: None
        self._idle: list[Worker] = []
        self._versions: dict[str, object] = {}  # Of the modules that its workers have imported.
        self._is_closed = False
        self._lock = threading.RLock()
        self._most_lent = most_lent
        self._lent: set[int] = set()

    def acquire(self, job: Job, start: Start) -> Worker:
        """Gives a job to an idle worker, or to a new one."""
        versions = {name: version_of(name, file) for name, file in job.modules.items()}
        if any(self._versions.get(name, now) != now for name, now in versions.items()):
            self.free()
        self._versions |= versions
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        worker = idle or self.executor.start(job)
        worker.job, worker.activity, worker.has_begun = next(_job_numbers), None, False
        watch = Watch.START if self.files.is_unread and self.watch is Watch.NOTHING else self.watch
        wrapped_at = self.files.wrapped_at
        worker.send(replace(start, watch=watch, is_trial=self.is_trial, wrapped_at=wrapped_at))
        return worker

    def allow_removal(self, name: str) -> None:
        """Raises `StartAgain` if the user's own objects can still take over, with no harm done."""
        files = self.files
        if files.is_unread and (self.is_trial or not files.has_acted):
            files.is_void = files.removes = True
            self.on_removal(name)
            raise StartAgain
        files.has_removed = files.removes = True

    def release(self, worker: Worker) -> None:
        with self._lock:
            if not self._is_closed and worker.is_reusable:
                return self._idle.append(worker)
        worker.end()

    def free(self) -> None:
        """Ends the idle workers and drops the free segments. More are made if they are needed."""
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.end()
        self.segments.clear()

    def close(self) -> None:
        self._is_closed, self.on_removal = True, lambda name: None  # Its owner holds this pool.
        self.free()
        self.executor.close()

    def unpack(self, value: Any, segment: Segment | None) -> Any:
        """A result's value. Its segment returns to the pool once nothing looks at it."""
        is_packed = isinstance(value, Serialized)
        if is_packed and segment and value.inline is None and len(self._lent) < self._most_lent:
            root = np.frombuffer(segment.memory, np.uint8)
            self._lent.add(segment.address.serial)
            segments = weakref.ref(self.segments)
            weakref.finalize(root, _recall, self._lent, segments, segment).atexit = False
            return unpack(value, root, copy=False)
        value = unpack(value, segment and segment.memory) if is_packed else value
        self.segments.give_back(segment)
        return value


def _recall(lent: set[int], segments: "weakref.ref[SegmentPool]", segment: Segment) -> None:
    lent.discard(segment.address.serial)
    if alive := segments():
        alive.give_back(segment)
