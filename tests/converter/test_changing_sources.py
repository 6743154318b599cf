"""Sources that the user changes while they run, or whose length varies."""

import argparse
import os
import re
import signal
import warnings

import numpy as np
import pytest

from tests.converter.helpers import (
    counting,
    ids,
    load,
    load_all,
    pids,
    steps_by_epoch,
    take,
    tiny_model,
)
from tfthroughput import Loader, to_tf_dataset
from tfthroughput._data import revision
from tfthroughput._util.notices import ConverterWarning

LEVEL = 0


class Lessons:
    level = 0

    def __init__(self):
        self.size, self.extra = 1, []

    def batches(self, settings, options):
        extra, at = self.extra, 0
        while True:
            level = self.level + settings["level"] + options.level + LEVEL + len(extra)
            yield load_all([at + n + 1000 * level for n in range(self.size)])
            at += self.size

    def one_at_a_time(self, *_):
        sample = 0
        while True:
            sample = int(load(sample)[0]) + 1
            yield load_all([sample - 1 + 1000 * self.level])


def in_two_workers(source):
    return Loader(source, workers=2)


def started(method="batches", wrap=in_two_workers):
    parts = Lessons(), {"level": 0}, argparse.Namespace(level=0)
    iterator = iter(wrap(getattr(parts[0], method)(*parts[1:])))
    return parts, iterator, take(iterator, 10)


EDITS = {
    "self.level": lambda lessons, *_: setattr(lessons, "level", 1),
    "settings['level']": lambda _, settings, __: settings.update(level=1),
    "options.level": lambda _, __, options: setattr(options, "level", 1),
    "self.extra": lambda lessons, *_: lessons.extra.append(0),
    "LEVEL": lambda *_: globals().update(LEVEL=1),
}


@pytest.fixture
def edits_are_frequent(monkeypatch):
    """Leaves no time for going back to where an edit was made."""
    monkeypatch.setattr(revision, "_CREDIT_S", 0.0)


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_shows_in_the_next_batch_and_the_workers_go_on(name, monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0)
    parts, iterator, rows = started()
    EDITS[name](*parts)
    rows += take(iterator, 60)
    assert ids(rows) == [n + 1000 * (n >= 10) for n in range(70)]
    assert len(pids(rows[-10:])) >= 2


@pytest.mark.usefixtures("edits_are_frequent")
@pytest.mark.parametrize("name", EDITS)
def test_frequent_edits_reach_the_workers_from_the_stated_batch(name, monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0)
    parts, iterator, rows = started()
    with pytest.warns(ConverterWarning, match=re.escape(f"`{name}` was changed")) as caught:
        EDITS[name](*parts)
        rows += take(iterator, 60)
    (message,) = [str(warning.message) for warning in caught]
    first = int(re.search(r"from batch (\d+) on", message)[1])
    assert ids(rows) == [n + 1000 * (n >= first) for n in range(70)]
    assert len(pids(rows[-10:])) >= 2


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("method", ["batches", "one_at_a_time"])
def test_edits_give_what_the_plain_generator_does_through_the_death_of_any_process(method):
    def run(wrap):
        (lessons, _, _), iterator, rows = started(method, wrap)
        for level in (1, 2, 3):
            lessons.level, lessons.size = level, 1 + level % 2
            rows += take(iterator, 20)
            if (pid := int(rows[-1][0, 2])) != os.getpid():
                os.kill(pid, getattr(signal, "SIGKILL", 9))
            rows += take(iterator, 20)
        return ids(rows)

    assert run(in_two_workers) == run(iter)


@pytest.mark.usefixtures("edits_are_frequent")
@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("method", ["batches", "one_at_a_time"])
def test_late_edits_that_move_the_cursor_outlast_the_death_of_any_process(method):
    (lessons, _, _), iterator, rows = started(method)
    for level in (1, 2, 3):
        lessons.level, lessons.size = level, 1 + level % 2
        rows += take(iterator, 50)
        assert ids(rows)[-1] // 1000 == level
        os.kill(int(rows[0 if level == 1 else -1][0, 2]), getattr(signal, "SIGKILL", 9))
    found = ids(rows)
    assert [sample % 1000 for sample in found] == list(range(len(found)))
    assert found == sorted(found)


def test_an_edit_that_cannot_be_sent_gets_a_warning():
    (lessons, _, _), iterator, _ = started()
    with pytest.warns(ConverterWarning, match="`self.level` was changed.*`workers=0`"):
        lessons.level = (n for n in [1])
        next(lessons.level)
        take(iterator, 60)


class Growing:
    def __init__(self, step):
        self.length, self.step = 4, step

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return load_all([index] * self.length), np.zeros(self.length)

    def on_epoch_end(self):
        self.length += self.step


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("convert", [Loader, to_tf_dataset])
@pytest.mark.parametrize("step", [1, -1])
def test_a_length_and_a_batch_size_may_change_between_epochs(convert, step):
    data = convert(Growing(step), workers=2)
    for length in (4, 4 + step, 4 + 2 * step):
        assert len(data) == length
        assert [len(rows) for rows in take(data)] == [length] * length


def growing_generator(source):
    def batches():
        yield from map(source.__getitem__, range(len(source)))
        source.on_epoch_end()

    return batches


@pytest.mark.parametrize("wrap", [lambda source: source, growing_generator], ids=["known", "not"])
def test_an_epoch_that_keras_cuts_gets_a_warning_whose_advice_works(wrap):
    model = tiny_model()
    with pytest.warns(
        ConverterWarning, match="more batches than an earlier one.*once for each epoch"
    ):
        assert steps_by_epoch(model, to_tf_dataset(wrap(Growing(2))), epochs=3)[-1] < 8
    data = to_tf_dataset(wrap(Growing(2)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConverterWarning)
        steps = [steps_by_epoch(model, data, initial_epoch=n, epochs=n + 1) for n in range(3)]
    assert steps == [[4], [6], [8]]


@pytest.mark.filterwarnings("error")
def test_a_source_that_ends_with_one_of_kerases_epochs_leaves_none_empty():
    data = to_tf_dataset(counting(10))
    assert steps_by_epoch(tiny_model(), data, epochs=5, steps_per_epoch=5) == [5] * 5


class Corpus:
    def __init__(self):
        self.reset()

    def reset(self):
        self.at = 0

    def batches(self):
        while True:
            rows = load_all([self.at])
            self.at += 1
            yield rows

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        return load_all([self.at - 1])


@pytest.mark.parametrize("convert", [Loader, to_tf_dataset])
@pytest.mark.parametrize("source_of", [Corpus.batches, iter], ids=["generator", "iterator"])
def test_a_reset_or_another_loop_moves_the_source_as_it_would_the_plain_one(convert, source_of):
    def run(wrap):
        corpus = Corpus()
        rows = take(iterator := iter(wrap(source_of(corpus))), 20)
        places = [corpus.at]
        corpus.reset()
        rows += take(iterator, 12)
        next(corpus.batches())
        return ids(rows + take(iterator, 12)), [*places, corpus.at]

    assert run(lambda source: convert(source, workers=2)) == run(iter)


def looking_up(labels):
    while True:
        for row in range(0, len(labels), 50_000):
            yield load_all([labels[row]])


def test_an_edit_to_a_large_array_shows_in_the_next_loop():
    labels = np.zeros(1_000_000, int)
    loader = Loader(looking_up(labels), workers=2)
    for count in range(3):
        assert ids(take(loader, 20)) == [1] * count + [0] * (20 - count)
        labels[50_000 * count] = 1


class Augments:
    def __init__(self):
        self.augment, self.losses, self.step = abs, [], 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return load_all([self.augment(index)])


def test_a_new_function_shows_in_the_next_batch_of_an_indexed_source():
    source = Augments()
    rows = take(iterator := iter(Loader(source, workers=2)), 10)
    source.augment = lambda index: -index
    assert ids(rows + take(iterator)) == [*range(10), *range(-10, -40, -1)]


@pytest.mark.usefixtures("edits_are_frequent")
@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_what_the_source_never_reads_may_change_freely():
    source = Augments()
    for _ in Loader(source, workers=2):
        source.step += 1
        source.losses.append(0.5)
    assert source.step == len(source.losses) == 40


def read_here(number):
    return load(np.load(f"{number % 4}.npy").item())


def from_relative_paths():
    number = 0
    while True:
        yield read_here(number)[None]
        number += 1


class RelativePaths:
    def __len__(self):
        return 100

    def __getitem__(self, number):
        return read_here(number)[None]


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("make", [from_relative_paths, RelativePaths])
@pytest.mark.parametrize("reuse", [False, True])
def test_a_new_working_folder_shows_in_the_next_batch(make, reuse, tmp_path, monkeypatch):
    for first in (0, 40):
        (tmp_path / str(first)).mkdir()
        for number in range(4):
            np.save(tmp_path / f"{first}/{number}.npy", first + number)
    monkeypatch.chdir(tmp_path / "0")
    with Loader(make(), workers=2, reuse=reuse) as loader:
        rows = take(iterator := iter(loader), 10)
        monkeypatch.chdir(tmp_path / "40")
        rows += take(iterator, 30)
        monkeypatch.chdir(tmp_path / "0")
        rows += take(iterator, 30)
    assert ids(rows) == [n % 4 + 40 * (10 <= n < 40) for n in range(70)]
    assert os.path.samefile(".", tmp_path / "0")
