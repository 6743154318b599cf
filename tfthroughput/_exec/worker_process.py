"""What runs in a worker process: its limits, its end of the pipe, and its exit."""

import collections
import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from tfthroughput import _kernels
from tfthroughput._core.shared_memory import Address, attach
from tfthroughput._exec import reads
from tfthroughput._exec.activity_sampler import ActivitySampler
from tfthroughput._exec.channel import Channel, Job
from tfthroughput._exec.errors import serialized_failure
from tfthroughput._exec.messages import Failure, Quickened, Start, Task
from tfthroughput._exec.serialization import pack
from tfthroughput._util.leftovers import clean_up_after
from tfthroughput._util.log import tolerating
from tfthroughput._util.machine import LIMITS

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_gpus_hidden() -> None:
    """Makes `os.environ` ignore a module that picks its GPU on import."""

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, LIMITS[name] if name == "CUDA_VISIBLE_DEVICES" else value)

    os.environ.__class__ = Environment


def set_variables(variables: Mapping[str, str], in_place_of: Mapping[str, str]) -> None:
    """Sets some environment variables, and deletes the others in `in_place_of`."""
    for name in in_place_of.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update(variables.items() - os.environ.items())


def has_started_a_framework() -> bool:
    """Whether TensorFlow or JAX has started its threads in this process."""
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    return getattr(context, "_context_handle", None) is not None or bool(backends)


def _keep_freed_memory() -> None:
    """Has glibc reuse a batch's memory rather than fault in new pages for the next."""
    with tolerating("tune the allocator", OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 29)


class ProcessChannel(Channel):
    """A channel over a pipe. `leave` is called when the training process has gone.

    One thread only reads, so the scheduler never blocks on a busy worker.
    """

    def __init__(self, connection: Connection, leave: Callable[[], None]) -> None:
        super().__init__(self._write)
        self._connection, self._leave = connection, leave
        self._writing, self._unwritten = threading.RLock(), collections.deque[bytes]()
        self._maps: dict[Address, Any] = {}
        self._sampler = ActivitySampler(self)
        self._variables: Mapping[str, str] = {}
        _keep_freed_memory()
        keep_gpus_hidden()
        reads.wrap_readers()
        if hasattr(os, "register_at_fork"):  # A process that the source forks must not hold it.
            os.register_at_fork(after_in_child=connection.close)
        threading.Thread(target=self._read, daemon=True).start()

    def _write(self, message: tuple[int, Any]) -> None:
        data = pickle.dumps(message, 5)
        with self._writing:
            self._unwritten.append(data)
            if len(self._unwritten) > 1:  # A finalizer has interrupted a write of this thread's.
                return
            while self._unwritten:
                # Only the reader leaves: this may be an audit hook, under any lock of the source's.
                with tolerating("write to a training process that has gone", OSError):
                    self._connection.send_bytes(self._unwritten[0])
                self._unwritten.popleft()

    def _read(self) -> None:
        try:
            while True:
                self.deliver(*self._connection.recv())
        except (EOFError, OSError):
            self._leave()

    def memory(self, address: Address | None) -> Any:
        if address is not None and address not in self._maps:
            # Segments that the pool has outgrown are let go of in time.
            most = 8 + 2 * sum(known.size == address.size for known in self._maps)
            for old in list(self._maps)[:-most]:
                del self._maps[old]
            with tolerating("open a shared segment; the pipe is used instead", OSError):
                self._maps[address] = attach(address)
        return self._maps.get(address) if address else None

    def pack(self, value: Any, task: Task) -> Any:
        return pack(value, self.memory(task.address))

    def failure(self, error: BaseException) -> Failure:
        return serialized_failure(error, self.definitions)

    def _start_recorder(self, watch: reads.Watch) -> reads.Recorder:
        return reads.start_in_process(watch)

    def begin_job(self, start: Start) -> Job:
        self._sampler.has_job.set()
        set_variables(start.variables, os.environ if start.is_whole else self._variables)
        self._variables = start.variables
        if "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(0)
        _kernels.use(lambda name: self.send(Quickened(name)), at_once=start.is_trial)
        return super().begin_job(start)

    def end_job(self) -> None:
        self._sampler.has_job.clear()
        super().end_job()
        sys.stdout.flush()


def run(descriptor: int, parent: int) -> None:
    """Serves the training process until it goes. Never returns."""

    def leave() -> None:
        with tolerating("clean up", OSError, ValueError):
            sys.stdout.flush()
            clean_up_after(parent)
        if os.name != "nt":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the training process's to handle.
    try:
        if os.name != "nt":
            os.setpgid(0, 0)  # The processes that the source starts are then ended with this one.
            os.set_inheritable(descriptor, False)
        ProcessChannel(Connection(descriptor), leave).serve()
    finally:
        os._exit(1)


def kill_group(pid: int) -> None:
    """Kills a worker that has not been reaped, and the processes that it started."""
    os.kill(pid, signal.SIGKILL)
    with tolerating("end a worker's own processes", ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def main() -> None:
    """The entry of a worker that was started as a program."""
    parent = int(sys.argv[1])
    if sys.platform == "win32":
        from tfthroughput._exec import windows

        windows.end_children_with_this_process()
        descriptor = socket.fromshare(sys.stdin.buffer.read()).detach()
    else:
        descriptor = int(sys.argv[2])
    run(descriptor, parent)
