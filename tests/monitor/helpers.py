"""Ways to test the monitor that hold on a machine of any speed.

The model and the callbacks spend hours on a `SkippingClock`, beside which real time is nothing. A
source runs on threads of its own and has to be caught in the act, so it really sleeps, for a
`GrowingDelay`. Figures that depend on the machine are checked in `benchmarks/monitor_timed.py`.
"""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from tfthroughput._monitor import watch

ROOT = Path(__file__).parents[2]
FRACTIONS = ("data_wait_fraction", "compute_fraction", "callback_fraction", "overhead_fraction")
HOUR_S = 3600.0


class SkippingClock:
    """Real time, plus all that has been skipped. The `clock` fixture gives it to the monitor."""

    def __init__(self):
        self._skipped_s = 0.0

    def now(self):
        return time.perf_counter() + self._skipped_s

    def skip(self, hours):
        self._skipped_s += hours * HOUR_S


CLOCK = SkippingClock()


class GrowingDelay:
    """Seconds for a source to sleep, which grow until the report blames the line with `words`.

    However slow the machine is, the source soon takes most of each step. After that it is free.

    Attributes:
        monitor: The monitor or the watch whose report is read.
        report: The first report that is input-bound and has that line on top.
    """

    STEPS = 32

    def __init__(self, words, monitor=None):
        self.monitor, self.report = monitor, None
        self._words, self._seconds = words, 0.03

    def __call__(self):
        report = None if self.report else self.monitor.report
        if not report or not report.steps:
            return 0
        if report.verdict == "input-bound" and report.hot_lines and self._words in top_line(report):
            self.report = report
        self._seconds = min(5.0, 1.25 * self._seconds)
        return self._seconds

    def blamed(self):
        assert self.report, f"{self._words!r} was never blamed:\n{self.monitor.report}"
        return self.report


def fit(model, data, steps=None, *, callbacks=(), monitor=None, **options):
    from tfthroughput import ThroughputMonitor

    monitor = monitor or ThroughputMonitor(verbose=0)
    options.setdefault("verbose", 0)
    model.fit(data, steps_per_epoch=steps, callbacks=[*callbacks, monitor], **options)
    return monitor.report


def fit_starved(model, make_source, words, method="fit", **options):
    """Runs on `make_source(delay)`. Returns the report that blames `words`, and the last one."""
    from tfthroughput import ThroughputMonitor

    delay = GrowingDelay(words, ThroughputMonitor(verbose=0, **options))
    steps = {"steps_per_epoch" if method == "fit" else "steps": delay.STEPS}
    getattr(model, method)(make_source(delay), callbacks=[delay.monitor], verbose=0, **steps)
    return delay.blamed(), delay.monitor.report


def watch_starved(make_source, words, body=lambda batch: None):
    delay = GrowingDelay(words)
    delay.monitor = watch(make_source(delay), verbose=0)
    for batch in itertools.islice(delay.monitor, delay.STEPS):
        body(batch)
    return delay.blamed()


def watched(source, body, steps):
    for step, batch in enumerate(loop := watch(source, verbose=0)):
        if step == steps:
            break
        body(batch)
    return loop.report


def problems(report):
    return {f["code"]: f["message"] for f in report.findings if f["severity"] == "problem"}


def codes(report):
    return {finding["code"]: finding["message"] for finding in report.findings}


def top_line(report):
    return report.hot_lines[0]["source"]


def start(module, *arguments, under=(), **environment):
    """Runs a module of the tests in a new interpreter, for what is settled at import."""
    return subprocess.Popen(
        [*under, sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes, timeout_s=280):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=timeout_s)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
            process.wait()
