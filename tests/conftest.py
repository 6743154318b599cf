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


@pytest.fixture(autouse=True)
def no_written_module_left(request):
    """A module that a test wrote would stand in for a later test's module of the same name."""
    before = set(sys.modules)
    folder = "tmp_path" in request.fixturenames and request.getfixturevalue("tmp_path")
    yield
    for name in sys.modules.keys() - before if folder else ():
        if str(folder) in str(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
            del sys.modules[name]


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
