"""The `fake_driver` fixture: a small C library that the real `pynvml` takes for NVIDIA's driver.

    from tests.gpu.fake_driver import card, fake_driver  # noqa: F401

    def test_a_hot_card(fake_driver):
        fake_driver.set(card(utilization=97, reasons=0x40, temperature=91))

It starts with one healthy card, can be changed at any moment, and serves subprocesses too.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml
import pytest

from tfthroughput._gpu import devices

GIB = 2**30
CALLER = 0  # As a process id: whichever process asks.


def card(**changes):
    """A card's state. `None` makes a figure unsupported, and `"!15"` makes it fail with code 15.

    `processes` maps ids to bytes (`None` for unknown); `instances` lists MIG instances.
    """
    return {
        "name": "Fake GPU 24GB",
        "major": 8,
        "minor": 6,
        "total": 24 * GIB,
        "reserved": GIB // 4,
        "used": 6 * GIB,
        "utilization": 80,
        "clock": 1800,
        "max_clock": 2000,
        "power_mw": 250_000,
        "power_limit_mw": 350_000,
        "temperature": 65,
        "reasons": 0,
        "processes": {CALLER: 6 * GIB},
        **changes,
    }


def uuid_of(index, slot=None):
    if slot is None:
        return f"GPU-{index}a2b3c4d-0000-1111-2222-333344445555"
    return f"MIG-{index}{slot}2b3c4d-0000-1111-2222-333344445555"


@functools.cache
def _build():
    folder = Path(tempfile.mkdtemp(prefix="fake-driver-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    source = Path(__file__).with_suffix(".c")
    command = ["gcc", "-shared", "-fPIC", f'-DSTATE="{folder / "state"}"', source]
    subprocess.run([*command, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return folder


class FakeDriver:
    def __init__(self):
        self.folder = _build()
        self.library = ctypes.CDLL(str(self.folder / "libnvidia-ml.so.1"))
        ctypes.c_int.in_dll(self.library, "fake_references").value = 0
        self.set(card())

    @property
    def references(self):
        """Inits less shutdowns, in this process."""
        return ctypes.c_int.in_dll(self.library, "fake_references").value

    def set(self, *cards, driver="550.54.15", **settings):
        """Replaces the state. Settings: `init_error`, `hang`, `old_api` and `cuda_order`."""
        states = {0: {"count": len(cards), "driver": driver, **settings}}
        for index, state in enumerate(cards):
            identity = {"uuid": uuid_of(index), "pci": f"00000000:{index + 1:02X}:00.0"}
            states[index + 1] = state = identity | state
            for slot, instance in enumerate(state.pop("instances", ())):
                state["mig"] = 1
                states[index + 1 + 100 * (slot + 1)] = {"uuid": uuid_of(index, slot)} | instance
        lines = []
        for handle, state in states.items():
            for key, value in state.items():
                if isinstance(value, dict):
                    value = " ".join(f"{pid}:{size or 2**64 - 1}" for pid, size in value.items())
                if value is not None:
                    lines.append(f"{handle}.{key}={value}\n")
        (self.folder / "next").write_text("".join(lines))
        os.replace(self.folder / "next", self.folder / "state")


@contextlib.contextmanager
def installed_driver():
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("the fake driver needs Linux and gcc")
    driver = FakeDriver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pynvml, "nvmlLib", driver.library)
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        patch.setattr(devices, "CUDA_LIBRARY", str(driver.folder / "libnvidia-ml.so.1"))
        patch.setenv("LD_LIBRARY_PATH", str(driver.folder), prepend=os.pathsep)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield driver


@pytest.fixture
def fake_driver(monkeypatch):
    with installed_driver() as driver:
        yield driver
        monkeypatch.undo()  # The test may have changed the same variables.
