"""Runs the tests that depend on a framework in other environments, which it keeps in `.matrix/`.

    python -m tests.matrix [quick | NAME ...]

It needs Python 3.10 and 3.13 on PATH, or where uv finds them.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OLDEST = ["tensorflow==2.16.2", "tf-keras==2.16.0", "keras==3.12.*", "setuptools<82"]
CORE = [
    "tests/converter/test_forms.py",
    "tests/converter/test_libraries.py",
    "tests/converter/test_epochs.py",
    "tests/converter/test_types.py",
    "tests/monitor/test_fit.py",
    "tests/test_memory.py",
]
BACKENDS = ["tests/converter/test_hosts.py", "tests/monitor/test_backends.py"]

# name: (Python, what to install, what to pass to pytest)
ENVIRONMENTS = {
    "oldest": ("3.10", OLDEST, CORE),
    "oldest-keras2": ("3.10", OLDEST, [*BACKENDS, "-k", "tf_keras"]),
    "newest": ("3.13", [], CORE),
    "backends": (sys.executable, ["tf-keras", "jax", "torch"], BACKENDS),
    "quick": (sys.executable, OLDEST, [*BACKENDS, CORE[4], "-k", "tf_keras or weights"]),
}


def run(name):
    python, packages, tests = ENVIRONMENTS[name]
    folder = ROOT / ".matrix" / name
    interpreter = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    uv = [sys.executable, "-m", "uv", "--quiet", "--native-tls", "--no-python-downloads"]
    for command in (
        [*uv, "venv", "--allow-existing", "--python", python, folder],
        [*uv, "pip", "install", "--python", interpreter, "--editable", ".[test]", *packages],
        [interpreter, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile", *tests],
    ):
        if subprocess.run(command, cwd=ROOT).returncode:
            return False
    return True


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in ENVIRONMENTS if name != "quick"]
    passed = {name: run(name) for name in names}
    for name, has_passed in passed.items():
        print(f"{name}: {'ok' if has_passed else 'FAILED'}")
    sys.exit(not all(passed.values()))
