"""The first stage: passes over the user's source, in other processes if it can be copied."""

import contextlib
import functools
import time
from dataclasses import dataclass, replace
from typing import Any

from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.text import Refusal
from tfthroughput._state import changes, snapshot
from tfthroughput._state.carry import Carried
from tfthroughput._state.kinds import random_state, state_digest
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.snapshot import Loaded, Snapshot
from tfthroughput._state.source import Source
from tfthroughput._state.walk import Walk
from tfthroughput._util.notices import notify
from tfthroughput.options import Options
from tfthroughput.pipeline import stages
from tfthroughput.pipeline.elements import Stream
from tfthroughput.pipeline.resident import Resident
from tfthroughput.pipeline.staff import Staff
from tfthroughput.plan import Plan, choose, serial_plan
from tfthroughput.workers import seeding
from tfthroughput.workers.crew import Totals
from tfthroughput.workers.inspection import first_difference
from tfthroughput.workers.messages import Job
from tfthroughput.workers.split_run import Progress, SplitRun
from tfthroughput.workers.task_runs import StateChanged, read_shards

_LIGHT = "Its turns are so quick that handing them out would cost more: one process does them all."
_LOADS_ALL = "Each host has to load all of this source, and keeps its own share."
_STAYS_HERE = "Create that where the loading is done, or move the costly work to `map_fn`."
_CATCHES_UP = (
    "{}, so this process must go through that pass again, once, and then run the source itself"
)
_KEEP_NUMBERS = "Keep only numbers, lists and arrays from one pass to the next."


@dataclass
class Capture:
    """The source as it stood at some moment."""

    walk: Walk
    snapshot: Snapshot
    own: Loaded


class Supply:
    """Starts passes. `plan` is kept up to date with what the guards find."""

    def __init__(self, source: Source, options: Options, totals: Totals) -> None:
        self.source, self._options = source, options
        self.staff = Staff(options, totals)
        self.resident: Resident | None = None
        self._carried = Carried()
        self._capture: Capture | None = None
        self._rewrite: Rewrite | None = None
        self._stale: dict[int, frozenset[bytes]] = {}
        self._is_proven = self._has_begun_epoch = False
        self.plan = Plan("serial", "`workers=0` runs the source untouched in this process.")
        self._said: set[str] = set()
        self._is_quiet = True
        if options.workers == 0:
            self.resident = Resident(source)

    def make_plan(self) -> None:
        if (capture := self.capture()) and self.source.kind == "callable":
            self.source = replace(self.source, kind=self._probe(capture))
            self._capture = None
        if capture := self.capture():
            plan, self._rewrite = choose(self.source, capture.walk)
            self._set_plan(plan)

    def say(self, message: str) -> None:
        if message not in self._said and not self._is_quiet:
            notify(message)
        self._said.add(message)

    def announce(self) -> None:
        """Gives the notices that were held back while planning could still fail."""
        self._is_quiet = False
        for message in sorted(self._said):
            notify(message)

    def _set_plan(self, plan: Plan) -> None:
        self.plan = plan
        if plan.strategy == "serial":
            self.say(plan.reason)

    def stay_here(self, why: str, fix: str = _STAYS_HERE) -> None:
        """From now on, runs the source in this process."""
        self._carried.hand_over()
        if self._options.share[1] > 1:
            self.say("This source cannot be seeded: check that every host sees it in one order.")
        self.resident, self._capture = Resident(self.source), None
        self._said.discard(self.plan.reason)
        self._set_plan(serial_plan(Refusal(why, fix)))

    def capture(self) -> Capture | None:
        """The source as it is now; None if it must stay in this process."""
        if self.resident is None:
            try:
                with self._carried.laid_over():
                    walk = snapshot.survey(self.source)
                    old = self._capture.walk if self._capture else None
                    if old is None or (old.digest, old.codes) != (walk.digest, walk.codes):
                        is_local = self._options.executor == "local"
                        self._capture = Capture(walk, *snapshot.take(self.source, walk, is_local))
            except Uncopyable as error:
                self.stay_here(f"{error}, so it cannot be copied to a worker")
        return self._capture

    def _probe(self, capture: Capture) -> Any:
        with self.staff.crew() as crew:
            try:
                crew.hire(Job("probe", capture.snapshot, 0))
                while not (events := crew.poll(1.0)):
                    pass
            finally:
                crew.stand_down(0.2)
        return "factory" if events[0][1] == "factory" else "callable"

    def _call_hook(self, name: str, number: int) -> None:
        if self.source.kind == "indexed" and (hook := getattr(self.source.value, name, None)):
            key = seeding.mix(self._options.seed, name, number)
            seeded = contextlib.nullcontext() if self.resident else seeding.borrowed(key)
            with self._carried.laid_over(), seeded:
                hook()

    def begin_epoch(self, number: int = 0) -> None:
        if not self._has_begun_epoch:
            self._has_begun_epoch = True
            self._call_hook("on_epoch_begin", number)

    def end_epoch(self, number: int, capture: Capture | None, progress: Progress) -> None:
        if capture and progress.changed:
            self._carried.accept(capture.own, capture.walk, progress.changed)
        self._is_proven, self._has_begun_epoch = progress.is_clean, False
        self._call_hook("on_epoch_end", number)

    def note_serial(self, refusal: Refusal | None) -> None:
        if self.plan.strategy != "serial":
            self._set_plan(serial_plan(refusal) if refusal else replace(self.plan, reason=_LIGHT))

    def blocks(self, number: int, capture: Capture | None, progress: Progress) -> Stream:
        """This host's elements of pass `number`."""
        share = self._options.share
        if capture is None:
            assert self.resident
            return self._shared(self.resident.blocks(progress), progress)
        held = capture.walk.random_generators
        self._stale = {n: states for n, states in self._stale.items() if n == number - 1}
        self._stale[number] = frozenset(state_digest(random_state(g)) for g in held)
        key = seeding.mix(self._options.seed, number)
        job = Job(
            "leader", capture.snapshot, key, self._rewrite, self._stale.get(number - 1, frozenset())
        )
        if self.source.kind == "sharded":
            stream = self._shared(self._sharded(job, capture, progress), progress)
        else:
            jumps = share[1] > 1 and self._rewrite is not None and self._rewrite.one_per_turn
            if share[1] > 1 and not jumps:
                self.say(_LOADS_ALL)
            job = replace(job, share=share, may_jump=jumps, is_proven=jumps or self._is_proven)
            stream = self._led(job, capture, progress)
        return self._with_its_changes(self._watching_for_edits(stream), capture, progress)

    def _with_its_changes(self, stream: Stream, capture: Capture, progress: Progress) -> Stream:
        """Fetches what the pass changed in the source. Failing that, makes those changes here."""
        yield from stream
        try:
            if progress.end:
                with self._carried.laid_over():
                    progress.changed = changes.opened(
                        progress.end.changes, capture.own, capture.walk
                    )
        except Uncopyable as error:
            self.stay_here(_CATCHES_UP.format(error), _KEEP_NUMBERS)
            assert self.resident
            again = Progress(self.note_serial, lambda: False)
            try:
                with contextlib.closing(self.resident.blocks(again)) as blocks:  # type: ignore[type-var]
                    yield from (None for _ in blocks)
            finally:
                again.take_back(False)

    def _shared(self, stream: Stream, progress: Progress) -> Stream:
        if self._options.share[1] > 1:
            self.say(_LOADS_ALL)
            return stages.own_share(
                stream, self._options.share, functools.partial(setattr, progress, "total")
            )
        return stream

    def _led(self, job: Job, capture: Capture, progress: Progress) -> Stream:
        with self.staff.crew() as crew:
            run = SplitRun(crew, job, self.staff.sizing, progress, capture.own.definitions)
            yield from run.blocks()

    def _sharded(self, job: Job, capture: Capture, progress: Progress) -> Stream:
        count, definitions = len(self.source.shards), capture.own.definitions
        progress.has_drawn |= _mentions_randomness(capture.walk)
        try:
            with self.staff.crew() as crew:
                tasks = replace(job, role="shards")
                yield from read_shards(crew, tasks, self.staff.sizing, count, definitions)
        except StateChanged as change:
            why = f"reading a shard changes `{change.name}`, which other shards may use"
            self.note_serial(Refusal(why, "Keep that state in the generator's own variables."))
            yield from self._led(replace(job, skip=change.position), capture, progress)

    def _watching_for_edits(self, stream: Stream) -> Stream:
        """Tells the user if they change the source while copies of it are running."""
        before, due = None, 0.0
        with contextlib.closing(stream):  # type: ignore[type-var]
            for block in stream:
                if time.monotonic() > due:
                    start = time.thread_time()
                    before = self._tell_of_edits(before)
                    due = time.monotonic() + max(0.05, 200 * (time.thread_time() - start))
                yield block
        self._tell_of_edits(before)

    def _tell_of_edits(self, before: dict[str, bytes] | None) -> dict[str, bytes] | None:
        try:
            now = snapshot.survey(self.source, "sample").digests
        except Uncopyable:  # It may be changing as it is read.
            return before
        if name := before and first_difference(before, now):
            self.say(
                f"`{name}` was changed while the source was running. Workers have copies, and see "
                "the change only from the next pass, which an endless source never reaches. To "
                "have it seen at once, pass `workers=0`."
            )
        return now

    def close(self) -> None:
        self.staff.close()
        if self.resident:
            self.resident.close()


def _mentions_randomness(walk: Walk) -> bool:
    return "random" in walk.names or bool(walk.random_generators)
