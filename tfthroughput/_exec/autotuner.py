"""How many workers to run. The data never depends on it."""

import math
import time

import psutil

from tfthroughput._core.shared_memory import spare_descriptors
from tfthroughput._core.stage import StageStats
from tfthroughput._util.machine import free_memory_bytes

_FIRST_FOR_IO, MOST_FOR_IO = 4, 32
_GROW_S, _SHRINK_S = 0.4, 5.0
_BASE_BYTES = 30 << 20


def affordable(free_bytes: int, worker_bytes: int) -> int:
    """How many more workers fit in most of the free memory."""
    return int(0.7 * free_bytes // (worker_bytes + _BASE_BYTES))


def wanted(count: int, cores: int, busy: float, cpu: float, starved: float, idle_cpu: float) -> int:
    """The worker count that a stretch of measurements calls for.

    Args:
        count: Workers now.
        cores: Cores that they may use.
        busy: Workers that were in the user's code, on average.
        cpu: Cores that they used.
        starved: The share of the time that the consumer waited.
        idle_cpu: The share of the machine's CPU time that nothing used.
    """
    if starved > 0.1 and busy > 0.7 * count:
        if count < cores:
            return min(cores, 2 * count)
        # They wait for I/O: plainly so, or at least while there is CPU to spare.
        if cpu < 0.5 * cores and (cpu < 0.2 * busy or idle_cpu > 0.25):
            room = 0.75 * cores / max(cpu, 0.01)
            return max(count, min(max(cores, MOST_FOR_IO), int(count * min(room, 4))))
    if starved < 0.02 and busy < 0.4 * count:
        return max(1, math.ceil(1.5 * busy))
    return count


class Autotuner:
    """The worker count of one stage, kept from epoch to epoch. `requested=None` adapts."""

    def __init__(self, requested: int | None, stats: StageStats) -> None:
        self._requested, self._stats = requested, stats
        self.count = 0
        self.waited_s = 0.0
        self._cores = 1

    def begin(self, cores: int, result_bytes: int = 0, cpu_share: float | None = None) -> None:
        self._cores, self._result_bytes = cores, result_bytes
        if not self.count:
            is_io = cpu_share is not None and cpu_share < 0.1
            self._grow_to(self._requested or (max(cores, _FIRST_FOR_IO) if is_io else cores))
        self._mark()

    def _grow_to(self, count: int) -> None:
        room = spare_descriptors() // 3
        if not self._requested:
            each = self._stats.memory_bytes + 2 * self._result_bytes
            room = min(room, affordable(free_memory_bytes(), each))
        self.count = max(1, min(count, self.count + max(0, room)))

    def _mark(self) -> None:
        stats, cpu = self._stats, psutil.cpu_times()
        self._marks = (
            time.monotonic(),
            stats.busy_s,
            stats.cpu_s,
            self.waited_s,
            cpu.idle,
            sum(cpu),
        )
        self._results = 0

    def note_kill(self) -> None:
        """A worker was killed. If they are large, memory is the likely cause: use fewer."""
        is_large = self._stats.memory_bytes * self.count > free_memory_bytes() / 2
        if is_large and not self._requested:
            self.count = max(1, self.count // 2)

    def note_result(self) -> None:
        self._results += 1
        elapsed_s = time.monotonic() - self._marks[0]
        if self._requested or elapsed_s < _GROW_S or self._results < self.count:
            return
        old, results = self._marks, self._results
        self._mark()
        _, busy, cpu, waited, idle, total = (b - a for a, b in zip(old, self._marks, strict=True))
        shares = (seconds / elapsed_s for seconds in (busy, cpu, waited))
        count = wanted(self.count, self._cores, *shares, idle / total if total else 0.0)  # type: ignore[call-arg]
        if count > self.count:
            self._grow_to(count)
        elif count < self.count and (elapsed_s < _SHRINK_S or results < 8 * self.count):
            self._marks, self._results = old, results  # Shrink only on a long, steady stretch.
        else:
            self.count = count
