"""How long the Throughput tab takes to open on a run of a million steps, beside the Scalars tab.

    python -m benchmarks.dashboard_million_steps [--step-ms MS]

The steps are simulated, with one stall among them, and are logged by the monitor's own code. Once
TensorBoard has read the log, each tab is opened in a browser with an empty cache. Every round has
its own copy of the run, so that the Throughput tab has read nothing of it beforehand.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.dashboard.browser import chromium, fragment, frame_of, get_json, tensorboard, until
from tests.dashboard.logs import report
from tfthroughput._diagnosis.judge import rates
from tfthroughput._diagnosis.measurements import Times
from tfthroughput._events import SLOWEST_TAG
from tfthroughput._events.status import Status
from tfthroughput._events.writer import EventWriter
from tfthroughput._monitor.step_statistics import Step, StepStatistics

STEPS = 1_000_000
STALL_STEP = 777_777
ROUNDS = 5


def write_log(folder, step_ms):
    steps = StepStatistics()
    with EventWriter(folder) as writer:
        for number in range(1, STEPS + 1):
            step_s = 30 if number == STALL_STEP else random.uniform(0.9, 1.1) * step_ms / 1000
            steps.add(Step(Times(1, 1, 32, 0.75 * step_s, 0.25 * step_s), {}, number), ((32,),))
            if number == STEPS:
                steps.settle()
            while steps.intervals:
                interval = steps.intervals.popleft()
                values = {f"throughput/{k}": v for k, v in rates(interval.times, True).items()}
                values |= {"gpu/0/utilization_percent": 25, "gpu/0/memory_used_bytes": 8e9}
                writer.scalars(interval.slowest_step, {SLOWEST_TAG: 1000 * interval.slowest_s})
                writer.scalars(interval.last_step, values)
                writer.status(Status(step=number))
        writer.report(STEPS, report(STEPS, step_ms))
        writer.status(Status("finished", STEPS))


def throughput_stages(page):
    frame = frame_of(page)
    frame.wait_for_function(
        "text => document.querySelector('.slowest')?.textContent.includes(text)"
        " && document.querySelector('.step svg') !== null",
        arg=f"30,000 ms at step {STALL_STEP:,}",
    )
    yield "Throughput, verdict and stall shown"
    frame.wait_for_function("() => document.querySelector('figure.rate .js-line') !== null")
    yield "Throughput, every chart drawn"


def scalars_stages(page):
    page.wait_for_selector("tf-scalar-card .plot path", state="attached")
    yield "Scalars"


def time_tab(browser, url, run, tab, stages, by_click):
    """Seconds to each stage of opening a tab."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(120_000)
    button = f".plugin-name[data-plugin-id='{tab}']"
    view = fragment(run).removeprefix("#tfthroughput") + f"&regexInput={run}"
    if by_click:
        page.goto(f"{url}#text{view}")
        page.wait_for_selector(button)
        time.sleep(1)  # TensorBoard's own start-up is in the second figure.
    began = time.perf_counter()
    if by_click:
        page.dispatch_event(button, "click")
    else:
        page.goto(f"{url}#{tab}{view}", wait_until="commit")
    taken = {stage: time.perf_counter() - began for stage in stages(page)}
    page.close()
    return taken


def is_loaded(url, run):
    tags = get_json(f"{url}data/plugin/scalars/tags")
    scalars = f"{url}data/plugin/scalars/scalars?run={run}&tag=throughput/step_ms"
    return "throughput/step_ms" in tags.get(run, ()) and get_json(scalars)[-1][1] == STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--step-ms", type=float, default=100, help="slower steps log more")
    step_ms = parser.parse_args().step_ms
    tabs = {"tfthroughput": throughput_stages, "scalars": scalars_stages}
    with tempfile.TemporaryDirectory() as scratch:
        write_log(Path(scratch, "log"), step_ms)
        runs = {click: [f"run-{click:d}{n}" for n in range(ROUNDS)] for click in (True, False)}
        for run in runs[True] + runs[False]:
            shutil.copytree(Path(scratch, "log"), Path(scratch, "runs", run))
        with (
            tensorboard(Path(scratch, "runs"), "--reload_interval=5") as url,
            chromium() as browser,
        ):
            until(lambda: all(is_loaded(url, run) for run in runs[True] + runs[False]), 600)
            for by_click, title in ((True, "Click on the tab"), (False, "Load the whole page")):
                times = defaultdict(list)
                for run in runs[by_click]:
                    for tab, stages in tabs.items():
                        for stage, s in time_tab(browser, url, run, tab, stages, by_click).items():
                            times[stage].append(s)
                print(title)
                for stage, taken in times.items():
                    median = statistics.median(taken)
                    ratio = median / statistics.median(times["Scalars"])
                    spread = f"{min(taken):.2f} to {max(taken):.2f}"
                    print(f"  {stage:<38}{median:.2f} s ({spread}), {ratio:.2f}x Scalars")


if __name__ == "__main__":
    main()
