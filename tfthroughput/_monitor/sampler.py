"""Watches the training thread and the source from the side: hot lines, memory and stalls."""

import os
import random
import sys
import threading
import time
from types import FrameType

import psutil

from tfthroughput._diagnosis import words
from tfthroughput._monitor import gil
from tfthroughput._monitor.activities import BriefKernels
from tfthroughput._monitor.body_profile import follows_the_step
from tfthroughput._monitor.clock import COMPUTE, OVERHEAD, WAIT
from tfthroughput._monitor.loop import Loop
from tfthroughput._monitor.source_profile import source_text
from tfthroughput._monitor.stacks import Line, Stacks
from tfthroughput._util.usercode import place

STALL_S = 10.0
_SHORTEST_INTERVAL_S = 0.016
_LONGEST_INTERVAL_S = 0.1
_LEAD_S = 0.006  # A little over the usual switch interval.
_LATE_S = 0.0015


class _Memory:
    """What this process holds, less the mapped files that the system can take back."""

    def __init__(self) -> None:
        self._file: int | None = None
        if sys.platform == "linux" and os.path.exists("/proc/self/statm"):
            self._file = os.open("/proc/self/statm", os.O_RDONLY)

    def read(self) -> int:
        if self._file is None:
            memory = psutil.Process().memory_info()
            return getattr(memory, "pagefile", memory.rss)  # Windows counts mapped files apart.
        _, resident, shared, _ = os.pread(self._file, 128, 0).split(None, 3)
        return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)


class Sampler:
    """Lives on the session's thread.

    A sampler needs the GIL, and is handed it wherever the source lets it go. Left at that, it
    would blame a brief file read for all the Python round it. So, for a sample that counts towards
    the hot lines, it wakes early and shortens the switch interval until the moment it had chosen.

    Attributes:
        anchored: Whether the frame of `fit` was still on the training thread's stack.
    """

    def __init__(self, trainer: int, anchor: FrameType | None, stop: threading.Event) -> None:
        self.anchored = True
        self._trainer, self._anchor, self._stop = trainer, anchor, stop
        self._stacks = Stacks(Loop.wait_for.__code__)
        self._kernels = BriefKernels()
        self._memory = _Memory()
        self._hurry = gil.Hurry()
        self._random = random.Random()  # The user's streams must not be drawn from.
        self._last = (time.perf_counter(), time.process_time())
        self._line: Line | None = None
        self._busy_since = 0.0
        self._stall = (0.0, STALL_S)  # Its start, and the length at which it is next reported.

    def close(self) -> None:
        self._hurry.hold(False)
        self._stacks.close()
        self._memory.close()

    def sample(self, loop: Loop) -> None:
        """Sleeps until the next sample is due, and takes it."""
        profile = loop.profile
        loop.catch_up()
        exact = loop.calls > 0 and loop.starved()
        is_timed = exact or (loop.calls > 0 and loop.has_body)
        interval_s = _LONGEST_INTERVAL_S
        if exact or not loop.calls:  # Each sample tells less than the one before.
            interval_s = min(interval_s, _SHORTEST_INTERVAL_S * (1 + profile.samples / 30))
        elif is_timed:
            interval_s = min(interval_s, _SHORTEST_INTERVAL_S * (1 + loop.body.samples / 30))
        if profile.holds_gil:  # Hurrying often would hide what the source costs.
            interval_s = max(interval_s, _LONGEST_INTERVAL_S / 2)
        due = time.perf_counter() + interval_s * self._random.uniform(0.5, 1.5)
        wake = due - _LEAD_S if is_timed else due
        if self._stop.wait(wake - time.perf_counter()):
            return
        late = time.perf_counter() - wake > _LATE_S
        try:
            if is_timed:
                self._hurry.hold(True)
                time.sleep(max(0.0, due - time.perf_counter()))
            phase, calls, site = loop.clock.phase, loop.calls, loop.script_step
            in_script = site is not None and phase == WAIT
            look = self._stacks.look(
                self._trainer,
                self._anchor,
                profile.feed_threads(),
                in_graph=loop.graph_fetches is not None,
                is_loading=lambda own: in_script and not follows_the_step(own, site or {}),
                states=exact,
            )
            # Under `fit`, the user's lines on this thread are those of callbacks.
            is_own = loop.has_body or phase not in (WAIT, COMPUTE, OVERHEAD)
            body = self._kernels.past(look.body, self._trainer) if is_own else []
            seen = (
                zip(look.sources, look.sightings, strict=True)
                if exact and not look.is_shared
                else ()
            )
            sources = [self._kernels.past(frames, one.thread) for frames, one in seen]
            loop.memory_bytes = self._memory.read()
        finally:
            self._hurry.hold(False)
        then, self._last = self._last, (time.perf_counter(), time.process_time())
        self.anchored = look.anchored
        profile.is_shared = profile.is_shared or look.is_shared
        self._line = look.sightings[0].line if look.sightings and not look.is_shared else None
        if look.compiling or not (self._line or profile.feed_line()):
            self._busy_since = self._last[0]
        if look.compiling and loop.clock.phase == COMPUTE:
            loop.seen_compiling = True
        background = any(sighting.thread != self._trainer for sighting in look.sightings)
        profile.in_background = profile.in_background or background
        seconds, cpu_s = self._last[0] - then[0], self._last[1] - then[1]
        if not loop.left_out:
            loop.body.add(calls, seconds, body, sources, is_wait=in_script)
        if loop.calls and not loop.left_out:
            profile.note_wake(kept_waiting=late and background)
        if loop.calls and not loop.left_out and not look.is_shared:
            profile.add_sample(
                look.sightings, trainer=self._trainer, seconds=seconds, cpu_s=cpu_s, exact=exact
            )
            profile.add_memory(loop.calls, loop.memory_bytes, in_source=bool(look.sightings))

    def source_line(self, loop: Loop) -> Line | None:
        """Where the source was at the last sample, if it was at work."""
        return loop.profile.feed_line() or self._line

    def stall(self, loop: Loop) -> str | None:
        """A message, each time that a wait for one batch has doubled in length."""
        phase, since = loop.clock.phase, loop.clock.since
        if phase == COMPUTE and loop.graph_fetches:
            since = max(since, self._busy_since)
        elif phase != WAIT:
            return None
        if since != self._stall[0]:
            self._stall = (since, STALL_S)
        length_s = time.perf_counter() - since
        if length_s < self._stall[1]:
            return None
        self._stall = (since, 2 * length_s)
        length = words.duration(length_s)
        message = f"Waiting for a batch for {length}."
        if phase != WAIT:
            message = f"The source has been at work for {length} of this step."
        if line := self.source_line(loop):
            message += f" It is at {place(*line)}  {source_text(line)}"
        return words.printable(message.rstrip())
