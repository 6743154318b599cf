"""The executor that runs a job in this process, on the user's own objects."""

import collections
import socket
import sys
import threading
from typing import Any

from tfthroughput._exec.activity_sampler import stack_text
from tfthroughput._exec.channel import Channel, Job
from tfthroughput._exec.executor import Worker
from tfthroughput._exec.messages import Start
from tfthroughput._util.log import tolerating


class _Connection:
    """Passes objects as they are. A byte on a socket for each lets it be waited on like a pipe."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._messages: collections.deque[Any] = collections.deque()
        self.channel = Channel(self._put)

    def _put(self, message: Any) -> None:
        self._messages.append(message)
        with tolerating("answer a scheduler that has closed", OSError):
            self._writer.send(b".")

    def fileno(self) -> int:
        return self._reader.fileno()

    def send(self, message: tuple[int, Any]) -> None:
        self.channel.deliver(*message)

    def recv(self) -> Any:
        self._reader.recv(1)
        return self._messages.popleft()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class _ThreadWorker(Worker):
    def __init__(self) -> None:
        connection = _Connection()
        channel = connection.channel

        def tick() -> bool:
            if on_tick := channel.on_tick:
                on_tick()
            return True

        super().__init__(connection, lambda: channel.deliver(-1, None), tick)
        self.thread = threading.Thread(target=channel.serve, name="tfthroughput", daemon=True)
        self.thread.start()

    def stack(self) -> str | None:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return frame and stack_text(frame)


class ThreadExecutor:
    """Each worker is a thread, which finishes the call that it is in before its next job."""

    shares_memory = can_kill = False

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []

    def prepare(self, job: Job) -> Start:
        return Start(job, {})

    def cores(self) -> int:
        return 1

    def close(self) -> None:
        pass

    def start(self, job: Job) -> Worker:
        worker = _ThreadWorker()
        self.threads.append(worker.thread)
        return worker
