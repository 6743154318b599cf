"""Sources built on Keras's objects."""

import itertools
import operator

import keras
import numpy as np
import pytest
from keras.src.legacy.preprocessing.image import ImageDataGenerator

from tests.converter import forms
from tests.converter.helpers import draws, ids, load, load_all, pids, take, without_pids
from tfthroughput import to_tf_dataset
from tfthroughput._util.notices import ConverterWarning

parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def stamped(image):
    image[0, 0] = load(0)
    return image


def flow(seed=1):
    images = np.random.RandomState(0).rand(11, 8, 8, 3)
    generator = ImageDataGenerator(rotation_range=40, preprocessing_function=stamped)
    return generator.flow(images, np.arange(11), batch_size=4, seed=seed)


def paired():
    for (images, labels), (masks, _) in zip(flow(), flow(), strict=True):
        yield images, masks, labels


@parallel
@pytest.mark.parametrize(
    "make", [paired, lambda: ((a[0], b[0], a[1]) for a, b in zip(flow(), flow(), strict=True))]
)
def test_two_seeded_flows_stay_paired_and_keep_their_draws(make):
    batches = list(to_tf_dataset(make(), workers=3).take(15).as_numpy_iterator())
    for (images, masks, labels), plain in zip(batches, paired(), strict=False):
        assert np.array_equal(images[:, 1:], masks[:, 1:])
        assert np.array_equal(images[:, 1:], plain[0][:, 1:])
        assert np.array_equal(labels, plain[2])
    assert len({images[0, 0, 0, 2] for images, _, _ in batches[5:]}) > 1


@parallel
@pytest.mark.parametrize("seed", [None, 1])
def test_a_flow_has_its_length_and_new_draws_in_each_pass(seed):
    data = to_tf_dataset(flow(seed), workers=2)
    passes = [list(data.as_numpy_iterator()) for _ in range(3)]
    assert [sorted(np.concatenate([y for _, y in batches])) for batches in passes] == [
        list(range(11))
    ] * 3
    assert len({image[1:].sum() for batches in passes for x, _ in batches for image in x}) == 33


def drawn_by_keras(generator):
    for sample in range(10):
        rows = load_all([sample])
        rows[:, 1] = float(keras.random.uniform((), seed=generator)) + float(
            keras.random.normal(())
        )
        yield rows


@parallel
@pytest.mark.skipif(not hasattr(keras, "random"), reason="needs Keras 3")
def test_keras_draws_follow_the_seed_and_are_fresh_in_each_epoch():
    def epochs(workers):
        data = to_tf_dataset(drawn_by_keras(keras.random.SeedGenerator(1)), workers=workers, seed=1)
        return take(data) + take(data)

    rows = epochs(2)
    assert (len(set(draws(rows))), len(pids(rows[10:])) >= 2) == (20, True)
    assert without_pids(rows) == without_pids(epochs(1))


def test_a_keras_model_in_the_source_works_serially():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(2)])
    with pytest.warns(ConverterWarning, match="one piece"):
        data = to_tf_dataset(model.predict(load_all([n]), verbose=0) for n in range(6))
    assert ids(take(data)) == list(range(0, 12, 2))


class Wrapping(keras.utils.PyDataset):
    """Two of the flow's three batches a pass."""

    def __init__(self, by_index):
        super().__init__()
        self.flow, self.by_index = flow(), by_index

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.flow[index] if self.by_index else next(self.flow)


@parallel
@pytest.mark.parametrize("by_index", [False, True])
def test_a_flow_inside_a_sequence_goes_on_from_pass_to_pass(by_index):
    data, plain = to_tf_dataset(Wrapping(by_index), workers=2), Wrapping(by_index)
    for _ in range(4):
        for index, (images, labels) in enumerate(data.as_numpy_iterator()):
            expected = plain[index]
            assert np.array_equal(labels, expected[1])
            assert np.array_equal(images[:, 1:], expected[0][:, 1:])


@parallel
def test_a_flow_that_was_peeked_at_goes_on_from_there_in_parallel():
    def labelled(batches):
        for images, labels in batches:
            yield images, labels + 0

    peeked, plain = flow(), flow()
    next(peeked), next(plain)
    batches = list(to_tf_dataset(labelled(peeked), workers=3).take(15).as_numpy_iterator())
    assert [labels.tolist() for _, labels in batches] == [next(plain)[1].tolist() for _ in batches]
    assert len({images[0, 0, 0, 2] for images, _ in batches[5:]}) > 1


@parallel
def test_a_module_that_is_loaded_lazily_reaches_the_workers():
    from tensorflow.python.util.lazy_loader import KerasLazyLoader

    lazy = KerasLazyLoader({})  # What `from tensorflow import keras` gives at first.
    batches = ((load_all([n]), lazy.utils.to_categorical([n], 12)) for n in range(12))
    rows = take(to_tf_dataset(batches, workers=2))
    assert ids(rows) == list(range(12))
    assert len(pids(rows)) > 2


@parallel
def test_a_flow_beside_scratch_attributes_stays_parallel():
    def noting(images, notes):
        operator.methodcaller("__setattr__", "shape", images.shape)(notes)
        return images

    def batches(notes):
        for images, labels in zip(flow(), flow(), strict=True):
            yield noting(images[0], notes), labels[1]

    found = list(to_tf_dataset(batches(forms.Slices()), workers=2).take(30).as_numpy_iterator())
    assert [labels.tolist() for _, labels in found] == [
        y.tolist() for _, y in itertools.islice(flow(), 30)
    ]
    assert len({images[0, 0, 0, 2] for images, _ in found[20:]}) >= 2
