"""Follows the steps of a miss or a spot check, and stores their result.

A result is stored only if no step up to its cut drew or had an effect, its inputs are as they were,
its files have settled, and it can be restored exactly.
"""

import operator
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tfthroughput._reuse import effects
from tfthroughput._reuse.effects import Trace
from tfthroughput._reuse.site import LEAST_GAIN_S, gain_of
from tfthroughput._reuse.step_keys import StepKeys
from tfthroughput._reuse.store import Entry
from tfthroughput._reuse.values import Encoder, Unstorable
from tfthroughput._util import files
from tfthroughput._util.log import logger

if sys.platform == "linux":
    import resource

_LEAST_OWN_S, _LEAST_UNSEEN_GAIN_S = 0.002, 0.001
_SMALL_BYTES, _MOST_FILES_OF_A_SAMPLE = 4096, 3
MISMATCH = "gave another result for the same inputs"


class Recording(Trace):
    """Follows the steps of a miss or a spot check.

    Args:
        opened: The unread files among the variables.
        seen: The last step whose key has come up before.
        expected: For a spot check, the stored result of that step.

    Attributes:
        mutes: Whether sites in the functions that these steps call are left out, because this
            recording will cover them.
    """

    def __init__(
        self,
        keys: StepKeys,
        opened: dict[str, files.Opened],
        start_cpu_s: float,
        seen: int | None,
        expected: Entry | None = None,
    ) -> None:
        super().__init__()
        site = keys.site
        self._context, self.site, self._keys = keys.context, site, keys
        self._seen, self._expected, self._last = seen, expected, max(keys.at)
        self._start_cpu_s, self._look_up_s = start_cpu_s, time.thread_time() - start_cpu_s
        # What follows the last step that repeats is drawn. Stop there, if that is worth it.
        self._enough = min(self._last, site.last_undrawn) if seen is None else seen
        self._target = seen if expected else site.best_cut(self._enough)
        if self._target is None:
            self._target = site.best_cut(self._last)
        self._is_wanted = seen is not None or site.admits_at_once
        self.mutes = self._target is not None and self._is_wanted
        self.seconds = self._cpu_s = self._inner_s = self._inner_cpu_s = 0.0
        self._inner_bytes, self._looped_s = 0, 0.0
        self._inner_places: dict[int, float] = {}  # With the seconds that are not yet looped.
        self._bound: set[str] = set()
        self._gains: dict[int, float] = {}
        self._best: tuple[int, Entry, int] | None = None
        self._is_first_statement = True
        effects.current.trace = self
        self._unread, self._read = dict(opened), set[str]()

    def resume(self) -> None:
        """A statement begins. What happened since the last one runs on a hit too."""
        self.obstacle, self._draws = None, self._context.draws()
        self._since = _clocks()

    def note_inner(self, seconds: float, size: int, cpu_s: float, looped_s: float = 0.0) -> None:
        """A site in a function that these steps call has found its own work worth reusing.

        Args:
            looped_s: The part of those seconds that is known to be spent in a loop.
        """
        self._inner_s += seconds
        self._inner_bytes += size
        self._inner_cpu_s += cpu_s
        if (place := _place()) in self._inner_places:
            looped_s = seconds + self._inner_places[place]
        self._looped_s += looped_s
        self._inner_places[place] = max(0.0, seconds - looped_s)

    @property
    def _is_batch(self) -> bool:
        """Whether the steps loop over samples, and not just over the objects in one."""
        has_one_samples_files = 0 < len(self.files) <= _MOST_FILES_OF_A_SAMPLE
        return self._looped_s > (self.seconds / 2 if has_one_samples_files else 0.0)

    def after(self, number: int, value: Any, variables: Callable[[], Mapping[str, Any]]) -> bool:
        """A step has ended. Returns whether the recording goes on."""
        wall_s, cpu_s, waits = map(operator.sub, _clocks(), self._since)
        self.seconds += (
            wall_s if waits else cpu_s
        )  # A turn that went to another process is no work.
        self._cpu_s += cpu_s
        site, step = self.site, self.site.chain.steps[number]
        for name in step.names & self._unread.keys() - self._bound:
            effects.note_file(*self._unread.pop(name)[:2])
            self._read.add(name)
        self._bound |= step.binds
        if self._is_batch:
            site.exclude(number)
            return self._finish(is_complete=False)
        if self._draws != self._context.draws():
            effects.refuse("a draw")
        if self.obstacle:
            logger.debug("No reuse at %s:%d: %s", site.chain.file, step.lines[0], self.obstacle)
            site.note_failure(number)
            site.gains = None
            return self._finish(is_complete=False)
        is_light = self._is_first_statement and step.ends_statement and self.seconds < LEAST_GAIN_S
        self._is_first_statement &= not step.ends_statement
        # A hit leaves the file unread, so nothing may use it later.
        is_file_in_use = self._read & step.live - self._bound
        if (self._target in (None, number) or is_light) and not is_file_in_use:
            values = variables()
            kept = {
                name: values[name] for name in sorted(self._bound & step.live) if name in values
            }
            encoder = self._encoder((value, kept))
            if is_light and encoder and encoder.data_bytes < _SMALL_BYTES and not self._expected:
                # The next statement makes a better start, with this one's results in its key.
                return self._finish(is_complete=False)
            if encoder and self._target in (None, number):
                self._consider(number, encoder)
        if number in (self._target, self._last) or (number == self._enough and self._best):
            return self._finish(is_complete=number == self._last or self._seen is None)
        self._since = _clocks()
        return True

    def _encoder(self, result: Any) -> Encoder | None:
        try:
            return Encoder(result, self._keys.objects)
        except Unstorable as error:
            logger.debug("No cut in %s: %s", self.site.chain.file, error)
            return None

    def _consider(self, number: int, encoder: Encoder) -> None:
        size = encoder.data_bytes + len(encoder.outline)
        gain = gain_of(self.seconds - self._look_up_s, encoder.data_bytes, len(encoder.outline))
        if not self._expected:
            if gain < LEAST_GAIN_S or (self._target is None and not self._beats_inner(size)):
                return
            if not (self._is_wanted or self.files or gain > _LEAST_UNSEEN_GAIN_S):
                return
        if gain > max(self._gains.values(), default=0.0) or self._expected:
            may_keep = (self._is_wanted or self.files) and self._context.store.has_room(size)
            data = b""
            if may_keep or self._expected:
                if not self._keys.still_holds(number):
                    self.site.note_failure(number)  # It has changed its inputs.
                    return
                data = encoder.tobytes()
            self._best = number, Entry(data, self.seconds, list(self.files.items())), size
        self._gains[number] = gain

    def _beats_inner(self, size: int) -> bool:
        own_s = self._cpu_s - self._inner_cpu_s
        is_better = size * 2 < self._inner_bytes or own_s > max(_LEAST_OWN_S, self._inner_s / 4)
        return is_better or not self._inner_places

    def abandon(self) -> None:
        effects.current.trace = self.outer

    def leave(self) -> None:
        """An error or a jump has left the steps."""
        self.abandon()
        self.site.note_gain(self.site.gains is not None)

    def _finish(self, is_complete: bool) -> bool:
        self.abandon()
        site = self.site
        if self._expected:
            self._compare(self._expected)
        else:
            site.note_gain(self._best is not None)
            if self._target is None and is_complete and self._gains:
                site.gains = self._gains
            elif not self._best:
                site.gains = None
            if self._best:
                self._store(*self._best)
            site.inputs = self._keys.inputs
        cpu_s = time.thread_time() - self._start_cpu_s
        site.note_cost(cpu_s - self._cpu_s)
        if self.outer and (self._best or self._inner_places):
            own = None
            if self._best:  # A result that was not kept is no rival to the caller's.
                entry = self._best[1]
                own = entry.seconds, len(entry.value) or sys.maxsize
            self.outer.note_inner(*own or (self._inner_s, self._inner_bytes), cpu_s, self._looped_s)
        return False

    def _store(self, cut: int, entry: Entry, size: int) -> None:
        site, keys, counts = self.site, self._keys, self.site.counter.counts
        if self._seen is None:
            site.note_files(path for path, _ in entry.files)
        is_admitted = site.admits_at_once or (self._seen is not None and self._seen >= cut)
        is_stored = is_admitted and all(
            files.is_settled(stamp) and stamp not in self._context.mapped
            for _, stamp in entry.files
        )
        # Keys just before inputs that vary show, next time, how far the work repeats.
        pairs = enumerate(zip(keys.inputs[1:], site.inputs[1:], strict=False), site.first)
        seen = [keys.at[step] for step, (new, old) in pairs if new != old and step < cut]
        if is_stored and entry.value:
            has_fitted = self._context.store.put(site.chain.name, seen, keys.at[cut], entry)
        else:
            has_fitted = not is_stored
            self._context.store.put(site.chain.name, [*seen, keys.at[cut]], b"", None)
        site.describe(cut, entry.seconds, size)
        if not is_admitted:
            counts.first_sights += 1
        elif counts.hits or counts.checks:
            counts.misses += 1
        else:
            counts.first_misses += 1
        counts.refused += not has_fitted
        site.counter.publish()

    def _compare(self, expected: Entry) -> None:
        site, counts = self.site, self.site.counter.counts
        assert self._target is not None
        site.describe(self._target, expected.seconds, len(expected.value))
        counts.misses += 1
        counts.checks += 1
        # An obstacle proves nothing: it may be another thread's draw, or a passing error.
        differs = self._best[1].value != expected.value if self._best else not self.obstacle
        if differs and files.are_unchanged(expected.files):
            counts.problem = MISMATCH
            site.turn_off()
            self._context.store.distrust(site.chain.name)
        elif self._best and self._gains[self._target] < LEAST_GAIN_S:
            # Only an import or a busy machine had made this sample look costly.
            counts.checks -= 1
            counts.misses -= 1
            site.note_false_gain()
            self._context.store.forget(self._keys.at[self._target])
        site.counter.publish()


def _clocks() -> tuple[float, float, float]:
    """Returns the time, this thread's CPU time, and a number that grows if the thread waits."""
    if sys.platform != "linux":
        return time.perf_counter(), time.thread_time(), time.perf_counter()
    waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return time.perf_counter(), time.thread_time(), waits


def _place() -> int:
    """Tells apart the calls through which the user's code has come here."""
    frame: Any = sys._getframe()
    calls = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(__package__):
            calls.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(calls))
