"""Pipelines that work one row or one window at a time, and the edits that they are told."""

import itertools
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.monitor_workloads import keras
from tfthroughput import tune, watch
from tfthroughput._monitor import activities
from tfthroughput._monitor.frameworks import read_setup

TABLE = np.arange(40_000, dtype="float32").reshape(-1, 40)


def advice_on(dataset, words):
    """Goes over an endless dataset until its next step has these words.

    Reading the report is the loop's body, so it is done seldom enough to be a small share.
    """
    deadline, look_at = time.monotonic() + 100, 0.0
    for _ in (loop := watch(dataset, verbose=0)):
        if (began := time.monotonic()) >= look_at:
            if words in (report := loop.report).next_step:
                return report.next_step
            assert began < deadline, report
            look_at = began + max(0.1, 20 * (time.monotonic() - began))


def needs_counters():
    if not hasattr(tf.raw_ops, "IteratorGetModelProto"):
        pytest.skip("this TensorFlow does not give its stages' times")


def test_a_repeated_csv_file_is_told_to_batch_first(tmp_path):
    def parse(line):
        return tf.stack(tf.io.decode_csv(line, [0.0] * 40), axis=-1)

    needs_counters()
    np.savetxt(path := tmp_path / "table.csv", np.tile(TABLE, (20, 1)), "%d", ",")
    lines = tf.data.TextLineDataset(str(path))
    assert "axis=-1" in advice_on(lines.map(parse).batch(1000).repeat(), "Move batch() before")
    np.testing.assert_array_equal(next(iter(lines.batch(1000).map(parse))), TABLE)


def test_the_code_for_windows_gives_the_same_batches():
    windows = keras.utils.timeseries_dataset_from_array(TABLE, None, 24, 3, batch_size=300)
    advice = advice_on(windows.repeat(), "tf.gather")
    names = {"tf": tf, "series": TABLE, "width": 24, "stride": 3, "batch_size": 300}
    rewritten = eval(re.search(r"tf\.data\.Dataset.*\)\)\)", advice)[0], names)
    np.testing.assert_array_equal(np.concatenate(list(rewritten)), np.concatenate(list(windows)))


def test_a_map_over_windows_is_not_said_to_hold_state(capsys):
    windows = tf.data.Dataset.range(9).window(3, shift=1, drop_remainder=True)
    tuned = tune(windows.map(lambda window: window.batch(3).get_single_element()))
    assert [list(one) for one in tuned.as_numpy_iterator()] == [[n, n + 1, n + 2] for n in range(7)]
    assert "holds state" not in "".join(capsys.readouterr())


def test_a_generator_of_many_small_fields_is_told_to_yield_batches():
    needs_counters()
    row = {str(n): np.zeros(1, "float32") for n in range(40)}
    signature = dict.fromkeys(row, tf.TensorSpec([1]))
    rows = tf.data.Dataset.from_generator(lambda: itertools.repeat(row), output_signature=signature)
    advice_on(rows.batch(16), "yield whole batches")


def test_a_filter_that_drops_most_rows_is_told_to_test_batches():
    needs_counters()
    rare = tf.data.Dataset.range(10**12).filter(lambda _: tf.random.uniform(()) < 0.01)
    advice_on(rare.batch(16), "tf.boolean_mask")


@pytest.mark.parametrize("delays_s", [[0], [0, 0.008, 0.008, 0.008]], ids=["idle", "busy"])
def test_a_source_of_small_tensorflow_calls_is_told_to_use_numpy(monkeypatch, delays_s):
    """On a busy machine, most of the sampler's sleeps end late."""
    delays = itertools.cycle(delays_s)
    clock = SimpleNamespace(
        perf_counter=time.perf_counter, sleep=lambda seconds: time.sleep(seconds + next(delays))
    )
    monkeypatch.setattr(activities, "time", clock)

    def batches():
        while True:
            yield [tf.pad(tf.constant([1, 2]), [[0, 3]]) for _ in range(200)]

    advice_on(batches(), "Use NumPy on that line")


@pytest.mark.parametrize(
    ("optimizer", "trainable", "rows"), [("adam", True, 50), ("sgd", True, 0), ("adam", False, 0)]
)
def test_a_table_counts_only_if_every_row_is_updated(optimizer, trainable, rows):
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Embedding(50, 4), keras.layers.Dense(1)]
    )
    model.layers[0].trainable = trainable
    model.compile(optimizer, "mse")
    model.fit(np.ones((4, 2)), np.ones((4, 2, 1)), verbose=0)
    assert getattr(read_setup(model).dense_table, "rows", 0) == rows
