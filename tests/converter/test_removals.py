"""Sources that delete or move their files as they go, as the reader of a queue does."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.converter.helpers import load
from tfthroughput import Loader, explain, to_tf_dataset
from tfthroughput._util.notices import ConverterWarning

COUNT = 24
pytestmark = pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        (tmp_path / f"{number:02}.txt").write_text(str(number))
    time.sleep(0.05)
    return tmp_path


def left_in(folder):
    return sorted(int(path.stem) for path in folder.glob("*.txt"))


def read(path):
    load(0)
    return int(path.read_text())


def move(path):
    shutil.move(path, path.with_suffix(".done"))


def quietly(path):
    with contextlib.suppress(BaseException):
        os.remove(path)


def by_a_shell(path):
    os.system(f'{"del" if os.name == "nt" else "rm -f"} "{path}"')


def by_a_program(path):
    subprocess.run(
        ["move" if os.name == "nt" else "mv", path, f"{path}.done"], shell=os.name == "nt"
    )


def before_yielding(folder, first, take):
    for path in sorted(folder.glob("*.txt")):
        if (number := read(path)) >= first:
            take(path)
        yield number


def after_yielding(folder, first, take):
    for path in sorted(folder.glob("*.txt")):
        yield (number := read(path))
        if number >= first:
            take(path)


def shuffled(folder, first):
    paths = sorted(folder.glob("*.txt"))
    random.shuffle(paths)
    for count, path in enumerate(paths):
        yield read(path)
        if count >= first:
            path.unlink()


@pytest.mark.parametrize("take", [Path.unlink, move, quietly, by_a_shell, by_a_program])
@pytest.mark.parametrize("first", [0, 9])
@pytest.mark.parametrize("make", [before_yielding, after_yielding])
def test_each_file_is_delivered_once_and_then_gone(folder, make, first, take):
    numbers = [int(number) for number in to_tf_dataset(make(folder, first, take), workers=2)]
    assert numbers == list(range(COUNT))
    assert left_in(folder) == list(range(first))


@pytest.mark.parametrize("wrap", [Loader, to_tf_dataset])
@pytest.mark.parametrize("first", [0, 2, 9])
def test_a_shuffled_queue_loses_nothing_to_a_peek(folder, wrap, first):
    data = wrap(shuffled(folder, first), workers=2)
    batches = iter(data)
    peeked = int(next(batches))
    time.sleep(1.0)
    del batches
    rest = [int(number) for number in data]
    assert sorted({peeked, *rest}) == list(range(COUNT))
    assert len(set(rest)) == len(rest)


@pytest.mark.parametrize("options", [{"map_fn": abs}, {"shuffle_buffer": 3}, {"cache": True}])
def test_later_stages_get_each_file_once(folder, options):
    numbers = Loader(before_yielding(folder, 2, os.remove), workers=2, **options)
    assert sorted(map(int, numbers)) == list(range(COUNT))


def test_an_edit_does_not_have_the_queue_read_again(folder):
    offset = [0]

    def shifted():
        for number in before_yielding(folder, 3, os.remove):
            yield number, offset[0]

    with Loader(shifted(), workers=2) as loader:
        first = list(itertools.islice(loader, 10))
        offset[0] = 1
        assert [number for number, _ in first + list(loader)] == list(range(COUNT))


def by_shard(folder, digit):
    for path in sorted(folder.glob(f"{digit}?.txt")):
        yield read(path)
        path.unlink()


def test_explain_removes_nothing(folder):
    assert "deletes or moves" in str(explain(shuffled(folder, 2)))
    assert "deletes or moves" in str(explain(functools.partial(by_shard, folder), shards=[0, 1]))
    assert left_in(folder) == list(range(COUNT))


def test_a_loader_that_is_never_read_removes_nothing(folder):
    with Loader(before_yielding(folder, 2, os.remove), workers=2):
        time.sleep(1.0)
    assert left_in(folder) == list(range(COUNT))


def test_shards_that_list_their_files_deliver_each_once(folder):
    numbers = Loader(functools.partial(by_shard, folder), shards=[0, 1, 2], workers=2)
    assert sorted(numbers) == list(range(COUNT))
    assert not left_in(folder)


def marked(folder, first):
    """Skips what has a mark, so that no iteration may be done twice."""
    (folder / "done").mkdir(exist_ok=first != 1)
    for path in sorted(folder.glob("*.txt")):
        if path.with_suffix(".mark").exists():
            continue
        if (number := read(path)) >= first:
            path.with_suffix(".mark").write_text("")
            patiently(path)
        yield number


def patiently(path):
    while path.exists():
        with contextlib.suppress(PermissionError):
            shutil.move(path, path.parent / "done")


@pytest.mark.parametrize("first", [0, 1])
def test_what_a_source_has_done_before_a_removal_is_not_done_again(folder, first):
    assert list(Loader(marked(folder, first), workers=2)) == list(range(COUNT))
    assert left_in(folder) == list(range(first))


def test_the_advice_for_a_loop_that_removes_files_makes_it_parallel(folder):
    with pytest.warns(ConverterWarning, match="Leave the files where they are until the epoch"):
        assert list(Loader(marked(folder, 0), workers=2)) == list(range(COUNT))

    def afterwards():
        paths = sorted((folder / "done").glob("*.txt"))
        for path in paths:
            time.sleep(0.03)
            yield read(path), os.getpid()
        for path in paths:
            path.unlink()

    numbers, pids = zip(*Loader(afterwards(), workers=2), strict=True)
    assert list(numbers) == list(range(COUNT))
    assert len(set(pids)) > 1
    assert not left_in(folder / "done")


def test_workers_that_are_in_step_remove_files_themselves(folder):
    for number in range(COUNT, 70):
        (folder / f"{number}.txt").write_text(str(number))
    time.sleep(0.05)
    assert list(Loader(marked(folder, 50), workers=1)) == list(range(70))
    assert left_in(folder) == list(range(50))


class Hard:
    """Keeps the files of hard samples only."""

    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.txt"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if (number := read(self.paths[index])) >= 12:
            self.paths[index].unlink()
        return number


@pytest.mark.parametrize("seed", range(4))
def test_an_indexed_source_that_removes_some_of_its_files(folder, seed):
    assert sorted(Loader(Hard(folder), shuffle=True, seed=seed, workers=3)) == list(range(COUNT))
    assert left_in(folder) == list(range(12))


def with_new_games(folder):
    for _ in range(60):
        yield int(load(-1)[0])
    yield from before_yielding(folder, 0, os.remove)


def test_files_that_have_come_since_wrapping_are_delivered_once(tmp_path):
    with Loader(with_new_games(tmp_path), workers=2) as loader:
        first = [next(loader) for _ in range(2)]
        for number in range(COUNT):
            (tmp_path / f"{number:02}.txt").write_text(str(number))
        assert first + list(loader) == [-1] * 60 + list(range(COUNT))


def consume(path):
    number = read(Path(str(path)))
    os.remove(str(path))
    return number


def names(folder, _held):
    yield from map(str, sorted(folder.glob("*.txt")))


@pytest.mark.parametrize("held", [None, queue.Queue()], ids=["in workers", "in process"])
def test_a_map_fn_that_removes_its_files_loses_none_to_a_peek(folder, held):
    with pytest.warns(ConverterWarning, match=r"deletes or moves `\d+.txt`"):
        loader = Loader(names(folder, held), map_fn=consume, workers=2)
    assert next(iter(loader)) == 0
    assert list(loader) == list(range(COUNT))


def buffered(folder):
    paths = sorted(folder.glob("*.txt"), reverse=True)
    for path in paths:
        yield read(path)
    for path in paths:
        path.unlink()


def test_files_that_arrive_in_mid_epoch_are_left_for_the_next(folder):
    with Loader(buffered(folder), workers=2) as loader:
        numbers = [next(loader) for _ in range(3)]
        (folder / "50.txt").write_text("50")
        assert numbers + list(loader) == list(reversed(range(COUNT)))
    assert left_in(folder) == [50]


def through_temporary_files(folder):
    for path in sorted(folder.glob("*.txt")):
        own = Path(tempfile.mkdtemp(dir=folder))
        shutil.copy(path, own / "part")
        os.replace(own / "part", own / "whole")
        number = read(own / "whole")
        time.sleep(0.03)  # That is worth handing out on any machine.
        shutil.rmtree(own)
        path.with_suffix(".last").unlink(missing_ok=True)  # It is from the epoch before.
        shutil.copy(path, path.with_suffix(".last"))
        yield number, os.getpid()


def test_a_source_that_removes_its_own_temporary_files_stays_parallel(folder):
    loader = Loader(functools.partial(through_temporary_files, folder), workers=2)
    for _ in range(2):
        numbers, pids = zip(*loader, strict=True)
        assert list(numbers) == list(range(COUNT))
        assert len(set(pids)) > 1


def in_a_child(pause_s, folder):
    paths = sorted(folder.glob("*.txt"))
    time.sleep(pause_s)  # Meanwhile another copy of the source removes the first of them.
    for path in paths:
        number = read(path)
        child = multiprocessing.get_context("fork").Process(target=lambda: path.unlink())  # noqa: B023
        child.start()
        child.join()
        yield number, child.exitcode


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot fork")
@pytest.mark.parametrize("pause_s", [0.0, 0.5])
def test_a_process_that_the_source_forks_may_remove_files(folder, pause_s):
    loader = Loader(functools.partial(in_a_child, pause_s), shards=[folder], workers=1)
    assert list(loader) == [(number, 0) for number in range(COUNT)]
    assert not left_in(folder)
