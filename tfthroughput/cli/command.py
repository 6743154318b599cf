"""`tfthroughput run -- COMMAND`: runs any program as the shell would, and watches it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from tfthroughput._util.log import tolerating
from tfthroughput.cli import output, outside

_FIRST_NEWS_S = 15.0
_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


def run_command(command: Sequence[str], as_json: bool) -> int:
    observer = outside.Observer()
    try:
        with _running(command, as_json) as child:
            observer.attach(child.pid)
            _watch(child, observer)
    finally:
        observer.stop()
    seen, code = observer.observation(), child.returncode
    exit_code = code if code >= 0 else 128 - code
    # A closed terminal must not change the exit code.
    with tolerating("print the verdict", OSError):
        if as_json:
            head = {"schema": 1, "command": list(command), "exit_code": exit_code}
            output.say_json(head | outside.as_dict(seen))
        else:
            output.say(f"\ntfthroughput: {outside.as_text(seen)}", sys.stderr)
    if code == -signal.SIGINT:
        # A shell leaves its loop only if the command died of Ctrl-C, rather than exited.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return exit_code


def _watch(child: subprocess.Popen[bytes], observer: outside.Observer) -> None:
    """Training takes days, so this speaks early, and again if the verdict changes."""
    began, news_s, told = time.monotonic(), _FIRST_NEWS_S, None
    while child.returncode is None:
        observer.sample()
        elapsed_s = time.monotonic() - began
        if elapsed_s >= news_s:
            news_s, seen = 2 * news_s, observer.observation()
            if (verdict := outside.judge(seen)[0]) != told:
                told = verdict
                with tolerating("print the verdict so far", OSError):
                    output.say(f"\ntfthroughput, so far: {outside.as_text(seen)}", sys.stderr)
        # Finding a process's children means reading every process on the machine.
        with contextlib.suppress(subprocess.TimeoutExpired):  # It is still running.
            child.wait(min(2.0, max(0.25, elapsed_s / 50)))


@contextlib.contextmanager
def _running(command: Sequence[str], as_json: bool) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the program, passes signals on to it, and never leaves before it has ended."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        # A terminal signals the program too, and a second Ctrl-C would cut its clean-up short.
        elif not (signal.Signals(number).name in _FROM_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    # Under nohup, what is ignored must stay ignored for the program to inherit that.
    before = {
        n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        try:
            child = subprocess.Popen(
                command, stdout=sys.stderr if as_json else None, close_fds=False
            )
        except OSError as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            raise output.CommandError(
                f"Cannot run {command[0]!r}: {error.strerror}.", code
            ) from None
        with child:
            for number in early:
                child.send_signal(number)
            yield child
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with tolerating("find a terminal", OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
