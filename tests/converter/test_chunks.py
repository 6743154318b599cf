"""An indexed source's quick samples go to a worker several at a time."""

import itertools
import os
import random
import time

import numpy as np
import pytest

from tests.converter.helpers import draws, ids, pids, take, without_pids
from tfthroughput import Loader
from tfthroughput._speculate import chunks
from tfthroughput._speculate.warm_up import WarmUp

COUNT, BATCH = 205, 8
in_parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


@pytest.fixture(autouse=True)
def _whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(chunks, "_TASK_S", 60.0)


class Samples:
    def __init__(self, noise=0.0):
        self.noise, self.offset = noise, 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        time.sleep(0.002)
        return np.array([self.sample(index), self.noise * self.draw(), os.getpid()])

    def sample(self, index):
        return index + self.offset

    def draw(self):
        return np.random.rand() + random.random()


def loaded(source, **options):
    with Loader(source, **{"workers": 2, "batch_size": BATCH, "seed": 1, **options}) as loader:
        return take(loader)


@in_parallel
def test_workers_load_stretches_of_samples_and_all_arrive_in_order():
    rows = loaded(Samples())
    assert ids(rows) == list(range(COUNT))
    stretches = [(pid, len(list(run))) for pid, run in itertools.groupby(np.vstack(rows)[:, 2])]
    assert len({pid for pid, length in stretches if length >= BATCH}) >= 2


class OfTorch(Samples):
    def draw(self):
        import torch

        return torch.rand((), dtype=torch.float64).item()


@in_parallel
@pytest.mark.parametrize("kind", [Samples, OfTorch])
def test_the_draws_do_not_depend_on_the_chunks(kind, monkeypatch):
    if kind is OfTorch:
        pytest.importorskip("torch")
    together = loaded(kind(noise=1.0), shuffle=True)
    monkeypatch.setattr(chunks, "_MOST", 1)
    assert without_pids(together) == without_pids(loaded(kind(noise=1.0), shuffle=True, workers=3))
    assert len(set(draws(together))) == COUNT and sorted(ids(together)) == list(range(COUNT))


class Failing(Samples):
    def sample(self, index):
        if index == 150:
            raise OSError("a bad file")
        return index


def test_an_error_comes_after_the_batches_before_it():
    rows = []
    with Loader(Failing(), workers=2, batch_size=BATCH) as loader, pytest.raises(OSError):
        rows.extend(loader)
    assert ids(rows) == list(range(150 // BATCH * BATCH))


class ChangingLate(Samples):
    def sample(self, index):
        step(self, index)
        return index + self.offset


def step(source, index):
    if index in (101, 163):
        setattr(source, "off" + "set", source.offset + 1000)


class ChangingBriefly(Samples):
    def sample(self, index):
        if index > 90:
            setattr(self, "off" + "set", self.offset + {1: 1000, 3: -1000}.get(index % 7, 0))
        return index + self.offset


class Remembering(Samples):
    def __init__(self):
        super().__init__()
        self.memo = {}

    def sample(self, index):
        if index % 70 not in self.memo:
            self.memo[index % 70] = index
        return self.memo[index % 70]


@pytest.mark.filterwarnings("ignore:The source runs in one piece")
@pytest.mark.parametrize("kind", [ChangingLate, ChangingBriefly, Remembering])
def test_state_that_changes_inside_a_chunk_is_that_of_a_plain_run(kind):
    plain, source = kind(), kind()
    assert ids(loaded(source)) == [plain[index][0] for index in range(COUNT)]
    assert vars(source) == vars(plain)


class Noting(Samples):
    last = None

    def sample(self, index):
        if index >= 100:
            self.last = index
        return index


@pytest.mark.filterwarnings("ignore:The source runs in one piece")
def test_what_the_source_notes_in_itself_follows_the_batches():
    source = Noting()
    with Loader(source, workers=2, batch_size=BATCH) as loader:
        for batch in loader:
            assert source.last == (batch[-1, 0] if batch[-1, 0] >= 100 else None)


@in_parallel
def test_an_edit_shows_in_the_next_batch():
    source, rows = Samples(), []
    with Loader(source, workers=2, batch_size=BATCH) as loader:
        for number, batch in enumerate(loader):
            rows.append(batch)
            source.offset += 1000 * (number in (9, 15))
    steps = [1000 * (i >= 10 * BATCH) + 1000 * (i >= 16 * BATCH) for i in range(COUNT)]
    assert ids(rows) == [index + step for index, step in enumerate(steps)]


@in_parallel
def test_a_run_resumes_with_the_same_bytes():
    whole = loaded(Samples(noise=1.0))
    assert without_pids(loaded(Samples(noise=1.0), start=11)) == without_pids(whole[11:])


class Dying(Samples):
    def __init__(self, flag):
        super().__init__()
        self.flag = flag

    def sample(self, index):
        if index == 133 and not os.path.exists(self.flag):
            os.mkdir(self.flag)
            os._exit(1)
        return index


@pytest.mark.filterwarnings("ignore:A worker exited")
def test_a_chunk_whose_worker_dies_is_loaded_again(tmp_path):
    assert ids(loaded(Dying(str(tmp_path / "died")))) == list(range(COUNT))
    assert (tmp_path / "died").exists()


class Ragged(Samples):
    def __getitem__(self, index):
        time.sleep(0.002)
        return {"x": np.full(9000 * (index % 3), index), "name": f"n{index}", "pid": os.getpid()}


def summary(element):
    return np.array([len(element["x"]), element["x"].sum(), int(element["name"][1:])])


@in_parallel
def test_elements_of_any_shape_and_size_keep_their_order():
    found = np.vstack(loaded(Ragged(), map_fn=summary)).tolist()
    assert found == [[9000 * (i % 3), 9000 * (i % 3) * i, i] for i in range(COUNT)]


class Gaps:
    """Marks the sample after each unreadable one."""

    def __init__(self):
        self.open = []

    def __call__(self, index):
        if index == 20 * BATCH - 1:
            self.open.append(index)
            return 0
        return -index if self.open and self.open.pop() else index


class Marking(Samples):
    def __init__(self):
        super().__init__()
        self.steps = [Gaps()]

    def sample(self, index):
        for step in self.steps:
            index = step(index)
        return index + self.offset


@pytest.mark.filterwarnings("ignore:The source runs in one piece")
def test_state_that_lasts_only_over_the_end_of_a_batch_shows_there():
    source = Marking()
    with Loader(source, workers=2, batch_size=BATCH) as loader:
        batches = iter(loader)
        take(batches, 20)
        assert source.steps[0].open == [20 * BATCH - 1]
        source.offset = 1000
        assert next(batches)[0, 0] == 1000 - 20 * BATCH


def test_chunks_fill_each_batch_and_never_pass_its_end():
    for most, batch_size in itertools.product(range(1, 12), range(1, 40)):
        ends = [0]
        while ends[-1] < 2 * batch_size:
            ends.append(ends[-1] + chunks.size_at(ends[-1], most, batch_size))
        assert {batch_size, 2 * batch_size} <= set(ends) and max(np.diff(ends)) <= most


class Shrinking(Samples):
    """Its length is another in each process."""

    def __len__(self):
        return COUNT + os.getpid() % 50


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_no_sample_is_lost_if_workers_count_another_length():
    rows = loaded(Shrinking())
    assert ids(rows) == list(range(len(ids(rows)))) and len(ids(rows)) >= COUNT
    assert len(pids(rows)) == 1


def test_samples_too_quick_for_a_task_each_get_workers_if_they_can_share_one(monkeypatch):
    monkeypatch.undo()

    def verdict(seconds, at_once):
        warm_up = WarmUp(check_s=1e-4)
        for _ in range(32):
            warm_up.add(seconds, seconds, [])
        return warm_up.verdict(at_once)

    assert [verdict(3e-4, 1), verdict(3e-4, 32), verdict(2e-5, 32)] == ["light", "workers", "light"]
