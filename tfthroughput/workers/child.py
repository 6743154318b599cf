"""The main loop of a leader or worker process: one job after another."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection

from tfthroughput._state import large, outside, snapshot
from tfthroughput.workers import seeding, tasks, turns
from tfthroughput.workers.failures import failure_of
from tfthroughput.workers.leader import lead
from tfthroughput.workers.link import Link, Stopped
from tfthroughput.workers.messages import Idle, Job
from tfthroughput.workers.segments import remove_files_of
from tfthroughput.workers.turns import runtime
from tfthroughput.workers.worker import Worker

# Each worker has one core's worth of work, and none of it is on the GPU.
_LIMITS = {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "NUMBA_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """A child's environment. The hash seed is fixed, to give sets one order in every child."""
    return {**inherited, **_LIMITS, "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}


class _Replica:
    """Knows when this process is repeating a cursor that others run too."""

    def __init__(self) -> None:
        self.role: str | None = None
        self.actions: list[str] = []
        self._thread = threading.get_ident()

    def is_cursor(self) -> bool:
        if runtime.next_turn is None or threading.get_ident() != self._thread:
            return False
        if runtime.current is None:
            return not runtime.lanes.in_payload and runtime.is_seeding
        return bool(runtime.pins) or not runtime.full

    def is_repeat(self) -> bool:
        return self.role == "worker" and self.is_cursor()

    def on_action(self, action: str) -> None:
        if self.role == "worker":
            raise PermissionError(f"its cursor {action}, which every worker would do again")
        self.actions[:] = [action]


def _keep_freed_memory() -> None:
    """Has glibc reuse a batch's memory rather than fault in new pages for the next."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 29)


def _settle_in(job: Job) -> None:
    wanted = environment(job.snapshot.environment)
    os.environ.update({k: v for k, v in wanted.items() if not k.startswith("RAY_")})
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


def serve(connection: Connection, on_orphaned: Callable[[], None]) -> None:
    _keep_freed_memory()
    link, replica = Link(connection, on_orphaned), _Replica()
    snapshot.memo = large.Memo()
    turns.install()
    seeding.take_over(runtime.note_seed)
    outside.watch_actions(replica.is_cursor, replica.on_action)
    outside.keep_offsets_readable(replica.is_cursor)
    outside.silence(replica.is_repeat)
    while True:
        with contextlib.suppress(Stopped):
            job = link.receive()
            if not isinstance(job, Job):
                continue  # Meant for a job that has ended.
            replica.role, replica.actions = job.role, []
            link.has_job.set()
            _run(link, job, replica.actions)
        link.has_job.clear()
        link.rest()
        link.on_tick = link.seeking_since = None
        runtime.reset()
        link.is_stopped = False
        sys.stdout.flush()
        link.send(Idle())


def _run(link: Link, job: Job, actions: list[str]) -> None:
    try:
        _settle_in(job)
        if job.role == "leader":
            lead(link, job, actions)
        elif job.role == "worker":
            Worker(link, job).run()
        else:
            (tasks.probe if job.role == "probe" else tasks.serve)(link, job)
    except Exception as error:
        link.send(failure_of(error, []))
        while True:
            link.receive()


def run_process(descriptor: int, parent: int) -> None:
    """Serves the parent until it goes. Never returns."""

    def leave() -> None:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            remove_files_of(parent)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    try:
        serve(Connection(descriptor), leave)
    finally:
        os._exit(1)


def main() -> None:
    """The entry of a child that was started as a program."""
    parent = int(sys.argv[1])
    if os.name == "nt":
        descriptor = socket.fromshare(sys.stdin.buffer.read()).detach()  # type: ignore[attr-defined]
    else:
        descriptor = int(sys.argv[2])
    run_process(descriptor, parent)
