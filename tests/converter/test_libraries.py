"""Sources built on other libraries' objects."""

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
from keras.src.legacy.preprocessing.image import ImageDataGenerator

from tests.converter.helpers import ids, load, load_all, pids, take
from tfthroughput import to_tf_dataset
from tfthroughput.notices import ConverterWarning

parallel = pytest.mark.filterwarnings("error::tfthroughput.notices.ConverterWarning")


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


@pytest.mark.filterwarnings("ignore::tfthroughput.notices.ConverterWarning")
def test_an_open_npz_file_works(tmp_path):
    np.savez(tmp_path / "a.npz", **{str(n): np.full((1, 3), n) for n in range(12)})
    with np.load(tmp_path / "a.npz") as file:
        assert ids(take(to_tf_dataset(file[str(n)] + load(0) for n in range(12)))) == list(
            range(12)
        )


def test_a_keras_model_in_the_source_works_serially():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(2)])
    with pytest.warns(ConverterWarning, match="one piece"):
        data = to_tf_dataset(model.predict(load_all([n]), verbose=0) for n in range(6))
    assert ids(take(data)) == list(range(0, 12, 2))
