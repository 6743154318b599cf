import concurrent.futures
import sys
import threading
import time

import numpy as np
import pytest

from benchmarks import monitor_workloads as w
from tests.monitor import sources
from tests.monitor.helpers import GrowingDelay, fit, fit_starved
from tfthroughput._diagnosis.measurements import Source
from tfthroughput._monitor import gil, stacks
from tfthroughput._monitor.source_profile import SourceProfile


@pytest.fixture(scope="module")
def model():
    return w.sleeping_model(0.002)


def test_lines_are_weighted_by_time_and_not_by_the_number_of_samples():
    profile = SourceProfile()
    for line, seconds, running in [(1, 0.1, False)] * 5 + [(2, 0.75, True)] * 2:
        seen = [stacks.Sighting(7, ("load.py", line), running)]
        profile.add_sample(seen, trainer=1, seconds=seconds, cpu_s=0, exact=True)
    source = profile.read(Source(), 1.0, steps=9, overlaps=False, has_states=True)
    assert [line.line for line in source.hot_lines] == [2, 1]
    assert [line.share for line in source.hot_lines] == pytest.approx([0.75, 0.25])
    assert source.cpu_fraction == pytest.approx(0.75)


def test_other_threads_are_not_blamed(model):
    def bystander():
        while not done.is_set():
            time.sleep(0.01)

    done = threading.Event()
    threading.Thread(target=bystander).start()
    try:
        report, _ = fit_starved(model, sources.generator, sources.SLOW)
    finally:
        done.set()
    top = report.hot_lines[0]
    first = sources.generator.__code__.co_firstlineno
    assert (top["file"], top["line"]) == (sources.__file__, first + 2)
    assert __file__ not in {line["file"] for line in report.hot_lines}


def test_the_source_of_a_fit_on_another_thread_is_not_blamed(model):
    def other_source():
        while not done.is_set():
            time.sleep(0.05)
            yield w.X, w.Y

    def own_source():
        for _ in range(20):
            time.sleep(0.05)
            yield w.X, w.Y

    began, done = threading.Event(), threading.Event()
    callback = w.keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: began.set())
    options = {"callbacks": [callback], "verbose": 0, "shuffle": False}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(w.model_of().fit, other_source(), **options)
        try:
            assert began.wait(120)
            report = fit(model, own_source(), 20, shuffle=False)
        finally:
            done.set()
    other.result()
    assert report.steps == 20
    first = other_source.__code__.co_firstlineno
    assert not {line["line"] for line in report.hot_lines} & set(range(first, first + 4))


def test_the_thread_workers_of_a_pydataset(model):
    report, _ = fit_starved(model, lambda delay: sources.Indexed(delay, workers=2), sources.SLOW)
    assert report.hot_lines[0]["file"] == sources.__file__


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which threads are running")
def test_a_source_that_hands_its_work_to_threads_of_its_own(model):
    def work(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            np.sort(numbers)

    def source(delay):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for _ in range(GrowingDelay.STEPS):
                pool.submit(work, delay()).result()
                yield w.X, w.Y

    numbers = np.random.default_rng(0).random(1_000_000)
    report, _ = fit_starved(model, source, "np.sort(")
    assert report.hot_lines[0]["line"] == work.__code__.co_firstlineno + 3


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
    names = {"sys": sys}
    exec(compile("def load():\n    return sys._getframe()", path, "exec"), names)
    assert stacks._classify(path).package == package
    assert stacks._read([names["load"]()]).line == ((path, 2) if package else None)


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
        assert all(stacks.is_on_stack(frames[0], thread.ident) for _ in range(5000))
    finally:
        hurry.hold(False)
        done.set()
        thread.join()
    assert not stacks.is_on_stack(frames[0], thread.ident)
