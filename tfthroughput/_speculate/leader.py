"""The jobs that run a source for real, in order, and stream its elements."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel, Job, Stopped
from tfthroughput._exec.messages import Began
from tfthroughput._exec.sender import Chunk, ElementSender
from tfthroughput._speculate.controller import Controller, Forwarded, Limits
from tfthroughput._speculate.job import SourceJob
from tfthroughput._speculate.messages import End, HasDrawn, Release
from tfthroughput._speculate.runtime import runtime
from tfthroughput._speculate.shards import SeededShards
from tfthroughput._state.changes import Tracker
from tfthroughput._state.source import interleave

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
        (host, hosts), position = limits.share, 0
        generators = (*seeding.SHARED, *held)
        untouched = list(map(seeding.digest_of, generators))
        if limits.is_retry and not limits.skip:
            channel.send(Began())
        sender.wait_for_room()
        for element in start():
            if channel.is_stopped:
                raise Stopped
            position += 1
            if position <= _WATCHED_ELEMENTS and (
                runtime.streams.has_drawn or untouched != list(map(seeding.digest_of, generators))
            ):
                channel.send(HasDrawn())
            if position <= limits.skip or (position - 1) % hosts != host:
                if isinstance(element, Forwarded):
                    channel.send(Release(element.number))
                if limits.is_retry and position == limits.skip:
                    channel.send(Began())
                sender.read_all()
            elif isinstance(element, Forwarded):
                sender.answer(Chunk(position, element.number))
            else:
                sender.put(element, position)
            del element
            sender.wait_for_room()
        return position


@dataclass(frozen=True)
class LeaderJob(SourceJob):
    """Runs a copy of the source in a worker process, with other workers' results if they hold."""

    limits: Limits = Limits()  # noqa: RUF009 - It is frozen.

    def run(self, channel: Channel) -> None:
        stream = _Stream(channel, self.limits)
        stream.run(lambda: self._send_all(channel, stream))

    def _send_all(self, channel: Channel, stream: _Stream) -> End:
        loaded, walk = self.load(channel)
        source = loaded.source
        tracker = Tracker(loaded) if source.keeps_state else None
        controller = self.rewrite and Controller(channel, stream.sender, self.rewrite, self.limits)
        runtime.reset(controller.next_iteration if controller else None)

        def start() -> Iterator[Any]:
            if source.kind == "sharded":
                return interleave(SeededShards(source, self.key, walk))
            items = self.elements(loaded)
            return controller.watching(items) if controller else items

        total = stream.send(start, walk.random_generators)
        runtime.reset()
        return End(total, tracker.collect() if tracker else None)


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
