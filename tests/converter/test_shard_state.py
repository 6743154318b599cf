"""What shards change, in their own arguments and in what they share, against plain Python."""

import collections
import functools
import gzip
import itertools
import os
import random
import signal
import time
import types

import numpy as np
import pytest

from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def in_turn(read, shards):
    waiting = collections.deque(map(read, shards))
    while waiting:
        for element in itertools.islice(shard := waiting.popleft(), 1):
            yield element
            waiting.append(shard)


def epochs(start, steps=(None, None, None)):
    return [[int(n) for n in itertools.islice(start(), count)] for count in steps]


def remembering(shard):
    """Gives 100 more for what an earlier epoch has seen."""
    for sample in shard["samples"]:
        yield sample + 100 * (sample in shard["memo"])
        shard["memo"][sample] = [sample]


def logging(shard):
    for sample in shard["samples"]:
        shard["log"].append(sample)
        yield len(shard["log"])


def shuffling(samples):
    np.random.RandomState(1).shuffle(samples)
    yield from samples


def sorting_afterwards(samples):
    yield from samples
    samples.sort(reverse=samples[0] < samples[1])


def counting(table):
    for at in range(3):
        table[12345 + at] += at + 1
        yield table[12345 + at]


def marking(records):
    for record in records:
        if record["n"] % 100 == 50:
            record["seen"] = record.get("seen", 0) + 1
            yield record["seen"]
        elif not record["n"] % 100:
            yield 0


def popping(samples):
    for _ in range(4):
        yield samples.pop()


def samples(shard):
    return list(range(20 * shard, 20 * shard + 20))


def each(make):
    return lambda: [make(shard) for shard in range(3)]


OWN = {
    "a memo": (remembering, each(lambda n: {"samples": samples(n), "memo": {}})),
    "a log": (logging, each(lambda n: {"samples": samples(n), "log": []})),
    "a shuffled list": (shuffling, each(samples)),
    "a shuffled array": (shuffling, each(lambda n: np.array(samples(n)))),
    "shuffled slices": (shuffling, lambda: np.array_split(np.arange(60), 3)),
    "shuffled slices of objects": (shuffling, lambda: np.split(np.arange(60).astype(object), 3)),
    "a sorted list": (sorting_afterwards, each(samples)),
    "a large array": (counting, each(lambda n: np.zeros(17 << 20, np.uint8))),
    "slices of a large array": (counting, lambda: np.split(np.zeros(18 << 20, np.uint8), 3)),
    "records": (marking, each(lambda _: [{"n": n} for n in range(300)])),
    "a table": (marking, each(lambda _: [{"n": n} for n in range(5000)])),
}


@pytest.mark.parametrize("name", OWN)
def test_what_a_shard_does_to_its_argument_lasts_and_it_stays_parallel(name):
    read, make = OWN[name]
    plain, shards = make(), make()
    with Loader(read, shards=shards, workers=2) as loader:
        assert epochs(lambda: loader) == epochs(lambda: in_turn(read, plain))
    np.testing.assert_equal(shards, plain)


@pytest.mark.parametrize("name", ["a shuffled list", "a log"])
def test_the_audit_leaves_the_argument_of_a_running_shard_alone(name):
    read, make = OWN[name]
    plain = make()
    with Loader(read, shards=make(), workers=1) as loader:
        assert epochs(lambda: loader) == epochs(lambda: in_turn(read, plain))


@pytest.mark.parametrize("read", [popping, shuffling])
def test_an_epoch_that_is_left_early_leaves_what_it_had_changed_by_then(read):
    plain, steps = each(samples)(), (8, 10, None)
    with Loader(read, shards=each(samples)(), workers=2) as loader:
        assert epochs(lambda: loader, steps) == epochs(lambda: in_turn(read, plain), steps)


def test_a_loaded_state_goes_on_with_the_order_that_earlier_epochs_left():
    with Loader(shuffling, shards=each(samples)(), workers=2) as loader:
        epochs(lambda: loader, [None, None])
        state, expected = loader.state_dict(), list(loader)
    with Loader(shuffling, shards=each(samples)(), workers=2) as loader:
        loader.load_state_dict(state)
        assert list(loader) == expected


def test_a_cache_outlasts_what_shards_change():
    with Loader(popping, shards=each(samples)(), workers=2, cache=True) as loader:
        assert epochs(lambda: loader) == [list(in_turn(popping, each(samples)()))] * 3


def test_a_file_that_a_shard_keeps_open_is_read_on(tmp_path):
    def read(shard):
        shard.file = shard.file or open(tmp_path / "numbers", "rb")  # noqa: SIM115
        yield from (shard.file.read(1)[0] for _ in range(2))

    (tmp_path / "numbers").write_bytes(bytes(range(9)))
    plain, shards = ([types.SimpleNamespace(file=None) for _ in range(2)] for _ in range(2))
    with Loader(read, shards=shards, workers=2) as loader:
        assert epochs(lambda: loader) == epochs(lambda: in_turn(read, plain))
    for shard in plain + shards:
        shard.file.close()


def test_a_shard_may_keep_a_file_that_it_has_closed(tmp_path):
    def read(shard):
        with gzip.open(tmp_path / "numbers", "rt") as shard.file:
            yield from map(int, shard.file)

    (tmp_path / "numbers").write_bytes(gzip.compress(b"1\n2\n3"))
    plain, shards = ([types.SimpleNamespace() for _ in range(2)] for _ in range(2))
    with Loader(read, shards=shards, workers=2) as loader:
        assert epochs(lambda: loader) == epochs(lambda: in_turn(read, plain))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_a_change_is_made_once_although_its_worker_dies(tmp_path):
    def read(shard):
        for count in logging(shard):
            if count == 15 and os.getpid() != pid and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield count

    pid, plain, shards = os.getpid(), OWN["a log"][1](), OWN["a log"][1]()
    with (
        pytest.warns(ConverterWarning, match="Another takes over"),
        Loader(read, shards=shards, workers=2) as loader,
    ):
        assert epochs(lambda: loader) == epochs(lambda: in_turn(logging, plain))
    assert shards == plain


def test_changes_are_made_once_if_the_source_goes_serial_later():
    def read(shard):
        for count in logging(shard):
            total[0] += count % 20 == 15
            yield count + 100 * total[0]

    total, plain, shards = [0], OWN["a log"][1](), OWN["a log"][1]()
    expected, total[0] = epochs(lambda: in_turn(read, plain)), 0
    with pytest.warns(ConverterWarning), Loader(read, shards=shards, workers=2) as loader:
        assert epochs(lambda: loader) == expected
    assert shards == plain


def test_seeded_shuffles_are_the_same_for_any_number_of_workers():
    def read(samples):
        random.shuffle(samples)
        yield from samples

    found = []
    for workers in (1, 3):
        with Loader(read, shards=each(samples)(), workers=workers, seed=1) as loader:
            found.append(epochs(lambda: loader))
    assert found[0] == found[1]
    assert [sorted(epoch) for epoch in found[0]] == [list(range(60))] * 3


SHARED = {
    "a dict": lambda: {7: 0},
    "a list": lambda: [0] * 8,
    "a long dict": lambda: dict.fromkeys(range(1000), 0),
    "an array": lambda: np.zeros(8),
    "a large array": lambda: np.zeros(1 << 18),
}


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_a_change_that_lasts_for_one_element_is_seen_by_other_shards(name, is_argument):
    def read(shard):
        number, state = shard if is_argument else (shard, held)
        for at in range(40):
            if (number, at) == (0, 20):
                state[7] = 1
            elif (number, at) == (0, 21):
                state[7] = 0
            yield state[7]

    held = None if is_argument else SHARED[name]()
    shards = list(zip(range(2), [SHARED[name]()] * 2, strict=True)) if is_argument else [0, 1]
    expected = epochs(lambda: in_turn(read, shards))
    with (
        pytest.warns(ConverterWarning, match="reading a shard changes"),
        Loader(read, shards=shards, workers=2) as loader,
    ):
        assert epochs(lambda: loader) == expected


def test_what_the_class_of_the_arguments_holds_is_shared():
    class Shard:
        count = 0

        def samples(self):
            for _ in range(3):
                Shard.count += 1
                yield Shard.count

    with pytest.warns(ConverterWarning, match="reading a shard changes"):
        found = list(Loader(lambda shard: shard.samples(), shards=[Shard(), Shard()], workers=2))
    assert found == [1, 2, 3, 4, 5, 6]


def test_the_warning_names_a_table_whose_item_is_changed():
    def read(shard):
        records[0]["n"] += 1
        yield records[0]["n"]

    records = [{"n": n} for n in range(5000)]
    with pytest.warns(ConverterWarning, match="reading a shard changes `records`"):
        assert list(Loader(read, shards=[0, 1], workers=2)) == [1, 2]


def sums_of_the_whole(whole, part):
    for step in range(6):
        time.sleep(0.004)
        part[5000 + step] += step >= 3
        yield int(whole.sum())


def test_a_write_to_a_slice_of_a_large_array_that_every_shard_reads_is_seen():
    whole = np.zeros(400_000)
    read = functools.partial(sums_of_the_whole, whole)
    with pytest.warns(ConverterWarning, match="reading a shard changes"):
        sums = list(Loader(read, shards=np.array_split(whole, 4), workers=2))
    assert sums == [0] * 12 + list(range(1, 13))


def busy_until_closed(shard):
    assert not shard["is_busy"]
    shard["is_busy"] = True
    try:
        for number in range(12):
            time.sleep(0.004)
            yield number
        shard["passes"] += 1
    finally:
        shard["is_busy"] = False


def test_a_loop_that_stops_early_leaves_nothing_that_a_shards_finally_undoes():
    shards = [{"is_busy": False, "passes": 0} for _ in range(3)]
    with Loader(busy_until_closed, shards=shards, workers=2) as loader:
        assert len(list(itertools.islice(loader, 14))) == 14
        assert list(loader) == [number for number in range(12) for _ in range(3)]
    assert shards == [{"is_busy": False, "passes": 1}] * 3


def counting_with_a_file_open(shard):
    file = open(__file__)  # noqa: SIM115
    try:
        for shard["read"] in itertools.count(1):
            time.sleep(0.004)
            yield 0
    finally:
        file.close()


def test_a_finally_that_only_closes_a_file_holds_nothing_back():
    shards = [{"read": 0}, {"read": 0}]
    with Loader(counting_with_a_file_open, shards=shards, workers=2) as loader:
        assert len(list(itertools.islice(loader, 20))) == 20
    assert shards == [{"read": 10}] * 2
