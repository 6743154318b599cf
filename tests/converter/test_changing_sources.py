"""Sources that the user changes while they run, whose length varies, or that fill a list."""

import argparse
import itertools
import os
import re
import signal
import warnings

import numpy as np
import pytest

from tests.converter import forms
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


def started(method="batches"):
    parts = Lessons(), {"level": 0}, argparse.Namespace(level=0)
    iterator = iter(Loader(getattr(parts[0], method)(*parts[1:]), workers=2))
    return parts, iterator, take(iterator, 10)


EDITS = {
    "self.level": lambda lessons, *_: setattr(lessons, "level", 1),
    "settings['level']": lambda _, settings, __: settings.update(level=1),
    "options.level": lambda _, __, options: setattr(options, "level", 1),
    "self.extra": lambda lessons, *_: lessons.extra.append(0),
    "LEVEL": lambda *_: globals().update(LEVEL=1),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reaches_the_workers_from_the_stated_batch(name, monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0)
    parts, iterator, rows = started()
    with pytest.warns(ConverterWarning, match=re.escape(f"`{name}` was changed")) as caught:
        EDITS[name](*parts)
        rows += take(iterator, 60)
    (message,) = [str(warning.message) for warning in caught]
    first = int(re.search(r"from batch (\d+) on", message)[1])
    assert ids(rows) == [n + 1000 * (n >= first) for n in range(70)]
    assert len(pids(rows[-10:])) == 2


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("method", ["batches", "one_at_a_time"])
def test_edits_that_move_the_cursor_outlast_the_death_of_any_process(method):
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
    with pytest.warns(ConverterWarning, match="more than 4 batches.*once for each epoch"):
        assert steps_by_epoch(model, to_tf_dataset(wrap(Growing(2))), epochs=3)[-1] < 8
    data = to_tf_dataset(wrap(Growing(2)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConverterWarning)
        steps = [steps_by_epoch(model, data, initial_epoch=n, epochs=n + 1) for n in range(3)]
    assert steps == [[4], [6], [8]]


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_an_epoch_that_keras_empties_gets_a_warning_whose_advice_works():
    model, options = tiny_model(), {"epochs": 3, "steps_per_epoch": 5}
    with pytest.warns(ConverterWarning, match=r"ends after 5 batches.*dataset.repeat\(\)"):
        steps_by_epoch(model, to_tf_dataset(counting(5)), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConverterWarning)
        assert steps_by_epoch(model, to_tf_dataset(counting(5)).repeat(), **options) == [5, 5, 5]
        assert steps_by_epoch(model, to_tf_dataset(counting(5)), epochs=3) == [5, 5, 5]


def noting(samples, names):
    for sample in samples:
        names.append(sample)
        yield load_all([sample])


class Noting(forms.Slices):
    def __init__(self):
        super().__init__()
        self.names = []

    def __getitem__(self, index):
        self.names.append(index)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "make", [lambda: noting(range(2), []), lambda: noting(itertools.count(), []), Noting]
)
def test_a_list_that_the_source_fills_gets_a_warning(make):
    with pytest.warns(ConverterWarning, match="the list `names`.*`workers=0`"):
        take(Loader(make(), workers=2), 10)


def test_the_advice_for_a_list_that_the_source_fills_works():
    names = []
    assert ids(take(to_tf_dataset(noting(range(9), names), workers=0))) == names == list(range(9))


def test_another_loop_over_the_same_object_does_not_move_the_cursor():
    class Corpus:
        at = 0

        def batches(self):
            while True:
                self.at += 1
                yield load_all([self.at])

    corpus = Corpus()
    rows = take(iterator := iter(Loader(corpus.batches(), workers=2)), 20)
    with pytest.warns(ConverterWarning, match="`self.at` was changed.*only from the next epoch"):
        next(corpus.batches())
        assert ids(rows + take(iterator, 40)) == list(range(1, 61))
