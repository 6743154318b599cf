"""The jobs that run a source for real, in order, and stream its elements."""

import threading
import time
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel, Job, Stopped
from tfthroughput._exec.messages import Began, Progress
from tfthroughput._exec.sender import Chunk, ElementSender
from tfthroughput._speculate.controller import Controller, Forwarded
from tfthroughput._speculate.job import SourceJob
from tfthroughput._speculate.messages import End, HasDrawn, Limits, Notice, Proposal, Release
from tfthroughput._speculate.notes import GrowingLists
from tfthroughput._speculate.runtime import runtime
from tfthroughput._speculate.shards import SeededShards
from tfthroughput._speculate.steering import Edited, PendingEdits, TimedEdit
from tfthroughput._state import scratch
from tfthroughput._state.changes import Tracker
from tfthroughput._state.source import ENDED, Source, interleave
from tfthroughput._util.log import tolerating

_WATCHED_ELEMENTS = 4
_CAREFUL_ELEMENTS = 1024  # Sent one by one after a death, so that a second death can be placed.
_THREAD_ADVICE = (
    "The source runs on a thread of its own: connect inside the generator, or with "
    "`check_same_thread=False`."
)


class _Stream:
    """Sends the elements that `limits` asks for, and then the end or the error."""

    def __init__(self, channel: Channel, limits: Limits) -> None:
        singly = _CAREFUL_ELEMENTS if limits.is_retry else _WATCHED_ELEMENTS
        self.sender = ElementSender(channel, singly, stride=limits.share[1])
        self._channel, self._limits = channel, limits
        self.position = 0
        self.pending: Sized = ()  # While it has anything, `after_element` misses no element.
        self.after_element: Callable[[], None] = lambda: None

    def run(self, send_all: Callable[[], End]) -> None:
        try:
            self._channel.begin_work()
            end, failure = send_all(), None
        except Stopped:
            raise
        except BaseException as error:  # `sys.exit` in the source must be reported too.
            end, failure = None, self._channel.failure(error)
        self.sender.end(end, failure)

    def send(self, start: Callable[[], Iterator[Any]], held: list[Any]) -> int:
        """Returns how many elements there were. `held` are the source's random generators."""
        channel, sender, limits = self._channel, self.sender, self._limits
        (host, hosts), position, told_at = limits.share, 0, time.monotonic()
        generators = (*seeding.SHARED, *held)
        untouched = list(map(seeding.digest_of, generators))
        if limits.is_retry and not limits.skip:
            channel.send(Began())
        sender.wait_for_room()
        for element in start():
            self.position = position = position + 1
            if position <= _WATCHED_ELEMENTS and (
                runtime.streams.has_drawn or untouched != list(map(seeding.digest_of, generators))
            ):
                channel.send(HasDrawn())
            if position <= limits.skip or (position - 1) % hosts != host:
                if isinstance(element, Forwarded):
                    channel.send(Release(element.number))
                if limits.is_retry and position == limits.skip:
                    channel.send(Began())
                if time.monotonic() > told_at + 1:
                    told_at = time.monotonic()
                    channel.send(Progress())
                sender.read_all()
            elif isinstance(element, Forwarded):
                sender.answer(Chunk(position, element.number))
            elif not sender.put(element, position) and not self.pending:
                continue  # It waits for others: the rest is done once for their block.
            del element
            if channel.is_stopped:
                raise Stopped
            sender.wait_for_room()
            self.after_element()
        return position


@dataclass(frozen=True)
class LeaderJob(SourceJob):
    """Runs a copy of the source in a worker process, with other workers' results if they hold.

    Attributes:
        carries: Whether what the epoch changes goes on to the next; None to find out.
    """

    limits: Limits = Limits()  # noqa: RUF009 - It is frozen.
    carries: bool | None = None

    @property
    def can_jump(self) -> bool:
        return self.rewrite is not None and self.rewrite.one_per_iteration

    def run(self, channel: Channel) -> None:
        stream = _Stream(channel, self.limits)
        stream.run(lambda: _Leader(self, channel, stream).send_all())


def _gives_more(source: Source) -> bool:
    """Whether a source that has raised `StopIteration` has rewound itself."""
    with tolerating("read a source past its end", Exception):
        return next(source.open(), ENDED) is not ENDED
    return False


class _Leader:
    def __init__(self, job: LeaderJob, channel: Channel, stream: _Stream) -> None:
        self._job, self._channel, self._stream = job, channel, stream
        self._loaded, self._walk = job.load(channel)
        self._edits = PendingEdits(self._loaded, job.edits)
        self._lists = GrowingLists(self._loaded, lambda text: channel.send(Notice(text)))
        self._controller = job.rewrite and Controller(
            channel, stream.sender, job.rewrite, job.limits, self._edits.waiting, self._apply_edits
        )
        stream.pending = self._edits.waiting
        stream.sender.on_message, stream.after_element = self._on_message, self._after_element

    def send_all(self) -> End:
        source, carries = self._loaded.source, self._job.carries
        tracker = (
            Tracker(self._loaded) if carries or (carries is None and source.may_rewind) else None
        )
        runtime.reset(self._controller.next_iteration if self._controller else None)
        if self._controller and self._job.tracks_scratch:
            self._controller.track_scratch()
        total = self._stream.send(self._start, self._walk.random_generators)
        runtime.reset()
        scratch.stop()
        self._lists.end()
        self._stream.sender.flush()
        changes = tracker.collect() if tracker else None
        return End(total, changes if carries or (tracker and _gives_more(source)) else None)

    def _start(self) -> Iterator[Any]:
        if self._loaded.source.kind == "sharded":
            return interleave(SeededShards(self._loaded.source, self._job.key, self._walk))
        items = self._job.elements(self._loaded)
        return self._controller.watching(items) if self._controller else items

    def _on_message(self, message: Proposal | TimedEdit) -> None:
        if isinstance(message, TimedEdit):
            self._edits.waiting.append(message)
        elif self._controller:
            self._controller.proposals[message.result.number] = message

    def _after_element(self) -> None:
        if self._stream.position <= _WATCHED_ELEMENTS:
            self._lists.look()
        if self._edits.waiting and not (self._controller and self._controller.has_iterations):
            self._apply_edits(None)

    def _apply_edits(self, iteration: int | None) -> bool:
        if not self._edits.waiting:
            return False
        position = self._stream.position
        element = position if iteration is None else None
        made = self._edits.apply(iteration, element)
        for timed in made:
            was_untimed = timed.iteration is None and timed.element is None
            self._channel.send(
                Edited(TimedEdit(timed.edit, iteration, element), position, was_untimed)
            )
        return bool(made)


@dataclass(frozen=True)
class InProcessJob(Job):
    """Runs the user's own source, untouched and unseeded, on a thread.

    Attributes:
        start: Starts an epoch.
        lock: Held during each call into the source, so that two threads are never in it.
        is_shared: Whether another thread may be reading the source too.
    """

    start: Callable[[], Iterator[Any]]
    lock: "threading.RLock"
    is_shared: Callable[[], bool]
    limits: Limits = Limits()  # noqa: RUF009

    def run(self, channel: Channel) -> None:
        stream = _Stream(channel, self.limits)
        stream.run(lambda: End(stream.send(self._elements, [])))

    def _elements(self) -> Iterator[Any]:
        items = None
        while True:
            with self.lock:
                try:
                    items = self.start() if items is None else items
                    element = next(items)
                except StopIteration:
                    return
                except Exception as error:
                    if "can only be used in that same thread" in str(error):
                        error.args = (f"{error} {_THREAD_ADVICE}",)
                    raise
                if self.is_shared():  # The next call, on another thread, may reuse its buffer.
                    element = Block.of(element).copy().element()
            yield element
