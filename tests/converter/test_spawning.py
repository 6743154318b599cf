"""A generator that spawns others keeps count, so that no two of its children are alike."""

import os
import time

import numpy as np
import pytest

from tfthroughput import Loader

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="a pickle loses the count before NumPy 2"
)
parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


class Spawning:
    """Gives each child's place among its parent's children, from sample `first` on."""

    def __init__(self, first=0):
        self.rng, self.first = np.random.default_rng(1), first

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.sample(index)

    def sample(self, index):
        time.sleep(0.004)
        if index < self.first:
            return -1, os.getpid()
        return self.rng.spawn(1)[0].bit_generator.seed_seq.spawn_key[0], os.getpid()

    def samples(self):
        for index in range(40):
            yield self.sample(index)


def two_epochs(source, **options):
    with Loader(source, workers=2, **options) as loader:
        places, pids = zip(*(sample for _ in range(2) for sample in loader), strict=True)
    return list(map(int, places)), set(map(int, pids)) - {os.getpid()}


def plain(first):
    data = Spawning(first)
    return [place for _ in range(2) for place, _ in data.samples()]


@parallel
@pytest.mark.parametrize("first", [0, 30])
@pytest.mark.parametrize("form", [lambda data: data, lambda data: data.samples], ids=["[]", "loop"])
def test_each_sample_has_the_child_that_plain_code_gives_it_in_parallel(form, first):
    data = Spawning(first)
    places, workers = two_epochs(form(data))
    assert places == plain(first)
    assert len(workers) > 1
    assert data.rng.bit_generator.seed_seq.n_children_spawned == 2 * (40 - first)


def test_a_map_fn_that_spawns_runs_in_this_process():
    data = Spawning(first=30)
    with pytest.warns(UserWarning, match="`map_fn` runs on one thread.* because it changes"):
        places, _ = two_epochs(range(40), map_fn=data.sample)
    assert places == plain(30)


def children_of(rng):
    for _ in range(6):
        time.sleep(0.004)
        yield rng.spawn(1)[0].bit_generator.seed_seq.spawn_key[0], os.getpid()


@parallel
def test_a_shards_own_generator_goes_on_to_new_children_in_the_next_epoch():
    places, _ = two_epochs(children_of, shards=[np.random.default_rng(seed) for seed in (1, 2)])
    assert places == [place for place in range(12) for _ in range(2)]
