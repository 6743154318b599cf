import concurrent.futures
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import monitor_workloads as w
from benchmarks.monitor_workloads import keras
from tests.monitor.helpers import fit, top_line, watched
from tfthroughput._monitor import gil, stacks


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.01)


def test_lines_are_weighted_by_time_and_other_threads_are_not_blamed(model):
    def source():
        while True:
            time.sleep(0.025)  # Read.
            time.sleep(0.075)  # Decode.
            yield w.X, w.Y

    def bystander():
        while not done.is_set():
            time.sleep(0.01)

    done = threading.Event()
    threading.Thread(target=bystander).start()
    try:
        report = fit(model, source(), 22)
    finally:
        done.set()
    decode, read = report.hot_lines[:2]
    assert (decode["file"], decode["line"]) == (__file__, source.__code__.co_firstlineno + 3)
    assert (decode["share"], read["share"]) == pytest.approx((0.75, 0.25), abs=0.2)
    assert read["source"] == "time.sleep(0.025)  # Read."
    assert report.source_cpu_fraction < 0.25
    assert report.source_memory_bytes is None


def test_a_brief_release_of_the_gil_does_not_draw_the_blame():
    def source():
        while True:
            for _ in range(20):
                sum(n * n for n in range(30_000))
                time.sleep(0)
            yield w.X

    report = watched(source(), lambda batch: None, 25)
    assert top_line(report).startswith("sum(")
    assert report.source_cpu_fraction > 0.75


class Decoded(keras.utils.PyDataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.15)  # Fetch the file.
        return w.X, w.Y


def test_the_thread_workers_of_a_pydataset(model):
    assert top_line(fit(model, Decoded(workers=2))) == "time.sleep(0.15)  # Fetch the file."


def test_a_python_function_in_a_map(model):
    def mapped(x, y):
        def load(x):  # AutoGraph rewrites this too.
            time.sleep(0.08)  # In the map.
            return x

        return tf.ensure_shape(tf.numpy_function(load, [x], x.dtype), x.shape), y

    report = fit(model, tf.data.Dataset.from_tensors((w.X, w.Y)).repeat(12).map(mapped))
    # The model's own Python function is not the source.
    assert top_line(report) == "time.sleep(0.08)  # In the map."
    assert {line["file"] for line in report.hot_lines} == {__file__}


def test_a_source_that_hands_its_work_to_threads_of_its_own(model):
    def work():
        np.sort(np.random.default_rng(0).random(4_000_000))

    def source():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for _ in range(14):
                pool.submit(work).result()
                yield w.X, w.Y

    assert top_line(fit(model, source())).startswith("np.sort(")


@pytest.mark.parametrize(
    ("path", "package"),
    [
        ("/env/site-packages/deeplabcut/pose_dataset.py", "deeplabcut"),
        ("/env/site-packages/keras/src/legacy/preprocessing/image.py", "keras"),
        (r"C:\env\Lib\site-packages\keras\src\trainers\epoch_iterator.py", None),
        ("/env/site-packages/numpy/_core/fromnumeric.py", None),
    ],
)
def test_an_installed_loader_stands_in_for_the_users_code(path, package):
    names = {"time": time}
    exec(compile("def load():\n    time.sleep(0.06)\n    return 1", path, "exec"), names)
    report = watched(names["load"], lambda batch: None, 7)
    assert stacks._classify(path).package == package
    assert [(line["file"], line["line"]) for line in report.hot_lines] == [(path, 2)] * bool(
        package
    )


def test_a_function_that_is_running_is_never_taken_to_have_ended():
    def numbers():
        while True:
            yield sum(range(20))

    def train():
        frames.append(sys._getframe())
        for _ in numbers():
            if done.is_set():
                return

    frames, done, hurry = [], threading.Event(), gil.Hurry()
    thread = threading.Thread(target=train)
    thread.start()
    hurry.hold(True)
    try:
        while not frames:
            time.sleep(0.01)
        assert all(stacks.is_on_stack(frames[0], thread.ident) for _ in range(20_000))
    finally:
        hurry.hold(False)
        done.set()
        thread.join()
    assert not stacks.is_on_stack(frames[0], thread.ident)
