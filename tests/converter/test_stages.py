"""Shards, the cache, shuffling, `map_fn` and batching."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.converter import forms
from tests.converter.helpers import draws, ids, load, output_of, pids, script, take, without_pids
from tfthroughput import explain, to_tf_dataset
from tfthroughput._util.notices import ConverterWarning
from tfthroughput.pipeline import cache, stages
from tfthroughput.pipeline.elements import Block

SAMPLE = Path(__file__).with_name("format-1.cache")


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

    with pytest.warns(ConverterWarning, match="`map_fn` runs on one thread"):
        rows = take(to_tf_dataset(numbers(12), map_fn=running, batch_size=12, workers=2))
    assert ids(rows) == [n + max(0, n - 5) for n in range(12)]


def test_map_fn_gets_what_cannot_be_a_tensor():
    data = to_tf_dataset(iter([{"path": Path("a.jpg")}] * 2), map_fn=lambda e: e["path"].suffix)
    assert list(data.as_numpy_iterator()) == [b".jpg"] * 2


def test_the_length_counts_batches_and_samples_must_stack():
    assert len(to_tf_dataset([np.zeros(2)] * 10, batch_size=4, workers=0)) == 3
    with pytest.raises(ValueError, match=r"Sample 1, field `inputs`.*Pad or resize"):
        to_tf_dataset([np.zeros(2), np.zeros(3)], batch_size=2, workers=0)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 80), st.integers(1, 100), st.integers(0, 99))
def test_a_cached_pass_is_shuffled_as_a_streamed_one_is(count, size, key):
    stream = stages.shuffled(iter([Block("array", [np.arange(count)], count)]), size, key)
    streamed = np.concatenate([block.leaves[0] for block in stream if block])
    assert streamed.tolist() == stages.shuffled_order(count, size, key).tolist()
    assert sorted(streamed) == list(range(count))


def cached(folder, count=10):
    data = to_tf_dataset(numbers(count, folder / "log"), cache=folder / "cache", batch_size=4)
    return ids(take(data))


def test_a_disk_cache_is_reused_and_rebuilt_when_it_must_be(tmp_path):
    def reads():
        return len((tmp_path / "log").read_text())

    assert cached(tmp_path) == cached(tmp_path) == list(range(10))
    assert reads() == 10
    (file,) = (tmp_path / "cache").iterdir()
    for damaged in (file.read_bytes()[:-30], file.read_bytes().replace(b"n3", b"n4"), b""):
        file.write_bytes(damaged)
        assert cached(tmp_path) == list(range(10))
    assert reads() == 40
    assert cached(tmp_path, 12) == list(range(12))


def test_changed_code_misses_the_cache(tmp_path):
    def first(source):
        return int(next(iter(list(to_tf_dataset(source, cache=tmp_path)))))

    assert first(n + 1 for n in range(3)) == 1
    assert first(n + 2 for n in range(3)) == 2


@pytest.mark.parametrize("on_disk", [False, True])
def test_part_of_a_pass_is_never_the_cache_and_two_can_fill_it(tmp_path, on_disk):
    data = to_tf_dataset(
        numbers(1000, name=False), cache=tmp_path if on_disk else True, batch_size=10
    )
    take(data, 2)
    assert len(list(zip(data, data, strict=True))) == 100
    assert ids(take(data)) == list(range(1000))
    assert [path.suffix for path in tmp_path.iterdir()] == [".cache"] * on_disk


def test_a_kill_in_mid_write_leaves_no_cache(tmp_path):
    text = """
        import os, signal
        from pathlib import Path
        from tests.converter.helpers import counting
        from tfthroughput.options import Options
        from tfthroughput.pipeline.feed import Feed
        from tfthroughput._state.source import source_of

        options = Options(1, 0, None, Path("cache"), None, None, None, 2, (0, 1), "local")
        feed = Feed(source_of(counting(50)), options)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    output_of(script(tmp_path, text), -signal.SIGKILL)
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".partial"]
    assert cached(tmp_path) == list(range(10))
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".cache"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_costs_the_cache_and_no_data(tmp_path, monkeypatch):
    monkeypatch.setattr(
        cache,
        "open",
        lambda path, mode: open("/dev/full" if "w" in mode else path, mode),  # noqa: SIM115
        raising=False,
    )
    with pytest.warns(ConverterWarning, match="No space left"):
        assert cached(tmp_path, 500) == list(range(500))
    assert not list((tmp_path / "cache").iterdir())


def test_a_cache_is_refused_past_its_budget_or_for_an_endless_source(monkeypatch):
    with pytest.raises(ValueError, match="never ends"):
        to_tf_dataset(forms.wrapping_cursor(False), cache=True)
    monkeypatch.setattr(cache, "free_memory_bytes", lambda: 3000)
    with pytest.warns(ConverterWarning, match="cache was given up"):
        data = to_tf_dataset(numbers(100), cache=True, batch_size=10)
        assert ids(take(data)) == ids(take(data)) == list(range(100))


@pytest.mark.parametrize("workers", [0, 2])
def test_caching_augmentation_gets_a_warning(workers):
    with pytest.warns(ConverterWarning, match="repeat the first pass's draws"):
        to_tf_dataset(forms.Slices(augment=True), cache=True, workers=workers)


def test_a_format_1_cache_opens():
    stored = cache.Stored(SAMPLE.read_bytes())
    elements = [
        b.element(i) for b in stored.blocks(np.arange(stored.count)) for i in range(b.count)
    ]
    assert [(e["x"].tolist(), e["name"], e["raw"]) for e in elements] == [
        ([0.0], "é0", b"\x00"),
        ([0.0, 1.0], "é1", b"\x00"),
        ([0.0, 1.0, 2.0], "é2", b"\x00"),
    ]
