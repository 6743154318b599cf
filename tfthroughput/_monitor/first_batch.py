"""Notices a source that hangs before `fit` has called any callback.

Keras reads a generator's first batches to learn their shapes, and only then begins the run. So a
monitor has a thread from when it is made until its first run begins.
"""

import dataclasses
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from tfthroughput._diagnosis import words
from tfthroughput._events.status import Status
from tfthroughput._monitor import frameworks, sampler, stacks
from tfthroughput._monitor.outputs import LogFolder, run_folder
from tfthroughput._monitor.source_profile import source_text
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import place

_POLL_S = 0.5
_CALLS = {"fit": "fit", "monitored_fit": "fit", "evaluate": "evaluate", "predict": "predict"}
# The modules of Keras's, and of this package's, that read the first batches.
_READERS = ("data_adapter", "tfthroughput._data.")


def calls_that_read(thread: int) -> Iterator[FrameType]:
    """Yields each call of `fit` or its kin that is reading its data on a thread."""
    is_reading = False
    for frame in stacks.stack_of(thread):
        is_reading |= any(name in str(frame.f_globals.get("__name__")) for name in _READERS)
        if is_reading and frame.f_code.co_name in _CALLS:
            yield frame


def _is_starting_workers(thread: int) -> bool:
    """Says whether a thread waits for the imports of the process that workers are forked from."""
    calls = ((f.f_globals.get("__name__"), f.f_code.co_name) for f in stacks.stack_of(thread))
    return ("tfthroughput._exec.process", "preload") in calls


def _holds(callbacks: Any, monitor: Any) -> bool:
    callbacks = getattr(callbacks, "callbacks", callbacks)
    if isinstance(callbacks, list | tuple):
        return any(_holds(callback, monitor) for callback in callbacks)
    return callbacks is monitor


class FirstBatchWatcher:
    """Prints and logs where the calling thread waits, if a call that has `monitor` waits long."""

    def __init__(self, monitor: Any, log_dir: Path | None) -> None:
        self._monitor, self._log_dir = weakref.ref(monitor), log_dir
        self._trainer = threading.get_ident()
        self._folder: LogFolder | None = None
        self._waited_s = 0.0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tfthroughput-start", daemon=True)
        with tolerating("start a thread", RuntimeError):
            self._thread.start()

    def stop(self) -> float:
        """Closes its log, and returns how long the call that now begins was seen getting ready."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        waited_s, self._waited_s = self._waited_s, 0.0
        return waited_s

    def _run(self) -> None:
        with tolerating("watch for the first batch", Exception):
            while self._monitor() and not self._stop.wait(_POLL_S):
                self._follow(list(calls_that_read(self._trainer)))

    def _follow(self, calls: list[FrameType]) -> None:
        """Lasts until the outermost of these calls begins its run, or ends."""
        if not (mode := self._mode_among(calls)):
            return
        began, next_message_s = time.monotonic(), sampler.STALL_S
        try:
            while not self._stop.wait(_POLL_S) and calls[-1] in calls_that_read(self._trainer):
                length_s = time.monotonic() - began
                if length_s >= sampler.STALL_S:
                    line = stacks.current_line(self._trainer)
                    self._log(mode, length_s, line)
                    if length_s >= next_message_s:
                        next_message_s = 2 * length_s
                        self._say(length_s, line)
            while not self._stop.is_set() and stacks.is_on_stack(calls[-1], self._trainer):
                if self._folder:
                    self._folder.status(Status("warm-up"))
                self._stop.wait(_POLL_S)
            if self._stop.is_set() and stacks.is_on_stack(calls[-1], self._trainer):
                self._waited_s = time.monotonic() - began
        finally:
            self._end_log()

    def _mode_among(self, calls: list[FrameType]) -> str | None:
        ours = (call for call in calls if _holds(call.f_locals.get("callbacks"), self._monitor()))
        return next((_CALLS[call.f_code.co_name] for call in ours), None)

    def _say(self, length_s: float, line: stacks.Line | None) -> None:
        message = f"Waiting for the first batch for {words.duration(length_s)}."
        if _is_starting_workers(self._trainer):
            message += " Workers are starting: they import the source's modules again."
        elif line:
            message += f" It is at {place(*line)}  {source_text(line)}"
        if console := getattr(self._monitor(), "_console", None):
            console.say(words.printable(message.rstrip()), mid_line=False)

    def _log(self, mode: str, length_s: float, line: stacks.Line | None) -> None:
        if self._log_dir and not self._folder:
            self._folder = LogFolder(run_folder(self._log_dir, mode, frameworks.find_host()[0]))
        status = Status("warm-up", stalled_s=round(length_s, 1), waiting_for_data=True)
        if line:
            status = dataclasses.replace(
                status, file=line[0], line=line[1], source=source_text(line)
            )
        if self._folder:
            self._folder.status(status)

    def _end_log(self) -> None:
        """Logs how the wait ended: with the beginning of the run, or with the end of the call."""
        if folder := self._folder:
            folder.status(Status("warm-up" if self._stop.is_set() else "interrupted"))
            folder.close()
            self._folder = None
