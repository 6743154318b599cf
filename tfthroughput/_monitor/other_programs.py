"""How much of this process's cores other programs take."""

import os
import time
from pathlib import Path

import psutil

from tfthroughput._util.log import tolerating

_FIRST_S, _SHORTEST_S, _LONGEST_S = 0.3, 1.0, 30.0
_OWN_RUNNABLE = 2  # The thread that asks, and the source or the model.
_PARENTS_INHERIT_TIME = not (psutil.WINDOWS or psutil.MACOS)


def _allowed_cpus() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0)) if affinity else list(range(os.cpu_count() or 1))


def _busy_s(cpus: list[int]) -> float:
    """Time at normal priority. What is `nice` gives way to this run."""
    times = psutil.cpu_times(percpu=True)
    is_nice = hasattr(os, "nice") and os.nice(0) > 0
    fields = ("user", "system", "steal", *["nice"] * is_nice)
    return sum(getattr(times[n], field, 0.0) for n in cpus if n < len(times) for field in fields)


def _own_s(seen: dict[psutil.Process, float]) -> float:
    """The CPU time of this process and of its workers, those that have ended included.

    Args:
        seen: The last reading of each process. It stands for one that has ended, on systems that
            do not add a child's time to its parent's.
    """
    if _PARENTS_INHERIT_TIME:
        seen.clear()
    process = psutil.Process()
    for one in (process, *process.children(recursive=True)):
        with tolerating("read a worker's CPU time", psutil.Error):
            seen[one] = sum(one.cpu_times()[:4])
    return sum(seen.values())


def _runnable() -> float:
    """How many threads on the machine want a core now; 0 if that is not known."""
    file = Path("/proc/loadavg")
    return float(file.read_text().split()[3].partition("/")[0]) if file.exists() else 0.0


def free_cores(cores: int, cpus: int, busy: float, runnable: float) -> float:
    """What `cores` busy workers would get of `cpus`: all that is idle, or else their fair share.

    Args:
        busy: The cores that other programs use.
        runnable: Their threads that want a core.
    """
    return min(cores, max(cpus - busy, cpus * cores / (cores + max(busy, runnable))))


class OtherPrograms:
    """Call `poll` from one thread; it decides when a reading is due. Any thread may `read`."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _FIRST_S
        self._first: tuple[float, float] | None = None
        self._seen: dict[psutil.Process, float] = {}
        self._runnable, self._polls = 0.0, 0
        self._latest: tuple[int, float, float] | None = None

    def poll(self) -> None:
        with tolerating("read the machine's load", psutil.Error, OSError, ValueError, IndexError):
            self._runnable += _runnable()
            self._polls += 1
            if (now := time.monotonic()) < self._due:
                return
            cpus = _allowed_cpus()
            others_s = _busy_s(cpus) - _own_s(self._seen)
            began, then_s = self._first = self._first or (now, others_s)
            self._due = now + min(_LONGEST_S, max(_SHORTEST_S, (now - began) / 5))
            if now > began:
                busy = min(len(cpus), max(0.0, (others_s - then_s) / (now - began)))
                runnable = self._runnable / self._polls * len(cpus) / (os.cpu_count() or 1)
                waiting = runnable - _OWN_RUNNABLE if busy >= len(cpus) / 2 else 0.0
                self._latest = (len(cpus), busy, waiting)

    def read(self, cores: int) -> tuple[float | None, float | None]:
        """The cores that other programs keep busy, and how many of `cores` this run could get."""
        if not (latest := self._latest):
            return None, None
        return latest[1], free_cores(cores, *latest)
