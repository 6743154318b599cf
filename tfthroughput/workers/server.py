"""The fork server: imports what a source needs once, and forks children that share it.

It never runs the user's code beyond those imports. If one of them starts TensorFlow or JAX, a fork
would hang, so the server says so and the parent starts children as programs instead.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import warnings
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from tfthroughput.workers import child

_PR_SET_PDEATHSIG = 1


def _has_started_a_framework() -> bool:
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    return getattr(context, "_context_handle", None) is not None or bool(backends)


def _preload(modules: list[str]) -> bool:
    """Whether it is still safe to fork."""
    for name in modules:
        with contextlib.suppress(Exception, SystemExit):  # The child will meet it, and report it.
            importlib.import_module(name)
    gc.freeze()  # Keeps the collector from copying every page into each child.
    return not _has_started_a_framework()


def _fork(control: Connection, parent: int) -> int:
    descriptor, server = recv_handle(control), os.getpid()
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        control.close()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(0)
        child.run_process(descriptor, parent)
    os.close(descriptor)
    return pid


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)  # Until it is reaped, the number cannot be another process's.
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    parent, control = int(sys.argv[1]), Connection(int(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    requests: dict[str, Any] = {
        "preload": _preload,
        "fork": lambda _: _fork(control, parent),
        "reap": _reap,
    }
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:
            if control.poll(1.0):
                name, argument = control.recv()
                control.send(requests[name](argument))
    os._exit(0)
