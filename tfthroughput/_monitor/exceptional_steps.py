"""Keeps a slow first epoch and a single long stall from passing for a run's usual steps."""

from collections import Counter
from dataclasses import replace

from tfthroughput._diagnosis.measurements import Measurements, Stall, Times
from tfthroughput._monitor.step_statistics import Step

_LEAST_STALL_S = 2.0
_STALL_STEPS = 20  # A stall lasts as long as this many usual steps, or more.
_LEAST_STEPS, _ENOUGH_STEPS = 5, 100
_FIRST_WAIT_SHARE, _FIRST_WAIT_S, _FIRST_WAIT_RATIO = 0.2, 0.25, 4


class ExceptionalSteps:
    def __init__(self) -> None:
        self._later = Times()
        self._later_callbacks_s: Counter[str] = Counter()
        self._longest = Stall(0, 0.0, is_wait=True)

    def add(self, step: Step, *, is_first: bool, in_first_epoch: bool) -> None:
        times = step.times
        if not in_first_epoch:
            self._later += times
            self._later_callbacks_s.update(step.callbacks_s)
        overhead_s = 0.0 if is_first else times.overhead_s  # Setting up is warm-up.
        if (seconds := max(times.wait_s, overhead_s)) > self._longest.seconds:
            self._longest = Stall(step.number, seconds, times.wait_s >= overhead_s)

    def _stall(self, run: Measurements) -> Stall | None:
        stall, times = self._longest, run.times
        part_s = times.wait_s if stall.is_wait else times.overhead_s
        is_measured = stall.step > run.steps - times.steps and part_s >= stall.seconds
        rest_s = times.total_s - stall.seconds * is_measured
        if times.steps < _LEAST_STEPS or not (is_measured or stall.is_wait):
            return None
        least_s = max(_LEAST_STALL_S, rest_s / 2, _STALL_STEPS * times.per_step(rest_s))
        is_alone = not is_measured or stall.seconds > 0.6 * part_s
        return stall if stall.seconds >= least_s and is_alone else None

    def _first_epoch(self, run: Measurements) -> Times | None:
        later = self._later
        first = run.times - later
        if first.steps < 1 or later.steps < max(_LEAST_STEPS, min(first.steps, _ENOUGH_STEPS)):
            return None
        waited = first.wait_s >= max(_FIRST_WAIT_S, _FIRST_WAIT_SHARE * first.total_s)
        is_unlike = first.per_step(first.wait_s) >= _FIRST_WAIT_RATIO * later.per_step(later.wait_s)
        return first if waited and is_unlike and run.compiles.count <= 2 else None

    def set_apart(self, run: Measurements) -> Measurements:
        """`run`, with what is exceptional named, and out of its figures unless it is data wait."""
        stall = self._stall(run)
        if stall and not stall.is_wait:
            times = replace(run.times, overhead_s=run.times.overhead_s - stall.seconds)
            return replace(run, stall=stall, times=times)
        if not stall and (first := self._first_epoch(run)):
            return replace(
                run,
                times=self._later,
                callbacks_s=dict(self._later_callbacks_s),
                warmup_s=run.warmup_s + first.total_s,
                slow_first_epoch=first,
            )
        return replace(run, stall=stall)
