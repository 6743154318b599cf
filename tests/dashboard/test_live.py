"""Real monitored loops, watched in the tab while they run, stall, finish and die."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.dashboard.browser import traces
from tests.dashboard.logs import write_fit
from tests.monitor.conftest import own_loaders  # noqa: F401
from tfthroughput import watch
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
