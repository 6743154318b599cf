"""How long the Throughput tab takes to open on a run of a million steps, beside the Scalars tab.

    python -m benchmarks.dashboard_million_steps [--logs DIR]

The log is synthetic, with eight scalars at every step. Once TensorBoard has read all of it, each
tab is opened in a browser with an empty cache, and timed until its charts are drawn.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.dashboard.browser import chromium, get_json, tensorboard, until
from tfthroughput._events.writer import EventWriter

STEPS = 1_000_000
ROUNDS = 5


def write_log(folder):
    with EventWriter(folder) as writer:
        for step in range(STEPS):
            parts = {
                "data_wait": random.uniform(20, 30),
                "compute": 10,
                "callback": 1,
                "overhead": 1,
            }
            step_ms = sum(parts.values())
            values = {f"throughput/{name}_ms": ms for name, ms in parts.items()}
            values["throughput/step_ms"] = step_ms
            values["throughput/samples_per_second"] = 32_000 / step_ms
            values["gpu/0/utilization_percent"] = 1000 / step_ms
            values["gpu/0/memory_used_bytes"] = 8e9
            writer.scalars(step, values)
        writer.report(STEPS, {"schema": 1, "verdict": "input-bound", "steps": STEPS})


def is_loaded(url):
    runs = get_json(f"{url}data/plugin/tfthroughput/data")["runs"]
    return runs and runs[0]["report"]


def open_throughput(page):
    frame = page.wait_for_selector("iframe[src*='tfthroughput']").content_frame()
    frame.wait_for_function("() => document.querySelector('figure.rate .js-line') !== null")


def open_scalars(page):
    page.wait_for_selector("tf-scalar-card .plot path", state="attached")


def seconds(browser, url, tab, wait, by_click):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    button = f".plugin-name[data-plugin-id='{tab}']"
    if by_click:
        page.goto(f"{url}#text")
        page.wait_for_selector(button)
        time.sleep(1)  # TensorBoard's own start-up is in the second figure.
    began = time.perf_counter()
    if by_click:
        page.dispatch_event(button, "click")
    else:
        page.goto(f"{url}#{tab}", wait_until="commit")
    wait(page)
    took = time.perf_counter() - began
    page.close()
    return took


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=Path, help="keep the log here, to use it again")
    kept = parser.parse_args().logs
    with tempfile.TemporaryDirectory() as scratch:
        folder = (kept or Path(scratch, "logs")).absolute()
        if not folder.exists():
            write_log(folder)
        with tensorboard(folder, "--reload_interval=5") as url, chromium() as browser:
            until(lambda: is_loaded(url), timeout_s=600)
            for by_click, title in ((True, "Click on the tab"), (False, "Load the whole page")):
                tabs = {"tfthroughput": open_throughput, "scalars": open_scalars}
                times = {tab: [] for tab in tabs}
                for _ in range(ROUNDS):
                    for tab, wait in tabs.items():
                        times[tab].append(seconds(browser, url, tab, wait, by_click))
                medians = [statistics.median(taken) for taken in times.values()]
                print(f"{title}: {medians[0] / medians[1]:.2f}x the time of Scalars")
                for (tab, taken), median in zip(times.items(), medians, strict=True):
                    print(f"  {tab:<14}{median:.2f} s ({min(taken):.2f} to {max(taken):.2f})")


if __name__ == "__main__":
    main()
