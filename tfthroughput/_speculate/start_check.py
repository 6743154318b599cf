"""Tries the start of the rewritten copy, and compares it with the user's own code.

The guards compare copies with each other. They cannot see a fault of the rewriter or the pickler,
or something that the script did to a library in this process alone.

1. A worker runs the first elements of the rewritten copy, with plain random streams. It may not
   act on the world, and it tries whether its changes to the source's objects can be undone.
2. It runs them again, for the replay audit. Hidden state must be found before the user's own code
   is run, which would move that state on for good. Draws that are made twice are found now too.
3. If the changes can be undone, this process runs the user's own code on the user's own objects,
   and undoes them. If not, a worker runs a copy that is not rewritten.
4. A field that differs counts only if it is the same in other runs of the copy, and so does not
   come from the clock, the process id or the order of a set.
"""

import contextlib
import dis
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._exec.channel import Channel
from tfthroughput._exec.executor import Executor
from tfthroughput._exec.messages import Result, Task
from tfthroughput._exec.pool import WorkerPool
from tfthroughput._exec.process import ProcessExecutor
from tfthroughput._exec.scheduler import Scheduler
from tfthroughput._exec.worker_process import has_started_a_framework
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate import audit, pairing
from tfthroughput._speculate.audit import Fields, differences, finished
from tfthroughput._speculate.job import SourceJob, side_effects
from tfthroughput._speculate.runtime import runtime
from tfthroughput._state import large, memos, outside, snapshot
from tfthroughput._state.division import checkpoint
from tfthroughput._state.item_log import ItemLog
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.process import settings_among, text_of
from tfthroughput._state.snapshot import Capture, Loaded
from tfthroughput._state.walk import Walk
from tfthroughput._util.log import logger, tolerating
from tfthroughput._util.machine import LIMITS
from tfthroughput._util.syntax import nested_code

MOST_ELEMENTS, _ENOUGH_S, _TOO_SLOW_S = 4, 0.05, 5.0
# Code that asks which process it is in may well give other data in this one.
_PROCESS_NAMES = {"getpid", "getppid", "pid", "current_process", "parent_process", "modules"}
# Fields that these draw are left out of the comparison in other ways.
_OWN_STREAMS = seeding.SELF_SEEDING - {"cv2", "tensorflow"}
_ENDING = "how it ends"
_DIFFERS = "its copy in a worker gives other data than your own code does, in {}"
_SET_IT_UP = (
    "Workers do not run your main script. If it configures or patches a library, do that at the "
    "top of the module that defines the source."
)


@dataclass(frozen=True)
class _Trial:
    """The details of a copy's run.

    Attributes:
        count: The elements that it asked the source for.
        has_failed: Whether the last of them raised an error.
        unsteady: The fields that differed when it was run again.
        imported: The user's modules that it has imported, and the training process has not.
        calls: The calls of memos that the training process is to make.
        memo: The name of a memo whose results turned out to be state.
        unpaired: The line whose repeated draws the rewrite would change.
        settings: By label, those that it makes at its start, and could as well find made.
    """

    count: int
    has_failed: bool
    may_repeat: bool
    may_repeat_here: bool
    unsteady: list[str]
    imported: tuple[str, ...]
    calls: tuple[memos.Call, ...]
    memo: str | None
    unpaired: Refusal | None
    settings: dict[str, Any]


class _Start(NamedTuple):
    """What the first elements hold, how many were asked for, and whether the last one failed."""

    fields: Fields
    asked: int
    has_failed: bool


def _first(start: Callable[[], Iterator[Any]], count: int | None) -> _Start:
    """Reads `count` elements, or those that are quick to get."""
    fields: Fields = {}
    deadline, number, ending = time.monotonic() + _ENOUGH_S, 0, ""
    try:
        for element in itertools.islice(start(), count or MOST_ELEMENTS):
            found = audit.fields_of(Block.of(element))
            fields |= {f"`{name}` of element {number}": found[name] for name in found}
            number += 1
            if count is None and time.monotonic() > deadline:
                break
    except (Exception, SystemExit) as error:  # The source's own error is part of its behaviour.
        ending = type(error).__name__
    fields[_ENDING] = [np.array(f"{number}{ending}")]
    return _Start(fields, number + bool(ending) or 1, bool(ending))


def _may_close_something(walk: Walk) -> bool:
    """Tells whether dropping the user's generator may close a file, as its `yield from` would."""
    codes = (part for code in walk.codes for part in nested_code(code))
    steps = (step for code in codes for step in dis.get_instructions(code))
    can_close = any(hasattr(type(value), "close") for value in walk.objects)
    return can_close and any("YIELD_FROM" in step.opname for step in steps)


def _settings_now() -> dict[str, Any]:
    return {n: slot.get() for n, slot in settings_among(runtime.of_process.values()).items()}


def _made_at_start(
    left: dict[str, Any], start: Callable[[], Any], gives_the_same: Callable[[Any], bool]
) -> dict[str, Any]:
    """Returns those of a run's settings that its first element makes, if no element can tell.

    Args:
        left: What the run has left changed, although its generators were closed.
        start: Returns the walk of a new copy, and a function that runs so many elements.
        gives_the_same: Takes such a function, and compares its elements with that run's.
    """
    start()[1](1)
    made = dict(left.items() & _settings_now().items())
    _, run = start()
    for label, value in made.items():
        runtime.of_process[label].set(value)
    return made if gives_the_same(run) and made.items() <= _settings_now().items() else {}


@dataclass(frozen=True)
class ProbeJob(SourceJob):
    """Tells whether a callable is a factory of iterators, or gives one batch a call."""

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        source = self.load(channel)[0].source
        return lambda task: Result(task.number, details=source.settled()[0].kind)


@dataclass(frozen=True)
class _CopyJob(SourceJob):
    """Runs the start of a copy. The task is a number of elements, or None for the first trial."""

    repeats, seeds_the_unseeded = "all", False

    def open(self, channel: Channel) -> Callable[[Task], Result]:
        loaded, outline = self.load(channel)

        def run(loaded: Loaded, count: int | None) -> _Start:
            seeding.seed_all(self.key, libraries=outline.libraries)
            seeding.seed_libraries(lambda: seeding.mix(self.key, self.variant), {"cv2"})
            return _first(lambda: self.elements(loaded), count)

        def answer(task: Task, fields: Fields, trial: _Trial | None = None) -> Result:
            return Result(task.number, channel.pack(fields, task), trial)

        walk = snapshot.survey(loaded.source)
        restore = checkpoint(walk)

        def do(task: Task) -> Result:
            if task.work:
                return answer(task, run(loaded, task.work).fields)
            began, items = time.monotonic(), ItemLog(only_tables=True).start()
            before = _settings_now()
            fields, count, has_failed = run(loaded, None)
            left = dict(_settings_now().items() - before.items())
            may_repeat = not side_effects().actions and time.monotonic() - began < _TOO_SLOW_S
            # The training process cannot seed these alike, and must not start a framework.
            is_seedable = not seeding.entropy.place[1] and not walk.libraries & _OWN_STREAMS
            memo, needs = memos.stateful_name(), (self.snapshot.imported(), memos.set_up_calls())
            items.stop()
            restore()
            is_undone = _is_as_before(loaded, walk) and not items.changed()

            def start() -> tuple[Walk, Callable[[int], Fields]]:
                restore()
                copy, found = (loaded, walk) if is_undone else self.load(channel)
                return found, lambda elements: run(copy, elements).fields

            def gives_the_same(run_again: Callable[[int], Fields]) -> bool:
                return set(differences(fields, run_again(count))) <= set(unsteady)

            unsteady: list[str] = []
            unpaired, made = None, {}
            if may_repeat and not (memo or any(needs)):
                rewrite = self.rewrite if pairing.may_repeat_draws(outline) else None
                found, run_again = start()
                plain = pairing.Repeats(found)
                with plain.counting() if rewrite else contextlib.nullcontext():
                    unsteady = differences(fields, run_again(count))
                unpaired = pairing.unpaired(plain, count, rewrite, start) if rewrite else None
                made = _made_at_start(left, start, gives_the_same) if left else {}
            here = is_undone and is_seedable and not has_started_a_framework()
            found_out = unsteady, *needs, memo, unpaired, made
            trial = _Trial(count, has_failed, may_repeat, here, *found_out)
            return answer(task, fields, trial)

        return do


def _is_as_before(loaded: Loaded, walk: Walk) -> bool:
    assert large.digests
    large.digests.distrust()
    with tolerating("read the source after a trial run", Uncopyable):
        return snapshot.survey(loaded.source).digests == walk.digests
    return False


class StartCheck:
    """One comparison. Its worker starts at once, and runs beside the caller after `begin`.

    Args:
        takes_settings: Whether to make here the settings that the source starts by making. Those
            that run apart from its start, as `map_fn` and later shards do, then have them.

    Attributes:
        has_set_up: Whether it has imported modules, filled memos or made settings, as the copy did.
            The source must then be planned and tried again.
    """

    def __init__(
        self, pool: WorkerPool, capture: Capture, job: SourceJob, takes_settings: bool = False
    ) -> None:
        self._pool, self._capture, self._takes_settings = pool, capture, takes_settings
        self._job = _CopyJob(job.snapshot, job.key, job.rewrite)
        self._scheduler = Scheduler(pool, self._job, None)
        self._scheduler.start_worker()
        self.has_set_up = False

    def begin(self) -> None:
        if not self._scheduler.tasks:
            self._scheduler.submit(0)

    def refusal(self) -> Refusal | None:
        """Returns why the source must stay in this process. None if it need not, or may not."""
        self.begin()
        if (result := finished(audit.result_of(self._scheduler, 0))) is None:
            return None
        trial: _Trial = result.details
        copy = audit.fields_of(self._scheduler.take(0))
        self.has_set_up = snapshot.set_up_here(trial.imported, trial.calls)
        self.has_set_up |= self._takes_settings and self._make_here(trial.settings)
        if self.has_set_up or trial.memo:
            return None if self.has_set_up else audit.stateful_memo(trial.memo or "")
        # What the running source has done may have stopped the copy short of doing the same.
        if not trial.may_repeat or (trial.has_failed and self._pool.files.has_acted):
            logger.info("The source's start cannot be run twice, so its copy is not compared")
            return None
        if trial.unpaired:
            return trial.unpaired
        task = 0, lambda _: trial.count
        unsteady = set(trial.unsteady)

        def steady(fields: list[str], executor: Executor, variant: int) -> list[str]:
            job = replace(self._job, variant=variant)
            other = finished(audit.replay_anew(executor, job, [task])) if fields else None
            unsteady.update(varying := differences(copy, other, is_exact=True) if other else fields)
            return [name for name in fields if name not in varying]

        if steady(trial.unsteady, ProcessExecutor(), 1):
            return audit.HIDDEN_STATE
        original = self._original(trial, task)
        found = [name for name in differences(copy, original or copy) if name not in unsteady]
        found = steady(steady(found, ProcessExecutor(), 1), ProcessExecutor(PYTHONHASHSEED="1"), 2)
        if not found or (not unsteady and self._capture.walk.names & _PROCESS_NAMES):
            return None
        return Refusal(_DIFFERS.format(found[0]), _SET_IT_UP)

    def _make_here(self, settings: dict[str, Any]) -> bool:
        """Makes a copy's settings in this process. Returns whether any was new."""
        own = settings_among(self._capture.own.slots)
        before = list(map(text_of, own.values()))
        for label in own.keys() & settings.keys():
            own[label].set(settings[label])
        return before != list(map(text_of, own.values()))

    def _original(self, trial: _Trial, task: audit.Work) -> Fields | None:
        """Returns what the source gives without the rewrite: in this process, if that is safe."""
        walk = self._capture.walk
        is_harmless = trial.may_repeat_here and not _may_close_something(walk)
        if not is_harmless or self._job.strings & LIMITS.keys():
            job = replace(self._job, rewrite=None)
            return finished(audit.replay(self._pool, job, [task])) if self._job.rewrite else None
        with contextlib.ExitStack() as stack:
            stack.callback(checkpoint(walk))
            stack.enter_context(seeding.borrowed(self._job.key))
            stack.enter_context(outside.silenced())
            return _first(self._capture.own.source.open, trial.count).fields

    def close(self) -> None:
        """Its worker goes back to the pool, unless the pool has started its own by now."""
        self._scheduler.close(0.0 if self._pool.stats.workers else 0.2)
