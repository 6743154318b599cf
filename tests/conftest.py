import os

import pytest

from tfthroughput._exec import process as processes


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
