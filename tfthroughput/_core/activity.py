"""What the converter's datasets are doing, for the monitor to read.

This is the only link between the two halves of the package.
"""

import weakref
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class ReuseStatus:
    """What `reuse=` has done.

    Attributes:
        misses: Those after the first pass over the data.
        is_filling: Whether results are being stored, and none has been asked for again yet.
    """

    hits: int
    misses: int
    is_filling: bool
    is_full: bool
    budget_bytes: int


@dataclass(frozen=True)
class MapStatus:
    """What `map_fn` has done.

    Attributes:
        reason: Why it has had to stay in this process, and the edit to make. Else empty.
        busy_s: Seconds spent in it, added up over its workers.
        thread_ids: Threads of this process that run it in place of workers.
    """

    reason: str
    workers: int
    busy_s: float
    thread_ids: tuple[int, ...]


@dataclass(frozen=True)
class LoaderStatus:
    """One converted dataset. Counters run from its creation: subtract two readings.

    Attributes:
        key: Tells this dataset from others in the process.
        strategy: The `Plan.strategy` now in force.
        reason: The `Plan.reason` that goes with it.
        plan_text: `str(Plan)`.
        workers: How many processes or threads run the source now.
        elements: Elements handed to `tf.data`.
        busy_s: Seconds spent in the user's code, added up over the workers.
        cpu_s: The part of `busy_s` that used a core, or queued for one.
        worker_memory_bytes: The most memory that one worker has needed.
        line_seconds: Seconds of `busy_s` by the user's file and line.
        current_line: Where the source is now, if a batch is being waited for.
        thread_ids: Threads of this process that run the user's source; their lines are not in
            `line_seconds`.
        reuse, map_fn: None if that option is off.
        quicker_calls: The library calls that workers serve with quicker ones.
        reads_cache: Whether the latest epoch comes from the cache. None if that option is off.
    """

    key: int
    strategy: str
    reason: str
    plan_text: str
    workers: int
    elements: int
    busy_s: float
    cpu_s: float
    worker_memory_bytes: int | None = None
    line_seconds: dict[tuple[str, int], float] = field(default_factory=dict)
    current_line: tuple[str, int] | None = None
    thread_ids: tuple[int, ...] = ()
    reuse: ReuseStatus | None = None
    map_fn: MapStatus | None = None
    quicker_calls: tuple[str, ...] = ()
    reads_cache: bool | None = None


class HasStatus(Protocol):
    def status(self) -> LoaderStatus: ...


_loaders: "weakref.WeakSet[HasStatus]" = weakref.WeakSet()


def register(loader: HasStatus) -> None:
    _loaders.add(loader)


def loader_statuses() -> list[LoaderStatus]:
    """The status of every converted dataset that is still alive."""
    return [loader.status() for loader in list(_loaders)]
