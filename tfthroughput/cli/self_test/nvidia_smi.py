"""Reads the `nvidia-smi` program, as a second opinion on the figures that come through NVML."""

import contextlib
import shutil
import subprocess
import threading
from collections.abc import Iterator
from typing import NamedTuple

from tfthroughput._util.log import tolerating

_TIMEOUT_S = 10.0
_INTERVAL_S = 0.25
_WSL2_PATH = "/usr/lib/wsl/lib"


class Sample(NamedTuple):
    """One card at one moment."""

    utilization_percent: float | None
    used_bytes: int | None
    free_bytes: int | None


def _query(option: str) -> list[list[str]]:
    """The rows of an answer; none if the program is absent or fails."""
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_WSL2_PATH)
    if program is None:
        return []
    with tolerating("run nvidia-smi", OSError, subprocess.SubprocessError):
        command = [program, option, "--format=csv,noheader,nounits"]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S)
        lines = answer.stdout.decode(errors="replace").splitlines()
        return [[cell.strip() for cell in line.split(",")] for line in lines if line.strip()]
    return []


def _number(cell: str, unit: int = 1) -> int | None:
    """What is not supported reads `[N/A]`."""
    return int(cell) * unit if cell.isdecimal() else None


def read_cards() -> dict[str, Sample]:
    """Each card, by its UUID."""
    rows = _query("--query-gpu=uuid,utilization.gpu,memory.used,memory.free")
    return {
        row[0]: Sample(_number(row[1]), _number(row[2], 2**20), _number(row[3], 2**20))
        for row in rows
        if len(row) == 4
    }


def read_processes() -> set[int]:
    """The ids of the processes that compute on any card."""
    return {int(row[0]) for row in _query("--query-compute-apps=pid") if row[0].isdecimal()}


@contextlib.contextmanager
def sampling() -> Iterator[list[dict[str, Sample]]]:
    """A list that grows by one `read_cards()` a few times a second."""
    samples: list[dict[str, Sample]] = []
    stop = threading.Event()

    def sample() -> None:
        while not stop.wait(_INTERVAL_S) or not samples:
            samples.append(read_cards())

    thread = threading.Thread(target=sample, name="tfthroughput-nvidia-smi", daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
