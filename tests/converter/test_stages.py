"""Shards, shuffling, `map_fn` and batching."""

import queue
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.converter.helpers import draws, ids, load, pids, take, without_pids
from tfthroughput import Loader, explain, to_tf_dataset
from tfthroughput._core.elements import Block
from tfthroughput._core.stacker import Stacker
from tfthroughput._core.stage import Stage
from tfthroughput._data import stages
from tfthroughput._util.notices import ConverterWarning


def read_shard(shard):
    for number in range(shard + 2):
        yield load(10 * shard + number, augment=True)[None]


def test_shards_are_interleaved_alike_by_any_number_of_workers():
    rows = take(to_tf_dataset(read_shard, shards=range(3), workers=3, seed=1))
    assert ids(rows) == [0, 10, 20, 1, 11, 21, 12, 22, 23]
    assert len(pids(rows)) == 3
    assert len(set(draws(rows))) == 9
    assert without_pids(rows) == without_pids(
        take(to_tf_dataset(read_shard, shards=range(3), workers=1, seed=1))
    )
    assert ids(take(to_tf_dataset(read_shard, shards=range(3), workers=0))) == ids(rows)
    assert explain(read_shard, shards=range(3)).strategy == "sharded"


def test_more_shards_than_are_open_at_once():
    data = to_tf_dataset(
        lambda n: iter(range(100 * n, 100 * n + n % 7)), shards=range(80), batch_size=16
    )
    expected = [100 * n + k for n in range(80) for k in range(n % 7)]
    assert sorted(np.concatenate(list(data))) == expected


def test_shards_that_share_state_run_in_order():
    seen = []

    def numbered(shard):
        for _ in range(3):
            seen.append(shard)
            yield load(len(seen))[None]

    with pytest.warns(ConverterWarning, match="reading a shard changes"):
        assert ids(take(to_tf_dataset(numbered, shards=[0, 1], workers=2))) == [1, 2, 3, 4, 5, 6]


def numbers(count, log=None, name=True):
    for number in range(count):
        if log:
            with open(log, "a") as file:
                file.write(".")
        yield np.array([number, 0.0, 0.0]), f"n{number}" if name else 0


def augmented(row, name):
    return load(int(row[0]), augment=True), name


def test_the_stages_run_in_order_and_map_fn_draws_anew_after_the_cache(tmp_path):
    def passes(workers):
        options = {"cache": True, "shuffle_buffer": 9, "map_fn": augmented, "batch_size": 4}
        data = to_tf_dataset(
            numbers(22, tmp_path / str(workers)), workers=workers, seed=1, **options
        )
        return take(data), take(data)

    first, second = passes(3)
    assert [len(rows) for rows in second] == [4, 4, 4, 4, 4, 2]
    assert sorted(ids(first)) == sorted(ids(second)) == list(range(22))
    assert ids(first) != ids(second)
    assert len(set(draws(first + second))) == 44
    assert len(pids(first)) > 1
    assert (tmp_path / "3").read_text() == "." * 22
    assert [without_pids(rows) for rows in passes(1)] == [without_pids(first), without_pids(second)]


def test_a_map_fn_that_keeps_state_sees_every_element_in_order():
    total = []

    def running(row, name):
        if row[0] > 5:
            total.append(row[0])
        return row + len(total)

    with pytest.warns(
        ConverterWarning, match="(?s)`map_fn` runs on one thread.*def running.*To run it"
    ):
        rows = take(to_tf_dataset(numbers(12), map_fn=running, batch_size=12, workers=2))
    assert ids(rows) == [n + max(0, n - 5) for n in range(12)]


def test_map_fn_gets_what_cannot_be_a_tensor():
    data = to_tf_dataset(iter([{"path": Path("a.jpg")}] * 2), map_fn=lambda e: e["path"].suffix)
    assert list(data.as_numpy_iterator()) == [b".jpg"] * 2


def test_the_length_counts_batches_and_samples_must_stack():
    assert len(to_tf_dataset([np.zeros(2)] * 10, batch_size=4, workers=0)) == 3
    with pytest.raises(ValueError, match=r"Sample 1, field `inputs`.*Pad or resize"):
        to_tf_dataset([np.zeros(2), np.zeros(3)], batch_size=2, workers=0)


class Range(Stage):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def _blocks(self):
        for start in range(self.position, self.count, 7):
            numbers = np.arange(start, min(start + 7, self.count))
            yield Block("array", [numbers], len(numbers))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 5), st.integers(0, 60))
def test_stages_that_start_at_a_position_give_the_rest(count, size, batch, position):
    def batches(start):
        stage = stages.BatchStage(stages.ShuffleStage(Range(count), size, 1), batch, False)
        stage.set_state(start)
        found = [e.tolist() for block in stage if block for e in block.elements()]
        assert stage.get_state() == start + len(found)
        return found

    assert batches(position) == batches(0)[position:]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 80), st.integers(1, 100), st.integers(0, 99))
def test_a_cached_pass_is_shuffled_as_a_streamed_one_is(count, size, key):
    stream = stages.ShuffleStage(Range(count), size, key)
    streamed = np.concatenate([block.leaves[0] for block in stream if block])
    assert streamed.tolist() == stages.shuffled_order(count, size, key).tolist()
    assert sorted(streamed) == list(range(count))


def counting_words(shard):
    words, vocabulary = shard
    for word in words:
        yield load(vocabulary.setdefault(word, len(vocabulary)))[None]


def counting_in_place(window):
    for _ in range(3):
        window += 1
        yield load(int(window.sum()))[None]


def overlapping():
    table = np.zeros(3)
    return [table[:2], table[1:]]


@pytest.mark.parametrize(
    ("read", "make", "expected"),
    [
        (counting_words, lambda: [("abc", v := {}), ("def", v)], [0, 1, 2, 3, 4, 5]),
        (counting_in_place, overlapping, [2, 3, 5, 6, 8, 9]),
    ],
)
def test_state_that_shards_reach_through_their_arguments_is_guarded(read, make, expected):
    with pytest.warns(ConverterWarning, match="reading a shard changes `shards`"):
        assert ids(take(Loader(read, shards=make(), workers=2))) == expected


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("kind", [list, np.array])
def test_a_shard_may_shuffle_its_own_list(kind):
    def shuffled(samples):
        np.random.shuffle(samples)
        for sample in samples:
            yield load(sample)[None]

    rows = take(Loader(shuffled, shards=[kind([4, 2, 0]), kind([5, 3, 1])], workers=2))
    assert sorted(ids(rows)) == list(range(6))
    assert len(pids(rows)) == 2


@pytest.mark.filterwarnings("ignore:`map_fn` runs on one thread")
def test_a_map_fn_in_this_process_leaves_the_global_random_state_alone():
    log = queue.SimpleQueue()

    def noting(row):
        log.put(load(0))
        return row

    data = to_tf_dataset(list(np.zeros((30, 2))), map_fn=noting, seed=1, workers=1)
    np.random.seed(0)
    assert [np.random.rand() for _ in data] == np.random.RandomState(0).rand(30).tolist()
    assert log.qsize() == 30


def test_a_map_fn_may_hold_a_large_array():
    table = np.arange(500_000)
    loader = Loader(range(20), map_fn=lambda n: load(table[n])[None], workers=2)
    assert ids(take(loader) + take(loader)) == [*range(20)] * 2


SAMPLES = st.lists(
    st.tuples(
        st.sampled_from(
            [np.zeros(2, "f4"), np.ones(2, "f8"), np.ones(3, "f4"), np.float32(2), 1.5]
        ),
        st.sampled_from([3, True, 2**63 + 1, -4, np.uint8(7), np.int64(8), "text", "", "é\0"]),
    ),
    max_size=12,
)


@given(SAMPLES)
@settings(derandomize=True, database=None, deadline=None)
def test_stacking_keeps_each_samples_values_shapes_and_dtypes(samples):
    stacker, samples = Stacker(), [one for sample in samples for one in (sample, sample)]
    blocks = [block for sample in samples for block in stacker.add(sample)] + stacker.flush()
    found = [element for block in blocks for element in block.elements()]
    for sample, element in zip(samples, found, strict=True):
        for given_value, value in zip(sample, element, strict=True):
            np.testing.assert_array_equal(np.asarray(value), np.asarray(given_value), strict=True)


def sentences(count):
    words = np.zeros(40_000, int)
    for number in range(count):
        length = 30_000 if number % 97 == 0 else 1 + number // 2 % 7
        words[:length] = number
        yield words[:length]
    raise KeyError("no more")


def summed(words):
    return np.array([len(words), words.sum()])


@pytest.mark.parametrize("map_fn", [None, summed])
def test_quick_samples_of_varying_shapes_come_whole_and_in_order(map_fn):
    lengths = [30_000 if number % 97 == 0 else 1 + number // 2 % 7 for number in range(3000)]
    found = []
    with pytest.raises(KeyError, match="no more"):
        for element in Loader(sentences(3000), map_fn=map_fn, workers=2):
            found.append((element if map_fn else summed(element)).tolist())
    assert found == [[length, length * number] for number, length in enumerate(lengths)]
