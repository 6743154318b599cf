"""Sources that change the working folder or an environment variable as they run."""

import os
import warnings
from pathlib import Path

import pytest

from tests.converter.helpers import load, take
from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning

enter = os.chdir


@pytest.fixture
def folders(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "name").write_text(name)
    monkeypatch.chdir(tmp_path / "a")
    monkeypatch.setenv("DATA_FOLDER", str(tmp_path / "a"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConverterWarning)  # They may have to run in one piece.
        yield str(tmp_path / "a"), str(tmp_path / "b")


def read(number, folder="."):
    load(number)
    return Path(folder, "name").read_text()


def in_the_loop(other):
    for number in range(40):
        if number == 20:
            os.chdir(other)
        yield read(number)


def under_another_name(other):
    for number in range(40):
        name = read(number)
        if (number, name) == (19, "a"):
            enter(other)
        yield name


def round_the_loop(other):
    for folder in (os.getcwd(), other):
        os.chdir(folder)
        for number in range(20):
            yield read(number)


class Indexed:
    def __init__(self, other):
        self.other = other

    def __len__(self):
        return 40

    def __getitem__(self, number):
        if range(40)[number] == 20:
            os.chdir(self.other)
        return read(number)


@pytest.mark.parametrize("make", [in_the_loop, under_another_name, round_the_loop, Indexed])
def test_a_source_that_changes_folder_moves_its_later_batches_and_the_script(make, folders):
    with Loader(make(folders[1]), workers=2) as loader:
        assert "".join(map(str, loader)) == "a" * 20 + "b" * 20
    assert read(0) == "b"


def by_update(other):
    for number in range(40):
        if number == 20:
            os.environ.update(DATA_FOLDER=other)
        yield read(number, os.environ["DATA_FOLDER"])


def by_what_was_loaded(other):
    for number in range(40):
        name = read(number, os.getenv("DATA_FOLDER"))
        if (number, name) == (19, "a"):
            os.environ["DATA_FOLDER"] = other
        yield name


@pytest.mark.parametrize("make", [by_update, by_what_was_loaded])
def test_a_variable_that_the_loop_sets_reaches_its_later_batches_and_the_script(make, folders):
    with Loader(make(folders[1]), workers=2) as loader:
        assert "".join(map(str, loader)) == "a" * 20 + "b" * 20
    assert os.environ["DATA_FOLDER"] == folders[1]


def at_the_start(other):
    os.chdir(other)
    for number in range(40):
        yield read(number)


def test_the_script_moves_when_the_source_is_read_and_not_when_it_is_wrapped(folders):
    with Loader(at_the_start(folders[1]), workers=2) as loader:
        assert read(0) == "a"
        assert take(iter(loader), 10) == ["b"] * 10
        assert read(0) == "b"


class Absolute:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 8

    def __getitem__(self, number):
        return read(range(8)[number], self.folder)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not delete a folder that is in use")
def test_absolute_paths_need_no_working_folder(folders, tmp_path):
    with Loader(Absolute(folders[1]), workers=2) as loader:
        assert list(loader) == ["b"] * 8
        (tmp_path / "gone").mkdir()
        os.chdir(tmp_path / "gone")
        (tmp_path / "gone").rmdir()
        assert list(loader) == ["b"] * 8
        with Loader(Absolute(folders[0]), workers=2) as other:
            assert list(other) == ["a"] * 8
