"""Starts child processes on this machine, never by forking this one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, Protocol

from tfthroughput._state.snapshot import Snapshot
from tfthroughput._util.machine import usable_cores
from tfthroughput.workers import child
from tfthroughput.workers.segments import is_portable

_COSTLY_IMPORT_S, _LINGER_S = 1.5, 1.0
_BOOT = "import sys; sys.path[:] = {path!r}; from tfthroughput.workers.{module} import main; main()"


@dataclass
class Process:
    """A running child. `end` kills it if need be, and returns its exit code if that is known."""

    connection: Connection
    end: Callable[[], int | None]


class Launcher(Protocol):
    shares_memory: bool

    def start(self, snapshot: Snapshot) -> Process: ...

    def cores(self) -> int: ...


def _start_program(module: str) -> tuple[Connection, "subprocess.Popen[bytes]"]:
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = [*map(str, sys.path), home]
    environment = child.environment(os.environ)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(True)
        theirs.setblocking(True)
        boot = _BOOT.format(path=path, module=module)
        command = [sys.executable, "-c", boot, str(os.getpid()), str(theirs.fileno())]
        if os.name == "nt":
            program = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)
            assert program.stdin
            with program.stdin:
                program.stdin.write(theirs.share(program.pid))  # type: ignore[attr-defined]
        else:
            program = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        return Connection(ours.detach()), program


def _end_program(program: "subprocess.Popen[bytes]", connection: Connection | None = None) -> int:
    if connection:
        connection.close()
    program.kill()
    return program.wait()


class _Server:
    """A fork server. It lasts while a child of it does, or a launcher uses it."""

    def __init__(self) -> None:
        self._control, self._program = _start_program("server")
        self._lock = threading.RLock()
        self._asking: int | None = None
        self._modules: dict[str, str | None] = {}
        self._search_path = list(sys.path)
        self._stop = weakref.finalize(self, _end_program, self._program, self._control)
        self._stop.atexit = False  # It goes by itself, once the children have been stopped.
        self.can_fork, self.import_s = True, 0.0

    def suits(self, snapshot: Snapshot) -> bool:
        same = all(self._modules.get(name, file) == file for name, file in snapshot.modules.items())
        is_new = snapshot.modules.keys() - self._modules.keys()
        finds = not is_new or self._search_path == snapshot.search_path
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

    def preload(self, snapshot: Snapshot) -> bool:
        if new := [name for name in snapshot.modules if name not in self._modules]:
            start = time.monotonic()
            self.can_fork = self._ask("preload", new)
            self.import_s += time.monotonic() - start
            self._modules |= snapshot.modules
        return self.can_fork

    def fork(self) -> Process:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)
            theirs.setblocking(True)
            pid = self._ask("fork", None, theirs.fileno())
            return Process(Connection(ours.detach()), lambda: self._reap(pid))

    def _reap(self, pid: int) -> int:
        if self._asking == threading.get_ident():  # A finalizer, in the middle of a request.
            threading.Thread(target=self._reap, args=[pid], daemon=True).start()
            return -signal.SIGKILL
        with contextlib.suppress(EOFError, OSError):
            return int(self._ask("reap", pid))
        return -signal.SIGKILL  # It went with the server.


_servers: "weakref.WeakSet[_Server]" = weakref.WeakSet()


class LocalLauncher:
    """Forks children from a server on Linux; elsewhere, starts each as a program."""

    shares_memory = True

    def __init__(self) -> None:
        self._server: _Server | None = None
        self._may_fork = not is_portable()

    def cores(self) -> int:
        return usable_cores()

    def start(self, snapshot: Snapshot) -> Process:
        for _ in range(3 if self._may_fork else 0):
            server = next((s for s in list(_servers) if s.suits(snapshot)), None) or _Server()
            _servers.add(server)
            with contextlib.suppress(EOFError, ConnectionError):  # The server was killed.
                self._may_fork = server.preload(snapshot)
                if not self._may_fork:
                    break
                self._server = server
                return server.fork()
        connection, program = _start_program("child")
        return Process(connection, lambda: _end_program(program))

    def close(self) -> None:
        server, self._server = self._server, None
        if server and server.import_s > _COSTLY_IMPORT_S:
            # A script that converts in a loop would otherwise pay for the imports each time.
            linger = threading.Timer(_LINGER_S, lambda: server)
            linger.daemon = True
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                linger.start()
