"""Sources that sleep for a `GrowingDelay` on a line marked `SLOW`, and a model that skips time."""

import time

import numpy as np

from benchmarks import monitor_workloads as w
from tests.monitor.helpers import CLOCK, GrowingDelay

SLOW = "# The slow line."


def generator(delay):
    while True:
        time.sleep(delay())  # The slow line.
        yield w.X, w.Y


class Indexed(w.keras.utils.Sequence):
    def __init__(self, delay, **options):
        super().__init__(**options)
        self.delay = delay

    def __len__(self):
        return GrowingDelay.STEPS

    def __getitem__(self, index):
        time.sleep(self.delay())  # The slow line.
        return w.X, w.Y


def dataset(delay):
    import tensorflow as tf

    def mapped(x, y):
        def load(x):  # AutoGraph rewrites this too.
            time.sleep(delay())  # The slow line.
            return x

        return tf.ensure_shape(tf.numpy_function(load, [x], x.dtype), x.shape), y

    return tf.data.Dataset.from_tensors((w.X, w.Y)).repeat().map(mapped)


class Skip(w.Sleep):
    def __init__(self, hours):
        super().__init__(0)
        self.hours = hours

    def _nap(self, _):
        CLOCK.skip(self.hours())
        return np.float32(0)


def skipping_model(hours=lambda: 1):
    """A model whose step takes `hours()` on the skipping clock."""
    return w.model_of(Skip(hours))
