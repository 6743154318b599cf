"""Records some steps for TensorBoard's Profile tab, with the step markers that Keras 3 omits."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tfthroughput._monitor.outputs import complain
from tfthroughput._util.log import tolerating
from tfthroughput._util.requirements import install_command


def check_profile_steps(steps: Any, log_dir: Path | None) -> tuple[int, int] | None:
    if steps is None:
        return None
    whole = isinstance(steps, tuple | list) and all(hasattr(n, "__index__") for n in steps)
    if not whole or len(steps) != 2 or not 1 <= steps[0] <= steps[1]:
        raise ValueError(
            "`profile_steps` must be (first, last), counted from 1, such as (20, 40). "
            f"Received: profile_steps={steps!r}"
        )
    if log_dir is None:
        raise ValueError(
            "`profile_steps` needs a folder for the trace: "
            f"ThroughputMonitor(log_dir='logs', profile_steps={tuple(steps)})."
        )
    return int(steps[0]), int(steps[1])


class Profiler:
    """Traces steps `first` to `last` of one run.

    Args:
        marked: Whether Keras marks the steps itself, as Keras 2 does.
    """

    def __init__(self, steps: tuple[int, int], folder: Path, backend: str, *, marked: bool) -> None:
        self._first, self._last = steps
        self._folder, self._backend, self._marked = folder, backend, marked
        self.done = self._tried = self._started = False
        self._marker: Any = None

    def _errors(self) -> tuple[type[Exception], ...]:
        """What the backend's profiler raises when it is busy, or cannot write."""
        if self._backend == "tensorflow":
            return OSError, sys.modules["tensorflow"].errors.OpError
        return OSError, RuntimeError

    def _start(self) -> None:
        self._tried = True
        try:
            if self._backend == "tensorflow":
                sys.modules["tensorflow"].profiler.experimental.start(str(self._folder))
            elif self._backend == "jax":
                sys.modules["jax"].profiler.start_trace(str(self._folder))
            else:
                complain(f"profile_steps needs TensorFlow or JAX, and this is {self._backend}.")
                self._last = 0
                return
            self._started = True
            if not find_spec("xprof") and not find_spec("tensorboard_plugin_profile"):
                command = install_command("tensorboard-plugin-profile")
                complain(f"a trace is being recorded. For TensorBoard to show it, run: {command}")
        except self._errors() as error:
            # The markers still serve a profiler that was running already.
            complain(f"no trace of its own is recorded: {error}")

    def step_begins(self, first: int, last: int) -> bool:
        """Whether the call that runs these steps is traced."""
        if last >= self._first and not self._tried:
            self._start()
        if last < self._first or first > self._last:
            return False
        self._unmark()
        if self._backend == "jax":
            self._marker = sys.modules["jax"].profiler.StepTraceAnnotation("train", step_num=first)
        elif not self._marked:
            trace = sys.modules["tensorflow"].profiler.experimental.Trace
            self._marker = trace("train", step_num=first, _r=1)  # `_r` makes it a step.
        if self._marker is not None:
            self._marker.__enter__()
        return True

    def _unmark(self) -> None:
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.__exit__(None, None, None)

    def step_ends(self, last: int) -> None:
        self._unmark()
        if last >= self._last:
            self.done = True
            self.stop()

    def stop(self) -> None:
        self._unmark()
        started, self._started = self._started, False
        if started:
            with tolerating("stop the profiler", *self._errors()):  # Someone else has stopped it.
                if self._backend == "jax":
                    sys.modules["jax"].profiler.stop_trace()
                else:
                    sys.modules["tensorflow"].profiler.experimental.stop()

    def explain_absence(self, steps: int) -> None:
        if not self._tried:
            complain(f"no trace: profile_steps begins at {self._first}, and the run had {steps}.")
