"""What the source does with its time: from stack samples here, and from the converter's workers."""

import linecache
import statistics
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tfthroughput._core import activity
from tfthroughput._core.dataset_graph import CONVERTED
from tfthroughput._diagnosis.measurements import Converter, HotLine, Source, Stage
from tfthroughput._monitor.line_facts import facts_of
from tfthroughput._monitor.stacks import Line, Sighting

_HOT_LINES = 8
_LEAST_SHARE = 0.02
_LEAST_LOOKS = 20  # To say that a source is seldom seen.
_LEAST_SAMPLES = 3
_MORE_THAN_A_BUFFER = 8
_LIMITING_SHARE = 0.7  # A stage whose workers are this busy holds the others back.
_NOTABLE_BYTES = 32 * 2**20


def source_text(line: Line) -> str:
    return linecache.getline(*line).strip()[:200]


def _hot_lines(seconds: Counter[Line]) -> tuple[HotLine, ...]:
    total = sum(seconds.values())
    return tuple(
        HotLine(*line, spent / total, source_text(line))
        for line, spent in seconds.most_common(_HOT_LINES)
        if spent > _LEAST_SHARE * total
    )


@dataclass
class _FeedWork:
    status: activity.LoaderStatus
    elements: int = 0
    warmup_elements: int = 0
    busy_s: float = 0.0
    cpu_s: float = 0.0
    capacity_s: float = 0.0
    map_busy_s: float = 0.0
    map_capacity_s: float = 0.0
    lines: Counter[Line] = field(default_factory=Counter)

    def converter(self) -> Converter:
        """The source's figures, or those of `map_fn` if that is what the batches wait for."""
        status, mapped = self.status, self.status.map_fn
        if mapped and self.map_busy_s > _LIMITING_SHARE * self.map_capacity_s > 0:
            busy = min(1.0, self.map_busy_s / self.map_capacity_s)
            if mapped.reason:
                return Converter("serial", mapped.reason, status.plan_text, 1, busy)
            if status.strategy == "serial" and not mapped.thread_ids:
                return Converter("mapped", status.reason, status.plan_text, mapped.workers, busy)
        share = min(1.0, self.busy_s / self.capacity_s) if self.capacity_s else None
        return Converter(status.strategy, status.reason, status.plan_text, status.workers, share)


def _is_fed_by(source: Source, feed: _FeedWork, steps: int) -> bool:
    """A converted dataset of an earlier run may still be filling its buffer during this one."""
    methods = {stage.method for stage in source.stages}
    if methods & {CONVERTED, "variant"} or source.kind is None:
        return True
    may_wrap_one = source.kind != "arrays" and (not methods or "from_generator" in methods)
    return may_wrap_one and feed.elements >= max(steps, _MORE_THAN_A_BUFFER)


def _with_feed(source: Source, feed: _FeedWork, steps: int) -> tuple[Stage, ...]:
    """The stages, of which the converter is one. Its line is that on which it spends most."""
    stages = source.stages or (Stage(CONVERTED, CONVERTED),)
    converter, made = feed.converter(), feed.elements - feed.warmup_elements
    workers = max(1, converter.workers)
    hottest = next(iter(source.hot_lines), None)
    element_s = feed.busy_s / made if made and feed.busy_s > 0 else source.busy_s

    def timed(stage: Stage) -> Stage:
        return replace(
            stage,
            name=f"{CONVERTED} ({converter.strategy})",
            file=hottest.file if hottest else None,
            line=hottest.line if hottest else None,
            parallelism=workers,
            element_s=element_s,
            batch_s=element_s and element_s * max(1, made / max(1, steps - 1)) / workers,
        )

    is_only_one = sum(stage.method == CONVERTED for stage in stages) == 1
    return tuple(timed(s) if s.method == CONVERTED and is_only_one else s for s in stages)


class SourceProfile:
    """The source of one loop. Any thread may call it.

    Attributes:
        in_background: Whether the source has been seen on a thread other than the trainer's.
        holds_gil: Whether, of late, that thread has often kept the GIL from the sampler.
        may_hold_gil: Whether it has done so at all.
        is_shared: Whether another `fit` has run beside it, whose workers may pass for its own.
        samples: How many samples have counted towards the hot lines.
        reuse: The latest status of the converter's `reuse=`, if it is on.
    """

    def __init__(self) -> None:
        self.in_background = self.is_shared = False
        self.holds_gil = self.may_hold_gil = False
        self.samples = 0
        self.reuse: activity.ReuseStatus | None = None
        self._gil_pressure = 0.0
        self._lock = threading.Lock()
        self._lines: Counter[Line] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._swings: deque[int] = deque(maxlen=15)
        self._memory: tuple[int, int, int] | None = None  # Step, least, most.
        self._feeds: dict[int, _FeedWork] = {}
        self._polled_at = 0.0

    def note_wake(self, *, kept_waiting: bool) -> None:
        """A source that is idle half the time is often missed, so it is cleared only slowly."""
        self._gil_pressure += 0.1 * (kept_waiting - self._gil_pressure)
        self.may_hold_gil = self._gil_pressure > 0.02
        self.holds_gil = self._gil_pressure > (0.02 if self.holds_gil else 0.15)

    def _add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._seconds[name] += amount

    def add_sample(
        self,
        sightings: Sequence[Sighting],
        *,
        trainer: int,
        seconds: float,
        cpu_s: float,
        exact: bool,
    ) -> None:
        """One look, which stands for `seconds` in which the process used `cpu_s`."""
        with self._lock:
            self._add(seen=seconds, process_cpu=cpu_s, busy=seconds * len(sightings))
            self._add(looks=exact)
            if not exact or not sightings:
                return
            self.samples += 1
            self._add(active=seconds, active_cpu=cpu_s)
            if sightings[0].thread == trainer and len(sightings) == 1:
                self._add(inline=seconds)
            running = [sighting for sighting in sightings if sighting.running]
            if any(sighting.running is not None for sighting in sightings):
                self._add(known=seconds, running=seconds * bool(running))
            for sighting in sightings:
                self._lines[sighting.line] += seconds  # type: ignore[assignment]

    def add_memory(self, step: int, held_bytes: int, *, in_source: bool) -> None:
        """What the source takes is the rise and fall of memory within a step."""
        with self._lock:
            then, least, most = self._memory or (step, held_bytes, 0)
            if then != step:
                if most:
                    self._swings.append(most - min(least, held_bytes))
                least, most = held_bytes, 0
            self._memory = (step, min(least, held_bytes), max(most, held_bytes * in_source))

    def poll_feeds(self, *, count: bool = True) -> None:
        """Reads the converter's counters. What they have gained is this loop's if `count`."""
        with self._lock:
            now = time.perf_counter()
            for status in activity.loader_statuses():
                work = self._feeds.setdefault(status.key, _FeedWork(status))
                old, work.status = work.status, status
                if count:
                    work.elements += status.elements - old.elements
                    work.busy_s += status.busy_s - old.busy_s
                    work.cpu_s += status.cpu_s - old.cpu_s
                    work.capacity_s += (now - self._polled_at) * max(old.workers, status.workers)
                    if (mapped := status.map_fn) and old.map_fn:
                        work.map_busy_s += mapped.busy_s - old.map_fn.busy_s
                        work.map_capacity_s += (now - self._polled_at) * mapped.workers
                    work.lines.update(status.line_seconds)
                    work.lines.subtract(old.line_seconds)
                if old.reuse and old.reuse.is_filling and status.reuse and status.reuse.hits:
                    work.lines.clear()  # From here on, other lines are hot.
            self.reuse = feed.status.reuse if (feed := self._feed()) else None
            self._polled_at = now

    def end_warmup(self) -> None:
        self.poll_feeds()
        with self._lock:
            for key, work in self._feeds.items():
                self._feeds[key] = _FeedWork(work.status, work.elements, work.elements)

    def feed_threads(self) -> set[int]:
        with self._lock:
            statuses = [work.status for work in self._feeds.values()]
        stages = [stage for status in statuses for stage in (status, status.map_fn) if stage]
        return {ident for stage in stages for ident in stage.thread_ids}

    def feed_line(self) -> Line | None:
        """Where a worker is. A loader that has done nothing during this loop is not its source."""
        with self._lock:
            if self.is_shared:
                return None
            active = [work for work in self._feeds.values() if work.elements or work.busy_s > 0]
            feeds = sorted(active, key=lambda work: -work.elements)
            return next((w.status.current_line for w in feeds if w.status.current_line), None)

    def worker_seconds(self) -> tuple[float, float]:
        """How long the workers have been busy, and how long they could have been."""
        with self._lock:
            feed = self._feed()
            return (feed.busy_s, feed.capacity_s) if feed else (0.0, 0.0)

    def reads_a_store(self) -> bool:
        """Whether the converter reuses results, or reads its cache."""
        with self._lock:
            feed = self._feed()
            has_hits = self.reuse and self.reuse.hits
            return bool(has_hits or (feed and feed.status.reads_cache))

    def _feed(self) -> _FeedWork | None:
        used = [work for work in self._feeds.values() if work.elements]
        return max(used, key=lambda work: work.elements, default=None)

    def process_cpu_s(self, step_s: float) -> float:
        with self._lock:
            return step_s * self._seconds["process_cpu"] / (self._seconds["seen"] or 1)

    def read(
        self, known: Source, step_s: float, *, steps: int, overlaps: bool, has_states: bool
    ) -> Source:
        """`known`, filled in.

        Args:
            step_s: The length of a step.
            steps: How many there have been.
            overlaps: Whether the device works on while the training thread fetches.
            has_states: Whether this system says which threads want a core.
        """
        with self._lock:
            seconds, lines = self._seconds, Counter[Line]()
            busy_s = cpu_fraction = memory_bytes = converter = None
            prefetches, looks = known.prefetches, seconds["looks"]
            seen_fraction = self.samples / looks if looks >= _LEAST_LOOKS else None
            if self.samples >= _LEAST_SAMPLES:
                lines.update(self._lines)
                busy_s = step_s * seconds["busy"] / seconds["seen"]
                if seconds["known"] > seconds["active"] / 2:
                    cpu_fraction = seconds["running"] / seconds["known"]
                elif not has_states:
                    cpu_fraction = min(1.0, seconds["active_cpu"] / seconds["active"])
                # A source that only waits on a queue has its batches made elsewhere.
                inline = seconds["inline"] > 0.9 * seconds["active"] and cpu_fraction is not None
                if inline and not overlaps and not self.in_background:
                    prefetches = False
                # Sampling can miss a peak but cannot make one up.
                memory_bytes = statistics.median_high(sorted(self._swings)[-5:] or [0])
            feed = self._feed()
            if feed and _is_fed_by(known, feed, steps):
                status = feed.status
                converter = replace(feed.converter(), quicker_calls=status.quicker_calls)
                lines.update({} if self.is_shared else +feed.lines)
                is_here = status.thread_ids or converter.reason != status.reason
                if feed.busy_s > 0 and not is_here:
                    cpu_fraction = min(1.0, feed.cpu_s / feed.busy_s)
                memory_bytes = status.worker_memory_bytes or memory_bytes
        fed_by = feed.status if feed and converter else None
        # Reuse needs workers, and adds nothing to a cache.
        may_reuse = not fed_by or (not fed_by.thread_ids and fed_by.reads_cache is None)
        hot = {line: facts_of(line.file, line.line) for line in _hot_lines(lines)}
        source = replace(
            known,
            prefetches=prefetches,
            hot_lines=tuple(hot),
            hot_calls=tuple(facts.calls for facts in hot.values()),
            fixed_share=sum(line.share for line in hot if hot[line].is_fixed and may_reuse),
            may_draw=any(facts.may_draw for facts in hot.values()),
            reuse=fed_by.reuse if fed_by else None,
            fills_cache=bool(fed_by and fed_by.reads_cache is False),
            busy_s=busy_s,
            seen_fraction=seen_fraction,
            cpu_fraction=cpu_fraction,
            memory_bytes=memory_bytes if (memory_bytes or 0) >= _NOTABLE_BYTES else None,
            converter=converter,
        )
        if feed and converter:
            return replace(source, stages=_with_feed(source, feed, steps))
        return source
