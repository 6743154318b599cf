"""Where `map_fn` runs: as a copy in worker processes, or else itself on a thread."""

import functools
import time
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfthroughput._core import seeding
from tfthroughput._core.activity import MapStatus
from tfthroughput._core.elements import Block
from tfthroughput._core.stage import Stage
from tfthroughput._data.options import Options, Seeds
from tfthroughput._data.plan import serial_reason
from tfthroughput._data.pools import Pools
from tfthroughput._exec.scheduler import Scheduler
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.job import SourceJob
from tfthroughput._speculate.mapping import (
    InProcessMapJob,
    MapJob,
    MapStage,
    Schedule,
    arguments_of,
)
from tfthroughput._speculate.start_check import StartCheck
from tfthroughput._state import loops, snapshot
from tfthroughput._state.code import Slot
from tfthroughput._state.generators import Call
from tfthroughput._state.mirror import Mirror, Mirrors
from tfthroughput._state.patch import Budget
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.process import settings_among
from tfthroughput._state.source import Source
from tfthroughput._util.log import tolerating
from tfthroughput._util.notices import notify

if TYPE_CHECKING:
    from tfthroughput._data.reuse import StageReuse

_CREATE_IT = "Create that object inside the function."
_RENEWAL_S, _RENEWAL_SHARE, _RENEWAL_CREDIT_S = 0.1, 0.1, 5.0
_LATE = (
    "`{}` was changed while `map_fn` was running, and the elements that had been made ahead have "
    "the old value. Later changes may be as late. To be exact, do that work in the source itself."
)
_PASS_IT = "Remove that change, or make it in an earlier step and pass the value with each element."


class MapRunner:
    """Makes each epoch's `map_fn` stage, and remembers whether the function can leave.

    Args:
        source: What gives the function its elements.

    Attributes:
        reason: Why it has had to stay in this process, if it has.
    """

    def __init__(self, source: Source, options: Options, reuse: "StageReuse | None") -> None:
        assert options.map_fn
        self._source, self._has_been_checked = source, False
        self._reuse, self.reason = reuse, ""
        self._options, self._function = options, options.map_fn
        self.pools = Pools(options)
        self._latest: snapshot.Capture | None = None
        self._copies = weakref.WeakKeyDictionary[MapStage, tuple[list[int], Mirror]]()
        self._states = weakref.WeakKeyDictionary[MapStage, bytes]()
        self._first_place: tuple[int, ...] | None = None
        self._renewals, self._has_said_late = Budget(_RENEWAL_SHARE, _RENEWAL_CREDIT_S), False
        self.is_in_process, self._tracks_scratch = options.workers == 0, False

    def stay_in_process(self, why: str, fix: str) -> None:
        if not self.is_in_process:
            self.is_in_process = True
            functions = self._latest.walk.functions.values() if self._latest else ()
            codes = [function.__code__ for found in functions for function in found]
            outcome = "`map_fn` runs on one thread of this process, unseeded"
            self.reason = serial_reason(outcome, Refusal(why, fix), codes)
            notify(self.reason)

    @functools.cached_property
    def random_generators(self) -> list[Any]:
        """Those that the function holds."""
        with tolerating("look at `map_fn`", Uncopyable):
            return snapshot.survey(Source("callable", self._function), "outline").random_generators
        return []

    @functools.cached_property
    def _settings_of_source(self) -> list[Slot]:
        """The libraries' settings that the source may change, which hold for the function too."""
        with tolerating("look at the source", Uncopyable):
            slots = snapshot.survey(self._source, "outline").slots
            return list(settings_among(slots.values()).values())
        return []

    def status(self) -> MapStatus:
        stats = self.pools.stats
        threads = self.pools.thread_executor.threads
        return MapStatus(
            reason=self.reason,
            workers=1 if self.is_in_process else max(1, stats.workers),
            busy_s=stats.busy_s + stats.in_process_s,
            thread_ids=tuple(thread.ident or 0 for thread in threads if thread.is_alive()),
        )

    def stage(self, upstream: Stage, place: tuple[int, ...], seeds: Seeds) -> MapStage:
        """Returns the stage for the run that starts at `place`."""
        keys = [seeding.mix(s, "map_fn", *place, self._options.share) for s in seeds]
        schedule, capture = self._copy(*keys)
        stage = MapStage(upstream, schedule, capture.own if capture else None, self.pools.audit)
        if capture:
            self._copies[stage] = keys, Mirror(capture, Mirrors(), is_rewound=False)
        self._first_place = self._first_place or place  # Only that run is read ahead of its use.
        if self.is_in_process and place == self._first_place and (state := self._state()):
            self._states[stage] = state
        return stage

    def _state(self) -> bytes | None:
        return snapshot.fingerprint_here(Source("callable", self._function))

    def note_rest(self, stage: MapStage) -> None:
        """Call it after a peek. If the function has changed itself, no call can be made again."""
        if stage in self._states and self._states[stage] != self._state():
            del self._states[stage]

    def is_outdated(self, stage: MapStage) -> bool:
        """Says whether the function would now make other elements than a peek has left waiting."""
        if not self.is_in_process:
            return self.is_edited(stage, is_thorough=True)
        return stage.is_peeked and stage in self._states and self._states[stage] != self._state()

    def is_edited(self, stage: MapStage, is_thorough: bool = False) -> bool:
        """Says whether what the function reads has been changed since a stage's copy was made."""
        copy = None if self.is_in_process else self._copies.get(stage)
        return bool(copy and copy[1].is_edited(is_thorough))

    def follow(self, stage: MapStage) -> None:
        """Gives a running stage a new copy if that is needed, and has not taken too much time."""
        if not (self._renewals.allows(_RENEWAL_S) and self.is_edited(stage)):
            return
        began_s, (keys, mirror) = time.monotonic(), self._copies.pop(stage)
        if (edit := mirror.take_edit()) and not self._has_said_late:
            self._has_said_late = True
            notify(_LATE.format(edit.name))
        schedule, capture = self._copy(*keys)
        stage.renew(schedule, capture.own if capture else None)
        if capture:
            self._copies[stage] = keys, Mirror(capture, Mirrors(), is_rewound=False)
        self._renewals.spend(_RENEWAL_S + 3 * (time.monotonic() - began_s))  # Workers load it too.

    def _copy(self, key: int, held_key: int) -> tuple[Schedule, snapshot.Capture | None]:
        job, capture = None, None
        try:
            if not self.is_in_process:
                function, also = Source("callable", self._function), self._settings_of_source
                capture = snapshot.capture(function, self._options.is_local, also=also)
                self._latest = capture  # The next epoch's may share its tables.
                reuse = self._reuse.settings(capture.walk) if self._reuse else None
                job = MapJob(capture.snapshot, key, reuse=reuse, held_key=held_key)
        except Uncopyable as error:
            self.stay_in_process(error.why, _CREATE_IT)
        return functools.partial(self._schedule, job), capture

    def _schedule(self, job: MapJob | None, changed: str | Refusal | None) -> Scheduler:
        pools, describe = self.pools, "element {} in `map_fn`".format
        if isinstance(changed, Refusal):
            self.stay_in_process(changed.why, changed.fix)
        elif changed and not self._tracks_scratch:  # What changed may be scratch.
            self._tracks_scratch, changed = True, None
        elif changed:
            what = "state of its own" if changed == "map_fn" else f"`{changed}`"
            self.stay_in_process(f"it changes {what}, which later calls may use", _PASS_IT)
        if job is None or changed:
            return Scheduler(pools.threads, InProcessMapJob(self._function, pools.lock), describe)
        pools.autotuner.begin(pools.workers.executor.cores())
        job = replace(job, tracks_scratch=self._tracks_scratch)
        return Scheduler(pools.workers, job, describe, pools.autotuner)

    def start_check(self, block: Block) -> StartCheck | None:
        """The comparison of the function's copy with the function, on the block's first element."""
        arguments = [[value] for value in next(arguments_of(self._function, block.copy()))]
        source = Source("generator", Call(loops.by_mapping, (self._function, *arguments), {}))  # type: ignore[arg-type]
        with tolerating("copy `map_fn` with an element", Uncopyable):
            capture = snapshot.capture(source, self._options.is_local)
            # The function and the source could undo each other's settings for ever.
            takes_settings = not (self._settings_of_source or self._has_been_checked)
            job, self._has_been_checked = SourceJob(capture.snapshot, 0), True
            return StartCheck(self.pools.local, capture, job, takes_settings)
        return None
