"""What the installed Keras does with a source, it does with the converted one."""

import itertools
import time
import warnings

import keras
import numpy as np
import pytest

from tfthroughput import to_tf_dataset

IS_KERAS_2 = not hasattr(keras, "ops")
# These go on with one iterator of a plain dataset, and have an empty epoch where that ends.
READS_ON = not IS_KERAS_2 and tuple(map(int, keras.__version__.split(".")[:2])) < (3, 7)
pytestmark = pytest.mark.filterwarnings("ignore:Your (`PyDataset` class|input ran out)")


def batch(number, dtype="float32"):
    time.sleep(0.003)
    return np.full((2, 1), number, dtype), np.full((2, 1), number, dtype)


def numbered():
    yield from map(batch, itertools.count())


def sequence(count=10):
    """Keras is imported here, so that the workers need not."""
    return type("Numbered", (Numbered, keras.utils.Sequence), {})(count)


class Numbered:
    """Each epoch's numbers start at the next hundred."""

    def __init__(self, count):
        self.count, self.first = count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return batch(self.first + index)

    def on_epoch_end(self):
        self.first += 100


class Noting(keras.callbacks.Callback):
    """Notes the number of each batch, by epoch. With a learning rate of 0, that is its loss."""

    def __init__(self):
        super().__init__()
        self.epochs = []

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs.append([])

    def on_train_batch_begin(self, batch, logs=None):
        self.model.reset_metrics()

    def on_train_batch_end(self, batch, logs=None):
        self.epochs[-1].append(round(float(logs["loss"])))


def model(shape=(1,), *layers, kernel="zeros", loss="mae"):
    dense = keras.layers.Dense(1, kernel_initializer=kernel)
    made = keras.Sequential([*([keras.Input(shape)] if shape else []), *layers, dense])
    made.compile(keras.optimizers.SGD(0.0), loss)
    return made


def trained_on(data, built=True, **options):
    noting = Noting()
    model((1,) if built else None).fit(data, callbacks=[noting], verbose=0, **options)
    return noting.epochs


@pytest.mark.parametrize("workers", [0, 2])
def test_fit_shuffles_a_sequence_unless_told_not_to_and_says_nothing(workers):
    data, whole = to_tf_dataset(sequence(16), workers=workers), list(range(16))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*shuffle")
        orders = [[n % 100 for n in epoch] for epoch in trained_on(data, epochs=3)]
    assert [sorted(order) for order in orders] == [whole] * 3
    assert len({*map(tuple, orders), tuple(whole)}) == 4
    assert trained_on(data, shuffle=False) == [[300 + n for n in whole]]
    assert model(kernel="ones").predict(data, verbose=0)[::2, 0].tolist() == [
        400 + n for n in whole
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("built", [True, False])
def test_hooks_run_after_each_of_kerases_epochs_and_the_next_batch_shows_it(workers, built):
    source, validation = sequence(12), sequence()
    options = {"validation_data": to_tf_dataset(validation, workers=workers), "validation_steps": 2}
    data = to_tf_dataset(source, workers=workers)
    epochs = trained_on(data, built, steps_per_epoch=4, epochs=3, shuffle=False, **options)
    # Keras 2 starts a Sequence again in each epoch, and Keras 3 goes on.
    starts = [0, 100, 200] if IS_KERAS_2 else [0, 104, 208]
    assert epochs == [list(range(start, start + 4)) for start in starts]
    assert source.first == validation.first == 300


@pytest.mark.skipif(READS_ON, reason="the count of steps does not tell of an empty epoch")
def test_a_resumed_fit_has_the_batches_and_the_hooks_of_an_unbroken_one():
    options = {"steps_per_epoch": 4, "epochs": 5}
    unbroken = trained_on(to_tf_dataset(sequence(12), seed=1), **options)
    resumed = to_tf_dataset(sequence(12), seed=1, start=12)
    assert trained_on(resumed, initial_epoch=3, **options) == unbroken[3:]


@pytest.mark.parametrize("built", [True, False])
def test_fits_go_on_with_a_generator_and_validation_starts_again(built):
    data, held_out = to_tf_dataset(numbered()), to_tf_dataset(numbered())
    assert [trained_on(data, built, steps_per_epoch=3) for _ in range(2)] == [
        [[0, 1, 2]],
        [[3, 4, 5]],
    ]
    for validation in (held_out, *([] if READS_ON else [held_out.prefetch(2)]), data):
        options = {"validation_data": validation, "validation_steps": 3, "verbose": 0}
        history = model().fit(data, steps_per_epoch=2, epochs=2, **options).history
        assert history["val_loss"] == [1, 1]
    assert trained_on(data, steps_per_epoch=2) == [[14, 15] if READS_ON else [18, 19]]


def test_next_takes_a_size_that_the_first_batches_did_not_have():
    data = to_tf_dataset(np.zeros((2, 4 + n // 9)) for n in range(12))
    assert [next(data).shape[1] for _ in range(12)] == [4] * 9 + [5] * 3


def test_predict_fills_the_list_of_names_and_no_more():
    def naming(names):
        for number in itertools.count():
            names.append(number)
            yield batch(number)

    names = []
    rows = model(kernel="ones").predict(to_tf_dataset(naming(names)), steps=12, verbose=0)
    assert rows[::2, 0].tolist() == names == list(range(12))


def test_a_callbacks_change_shows_from_the_first_batch_of_its_epoch():
    def lessons(settings):
        while True:
            yield batch(settings["level"])

    settings, noting = {"level": -1}, Noting()
    steer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: settings.update(level=n))
    data = to_tf_dataset(lessons(settings))
    model().fit(data, steps_per_epoch=4, epochs=3, callbacks=[steer, noting], verbose=0)
    assert noting.epochs == [[0] * 4, [1] * 4, [2] * 4]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_callbacks_change_to_map_fn_shows_from_the_first_batch_of_its_epoch(workers):
    settings, noting = {"level": -9}, Noting()
    steer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: settings.update(level=n))
    data = to_tf_dataset(range(12), map_fn=lambda _: batch(settings["level"]), workers=workers)
    model().fit(data, epochs=3, callbacks=[steer, noting], verbose=0)
    assert noting.epochs == [[0] * 12, [1] * 12, [2] * 12]


def test_doubles_that_come_after_singles_are_rounded_as_keras_does():
    source = (batch(n + 0.1, "float32" if n < 6 else "float64") for n in range(9))
    assert trained_on(to_tf_dataset(source)) == [list(range(9))]


@pytest.mark.skipif(IS_KERAS_2, reason="Keras 2 refuses these labels itself")
@pytest.mark.parametrize("labels", [[False, True], [0, 7]])
def test_class_weight_takes_the_labels_that_it_takes_from_a_pydataset(labels):
    class Labelled(keras.utils.PyDataset):
        num_batches = 3

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return np.zeros((2, 1), "float32"), np.array(labels)

    def loss(data):
        return model().fit(data, class_weight={0: 2.0, 1: 5.0}, verbose=0).history["loss"]

    assert loss(to_tf_dataset(Labelled(), workers=0)) == loss(Labelled())


@pytest.mark.skipif(not IS_KERAS_2, reason="on TensorFlow, Keras 3 refuses these itself")
def test_keras_2_gets_floats_of_its_own_type_in_sizes_that_change():
    def scaled():
        for number in range(12):
            yield np.zeros((2, 4 + number // 6, 3)), np.full((2, 1), number / 1)

    def strict(targets, outputs):
        return abs(targets - outputs)

    made = model((None, 3), keras.layers.GlobalAveragePooling1D(), loss=strict)
    assert made.evaluate(to_tf_dataset(scaled()), verbose=0) == 5.5


@pytest.mark.skipif(not hasattr(keras.utils.Sequence, "on_epoch_begin"), reason="a later hook")
def test_on_epoch_begin_comes_after_the_callbacks_and_may_make_what_batches_need():
    class Prepared(keras.utils.PyDataset):
        num_batches, level, begun = 3, 0, 0

        def on_epoch_begin(self):
            self.begun, self.first = self.begun + 1, 10 * self.level

        def __getitem__(self, index):
            return batch(self.first + index)

    source, noting = Prepared(), Noting()
    steer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: setattr(source, "level", n))
    data = to_tf_dataset(source, workers=0)
    model().fit(data, epochs=2, shuffle=False, callbacks=[steer, noting], verbose=0)
    assert (noting.epochs, source.begun, data.num_batches) == ([[0, 1, 2], [10, 11, 12]], 2, 3)
