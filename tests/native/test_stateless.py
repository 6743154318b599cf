import contextlib
import functools
import time

import numpy as np
import pytest

from tests.native import steps
from tfthroughput._tf.stateless import is_stateless, may_share_state

FILES, SCALE, RNG, TABLE = ["a", "b"], 2.0, np.random.default_rng(0), np.zeros(3)
calls = 0


def reads(n):
    time.sleep(0)
    return np.array([len(FILES[k]) * SCALE for k in range(n)]) + np.random.rand()


def counts():
    global calls
    calls += 1


def remembers(n, seen=[]):  # noqa: B006
    seen.append(n)


def adds_in_place():
    table = TABLE
    table += 1


def closure():
    total = 0

    def add(n):
        nonlocal total
        total += n

    return add


@pytest.mark.parametrize("function", [reads, functools.partial(reads, 1), np.negative, time.sleep])
def test_a_function_that_only_reads_is_stateless(function):
    assert is_stateless(function)


@pytest.mark.parametrize(
    "function",
    [
        counts,
        remembers,
        adds_in_place,
        closure(),
        steps.Counter(),
        FILES.pop,
        np.vectorize(remembers),
        contextlib.contextmanager(remembers),
        lambda: counts(),
        lambda: RNG.random(),
        lambda: np.random.seed(1),
        lambda: np.add(TABLE, 1, out=TABLE),
        lambda: steps.samples(1, ""),
    ],
)
def test_any_other_is_not(function):
    assert not is_stateless(function)


def test_state_is_shared_only_through_what_both_functions_name():
    assert may_share_state(counts, lambda: calls)
    assert may_share_state(lambda: TABLE[0], adds_in_place)
    assert not may_share_state(counts, reads)
    assert not may_share_state(reads, reads)
