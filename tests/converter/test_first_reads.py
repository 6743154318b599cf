"""Files that the script changes between wrapping a source and reading it."""

import itertools
import os
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.converter.helpers import load, tiny_model
from tfthroughput import Loader, to_tf_dataset

COUNT = 24


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "the data"
    write(folder, 1)
    return folder


def write(folder, value):
    folder.mkdir(exist_ok=True)
    np.save(folder / "labels.npy", np.full(COUNT, value))
    for number in range(COUNT):
        (folder / f"{number:02}.txt").write_text(str(value))
        cv2.imwrite(str(folder / f"{number:02}.png"), np.full((2, 2), value, "uint8"))


def read(path):
    load(0)
    return int(Path(path).read_text())


def read_once(folder):
    labels = np.load(folder / "labels.npy")
    for label in labels:
        load(0)
        yield int(label)


def read_each(folder):
    for number in range(COUNT):
        yield read(folder / f"{number:02}.txt")


def read_from_c(folder):
    for number in range(COUNT):
        load(0)
        yield int(cv2.imread(str(folder / f"{number:02}.png")).max())


def listed(folder):
    for path in sorted(folder.glob("*.txt")):
        load(0)
        yield int(path.stem)


def looked_for(folder):
    is_there = os.path.exists(folder / "99.txt")
    for _ in range(COUNT):
        load(0)
        yield int(is_there)


class Indexed:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return read(self.folder / f"{range(COUNT)[index]:02}.txt")


def rewrite(folder):
    write(folder, 2)
    (folder / "99.txt").write_text("2")


def swap(folder):
    folder.rename(folder.with_name("old"))
    rewrite(folder)


@pytest.mark.parametrize("change", [rewrite, swap])
@pytest.mark.parametrize("make", [read_once, read_each, read_from_c, listed, looked_for, Indexed])
def test_the_first_batches_come_from_the_files_as_they_are_when_read(folder, make, change):
    plain, before = make(folder), list(make(folder))
    with Loader(make(folder), workers=2) as loader:
        change(folder)
        assert list(loader) == list(plain) != before


def test_a_file_that_is_deleted_is_not_listed(folder):
    with Loader(listed(folder), workers=2) as loader:
        (folder / "20.txt").unlink()
        assert list(loader) == [n for n in range(COUNT) if n != 20]


def test_shards_and_map_fn_follow_their_files(folder):
    paths = sorted(map(str, folder.glob("*.txt")))
    with (
        Loader(read_each, shards=[folder, folder], workers=2) as sharded,
        Loader(iter(paths), map_fn=lambda path: read(str(path)), workers=2) as mapped,
    ):
        write(folder, 2)
        assert list(sharded) == [2] * 2 * COUNT
        assert list(mapped) == [2] * COUNT


def labelled(folder):
    for label in itertools.cycle(np.load(folder / "labels.npy")):
        yield np.zeros((1, 3)), np.full((1, 1), label + load(0)[1])


def test_fit_trains_on_labels_that_were_written_after_wrapping(folder):
    data = to_tf_dataset(labelled(folder), workers=2)
    write(folder, 7)
    assert tiny_model().fit(data, steps_per_epoch=6, verbose=0).history["loss"] == [7]


def test_one_file_of_a_batch_that_was_still_on_its_way(folder):
    data = to_tf_dataset(read_each(folder), workers=2)
    time.sleep(1.0)
    (folder / "05.txt").write_text("2")
    assert [int(value) for value in data] == [1 + (n == 5) for n in range(COUNT)]


def stamped(folder):
    began = time.time()
    for value in read_each(folder):
        yield value, began


def test_the_start_is_kept_if_only_other_files_change(folder):
    with Loader(stamped(folder), workers=2) as loader:
        wrapped = time.time()
        (folder / "notes").write_text("Nothing reads this.")
        assert next(loader)[1] < wrapped


def with_a_new_folder(folder):
    os.mkdir(folder / "out")
    yield from read_each(folder)


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_a_source_that_has_made_a_folder_is_not_started_again(folder):
    with Loader(with_a_new_folder(folder), workers=2) as loader:
        write(folder, 1)
        assert list(loader) == [1] * COUNT


def counted_in_a_file(folder):
    while (number := read(folder / "00.txt")) < COUNT:
        (folder / "00.txt").write_text(str(number + 1))
        yield number


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_a_source_that_changes_its_own_files_is_not_started_again(folder):
    with Loader(counted_in_a_file(folder), workers=2) as loader:
        assert list(loader) == list(range(1, COUNT))
