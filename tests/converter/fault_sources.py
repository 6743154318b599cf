"""Sources that die, fail or stall. Their workers start quickly, as they need no pytest."""

import ctypes
import faulthandler
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

from tests.converter.helpers import load, load_all

WIDE = 40_000  # Enough columns for a batch to travel in shared memory.


def die(how):
    if how == "segfault":
        faulthandler._sigsegv()  # It leaves no core file, and opens no dialog on Windows.
    os._exit(0) if how == "exit" else psutil.Process().kill()


def load_or_die(sample, fatal, how, mark):
    if sample == fatal and not (mark and os.path.exists(mark)):
        if mark:
            open(mark, "w").close()
        die(how)
    return np.resize(load(sample), (1, WIDE))


def dying(fatal, how, mark=None):
    for sample in range(20):
        yield load_or_die(sample, fatal, how, mark)


def by_shard(shard):
    for number in range(30):
        yield load_all([30 * shard + number], augment=True)


def noisy(rows, _):
    return np.resize(load(int(rows[0, 0]), augment=True), (1, WIDE))


def open_missing(sample):
    if sample == 9:
        open("no-such-photo.jpg").close()
    return load_all([sample])


def failing():
    for sample in range(20):
        yield open_missing(sample), np.zeros(1)


def stalling(release):
    for sample in range(9):
        while sample == 7 and not os.path.exists(release):
            time.sleep(0.2)
        yield load_all([sample])


def chatty():
    print("starting")
    for sample in range(12):
        yield load_all([sample])


def mostly_waiting():
    """Waits for so long that its share of CPU time is tiny even on a slow machine."""
    for start in range(0, 600, 25):
        yield load_all(range(start, start + 25))


def with_its_own_pool(mark):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    for sample in range(20):
        if sample == 12 and not os.path.exists(mark):
            open(mark, "w").close()
            die("kill")
        yield load_all([pool.submit(abs, sample).result()])


def forking_in_c(mark):
    if not os.path.exists(mark):
        open(mark, "w").close()
        libc = ctypes.CDLL(None)
        libc.sleep(600) if libc.fork() == 0 else die("kill")
    yield load_all([0])


def exit_at_ten(rows, *_):
    return sys.exit("bad sample") if rows[0, 0] == 10 else rows


def load_or_time_out(sample, mark):
    if sample == 9 and not os.path.exists(mark):
        open(mark, "w").close()
        raise TimeoutError("the network disk")
    return load_all([sample])
