"""The first stage: epochs of the user's source, in other processes if it can be copied."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfthroughput._core import seeding
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._data import local_source
from tfthroughput._data.edit_watch import SourceWatch
from tfthroughput._data.options import Options
from tfthroughput._data.plan import Plan, choose, serial_plan
from tfthroughput._data.runners import Pools
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._reuse.option import NEEDS_WORKERS
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.text import USE_MAP_FN, Refusal, Text
from tfthroughput._speculate.controller import WORTH_TRACKING
from tfthroughput._speculate.leader import InProcessJob, LeaderJob
from tfthroughput._speculate.messages import End, Limits
from tfthroughput._speculate.shards import ShardJob, ShardStage
from tfthroughput._speculate.start_check import ProbeJob, StartCheck
from tfthroughput._speculate.stream_stage import EpochStatus, StreamStage
from tfthroughput._speculate.threads import items_by_threads
from tfthroughput._state import changes, snapshot
from tfthroughput._state.carry import Carried
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.snapshot import Capture
from tfthroughput._state.source import ENDED, Source
from tfthroughput._util.notices import notify

if TYPE_CHECKING:
    from tfthroughput._data.reuse import StageReuse

_LIGHT = "It is so quick that handing its work out would cost more: one process does it all."
_MAP_FN_IS_PARALLEL = (
    "\n`map_fn` runs in parallel all the same. If it does the costly work, all is well."
)
_LOADS_ALL = "Each host has to load all of this source, and keeps its own share."
_CREATE_IT_THERE = f"Create that inside the code that loads, or {USE_MAP_FN}"
_CATCHES_UP = (
    "{}, so this process must go through that epoch again, once, and then run the source itself"
)
_KEEP_NUMBERS = "Keep only numbers, lists and arrays from one epoch to the next."


class SourceRunner:
    """Makes each epoch's source stage, and holds what goes on from one epoch to the next.

    Attributes:
        plan: Kept up to date with what the guards find.
        is_in_process: Whether the user's own objects run the source, on a thread.
        is_local: Whether that is by design, and several epochs may be read at once.
        lock: Held while the user's objects are read, or have carried values laid over them.
        may_be_endless: Whether no epoch is known to end, so that edits cannot wait for the next.
        scratch: What has been learnt about scratch attributes, as in `Limits`.
        edited: The names of what has been edited in mid-epoch.
    """

    def __init__(self, source: Source, options: Options, reuse: "StageReuse | None" = None) -> None:
        self._reuse = reuse
        self.source, self.options, self.pools = source, options, Pools(options)
        self.plan = Plan("serial", "`workers=0` runs the source untouched in this process.")
        self.is_local = isinstance(source.value, local_source.LocalSource)
        self.plan = local_source.PLAN if self.is_local else self.plan
        self.is_in_process = options.workers == 0 or self.is_local
        self.lock = threading.RLock()
        self._carried = Carried()
        self._capture: Capture | None = None
        self._rewrite: Rewrite | None = None
        self._first_epoch_of: dict[bytes, int] = {}  # For each state of a held random generator.
        self._is_proven = self._has_begun_epoch = False
        self._notices: set[str] = set()
        self._is_quiet = True
        self._rewinds: bool | None = None
        self.may_be_endless = source.kind != "sharded" and source.length() is None
        self.scratch = "unknown"
        self.edited: set[str] = set()

    @contextlib.contextmanager
    def laid_over(self) -> Iterator[None]:
        """Gives the user's objects, for a moment, the state that earlier epochs have left."""
        with self.lock, self._carried.laid_over():
            yield

    def make_plan(self) -> None:
        if (capture := self.capture()) and self.source.kind == "callable":
            self.source, self._capture = replace(self.source, kind=self._probe(capture)), None
        if capture := self.capture():
            compile_body = self._reuse.instrumenter.note_split if self._reuse else Text.compile
            plan, self._rewrite = choose(self.source, capture.walk, compile_body)
            self._set_plan(plan)
            if self._rewrite and self._rewrite.expects_scratch:
                self.scratch = "tracked"

    def _probe(self, capture: Capture) -> Any:
        job = ProbeJob(capture.snapshot, 0)
        with contextlib.closing(Scheduler(self.pools.leaders, job, None)) as scheduler:
            scheduler.submit(0)
            while not (result := scheduler.oldest_result()):
                scheduler.wait(HEARTBEAT_S)
        return result.details or "callable"  # After a failure, the first epoch meets it again.

    def notify_once(self, message: str) -> None:
        if message not in self._notices and not self._is_quiet:
            notify(message)
        self._notices.add(message)

    def announce(self) -> None:
        """Gives the notices that were held back while planning could still fail."""
        self._is_quiet = False
        for message in sorted(self._notices):
            notify(message)

    def _set_plan(self, plan: Plan) -> None:
        self.plan = plan
        if plan.strategy == "serial":
            if self.options.map_fn:
                self.plan = plan = replace(plan, reason=plan.reason + _MAP_FN_IS_PARALLEL)
            self.notify_once(plan.reason)

    def note_serial(self, refusal: Refusal | None) -> None:
        if self.plan.strategy != "serial":
            light = replace(self.plan, reason=_LIGHT)
            self._set_plan(serial_plan(refusal, self.source) if refusal else light)

    def stay_in_process(self, why: str, fix: str = _CREATE_IT_THERE) -> None:
        """From now on, runs the source in this process."""
        self._carried.hand_over()
        if self.options.share[1] > 1:
            self.notify_once("This source cannot be seeded: check that all hosts see one order.")
        self.is_in_process, self._capture = True, None
        self._notices.discard(self.plan.reason)
        self._set_plan(serial_plan(Refusal(why, fix), self.source))

    def capture(self) -> Capture | None:
        """The source as it is now; None if it must stay in this process."""
        try:
            with self.laid_over():
                if not self.is_in_process:
                    walk = snapshot.survey(self.source)
                    old = self._capture.walk if self._capture else None
                    if old is None or (old.digest, old.codes) != (walk.digest, walk.codes):
                        copy = snapshot.take(self.source, walk, self.options.is_local)
                        self._capture = Capture(walk, *copy)
        except Uncopyable as error:
            self.stay_in_process(f"{error}, so it cannot be copied to a worker")
        return self._capture

    def _call_hook(self, name: str, epoch: int) -> None:
        if self.source.kind == "indexed" and (hook := getattr(self.source.value, name, None)):
            key = seeding.mix(self.options.seed, name, epoch)
            seeded = contextlib.nullcontext() if self.is_in_process else seeding.borrowed(key)
            with self.pools.lock, self.laid_over(), seeded:
                hook()

    def begin_epoch(self, epoch: int) -> None:
        if not self._has_begun_epoch:
            self._has_begun_epoch = True
            self._call_hook("on_epoch_begin", epoch)

    def end_epoch(self, stage: "SourceStage") -> None:
        if stage.capture and stage.changed:
            with self.lock:
                self._carried.accept(stage.capture.own, stage.capture.walk, stage.changed)
        self._is_proven, self._has_begun_epoch = stage.status.is_clean, False
        self.may_be_endless = False
        if stage.capture and stage.status.end and self._rewinds is None:
            self._rewinds = stage.status.end.changes is not None
        self._call_hook("on_epoch_end", stage.epoch)

    def job_for(self, capture: Capture, epoch: int, seed: int) -> LeaderJob:
        """Random generators that an earlier epoch also started from get new draws."""
        for generator in capture.walk.random_generators:
            self._first_epoch_of.setdefault(seeding.digest_of(generator), epoch)
        stale = frozenset(state for state, first in self._first_epoch_of.items() if first < epoch)
        share, rewrite = self.options.share, self._rewrite
        jumps = share[1] > 1 and rewrite is not None and rewrite.one_per_iteration
        limits = Limits(
            share=share, may_jump=jumps, is_proven=jumps or self._is_proven, scratch=self.scratch
        )
        key, reuse = seeding.mix(seed, epoch), self._reuse
        settings = reuse.settings(capture.walk, rewrite) if reuse else None
        carries = self.source.keeps_state or self._rewinds
        job = LeaderJob(capture.snapshot, key, rewrite, stale, (), limits, carries, reuse=settings)
        return replace(job, tracks_scratch=self.scratch == "tracked", is_later_epoch=epoch > 0)

    def in_process_job(self) -> InProcessJob:
        threads, limits = self.pools.thread_executor.threads, Limits(share=self.options.share)
        return InProcessJob(self._open, self.pools.lock, lambda: len(threads) > 1, limits)

    def _open(self) -> Iterator[Any]:
        if self.source.kind != "callable":
            return self.source.open()
        self.source, items = self.source.settled()
        return items

    def changes_in(self, capture: Capture, end: End) -> dict[Any, Any]:
        """The new values of what an epoch changed in its copy. Raises `Uncopyable`."""
        with self.laid_over():
            return changes.opened(end.changes, capture.own, capture.walk) if end.changes else {}

    def length(self) -> int | None:
        with self.laid_over():
            return self.source.length()


class SourceStage(Stage):
    """This host's elements of one epoch of the source.

    Attributes:
        capture: The source as the epoch began; None if it runs in this process.
        changed: What the source changed in itself, once the epoch has ended.
    """

    def __init__(self, runner: SourceRunner, epoch: int, seed: int, may_jump: bool = True) -> None:
        super().__init__()
        self._runner, self.epoch, self.capture = runner, epoch, runner.capture()
        self.status = EpochStatus(
            runner.note_serial, runner.notify_once, self._note_edited, may_jump
        )
        self._watch: SourceWatch | None = None
        self.changed: dict[Any, Any] = {}
        self._job: LeaderJob | InProcessJob = runner.in_process_job()
        if self.capture:
            self._job = runner.job_for(self.capture, epoch, seed)
            self.status.definitions = self.capture.own.definitions
            steer = self.status.edits.append if runner.may_be_endless else None
            with runner.lock:
                self._watch = SourceWatch(self.capture, runner.notify_once, steer)

    def start_check(self) -> StartCheck | None:
        if self.capture is None or not isinstance(self._job, LeaderJob):
            return None
        return StartCheck(self._runner.pools.local, self.capture, self._job)

    def _blocks(self) -> Blocks:
        runner, job = self._runner, self._job
        skip = self.position * job.limits.share[1]
        if job.limits.share[1] > 1 and not job.limits.may_jump:
            runner.notify_once(_LOADS_ALL)
        if not isinstance(job, LeaderJob):
            if runner.options.reuse:
                runner.notify_once(NEEDS_WORKERS)
            yield from self._streamed(job, skip)
            return
        if skip and job.limits.is_proven and self.status.may_jump and job.can_jump:
            job = replace(job, limits=replace(job.limits, may_jump=True))
        self.status.is_clean = job.limits.is_proven and job.limits.share[1] == 1
        read = {"sharded": self._sharded, "indexed": self._indexed}.get(runner.source.kind)
        yield from self._watched((read or self._streamed)(job, skip))
        assert self.capture and self.status.end
        try:
            self.changed = runner.changes_in(self.capture, self.status.end)
        except Uncopyable as error:  # Makes those changes here instead.
            runner.stay_in_process(_CATCHES_UP.format(error), _KEEP_NUMBERS)
            with contextlib.closing(self._streamed(runner.in_process_job(), 0)) as again:
                yield from (None for _ in again)

    def _streamed(self, job: LeaderJob | InProcessJob, skip: int) -> Blocks:
        pools, job = self._runner.pools, replace(job, limits=replace(job.limits, skip=skip))
        leaders = pools.leaders if isinstance(job, LeaderJob) else pools.threads
        self.status.scratch = job.limits.scratch
        try:
            yield from StreamStage(job, self.status, leaders, pools.workers, pools.autotuner)
        finally:
            is_serial = self._runner.plan.strategy == "serial"
            self._runner.scratch = "none" if is_serial else self.status.scratch

    def _indexed(self, job: LeaderJob, skip: int) -> Blocks:
        """From processes, or from threads for as long as those are quicker."""
        runner, pools, status = self._runner, self._runner.pools, self.status
        tuner, length = pools.thread_tuner, runner.length()
        has_cursor = not job.rewrite or any(region.has_cursor for region in job.rewrite.regions)
        if length is None or skip or job.limits.share[1] > 1 or has_cursor:
            yield from self._streamed(job, skip)
            return
        status.on_loaded = tuner.note_process
        with contextlib.closing(self._streamed(job, skip)) as blocks:
            while (template := self._thread_template()) is None:
                if (block := next(blocks, ENDED)) is ENDED:
                    return
                yield block  # type: ignore[misc]
        pools.free_processes()
        indices = range(self.position, length)
        yield from items_by_threads(tuner, template, indices, pools.autotuner.count)
        if self.position < length:
            yield from self._streamed(job, self.position)
        else:
            status.end = End(length)

    def _thread_template(self) -> Any | None:
        """Threads start from the epoch's first state, so nothing may have changed that."""
        runner, is_unchanged = (
            self._runner,
            self.status.is_clean and self.status.scratch != "tracked",
        )
        if not (runner.pools.thread_tuner.wants_threads and is_unchanged and self.capture):
            return None
        with runner.laid_over():
            return runner.pools.thread_template(self.capture)

    def _sharded(self, job: LeaderJob, skip: int) -> Blocks:
        assert self.capture
        pools, walk, (host, hosts) = self._runner.pools, self.capture.walk, job.limits.share
        self.status.has_drawn |= "random" in walk.names or bool(walk.random_generators)
        pools.autotuner.begin(pools.workers.executor.cores())
        count = len(self._runner.source.shards)
        tasks = ShardJob(
            job.snapshot,
            job.key,
            stale=job.stale,
            reuse=job.reuse,
            is_later_epoch=job.is_later_epoch,
        )
        for tracks in [True] if job.tracks_scratch else [False, True]:
            tasks = replace(tasks, tracks_scratch=tracks)
            schedule = functools.partial(Scheduler, pools.workers, tasks, autotuner=pools.autotuner)
            with contextlib.closing(ShardStage(schedule, count, self.status.definitions)) as shards:
                for one in shards:
                    is_wanted = shards.position > skip and (shards.position - 1) % hosts == host
                    yield one if is_wanted else None
            skip = max(skip, shards.position)
            if not shards.changed or shards.position > WORTH_TRACKING:
                break
            self._runner.scratch = "tracked"  # What changed may be scratch.
        if shards.changed:
            why = f"reading a shard changes `{shards.changed}`, which other shards may use"
            self.status.on_serial(Refusal(why, "Keep that state in the generator's own variables."))
            yield from self._streamed(replace(job, tracks_scratch=False), skip)
        else:
            self.status.end = End(shards.position)

    def _watched(self, blocks: Blocks) -> Blocks:
        """Passes on, or warns of, what the user changes while copies of the source are running."""
        assert self._watch
        with contextlib.closing(blocks):
            for block in blocks:
                with self._runner.lock:
                    self._watch.look()
                yield block
                del block  # Its memory is wanted for the next.
        with self._runner.lock:
            self._watch.compare()

    def _note_edited(self, name: str, position: int) -> None:
        options = self._runner.options
        batch = position // (options.share[1] * (options.batch_size or 1))
        if name not in self._runner.edited:
            self._runner.edited.add(name)
            self._runner.notify_once(
                f"`{name}` was changed while the source was running. The new value is used from "
                f"batch {batch} on; those before it had been read ahead. Later changes to it are "
                "passed on in the same way."
            )
