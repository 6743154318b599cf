"""The fork server: imports what a source needs once, and forks workers that share it.

It never runs the user's code beyond those imports. If they leave a thread or a connection, or start
TensorFlow or JAX, a fork would hang or share it. The server then says so, and workers are started
as programs instead. A file that they leave open is opened anew in each worker, for its own offset.
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from tfthroughput._exec import worker_process
from tfthroughput._util import imports
from tfthroughput._util.leftovers import clean_up_after
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_user_file

_PR_SET_PDEATHSIG = 1


def _descriptors(is_of_kind: Callable[[int], bool]) -> Iterator[int]:
    """Yields this process's open descriptors of one kind, but for the standard streams."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # That of the listing itself has been closed.
            if descriptor > 2 and is_of_kind(os.fstat(descriptor).st_mode):
                yield descriptor


def _preload(request: tuple[list[str], dict[str, str]]) -> tuple[bool, dict[str, str]]:
    """Imports modules. Returns whether it is still safe to fork, and the user's that it now has."""
    modules, variables = request
    worker_process.set_variables(variables, os.environ)
    imports.import_again(modules)
    gc.freeze()  # Keeps the collector from copying every page into each worker.
    is_alone = threading.active_count() == 1 and len(list(_descriptors(stat.S_ISSOCK))) == 1
    files = ((n, getattr(m, "__dict__", {}).get("__file__")) for n, m in list(sys.modules.items()))
    own = {name: file for name, file in files if isinstance(file, str) and is_user_file(file)}
    return is_alone and not worker_process.has_started_a_framework(), own


def _take_own_offsets() -> None:
    """Opens each inherited file that can be read again, where it stands."""
    for descriptor in list(_descriptors(stat.S_ISREG)):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        if not flags & os.O_WRONLY:
            own = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _call(function: Callable[[], None]) -> None:
    with tolerating("load what workers share", Exception):  # Each then loads its own.
        function()
    gc.freeze()


def _fork(control: Connection, parent: int) -> int | OSError:
    """Returns the worker's id, or the system's refusal: raising that would end every worker."""
    descriptor, server = recv_handle(control), os.getpid()
    sys.stdout.flush()
    try:
        pid = os.fork()
    except OSError as error:
        os.close(descriptor)
        return error
    if pid == 0:
        control.close()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(0)
        with tolerating("open an inherited file again", OSError):
            _take_own_offsets()
        worker_process.run(descriptor, parent)
    os.close(descriptor)
    return pid


def _reap(pid: int) -> int:
    worker_process.kill_group(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    parent, control = int(sys.argv[1]), Connection(int(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.setpgid(0, 0)  # It must outlive a kill of the script's group, to clean up after that.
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
    clean_up_after(parent)
    os._exit(0)
