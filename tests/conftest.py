import os
import sys

import pytest

from tfthroughput._exec import process as processes


@pytest.fixture(autouse=True)
def no_tensorflow_seed_left():
    """Under a global seed, a later test's random `map` would draw the same values on each pass."""
    yield
    if tf := sys.modules.get("tensorflow"):
        tf.random.set_seed(None)


@pytest.fixture(scope="module")
def warm_server():
    """One fork server for a module saves each test a start, and the workers' imports."""
    if os.name == "nt":
        yield
        return
    server = processes.ForkServer()
    processes.servers.add(server)
    yield
    server._stop()
