"""The executor whose workers are processes on this machine. It never forks this one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any, TypeVar

from tfthroughput._core.shared_memory import is_portable
from tfthroughput._exec.channel import Job
from tfthroughput._exec.errors import WorkerError
from tfthroughput._exec.executor import Worker, pickled, version_of
from tfthroughput._exec.messages import Start
from tfthroughput._exec.worker_process import kill_group
from tfthroughput._util.leftovers import is_running
from tfthroughput._util.log import logger, tolerating
from tfthroughput._util.machine import LIMITS, usable_cores

_COSTLY_IMPORT_S, LINGER_S = 1.0, 600.0
_PAUSES_S = (0.05, 0.5, 2.0)  # Between the tries to start a process.
_BOOT = "import sys; sys.path[:] = {path!r}; from tfthroughput._exec.{module} import main; main()"

Modules = Mapping[str, str | None]
T = TypeVar("T")


def _persistently(start: Callable[[], T]) -> T:
    """Starts a process. A system that is short of memory or processes may refuse for a moment."""
    pauses_s = list(_PAUSES_S)
    while True:
        try:
            return start()
        except OSError as error:
            logger.info("Could not start a process: %s", error)
            if not pauses_s:
                raise WorkerError(
                    f"The system would not start a worker ({error}). Use fewer `workers`, or "
                    "`workers=0` to run in this process."
                ) from error
        time.sleep(pauses_s.pop(0))


def _start_program(module: str, **variables: str) -> tuple[Connection, "subprocess.Popen[bytes]"]:
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = [*map(str, sys.path), home]
    environment = {**os.environ, **LIMITS, **variables}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(True)
        theirs.setblocking(True)
        boot = _BOOT.format(path=path, module=module)
        arguments = ["-c", boot, str(os.getpid()), str(theirs.fileno())]
        if sys.platform == "win32":
            from tfthroughput._exec import windows

            program = windows.start_python(arguments, environment, theirs)
        else:
            command = [sys.executable, *arguments]
            program = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        return Connection(ours.detach()), program


def _end_program(program: "subprocess.Popen[bytes]", connection: Connection | None = None) -> int:
    if connection:
        connection.close()
    if os.name != "nt" and program.returncode is None:
        kill_group(program.pid)
    program.kill()
    return program.wait()


def _program_is_running(program: "subprocess.Popen[bytes]") -> bool:
    """`poll` is far quicker on Windows. Elsewhere it would reap one whose group is yet to end."""
    return program.poll() is None if os.name == "nt" else is_running(program.pid)


def _loaded_version(module: str, file: str | None) -> object:
    """Returns the version of the file that this process has a module from, or else of `file`."""
    return version_of(module, getattr(sys.modules.get(module), "__file__", file))


class ForkServer:
    """The handle on a fork server, which lasts while a worker or an executor refers to it."""

    def __init__(self) -> None:
        self._control, self._program = _persistently(partial(_start_program, "fork_server"))
        self._lock = threading.RLock()
        self._asking: int | None = None
        self._modules: dict[str, tuple[str | None, object]] = {}  # Each one's file and version.
        self._loads: set[int] = set()
        self._search_path = list(sys.path)
        self._stop = weakref.finalize(self, _end_program, self._program, self._control)
        self._stop.atexit = False  # It goes by itself, once the children have been stopped.
        self.can_fork, self.import_s = True, 0.0

    def suits(self, modules: Modules) -> bool:
        """Tells whether it can have these modules, and has each of the user's as it is now."""
        own = ((name, entry) for name, entry in self._modules.items() if entry[1])
        same = all(version == _loaded_version(name, file) for name, (file, version) in own)
        is_new = modules.keys() - self._modules.keys()
        finds = not is_new or self._search_path == sys.path
        return same and finds and self.can_fork and self._program.poll() is None

    def _ask(self, request: str, argument: Any, descriptor: int | None = None) -> Any:
        with self._lock:
            try:
                self._asking = threading.get_ident()
                self._control.send((request, argument))
                if descriptor is not None:
                    send_handle(self._control, descriptor, self._program.pid)
                return self._control.recv()
            except BaseException:
                self._stop()  # Its answers would be out of step from here on.
                raise
            finally:
                self._asking = None

    def preload(self, modules: Modules) -> bool:
        if new := [name for name in modules if name not in self._modules]:
            start = time.monotonic()
            self.can_fork, own = self._ask("preload", (new, {**os.environ, **LIMITS}))
            self.import_s += time.monotonic() - start
            files = {name: modules[name] for name in new} | own
            self._modules = {n: (f, version_of(n, f)) for n, f in files.items()} | self._modules
        return self.can_fork

    def fork(self, shared_load: tuple[int, Callable[[], None]] | None) -> Worker:
        if shared_load and shared_load[0] not in self._loads:
            self._ask("call", shared_load[1])
            self._loads.add(shared_load[0])
        connection, pid = _persistently(self._fork)
        kill, is_alive = partial(self._reap, pid), partial(is_running, pid)
        return Worker(connection, kill, is_alive, is_reusable=not shared_load)

    def _fork(self) -> tuple[Connection, int]:
        ours, theirs = Pipe()
        with theirs:
            try:
                answer = self._ask("fork", None, theirs.fileno())
            except OSError as error:  # The server has been stopped, so it is no use asking again.
                raise EOFError from error
        if isinstance(answer, OSError):
            raise answer
        return ours, answer

    def _reap(self, pid: int) -> int:
        if self._asking == threading.get_ident():  # A finalizer, in the middle of a request.
            threading.Thread(target=self._reap, args=[pid], daemon=True).start()
            return -signal.SIGKILL
        with tolerating("reach the fork server", EOFError, OSError):
            return int(self._ask("reap", pid))
        return -signal.SIGKILL  # It went with the server.


servers: "weakref.WeakSet[ForkServer]" = weakref.WeakSet()


class ProcessExecutor:
    """Forks workers from a server on Linux; elsewhere, starts each as a program.

    Args:
        variables: Environment variables that only a new program can take, such as the hash seed.
    """

    shares_memory = can_kill = True

    def __init__(self, **variables: str) -> None:
        self._variables = variables
        self._server: ForkServer | None = None
        self._may_fork = not is_portable() and not variables

    def cores(self) -> int:
        return usable_cores()

    def prepare(self, job: Job) -> Start:
        return Start(pickled(job), {**os.environ, **LIMITS}, is_whole=True)

    def warm_up(self, modules: Modules) -> None:
        """Finds a fork server for these modules, or starts one without waiting for it."""
        if self._may_fork:
            self._server = (
                next((s for s in list(servers) if s.suits(modules)), None) or ForkServer()
            )
            servers.add(self._server)

    def start(self, job: Job) -> Worker:
        for _ in range(3):
            self.warm_up(job.modules)
            with tolerating("reach the fork server", EOFError, ConnectionError):
                if self._may_fork and self._server and self._server.preload(job.modules):
                    return self._server.fork(job.shared_load)
                self._may_fork, self._server = False, None
                break
        logger.debug("Starting a worker as a program")
        start = partial(_start_program, "worker_process", **self._variables)
        connection, program = _persistently(start)
        kill, is_alive = partial(_end_program, program), partial(_program_is_running, program)
        return Worker(connection, kill, is_alive, is_starting=True)

    def close(self) -> None:
        server, self._server = self._server, None
        if server and server.import_s > _COSTLY_IMPORT_S:
            _keep_for_a_while(server)


_lingering: list[threading.Timer] = []


def end_idle_server() -> None:
    """Lets go of the fork server that waits for the next dataset."""
    while _lingering:
        _lingering.pop().cancel()


def _keep_for_a_while(server: ForkServer) -> None:
    """Spares the next fold of a loop the imports. Only the latest such server is kept."""
    end_idle_server()
    _lingering.append(timer := threading.Timer(LINGER_S, lambda _: _lingering.clear(), [server]))
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        timer.start()
