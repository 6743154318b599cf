"""Keeps a slow first pass and a single long stall from passing for a run's usual steps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from tfthroughput._diagnosis.measurements import Measurements, Stall, Times
from tfthroughput._monitor.step_statistics import Step

_LEAST_STALL_S = 2.0
_STALL_STEPS = 20  # A stall lasts as long as this many usual steps, or more.
_LEAST_STEPS, _ENOUGH_STEPS = 5, 100
_FIRST_WAIT_SHARE, _FIRST_WAIT_S, _FIRST_WAIT_RATIO = 0.2, 0.25, 4
_STORED_WAIT_RATIO = 1.5  # Less will do where the cause is known.
_LEAST_WAITS = 4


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

    def _after_first_epoch(self, run: Measurements, ratio: float) -> Measurements | None:
        later = self._later
        first = run.times - later
        if later.steps < min(first.steps, _ENOUGH_STEPS) or run.compiles.count > 2:
            return None
        return _without(run, first, self._later_callbacks_s, ratio)

    def set_apart(self, run: Measurements, *, has_store: bool = False) -> Measurements:
        """`run`, with what is exceptional named, and out of its figures unless it is data wait.

        `has_store` means that its data is known to be cached or reused.
        """
        stall = self._stall(run)
        if stall and not stall.is_wait:
            times = replace(run.times, overhead_s=run.times.overhead_s - stall.seconds)
            return replace(run, stall=stall, times=times)
        run = replace(run, stall=stall)
        if stall and stall.step > run.steps - run.times.steps:  # It is the wait, not a first pass.
            return run
        ratio = _STORED_WAIT_RATIO if has_store else _FIRST_WAIT_RATIO
        options = [run, self._after_first_epoch(run, ratio)]
        options += [_after_filling(run)] if has_store else []
        return max(filter(None, options), key=lambda rest: _excess_s(run, run.times - rest.times))


def _excess_s(run: Measurements, first: Times) -> float:
    """How much longer some steps waited than as many of the run's average ones."""
    return first.wait_s - first.steps * run.times.per_step(run.times.wait_s)


def _without(
    run: Measurements, first: Times, later_callbacks_s: Mapping[str, float], ratio: float
) -> Measurements | None:
    """`run` with its `first` steps as warm-up, if they waited `ratio` times as long as the rest."""
    later = run.times - first
    waited = first.wait_s >= max(_FIRST_WAIT_S, _FIRST_WAIT_SHARE * first.total_s)
    is_unlike = first.per_step(first.wait_s) >= ratio * later.per_step(later.wait_s)
    if first.steps < 1 or later.steps < _LEAST_STEPS or not (waited and is_unlike):
        return None
    return replace(
        run,
        times=later,
        callbacks_s=dict(later_callbacks_s),
        warmup_s=run.warmup_s + first.total_s,
        slow_first_epoch=first,
    )


def _after_filling(run: Measurements) -> Measurements | None:
    """`run` from where its waiting fell for good.

    The pass that fills a store need not be an epoch, and the workers end it before the model does.
    """
    stretches = [stretch.times for stretch in run.timeline]
    if not (starts := list(accumulate(stretches))):
        return None
    first = max(starts, key=lambda times: _excess_s(run, times))
    later = run.times - first
    # Workers deliver in bursts, so the calm has to outlast the gaps between earlier waits.
    early = stretches[: starts.index(first) + 1]
    waits = sum(times.share(times.wait_s) >= _FIRST_WAIT_SHARE for times in early)
    is_long_past = later.steps >= _ENOUGH_STEPS and later.wait_s < first.wait_s
    if 2 * later.steps < first.steps or not (waits >= _LEAST_WAITS or is_long_past):
        return None
    kept = later.callback_s / (run.times.callback_s or 1)
    callbacks_s = {name: kept * seconds for name, seconds in run.callbacks_s.items()}
    return _without(run, first, callbacks_s, _FIRST_WAIT_RATIO)
