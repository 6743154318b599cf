"""Notices a Ctrl-C that the main thread cannot act on because it waits inside TensorFlow.

Python runs a signal's handler only between bytecodes. It does write the signal's number to a wakeup
socket at once, so a thread can see that, and end the wait.
"""

import os
import signal
import socket
import sys
import threading
import time
from typing import Any

from tfthroughput._util.log import tolerating

_SETTLE_S, _LOST_WITHIN_S = 0.1, 10.0


def _main_place() -> tuple[Any, int]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame, frame.f_lasti if frame else 0


class _Watcher:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self.stuck_at: tuple[Any, int] | None = None
        self.seen_at: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while numbers := self._reader.recv(64):
            if self._previous >= 0:  # An event loop was listening before us.
                with tolerating("pass a signal on", OSError):
                    os.write(self._previous, numbers)
            raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if signal.SIGINT in numbers and raises:
                place = _main_place()
                time.sleep(_SETTLE_S)
                if place == _main_place() and "tensorflow" in place[0].f_code.co_filename:
                    self.stuck_at, self.seen_at = place, time.monotonic()
                del place

    def close(self) -> None:
        with tolerating("restore the wakeup socket", OSError, ValueError):
            current = signal.set_wakeup_fd(-1)
            signal.set_wakeup_fd(self._previous if current == self._writer.fileno() else current)
        self._writer.close()
        self._thread.join(1.0)
        self._reader.close()


_watcher: _Watcher | None = None


def watch(is_needed: bool) -> None:
    """Starts or stops watching. Only the main thread can; on any other this does nothing."""
    global _watcher
    if threading.current_thread() is threading.main_thread():
        if is_needed and _watcher is None:
            _watcher = _Watcher()
        elif not is_needed and _watcher is not None:
            watcher, _watcher = _watcher, None
            watcher.close()


def is_pending() -> bool:
    """Whether a `KeyboardInterrupt` is waiting for the main thread to come out of TensorFlow."""
    watcher = _watcher
    if watcher and watcher.stuck_at and watcher.stuck_at != _main_place():
        watcher.stuck_at = None
    return bool(watcher and watcher.stuck_at)


def take_lost() -> bool:
    """Whether a wait has just been ended for a Ctrl-C. It says so once."""
    watcher = _watcher
    if watcher is None or watcher.seen_at is None:
        return False
    seen_at, watcher.seen_at = watcher.seen_at, None
    return time.monotonic() - seen_at < _LOST_WITHIN_S
