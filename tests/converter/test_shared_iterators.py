"""Sources that are built on one iterator each get the part of it that plain code would."""

import gc
import itertools
import weakref

import numpy as np
import pytest

from tests.converter.helpers import ids, load_all, pids, take
from tfthroughput import Loader

pytestmark = pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")


def rows(samples, log=None):
    for sample in samples:
        (log if log is not None else []).append(sample)
        yield load_all([sample])


def shuffled():
    yield from rows(np.random.permutation(40))


def passed_on(base):
    for batch in base:
        yield batch + 0


def first(data, count):
    return ids(list(itertools.islice(data, count)))


BUILDS = {
    "generator": passed_on,
    "expression": lambda base: (batch for batch in base),
    "map": lambda base: map(np.copy, base),
    "islice": lambda base: itertools.islice(base, 12),
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_each_source_goes_on_where_the_last_stopped(build):
    base = rows(range(60), log := [])
    found = [first(Loader(build(base), workers=2), 12) for _ in range(3)]
    assert found == np.arange(36).reshape(3, 12).tolist()
    assert log[:36] == list(range(36))


@pytest.mark.parametrize("make", [itertools.count, lambda: iter(list(range(60)))])
def test_a_built_in_iterator_is_moved_on(make):
    samples = make()
    found = [first(Loader(rows(samples), workers=2), 12) for _ in range(3)]
    assert found == np.arange(36).reshape(3, 12).tolist()


def test_two_loaders_that_take_turns_never_repeat_a_row():
    base = rows(range(60))
    one = Loader(passed_on(base), workers=2)
    found = first(one, 10)
    other = Loader(passed_on(base), workers=2)
    found += first(other, 10) + first(one, 10) + first(other, 10)
    assert found == list(range(40))


def test_a_generator_that_was_wrapped_goes_on_inside_another_source():
    base = rows(range(30))
    with Loader(base, workers=2) as loader:  # If dropped, it may keep its workers for a while.
        assert first(loader, 12) == list(range(12))
    assert ids(take(Loader(passed_on(base), workers=2))) == list(range(12, 30))


def test_the_parts_of_a_shuffled_iterator_have_no_row_in_common():
    base = shuffled()
    found = [ids(take(Loader(itertools.islice(base, n), workers=2))) for n in (30, 10)]
    assert sorted(found[0] + found[1]) == list(range(40))


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_an_iterator_that_one_source_reads_stays_parallel():
    base = rows(range(40))
    assert len(pids(take(Loader(passed_on(base), workers=2))[20:])) >= 2
    assert len(pids(take(Loader(itertools.islice(rows(np.arange(50)), 40), workers=2))[20:])) >= 2


def test_a_chain_of_iterators_that_no_one_else_holds_is_freed_with_its_loader():
    samples = np.arange(20)
    alive = weakref.ref(samples)
    found = take(Loader(passed_on(batch for batch in rows(samples)), workers=2))
    del samples
    gc.collect()
    assert (len(found), alive()) == (20, None)
