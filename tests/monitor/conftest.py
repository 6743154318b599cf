import sys
import threading

import pytest

from tests.gpu.fake_driver import fake_driver  # noqa: F401
from tfthroughput._monitor import frameworks


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    interval = sys.getswitchinterval()
    yield
    for thread in threading.enumerate():
        if thread.name in ("tfthroughput", "tfthroughput-gpu", "tfthroughput-gpu-log"):
            thread.join(10)
            assert not thread.is_alive(), thread.name
    assert sys.getswitchinterval() == interval


@pytest.fixture
def on_gpu(monkeypatch, fake_driver):  # noqa: F811
    """A fake card, and a framework that claims to use it."""
    monkeypatch.setattr(frameworks, "on_accelerator", lambda *_: True)
    return fake_driver
