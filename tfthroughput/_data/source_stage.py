"""The first stage: one run of the user's source, in other processes if it can be copied."""

import contextlib
import functools
from dataclasses import replace

from tfthroughput._core.elements import Block
from tfthroughput._core.stacker import Stacker
from tfthroughput._core.stage import Blocks, Stage
from tfthroughput._data.run import Run
from tfthroughput._data.source_runner import SourceRunner
from tfthroughput._exec.scheduler import Scheduler
from tfthroughput._reuse.option import NEEDS_WORKERS
from tfthroughput._rewrite.text import USE_MAP_FN, Refusal
from tfthroughput._speculate.controller import WORTH_TRACKING
from tfthroughput._speculate.leader import InProcessJob, LeaderJob
from tfthroughput._speculate.messages import End
from tfthroughput._speculate.shard_stage import ShardStage
from tfthroughput._speculate.shards import ShardJob
from tfthroughput._speculate.start_check import StartCheck
from tfthroughput._speculate.stream_stage import EpochStatus, StreamStage
from tfthroughput._state import snapshot
from tfthroughput._state.large import is_writable_map
from tfthroughput._state.pipes import what_is_read_once
from tfthroughput._state.process import PUT_IT_BACK, settings_among
from tfthroughput._state.snapshot import Capture

_LOADS_ALL = "Each host has to load all of this source, and keeps its own share."
_CATCHES_UP = (
    "{}, so this process must go through that epoch again, once, and then run the source itself"
)
_KEEP_NUMBERS = "Keep only numbers, lists and arrays from one epoch to the next."
_KEEP_IT_LOCAL = "Keep that state in the generator's own variables."
_SAVE_IT = f"Save that input to a file first, or {USE_MAP_FN}"
_WRITE_IT_FIRST = f"If it needs only to change a batch, change a copy of that. Or {USE_MAP_FN}"
_TOO_LATE = (
    "After {} elements that depended on random draws, it turns out that the source {}. A worker "
    "cannot do that for it, and none has. Pass `workers=0`."
)
_LATE = (
    "`{}` was changed while the source was running. The new value is used from batch {} on; those "
    "before it had been read ahead. Later changes to it may be as late."
)


class SourceStage(Stage):
    """This host's elements of one run of the source.

    Args:
        may_jump: Whether the cursor alone may be run to reach the first wanted element.
    """

    def __init__(self, runner: SourceRunner, run: Run, may_jump: bool = True) -> None:
        super().__init__()
        self._runner, self.run = runner, run
        self.status = EpochStatus(runner.note_serial, self._note_late_edit, may_jump)
        self.status.edits, self.status.edited_at = run.edits, run.edited_at
        self._job = runner.job_for(run)
        if run.capture and run.mirror:
            self.status.definitions = run.capture.own.definitions
            run.mirror.entries = self.status.journal

    @property
    def capture(self) -> Capture | None:
        """The source as the run began; None if it runs in this process."""
        return self.run.capture

    @property
    def total(self) -> int:
        """The run's elements on all hosts together, once it has ended."""
        assert self.status.end
        return self.status.end.total

    @property
    def can_jump(self) -> bool:
        """Whether the elements so far could be skipped without being loaded."""
        return isinstance(self._job, LeaderJob) and self._job.can_jump and self.run.is_clean

    def start_check(self) -> StartCheck | None:
        if self.capture is None or not isinstance(self._job, LeaderJob):
            return None
        runner = self._runner
        is_apart = bool(runner.options.map_fn) or runner.source.kind == "sharded"
        return StartCheck(runner.pools.local, self.capture, self._job, takes_settings=is_apart)

    def _blocks(self) -> Blocks:
        runner, job = self._runner, self._job
        if job.limits.share[1] > 1 and not job.limits.may_jump:
            runner.notify_once(_LOADS_ALL)
        if isinstance(job, LeaderJob):
            try:
                yield from self._from_copy(job)
                return
            except (RuntimeError, ValueError) as error:
                if (refusal := self._why_not_in_workers(error)) is None:
                    raise
            self._leave_workers(*refusal)
            yield None
        if runner.options.reuse:
            runner.notify_once(NEEDS_WORKERS)
        job = runner.in_process_job(self.run)
        self.run.advance(self.position)
        yield from self._in_process(job, self._skip)

    @property
    def _skip(self) -> int:
        return (self.run.lead + self.position) * self._runner.options.share[1]

    def _why_not_in_workers(self, error: Exception) -> tuple[str, str] | None:
        """Returns what the source does and the remedy, if an error stopped a copy from doing it."""
        if what := what_is_read_once(error):
            return f"reads {what}, which can be read only once", _SAVE_IT
        arrays = self.capture.walk.arrays if self.capture else ()
        if "read-only" in str(error) and any(is_writable_map(array) for array in arrays):
            return "writes to a memory-mapped file", _WRITE_IT_FIRST
        return None

    def _leave_workers(self, why: str, fix: str) -> None:
        if self.position and self.status.has_drawn and self._runner.source.kind != "indexed":
            raise RuntimeError(_TOO_LATE.format(self.position, why))
        self._runner.stay_in_process(f"it {why}", fix)
        self._runner.move_here(self.run)

    def _in_process(self, job: InProcessJob, skip: int) -> Blocks:
        return (self._on_demand if self._runner.is_on_demand else self._streamed)(job, skip)

    def _on_demand(self, job: InProcessJob, skip: int) -> Blocks:
        """Runs the user's own source on the consumer's thread, and reads nothing ahead."""
        total, stacker = 0, Stacker()
        size = self._runner.options.batch_size or 1
        for total, element in enumerate(job.elements(), 1):
            if total <= skip:
                yield None
            elif size == 1:
                yield Block.of(element).copy()
            elif (blocks := stacker.add(element)) or not (total - skip) % size:
                yield from [block.copy() for block in blocks] + stacker.flush()
        yield from stacker.flush()
        self.status.end = End(total)

    def _from_copy(self, job: LeaderJob) -> Blocks:
        runner, run, status = self._runner, self.run, self.status
        is_proven = job.limits.is_proven or run.is_clean
        if self._skip and is_proven and status.may_jump and job.can_jump:
            job = replace(job, limits=replace(job.limits, may_jump=True, is_proven=True))
        status.is_clean = is_proven and job.limits.share[1] == 1
        read = self._sharded if runner.plan.strategy == "sharded" else self._streamed
        with contextlib.closing(read(job, self._skip)) as blocks:
            for block in blocks:
                run.is_clean, run.progress.has_drawn = status.is_clean, status.has_drawn
                yield block
                del block  # Its memory is wanted for the next.
        assert run.mirror and status.end
        if status.end.has_replaced:  # Only then can writing it fail.
            run.mirror.look_ahead()
        if refusal := self._why_not_again(status.end, run.mirror.lost):
            runner.stay_in_process(_CATCHES_UP.format(refusal.why), refusal.fix)
            runner.move_here(run)
            with contextlib.closing(self._in_process(runner.in_process_job(run), 0)) as again:
                yield from (None for _ in again)

    def _why_not_again(self, end: End, unwritten: str | None) -> Refusal | None:
        """Returns what the copy has changed that later epochs need, and the user's objects lack."""
        runner, lost = self._runner, end.lost or unwritten
        if snapshot.set_up_here(end.imported) and runner.plan.strategy == "serial":
            lost = lost or f"an epoch may change the module `{end.imported[0]}` as it imports it"
        is_needed = runner.source.keeps_state or end.rewinds
        return self.status.hidden or (Refusal(lost, _KEEP_NUMBERS) if lost and is_needed else None)

    def _streamed(self, job: LeaderJob | InProcessJob, skip: int) -> Blocks:
        pools, job = self._runner.pools, replace(job, limits=replace(job.limits, skip=skip))
        leaders = pools.leaders if isinstance(job, LeaderJob) else pools.threads
        self.status.scratch = job.limits.scratch
        try:
            yield from StreamStage(
                job, self.status, leaders, pools.workers, pools.autotuner, pools.audit
            )
        finally:
            self._runner.hidden = self._runner.hidden or self.status.hidden
            is_serial = self._runner.plan.strategy == "serial"
            self._runner.scratch = "none" if is_serial else self.status.scratch

    def _sharded(self, job: LeaderJob, skip: int) -> Blocks:
        assert self.capture
        pools, walk, (host, hosts) = self._runner.pools, self.capture.walk, job.limits.share
        self.status.has_drawn |= "random" in walk.names or bool(walk.random_generators)
        pools.autotuner.begin(pools.workers.executor.cores())
        count, status = len(self._runner.source.shards), self.status
        journaling = status.journal, self.capture.may_tidy_up
        tasks = ShardJob(
            job.snapshot,
            job.key,
            stale=job.stale,
            reuse=job.reuse,
            is_later_epoch=job.is_later_epoch,
            held_key=job.held_key,
        )
        for tracks in [True] if job.tracks_scratch else [False, True]:
            tasks = replace(tasks, tracks_scratch=tracks)
            schedule = functools.partial(Scheduler, pools.workers, tasks, autotuner=pools.autotuner)
            stage = ShardStage(schedule, count, status.definitions, pools.audit, *journaling)
            with contextlib.closing(stage) as shards:
                for one in shards:
                    is_wanted = shards.position > skip and (shards.position - 1) % hosts == host
                    yield one if is_wanted else None
            skip = max(skip, shards.position)
            if not isinstance(shards.changed, str) or shards.position > WORTH_TRACKING:
                break
            self._runner.scratch = "tracked"  # What changed may be scratch.
        if shards.changed:
            why = f"reading a shard changes `{shards.changed}`, which later reads may use"
            refusal = Refusal(why, _KEEP_IT_LOCAL)
            if isinstance(shards.changed, Refusal):
                refusal = self.status.hidden = shards.changed
                pools.leaders.free()  # The leader must have no history.
            elif shards.changed in settings_among(walk.slots.values()):
                refusal = Refusal(why, PUT_IT_BACK)
            self.status.on_serial(refusal)
            yield from self._streamed(replace(job, tracks_scratch=False), skip)
        else:
            self.status.end = End(shards.position, has_replaced=True)

    def _note_late_edit(self, name: str, position: int) -> None:
        runner, options = self._runner, self._runner.options
        if name not in runner.edited:
            runner.edited.add(name)
            size = options.share[1] * (options.batch_size or 1)
            runner.notify_once(_LATE.format(name, (self.run.span.first + position) // size))
