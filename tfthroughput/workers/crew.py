"""The child processes of one pass, which are kept for the next."""

import collections
import contextlib
import pickle
import selectors
import signal
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfthroughput._util.notices import notify
from tfthroughput.workers.launch import Launcher, LocalLauncher, Process
from tfthroughput.workers.messages import Activity, Died, Idle, Job, Stop
from tfthroughput.workers.parcels import Parcel, unpack
from tfthroughput.workers.segments import Pool, Segment

HEARTBEAT_S = 0.05


@dataclass(eq=False)
class Member:
    """A child, and the last that it said of itself."""

    process: Process
    launcher: Launcher
    activity: Activity | None = None
    heard_at: float = 0.0
    has_begun: bool = False

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # Its death is noticed by `poll`.
            self.process.connection.send_bytes(
                message if isinstance(message, bytes) else pickle.dumps(message, 5)
            )


@dataclass
class Totals:
    """What the children of one dataset have done, for the monitor."""

    busy_s: float = 0.0
    cpu_s: float = 0.0
    memory_bytes: int = 0
    line_seconds: dict[tuple[str, int], float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )
    current_line: tuple[str, int] | None = None
    workers: dict[str, int] = field(default_factory=dict)

    def add(self, activity: Activity) -> None:
        self.busy_s += activity.busy_s
        self.cpu_s += activity.cpu_s
        self.memory_bytes = max(self.memory_bytes, activity.memory_bytes)
        self.current_line = activity.line or self.current_line
        for line, seconds in activity.line_seconds.items():
            self.line_seconds[line] += seconds


def _death(code: int | None) -> Died:
    if code is None:
        return Died("was lost", False)
    if code >= 0:
        return Died(f"exited with code {code}", False)
    names = {member.value: member.name for member in signal.Signals}
    return Died(f"was killed by {names.get(-code, -code)}", names.get(-code) == "SIGKILL")


class Crew:
    """Hires children, hears from them, and opens what they send.

    A block that is *lent* stays in its segment, which is reused when the last array or tensor that
    looks at it is dropped. Past `most_lent`, blocks are copied: a consumer may hold them.
    """

    def __init__(self, remote: Launcher | None, totals: Totals, most_lent: int) -> None:
        self.local = LocalLauncher()
        self.launcher: Launcher = remote or self.local
        self.totals = totals
        self.result_pool, self.chunk_pool = Pool(), Pool()
        self.working: list[Member] = []
        self._idle: list[Member] = []
        self._watched: list[Member] = []
        self._selector: Any = None
        self._most_lent = most_lent
        self._lent: set[int] = set()
        self._deaths: set[Died] = set()

    def hire(self, job: Job, data: bytes | None = None) -> Member:
        """Gives `job`, of which `data` is the pickle, to an idle child or a new one."""
        launcher = self.local if job.role in ("leader", "probe") else self.launcher
        member = next((m for m in self._idle if m.launcher is launcher), None)
        if member:
            self._idle.remove(member)
            member.activity, member.has_begun = None, False
        else:
            member = Member(launcher.start(job.snapshot), launcher)
        self.working.append(member)
        member.send(data or job.pickled())
        return member

    def poll(self, timeout_s: float) -> list[tuple[Member, Any]]:
        """The messages that have arrived. A child that has gone gives `Died`."""
        if self._watched != self.working:
            self._watched = list(self.working)
            self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
            for member in self.working:
                self._selector.register(member.process.connection, selectors.EVENT_READ, member)
        if not self.working:
            time.sleep(timeout_s)
        events = []
        for key, _ in self._selector.select(timeout_s) if self.working else []:
            member = key.data
            try:
                message = pickle.loads(member.process.connection.recv_bytes())
            except (EOFError, OSError):  # An empty message is an `EOFError` too.
                message = _death(self.dismiss(member))
            if isinstance(message, Activity):
                member.activity, member.heard_at = message, time.monotonic()
                self.totals.add(message)
            else:
                events.append((member, message))
        return events

    def note_death(self, died: Died) -> None:
        if died not in self._deaths:
            self._deaths.add(died)
            notify(f"A worker {died.how}. Another takes over its work; no data is lost.")

    def dismiss(self, member: Member) -> int | None:
        for members in (self.working, self._idle):
            if member in members:
                members.remove(member)
                code = member.process.end()
                member.process.connection.close()
                member.process.end = lambda: None  # A traceback must not keep the server alive.
                return code
        return None

    def stand_down(self, grace_s: float) -> None:
        """Ends the job. Children that are not idle within `grace_s` are killed."""
        for member in self.working:
            member.send(Stop())
        deadline, rested = time.monotonic() + grace_s, []
        while self.working and time.monotonic() < deadline:
            for member, message in self.poll(max(0.0, deadline - time.monotonic())):
                if isinstance(message, Idle):
                    self.working.remove(member)
                    rested.append(member)
        self._idle += rested
        for member in list(self.working):
            self.dismiss(member)

    def close(self) -> None:
        for member in [*self.working, *self._idle]:
            self.dismiss(member)
        self.result_pool.clear()
        self.chunk_pool.clear()
        self._watched, self._selector = [], None
        self.local.close()

    def open(self, parcel: Parcel, segment: Segment | None, pool: Pool) -> Any:
        """Unpacks a parcel, and sees to it that its segment gets back to `pool`."""
        pool.expect(parcel.size)
        if segment is None or parcel.inline is not None or len(self._lent) >= self._most_lent:
            value = unpack(parcel, segment and segment.memory)
            pool.give_back(segment)
            return value
        root = np.frombuffer(segment.memory, np.uint8)
        self._lent.add(segment.address.serial)
        weakref.finalize(root, _recall, self._lent, weakref.ref(pool), segment).atexit = False
        return unpack(parcel, root, copy=False)


def _recall(lent: set[int], pool: "weakref.ref[Pool]", segment: Segment) -> None:
    lent.discard(segment.address.serial)
    if alive := pool():
        alive.give_back(segment)
