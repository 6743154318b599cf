"""Builds the stages of each epoch."""

import gc
import weakref
from dataclasses import dataclass, replace
from typing import Any

from tfthroughput._core import activity, seeding
from tfthroughput._core.pace import BLOCKS_ON_THEIR_WAY, Pace
from tfthroughput._core.stage import Stage
from tfthroughput._data import stages
from tfthroughput._data.cache_stages import CacheOrigin, CacheStages
from tfthroughput._data.map_runner import MapRunner
from tfthroughput._data.options import Options, Seeds
from tfthroughput._data.prefetch import PrefetchStage
from tfthroughput._data.reading import Reading
from tfthroughput._data.run import Run
from tfthroughput._data.source_runner import SourceRunner
from tfthroughput._data.source_stage import SourceStage
from tfthroughput._exec.file_use import FileUse
from tfthroughput._rewrite.build import never_ends
from tfthroughput._speculate.mapping import MapStage
from tfthroughput._state import setting_values, settings
from tfthroughput._state.source import Source
from tfthroughput._state.span import Span

_NO_INDEX = (
    "`shuffle=True` reorders the indices of a source with `__len__` and `__getitem__`, and this "
    "one has no such length. To shuffle any source, pass `shuffle_buffer=1000` instead."
)


@dataclass
class Epoch:
    """The stages of an epoch, or of one run of it.

    Attributes:
        offset: The batches of the epoch that come before the run.
        source: Not among the stages if the cache stands in for it.
    """

    number: int
    offset: int
    source: SourceStage
    output: PrefetchStage
    mapped: MapStage | None
    is_cached: bool

    @property
    def position(self) -> int:
        """The batches of the epoch that have been taken, or are to be skipped."""
        return self.offset + self.output.get_state()

    def read_ahead(self, count: int) -> None:
        """Reads until `count` elements are waiting, on this thread."""
        while not self.output.ending and sum(b.count for b in self.output.waiting) < count:
            self.output.read_one()


class _OpenPipelines(weakref.WeakSet["Pipeline"]):
    """Those that may have workers.

    The traceback of a `fit` that raised holds its data in a cycle. Python may not collect that for
    hours, while each new try starts more workers.
    """

    _enough = _USUALLY_OPEN = 2  # One each for training and validation.

    def collect_if_many(self) -> None:
        """Frees those that were dropped. If many are in use, it looks less and less often."""
        self._enough = min(self._enough, max(self._USUALLY_OPEN, 2 * len(self)))
        if len(self) >= self._enough:
            gc.collect()
            self._enough = max(self._USUALLY_OPEN, 2 * len(self))


_open = _OpenPipelines()


class Pipeline:
    """What the epochs of one loader share: the source, the cache and the workers."""

    def __init__(self, source: Source, options: Options) -> None:
        self.options, self.elements, self._pace = options, 0, Pace()
        _open.collect_if_many()
        setting_values.changed_elsewhere.clear()  # By an earlier source, on TensorFlow's threads.
        if options.cache and source.function and never_ends(source.function):
            raise ValueError(
                "`cache` keeps one whole epoch, and this generator never ends. Leave out `cache`: "
                "`reuse=True` keeps the fixed part of each sample instead."
            )
        if options.shuffle and source.length() is None:
            raise ValueError(_NO_INDEX)
        self.batch_size = options.batch_size or 1
        self.cache = CacheStages(source, options) if options.cache else None
        self.reuse, self._reads_cache = None, False
        if options.reuse:
            from tfthroughput._data.reuse import Reuse

            self.reuse = Reuse(options.reuse)
        reuse = [self.reuse.for_stage() if self.reuse else None for _ in ("source", "map_fn")]
        self.runner = SourceRunner(source, options, reuse[0])
        if self.cache:
            self.cache.follow(self.runner)
        self.mapper = MapRunner(source, options, reuse[1]) if options.map_fn else None
        self._runners = [runner for runner in (self.runner, self.mapper) if runner]
        self.files = FileUse()
        for runner in self._runners:
            runner.pools.report_to(self.files, runner.stay_in_process)
        activity.register(self)
        _open.add(self)

    @property
    def length(self) -> int | None:
        """The elements in an epoch, if that is known beforehand."""
        total = self.runner.source.length()
        return None if total is None else self.steps_for(total)

    def steps_for(self, total: int) -> int:
        """Returns the steps that every host takes over `total` of the source's elements."""
        size = self.options.share[1] * self.batch_size
        return total // size if self.options.drop_remainder else -(-total // size)

    def steps_in(self, epoch: Epoch) -> int:
        """Returns the batches of an epoch up to the end of a run that has ended."""
        return epoch.offset + self.steps_for(epoch.source.total)

    @property
    def is_in_step(self) -> bool:
        """Whether each batch is made of the source's next elements, as they are read."""
        return not (self.cache or self.options.shuffle_buffer or self.options.share[1] > 1)

    def needs_history(self, has_changed_state: bool) -> bool:
        """Whether an epoch may depend on the earlier ones having been run."""
        runner = self.runner
        kinds = ("generator",) if has_changed_state else ("generator", "sharded")
        is_stateless = runner.source.kind in kinds and not runner.is_in_process
        return bool(self.cache) or not is_stateless or runner.may_keep_new_generators

    @property
    def random_generators(self) -> list[Any]:
        """Those that the source and `map_fn` hold, whose draws workers make."""
        if self.mapper is None or self.mapper.is_in_process:
            return self.runner.random_generators
        return [*self.runner.random_generators, *self.mapper.random_generators]

    def resume_with(self, seeds: Seeds, cache_origin: CacheOrigin | None) -> None:
        """Takes an earlier run's random draws, also those that its cache holds."""
        if self.cache:
            self.cache.resume_with(cache_origin, has_other_seeds=seeds != self.options.seeds)
        self.options = self.runner.options = replace(self.options, seeds=seeds)

    def is_first_epoch_void(self) -> bool:
        """Says whether what wrapping has read must be read again. Call it as each reader comes."""
        is_in_workers = not any(runner.is_in_process for runner in self._runners)
        return self.files.end(can_start_again=is_in_workers and self.options.is_local)

    def with_current_map(self, epoch: Epoch, position: int = 0) -> Epoch:
        """Returns an unread epoch, mapped anew if `map_fn` has changed since it was read ahead."""
        if not (self.mapper and epoch.mapped and self.mapper.is_outdated(epoch.mapped)):
            return epoch
        epoch.output.close()  # The run keeps what cannot be read again.
        return self.reopen(epoch.source.run, position)

    def note_peek(self, epoch: Epoch) -> None:
        """Call it when the start of an epoch has been read, and is kept for a later reader."""
        if self.mapper and epoch.mapped:
            self.mapper.note_rest(epoch.mapped)
            if self.mapper.is_in_process and (capture := epoch.source.capture):
                # A setting that the function has changed is no reason to call it again.
                capture.snapshot = replace(capture.snapshot, settings=settings.current())

    def source_position(self, epoch: Epoch, undelivered: int = 0) -> int:
        """Returns the run's elements in the batches that have been taken, but for the last few."""
        return (epoch.output.get_state() - undelivered) * self.batch_size * self.options.share[1]

    def span(self, number: int, reading: Reading, offset: int = 0) -> Span:
        """Returns what the run that starts `offset` batches into an epoch is to read."""
        if self.runner.source.kind != "indexed":
            return Span(offset * self.batch_size)
        stop, length = None, self.length
        if (
            reading.steps
            and self.is_in_step
            and (length is None or offset + reading.steps < length)
        ):
            stop = (offset + reading.steps) * self.batch_size
        key = seeding.mix(self.options.seed, "order", number) if reading.shuffles else None
        return Span(offset * self.batch_size, stop, key, self.options.share[1] if self.cache else 1)

    def open(self, number: int, span: Span, may_jump: bool = True) -> Epoch:
        """Builds the stages of a new run. Nothing runs until they are read."""
        return self._stages(self.runner.start_run(number, self.options.seeds, span), may_jump)

    def reopen(self, run: Run, position: int) -> Epoch:
        """Builds the stages that go on with a run after `position` of its batches."""
        epoch = self._stages(run, may_jump=True)
        epoch.output.set_state(position)
        return epoch

    def _stages(self, run: Run, may_jump: bool) -> Epoch:
        options, span = self.options, run.span
        source = SourceStage(self.runner, run, may_jump)
        shuffle_key = seeding.mix(run.seeds.shared, "shuffle", run.epoch)
        replay = self.cache.replaying(source, shuffle_key) if self.cache else None
        self._reads_cache = replay is not None
        stage: Stage = replay or (self.cache.filling(source) if self.cache else source)
        if options.shuffle_buffer and not replay:
            stage = stages.ShuffleStage(stage, options.shuffle_buffer, shuffle_key)
        mapped = self.mapper.stage(stage, run.place, run.seeds) if self.mapper else None
        stage = mapped or stage
        if options.batch_size:
            stage = stages.BatchStage(stage, options.batch_size, options.drop_remainder)
        if options.share[1] > 1:
            stage = stages.EvenStage(stage, lambda: self.steps_for(source.total))
        offset = (span.first + run.lead) // self.batch_size
        end = self.length if span.stop is None else span.stop // self.batch_size
        self._pace = pace = Pace(self._pace.rate)
        output = PrefetchStage(stage, end and end - offset, bool(span.first or run.lead), pace)
        shuffled = options.shuffle_buffer or 0
        source.status.block_count = lambda: self._at_once(output, source.position - shuffled, 1)
        if mapped:  # A task costs more to check than a block does to send.
            mapped.task_count = lambda: self._at_once(output, mapped.position, 3)
        output.is_on_demand = lambda: self._is_on_demand(run, mapped)
        return Epoch(run.epoch, offset, source, output, mapped, replay is not None)

    def _at_once(self, output: PrefetchStage, position: int, blocks: int) -> int:
        """Returns the elements in that many blocks, or more for a stage that is far behind."""
        batch = position // self.batch_size
        behind = (output.get_state() - batch) // BLOCKS_ON_THEIR_WAY
        return max(output.pace.batches(batch, blocks), behind) * self.batch_size

    def _is_on_demand(self, run: Run, mapped: MapStage | None) -> bool:
        if self.mapper and mapped:
            return self.mapper.is_in_process and mapped.is_peeked
        return run.capture is None and self.runner.is_on_demand

    def status(self) -> activity.LoaderStatus:
        runner, plan = self.runner, self.runner.plan
        all_stats = [owner.pools.stats for owner in self._runners]
        lines: dict[tuple[str, int], float] = {}
        for line, seconds in (item for s in all_stats for item in list(s.line_seconds.items())):
            lines[line] = lines.get(line, 0.0) + seconds
        threads = runner.pools.thread_executor.threads
        return activity.LoaderStatus(
            key=id(self),
            strategy=plan.strategy,
            reason=plan.reason,
            plan_text=str(plan),
            workers=sum(stats.workers for stats in all_stats) or 1,
            elements=self.elements,
            busy_s=sum(stats.busy_s for stats in all_stats),
            cpu_s=sum(stats.cpu_s for stats in all_stats),
            worker_memory_bytes=max(stats.memory_bytes for stats in all_stats) or None,
            line_seconds=lines,
            current_line=max(all_stats, key=lambda stats: stats.busy_s).current_line,
            thread_ids=tuple(thread.ident or 0 for thread in threads if thread.is_alive()),
            reuse=self.reuse.status() if self.reuse else None,
            map_fn=self.mapper.status() if self.mapper else None,
            quicker_calls=tuple(sorted({name for s in all_stats for name in s.quicker_calls})),
            reads_cache=self._reads_cache if self.cache else None,
        )

    def close(self) -> None:
        _open.discard(self)
        for runner in self._runners:
            runner.pools.close()
        if self.reuse:
            self.reuse.close()
