"""Sources built on the objects of libraries other than Keras."""

import itertools
import sqlite3
import time
import zlib

import h5py
import numpy as np
import pandas as pd
import pytest

from tests.converter.helpers import ids, load, load_all, output_of, pids, script, take, without_pids
from tfthroughput import Loader, explain, to_tf_dataset

parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def rows_of(table):
    for start in range(0, 24, 2):
        yield load_all(table[start : start + 2])


@parallel
def test_read_only_files_and_tables_run_in_parallel(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["ids"] = np.arange(24)
    np.save(tmp_path / "a.npy", np.arange(30))
    with h5py.File(tmp_path / "a.h5") as file:
        frame = pd.DataFrame({"id": range(24), "path": list("abc") * 8})
        for table in (file["ids"], np.load(tmp_path / "a.npy", mmap_mode="r")[:24], frame["id"]):
            rows = take(to_tf_dataset(rows_of(table), workers=2))
            assert ids(rows) == list(range(24))
            assert len(pids(rows)) > 2


def frames_into_a_buffer(paths):
    """Only its own set-up knows that `frames` is on disk. The clock is its only other call."""
    files = [h5py.File(path) for path in paths]
    spans = [(12 * n, 12 * n + 12, file["frames"]) for n, file in enumerate(files)]
    batch = np.zeros((4, 1, 1000, 1000), np.uint8)
    for first in range(0, 72, 4):
        start = time.time()
        for row in range(4):
            number = (first + row) * 5 % 24
            for low, high, frames in spans:
                if low <= number < high:
                    batch[row] = frames[number - low : number - low + 1]
                    break
        assert time.time() >= start
        yield batch


@parallel
def test_frames_that_are_read_into_a_large_buffer_are_the_payload(tmp_path):
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for seed, path in enumerate(paths):
        frames = np.random.default_rng(seed).integers(0, 16, (12, 1000, 1000), np.uint8)
        with h5py.File(path, "w") as file:
            file.create_dataset("frames", data=frames, chunks=(1, 1000, 1000), compression="gzip")
    plan = explain(frames_into_a_buffer(paths))
    assert (plan.strategy, plan.reason[:12]) == ("rewritten", "Every worker")
    [payload] = [line for line in str(plan).splitlines() if line.startswith("  payload")]
    assert "batch[row] = frames[" in payload
    plain = [zlib.crc32(batch) for batch in frames_into_a_buffer(paths)]
    assert [zlib.crc32(batch) for batch in Loader(frames_into_a_buffer(paths), workers=2)] == plain


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_an_open_npz_file_works(tmp_path):
    np.savez(tmp_path / "a.npz", **{str(n): np.full((1, 3), n) for n in range(12)})
    with np.load(tmp_path / "a.npz") as file:
        assert ids(take(to_tf_dataset(file[str(n)] + load(0) for n in range(12)))) == list(
            range(12)
        )


def in_chunks(path):
    reader = pd.read_csv(path, iterator=True)
    for _ in range(12):
        chunk = reader.get_chunk(2)
        yield load_all(chunk["id"])


@parallel
def test_a_table_that_is_read_in_chunks_runs_in_parallel(tmp_path):
    pd.DataFrame({"id": range(24)}).to_csv(tmp_path / "a.csv")
    rows = take(to_tf_dataset(in_chunks(tmp_path / "a.csv"), workers=2))
    assert ids(rows) == list(range(24))
    assert len(pids(rows)) > 2


def shuffled_by_torch():
    import torch

    while True:
        for part in torch.randperm(12).split(2):
            rows = load_all(part.tolist())
            rows[:, 1] = torch.rand(2).numpy()
            yield rows


@parallel
def test_torch_draws_follow_the_seed_in_the_cursor_and_the_payload():
    pytest.importorskip("torch")
    one, three = (take(to_tf_dataset(shuffled_by_torch(), workers=n, seed=1), 18) for n in (1, 3))
    assert without_pids(one) == without_pids(three)
    assert len({tuple(ids(three[at : at + 6])) for at in (0, 6, 12)}) == 3


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_a_connection_that_is_tied_to_its_thread_gets_the_remedy():
    def query(connection):
        for (number,) in connection.execute("select 1 union select 2"):
            yield load_all([number])

    with pytest.raises(sqlite3.ProgrammingError, match="check_same_thread=False"):
        to_tf_dataset(query(sqlite3.connect(":memory:")))
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    assert ids(take(to_tf_dataset(query(connection)))) == [1, 2]


class Reshuffled:
    """Reorders its list through another name whenever it runs out."""

    def __init__(self):
        self.order = list(range(8))

    def by_item(self):
        while True:
            lists = []
            lists.append(self.order)
            for number in range(len(lists)):
                lists[number][:] = lists[number][3:] + lists[number][:3]
            for start in (0, 4):
                yield load_all(self.order[start : start + 4])

    def by_loop(self):
        start = 0
        while True:
            if start == 8:
                start = 0
                for held in (self.order,):
                    held[:] = held[3:] + held[:3]
            start += 4
            yield load_all(self.order[start - 4 : start])


@parallel
@pytest.mark.parametrize("form", ["by_item", "by_loop"])
def test_a_list_that_is_reordered_through_another_name_stays_parallel(form):
    rows = take(to_tf_dataset(getattr(Reshuffled(), form)(), workers=2), 20)
    assert ids(rows) == ids(itertools.islice(getattr(Reshuffled(), form)(), 20))
    assert len(pids(rows[-8:])) >= 2


def test_a_compiled_function_that_the_script_imports_by_name_reaches_the_workers(tmp_path):
    text = """
    import os, time, warnings
    from tfthroughput import Loader
    import numpy as np
    from cv2 import flip
    from scipy.special import expit

    def rows():
        for number in range(20):
            time.sleep(0.004)
            yield flip(expit(np.array([[0.0, np.inf]])), 1)[0].tolist(), os.getpid()

    values, pids = zip(*Loader(rows(), workers=2))
    assert values == ([1.0, 0.5],) * 20 and len(set(pids)) > 1
    """
    output_of(script(tmp_path, text))


def library_draws(package, pause_s):
    for _ in range(120):
        time.sleep(pause_s)
        yield library_draw(package)


def library_draw(package):
    if package == "cv2":
        import cv2

        return cv2.randu(np.zeros(2), 0, 1)
    import torch

    return torch.rand(2).numpy()


@pytest.mark.parametrize("package", ["cv2", "torch"])
def test_a_librarys_own_draws_do_not_depend_on_how_quick_the_source_is(package):
    pytest.importorskip(package)
    quick, slow = (take(Loader(library_draws(package, s), seed=1)) for s in (0, 0.004))
    assert np.array_equal(quick, slow) and len(np.unique(quick)) > 230
