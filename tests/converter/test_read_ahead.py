"""How late a change shows where what has been read ahead cannot be made again."""

import itertools
import time
import types

import keras
import numpy as np
import pytest

from tests.converter.test_keras import Noting, model
from tfthroughput import Loader, to_tf_dataset
from tfthroughput._core import pace

pytestmark = pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
MOST_LATE = 30


def level_of(settings):
    value = np.full((2, 1), settings["level"], "float32")
    return value, value


def lessons(settings):
    while True:
        yield level_of(settings)


WAYS = {
    "here": lambda wrap, settings: wrap(lessons(settings), workers=0, prefetch=2),
    "shuffled": lambda wrap, settings: wrap(lessons(settings), shuffle_buffer=2),
    "mapped here": lambda wrap, settings: wrap(
        itertools.count(), map_fn=lambda _: level_of(settings), workers=0
    ),
    "mapped": lambda wrap, settings: wrap(
        itertools.count(), map_fn=lambda _: level_of(settings), workers=2
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_between_epochs_is_few_batches_late_however_quick_the_model(way):
    settings, noting = {"level": 0}, Noting()
    steer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: settings.update(level=n))
    data = WAYS[way](to_tf_dataset, settings)
    model().fit(data, steps_per_epoch=200, epochs=4, callbacks=[steer, noting], verbose=0)
    assert [set(levels[MOST_LATE:]) for levels in noting.epochs] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("way", WAYS)
def test_little_is_read_ahead_of_a_slow_loop(way):
    settings, levels = {"level": 0}, []
    with WAYS[way](Loader, settings) as loader:
        for step, (x, _) in enumerate(itertools.islice(loader, 100)):
            time.sleep(0.02)
            levels.append(x[0, 0])
            settings["level"] = int(step >= 50)
    assert set(levels[51 + MOST_LATE :]) == {1}


def test_a_change_to_map_fn_after_a_peek_is_exact():
    offset = [0]
    data = to_tf_dataset((n for n in range(40)), map_fn=lambda n: n + offset[0], workers=0)
    next(iter(data))
    offset[0] = 100
    assert list(map(int, data)) == list(range(100, 140))


def test_a_variable_that_is_set_after_wrapping_shows_at_once():
    import tensorflow as tf

    class Rows:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return index + offset.numpy()

    offset = tf.Variable(0)
    mapped = to_tf_dataset(range(9), map_fn=lambda n: n + offset.numpy())
    indexed = to_tf_dataset(Rows())
    offset.assign(100)
    assert list(map(int, mapped)) == list(map(int, indexed)) == list(range(100, 109))


def test_blocks_shrink_as_soon_as_a_quick_consumer_slows_down(monkeypatch):
    now_s = 1.0
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(perf_counter=lambda: now_s))
    timed = pace.Pace()
    for _ in range(20_000):
        now_s += 1e-5
        timed.note_taken(1)
    assert timed.batches(0) > 100
    assert pace.Pace(timed.rate).batches(0) <= 16
    for _ in range(60):
        now_s += 0.01
        timed.note_taken(1)
    assert timed.batches(0) == 1
