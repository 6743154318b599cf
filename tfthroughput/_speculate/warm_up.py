"""Times the iterations that the leader runs itself, to tell whether workers would pay."""

from dataclasses import dataclass
from typing import Any, Literal

from tfthroughput._core.shared_memory import aligned

CHECKED_ITERATIONS, LIGHT_ITERATIONS = 3, 32
_HANDOVER_S = 0.0004  # What a worker's iteration costs the leader, apart from the checks.

Verdict = Literal["wait", "workers", "light", "checks cost too much", "mostly in order"]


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

    def add(self, payload_s: float, cpu_s: float, outputs: list[Any]) -> None:
        self.count += 1
        if self.count == 2:  # The first also warms caches.
            self.payload_s = self.cpu_s = 0.0
        self.payload_s += payload_s
        self.cpu_s += cpu_s
        if self.count <= CHECKED_ITERATIONS:
            self.result_bytes = max(self.result_bytes, _size_of(outputs))

    @property
    def cpu_share(self) -> float | None:
        return self.cpu_s / self.payload_s if self.payload_s else None

    def verdict(self) -> Verdict:
        mean_s, is_sure = self.payload_s / max(1, self.count - 1), self.count >= LIGHT_ITERATIONS
        if self.count < 2 and self.payload_s < 0.1:
            return "wait"
        if mean_s < 5 * _HANDOVER_S and self.count < LIGHT_ITERATIONS // 2:
            return "wait"  # One cold iteration can make a trivial source look worth handing out.
        if mean_s < 1.5 * self.check_s + _HANDOVER_S:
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
