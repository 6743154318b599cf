"""`tfthroughput doctor --self-test`: checks this package's own claims on the user's machine.

    __init__ --- child process ---> trials (training, workers) ---> checks
       ^                                                              |
       +------------------- a line of JSON for each check ------------+

The trials run in child processes, because a framework can crash or hang, and because its memory
options are fixed once it has started.
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from tfthroughput import __version__
from tfthroughput._gpu import frameworks
from tfthroughput._gpu.causes import TITLES, Cause, find_cause
from tfthroughput._gpu.install import inspect_machine
from tfthroughput.cli import doctor, output
from tfthroughput.cli.self_test import checks
from tfthroughput.cli.self_test.checks import FAILED, PASSED, SKIPPED, Check

_BUDGET_S = 110.0


def self_test(backend: str | None, as_json: bool) -> int:
    deadline = time.monotonic() + _BUDGET_S
    name = backend or _installed_backend()
    output.say("Testing. This takes up to two minutes...", sys.stderr)
    machine = inspect_machine()
    framework, failure = doctor.try_framework(name, min(60.0, deadline - time.monotonic()))
    cause = failure or find_cause(machine, framework)
    results = [_gpu_check(cause)]
    for trial, names in checks.BY_TRIAL.items():
        if failure and not framework.version:
            results += [Check(one, SKIPPED, "The framework does not start.") for one in names]
        elif cause and trial == "limit":
            results += [Check(one, SKIPPED, checks.NO_GPU) for one in names]
        else:
            results += _run_trial(trial, name, cause is None, deadline - time.monotonic())
    counts = {kind: sum(r.status == kind for r in results) for kind in (PASSED, FAILED, SKIPPED)}
    if as_json:
        document = {"schema": 1, "version": __version__, "checks": list(map(asdict, results))}
        output.say_json(document | counts | doctor.facts_as_dict(machine, framework))
    else:
        total = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        table = output.table([(r.name, r.status, r.detail) for r in results])
        facts = doctor.facts(machine, framework)
        output.say(f"tfthroughput {__version__} self-test: {total}.\n\n{table}\n\n{facts}")
    return output.CHECK_FAILED if counts[FAILED] else output.OK


def _installed_backend() -> str:
    """Keras's own choice if that is installed, or else any framework that is."""
    chosen = frameworks.active_framework()
    return next((name for name in (chosen, *TITLES) if name in TITLES and find_spec(name)), chosen)


def _gpu_check(cause: Cause | None) -> Check:
    if cause is None:
        return Check(checks.GPU, PASSED, "A convolution ran on it.")
    if cause.card_present:
        return Check(checks.GPU, FAILED, f"{cause.message} {cause.fix}")
    return Check(checks.GPU, SKIPPED, cause.message)


def _run_trial(trial: str, backend: str, on_gpu: bool, timeout_s: float) -> list[Check]:
    """The trial's checks. Those that it did not reach are skipped, but for the one that crashed."""
    variables = {"KERAS_BACKEND": backend} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": "-1"})
    # The memory helpers must be seen to work by themselves.
    inherited = {k: v for k, v in os.environ.items() if k not in checks.MEMORY_VARIABLES}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        notes = Path(folder, "checks")
        notes.touch()
        arguments = [f"{__name__}.trials", trial, backend, str(int(on_gpu)), str(notes)]
        code, log = doctor.run_child(arguments, inherited | variables, max(0.0, timeout_s))
        lines = notes.read_text(encoding="utf-8").split("\n")[:-1]  # The last may be cut off.
    done = {check.name: check for check in (Check(**json.loads(line)) for line in lines)}
    missing = [name for name in checks.BY_TRIAL[trial] if name not in done]
    why = "Out of time." if code is None else "An earlier check crashed."
    done |= {name: Check(name, SKIPPED, why) for name in missing}
    if missing and code is not None:
        last_words = doctor.gist(log) if log.strip() else "no message"
        done[missing[0]] = Check(missing[0], FAILED, f"Crashed with code {code}: {last_words}")
    return [done[name] for name in checks.BY_TRIAL[trial]]
