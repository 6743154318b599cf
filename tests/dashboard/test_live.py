"""Real monitored loops, watched in the tab while they run, stall, finish and die."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tfthroughput
from tests.dashboard.browser import traces
from tests.dashboard.logs import write_fit
from tests.monitor.conftest import own_loaders  # noqa: F401
from tfthroughput import watch
from tfthroughput._events.writer import EventWriter
from tfthroughput._monitor import sampler

expect = pytest.importorskip("playwright.sync_api").expect

ENDLESS = """
import itertools, sys, time
from tfthroughput import watch
for _ in watch(itertools.count(), log_dir=sys.argv[1], verbose=0):
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    write_fit(folder / "earlier")
    return folder


def test_a_stall_is_shown_with_its_line_and_then_as_a_spike_at_its_step(tab, logs, monkeypatch):
    monkeypatch.setattr(sampler, "STALL_S", 0.5)
    disk, checkpoint = threading.Event(), threading.Event()

    def batches():
        for step in range(1, 601):
            if step == 412:
                disk.wait()
            yield step

    def train():
        for step in watch(batches(), log_dir=logs / "stuck", verbose=0):
            if step == 500:
                checkpoint.wait()

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        frame = tab.show("stuck")
        state = frame.locator(".state")
        expect(state).to_contain_text("after step 411, waiting for a batch")
        expect(state.locator("code")).to_have_text("disk.wait()")
        expect(frame.locator(".state-name")).to_have_text("stalled")
        expect(frame.locator(".verdict")).to_have_count(0)
        disk.set()
        expect(state).to_contain_text("after step 499.")
        expect(state.locator("code")).to_have_text("checkpoint.wait()")
    finally:
        disk.set()
        checkpoint.set()
        trainer.join()
    expect(state).to_have_text("Finished at step 600.")
    steps, times = traces(frame)["Slowest step"]
    assert {412, 500} <= {step for step, ms in zip(steps, times, strict=True) if ms >= 500}
    assert np.diff(traces(frame)["Data wait"][0])[1:].min() == 1  # It is not spread over others.


def small_model():
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def batch(size=8):
    return np.zeros((size, 3), "float32"), np.zeros((size, 1), "float32")


@pytest.mark.parametrize("kind", ["generator", "dataset", "watch"])
def test_a_source_that_hangs_before_its_first_batch_is_shown(kind, tab, logs, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(sampler, "STALL_S", 0.5)
    mount, name = threading.Event(), f"unmounted {kind}"

    def batches():
        mount.wait()
        yield from [batch()] * 30

    def train():
        if kind == "watch":
            return list(watch(batches(), log_dir=logs / name, verbose=0))
        monitor = tfthroughput.ThroughputMonitor(log_dir=logs / name, verbose=0)
        specs = tuple(map(tf.TensorSpec.from_tensor, map(tf.constant, batch())))
        dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
        data = dataset if kind == "dataset" else batches()
        small_model().fit(data, steps_per_epoch=30, callbacks=[monitor], verbose=0, shuffle=False)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        frame = tab.show(name)
        state = frame.locator(".state")
        expect(state).to_contain_text("before its first step, waiting for a batch")
        expect(state.locator("code")).to_have_text("mount.wait()")
    finally:
        mount.set()
        trainer.join()
    expect(state).to_have_text("Finished at step 30.")
    expect(frame.locator(".scope")).to_have_count(0)  # The wait is no fit of its own.


def test_validation_data_that_hangs_before_its_first_batch_is_shown(tab, logs, monkeypatch):
    monkeypatch.setattr(sampler, "STALL_S", 0.5)
    mount = threading.Event()

    def batches():
        mount.wait()
        yield from [batch()] * 4

    monitor = tfthroughput.ThroughputMonitor(log_dir=logs / "unmounted validation", verbose=0)
    options = {"validation_data": batches(), "validation_steps": 2, "callbacks": [monitor]}
    trainer = threading.Thread(target=lambda: small_model().fit(*batch(320), verbose=0, **options))
    trainer.start()
    try:
        state = tab.show("unmounted validation").locator(".state")
        expect(state).to_contain_text("after step 10, waiting for a batch")
        expect(state.locator("code")).to_have_text("mount.wait()")
    finally:
        mount.set()
        trainer.join()


def test_a_stall_on_a_short_last_batch_is_on_the_chart_and_in_the_figures(tab, logs):
    import keras

    due = threading.Event()  # Keras reads ahead, which must not hide the stall.

    def batches():
        yield from [batch()] * 39
        due.wait(60)
        time.sleep(3)
        yield batch(5)

    monitor = tfthroughput.ThroughputMonitor(log_dir=logs / "short", verbose=0)
    cue = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda n, logs: n > 37 and due.set())
    options = {"callbacks": [monitor, cue], "verbose": 0, "shuffle": False}
    small_model().fit(batches(), steps_per_epoch=40, **options)
    frame = tab.show("short")
    expect(frame.locator(".state")).to_have_text("Finished at step 40.")
    steps, times = traces(frame)["Slowest step"]
    assert dict(zip(steps, times, strict=True))[40] > 2000
    assert (
        float(frame.locator(".step-time dd").inner_text().split()[0].replace(",", "")) > 2000 / 40
    )


def test_a_mistake_that_spoils_the_run_stands_beside_the_verdict(tab, logs):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(batch(240)).batch(8).shuffle(30)
    options = {"callbacks": [tfthroughput.ThroughputMonitor(log_dir=logs / "leak", verbose=0)]}
    small_model().fit(data.skip(5), validation_data=data.take(5), verbose=0, **options)
    frame = tab.show("leak")
    expect(frame.locator(".summary .mistake .code")).to_have_text("validation-leak")
    expect(frame.locator(".summary")).to_contain_text("reshuffle_each_iteration=False")


def test_the_table_of_try_settings_joins_its_run(tab, logs):
    write_fit(logs / "tried", verdict="compute-bound")
    options = {"budget_s": 1, "log_dir": logs / "tried", "verbose": 0}
    table = tfthroughput.try_settings(small_model(), batch(64), **options)
    frame = tab.show("tried")
    expect(frame.locator(".settings td:first-child")).to_have_text([r.setting for r in table.rows])
    expect(frame.locator(".settings td:nth-child(4)").first).to_have_text("1.00x")
    expect(frame.locator(".state")).to_have_text("Finished at step 100.")

    rows = [{"setting": "as it is"}, {"setting": "<b>", "gain": 2.5, "changes_arithmetic": True}]
    with EventWriter(logs / "tried") as writer:
        writer.settings({"rows": rows, "best": 1, "code": "batch_size = 64"})
    expect(frame.locator(".settings .best")).to_have_text("<b>2.50x")
    expect(frame.locator(".settings .note")).to_contain_text("changes the arithmetic")
    expect(frame.locator(".settings pre")).to_have_text("batch_size = 64")


def test_a_run_is_live_until_it_is_killed_and_unknown_without_the_server(tab, logs):
    with subprocess.Popen([sys.executable, "-c", ENDLESS, logs / "killed"]) as process:
        try:
            frame = tab.show("killed")
            expect(frame.locator(".state-name")).to_have_text("live")
            tab.page.route("**/tfthroughput/data?*", lambda route: route.abort())
            expect(frame.locator(".error")).to_contain_text("TensorBoard is not answering")
            expect(frame.locator(".state-name")).to_have_text("state unknown")
            tab.page.unroute("**/tfthroughput/data?*")
        finally:
            process.kill()
    expect(frame.locator(".state-name")).to_have_text("dead")
    expect(frame.locator(".state")).to_contain_text("Its process is gone")
    expect(frame.locator(".verdict")).to_have_count(0)
    expect(frame.locator(".error")).to_have_count(0)
