"""Two well-known cases in which the trainer is not Python. A shell stands in for it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.gpu.fake_driver import GIB, card
from tfthroughput import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses a POSIX shell")

DESKTOP = {"utilization": 1, "used": GIB // 8, "processes": {}}


def watch_trainer(driver, state):
    """What `tfthroughput run` says of a program whose start puts the card in `state(its id)`."""
    driver.set(card(**DESKTOP))
    command = [sys.executable, "-m", "tfthroughput", "run", "--", "sh", "-c", "echo $$; sleep 3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ, text=True, **pipes) as process:
        driver.set(card(**DESKTOP | state(int(process.stdout.readline()))))
        _, report = process.communicate(timeout=60)
    assert process.returncode == 0
    return " ".join(report.split())


def test_darknet_keeps_the_gpu_busy_whatever_task_manager_shows(fake_driver):
    report = watch_trainer(
        fake_driver, lambda pid: {"utilization": 85, "used": 5 * GIB, "processes": {pid: 5 * GIB}}
    )
    assert "Nothing is wrong" in report
    assert "85% busy" in report


def test_darknet_without_cuda_and_matconvnet_without_gpus_are_not_on_the_gpu(fake_driver):
    report = watch_trainer(fake_driver, lambda pid: {})
    assert "This process is not on the GPU" in report
    assert "GPU=1" in report
    assert "enableGpu" in report


def test_a_network_that_needs_5_gb_gets_a_batch_size_that_fits_a_2_gb_card():
    weights_bytes, sample_bytes = 10**9, 2 * 10**8  # 5 GB at the usual batch of 20.

    def step(batch_size):
        if weights_bytes + batch_size * sample_bytes > 2 * GIB:
            raise RuntimeError("CUDA out of memory")
        return np.zeros(batch_size)

    with pytest.warns(UserWarning, match="No GPU is in use"):
        assert memory.find_batch_size(step) == 5
