"""Installs the package as the README says, beside frameworks that must stay as they are.

    python -m tests.installs [NAME ...]

Each environment gets it four times: with pip and with uv, from a wheel and from a git URL of this
checkout's last commit. No package that was there may change, and the main job must then run.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.matrix import HOME, ROOT, UV, interpreter_in, run_all

ON_TENSORFLOW = """
import keras, numpy as np
from tfthroughput import Report, ThroughputMonitor, to_tf_dataset

def batches():
    for n in range(12):
        yield np.full((4, 2), n, "float32"), np.zeros(4, "float32")

data = to_tf_dataset(batches(), workers=2)
assert [int(x[0, 0]) for x, _ in data] == list(range(12))
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(data, verbose=0, callbacks=[ThroughputMonitor(log_dir="logs", verbose=0)])
report = Report.load("logs")
assert report.steps == 12 and report.data_wait_fraction is not None
"""
ON_JAX = """
import jax.numpy as jnp, numpy as np, tfthroughput

def batches():
    for n in range(12):
        yield np.full(4, n)

with tfthroughput.Loader(batches(), workers=2) as loader:
    watched = tfthroughput.watch(loader, log_dir="logs", verbose=0)
    assert [int(jnp.sum(x)) for x in watched] == list(range(0, 48, 4))
assert tfthroughput.Report.load("logs").steps == 12
try:
    tfthroughput.to_tf_dataset(batches())
except ImportError as error:
    assert "pip install tensorflow" in str(error)
else:
    raise AssertionError("TensorFlow is installed")
"""
OLD_NEIGHBOURS = ["plotly==5.24.1", "absl-py==1.4.0", "urllib3<2"]

# name: (Python, what is there already, whether it takes the README's light line, the main job)
ENVIRONMENTS = {
    "empty": ("3.11", [], False, ON_TENSORFLOW),
    "tf-2.10": ("3.10", ["tensorflow==2.10.1", "numpy<2"], False, ON_TENSORFLOW),
    "tf-2.15": ("3.11", ["tensorflow==2.15.1"], False, ON_TENSORFLOW),
    "tf-2.19": (
        "3.11",
        ["tensorflow==2.19.1", "keras==3.10.0", *OLD_NEIGHBOURS],
        False,
        ON_TENSORFLOW,
    ),
    "tensorflow-cpu": ("3.11", ["tensorflow-cpu"], True, ON_TENSORFLOW),
    "jax": ("3.11", ["jax"], True, ON_JAX),
}


def light_line():
    """The arguments of the README's `pip install --no-deps` line. One of them is `.`."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return shlex.split(re.search(r"pip install (--no-deps [^`\n]*)", readme)[1], comments=True)


def installed(python):
    command = [*UV[:3], "pip", "list", "--format=json", "--python", python]
    listed = subprocess.run(command, check=True, capture_output=True).stdout
    return {package["name"]: package["version"] for package in json.loads(listed)}


def check(name, scratch):
    version, packages, is_light, job = ENVIRONMENTS[name]
    python = interpreter_in(HOME / f"install-{name}")
    subprocess.run([*UV, "venv", "--clear", "--python", version, python.parents[1]], check=True)
    with_uv = [*UV, "pip", "install", "--python", python]
    subprocess.run([*with_uv, "pip", *packages], check=True)
    before = installed(python)
    subprocess.run([*UV, "build", "--wheel", "--out-dir", scratch, ROOT], check=True)
    (scratch / "job.py").write_text(job)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    for installer in (with_uv, [python, "-m", "pip", "install", "--quiet", "--no-compile"]):
        for source in (*scratch.glob("*.whl"), f"git+{ROOT.as_uri()}@{head}"):
            line = light_line() if is_light else ["."]
            subprocess.run([*installer, *(source if a == "." else a for a in line)], check=True)
            after = installed(python)
            if changed := before.items() - after.items():
                print(f"{name}: installing {source} replaced {sorted(changed)}")
                return False
            subprocess.run([python, "job.py"], cwd=scratch, check=True)
            added = sorted(after.keys() - before.keys())
            subprocess.run([*UV, "pip", "uninstall", "--python", python, *added], check=True)
    print(f"{name}: changed nothing, and added {', '.join(added)}")
    return True


def run(name):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return check(name, Path(scratch))
        except subprocess.CalledProcessError as error:
            print(f"{name}: {error}")
            return False


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.exit(run_all(run, sys.argv[1:] or ENVIRONMENTS))
