"""State that does not exist yet at wrapping, or that only `map_fn` or one shard can reach."""

import argparse
import collections
import importlib
import itertools
import sys
import threading
import time
import types

import numpy as np
import pytest

from tests.converter.helpers import load
from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")


def loaded(sample):
    return int(load(sample)[0])


def epochs(source, count=2, workers=2, **options):
    with Loader(source, workers=workers, **options) as loader:
        return [[int(element) for element in loader] for _ in range(count)]


def test_a_subclass_gets_its_own_value_of_an_inherited_attribute():
    class Base:
        epoch = 0

        def __iter__(self):
            for sample in range(12):
                yield loaded(sample) + 100 * self.epoch
            type(self).epoch += 1

    class Own(Base):
        pass

    assert epochs(Own()) == [list(range(12)), list(range(100, 112))]
    assert (Base.epoch, Own.epoch) == (0, 2)


def test_the_user_may_set_an_inherited_attribute_on_the_subclass():
    class Base:
        scale = 1

        def __len__(self):
            return 30

        def __getitem__(self, index):
            return loaded(index) * self.scale

    class Own(Base):
        pass

    with Loader(Own(), workers=2) as loader:
        first = list(itertools.islice(iterator := iter(loader), 10))
        Own.scale = -1
        assert first + list(iterator) == [*range(10), *range(-10, -30, -1)]


def with_a_late_global():
    global OFFSET
    for sample in range(30):
        value = loaded(sample)
        if value == 20:
            OFFSET = 100
        try:
            value += OFFSET
        except NameError:
            value += 0
        yield value


def test_a_global_that_is_first_set_late_lasts():
    try:
        first, second = epochs(with_a_late_global)
        assert (first, second) == ([*range(20), *range(120, 130)], list(range(100, 130)))
    finally:
        assert globals().pop("OFFSET") == 100


def test_a_scratch_attribute_may_go_back_to_its_first_value():
    class Resize:
        def __init__(self):
            self.scale = 1.0

        def __call__(self, sample):
            self.scale = 0.5 if sample % 3 == 1 else 1.0
            return sample

    def resized(resize):
        for sample in range(30):
            yield resize(loaded(sample))

    with Loader(resized(resize := Resize()), workers=2) as loader:
        assert [resize.scale for _ in loader] == [1.0, 0.5, 1.0] * 10


def test_a_shuffle_of_a_small_part_of_a_large_array_lasts():
    def rows(table):
        def read(step):
            if step > 15:
                np.random.RandomState(step).shuffle(table[1, 10:20])
            return loaded(table[1, 10])

        def steps():
            for step in range(24):
                yield read(step)

        return steps

    plain, wrapped = (np.arange(1_200_000.0).reshape(4000, 300) for _ in range(2))
    assert epochs(rows(wrapped)) == [list(rows(plain)()) for _ in range(2)]
    np.testing.assert_array_equal(wrapped, plain)


class Augment:
    def __init__(self):
        self.strength, self.unused = 0, 0

    def __call__(self, sample):
        return loaded(self.strength)

    def samples(self):
        while True:
            yield from range(10)
            self.strength = 1


def test_map_fn_follows_a_change_while_it_runs():
    with Loader(itertools.count(), map_fn=(augment := Augment()), workers=2) as loader:
        assert list(itertools.islice(iterator := iter(loader), 10)) == [0] * 10
        augment.strength = 1
        with pytest.warns(ConverterWarning, match="strength` was changed while `map_fn`"):
            assert 1 in itertools.islice(iterator, 2000)
        assert list(itertools.islice(iterator, 50)) == [1] * 50


def test_map_fn_follows_what_the_source_changes():
    augment = Augment()
    with Loader(augment.samples(), map_fn=augment, workers=2) as loader:
        assert 1 in itertools.islice(loader, 2000)


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_change_before_an_epoch_is_exact_and_an_unused_one_is_no_matter(workers):
    with Loader(range(20), map_fn=(augment := Augment()), workers=workers) as loader:
        for augment.strength in (1, 2):
            assert [value for augment.unused, value in enumerate(loader)] == [augment.strength] * 20


@pytest.mark.parametrize("workers", [0, 2])
def test_a_change_to_map_fn_loses_nothing_that_was_read_from_a_started_generator(workers):
    next(started := (sample for sample in range(-1, 20)))
    offset = [0]
    with Loader(started, map_fn=lambda n: loaded(n) + offset[0], workers=workers) as loader:
        offset[0] = 100
        assert list(loader) == list(range(100, 120))


def test_a_change_after_wrapping_reaches_a_map_fn_that_cannot_be_copied():
    def shift(sample):
        time.sleep(0.005)
        return sample + offset[0] + thread.is_alive()

    offset, thread = [0], threading.current_thread()
    with Loader(range(20), map_fn=shift, workers=2) as loader:
        time.sleep(0.002)  # Into the next call, if there were one.
        offset[0] = 100
        assert list(loader) == list(range(101, 121))


@pytest.mark.parametrize("first_counted", [0, 1, 2])
def test_what_map_fn_changes_in_this_process_is_not_taken_for_an_edit(first_counted):
    def count(sample):
        total[0] += sample >= first_counted
        return total[0]

    total = [0]
    with Loader(range(20), map_fn=count, workers=0) as loader:
        assert list(loader) == [max(0, n + 1 - first_counted) for n in range(20)]


@pytest.mark.parametrize(("workers", "damaged"), [(1, 15), (2, 23)])
def test_one_change_by_map_fn_is_not_taken_for_set_up(workers, damaged):
    def read(sample):
        if loaded(sample) == damaged:
            skipped.add(damaged)
        return sample

    skipped = set()
    assert epochs(range(24), 1, workers, map_fn=read) == [list(range(24))]
    assert skipped == {damaged}


def test_generators_in_a_long_list_give_new_draws_in_each_epoch():
    def draw(sample):
        time.sleep(0.002)
        return streams[sample].integers(1 << 40)

    def read(shard):
        yield shard[1].integers(1 << 40)

    streams = [np.random.default_rng(seed) for seed in range(256)]
    assert len(np.unique(epochs(range(20), map_fn=draw))) == 40
    by_two = epochs(read, shards=list(enumerate(streams)), seed=1)
    assert len(np.unique(by_two)) == 512
    assert by_two == epochs(read, workers=1, shards=list(enumerate(streams)), seed=1)


def test_what_shards_leave_for_the_next_epoch_lasts():
    class Shard:
        epoch = 0

    def by_epoch(shard):
        shard.epoch += 1
        for _ in range(3):
            yield loaded(shard.epoch)

    def counting(shard):
        for sample in shard:
            counts["read"] += 1
            yield loaded(sample)

    shards, counts = [Shard(), Shard()], collections.Counter()
    assert epochs(by_epoch, 3, shards=shards) == [[1] * 6, [2] * 6, [3] * 6]
    assert [shard.epoch for shard in shards] == [3, 3]
    assert epochs(counting, 3, shards=[[0, 2], [1, 3]]) == [[0, 1, 2, 3]] * 3
    assert counts == {"read": 12}


def rotating(shard):
    shard[:] = [*shard[2:], *shard[:2]]
    yield from map(loaded, shard[:2])


def popping(shard):
    yield loaded(shard.pop())
    yield loaded(shard.pop())


def emptying(shard):
    yield loaded(shard.popitem()[0])


def counting_on(shard):
    shard.at += 1
    yield loaded(shard.samples[shard.at])


def advancing(shard):
    shard["state"]["at"] = shard["state"].get("at", 0) + 1
    yield from map(loaded, shard["samples"][shard["state"]["at"] :][:2])


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (rotating, list),
        (rotating, np.array),
        (popping, list),
        (counting_on, lambda samples: types.SimpleNamespace(samples=samples, at=0)),
        (counting_on, lambda samples: argparse.Namespace(samples=samples, at=0)),
        (emptying, dict.fromkeys),
        (popping, collections.deque),
        (advancing, lambda samples: {"samples": list(samples), "state": {}}),
    ],
)
def test_what_a_shard_does_to_its_own_container_lasts(read, kind):
    plain, shards = ([kind(range(6)), kind(range(10, 16))] for _ in range(2))
    expected = [[n for pair in zip(*map(read, plain), strict=True) for n in pair] for _ in range(3)]
    assert epochs(read, 3, shards=shards) == expected


def test_an_attribute_that_is_first_set_on_a_module_appears_there(tmp_path, monkeypatch):
    (tmp_path / "late_config.py").write_text("size = 8")
    monkeypatch.syspath_prepend(tmp_path)
    config = importlib.import_module("late_config")
    monkeypatch.setitem(sys.modules, "late_config", config)

    def counted():
        yield from map(loaded, range(config.size))
        config.seen = config.size

    assert epochs(counted) == [list(range(8))] * 2
    assert config.seen == 8
