"""The fork server: imports what a source needs once, and forks workers that share it.

It never runs the user's code beyond those imports. If one of them starts TensorFlow or JAX, a fork
would hang, so the server says so and workers are started as programs instead.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from tfthroughput._exec import worker_process
from tfthroughput._util.log import tolerating

_PR_SET_PDEATHSIG = 1


def _preload(modules: list[str]) -> bool:
    """Whether it is still safe to fork."""
    for name in modules:
        with tolerating(f"import {name}", Exception, SystemExit):  # A worker will report it.
            importlib.import_module(name)
    gc.freeze()  # Keeps the collector from copying every page into each worker.
    return not worker_process.has_started_a_framework()


def _call(function: Callable[[], None]) -> None:
    with tolerating("load what workers share", Exception):  # Each then loads its own.
        function()
    gc.freeze()


def _fork(control: Connection, parent: int) -> int:
    descriptor, server = recv_handle(control), os.getpid()
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        control.close()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(0)
        worker_process.run(descriptor, parent)
    os.close(descriptor)
    return pid


def _reap(pid: int) -> int:
    worker_process.kill_group(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    parent, control = int(sys.argv[1]), Connection(int(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker_process.keep_gpus_hidden()
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    requests: dict[str, Any] = {
        "preload": _preload,
        "fork": lambda _: _fork(control, parent),
        "call": _call,
        "reap": _reap,
    }
    with contextlib.suppress(EOFError, ConnectionError):  # The training process has gone.
        while os.getppid() == parent:
            if control.poll(1.0):
                name, argument = control.recv()
                control.send(requests[name](argument))
    os._exit(0)
