"""The `map_fn` stage: in workers, or on a thread if the function keeps state."""

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._core.rebuild import View
from tfthroughput._core.stacker import Stacker
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._exec.channel import Channel, Job
from tfthroughput._exec.errors import error_of
from tfthroughput._exec.messages import Result, Task
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._exec.serialization import pack, unpack
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.audit import HIDDEN_STATE, Audit
from tfthroughput._speculate.guarded import Guard, Validator, guarded
from tfthroughput._speculate.job import SourceJob
from tfthroughput._state import setting_values
from tfthroughput._state.snapshot import Loaded

_TASK_S, _TASK_BYTES = 0.04, 4 << 20  # Small elements share a task of up to this much.
_DRY_S = 0.01
Schedule = Callable[[str | Refusal | None], Scheduler]


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):  # Some builtins have no signature.
        return False
    return True


def arguments_of(function: Callable[..., Any], block: Block) -> Iterator[Sequence[Any]]:
    """Yields the arguments of `map_fn` for each element.

    A tuple is unpacked. So is a list or a named tuple, unless the function can only take it whole.
    """
    is_unpacked = block.structure[0] == "tuple"
    if is_unpacked and block.form and block.form.kind:
        is_unpacked = _takes(function, len(block.structure[1])) or not _takes(function, 1)
    for index in range(block.count):
        element = block.element(index, View.NUMPY)
        yield element if is_unpacked else (element,)


def _count(blocks: list[Block]) -> int:
    return sum(block.count for block in blocks)


def _mapped(
    function: Callable[..., Any],
    first: int,
    blocks: list[Block],
    prepare: Callable[[int], None] = lambda position: None,
) -> Iterator[Block]:
    """Yields the function's results, stacked. Those before an error come first."""
    stacker, last = Stacker(), first + _count(blocks) - 1
    calls = (arguments for block in blocks for arguments in arguments_of(function, block))
    try:
        for position, arguments in enumerate(calls, first):
            prepare(position)
            for done in stacker.add(function(*arguments)):
                # The function may reuse its buffer for the next element.
                yield done if position == last else done.copy()
    except (Exception, SystemExit):
        yield from stacker.flush()
        raise
    yield from stacker.flush()


@dataclass(frozen=True)
class MapJob(SourceJob):
    """Seeds each call by its element's place in the epoch. Task `~n` repeats task `n`."""

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        loaded, walk = self.load(channel)
        function, held = loaded.source.value, walk.random_generators
        states = list(map(seeding.quick_state, held))

        def seed(position: int) -> None:
            for generator, state in zip(held, states, strict=True):
                seeding.set_random_state(generator, state)
            held_key = seeding.mix(self.held_key, position)
            seeding.seed_all(seeding.mix(self.key, position), held, walk.libraries, held_key)

        def blocks_for(task: Task) -> Iterator[Block]:
            blocks = unpack(task.work, channel.memory(task.address))
            return _mapped(function, max(task.number, ~task.number), blocks, seed)

        guard = Guard({"map_fn": function}, self.tracks_scratch)
        return guarded(channel, blocks_for, guard, can_repeat=True)


@dataclass(frozen=True)
class InProcessMapJob(Job):
    """Calls the user's own function, unseeded, one call at a time."""

    function: Callable[..., Any]
    lock: "threading.RLock"

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        do = guarded(
            channel, lambda task: _mapped(self.function, task.number, task.work), Guard({})
        )

        def do_alone(task: Task) -> Result:
            with self.lock, setting_values.lent_to_thread():
                return do(task)

        return do_alone


class MapStage(Stage):
    """A function of each element, in order. Tasks are numbered by their first element.

    Args:
        schedule: Makes the scheduler. It is called again if the function turns out to keep state,
            with the name of what changed, or else with the audit's finding.
        own: What the workers' copy of the function refers to in this process.

    Attributes:
        has_failed: Whether the function has raised an error in a worker.
        task_count: Says how many elements one task may now have.
        is_peeked: Whether what is read now will be kept for a later reader. The user's own function
            then does not run ahead, so that it is at rest if the user changes it in between.
    """

    def __init__(
        self,
        upstream: Stage,
        schedule: Schedule,
        own: Loaded | None,
        audit: Audit,
    ) -> None:
        super().__init__(upstream)
        self._schedule, self._own, self._audit = schedule, own, audit
        self._inputs: dict[int, list[Block]] = {}
        self._rest: Block | None = None
        self._ending: Exception | None = None
        self._task_size, self._validator = 1, Validator()
        self._writers: dict[Any, tuple[int, list[Block]]] = {}
        self._repeated: dict[int, list[Block]] = {}
        self._first_input: Block | None = None
        self._may_set_up: bool | None = None  # Only if the first call has.
        self._newer: list[tuple[Schedule, Loaded | None]] = []
        self.has_failed, self.is_peeked = False, True
        self.task_count: Callable[[], int] = lambda: sys.maxsize

    def take_first_input(self) -> Block | None:
        """The block that the epoch's first task was given, once."""
        block, self._first_input = self._first_input, None
        return block

    def renew(self, schedule: Schedule, own: Loaded | None) -> None:
        """Has a newer copy of the function make all that has yet to leave this stage."""
        self._newer.append((schedule, own))

    def _blocks(self) -> Blocks:
        self._scheduler, self._submitted = self._schedule(None), self.position
        try:
            while self._inputs or self._rest or self._ending is None:
                while self._newer:
                    self._schedule, self._own = self._newer.pop(0)
                    self._reschedule(None)
                is_dry = self._submit_more()
                result = self._scheduler.oldest_result()
                can_go_on = result or not self._inputs or (is_dry and self._has_room())
                self._scheduler.wait(0.0 if can_go_on else HEARTBEAT_S)
                if (result := self._scheduler.oldest_result()) is None:
                    yield None
                elif changed := self._changed_by(result):
                    self._reschedule(changed)
                else:
                    yield from self._finish(result)
            if not isinstance(self._ending, StopIteration):
                raise self._ending
        finally:
            self._scheduler.close()

    def _changed_by(self, result: Result) -> str | None:
        if (changed := self._validator.changed(result.details)) or not result.details:
            return changed
        if self._may_set_up is None:
            self._may_set_up = bool(result.details.set_up)
        return "map_fn" if result.details.set_up and not self._may_set_up else None

    def _reschedule(self, changed: str | Refusal | None) -> None:
        self._scheduler.close()
        self._scheduler, self._validator = self._schedule(changed), Validator()
        # The calls that set something up, or last set a scratch attribute, run again for that.
        self._repeated = dict(self._writers.values())
        self._inputs, self._writers = dict(sorted((self._repeated | self._inputs).items())), {}
        for number in self._inputs:
            self._submit(number)

    def _has_room(self) -> bool:
        if self.is_peeked and isinstance(self._scheduler.job, InProcessMapJob):
            return not self._inputs
        return self._scheduler.has_room()

    def _submit_more(self) -> bool:
        """Fills the scheduler. Returns whether upstream had nothing, or was slow to give it."""
        self._scheduler.shrink()
        while self._has_room() and (self._rest or self._ending is None):
            blocks, is_dry = self._gathered()
            if blocks:
                number, self._submitted = self._submitted, self._submitted + _count(blocks)
                self._inputs[number] = blocks
                if number == 0:
                    self._first_input = blocks[0]
                self._submit(number)
            if is_dry:
                return True
        return False

    def _gathered(self) -> tuple[list[Block], bool]:
        """Returns a task's elements, and whether upstream had no more, or was slow to give them."""
        blocks, room = [], min(self._task_size, self.task_count())
        deadline = time.monotonic() + _DRY_S
        while room > 0:
            try:
                rest = self._rest or next(self.upstream)
            except Exception as error:  # It is raised after the elements before it.
                self._ending, rest = error, None
            if rest:
                blocks.append(rest if rest.count <= room else rest.part(slice(room)))
                self._rest = rest.part(slice(room, None)) if rest.count > room else None
                room -= rest.count
            if rest is None or time.monotonic() > deadline:
                return blocks, True
            if rest.nbytes > Stacker.BLOCK_BYTES:
                break
        return blocks, False

    def _submit(self, number: int) -> None:
        blocks = self._inputs[number]
        if isinstance(self._scheduler.job, InProcessMapJob):
            self._scheduler.submit(number, lambda _: [block.copy() for block in blocks])
        else:
            self._scheduler.pool.segments.expect(sum(block.nbytes for block in blocks))
            self._scheduler.submit(number, functools.partial(pack, blocks))

    def _finish(self, result: Result) -> Blocks:
        scheduler, inputs = self._scheduler, self._inputs[result.number]
        worker, blocks = scheduler.tasks[result.number].worker, scheduler.take(result.number)
        may_repeat = not (result.failure or result.details.has_acted)
        task = (~result.number, functools.partial(pack, inputs)) if may_repeat else None
        if (yield from self._audit.check(scheduler, task, blocks, worker)):
            return self._reschedule(HIDDEN_STATE)
        del self._inputs[result.number]
        if writes := result.details and result.details.accesses.writes:
            self._writers |= dict.fromkeys(writes, (result.number, inputs))
        if result.details and result.details.set_up:
            self._writers.setdefault("set-up", (result.number, inputs))
        if self._repeated.pop(result.number, None) is None:
            yield from blocks or ()
        if result.failure:
            self.has_failed = isinstance(scheduler.job, MapJob)
            raise error_of(result.failure, self._own.definitions if self._own else ())
        if isinstance(self._scheduler.job, InProcessMapJob):
            self._scheduler.pool.stats.in_process_s += result.details.seconds
        size = sum(one.nbytes for one in (*inputs, *blocks))
        fullness = max(result.details.seconds / _TASK_S, size / _TASK_BYTES, 1e-6)
        self._task_size = max(1, min(2 * self._task_size, int(_count(inputs) / fullness)))
