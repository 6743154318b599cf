"""Real fits in the Throughput tab, in real TensorBoard and a real browser.

A busy machine changes what is measured, so the page is compared with each run's `report.json`.
"""

import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.dashboard.browser import get_json, names, open_tab, tensorboard, traces, until
from tests.dashboard.logs import write_fit
from tests.gpu.fake_driver import GIB, card, installed_driver
from tfthroughput._diagnosis import Report

expect = pytest.importorskip("playwright.sync_api").expect

ROOT = Path(__file__).parents[2]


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
                ThroughputMonitor(
                    log_dir=folder / "before", profile_steps=profile_steps, verbose=0
                ),
                keras.callbacks.TensorBoard(folder / "before", write_graph=False),
            ]
            model.fit(batches(), steps_per_epoch=30, callbacks=callbacks, verbose=0)
        monitor = ThroughputMonitor(log_dir=folder / "after", verbose=0)
        data = to_tf_dataset(batches(), workers=2)
        model.fit(data, steps_per_epoch=60, callbacks=[monitor], verbose=0)
    return folder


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


def figure(scope, name):
    return float(scope.locator(f".{name} dd").inner_text().split()[0].replace(",", ""))


def check_values(page, url, logs):
    until(lambda: names(url) == ["after", "before"])
    frame = open_tab(page, url, "before", "after")
    before, after = (Report.load(logs / name) for name in ("before", "after"))
    expect(frame.locator("h2")).to_have_text(["before", "after"])
    expect(frame.locator(".state-name")).to_have_text(["finished", "finished"])
    left, right = (frame.locator("article").nth(n) for n in (0, 1))
    expect(left.locator(".verdict")).to_have_text(before.verdict)
    expect(left.locator(".headline").last).to_have_text(before.summary.replace("`", ""))
    expect(left.locator(".next")).to_contain_text(before.next_step.replace("`", ""))
    assert figure(left, "step-time") == pytest.approx(before.step_ms, abs=0.5)
    assert figure(left, "samples") == pytest.approx(before.samples_per_second, abs=0.5)
    expect(left.locator(".gpu-load dd")).to_have_text("23%")
    expect(left.locator(".shares")).to_contain_text(f"Data wait {before.data_wait_fraction:.0%}")
    expect(left.locator(".source")).to_have_text([line["source"] for line in before.hot_lines])
    expect(right.locator("p.workers")).to_contain_text("split by iteration2 workers")
    expect(right.locator(".plan pre")).to_have_text(after.converter["plan_text"])

    expect(left.locator(".scope")).to_contain_text("of fit 2, from step 31")
    parts = traces(left)
    assert list(parts)[:4] == ["Compute", "Data wait", "Callbacks", "Overhead"]
    assert parts["Data wait"][0][-1] == 60
    assert set(traces(left, "utilisation")["GPU 0"][1]) == {23}
    assert traces(left, "memory")["GPU 0 reserved"][1][0] == pytest.approx(6 * GIB / 1e9)
    return frame


def test_before_and_after_in_both_themes(logs, page):
    with tensorboard(logs, "--load_fast=true") as url:
        frame = check_values(page, url, logs)
        assert frame.locator("select.first option").all_inner_texts() == ["after", "before"]

        expect(frame.locator("article").first).to_have_css("background-color", "rgb(255, 255, 255)")
        page.click("app-header-dark-mode-toggle button")
        page.get_by_role("menuitem", name="Dark").click()
        expect(page.locator(".cdk-overlay-backdrop")).to_have_count(0)
        expect(frame.locator("article").first).to_have_css("background-color", "rgb(45, 47, 51)")
        expect(frame.locator(".xtick text").first).to_have_css("fill", "rgb(170, 177, 187)")

        frame.select_option("select.second", "")
        expect(frame.locator("article h2")).to_have_text(["before"])

        layout = until(lambda: get_json(f"{url}data/plugin/custom_scalars/layout"))
        assert layout["category"][0]["title"] == "Throughput"
        tags = f"{url}data/plugin/scalars/tags"
        until(lambda: "epoch_loss" in get_json(tags).get("before/train", ()))

        (trace,) = get_json(f"{url}data/plugin/profile/runs")
        host = get_json(f"{url}data/plugin/profile/hosts?run={trace}&tag=overview_page")[0][
            "hostname"
        ]
        tables = get_json(
            f"{url}data/plugin/profile/data?run={trace}&tag=overview_page&host={host}"
        )
        assert float(tables[1]["p"]["steptime_ms_average"]) > 0


def test_from_a_wheel_with_the_python_loader_and_a_path_prefix(logs, wheel, page):
    style = wheel / "tfthroughput" / "dashboard" / "static" / "style.css"
    style.write_text(f"{style.read_text()}\nbody {{ --from: wheel; }}")
    flags = "--load_fast=false", "--path_prefix=/team/board"
    with tensorboard(logs, *flags, PYTHONPATH=str(wheel)) as url:
        assert url.endswith("/team/board/")
        frame = check_values(page, url, logs)
        expect(frame.locator("body")).to_have_css("--from", "wheel")


def test_it_follows_a_folder_from_empty_until_the_server_stops(tmp_path, page):
    with tensorboard(tmp_path, "--load_fast=false") as url:
        frame = open_tab(page, url)
        expect(frame.locator(".empty")).to_contain_text("ThroughputMonitor(log_dir=")
        write_fit(tmp_path / "first", 300, 80, gpus=1)
        assert set(traces(frame)["Compute"][1]) == {20}

        # Neither an `evaluate` nor a new run takes over the view.
        write_fit(tmp_path / "first" / "evaluate", mode="evaluate")
        until(lambda: len(names(url)) == 2)
        default = get_json(f"{url}data/plugin/tfthroughput/data")["runs"]
        assert [run["name"] for run in default] == ["first"]
        write_fit(tmp_path / "second")
        expect(frame.locator(".news")).to_contain_text("New run: “second”, and 1 more.")
        expect(frame.locator("h2")).to_have_text(["first"])

        # A rewritten run loses its old data, which TensorBoard's Python loader keeps.
        for file in (tmp_path / "first").glob("*.*"):
            file.unlink()
        write_fit(tmp_path / "first", 100, 20)
        expect(frame.locator(".steps dd")).to_have_text("100")
        assert set(traces(frame)["Compute"][1]) == {5}
        expect(frame.locator("figure.memory")).to_be_hidden()

        shutil.rmtree(tmp_path / "first")
        expect(frame.locator(".error")).to_contain_text("“first” is not in these logs")
        frame.select_option("select.first", "second")
        expect(frame.locator("h2")).to_have_text(["second"])
    expect(frame.locator(".error")).to_contain_text("TensorBoard is not answering")
