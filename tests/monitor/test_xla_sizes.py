"""A size that comes from the data has XLA compile in every step."""

import json
import linecache

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.monitor_workloads import keras, model_of
from tests.monitor.helpers import finish, fit, problems, start
from tfthroughput._monitor.frameworks import read_setup


class Sized(keras.Model):
    def __init__(self, term):
        super().__init__()
        self.term, self.dense = term, keras.layers.Dense(1)

    def call(self, inputs):
        x, counts = inputs
        return self.dense(x + tf.reduce_mean(self.term(x, counts)))


def waves(x, counts):
    return tf.sin(tf.cast(tf.range(counts[0]), "float32"))


def masked_waves(x, counts):
    return tf.sin(tf.range(500.0)) * tf.cast(tf.range(500) < counts[0], "float32")


def trained(term, counts, jit_compile=True):
    model = Sized(term)
    model.compile("sgd", "mse", jit_compile=jit_compile)
    ones = np.ones((len(counts), 1), "float32")
    data = tf.data.Dataset.from_tensor_slices(((ones, np.int32(counts)), ones)).batch(1)
    return model, fit(model, data)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (waves, "tf.range(counts[0])"),
        (lambda x, counts: tf.ones(9)[: counts[0]], "[: counts[0]]"),
        (lambda x, counts: tf.tile(x, [counts[0], 1]), "tf.tile"),
        (lambda x, counts: tf.ones(tf.shape(counts)), None),
        (lambda x, counts: tf.gather(tf.ones(9), counts), None),
        (masked_waves, None),
        (tf.function(waves), "tf.range(counts[0])"),
        (lambda x, n: tf.cond(n[0] > 0, lambda: waves(x, n)[0], lambda: 0.0), "range(counts[0])"),
        (lambda x, n: tf.map_fn(lambda row: row * waves(x, n)[0], x), "tf.range(counts[0])"),
    ],
)
def test_only_a_size_from_the_values_is_found_and_with_its_line(term, words):
    lines = [linecache.getline(*line) for line in read_setup(trained(term, [3])[0]).data_sizes]
    assert [words in line for line in lines] == [True] * bool(words)


def test_a_recurrent_layer_has_no_such_size():
    model = model_of(keras.layers.LSTM(2), shape=(3, 2), jit_compile=True)
    model.fit(np.ones((2, 3, 2)), np.ones((2, 1)), verbose=0)
    assert read_setup(model).data_sizes == ()


def test_it_is_a_problem_only_while_xla_keeps_compiling(tmp_path):
    """In a new process, where the memory that compiling takes has not been in use before."""
    finish(start(__name__, path := tmp_path / "problems.json"))
    varying, *others = json.loads(path.read_text())
    assert f"test_xla_sizes.py:{waves.__code__.co_firstlineno + 1}." in varying["size-from-data"]
    assert ["size-from-data" in found for found in others] == [False] * 3


if __name__ == "__main__":
    import sys

    many = range(100, 180)  # The allocator grows in lumps, which a few steps can fall between.
    runs = (waves, many), (waves, [100] * 24), (waves, many, False), (masked_waves, many)
    with open(sys.argv[1], "w") as file:
        json.dump([problems(trained(*run)[1]) for run in runs], file)
