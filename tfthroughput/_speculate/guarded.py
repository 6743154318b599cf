"""Tasks that run the user's code, and are valid as long as they change no shared state."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel, Stopped
from tfthroughput._exec.messages import Failure, Result, Task
from tfthroughput._speculate.job import side_effects
from tfthroughput._state import large, watched
from tfthroughput._state.item_log import ItemLog
from tfthroughput._state.journal import Entry
from tfthroughput._state.live_walk import LiveWalks
from tfthroughput._state.patch import Budget
from tfthroughput._state.probes import Probes
from tfthroughput._state.scratch import Accesses, History, Tracker
from tfthroughput._state.walk import Uncheckable, Walk, first_difference

_LOOKS_SHARE, _MOST_GLANCED_BYTES = 0.1, 16 << 10


@dataclass(frozen=True)
class Outcome:
    """The details of a result whose value is a list of blocks.

    Attributes:
        count: The elements in them.
        has_ended: Whether there will be no more.
        changed: The name of shared state that making them changed, if any.
        accesses: The attributes that it read, and the scratch ones that it set, if tracked.
        set_up: The worker's fingerprint since it set something up on first use, if it has.
        has_acted: Whether its process has acted on the world, so that it may not be done again.
        entries: What a shard has changed in its own argument.
    """

    count: int = 0
    has_ended: bool = False
    seconds: float = 0.0
    changed: str | None = None
    accesses: Accesses = field(default_factory=Accesses)
    set_up: bytes | None = None
    has_acted: bool = False
    entries: Sequence[Entry] = ()


class Validator:
    """In the training process: checks the outcomes of one stage's tasks, in the order of use.

    Args:
        only_handles: Whether all that a worker may set up on first use is a handle.
    """

    def __init__(self, only_handles: bool = False) -> None:
        self._history, self._only_handles = History(), only_handles
        self._set_up: bytes | None = None

    def changed(self, outcome: Outcome | None) -> str | None:
        """The name of state that makes this result invalid, if any."""
        if outcome is None:
            return None
        # What is set up on first use must come out the same in every worker.
        self._set_up = self._set_up or outcome.set_up
        is_other = outcome.set_up != self._set_up and (outcome.set_up or not self._only_handles)
        name = outcome.changed or self._history.conflict(outcome.accesses)
        self._history.add(outcome.accesses)
        return name or ("what it sets up on first use" if is_other else None)


class Guard:
    """In a worker: watches the state that tasks share."""

    def __init__(self, roots: dict[str, Any], tracks_scratch: bool = False) -> None:
        self.roots, self._names = roots, set[str]()
        self.walks, self._budget = LiveWalks(reads_random=False), Budget(_LOOKS_SHARE, 0.0)
        self._tracker = Tracker(frozenset(), keeps_values=False) if tracks_scratch else None
        self._start_from_here()
        self._unopened = self._without_handles()
        self.set_up: bytes | None = None

    def _start_from_here(self) -> None:
        if self._tracker:
            self._walk = Walk(self.roots, depth="outline")
            self._tracker.track(self._walk.objects)
        self._before = self._fingerprints(self.walks.walk)

    def has_only_opened_handles(self) -> bool:
        has_changed_table = self._items and self._items.changed()  # No walk looks inside one.
        return not has_changed_table and self._without_handles() == self._unopened

    def accept_as_set_up(self) -> None:
        self._start_from_here()
        self.set_up = b"".join(self._before.values())

    def _without_handles(self) -> dict[str, bytes]:
        return self._fingerprints(
            lambda roots: Walk(roots, digests=large.digests, reads_random=False, sees_handles=False)
        )

    def _fingerprints(self, walk_from: Callable[[dict[str, Any]], Walk]) -> dict[str, bytes]:
        if not self.roots:
            return {}
        try:
            large.distrust_after(self._names)
            walk = walk_from(self.roots)
            self._names = walk.names
            return walk.digests
        except Uncheckable as error:
            return {str(error): b""}

    def begin(self) -> None:
        self._items = ItemLog(only_tables=True).start() if self.roots else None
        if self._tracker:
            self._tracker.begin(self._walk.shared)

    def glance(self) -> Probes:
        """Returns quick probes of the state. They skip the items of what is long, if unmarked."""
        probes = (walk := self.walks.walk(self.roots, "outline")).probes()
        for value in walk.objects:
            if isinstance(value, np.ndarray):
                is_small = value.nbytes <= _MOST_GLANCED_BYTES
                probes.add_facts(np.ndarray.tobytes if is_small else large.is_armed, value)
            elif (
                isinstance(value, dict | watched.CountedList | watched.CountedSet)
                and len(value) >= large.LONG
            ):
                probes.add_facts(large.version_of, value)
        return probes

    def suspects_a_change(self, glance: Probes) -> bool:
        """Looks in mid-task: at everything, unless that has taken its share of the time."""
        if (start := time.monotonic()) < self._budget.due and glance.hold():
            return False
        name = self._changed()
        self._items = self._items and self._items.start()
        self._budget.spend(time.monotonic() - start)
        return bool(name)

    def _changed(self) -> str | None:
        if tables := self._items and self._items.changed():
            return Walk(self.roots, depth="outline").labels.get(id(tables[0]), [*self.roots][-1])
        return first_difference(self._before, self._fingerprints(self.walks.walk))

    def end(self) -> tuple[str | None, Accesses]:
        """The name of what has changed, if anything, and the use that was made of attributes."""
        accesses = Accesses()
        if self._tracker:
            accesses = self._tracker.end().renumbered(self._walk.numbers.get)
        return self._changed(), accesses


def _is_equal(ones: list[Block], others: list[Block]) -> bool:
    leaves = ([leaf for block in blocks for leaf in block.leaves] for blocks in (ones, others))
    return len(ones) == len(others) and all(map(np.array_equal, *leaves))


def guarded(
    channel: Channel,
    blocks_for: Callable[[Task], Iterator[Block | None]],
    guard: Guard,
    can_repeat: bool = False,
) -> Callable[[Task], Result]:
    """Returns a task runner that rejects a result if the task changed shared state.

    One change of shared state is allowed, as setting up on first use: if it only opens handles,
    or if doing the task again gives the same and changes nothing more.

    Args:
        blocks_for: Gives a task's blocks, and last None if there will be no more.
        can_repeat: Whether `blocks_for` can do a task again.
    """

    def attempt(task: Task) -> tuple[list[Block], Outcome, Failure | None]:
        blocks: list[Block | None] = []
        failure, start_s = None, time.perf_counter()
        guard.begin()
        try:
            blocks.extend(blocks_for(task))  # What came before an error stays in the list.
        except Stopped:
            raise
        except BaseException as error:  # `sys.exit` in the user's code must be reported too.
            failure = channel.failure(error)
        made, seconds = [block for block in blocks if block], time.perf_counter() - start_s
        has_ended = failure is not None or len(made) < len(blocks)
        count = sum(block.count for block in made)
        facts = *guard.end(), guard.set_up, not guard.roots or side_effects().has_acted
        return made, Outcome(count, has_ended, seconds, *facts), failure

    def do(task: Task) -> Result:
        if guard.roots:
            side_effects().is_muted = task.number < 0  # The audit is having it done again.
        made, outcome, failure = attempt(task)
        if outcome.changed and guard.set_up is None and can_repeat:
            made = [block.copy() for block in made]
            guard.accept_as_set_up()
            again, second, _ = attempt(task)
            outcome = second if _is_equal(made, again) and not second.changed else outcome
        elif outcome.changed and guard.set_up is None and guard.has_only_opened_handles():
            guard.accept_as_set_up()
            outcome = replace(outcome, changed=None, set_up=guard.set_up)
        return Result(task.number, channel.pack(made, task), outcome, failure)

    return do
