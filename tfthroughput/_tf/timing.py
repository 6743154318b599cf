"""Times a step of a `tf.data` pipeline as it is and with parallel calls, which can be slower."""

import itertools
import statistics
import time
from typing import Any

import tensorflow as tf

from tfthroughput._util.log import tolerating

Dataset = Any
_PLAINLY_SLOW_S = 0.001  # Handing an element from one thread to another takes 10 to 100 µs.
_GROUP, _GROUPS, _SINGLES, _LEAST_GAIN = 64, 6, 3, 1.1


def _element_s(dataset: Dataset, group: int, groups: int) -> float | None:
    """The usual time for an element, after the first group. None if there are too few."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    nothing = tf.autograph.experimental.do_not_convert(lambda *_: 0)
    data = dataset.map(nothing).batch(group, drop_remainder=True).take(groups + 1)
    marks = [time.perf_counter() for _ in data.with_options(options)]
    spans = [after - before for before, after in itertools.pairwise(marks)]
    return statistics.median(spans) / group if spans else None


def pays(serial: Dataset, parallel: Dataset) -> bool:
    """False if `parallel` is seen to be no quicker. Reading the two must change nothing."""
    with tolerating("time a step", tf.errors.OpError):  # The real pass meets the error too.
        if (_element_s(serial, 1, _SINGLES) or 0.0) > _PLAINLY_SLOW_S:
            return True
        serial_s, parallel_s = (_element_s(one, _GROUP, _GROUPS) for one in (serial, parallel))
        return not (serial_s and parallel_s) or serial_s > _LEAST_GAIN * parallel_s
    return True
