"""The stages of real `tf.data` pipelines. Only a sleep gives a time to rely on."""

import linecache
import threading
import time
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from benchmarks import monitor_workloads as w
from tests.monitor import sources
from tests.monitor.helpers import codes, fit, fit_starved, watched
from tfthroughput import Loader, to_tf_dataset, tune
from tfthroughput._core import activity
from tfthroughput._monitor.source_profile import SourceProfile, _FeedWork
from tfthroughput._monitor.stage_profile import StageProfile

Dataset = tf.data.Dataset
plain = tf.autograph.experimental.do_not_convert
needs_counters = pytest.mark.skipif(
    not hasattr(tf.raw_ops, "IteratorGetModelProto"), reason="this TensorFlow has no counters"
)


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.001)


@plain
def nap(n):
    return tf.ensure_shape(tf.numpy_function(lambda n: time.sleep(0.01) or n, [n], n.dtype), ())


@plain
def double(n):
    return 2 * n


def profiled(data, elements=6):
    profile, iterator = StageProfile(), iter(data)
    profile.follow(data)
    profile.iterator_begins(iterator)
    for _ in range(elements):
        next(iterator)
        profile.poll()
    return profile.read("")


def test_each_stage_has_the_line_that_made_it():
    data = Dataset.range(99)
    data = data.map(double)
    data = data.shuffle(4)
    data = data.filter(plain(lambda n: n > 0)).batch(2)
    stages = profiled(data)
    names = ["range", "map(double)", "shuffle", "filter(lambda)", "batch"]
    assert [stage.name for stage in stages] == names
    for stage in stages:
        assert f".{stage.method}(" in linecache.getline(stage.file, stage.line)


@needs_counters
@pytest.mark.parametrize(
    "build",
    [
        lambda d: d.map(double).map(nap).map(double).batch(2).prefetch(2),
        lambda d: d.map(plain(lambda n: n)).map(nap, 3).batch(2),
        lambda d: d.take(-1).map(nap).shuffle(2).repeat().skip(0).map(double),
        lambda d: d.batch(2).unbatch().map(nap).cache().with_options(tf.data.Options()),
        lambda d: Dataset.zip((d.map(double), d.map(nap))).take(50).prefetch(-1),
        lambda d: d.map(nap).interleave(plain(lambda n: Dataset.range(2).map(double)), 2),
    ],
)
def test_time_goes_to_its_own_stage_however_the_pipeline_is_optimised(build):
    [slow] = [stage for stage in profiled(build(Dataset.range(99))) if stage.name == "map(nap)"]
    assert slow.element_s >= 0.009
    assert (slow.parallelism == 3) == slow.asks_parallel


@needs_counters
def test_a_map_that_is_fused_with_its_batch_still_counts_samples():
    mapped = profiled(Dataset.range(999).map(double, 2).batch(50))[1]
    assert (mapped.elements >= 6 * 50, mapped.element_bytes) == (True, 8)


@needs_counters
def test_the_time_inside_an_interleave_is_its_own():
    data = Dataset.range(99).interleave(plain(lambda n: Dataset.range(4).map(nap)), 2)
    assert profiled(data)[-1].element_s >= 0.009


@needs_counters
def test_record_files_and_image_folders_are_placed_at_the_users_call(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "a.tfrecord")) as writer:
        for _ in range(99):
            writer.write(b"record")
    (tmp_path / "cats").mkdir()
    for n in range(40):
        Image.new("RGB", (4, 4)).save(tmp_path / "cats" / f"{n}.png")
    records = tf.data.TFRecordDataset(path)
    images = w.keras.utils.image_dataset_from_directory(tmp_path, batch_size=1, verbose=False)
    for data, words in ((records, "TFRecordDataset"), (images, "image_dataset_from_directory")):
        stage = next(stage for stage in profiled(data) if words in stage.name)
        assert words in linecache.getline(stage.file, stage.line)
        assert stage.element_s > 0


@needs_counters
def test_fit_names_the_limiting_stage(model):
    report, _ = fit_starved(model, lambda d: sources.dataset(d).prefetch(1), sources.SLOW)
    [limiting] = [stage for stage in report.stages if stage["is_limiting"]]
    assert (limiting["name"], limiting["file"]) == ("map(mapped)", sources.__file__)
    assert sum(stage["share"] for stage in report.stages) == pytest.approx(1)
    assert "tune()" in report.next_step


def test_only_the_stages_before_tune_count_as_tuned():
    data = Dataset.range(99).map(double).batch(2)
    assert not any(stage.is_tuned for stage in profiled(data))
    assert [stage.is_tuned for stage in profiled(tune(data).map(double))] == [True] * 3 + [False]


@pytest.mark.parametrize("fault", ["no counters", "no names"])
def test_what_cannot_be_read_is_unknown_and_the_run_goes_on(model, monkeypatch, capsys, fault):
    data = Dataset.from_tensors((w.X, w.Y)).repeat(6)
    if fault == "no counters":
        monkeypatch.delattr(tf.raw_ops, "IteratorGetModelProto", raising=False)
    else:
        monkeypatch.setattr(type(data), "_functions", None)
    report = fit(model, data)
    assert [stage["share"] for stage in report.stages] == [None] * 2 * (fault == "no counters")
    assert (report.steps, "has stopped" in capsys.readouterr().err) == (6, False)


@pytest.mark.parametrize(
    ("step", "is_random"),
    [
        (lambda: tf.image.random_flip_left_right, True),
        (lambda: partial(w.keras.layers.RandomBrightness(0.1), training=True), True),
        (lambda: lambda x: tf.numpy_function(lambda x: x * np.random.rand(), [x], x.dtype), True),
        (lambda: lambda x: tf.image.stateless_random_flip_left_right(x, (1, 2)), False),
    ],
)
def test_a_cache_after_a_random_step_is_found(step, is_random):
    data = Dataset.from_tensors(tf.ones((2, 2, 3))).repeat(3).map(plain(step())).cache()
    assert ("cache-after-random" in codes(watched(data, lambda batch: None, 9))) == is_random


def test_a_converted_source_is_one_stage(model):
    report = fit(model, to_tf_dataset(w.generator(0.01), workers=0), 12)
    [stage] = report.stages
    assert stage["name"].startswith("to_tf_dataset")
    assert stage["parallelism"] == 1


@pytest.mark.filterwarnings("ignore:`map_fn` runs on one thread")
def test_a_map_fn_that_stays_in_this_process_is_timed_and_sampled():
    threads = []

    def load(n):
        threads.append(threading.get_ident())
        time.sleep(0.01)
        return n + len(threads)

    profile = SourceProfile()
    with Loader(range(12), map_fn=load, workers=1) as loader:
        assert len(list(loader)) == 12
        profile.poll_feeds()
        mapped = loader._epochs.pipeline.status().map_fn
        assert threads[-1] in profile.feed_threads()
    assert (mapped.workers, mapped.busy_s >= 0.1) == (1, True)


@pytest.mark.parametrize(
    ("strategy", "map_reason", "map_busy_s", "expected"),
    [
        ("rewritten", "the function's", 9, ("serial", "the function's")),
        ("mapped", "the function's", 9, ("serial", "the function's")),
        ("rewritten", "the function's", 1, ("rewritten", "the source's")),
        ("serial", "", 9, ("mapped", "the source's")),
        ("serial", "", 1, ("serial", "the source's")),
    ],
)
def test_the_busy_one_of_a_source_and_its_map_fn_is_reported(
    strategy, map_reason, map_busy_s, expected
):
    mapped = activity.MapStatus(map_reason, 1, map_busy_s, ())
    status = activity.LoaderStatus(0, strategy, "the source's", "", 2, 99, 0, 0, map_fn=mapped)
    found = _FeedWork(status, map_busy_s=map_busy_s, map_capacity_s=10).converter()
    assert (found.strategy, found.reason) == expected


def test_a_converted_dataset_of_another_run_is_not_taken_for_the_source(model):
    other = iter(to_tf_dataset(w.generator(0), workers=0))
    reader = w.keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: next(other))
    assert fit(model, w.dataset(0), 12, callbacks=[reader]).converter is None
