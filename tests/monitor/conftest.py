import importlib.metadata
import sys
import threading
import weakref

import pytest

from tests.gpu.fake_driver import fake_driver  # noqa: F401
from tests.monitor.helpers import CLOCK
from tfthroughput._core import activity
from tfthroughput._monitor import frameworks, loop, other_programs, repeated_calls, session
from tfthroughput._monitor.clock import StepClock


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    interval = sys.getswitchinterval()
    yield
    for thread in threading.enumerate():
        if thread.name in ("tfthroughput-monitor", "tfthroughput-gpu", "tfthroughput-gpu-log"):
            thread.join(120)
            assert not thread.is_alive(), thread.name
    assert sys.getswitchinterval() == interval


@pytest.fixture
def on_gpu(monkeypatch, fake_driver):  # noqa: F811
    """A fake card, and a framework that claims to use it."""
    monkeypatch.setattr(frameworks, "on_accelerator", lambda *_: True)
    return fake_driver


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """The monitor gives up on a driver that does not answer. The fake one is only held up."""
    monkeypatch.setattr(session, "_PATIENCE_S", 120)


@pytest.fixture(autouse=True)
def own_loaders(monkeypatch):
    """A converted dataset of an earlier test may still be filling its buffer."""
    monkeypatch.setattr(activity, "_loaders", weakref.WeakSet())


@pytest.fixture(autouse=True)
def no_other_programs(monkeypatch):
    """The tests that run beside this one are not its subject."""
    monkeypatch.setattr(other_programs.OtherPrograms, "read", lambda *_: (None, None))


@pytest.fixture
def clock(monkeypatch):
    """Has the monitor time steps on a clock that the test can move forward."""
    if tuple(map(int, importlib.metadata.version("keras").split(".")[:2])) < (3, 16):
        pytest.skip("this Keras may fetch inside its graph, where only real time can be read")
    monkeypatch.setattr(loop, "StepClock", lambda: StepClock(CLOCK.now))
    return CLOCK


@pytest.fixture(autouse=True)
def at_exit(monkeypatch):
    """What would be run when the program ends."""
    monkeypatch.setattr(repeated_calls, "at_exit", (actions := []).append)
    return actions
