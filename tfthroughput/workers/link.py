"""A child's end of the pipe to the parent, and the two threads that serve it.

One thread only reads, so the parent never blocks on a busy child, and the child goes when the
parent does. The other samples the stack of the thread that runs the source.
"""

import collections
import os
import pickle
import queue
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil

from tfthroughput._util.usercode import is_own_file, user_line
from tfthroughput.workers.messages import Activity, Stop
from tfthroughput.workers.segments import Address, attach

_SAMPLE_S, _SELDOM_S, _REPORT_S = 0.03, 0.15, 0.2


class Stopped(GeneratorExit):
    """Unwinds the source's code when the parent ends the job."""


class Link:
    """`on_orphaned` is called when the parent has gone."""

    def __init__(self, connection: Connection, on_orphaned: Callable[[], None]) -> None:
        self._connection, self._on_orphaned = connection, on_orphaned
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._maps: dict[Address, Any] = {}
        self._thread, self._native = threading.get_ident(), threading.get_native_id()
        self._process = psutil.Process()
        self._baseline = self._private_bytes()
        self.is_stopped = False
        self.has_job = threading.Event()
        self.busy_since: float | None = None
        self.seeking_since: float | None = None
        self.waited_s = 0.0
        self._busy_s = 0.0
        self.on_tick: Callable[[], None] | None = None
        for target in (self._read, self._sample):
            threading.Thread(target=target, daemon=True).start()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, 5)
        with self._sending:
            try:
                self._connection.send_bytes(data)
            except OSError:
                self._on_orphaned()

    def receive(self, timeout_s: float | None = None) -> Any:
        """The next message, or None after the timeout. Raises `Stopped` once told to stop."""
        if self.is_stopped:
            raise Stopped
        was_busy, start = self.rest(), time.perf_counter()
        try:
            message = pickle.loads(self._inbox.get(timeout=timeout_s))
        except queue.Empty:
            message = None
        self.waited_s += time.perf_counter() - start
        if was_busy:
            self.work()
        if isinstance(message, Stop):
            self.is_stopped = True
            raise Stopped
        return message

    def has_mail(self) -> bool:
        return not self._inbox.empty()

    def work(self) -> None:
        self.busy_since = time.perf_counter()

    def rest(self) -> bool:
        since, self.busy_since = self.busy_since, None
        if since is not None:
            self._busy_s += time.perf_counter() - since
        return since is not None

    def memory(self, address: Address | None) -> Any:
        """The mapping of a segment, or None if there is none or it cannot be opened."""
        if address is not None and address not in self._maps:
            for old in list(self._maps)[: -self._most_maps(address)]:
                del self._maps[old]
            try:
                self._maps[address] = attach(address)
            except OSError:
                return None
        return self._maps.get(address) if address else None

    def _most_maps(self, address: Address) -> int:
        """Segments that the parent has outgrown are let go of in time."""
        return 8 + 2 * sum(known.size == address.size for known in self._maps)

    def _read(self) -> None:
        try:
            while True:
                self._inbox.put(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._on_orphaned()

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _sample(self) -> None:
        jitter, interval_s = random.Random(os.getpid()), _SAMPLE_S
        lines: dict[tuple[str, int], float] = collections.defaultdict(float)
        told_busy, told_cpu, peak = 0.0, _cpu_wanted_s(self._native), 0
        sampled_busy, reported = 0.0, time.perf_counter()
        while self.has_job.wait():
            # Workers that wait for I/O come in dozens, so each is sampled less often. So is any
            # that has worked for a while, since each sample tells less than the one before.
            cpu = time.process_time()
            time.sleep(interval_s * (0.5 + jitter.random()))
            is_waiting = time.process_time() - cpu < interval_s / 10
            interval_s = _SELDOM_S if is_waiting else min(_SELDOM_S, _SAMPLE_S * (1 + self._busy_s))
            if on_tick := self.on_tick:
                on_tick()
            now, since, seeking = time.perf_counter(), self.busy_since, self.seeking_since
            busy = self._busy_s + (now - since if since else 0.0)
            frame = sys._current_frames().get(self._thread) if since or seeking else None
            line = user_line(frame)
            if line and since:
                lines[line] += max(0.0, busy - sampled_busy)
                peak = max(peak, self._private_bytes() - self._baseline)
            sampled_busy = busy
            if now - reported >= _REPORT_S and (busy > told_busy or seeking):
                cpu = _cpu_wanted_s(self._native)
                is_slow = frame is not None and now - (since or seeking or now) > 1.0
                spent = max(0.0, busy - told_busy), cpu - told_cpu
                lost_s = now - seeking if seeking else 0.0
                stack = stack_text(frame) if is_slow else None
                self.send(Activity(spent[0], min(spent), peak, dict(lines), line, stack, lost_s))
                lines.clear()
                told_busy, told_cpu, reported = max(busy, told_busy), cpu, now
            del frame


def _cpu_wanted_s(thread: int) -> float:
    """CPU time, and on Linux the time spent queueing for a core, which is not waiting for I/O."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb") as file:
            return time.process_time() + int(file.read().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return time.process_time()


def stack_text(frame: Any) -> str:
    frames = [entry for entry in traceback.extract_stack(frame) if not is_own_file(entry.filename)]
    return "".join(traceback.format_list([f for f in frames if f.filename[:1] != "<" or f.line]))
