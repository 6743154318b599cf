"""Plans how a source is run, and holds what goes on from one of its epochs to the next."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfthroughput._core import seeding
from tfthroughput._data.backlog import Backlog
from tfthroughput._data.options import Options, Seeds
from tfthroughput._data.plan import Plan, choose, serial_plan
from tfthroughput._data.pools import Pools
from tfthroughput._data.reading import PAST_A_PEEK
from tfthroughput._data.run import Progress, Run
from tfthroughput._exec.scheduler import HEARTBEAT_S, Scheduler
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.text import USE_MAP_FN, Refusal, Text
from tfthroughput._speculate.leader import InProcessJob, LeaderJob
from tfthroughput._speculate.messages import End, Limits
from tfthroughput._speculate.start_check import ProbeJob
from tfthroughput._state import setting_values, snapshot
from tfthroughput._state.code import names_in
from tfthroughput._state.mirror import Mirror, Mirrors
from tfthroughput._state.origin import Origin
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.snapshot import Capture
from tfthroughput._state.source import Source
from tfthroughput._state.span import Span
from tfthroughput._util.notices import notify

if TYPE_CHECKING:
    from tfthroughput._data.reuse import StageReuse

_LIGHT = "It is so quick that handing its work out would cost more: one process does it all."
_MAP_FN_IS_PARALLEL = (
    "\n`map_fn` runs in parallel all the same. If it does the costly work, all is well."
)
_CREATE_IT_THERE = f"Create that inside the code that loads, or {USE_MAP_FN}"


class SourceRunner:
    """Starts each run of one source.

    Attributes:
        plan: Kept up to date with what the guards find.
        is_in_process: Whether the user's own objects run the source.
        scratch: What has been learnt about scratch attributes, as in `Limits`.
        hidden: The state that the audit has found, after which no new run may use workers.
        edited: The names of what has been edited in mid-epoch, and passed on late.
    """

    def __init__(self, source: Source, options: Options, reuse: "StageReuse | None" = None) -> None:
        self._reuse = reuse
        self.source, self.options, self.pools = source, options, Pools(options)
        self.plan = Plan("serial", "`workers=0` runs the source untouched in this process.")
        self.is_in_process = options.workers == 0
        self.mirrors, self.progress = Mirrors(), Progress()
        self._capture: Capture | None = None
        self._rewrite: Rewrite | None = None
        self._first_run_of: dict[bytes, tuple[int, ...]] = {}  # By a held generator's state.
        self._is_proven = False
        self._notices: set[str] = set()
        self._is_quiet = True
        self._rewinds: bool | None = None
        self.scratch = "unknown"
        self.hidden: Refusal | None = None
        self._is_unchanged = False
        self.edited: set[str] = set()

    @property
    def carries_state(self) -> bool | None:
        """Whether an epoch goes on from the state that the last left. None if not known yet."""
        return self.source.keeps_state or (self.source.may_rewind and self._rewinds)

    @property
    def stands_in_objects(self) -> bool:
        """Whether the source's objects say where it is, with no generator's frame to ask."""
        source = self.source
        return source.kind == "indexed" or (source.may_rewind and source.is_iterator)

    @property
    def is_single_use(self) -> bool:
        """Whether the source cannot be taken back to its beginning."""
        return self.is_in_process and self.source.is_iterator and self.source.may_rewind

    @property
    def is_on_demand(self) -> bool:
        """Whether the source runs on the consumer's own thread, with nothing read ahead."""
        options = self.options
        needs_thread = options.reads_ahead_here or options.map_fn or options.cache
        return self.is_in_process and not needs_thread and options.share[1] == 1

    def make_plan(self) -> None:
        """Picks the strategy, unless the source is known to have to stay in this process."""
        if not self.is_in_process:  # What an earlier trial found may have been set up since.
            self._notices.discard(self.plan.reason)
            self.hidden, self.scratch = None, "unknown"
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

    def stay_in_process(
        self,
        why: str,
        fix: str = _CREATE_IT_THERE,
        file: str | None = None,
        line: int | None = None,
    ) -> None:
        """From now on, runs the source in this process. `file` and `line` are those to blame."""
        if self.options.share[1] > 1:
            self.notify_once("This source cannot be seeded: check that all hosts see one order.")
        self.is_in_process, self._capture = True, None
        self._notices.discard(self.plan.reason)
        self._set_plan(serial_plan(Refusal(why, fix, file, line), self.source))

    def capture(self, is_rewound: bool = True) -> Capture | None:
        """Returns the source as it is now; None if it must stay in this process.

        Args:
            is_rewound: Whether to leave out what an iterator has changed since its beginning.
        """
        if self.hidden and not self.is_in_process:
            self.stay_in_process(self.hidden.why, self.hidden.fix)
        if self.is_in_process or (self._is_unchanged and self._capture):
            return self._capture
        try:
            with self.rewound() if is_rewound else self.mirrors.lock:
                self._capture = snapshot.capture(self.source, self.options.is_local, self._capture)
        except Uncopyable as error:
            self.stay_in_process(error.why, error.fix or _CREATE_IT_THERE)
        return self._capture

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Has the source read only once, during steps in which none of the user's code runs."""
        self._is_unchanged, self._capture = True, None
        try:
            yield
        finally:
            self._is_unchanged = False

    def rewound(self) -> contextlib.AbstractContextManager[None]:
        """Gives the user's objects, for a moment, the state that an epoch starts from."""
        if self.carries_state:
            self.mirrors.origin = Origin()
        return self.mirrors.rewound()

    @property
    def random_generators(self) -> list[Any]:
        """Those that the source holds, if it runs in workers."""
        return self._capture.walk.random_generators if self._capture else []

    @property
    def may_keep_new_generators(self) -> bool:
        """Whether the source may make a random generator on first use, for later epochs too."""
        walk = self._capture and self._capture.walk
        if not walk or walk.names.isdisjoint(("Random", "RandomState", "default_rng")):
            return False
        is_lazy = any(isinstance(value, functools.cached_property) for value in walk.objects)
        return is_lazy or any(names_in(code).stored for code in walk.codes)

    def distrust_generators(self) -> None:
        """Has the source's generators give new draws, since an earlier loader has used them."""
        self._first_run_of |= dict.fromkeys(map(seeding.digest_of, self.random_generators), (0,))

    def start_run(self, epoch: int, seeds: Seeds, span: Span) -> Run:
        """Returns a run of the source as it is now, from the start of an epoch or from `span`."""
        setting_values.per_thread()  # A thread of ours cannot read the main thread's.
        run = Run(epoch, seeds, span, self.progress)
        run.capture = self.capture(is_rewound=not span.first)
        if run.capture is None:
            self.move_here(run)
            return run
        is_rewound = not span.first and bool(self.mirrors.origin)
        run.mirror = Mirror(run.capture, self.mirrors, is_rewound)
        self.mirrors.expect_looks_to_take(time.monotonic() - run.began_at)
        with self.mirrors.rewound() if is_rewound else self.mirrors.lock:
            for generator in run.capture.walk.random_generators:
                self._first_run_of.setdefault(seeding.digest_of(generator), run.place)
        run.stale = frozenset(state for state, at in self._first_run_of.items() if at < run.place)
        return run

    def move_here(self, run: Run) -> None:
        """Makes a run that of the user's own objects, from its start."""
        if run.mirror:
            run.mirror.undo()
        run.capture = run.mirror = None
        if self.source.is_iterator:
            run.backlog = Backlog(keeps_iterator=self.source.kind == "generator")

    def end_run(self, run: Run, end: End | None) -> None:
        """Learns from a run whose last element has been delivered."""
        self._is_proven = run.is_clean
        if run.capture and end and self._rewinds is None:
            self._rewinds = end.rewinds

    def job_for(self, run: Run) -> LeaderJob | InProcessJob:
        if run.capture is None:
            return self.in_process_job(run)
        share, rewrite, reuse = self.options.share, self._rewrite, self._reuse
        jumps = share[1] > 1 and rewrite is not None and rewrite.one_per_iteration
        is_proven = jumps or self._is_proven
        limits = Limits(share=share, may_jump=jumps, is_proven=is_proven, scratch=self.scratch)
        if (size := self.options.batch_size) and not run.lead % size:
            limits = replace(limits, batch_size=size)
        return LeaderJob(
            run.capture.snapshot,
            seeding.mix(run.seeds.shared, *run.place),
            rewrite,
            run.stale,
            tuple(run.edits.values()),
            limits,
            self.carries_state,
            run.capture.may_tidy_up,
            reuse=reuse.settings(run.capture.walk, rewrite) if reuse else None,
            tracks_scratch=self.scratch == "tracked",
            is_later_epoch=any(run.place),
            held_key=seeding.mix(run.seeds.held, *run.place),
            span=run.span,
        )

    def in_process_job(self, run: Run) -> InProcessJob:
        threads, limits = self.pools.thread_executor.threads, Limits(share=self.options.share)
        start = functools.partial(self._open, run.span)
        if run.backlog:
            # On demand, only the first batches can be read and then not delivered.
            first = run.lead + (PAST_A_PEEK + 1) * (self.options.batch_size or 1)
            start = functools.partial(
                run.backlog.elements, start, first if self.is_on_demand else None
            )
        return InProcessJob(start, self.pools.lock, lambda: len(threads) > 1, limits)

    def _open(self, span: Span) -> Iterator[Any]:
        if self.source.kind != "callable":
            return self.source.open(span=span)
        self.source, items = self.source.settled()
        return items
