"""Shortens a run's series for the page, without losing its slow steps."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from tfthroughput._events import SLOWEST_TAG, STEP_TAG
from tfthroughput._events.reader import Series

_MAX_SPIKES = 50
_SPIKE_RATIO = 4  # Over the 90th percentile, so that the usual bursts of workers are not spikes.

Zoom = tuple[float, float] | None


def breaks(series: Mapping[str, Series], fit_starts: Sequence[int]) -> list[int]:
    """Steps at which a mean must end, so that it blends neither two fits nor a spike."""
    steps, values = series.get(STEP_TAG) or Series.of([], [])
    if not len(steps):
        return []
    order = np.argsort(values)
    highest, usual = order[-_MAX_SPIKES:], values[order[int(0.9 * (len(order) - 1))]]
    spikes = highest[values[highest] > _SPIKE_RATIO * usual]
    alone = np.concatenate([spikes, np.searchsorted(steps, fit_starts, "right")])
    return np.unique(steps.take([alone - 1, alone], mode="clip")).tolist()


def shortened(
    series: Mapping[str, Series], ends: Sequence[int], points: int, zoom: Zoom = None
) -> dict[str, dict[str, list[float]]]:
    """About `points` points of each series over the whole run, and as many again inside `zoom`."""
    result = {}
    for tag, (steps, values) in series.items():
        if len(steps) > points:
            spans = [(steps[0], steps[-1]), *([zoom] if zoom else [])]
            edges = [np.linspace(first, last, points) for first, last in spans]
            bins = np.searchsorted(np.sort(np.concatenate([*edges, ends])), steps)
            starts = np.flatnonzero(np.diff(bins, prepend=-1))
            if tag == SLOWEST_TAG:
                steps, values = _highest(Series(steps, values), starts)
            else:
                steps, values = _means(Series(steps, values), starts, tag.endswith("_per_second"))
        if len(steps):
            rounded = [float(f"{value:.7g}") for value in values.tolist()]
            result[tag] = {"steps": steps.tolist(), "values": rounded}
    return result


def _highest(series: Series, starts: np.ndarray) -> Series:
    """The highest point of each group, at its own step."""
    steps, values = series
    kept = [a + values[a:b].argmax() for a, b in pairwise([*starts, len(steps)])]
    return Series(steps[kept], values[kept])


def _means(series: Series, starts: np.ndarray, is_rate: bool) -> Series:
    """A point stands for the steps since the one before it. A rate takes the harmonic mean."""
    steps, values = series
    weights = np.diff(steps, prepend=steps[0] - 1)
    values = 1 / np.maximum(values, 1e-30) if is_rate else values
    means = np.add.reduceat(weights * values, starts) / np.add.reduceat(weights, starts)
    return Series(steps[[*(starts[1:] - 1), -1]], 1 / means if is_rate else means)
