"""Well-known cases in which the trainer is not Python. A shell stands in for it."""

import sys

import numpy as np
import pytest

from tests.gpu.fake_driver import GIB, card
from tfthroughput import memory
from tfthroughput.cli import main, outside

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses a POSIX shell")

DESKTOP = {"utilization": 1, "used": GIB // 8, "processes": {}}


def test_darknet_without_cuda_and_matconvnet_without_gpus_are_not_on_the_gpu(
    fake_driver, monkeypatch, capsys
):
    monkeypatch.setattr(outside, "_SHORTEST_S", 0)
    fake_driver.set(card(**DESKTOP))
    assert main(["run", "--", "sh", "-c", "true"]) == 0
    report = " ".join(capsys.readouterr().err.split())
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
