"""The jobs that run a source for real, in order, and stream its elements."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel, Job, Stopped
from tfthroughput._exec.messages import Began, Claim, Progress
from tfthroughput._exec.sender import Chunk, ElementSender
from tfthroughput._kernels import kernel
from tfthroughput._speculate.audit import stateful_memo
from tfthroughput._speculate.controller import Controller, Forwarded
from tfthroughput._speculate.job import SourceJob
from tfthroughput._speculate.messages import (
    Cleared,
    End,
    HasDrawn,
    Hidden,
    Journaled,
    Limits,
    Proposal,
    Release,
)
from tfthroughput._speculate.once import LeaderLines
from tfthroughput._speculate.runtime import runtime
from tfthroughput._speculate.shards import SeededShards
from tfthroughput._speculate.steering import Edited, PendingEdits, TimedEdit
from tfthroughput._state import large, memos, scratch, setting_values
from tfthroughput._state.journal import Journal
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
        self.before_element: Callable[[int], None] | None = None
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
        untouched = list(map(seeding.quick_digest, generators))
        if limits.is_retry and not limits.skip:
            channel.send(Began())
        sender.wait_for_room()
        for element in start():
            self.position = position = position + 1
            if self.before_element and position > limits.skip and not position % limits.batch_size:
                self.before_element(position)
            if position <= _WATCHED_ELEMENTS and (
                runtime.streams.has_drawn or untouched != runtime.streams.cursor_digests(generators)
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
                if not element.is_last:
                    continue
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
        carries: Whether an epoch goes on from the state that the last left; None to find out.
        may_tidy_up: Whether closing one of the source's generators may undo something.
    """

    limits: Limits = Limits()  # noqa: RUF009 - It is frozen.
    carries: bool | None = None
    may_tidy_up: bool = False

    @property
    def can_jump(self) -> bool:
        return self.rewrite is not None and self.rewrite.one_per_iteration

    def run(self, channel: Channel) -> None:
        kernel.policy.patience_s *= kernel.LEADERS_PATIENCE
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
        self._journal = Journal(self._loaded, watches_tables=job.carries is not False)
        if job.may_tidy_up:
            self._journal.hold_back_settings()
        self._edits = PendingEdits(lambda: self._journal.ledger, job.edits)
        self._controller = job.rewrite and Controller(
            channel, stream.sender, job.rewrite, job.limits, self._edits.waiting, self._edit_loop
        )
        self._has_hidden_state = False
        stream.pending = self._edits.waiting
        stream.before_element, stream.after_element = self._journal.note, self._after_element
        stream.sender.on_message, stream.sender.before_send = self._on_message, self._send_journal

    def send_all(self) -> End:
        runtime.reset(self._controller.next_iteration if self._controller else None)
        if self._controller:
            runtime.once = LeaderLines(self._channel.send, self._controller.may_have_workers)
        if self._controller and self._job.tracks_scratch:
            self._controller.track_scratch()
            self._stream.before_element = self._note_with_scratch
        try:
            total = self._stream.send(self._start, self._walk.random_generators)
        except Stopped:
            raise
        except Exception:  # What the source did just before its error is to show as well.
            with tolerating("record a failed source's last changes", Exception):
                self._journal.end(self._stream.position + 1)
            raise
        self._note_scratch(total)
        streams = [
            seeding.digest_of(g) if id(g) in runtime.seeded else None for g in seeding.SHARED
        ]
        runtime.reset()
        scratch.stop()
        if total < self._job.limits.skip:
            self._journal.note(total, is_first=True)
        is_guarded = self._controller and self._controller.is_guarded
        is_marked = is_guarded and "shuffle" not in self._walk.names  # The cursor is not guarded.
        if large.digests and self._job.carries is not False and not is_marked:
            large.digests.distrust()  # OpenCV and a shuffle write without leaving a mark.
        lost = self._journal.end(total)
        self._check_memos()
        self._stream.sender.flush()
        rewinds = self._job.carries is None and _gives_more(self._loaded.source)
        imported = self._job.snapshot.imported()
        return End(total, lost, self._journal.has_replaced, rewinds, tuple(streams), imported)

    def _note_with_scratch(self, position: int) -> None:
        self._note_scratch(position)
        self._journal.note(position)

    def _note_scratch(self, position: int) -> None:
        if (tracker := runtime.tracker) and (values := tracker.history.values):
            owned = [(tracker.owners[n], *rest) for n, *rest in values if n in tracker.owners]
            self._journal.note_scratch(position, owned)  # type: ignore[arg-type]
            values.clear()

    def _check_memos(self) -> None:
        if not self._has_hidden_state and (name := memos.stateful_name()):
            self._has_hidden_state = True
            self._channel.send(Hidden(stateful_memo(name)))

    def _send_journal(self) -> None:
        if entries := self._journal.entries:
            self._channel.send(Journaled([entries.popleft() for _ in range(len(entries))]))

    def _start(self) -> Iterator[Any]:
        if self._loaded.source.kind == "sharded":
            return interleave(SeededShards(self._loaded.source, self._job, self._walk))
        items = self._job.elements(self._loaded)
        return self._controller.watching(items) if self._controller else items

    def _on_message(self, message: Proposal | Claim | Cleared | TimedEdit) -> None:
        if isinstance(message, TimedEdit):
            self._edits.waiting.append(message)
        elif self._controller and isinstance(message, Cleared):
            self._controller.auditor.cleared = message
        elif self._controller and isinstance(message, Claim):
            self._controller.claims[message.number] = message
        elif self._controller and isinstance(message, Proposal):
            self._controller.proposals[message.result.number] = message

    def _after_element(self) -> None:
        position = self._stream.position
        if memos.in_use:
            self._check_memos()
        if self._edits.waiting:
            begun = self._controller.iterations if self._controller else 0
            made = self._edits.apply(
                lambda t: t.element <= position if t.element else not (t.is_timed or begun)
            )
            self._report(replace(timed, iteration=begun, element=position) for timed in made)
        if position == self._job.limits.skip:
            self._journal.note(position, is_first=True)

    def _edit_loop(self, iteration: int) -> bool:
        """Makes the edits that are due as an iteration starts. Returns whether there were any."""
        made = self._edits.apply(lambda t: not t.element and (t.iteration or 0) <= iteration)
        self._report(replace(timed, iteration=iteration) for timed in made)
        return bool(made)

    def _report(self, made: Iterable[TimedEdit]) -> None:
        for timed in made:
            self._channel.send(Edited(timed, self._stream.position))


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

        def send_all() -> End:
            with setting_values.lent_to_thread():
                return End(stream.send(self.elements, []))

        stream.run(send_all)

    def elements(self) -> Iterator[Any]:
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
