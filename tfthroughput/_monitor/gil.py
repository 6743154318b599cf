"""Finds the time that a Python source takes from the training thread by holding the GIL.

While another thread runs Python, each return to Python costs the training thread up to the
interpreter's switch interval, 5 ms. That looks like compute or like a slow callback, and it is
the source's doing. A few steps are run with a short interval, and the difference is data wait.
"""

import dataclasses
import statistics
import sys
import threading
from collections import deque
from collections.abc import Sequence

from tfthroughput._diagnosis.measurements import Times

_SHORT_S = 0.00005
_LEAST_EXCESS_S = 0.001
# Even when hurried, taking the GIL means waking two threads: about 0.3 ms, against the usual 5.
_LEFT_WHEN_HURRIED = 0.06
_PARTS = ("compute_s", "callback_s", "overhead_s")


class Hurry:
    """A claim on a short switch interval. The old one returns when the last claim is dropped."""

    _lock = threading.Lock()
    _claims = 0
    _usual = _short = 0.0

    def __init__(self) -> None:
        self.held = False

    def hold(self, wanted: bool) -> None:
        if wanted == self.held:
            return
        with Hurry._lock:
            if wanted == self.held:
                return
            self.held = wanted
            Hurry._claims += 1 if wanted else -1
            if wanted and Hurry._claims == 1:
                Hurry._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(_SHORT_S, Hurry._usual))
                Hurry._short = sys.getswitchinterval()
            elif not Hurry._claims and sys.getswitchinterval() == Hurry._short:
                # Python rounds down to a microsecond.
                sys.setswitchinterval(Hurry._usual + 1e-7)


def _undisturbed(hurried_s: Sequence[float]) -> float:
    """A hurried step still shares the GIL a little, so the quicker ones are nearer the truth."""
    quick_s = sorted(hurried_s)[len(hurried_s) // 4]
    return max(quick_s, statistics.median_low(hurried_s) - _LEAST_EXCESS_S)


class Contention:
    """Compares hurried steps with the steps before them."""

    def __init__(self) -> None:
        self._usual: deque[Times] = deque(maxlen=9)
        self._pairs: deque[tuple[list[float], list[float]]] = deque(maxlen=9)
        self._clean: list[float] = []
        self._excess: list[float] = []

    @property
    def found(self) -> bool:
        return bool(self._excess)

    def add(self, step: Times, *, hurried: bool, gil_is_held: bool) -> None:
        if not hurried:
            self._usual.append(step)
            return
        if self._usual:
            usual = [statistics.median(getattr(s, part) for s in self._usual) for part in _PARTS]
            self._pairs.append(([getattr(step, part) for part in _PARTS], usual))
            self._usual.clear()
        self._excess = []
        if not gil_is_held or len(self._pairs) < 2:
            return
        hurried_s, usual_s = (zip(*steps, strict=True) for steps in zip(*self._pairs, strict=True))
        quick_s = list(map(_undisturbed, hurried_s))
        excess = [statistics.median(u) - q for u, q in zip(usual_s, quick_s, strict=True)]
        self._clean = [
            max(q / 2, q - _LEFT_WHEN_HURRIED * max(0.0, e))
            for q, e in zip(quick_s, excess, strict=True)
        ]
        slower = [sum(usual) - sum(quick_s) > _LEAST_EXCESS_S for _, usual in self._pairs]
        if sum(slower) >= 2 / 3 * len(slower):
            self._excess = excess

    def corrected(self, step: Times) -> Times:
        if not self._excess or not step.calls:
            return step
        kept = {
            # The cap leaves a step that is slow for its own reasons, such as a checkpoint, slow.
            part: (spent := getattr(step, part)) - max(0.0, min(spent - clean, 3 * excess))
            for part, clean, excess in zip(_PARTS, self._clean, self._excess, strict=True)
        }
        return dataclasses.replace(step, wait_s=step.total_s - sum(kept.values()), **kept)
