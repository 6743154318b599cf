"""The runs here sleep, so a busy machine changes their figures little. The bounds allow for it."""

import os
import subprocess
import sys
from pathlib import Path

from tfthroughput._monitor import watch

ROOT = Path(__file__).parents[2]
FRACTIONS = ("data_wait_fraction", "compute_fraction", "callback_fraction", "overhead_fraction")


def fit(model, data, steps=None, *, callbacks=(), monitor=None, **options):
    from tfthroughput import ThroughputMonitor

    monitor = monitor or ThroughputMonitor(verbose=0)
    options.setdefault("verbose", 0)
    model.fit(data, steps_per_epoch=steps, callbacks=[*callbacks, monitor], **options)
    return monitor.report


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


def finish(*processes, timeout_s=150):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=timeout_s)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
            process.wait()
