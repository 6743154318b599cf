"""The replay audit: finds state that the graph cannot see, with no knowledge of the code.

A task's result must not depend on which tasks its process has done before. So the first two, and a
small share of the later ones, are done twice, in processes with different histories. If the results
differ, the task is done in more processes, in this order:

    new, new        A field on which these differ is the clock's or fresh entropy, and is ignored.
    used, ...       One of these must differ from the first or fail, or nothing is shown.
    new             This must equal the first again, or else time or a file has moved on.

What is left depends on state in a process: in C, in a library, or behind any indirection. So does a
field on which new processes agree, once it has differed in three audits.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tfthroughput._core.elements import Block, field_names
from tfthroughput._core.stage import StageStats
from tfthroughput._exec.channel import Job
from tfthroughput._exec.executor import Executor, Worker
from tfthroughput._exec.messages import Result
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.job import SourceJob
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput._util.log import logger, tolerating

T = TypeVar("T")
Fields = dict[str, list[np.ndarray]]
Waiting = Generator[None, None, T]  # It yields while it waits, as a stage does.
Work = tuple[int, Callable[[Any], Any] | None]  # A task, as `Scheduler.submit` takes it.

FIRST_AUDITS = 2  # No result is used unaudited before these.
_LONGEST_GAP, _GROWTH, _MOST_UNEXPLAINED, _PATIENCE_S = 128, 4, 3, 60.0
HIDDEN_STATE = Refusal(
    "what it gives depends on what its process has loaded before, through state that cannot be "
    "seen, such as a C library's",
    "Keep that state in your own objects, or set it afresh for each sample.",
)


def stateful_memo(name: str) -> Refusal:
    """Returns the reason to give for a memo whose results are state."""
    return Refusal(
        f"the memo of `{name}` keeps a result that is random, or that is changed later",
        f"Make those calls of `{name}` before you wrap the source, and change only copies.",
    )


def fields_of(value: Any) -> Fields:
    """Returns copies of the arrays in a result, by name. A list's items share their list's name."""
    found: Fields = {}
    for name, array in _leaves("", value, depth=8):
        found.setdefault(name, []).append(array.copy())
    return found


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Block):
        yield from zip(field_names(value.structure), value.leaves, strict=True)
    elif isinstance(value, list | tuple | dict) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner = name if isinstance(value, list) else f"{name}[{key!r}]" if name else str(key)
            yield from _leaves(inner, item, depth - 1)
    elif isinstance(value, np.ndarray | np.generic | float):
        yield name, np.asarray(value)
    else:
        with tolerating("read a result", Uncheckable):
            yield name, np.frombuffer(Walk({"": value}, follows_code=False).digest, np.uint8)


def _is_close(one: np.ndarray, other: np.ndarray, is_exact: bool) -> bool:
    """Tells whether arrays are equal, but for rounding that the number of threads changes."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.dtype.hasobject:
        texts = ([item for item in a.flat if isinstance(item, str | bytes)] for a in (one, other))
        return next(texts) == next(texts)
    if is_exact or one.dtype.kind not in "fc" or one.tobytes() == other.tobytes():
        return one.tobytes() == other.tobytes()
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    with np.errstate(all="ignore"):
        return bool(np.allclose(one, other, rtol=1e-4, atol=1e-5 * scale, equal_nan=True))


def differences(one: Fields, other: Fields, is_exact: bool = False) -> list[str]:
    """Returns the names of the fields in which two results differ."""
    agree = functools.partial(_is_close, is_exact=is_exact)
    pairs = ((name, one.get(name, []), other.get(name, [])) for name in one | other)
    return [name for name, a, b in pairs if len(a) != len(b) or not all(map(agree, a, b))]


def result_of(scheduler: Scheduler, number: int) -> Waiting[Result | None]:
    """Waits for a task's result. Returns None if it fails, or does not come within a minute."""
    deadline = time.monotonic() + _PATIENCE_S
    while not (result := scheduler.tasks[number].result) and time.monotonic() < deadline:
        if not scheduler.wait(HEARTBEAT_S):
            yield None
    if result is None or result.failure:
        logger.info("A trial run of the source gave nothing: %s", result and result.failure)
        return None
    return result


def replay(pool: WorkerPool, job: Job, tasks: Iterable[Work]) -> Waiting[Fields | None]:
    """Does tasks in one of a pool's workers, which is then ended. Returns the last one's result."""
    scheduler, fields = Scheduler(pool, job, None), None
    try:
        for number, work in tasks:
            scheduler.submit(number, work)
            if (result := (yield from result_of(scheduler, number))) is None:
                return None
            fields = None if result.value is None else fields_of(scheduler.take(number))
    finally:
        scheduler.close(0.0)
    return fields


def replay_anew(executor: Executor, job: Job, tasks: Iterable[Work]) -> Waiting[Fields | None]:
    """Does the same in a process that has no history."""
    return replay(WorkerPool(executor, StageStats()), job, tasks)


def finished(waiting: Waiting[T]) -> T:
    """Waits for the end of one of this module's generators, and returns its value."""
    while True:
        try:
            next(waiting)
        except StopIteration as end:
            return end.value


class Audit:
    """The audit of one stage, over all its epochs.

    Args:
        executor: Starts new processes on this machine.

    Attributes:
        count: How many audits there have been.
        noise: The fields that differ between any two runs.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.count = self._gap = self._left = 0
        self.noise: frozenset[str] = frozenset()
        self._unexplained: list[str] = []
        self._last_worker: Any = None

    @property
    def is_near(self) -> bool:
        """Whether the next result will be due."""
        return self._left <= 0

    def is_due(self) -> bool:
        """Counts a result, and tells whether the next that can be is to be audited."""
        self._left -= 1
        return self._left < 0

    def note_done(self) -> None:
        """Sets when the next is due: at once, to try a second worker, and then ever more seldom."""
        self.count, self._left = self.count + 1, self._gap
        self._gap = min(_LONGEST_GAP, _GROWTH * self._gap or _GROWTH)

    def explain(
        self,
        suspects: Iterable[str],
        job: SourceJob,
        task: Work,
        used: Iterable[Waiting[Fields | None]],
    ) -> Waiting[bool]:
        """Tells whether hidden state is why two results of a task differed in these fields.

        Args:
            used: Do the task again, each in a process that has a history.
        """

        def anew(variant: int) -> Waiting[Fields | None]:
            return replay_anew(self._executor, replace(job, variant=variant), [task])

        first, second = (yield from anew(1)), (yield from anew(2))
        suspects, found = set(suspects), set[str]()
        if first is None or second is None:
            self.noise |= suspects
        else:  # These two round alike, so that the least difference is noise.
            self.noise |= set(differences(first, second, is_exact=True))
        if first is None or suspects <= self.noise:
            return False
        for run in used:
            with contextlib.closing(run):
                result = yield from run
            found.update(suspects if result is None else differences(first, result))
        if found := found & suspects - self.noise:
            found -= set(differences(first, (yield from anew(3)) or {}, is_exact=True))
        self._unexplained += suspects - found
        self._left = 0  # The very next result is audited too.
        counts = (self._unexplained.count(name) for name in suspects - self.noise)
        return bool(found) or max(counts) >= _MOST_UNEXPLAINED

    def check(
        self, scheduler: Scheduler, task: Work | None, value: Any, worker: Worker
    ) -> Waiting[bool]:
        """Takes each result of a self-contained task, and audits it in another worker if it is due.

        Returns whether there is hidden state.

        Args:
            task: The task again, under a number that is not in use. None if it cannot be repeated.
        """
        others = (
            other for other in (self._last_worker, *scheduler.load) if other in scheduler.load
        )
        workers = [next((other for other in others if other is not worker), worker), worker]
        self._last_worker = worker
        if not self.is_due() or task is None:
            return False

        def again(worker: Worker) -> Waiting[Fields | None]:
            scheduler.submit(*task, worker)
            while not (result := scheduler.tasks[task[0]].result):
                if not scheduler.wait(HEARTBEAT_S):
                    yield None
            blocks = scheduler.take(task[0])
            return None if result.failure or result.details.changed else fields_of(blocks)

        self.note_done()
        other = yield from again(workers[0])
        if not (suspects := other and set(differences(fields_of(value), other)) - self.noise):
            return False
        assert isinstance(scheduler.job, SourceJob)
        return (yield from self.explain(suspects, scheduler.job, task, map(again, workers)))
