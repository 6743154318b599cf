"""Runs the tests that depend on a framework in other environments, which it keeps in `.matrix/`.

    python -m tests.matrix [quick | NAME ...]

It needs Python 3.10, 3.11, 3.13 and 3.14 on PATH, or where uv finds them.
"""

import configparser
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
HOME = Path(os.environ.get("TFTHROUGHPUT_MATRIX", ROOT / ".matrix"))
UV = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "--no-python-downloads"]
TEST_PACKAGES = ["h5py", "hypothesis", "pandas", "pytest", "pytest-timeout", "scipy"]


def requirements():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return setup["options"]["install_requires"].split()


def interpreter_in(folder):
    return folder / ("Scripts" if os.name == "nt" else "bin") / "python"


class Entry(NamedTuple):
    python: str
    packages: list[str]
    tests: list[str]


LOWER_BOUNDS = [requirement.replace(">=", "==") for requirement in requirements()]
TF_2_16 = ["tensorflow==2.16.2", "tf-keras==2.16.0", "setuptools<82"]
SMALL = ["tests/converter/test_types.py", "tests/monitor/test_harmless.py"]
BACKENDS = [
    "tests/converter/test_hosts.py::test_a_sequence_in_an_unguarded_script_feeds_fit",
    "tests/monitor/test_backends.py",
]
AS_KERAS = "tests/converter/test_keras.py"
WITH_IMGAUG = "tests/converter/test_imgaug.py"
# These read code or copy the standard library's objects, which each Python changes.
OF_THE_LANGUAGE = [
    "tests/converter/test_standard_library.py",
    "tests/converter/test_closures.py",
    "tests/converter/test_replays.py",
    "tests/converter/test_live_walk.py",
    "tests/converter/test_guards.py::test_late_hidden_state_gives_plain_data",
    "tests/converter/test_guards.py::test_code_that_catches_errors_beside_a_large_array_runs_untraced",
    "tests/converter/test_own_objects.py",
    "tests/native/test_stateless.py",
    "tests/reuse/test_forms.py",
    "tests/cli/test_fix.py",
]
# Between them and SMALL, these use every requirement.
OF_REQUIREMENTS = [
    "tests/converter/test_forms.py",
    "tests/monitor/test_fit.py",
    "tests/monitor/test_stages.py",
    "tests/gpu/test_sampler.py",
    "tests/cli/test_script.py::test_every_fit_is_measured_however_it_takes_its_callbacks",
    "tests/dashboard/test_events.py",
    "tests/dashboard/test_export.py",
    "tests/test_demo.py",
]

ENTRIES = {
    "oldest": Entry("3.10", [*LOWER_BOUNDS, "playwright"], [*SMALL, AS_KERAS, *OF_REQUIREMENTS]),
    "tf-2.15": Entry("3.11", ["tensorflow==2.15.1"], SMALL),
    "keras-3.0": Entry(
        "3.11",
        ["tensorflow==2.16.1", "keras==3.0.5", "jax[cpu]==0.4.25", "scipy<1.13"],
        [
            *BACKENDS,
            SMALL[1],
            AS_KERAS,
            "-k",
            "not grouped",
        ],  # It spends a call's batches on building.
    ),
    "oldest-keras2": Entry("3.10", TF_2_16, [*BACKENDS, "-k", "tf_keras"]),
    "tf-2.19": Entry("3.11", ["tensorflow==2.19.1", "keras==3.10.0"], [*SMALL, AS_KERAS]),
    "python-3.13": Entry("3.13", [], [*SMALL, AS_KERAS]),
    "newest": Entry("3.14", ["albumentations"], [*SMALL, AS_KERAS, *OF_THE_LANGUAGE]),
    "backends": Entry("3.11", ["tf-keras", "jax", "torch"], BACKENDS),
    "quick": Entry(
        sys.executable, ["tensorflow==2.15.1", "imgaug"], [*SMALL, AS_KERAS, WITH_IMGAUG]
    ),
}


def run(name):
    entry, python = ENTRIES[name], interpreter_in(HOME / name)
    packages = ["--editable", ".", *entry.packages, *TEST_PACKAGES]
    commands = (
        [*UV, "venv", "--allow-existing", "--python", entry.python, HOME / name],
        [*UV, "pip", "install", "--python", python, *packages],
        [python, "-m", "pytest", "-q", *entry.tests],
    )
    return not any(subprocess.run(command, cwd=ROOT).returncode for command in commands)


def run_all(run_one, names):
    """Runs each, prints a line for each, and returns the exit code."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # uv does not compile what it installs.
    passed = {name: run_one(name) for name in names}
    for name, has_passed in passed.items():
        print(f"{name}: {'ok' if has_passed else 'FAILED'}")
    return int(not all(passed.values()))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - ENTRIES.keys():
        sys.exit(f"No entry is called {', '.join(unknown)}. There are: {', '.join(ENTRIES)}.")
    sys.exit(run_all(run, sys.argv[1:] or [name for name in ENTRIES if name != "quick"]))
