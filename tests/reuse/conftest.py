import sys
import time
import types

import numpy as np
import pytest
from PIL import Image

from tests.reuse.helpers import settle
from tfthroughput._reuse import attempt, recording


@pytest.fixture
def photos(tmp_path):
    Image.init()  # A plugin that is imported after wrapping has the first batches loaded again.
    paths = [str(tmp_path / f"photo {number}.png") for number in range(6)]
    for number, path in enumerate(paths):
        pixels = np.random.default_rng(number).integers(0, 255, (60, 80, 3), np.uint8)
        Image.fromarray(pixels).save(path)
    settle()
    return paths


@pytest.fixture
def only_slow_takes_time(monkeypatch):
    """Has reuse see 2 ms for each call of `slow`, and no time for anything else.

    It keeps what costs more than a look-up, so on real clocks its counts depend on the machine.
    """
    clock = types.SimpleNamespace(seconds=0.0, thread_time=lambda: 0.0)
    clock.perf_counter = lambda: clock.seconds

    def on_call(frame, event, function):
        if event == "c_call" and function is time.sleep:
            clock.seconds += 0.002

    monkeypatch.setattr(attempt, "time", clock)
    monkeypatch.setattr(recording, "time", clock)
    sys.setprofile(on_call)
    yield
    sys.setprofile(None)
