"""Going on from where a stream stopped: `restart=False`, `next`, `start` and `state_dict`."""

import itertools
import json
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.converter import forms
from tests.converter.helpers import (
    counting,
    ids,
    load,
    load_all,
    output_of,
    script,
    take,
    tiny_model,
    without_pids,
)
from tfthroughput import Loader, to_tf_dataset
from tfthroughput._util.notices import ConverterWarning

quiet = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
either = pytest.mark.parametrize("convert", [Loader, to_tf_dataset])


class Rewinds:
    def __init__(self):
        self.order, self.at = list(range(6)), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.order):
            self.at, self.order = 0, self.order[1:] + self.order[:1]
            raise StopIteration
        self.at += 1
        return load_all([self.order[self.at - 1]])


class RunsOut(Rewinds):
    def __next__(self):
        if self.at == len(self.order):
            raise StopIteration
        return super().__next__()


@quiet
@pytest.mark.parametrize("wrap", [iter, lambda source: source.__next__], ids=["iterator", "call"])
def test_an_iterator_that_rewinds_itself_keeps_that_and_any_other_starts_afresh(wrap):
    plain, rewinds, runs_out = Rewinds(), Loader(wrap(Rewinds())), Loader(wrap(RunsOut()))
    assert [ids(rewinds) for _ in range(3)] == [ids(plain) for _ in range(3)]
    assert [ids(runs_out) for _ in range(3)] == [list(range(6))] * 3


def mean_targets(data, fits):
    model = tiny_model()
    model.set_weights([np.zeros((3, 1)), np.zeros(1)])
    return [model.fit(data, steps_per_epoch=10, verbose=0).history["loss"][0] for _ in range(fits)]


def test_one_fit_for_each_epoch_gets_a_warning_whose_advice_works():
    with pytest.warns(ConverterWarning, match="pass `restart=False`"):
        assert mean_targets(to_tf_dataset(counting(), workers=2), 2) == [4.5, 4.5]
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConverterWarning)
        assert mean_targets(to_tf_dataset(counting(), restart=False), 3) == [4.5, 14.5, 24.5]


def test_a_hand_written_loop_of_short_epochs_is_warned_and_validation_is_not():
    def validate(loader):
        return take(loader, 10)

    loader = Loader(counting())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConverterWarning)
        assert ids(validate(loader)) == ids(validate(loader))
    loader = Loader(counting())
    with pytest.warns(ConverterWarning, match="restart=False"):
        assert [ids(take(loader, 3)) for _ in range(5)] == [[0, 1, 2]] * 5


@quiet
@either
@pytest.mark.parametrize("workers", [0, 2])
def test_without_restart_iterations_share_one_stream(convert, workers):
    data = convert(counting(12), workers=workers, restart=False)
    older = iter(data)
    parts = [take(older, 3), take(data, 2), [next(data)[0]], take(older, 1), take(data, 5)]
    assert [ids(take(part)) for part in parts] == [[0, 1, 2], [3, 4], [5], [6], [7, 8, 9, 10, 11]]
    assert ids(take(data)) == list(range(12))


@quiet
@either
def test_next_goes_on_through_the_stream_and_then_the_next_epoch(convert):
    data = convert(counting(10), workers=2)
    assert [int(next(data)[1][0]) for _ in range(10)] == list(range(10))
    assert next(data, None) is None
    assert int(next(data)[1][0]) == 0
    assert ids(take(data)) == list(range(10))


def samples(count):
    for sample in np.random.permutation(count):
        yield load(sample, augment=True)


def shard(number):
    yield from (load_all([10 * number + n], augment=True) for n in range(5))


def redrawn(row):
    return row + np.array([0, np.random.rand(), 0])


class Counts(forms.Slices):
    """Its loading keeps state that no reading of the code shows."""

    def __getitem__(self, index):
        vars(self).update(calls=vars(self).get("calls", 0) + 1)
        return load_all([self.calls], augment=True)


SOURCES = {
    "endless": lambda: {"source": forms.wrapping_cursor(True)},
    "with a tail": lambda: {"source": forms.fill_and_skip(True)},
    "indexed": lambda: {"source": forms.Slices(augment=True)},
    "hidden state": lambda: {"source": Counts()},
    "rewinding": lambda: {"source": Rewinds()},
    "sharded": lambda: {"source": shard, "shards": range(3)},
    "stages": lambda: {"source": samples(40), "shuffle_buffer": 3, "batch_size": 3},
    "cached": lambda: {"source": samples(20), "cache": True, "map_fn": redrawn, "batch_size": 3},
}


def stream(data, count):
    return take(itertools.chain.from_iterable(itertools.repeat(data)), count)


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_a_resumed_run_equals_the_unbroken_one(name):
    unbroken = Loader(**SOURCES[name](), seed=3, workers=2)
    batches = itertools.chain.from_iterable(itertools.repeat(unbroken))
    expected = take(batches, 25)
    state = json.loads(json.dumps(unbroken.state_dict()))
    expected = without_pids(expected + take(batches, 12))
    for start in (6, 25):
        resumed = Loader(**SOURCES[name](), seed=3, workers=3, start=start)
        assert without_pids(stream(resumed, 12)) == expected[start : start + 12]
    restored = Loader(**SOURCES[name](), workers=1)
    restored.load_state_dict(state)
    assert restored.state_dict() == state
    assert without_pids(stream(restored, 12)) == expected[25:]


def test_a_source_in_this_process_resumes_without_losing_what_was_read_ahead():
    assert ids(take(Loader(counting(9), workers=0, seed=1, start=2))) == list(range(2, 9))


def logged(sample, log):
    with open(log, "a") as file:
        print(sample, file=file)
    return load_all([sample])


@quiet
def test_skipped_batches_are_not_loaded(tmp_path):
    log = tmp_path / "log"
    loader = Loader((logged(n, log) for n in itertools.count()), seed=1, workers=2, start=5000)
    assert ids(take(loader, 3)) == [5000, 5001, 5002]
    assert len(log.read_text().split()) < 150


@quiet
def test_a_variable_is_read_when_iteration_begins_even_after_a_peek():
    import keras

    step = keras.Variable(0, dtype="int64")
    data = to_tf_dataset(forms.Slices(), seed=1, start=step)
    assert ids(take(data, 1)) == [0, 1, 2, 3]
    step.assign(10)
    assert (len(data), ids(take(data))) == (6, list(range(16, 22)))
    assert ids(take(data)) == list(range(22))


def test_a_version_1_state_loads():
    loader = Loader(forms.Slices())
    loader.load_state_dict(json.loads(Path(__file__).with_name("state-1.json").read_text()))
    assert ids(take(loader)) == list(range(8, 22))


def test_what_cannot_be_resumed_is_refused():
    with pytest.raises(ValueError, match="same `seed`"):
        Loader(counting(), start=3)
    with pytest.raises(ValueError, match="`start` must be a whole number"):
        Loader(counting(), seed=1, start=-1)
    loader = Loader(forms.Slices())
    state = loader.state_dict()
    for bad, message in [
        ("state.json", "what `state_dict"),
        ({**state, "version": 2}, "Upgrade"),
        ({**state, "position": -1}, "damaged"),
        ({**state, "options": {**state["options"], "batch_size": 4}}, "saved with batch_size=4"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(bad)
    take(loader)
    with pytest.raises(ValueError, match="cannot go back"):
        loader.load_state_dict(state)


RESUMED = """
    import os, signal, sys
    import keras, numpy as np
    from tests.converter import forms
    from tfthroughput import to_tf_dataset

    def weights(backup, kill_at=None):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.1), "mae")
        source = ((rows[0][:, :2], rows[0][:, 1]) for rows, _ in forms.wrapping_cursor(True))
        data = to_tf_dataset(source, seed=1, start=model.optimizer.iterations)
        def kill(step, logs):
            if int(model.optimizer.iterations.numpy()) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        callbacks = [keras.callbacks.BackupAndRestore(backup)]
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=kill))
        model.fit(data, steps_per_epoch=10, epochs=4, callbacks=callbacks, verbose=0)
        return [w.tolist() for w in model.get_weights()]

    if not os.path.exists("killed"):
        weights("killed", kill_at=25)
    print("SAME", weights("killed") == weights("unbroken"))
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_fit_that_is_resumed_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    output_of(script(tmp_path, RESUMED), -signal.SIGKILL)
    assert "SAME True" in output_of(script(tmp_path, RESUMED))
