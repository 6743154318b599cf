"""The data for `gpu.py`. Workers import this module, so it imports no framework."""

import time

import numpy as np

BATCH_SIZE = 32


def spin(seconds):
    """Pure Python, holding the GIL, for this much CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def load(side, work, seconds):
    work(seconds)
    return np.ones((BATCH_SIZE, side, side, 3), "uint8"), np.ones((BATCH_SIZE, 1), "float32")


def batches(side, work, seconds):
    while True:
        yield load(side, work, seconds)
