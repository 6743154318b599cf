"""What every job over a copy of the source shares: how a worker process loads that copy."""

import builtins
import functools
import gc
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tfthroughput._core import opaque, seeding, streams
from tfthroughput._exec.channel import Channel, Job
from tfthroughput._exec.messages import Acts, Ready
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.text import CodeKey, key_of, patched
from tfthroughput._speculate import removals
from tfthroughput._speculate.runtime import runtime
from tfthroughput._speculate.steering import TimedEdit
from tfthroughput._state import (
    handles,
    large,
    loops,
    memos,
    outside,
    pipes,
    scratch,
    settings,
    snapshot,
    tables,
    watched,
)
from tfthroughput._state.process import is_of_process, label_of, settings_among, text_of
from tfthroughput._state.snapshot import Loaded, Snapshot
from tfthroughput._state.span import Span
from tfthroughput._state.walk import Walk

if TYPE_CHECKING:
    from tfthroughput._reuse.runtime import Settings

_DAY_AND_MORE_S = 90_061
_LOOPS = {f: f.__code__ for f in vars(loops).values() if inspect.isfunction(f)}
# The fork server imports these, so that no worker has to.
JOB_MODULES = dict.fromkeys(
    f"{__package__}.{name}" for name in ("leader", "worker", "shards", "mapping", "start_check")
)


class SideEffects:
    """Keeps code that another process runs too from printing or acting on the world again.

    Attributes:
        repeats: What this process repeats: `"cursor"`, `"all"` or nothing.
        actions: What that code has tried to do, or what the leader's cursor has done.
        only_reads: Whether the source's code shows no write to a database.
        has_acted: Whether any of the source's code may have, so that no task may be done twice.
        channel: That of a job whose code may act. It is told first.
        is_muted: Whether to drop all that the source prints or logs.
    """

    def __init__(self) -> None:
        self.repeats = ""
        self.actions: list[str] = []
        self.only_reads = self.has_acted = self.is_muted = False
        self.channel: Channel | None = None
        self._thread = threading.get_ident()

    def is_watched(self) -> bool:
        return threading.get_ident() == self._thread and (
            self.repeats == "all" or runtime.is_in_cursor()
        )

    def is_repeat(self) -> bool:
        return self.is_muted or self.repeats == "all" or (bool(self.repeats) and self.is_watched())

    def matters(self, action: str) -> bool:
        if action == "opens a database" and self.only_reads:
            return False
        return self.is_watched() or not (self.has_acted or action == "starts a thread")

    def note_acted(self) -> None:
        had_acted, self.has_acted = self.has_acted, True
        if self.channel and not had_acted:
            self.channel.send(Acts())

    def channel_to_ask(self) -> Channel | None:
        """Returns None if the running code may not act in any case."""
        return None if self.repeats and self.is_watched() else self.channel

    def on_action(self, action: str) -> None:
        self.note_acted()
        if not self.is_watched():
            return
        self.actions[:] = [action]
        if self.repeats:
            raise PermissionError(f"its cursor {action}, which every worker would do again")


@functools.cache
def side_effects() -> SideEffects:
    """Prepares this worker process, once, to run sources."""
    effects = SideEffects()
    builtins._tft = runtime  # type: ignore[attr-defined]
    large.digests = large.Digests()
    seeding.control_entropy(runtime.note_seed, runtime.note_restore)
    if hasattr(os, "register_at_fork"):  # A process that the source forks has no channel.
        os.register_at_fork(after_in_child=lambda: setattr(effects, "channel", None))
    removals.watch(effects.channel_to_ask)  # First, since a removal that waits is not yet an act.
    outside.watch_actions(effects.matters, effects.on_action)
    outside.keep_offsets_readable(effects.is_watched)
    outside.silence(effects.is_repeat)
    pipes.refuse_pipes()
    return effects


def _vary_noise(variant: int) -> None:
    """Gives this process other clocks, and other contents in `np.empty`, than another variant's.

    Two new processes may otherwise agree on these by chance, and have them taken for state.
    """

    def slowed(clock: Callable[[], float]) -> Callable[[], float]:
        start = clock()
        return lambda: start + variant * _DAY_AND_MORE_S + (clock() - start) / (1 + variant)

    def filling(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def made(*args: Any, **kwargs: Any) -> Any:
            array = make(*args, **kwargs)
            if type(array) is np.ndarray and array.dtype.kind in "biufc":
                array.fill(variant % 2 if array.dtype == bool else variant)
            return array

        return made

    np.empty, np.empty_like = filling(np.empty), filling(np.empty_like)  # type: ignore[misc]
    for name in ("time", "monotonic", "perf_counter", "process_time"):
        setattr(time, name, slowed(getattr(time, name)))


@dataclass(frozen=True)
class SourceJob(Job):
    """One epoch of a copy of the source.

    Attributes:
        key: Seeds the shared random streams.
        rewrite: The split loop, if there is one.
        stale: States of the source's own random generators that an earlier epoch started from.
        is_later_epoch: Whether the source's own random generators may have served an earlier one.
        held_key: Gives those generators new draws.
        span: The indices to read, if the source has an index.
        reuse: What the `reuse` option needs, if it is on.
        tracks_scratch: Whether to tell scratch attributes from lasting state, which takes time.
        edits: What the user has changed in the source since the epoch began.
        variant: Above 0 for a replay in a process that is ended afterwards. It tells those apart.
    """

    snapshot: Snapshot
    key: int
    rewrite: Rewrite | None = None
    stale: frozenset[bytes] = frozenset()
    reuse: "Settings | None" = field(default=None, kw_only=True)
    edits: tuple[TimedEdit, ...] = ()
    tracks_scratch: bool = field(default=False, kw_only=True)
    is_later_epoch: bool = field(default=False, kw_only=True)
    held_key: int = field(default=0, kw_only=True)
    span: Span | None = field(default=None, kw_only=True)
    variant: int = field(default=0, kw_only=True)
    repeats: ClassVar[str] = ""
    seeds_the_unseeded: ClassVar[bool] = True

    @property
    def patches(self) -> dict[CodeKey, CodeType]:
        if self.reuse:
            return dict(self.reuse.patches)
        return self.rewrite.patches if self.rewrite else {}

    @property
    def modules(self) -> Mapping[str, str | None]:
        of_reuse = {type(self.reuse).__module__: None} if self.reuse else {}
        return JOB_MODULES | of_reuse | self.snapshot.modules

    @property
    def shared_load(self) -> tuple[int, Callable[[], None]] | None:
        found = self.snapshot.tables
        if found is None or found.has_classes:
            return None
        return found.serial, functools.partial(found.hold, tables.alive())

    @property
    def strings(self) -> frozenset[str]:
        return self.snapshot.strings

    def load(self, channel: Channel) -> tuple[Loaded, Walk]:
        """Makes the copy, with the rewritten code in place and every random stream seeded."""
        effects = side_effects()
        effects.repeats, effects.actions, effects.channel = "", [], None
        runtime.reset()
        scratch.stop()
        watched.Watched.on_read = None
        gc.collect()  # The last copy may hold what a process can open only once.
        outside.tracks_offsets = self.tracks_scratch
        seeding.seed_all(self.key)  # Some objects seed themselves as they are unpickled.
        if self.variant:
            _vary_noise(self.variant)
        if self.reuse:
            self.reuse.install(seeding.shared_digest)
        patches = self.patches
        for function, code in _LOOPS.items():
            function.__code__ = patched(code, patches)
        loaded = snapshot.load(self.snapshot, patches)
        own = settings_among(loaded.slots)
        runtime.of_process = own | {label_of(s): s for s in loaded.slots if is_of_process(s)}
        channel.definitions = loaded.definitions
        opaque.inherit(loaded.definitions)
        walk = Walk(loaded.source.roots, depth="outline", names=["num_batches"])
        memos.held = walk.random_generators
        unseeded = self.snapshot.unseeded if self.seeds_the_unseeded else ()
        streams.epoch_keys.clear()
        for generator in walk.random_generators:
            if (state := seeding.digest_of(generator)) in unseeded:
                seeding.reseed(generator, seeding.mix(self.key, "unseeded", unseeded.index(state)))
            if self.is_later_epoch:
                streams.epoch_keys[id(generator)] = (self.held_key,)
        stale = [g for g in walk.random_generators if seeding.digest_of(g) in self.stale]
        libraries = seeding.import_self_seeding(walk.libraries)
        seeding.seed_all(self.key, stale, libraries, self.held_key)

        def seed_libraries(number: int) -> None:
            runtime.seed_libraries(lambda: seeding.mix(self.key, number))

        runtime.libraries = libraries
        has_cursor = not (self.rewrite and self.rewrite.allows_chunks)
        runtime.after_iteration = seed_libraries if libraries and has_cursor else None
        if self.reuse:
            changed = settings.changed(walk.libraries)
            self.reuse.depend_on(changed, lambda: {label: text_of(own[label]) for label in own})
        channel.send(Ready())
        channel.forward_logs(effects.is_repeat)
        effects.repeats, effects.is_muted = self.repeats, bool(self.variant)
        is_replay = self.repeats == "all" or self.variant
        effects.has_acted, effects.channel = False, None if is_replay else channel
        if not outside.UNSEEN_ACTIONS.isdisjoint(walk.names):
            effects.note_acted()
        effects.only_reads = not handles.writes_sql(walk.names, walk.strings)
        return loaded, walk

    def elements(self, loaded: Loaded) -> Iterator[Any]:
        """Starts the epoch on the copy."""
        host = self.rewrite and key_of(patched(self.rewrite.host[1], self.patches))
        items = loaded.source.open(host == key_of(loops.by_iteration.__code__), self.span)
        runtime.is_top = inspect.isgenerator(items) and key_of(items.gi_code) == host
        return items
