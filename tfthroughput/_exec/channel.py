"""The worker's side: its channel to the scheduler, and the loop that runs one job after another."""

import collections
import contextlib
import math
import pickle
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfthroughput._core.shared_memory import Address
from tfthroughput._exec import logs, reads
from tfthroughput._exec.errors import summary_of
from tfthroughput._exec.messages import (
    Began,
    Claim,
    Failure,
    GoAhead,
    Idle,
    Logged,
    MayRemove,
    Result,
    Start,
    Stop,
    Task,
)


class Stopped(GeneratorExit):
    """Unwinds the user's code when the scheduler ends the job."""


class Channel:
    """A worker's messages. This class serves workers that are in the scheduler's process.

    Attributes:
        on_tick: Called now and then from another thread, even if the job is blocked.
        definitions: The user's classes that the scheduler's process knows by position.
        claim: Set by a job whose results may be rejected.
        wrapped_at: As in `Start`.
        waited_s: Time spent on messages rather than in the user's code.
        seeking_since: When a worker began to run the cursor towards the next loop iteration.
    """

    def __init__(self, send: Callable[[tuple[int, Any]], None]) -> None:
        self._send = send
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._job = -1
        self._stopped_job = self._ended_job = -2
        self._allowed: set[tuple[int, MayRemove]] = set()
        self.claim: Claim | None = None
        self.wrapped_at = 0.0
        self._answered = threading.Condition()
        self.on_tick: Callable[[], None] | None = None
        self.definitions: Sequence[Any] = ()
        self.waited_s = self.busy_s = 0.0
        self.busy_since: float | None = None
        self.seeking_since: float | None = None
        self._recorder: reads.Recorder | None = None
        self._watched_results = math.inf
        self._logged: collections.deque[logs.Record] = collections.deque()

    def deliver(self, job: int, message: Any) -> None:
        """Called from another thread with each message that arrives."""
        if isinstance(message, GoAhead):
            with self._answered:
                self._allowed.add((job, message.question))
                self._answered.notify_all()
            return
        if isinstance(message, Stop):
            self._stopped_job = job
        self._inbox.put((job, message))

    def ask(self, question: MayRemove) -> None:
        """Waits, on any thread, until the job may go ahead.

        A refusal is never sent, since the user's code might catch it. The worker is ended instead.
        """
        if (job := self._job) != self._ended_job and (job, question) not in self._allowed:
            self.send(question)
            with self._answered:
                self._answered.wait_for(lambda: (job, question) in self._allowed)

    @property
    def is_stopped(self) -> bool:
        return self._stopped_job >= self._job

    def forward_logs(self, is_muted: Callable[[], bool]) -> None:
        """Sends what this process logs for the rest of the job, ahead of each next message."""
        logs.forward(self._logged.append, is_muted)

    def send(self, message: object) -> None:
        if self._logged:
            records = []
            with contextlib.suppress(IndexError):  # Another thread sends too.
                while True:
                    records.append(self._logged.popleft())
            self._send((self._job, Logged(records)))
        if self._recorder and isinstance(message, Result):
            message = replace(message, reads=self._recorder.take())
            self._watched_results -= 1
            if not self._watched_results:
                self._stop_recorder()
        self._send((self._job, message))

    def has_message(self) -> bool:
        return not self._inbox.empty()

    def receive(self, timeout_s: float | None = None) -> Any:
        """This job's next message, or None after the timeout. Raises `Stopped` once it is over."""
        job, message = self._job, None
        if not self.is_stopped:
            was_busy, start = self.end_work(), time.perf_counter()
            with contextlib.suppress(queue.Empty):
                job, message = self._inbox.get(timeout=timeout_s)
            self.waited_s += time.perf_counter() - start
            if was_busy:
                self.begin_work()
        if self.is_stopped:
            raise Stopped
        return message if job == self._job else self.receive(timeout_s)

    def begin_work(self) -> None:
        self.busy_since = time.perf_counter()

    def end_work(self) -> bool:
        """Returns whether the worker was in the user's code."""
        since, self.busy_since = self.busy_since, None
        if since is not None:
            self.busy_s += time.perf_counter() - since
        return since is not None

    def memory(self, address: Address | None) -> Any:
        """The mapping of a segment, or None if there is none or it cannot be opened."""
        return None

    def pack(self, value: Any, task: Task) -> Any:
        """Makes a block or a list of blocks safe from a source that reuses its buffers."""
        return [block.copy() for block in value] if isinstance(value, list) else value.copy()

    def failure(self, error: BaseException) -> Failure:
        return Failure(error, summary_of(error))

    def _start_recorder(self, watch: reads.Watch) -> reads.Recorder:
        return reads.start_on_thread(watch)

    def _stop_recorder(self) -> None:
        if self._recorder:
            reads.stop(self._recorder)
        self._recorder = None

    def begin_job(self, start: Start) -> "Job":
        self.wrapped_at = start.wrapped_at
        if start.watch is not reads.Watch.NOTHING:
            self._recorder = self._start_recorder(start.watch)
            is_brief = start.watch is reads.Watch.START
            self._watched_results = reads.FIRST_RESULTS if is_brief else math.inf
        return pickle.loads(start.job) if isinstance(start.job, bytes) else start.job

    def end_job(self) -> None:
        self._ended_job, self._allowed, self.claim = self._job, set(), None
        self.end_work()
        self._stop_recorder()
        self.on_tick = self.seeking_since = None
        self.definitions, self._logged = (), collections.deque()

    def serve(self) -> None:
        """Runs jobs until it is delivered None."""
        while (entry := self._inbox.get())[1] is not None:
            if isinstance(entry[1], Start):
                self._job = entry[0]
                with contextlib.suppress(Stopped):
                    self._run(entry[1])
                self.end_job()
                self.send(Idle())
            del entry

    def _run(self, start: Start) -> None:
        try:
            self.begin_job(start).run(self)
        except Stopped:
            raise
        except BaseException as error:  # `sys.exit` in the user's code must be reported too.
            failure = self.failure(error)
            while True:
                if isinstance(task := self.receive(), Task):
                    self.send(Result(task.number, failure=failure))


class Job:
    """What a worker does for one stage and one epoch.

    A job whose tasks are self-contained writes `open`. Any other writes `run`.
    """

    @property
    def modules(self) -> Mapping[str, str | None]:
        """The modules, with their files, that a worker process will import for it."""
        return {type(self).__module__: None}

    @property
    def strings(self) -> frozenset[str]:
        """The strings in the user's code, which tell the environment variables that it reads."""
        return frozenset()

    @property
    def shared_load(self) -> tuple[int, Callable[[], None]] | None:
        """A number, and a function for a fork server to call once, for workers to inherit its work.

        What they inherit serves one job, so such workers are forked anew for each.
        """
        return None

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        """Gets ready, and returns the function that does a task."""
        raise NotImplementedError

    def run(self, channel: Channel) -> None:
        """Answers tasks until `Stopped` is raised."""
        do = self.open(channel)
        while True:
            channel.send(answer(do, channel.receive(), channel))


def answer(do: Callable[[Task], Result], task: Task, channel: Channel) -> Result:
    """Does a self-contained task, and turns any error into its result."""
    if task.is_retry:
        channel.send(Began())
    channel.begin_work()
    try:
        return do(task)
    except (Stopped, KeyboardInterrupt):
        raise
    except BaseException as error:
        return Result(task.number, failure=channel.failure(error))
    finally:
        channel.end_work()
