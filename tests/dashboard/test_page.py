"""The Throughput tab, in real TensorBoard and a real browser."""

import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.dashboard.browser import chromium, chromium_path, get_json, open_tab, tensorboard, until
from tests.gpu.fake_driver import GIB, card, installed_driver
from tfthroughput._diagnosis import Report
from tfthroughput._events.writer import EventWriter

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
pytestmark = pytest.mark.skipif(not chromium_path(), reason="needs Chromium on PATH")

ROOT = Path(__file__).parents[2]
MARKUP = "<img src=x onerror=alert(1)> & #?"


def batches():
    while True:
        time.sleep(0.06)  # <b>not bold</b>
        yield np.zeros((8, 3), "float32"), np.zeros((8, 1), "float32")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Two real fits into `before`, beside Keras's own callback, and a converted one in `after`."""
    import keras

    from tfthroughput import ThroughputMonitor, to_tf_dataset

    folder = tmp_path_factory.mktemp("logs")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with installed_driver() as driver:
        driver.set(card(utilization=23, used=6 * GIB))
        for profile_steps in (None, (5, 12)):
            callbacks = [
                ThroughputMonitor(log_dir=folder / "before", profile_steps=profile_steps),
                keras.callbacks.TensorBoard(folder / "before", write_graph=False),
            ]
            model.fit(batches(), steps_per_epoch=30, callbacks=callbacks, verbose=0)
        monitor = ThroughputMonitor(log_dir=folder / "after")
        data = to_tf_dataset(batches(), workers=2)
        model.fit(data, steps_per_epoch=60, callbacks=[monitor], verbose=0)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(90_000)
    faults = []
    page.on("pageerror", lambda error: "tfthroughput" in error.stack and faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on(
        "request",
        lambda r: r.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or faults.append(r.url),
    )
    yield page
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A folder into which a wheel of this checkout is installed."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "tfthroughput", source / "tfthroughput")
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as archive:
        archive.extractall(site)
    return site


def traces(run, chart):
    plot = run.locator(f"figure.{chart} .plot")
    expect(plot.locator(".trace").first).to_be_attached()
    return plot.evaluate("node => Object.fromEntries(node.data.map(t => [t.name, [t.x, t.y]]))")


def check_values(frame, logs):
    before, after = (Report.load(logs / name) for name in ("before", "after"))
    gain = after.samples_per_second / before.samples_per_second
    expect(frame.locator(".notices")).to_have_text(f"“after” is {gain:.2f}x as fast as “before”.")
    left, right = (frame.locator("article").nth(n) for n in (0, 1))
    expect(left.locator("h2")).to_have_text("before")
    expect(left.locator(".verdict")).to_have_text("input-bound")
    expect(left.locator(".headline").last).to_have_text(before.summary)
    expect(left.locator(".next")).to_contain_text(before.next_step.replace("`", ""))
    expect(left.locator(".step-time dd")).to_have_text(f"{before.step_ms:.0f} ms")
    expect(left.locator(".samples dd")).to_have_text(f"{before.samples_per_second:.0f}")
    expect(left.locator(".gpu-load dd")).to_have_text("23%")
    expect(left.locator(".shares")).to_contain_text(f"Data wait {before.data_wait_fraction:.0%}")
    expect(left.locator(".source").first).to_have_text("time.sleep(0.06)  # <b>not bold</b>")
    expect(right.locator("p.workers")).to_contain_text("rewritten2 workers, busy")
    expect(right.locator(".plan pre")).to_have_text(after.converter["plan_text"])

    parts = traces(left, "step")
    assert list(parts) == ["Compute", "Data wait", "Callbacks", "Overhead"]
    steps, waits = parts["Data wait"]
    assert steps[0] < 30 < steps[-1]  # The second fit follows the first.
    assert np.median(waits) > 30
    assert set(traces(left, "utilisation")["GPU 0"][1]) == {23}
    assert traces(left, "memory")["GPU 0 reserved"][1][0] == pytest.approx(6 * GIB / 1e9)
    assert 10 < max(traces(right, "workers")["Busy"][1]) <= 100.001


def test_before_and_after_in_both_themes(logs, page):
    with tensorboard(logs, "--load_fast=true") as url:
        frame = open_tab(page, url)
        check_values(frame, logs)
        assert frame.locator("select.first option").all_inner_texts() == ["after", "before"]

        expect(frame.locator("article").first).to_have_css("background-color", "rgb(255, 255, 255)")
        page.click("app-header-dark-mode-toggle button")
        page.get_by_role("menuitem", name="Dark").click()
        expect(page.locator(".cdk-overlay-backdrop")).to_have_count(0)
        expect(frame.locator("article").first).to_have_css("background-color", "rgb(45, 47, 51)")
        expect(frame.locator(".xtick text").first).to_have_css("fill", "rgb(170, 177, 187)")

        def step_ranges():
            plots = frame.locator("article").first.locator(".js-plotly-plot")
            return {
                tuple(r) for r in plots.evaluate_all("all => all.map(p => p.layout.xaxis.range)")
            }

        whole, box = step_ranges(), frame.locator(".step .plot").first.bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + 60)
        page.mouse.down()
        page.mouse.move(box["x"] + 400, box["y"] + 60, steps=4)
        page.mouse.up()
        until(lambda: step_ranges() != whole and len(step_ranges()) == 1)

        frame.select_option("select.second", "")
        expect(frame.locator("article h2")).to_have_text(["before"])

        layout = get_json(f"{url}data/plugin/custom_scalars/layout")
        assert layout["category"][0]["title"] == "Throughput"
        assert "epoch_loss" in get_json(f"{url}data/plugin/scalars/tags")["before/train"]

        (trace,) = get_json(f"{url}data/plugin/profile/runs")
        host = get_json(f"{url}data/plugin/profile/hosts?run={trace}&tag=overview_page")[0][
            "hostname"
        ]
        tables = get_json(
            f"{url}data/plugin/profile/data?run={trace}&tag=overview_page&host={host}"
        )
        assert float(tables[1]["p"]["steptime_ms_average"]) > 30


def test_from_a_wheel_with_the_python_loader_and_a_path_prefix(logs, wheel, page):
    style = wheel / "tfthroughput" / "dashboard" / "static" / "style.css"
    style.write_text(f"{style.read_text()}\nbody {{ --from: wheel; }}")
    flags = "--load_fast=false", "--path_prefix=/team/board"
    with tensorboard(logs, *flags, PYTHONPATH=str(wheel)) as url:
        assert url.endswith("/team/board/")
        frame = open_tab(page, url)
        check_values(frame, logs)
        expect(frame.locator("body")).to_have_css("--from", "wheel")


def log_run(folder, step, **report):
    with EventWriter(folder) as writer:
        writer.scalars(step, {"throughput/step_ms": 100})
        writer.report(step, {"schema": 1, "verdict": "input-bound", "steps": step} | report)


def host(name, wait):
    shares = {"data_wait_fraction": wait, "callback_fraction": 0, "overhead_fraction": 0}
    return {"host": name, "step_ms": 100, **shares}


def log_bursts(folder):
    with EventWriter(folder) as writer:
        for step in range(1, 401):
            ms = 190 if step % 2 else 10
            writer.scalars(
                step, {"throughput/step_ms": ms, "throughput/samples_per_second": 8000 / ms}
            )


def test_it_follows_a_folder_from_empty_to_damaged(tmp_path, page):
    with tensorboard(tmp_path) as url:
        frame = open_tab(page, url)
        expect(frame.locator(".empty")).to_contain_text("ThroughputMonitor(log_dir=")

        log_run(tmp_path / MARKUP, 10, summary=MARKUP)
        expect(frame.locator("article h2")).to_have_text(MARKUP)
        expect(frame.locator(".headline")).to_have_text(MARKUP)
        expect(frame.locator(".gpu-load dd")).to_have_text("not available")
        assert frame.locator("img").count() == 0

        log_run(tmp_path / MARKUP, 20, summary="Later")
        shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "sample")
        log_bursts(tmp_path / "bursts")
        log_run(tmp_path / "newer", 5, schema=99)
        log_run(tmp_path / "cut", 5)
        (cut,) = (tmp_path / "cut").iterdir()
        cut.write_bytes(cut.read_bytes()[:-20] + b"\xff" * 99)
        for name, wait in (("worker-0", 0.01), ("worker-1", 0.6)):
            log_run(tmp_path / "cluster" / name, 5, **host(name, wait))
        until(lambda: len(get_json(f"{url}data/plugin/tfthroughput/data")["names"]) == 7)
        expect(frame.locator("select.first option")).to_have_count(7)

        for run, where, words in [
            (MARKUP, ".headline", "Later"),
            ("sample", ".source", "time.sleep"),
            ("newer", ".problem", "Upgrade tfthroughput"),
            ("cut", ".problem", "no report"),
            ("cluster/worker-0", ".notices", "The other hosts wait for worker-1"),
        ]:
            frame.select_option("select.first", run)
            expect(frame.locator(where).first).to_contain_text(words)

        frame.select_option("select.first", "bursts")
        expect(frame.locator("article h2")).to_have_text(["bursts"])
        assert traces(frame, "rate")["Samples/s"][1] == pytest.approx([80] * 41)
        assert traces(frame, "step")["Step"][1] == pytest.approx([100] * 41)
    expect(frame.locator(".error")).to_contain_text("Trying again")
