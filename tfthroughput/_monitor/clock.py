"""Books each moment of the training thread to data wait, compute, overhead or a callback."""

import ctypes
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

# Any other phase is the name of a callback, and no class can have these names.
WAIT, COMPUTE, OVERHEAD = "<wait>", "<compute>", "<overhead>"

# A result that can be read as quickly as this was already there.
_READY_S = 0.0005

if sys.platform == "win32":
    # `PyDLL` keeps the GIL, so no other thread runs between this clock and the next one read.
    _read_file_time = ctypes.PyDLL("kernel32").GetSystemTimePreciseAsFileTime
    _read_file_time.restype = None
    _FILE_TIME_OF_1970 = 116_444_736_000_000_000

    def wall_time() -> float:
        """The clock of `tf.timestamp`. Here `time.time` ticks every 15.6 ms, up to Python 3.12."""
        ticks = ctypes.c_uint64()
        _read_file_time(ctypes.byref(ticks))
        return (ticks.value - _FILE_TIME_OF_1970) / 1e7

else:

    def wall_time() -> float:
        """The clock of `tf.timestamp`."""
        return time.clock_gettime(time.CLOCK_REALTIME)


class StepClock:
    """A chess clock with a button for each phase.

    A device that runs ahead of Python is still working while the next batch is fetched, and that
    time is not lost. Waiting for it at every step would end the overlap, so it is timed now and
    then (`device_timed`). In between, the clock works out when it will be free, and books all
    the time until then to compute.

    Attributes:
        since: When the present phase began.
    """

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.now = now
        self.phase = OVERHEAD
        self.since = now()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._timings: deque[tuple[float, float]] = deque(maxlen=5)
        self._work_s = self._lag_s = 0.0
        self._free_at = 0.0
        self._held_up = False

    @property
    def runs_ahead(self) -> bool:
        """Whether the model's call returns before its work is done."""
        return self._lag_s > _READY_S

    @property
    def busy_until(self) -> float:
        """When the device will have finished the work that it has been given."""
        return 0.0 if self._held_up else self._free_at

    def switch(self, phase: str) -> float:
        """Begins `phase`, and returns the seconds that were booked to the last one."""
        at = self.now()
        elapsed = at - self.since
        if self._free_at > self.since and self.phase != COMPUTE:
            overlap = min(elapsed, self._free_at - self.since)
            elapsed -= overlap
            if not self._held_up:
                self._spent[COMPUTE] += overlap
        self._spent[self.phase] += elapsed
        self.phase, self.since = phase, at
        return elapsed

    def fetched(self, phase: str, floor_s: float) -> None:
        """Ends a wait. Its first `floor_s` is what any fetch costs, and is overhead."""
        fixed = min(floor_s if self.phase == WAIT else 0.0, self.switch(phase))
        self._spent[WAIT] -= fixed
        self._spent[OVERHEAD] += fixed

    def rebook(self, lost_s: float) -> None:
        """Of this step's wait only `lost_s` was lost. The device worked through the rest."""
        overlap = max(0.0, self._spent[WAIT] - lost_s)
        self._spent[WAIT] -= overlap
        self._spent[COMPUTE] += overlap

    def dispatched(self) -> None:
        """The model's call has returned, and nothing has waited for its result."""
        if self.runs_ahead:
            queued = 0.0 if self._held_up else self._free_at + self._work_s
            self._free_at, self._held_up = max(queued, self.now() + self._lag_s), False

    def device_idle(self) -> None:
        self._free_at = 0.0

    def device_timed(self, call_s: float, lag_s: float) -> None:
        """On an idle device, a call took `call_s` and its result came `lag_s` later: just now."""
        self._timings.append((call_s + lag_s, lag_s))
        self._work_s = statistics.median_low(work for work, _ in self._timings)
        self._lag_s = statistics.median_low(lag for _, lag in self._timings)
        # Had we not waited, what comes next would have overlapped the lag. Losing that is the
        # monitor's doing, so it is booked nowhere.
        self._free_at, self._held_up = (self.now() + lag_s if self.runs_ahead else 0.0), True

    def spent(self, phase: str) -> float:
        return self._spent[phase]

    def take(self) -> dict[str, float]:
        """The seconds by phase since the last call."""
        self.switch(self.phase)
        spent, self._spent = self._spent, defaultdict(float)
        return spent

    def take_overhead(self) -> float:
        self.switch(self.phase)
        return self._spent.pop(OVERHEAD, 0.0)

    def resume(self) -> None:
        """Goes on after a time that belongs to no step."""
        self.phase, self.since, self._free_at = OVERHEAD, self.now(), 0.0


def time_lost(start: float, end: float, fetches: Sequence[tuple[float, float]]) -> float:
    """How long the model stood idle in a call that fetched batches while it computed others.

    A fetch's own length says little, because it overlaps the step before it. But no step starts
    before its batch has arrived, so the steps from any batch onwards fit between that arrival and
    the end. The tightest such fit is the length of a step, and the rest of the call was lost.
    """
    count = len(fetches)
    step_s = min((end - arrival) / (count - n) for n, (_, arrival) in enumerate(fetches))
    fetching_s = sum(arrival - asked for asked, arrival in fetches)
    return max(0.0, min(end - start - count * max(0.0, step_s), fetching_s))
