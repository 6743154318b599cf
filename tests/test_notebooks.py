"""Runs each notebook from top to bottom in a fresh kernel."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SHOWN = {
    "1-why-is-my-gpu-idle": [
        "-bound",  # Which verdict it is depends on the machine.
        "<svg",
        "notebook cell",
        "image = ",
        "iterations are spread over",
        "Reuse hit rate",
        "x as fast as",
        "Wrote ",
        "tune: ",
    ],
    "2-bring-your-own-generator": [
        "rewritten",
        "serial",
        "Same batches: True",
        "Every record once: True",
        "Same records: True",
        "New noise: True",
        "Records in each epoch: [96, 96]",
    ],
    "3-gpu-memory-and-doctor": ["NVIDIA driver", "Largest batch: 128"],
}
PATHS = [pytest.param(path, id=path.stem) for path in sorted(NOTEBOOKS.glob("*.ipynb"))]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", PATHS)
def test_it_runs_and_shows_what_it_says(path, tmp_path, monkeypatch):
    # The kernel is this environment's, whatever kernels the user has installed.
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:  # A socket's path must be short.
        # TCP ports are chosen before the kernel binds them, and another process may take one first.
        local = {"transport": "ipc", "ip": os.path.join(sockets, "kernel")}
        config = Config({"KernelManager": local if os.name == "posix" else {}})
        # By default, output that is 4 s late is dropped.
        client = NotebookClient(notebook, config=config, startup_timeout=180, iopub_timeout=180)
        client.execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "".join(o.get("text", "") + "".join(o.get("data", {}).values()) for o in outputs)
    assert [words for words in SHOWN[path.stem] if words not in shown] == [], shown
