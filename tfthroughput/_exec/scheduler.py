"""The one scheduler: order, back-pressure, retries, stall warnings and shutdown for any job."""

import functools
import itertools
import selectors
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfthroughput._core.shared_memory import Segment, address_of
from tfthroughput._exec import logs, messages
from tfthroughput._exec.autotuner import Autotuner
from tfthroughput._exec.channel import Job
from tfthroughput._exec.errors import WorkerError
from tfthroughput._exec.executor import Worker
from tfthroughput._exec.messages import Died, Failure, Result
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._util.log import logger
from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify

HEARTBEAT_S = 0.05
BUDGET_BYTES = 2 << 30
STALL_S, STALL_FACTOR = 10.0, 5
_SLOW_START_S = 300.0  # A new program may have TensorFlow to import, from a slow disk.
_MOST_DEATHS = 12
_sent = itertools.count(1)


@dataclass
class Pending:
    """A submitted task. `work` makes what is sent with it, given its segment's memory."""

    number: int
    work: Callable[[Any], Any] | None
    segment: Segment | None
    worker: Worker
    deaths: int = 0
    result: Result | None = None


@functools.lru_cache(maxsize=1)
def _free_bytes(period: int) -> int:
    """Read once in each period: it takes milliseconds, and each epoch makes schedulers."""
    return free_memory_bytes()


def _death(code: int | None) -> Died:
    if code is None:
        return Died("was lost", False)
    if code >= 0:
        return Died(f"exited with code {code}", False)
    name = {member.value: member.name for member in signal.Signals}.get(-code, -code)
    return Died(f"was killed by {name}", name == "SIGKILL")


def _only_starting(workers: Sequence[Worker]) -> bool:
    """Whether a worker is starting, and no other is in a long call of the user's code."""
    if not any(worker.is_starting for worker in workers):
        return False
    lately = time.monotonic() - 0.5
    return not any(w.stack() and w.heard_at > lately and not w.is_starting for w in workers)


class Scheduler:
    """Runs the tasks of one job on workers from a pool.

    A worker that dies is replaced, and its tasks are done again. A task that kills two gets a
    `WorkerError` for its result, so the error comes after the results before it.

    Args:
        pool: Where the workers come from.
        job: What they run. It may be replaced; workers that start later get the new one.
        describe: Names a task's work in an error. None for a trial, whose tasks may depend on those
            before them: only its first is done again, once, and with no notice.
        autotuner: Says how many workers to use. Without it there is one.
        listener: Sees each result once it is recorded, and any other message before it is acted on.

    Attributes:
        tasks: The tasks that have not been taken, oldest first.
        load: The unanswered tasks of each worker.
    """

    def __init__(
        self,
        pool: WorkerPool,
        job: Job,
        describe: Callable[[int], str] | None,
        autotuner: Autotuner | None = None,
        listener: Callable[[Worker, Any], None] = lambda worker, message: None,
    ) -> None:
        self.pool, self.job, self._describe = pool, job, describe
        self._autotuner, self._listener = autotuner, listener
        self._start = job, pool.executor.prepare(job)
        self._budget_bytes = min(BUDGET_BYTES, _free_bytes(int(time.monotonic()) // 5) // 4)
        self._selector: tuple[list[Worker], Any] = [], None
        self._usual_wait_s = self._waited_s = self._starting_s = 0.0
        self._has_warned = self._has_result = False
        self.tasks: dict[int, Pending] = {}
        self.load: dict[Worker, int] = {}
        if pool.files.is_unread:
            pool.files.schedulers.add(self)

    @property
    def _size(self) -> int:
        return self._autotuner.count if self._autotuner else 1

    def has_room(self, held: int = 0) -> bool:
        """Whether one more task fits, beside `held` results that the caller has not passed on."""
        size = self.pool.segments.size
        most = 2 * self._size + 1
        return len(self.tasks) + held < max(1, min(most, self._budget_bytes // max(1, size)))

    def submit(
        self, number: int, work: Callable[[Any], Any] | None = None, worker: Worker | None = None
    ) -> Pending:
        """Sends a task to `worker`, if that is still there, or else to the least busy one."""
        worker = worker if worker and worker in self.load else self._least_busy()
        segment = self.pool.segments.take() if self.pool.executor.shares_memory else None
        task = self.tasks[number] = Pending(number, work, segment, worker)
        self._send(task)
        return task

    def oldest_result(self) -> Result | None:
        """The result of the oldest task, if it has come."""
        return next((task.result for task in self.tasks.values()), None)

    def take(self, number: int) -> Any:
        """Forgets a finished task, and returns its value."""
        task = self.tasks.pop(number)
        return self.pool.unpack(task.result and task.result.value, task.segment)

    def discard(self, number: int) -> None:
        """Forgets a task that no worker is doing."""
        if task := self.tasks.pop(number, None):
            self.pool.segments.give_back(task.segment)

    def start_worker(self) -> Worker:
        """Gives the job to one more worker, which may be ahead of its first task."""
        if self._start[0] is not self.job:
            self._start = self.job, self.pool.executor.prepare(self.job)
        worker = self.pool.acquire(*self._start)
        self.load[worker] = 0
        if self._autotuner:
            self.pool.stats.workers = len(self.load)
        return worker

    def shrink(self) -> None:
        """Ends idle workers beyond the number that the autotuner wants."""
        for worker in list(self.load)[self._size :]:
            if not self.load[worker]:
                self._dismiss(worker)

    def wait(self, timeout_s: float, *others: "Scheduler") -> bool:
        """Handles this scheduler's messages and the `others`'. Returns whether there were any."""
        everyone, start = (*others, self), time.monotonic()
        events = list(self._receive(everyone, timeout_s))
        waited_s = time.monotonic() - start
        for scheduler in everyone:
            if scheduler._autotuner:
                scheduler._autotuner.waited_s += waited_s
        has_progressed = any(isinstance(event[2], Result | messages.Progress) for event in events)
        self._watch_for_stall(waited_s, has_progressed, everyone)
        for scheduler, worker, message in events:
            if worker in scheduler.load:
                scheduler._handle(worker, message)
        return bool(events)

    def stop_workers(self, grace_s: float) -> None:
        """Ends the job. Workers that are idle within `grace_s` go back to the pool."""
        for worker in list(self.load):
            worker.send(messages.Stop())
            if not self.pool.executor.can_kill:  # Its next job waits for the call that it is in.
                del self.load[worker]
                self.pool.release(worker)
        deadline = time.monotonic() + grace_s
        while self.load and (left_s := deadline - time.monotonic()) > 0:
            for _, worker, message in list(self._receive([self], left_s)):
                if isinstance(message, messages.Idle):
                    del self.load[worker]
                    self.pool.release(worker)
                elif isinstance(message, Died):
                    self._dismiss(worker)
        for worker in list(self.load):
            self._dismiss(worker)

    def close(self, grace_s: float = 0.2) -> None:
        self.stop_workers(grace_s)
        self._selector, self._listener = ([], None), lambda worker, message: None
        for number in list(self.tasks):
            self.discard(number)

    def _least_busy(self) -> Worker:
        """Of those that are equally busy, the one that has gone longest without a task."""
        workers = list(self.load)[: self._size]
        best = min(workers, key=lambda worker: (self.load[worker], worker.task), default=None)
        if best is None or (self.load[best] and len(self.load) < self._size):
            return self.start_worker()
        return best

    def _dismiss(self, worker: Worker) -> None:
        del self.load[worker]
        worker.end()

    def _send(self, task: Pending) -> None:
        work = task.work(task.segment and task.segment.memory) if task.work else None
        self.load[task.worker] += 1
        task.worker.task = next(_sent)
        task.worker.send(
            messages.Task(task.number, address_of(task.segment), work, task.deaths > 0)
        )

    def _receive(
        self, schedulers: Sequence["Scheduler"], timeout_s: float
    ) -> Iterator[tuple["Scheduler", Worker, Any]]:
        """At most one message from each worker. Those of an earlier job are dropped."""
        owners: dict[Worker, Scheduler] = {}
        for scheduler in schedulers:
            owners |= dict.fromkeys(scheduler.load, scheduler)
        if not owners:
            return time.sleep(timeout_s)
        if self._selector[0] != list(owners):
            selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
            for worker in owners:
                selector.register(worker.connection, selectors.EVENT_READ, worker)
            self._selector = list(owners), selector
        ready = [key.data for key, _ in self._selector[1].select(timeout_s)]
        for worker in ready:
            try:
                job, message = worker.connection.recv()
            except (EOFError, OSError):  # An empty message is an `EOFError` too.
                job, message = worker.job, _death(worker.end())
            except KeyboardInterrupt:  # The rest of the message would be taken for the next.
                owners[worker]._dismiss(worker)
                raise
            if job == worker.job:
                yield owners[worker], worker, message
        for worker in owners if timeout_s and not ready else ():
            if not worker.is_alive():
                yield owners[worker], worker, _death(worker.end())

    def _handle(self, worker: Worker, message: Any) -> None:
        worker.is_starting &= isinstance(message, messages.Activity)
        if isinstance(message, Result):
            self.load[worker] -= 1
            worker.has_begun = False
            if message.reads:
                self.pool.files.add(message.reads)
                self.pool.on_reads(message.reads)
                message = replace(message, reads=())
            self._record(self.tasks[message.number], message)
        elif isinstance(message, messages.Activity):
            worker.activity, worker.heard_at = message, time.monotonic()
            stats = self.pool.stats
            stats.busy_s += message.busy_s
            stats.cpu_s += message.cpu_s
            stats.memory_bytes = max(stats.memory_bytes, message.memory_bytes)
            stats.current_line = message.line or stats.current_line
            for line, seconds in message.line_seconds.items():
                stats.line_seconds[line] += seconds
        elif isinstance(message, messages.Logged):
            for record in message.records:
                logs.handle(record)
        elif isinstance(message, messages.Quickened):
            self.pool.stats.quicker_calls |= {message.name}
        elif isinstance(message, messages.Acts):
            self.pool.files.has_acted = True
        elif isinstance(message, messages.MayRemove):
            if message.is_input:
                self.pool.allow_removal(message.name)
            if message.claim is None:
                worker.send(messages.GoAhead(message))
            self._listener(worker, message)
        elif isinstance(message, messages.Began):
            worker.has_begun = True
        elif not isinstance(message, messages.Ready):
            self._listener(worker, message)
            if isinstance(message, Died | messages.Replace) and worker in self.load:
                self._replace(worker, message)

    def _record(self, task: Pending, result: Result) -> None:
        task.result, self._has_result = result, True
        self.pool.segments.expect(getattr(result.value, "size", 0))
        if self._autotuner:
            self._autotuner.note_result()
        self._listener(task.worker, result)

    def _replace(self, worker: Worker, cause: Died | messages.Replace) -> None:
        logger.info("Replacing a worker: %s", cause)
        self._dismiss(worker)
        tasks = [task for task in self.tasks.values() if task.worker is worker and not task.result]
        if tasks and isinstance(cause, Died):
            tasks[0].deaths += 1
            most = _MOST_DEATHS if self._describe else 0 if self._has_result else 1
            if worker.has_begun or tasks[0].deaths > most:
                failure = Failure(self._death_error(tasks[0].number, cause))
                for task in tasks:
                    self._record(task, Result(task.number, failure=failure))
                return
            if cause.may_be_memory and self._autotuner:
                self._autotuner.note_kill()
            if self._describe and cause.how not in self.pool.reported_deaths:
                self.pool.reported_deaths.add(cause.how)
                notify(f"A worker {cause.how}. Another takes over its work; no data is lost.")
        successor = self.start_worker() if tasks else worker
        for task in tasks:
            task.worker = successor
            self._send(task)

    def _death_error(self, number: int, died: Died) -> WorkerError:
        what = self._describe(number) if self._describe else "the first batch"
        advice = "Run with `workers=0` to see the failure in this process."
        if died.may_be_memory:
            advice = (
                f"The system most likely ran out of memory (a worker was seen using "
                f"{self.pool.stats.memory_bytes >> 20} MB). Use fewer `workers` or smaller batches."
            )
        return WorkerError(
            f"A worker {died.how} while loading {what}, again after a restart. {advice}"
        )

    def _watch_for_stall(
        self, waited_s: float, has_progressed: bool, schedulers: Sequence["Scheduler"]
    ) -> None:
        """Warns, once, when nothing has come for much longer than is usual."""
        if not has_progressed and _only_starting([w for s in schedulers for w in s.load]):
            before_s, self._starting_s = self._starting_s, self._starting_s + waited_s
            if before_s < _SLOW_START_S <= self._starting_s:
                notify("A worker has taken minutes to start. Check what the source imports.")
            return
        self._waited_s += waited_s
        if has_progressed:
            self._usual_wait_s, self._waited_s = max(self._waited_s, 0.9 * self._usual_wait_s), 0.0
        if self._has_warned or self._waited_s < max(STALL_S, STALL_FACTOR * self._usual_wait_s):
            return
        self._has_warned = True
        stacks = (t.worker.stack() for s in schedulers for t in s.tasks.values() if not t.result)
        where = next(filter(None, stacks), "  (no answer: it may be in C code that holds the GIL)")
        notify(f"The source has given nothing for {self._waited_s:.0f} s. It is here:\n{where}")
