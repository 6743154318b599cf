"""Times the iterations that the leader runs itself, to tell whether workers would pay."""

import statistics
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from tfthroughput._core.shared_memory import aligned
from tfthroughput._exec.activity_sampler import queued_s
from tfthroughput._speculate import chunks

CHECKED_ITERATIONS, LIGHT_ITERATIONS = 3, 32
_PLAINLY_SLOW_S = 0.015
_REVIEW_S, _FEWEST_REVIEWED = 0.3, 12
_HANDOVER_S = 0.0004  # What a worker's iteration costs the leader, apart from the checks.
_IN_CHUNK_S = 0.0001  # What an iteration costs all processes, however many share its task.

Verdict = Literal["wait", "workers", "light", "checks cost too much", "mostly in order"]


def clocks(count: int) -> tuple[float, float]:
    """The time and the CPU time. For the first iterations, queueing for a core does not count."""
    queued = queued_s(threading.get_native_id()) if count <= 4 * LIGHT_ITERATIONS else 0.0
    return time.perf_counter() - queued, time.process_time()


@dataclass
class WarmUp:
    """What those iterations have shown. The first is left out once there is a second.

    Attributes:
        other_s: The time between them, which only the leader can spend.
        check_s: The quickest that the state has been fingerprinted.
        result_bytes: The room that the largest of the first results took.
    """

    count: int = 0
    payload_s: float = 0.0
    cpu_s: float = 0.0
    other_s: float = 0.0
    check_s: float = float("inf")
    result_bytes: int = 0
    _longest_s: float = 0.0
    _accepted: list[tuple[float, float, float]] = field(default_factory=list)

    def add(self, payload_s: float, cpu_s: float, outputs: list[Any]) -> None:
        self.count += 1
        if self.count == 2:  # The first also warms caches.
            self.payload_s = self.cpu_s = self._longest_s = 0.0
        self._longest_s = max(self._longest_s, payload_s)
        self.payload_s += payload_s
        self.cpu_s += cpu_s
        if self.count <= CHECKED_ITERATIONS:
            self.result_bytes = max(self.result_bytes, _size_of(outputs))

    def review(self, worker_s: float, checks_s: float, cursor_s: float, workers: int) -> Verdict:
        """Tells whether workers still pay. The first iterations were cold, and hid the cursor.

        Args:
            worker_s: A worker's time for an iteration.
            checks_s: The CPU time that accepting it took here.
            cursor_s: That of the part of it that every process runs.
        """
        self._accepted.append((worker_s, checks_s, cursor_s))
        count, workers_s = len(self._accepted), [times[0] for times in self._accepted]
        usual_s = sum(workers_s) - max(workers_s)
        is_long = count >= _FEWEST_REVIEWED and usual_s > _REVIEW_S
        if count < 2 * LIGHT_ITERATIONS and not is_long:
            return "workers"
        times, self._accepted = list(zip(*self._accepted, strict=True)), []
        alone_s, cursor_s = usual_s / (count - 1), statistics.median(times[2])
        own_s = _HANDOVER_S + statistics.median(times[1])
        # A worker's checks cost as much again, and there are about as many workers as cores.
        workers = max(2, workers)
        cpu_s = alone_s * min(1.0, self.cpu_share or 0.0) + 2 * own_s + workers * cursor_s
        if alone_s >= max(own_s + cursor_s, cpu_s / workers):
            return "workers"
        return "mostly in order" if cursor_s > 10 * _HANDOVER_S else "light"

    @property
    def cpu_share(self) -> float | None:
        return self.cpu_s / self.payload_s if self.payload_s else None

    def verdict(self, most_at_once: int = 1) -> Verdict:
        """Tells whether workers would pay, if a task may hold up to that many iterations."""
        mean_s, is_sure = self.payload_s / max(1, self.count - 1), self.count >= LIGHT_ITERATIONS
        if self.count > 2:  # The longest may have been a wait for a core.
            mean_s = min(mean_s, 2 * (self.payload_s - self._longest_s) / (self.count - 2))
        if self.count < 2 and self.payload_s < 0.1:
            return "wait"
        if self.count == 2 and mean_s < _PLAINLY_SLOW_S:
            return "wait"
        if mean_s < 5 * _HANDOVER_S and self.count < LIGHT_ITERATIONS // 2:
            return "wait"  # One cold iteration can make a trivial source look worth handing out.
        at_once = min(most_at_once, chunks.size_for(mean_s, self.result_bytes))
        if mean_s < max(_IN_CHUNK_S, (1.5 * self.check_s + _HANDOVER_S) / at_once):
            if not is_sure:
                return "wait"
            return "checks cost too much" if mean_s > 10 * _HANDOVER_S else "light"
        if self.payload_s < self.other_s / 2:
            return "mostly in order" if is_sure else "wait"
        return "workers"


def _size_of(values: list[Any], depth: int = 4) -> int:
    """The room that the arrays among `values` take."""
    return sum(
        _size_of(list(value.values() if isinstance(value, dict) else value), depth - 1)
        if isinstance(value, list | tuple | dict) and depth
        else aligned(getattr(value, "nbytes", 0))
        for value in values
    )
