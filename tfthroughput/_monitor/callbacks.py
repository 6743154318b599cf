"""The Keras callbacks."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from types import FrameType
from typing import Any

import keras

from tfthroughput import _gpu as gpu
from tfthroughput._diagnosis import Report, text
from tfthroughput._monitor import attachment, frameworks, stacks
from tfthroughput._monitor.first_batch import FirstBatchWatcher
from tfthroughput._monitor.outputs import (
    Console,
    LogDir,
    LogFolder,
    check_log_dir,
    report_failure,
    run_folder,
)
from tfthroughput._monitor.profiler import Profiler, check_profile_steps
from tfthroughput._monitor.session import Session
from tfthroughput._util import versions


def _never_raises(hook: Callable[..., None]) -> Callable[..., None]:
    """A hook whose failure stops the monitor, and not the user's run."""

    @functools.wraps(hook)
    def guarded(self: "_Callback", *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:
            self._fail(error)

    return guarded


class _Callback(keras.callbacks.Callback):
    """A callback for Keras 3 and Keras 2 that costs the run nothing by being in the list.

    It has no hook at the end of a batch, which would make Keras wait for the device at every step,
    and it never reads `self.model`, which on JAX copies the model's state back.
    """

    _is_tfthroughput = True
    _supports_tf_logs = True
    _watched: Any = None
    params: Any = None  # Keras 2 sets it only if it has some to give.

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._watched = model

    def _fail(self, error: Exception) -> None:
        report_failure(error)

    def _implements_train_batch_hooks(self) -> bool:
        """Under a parameter server, Keras 2 refuses to train with a callback that says yes."""
        strategy = getattr(self._watched, "distribute_strategy", None)
        return not getattr(strategy, "_should_use_with_coordinator", False)

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


class ThroughputMonitor(_Callback):
    """Splits each step into data wait, compute, callbacks and overhead, and says what to do.

    ```python
    monitor = ThroughputMonitor(log_dir="logs")
    model.fit(data, epochs=10, callbacks=[monitor])
    monitor.report.to_dict()["data_wait_fraction"]
    ```

    It prints a report as soon as it finds something wrong, and one at the end. It measures
    `evaluate` and `predict` too. It never changes the model, and if it fails the run goes on.

    It logs these series to TensorBoard:

    - Under `throughput/`, means of up to 5 s: `step_ms`, `data_wait_ms`, `compute_ms`,
      `callback_ms`, `overhead_ms`, `samples_per_second` and `worker_busy_fraction`; and
      `slowest_step_ms`.
    - Under `gpu/<n>/`: `utilization_percent`, `memory_used_bytes`, `memory_in_use_bytes`,
      `clock_mhz`, `power_w` and `temperature_c`.

    Args:
        log_dir: A folder for `report.json` and TensorBoard's events. By default nothing is
            written. `keras.callbacks.TensorBoard` can use the same folder.
        verbose: 0 prints nothing.
        profile_steps: `(first, last)`, counted from 1: the steps to record for TensorBoard's
            Profile tab. They stay out of the figures. Needs `log_dir`.
    """

    def __init__(
        self,
        *,
        log_dir: LogDir = None,
        verbose: int = 1,
        profile_steps: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(verbose, int):
            raise TypeError(f"`verbose` must be 0 or 1. Received: verbose={verbose!r}")
        self._log_dir = check_log_dir(log_dir)
        self._profile_steps = check_profile_steps(profile_steps, self._log_dir)
        self._console = Console() if verbose else None
        self._session: Session | None = None
        self._attachment: attachment.Attachment | None = None
        self._leads = False  # Of several monitors on one call, the first measures for all.
        self._steps_asked: int | None = None
        self._depth = 0
        self._in_step = False
        self._watcher = FirstBatchWatcher(self, self._log_dir) if verbose or log_dir else None

    @property
    def report(self) -> Report | None:
        """The report on the run so far or on the last one, even if that raised; at first `None`."""
        return self._session.report() if self._session else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as scikit-learn and the tuners make, has the options and no run."""
        of_the_run = {"_session", "_attachment", "_watcher", "_watched", "_model", "model"}
        return {name: None if name in of_the_run else value for name, value in vars(self).items()}

    def _fail(self, error: Exception) -> None:
        if self._session:
            self._session.fail(error)
        else:
            report_failure(error)

    @_never_raises
    def _begin(self, mode: str) -> None:
        waited_s = self._watcher.stop() if self._watcher else 0.0
        session = self._session
        if session and session.failed and mode != "fit" and attachment.find_call("fit", self).frame:
            self._depth += 1
            return
        if session and session.is_open():
            if mode != "fit" and session.mode == "fit":
                self._depth += 1
                session.guard(self._begin_nested, session, mode)
                return
            session.close()
        self._depth, self._in_step, self._attachment, self._session = 0, False, None, None
        self._session = session = Session(mode, self._watched)
        session.guard(self._attach, session, waited_s)

    def _attach(self, session: Session, waited_s: float) -> None:
        call = attachment.find_call(session.mode, self)
        shared = attachment.session_of(call)
        self._leads = shared is None
        self._session = session = shared or session
        session.console = session.console or self._console
        if self._log_dir:
            session.log_to(self._log_dir)
        if self._profile_steps and self._log_dir and not session.profiler:
            session.profiler = Profiler(
                self._profile_steps,
                session.folder(self._log_dir),
                frameworks.backend_of(self._watched),
                marked=versions.is_keras_2(self._watched),
            )
        if self._leads:
            session.mid_line = (self.params or {}).get("verbose") in (1, "auto")
            session.epochs_planned = (self.params or {}).get("epochs") or 1
            session.add_warm_up(waited_s)
            session.open(call.frame)
            if call.epochs is None:
                session.loop.split = False
            else:
                self._steps_asked = attachment.steps_asked(call.epochs)
                self._attachment = attachment.Attachment(session, call, self._watched)
                session.on_close.append(lambda: setattr(self, "_attachment", None))
        if session.mode != "fit":
            session.open_logs()

    def _begin_nested(self, session: Session, mode: str) -> None:
        """Validation. Any other call in the middle of `fit` is some callback's own business."""
        if mode != "evaluate" or not self._leads:
            return
        if self._attachment is None:
            self._end_unsplit_step()
            session.validation_begins().split = False
        elif session.active is not session.loop:
            self._attachment.follow(session.active, attachment.find_call(mode, self).epochs, "test")

    @_never_raises
    def _end(self) -> None:
        session = self._session
        if not session or not self._leads or self._attachment:
            self._depth = max(0, self._depth - 1)
        elif self._depth:
            self._depth -= 1
            session.guard(self._end_unsplit_step)
            session.guard(session.validation_ends)
        else:
            session.guard(self._end_unsplit_step)
            session.completed = True
            session.close()
            session.sign_off(mid_line=session.mid_line and session.mode != "fit")

    def _end_unsplit_step(self) -> None:
        """Where only the hooks can be relied on, a step lasts until whatever comes next."""
        in_step, self._in_step = self._in_step, False
        if (session := self._session) and in_step:
            session.active.step_ends(versions.steps_per_execution(self._watched))
            if session.active is session.loop:
                session.step_ended()

    @_never_raises
    def _on_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._attachment is None and self._leads and (session := self._session):
            session.guard(self._end_unsplit_step)
            self._in_step = True
            if session.active is session.loop:
                session.guard(session.step_begins, versions.steps_per_execution(self._watched))

    on_train_batch_begin = on_test_batch_begin = on_predict_batch_begin = _on_batch_begin

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("fit")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("evaluate")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def _on_end(self, logs: Any = None) -> None:
        self._end()

    on_train_end = on_test_end = on_predict_end = _on_end

    @_never_raises
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if session := self._session:
            session.guard(session.open_logs, epoch * max(0, (self.params or {}).get("steps") or 0))
            if self._leads:
                session.loop.epoch_begins()
            if self._attachment:
                self._attachment.first_batch = None

    @_never_raises
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not (session := self._session) or not self._leads:
            return
        if self._attachment is None:
            session.guard(self._end_unsplit_step)
        elif not getattr(self._watched, "stop_training", False):
            skipped = self._attachment.first_batch or 0
            session.guard(session.loop.epoch_ends, epoch, self._steps_asked, skipped)


class GpuMonitor(_Callback):
    """Logs the GPU's figures during `fit`, and prints them at the end.

    `ThroughputMonitor` does this too; use this one for the GPU alone.

    ```python
    model.fit(data, callbacks=[GpuMonitor(log_dir="logs")])
    ```

    Args:
        log_dir: A folder for TensorBoard's events. By default nothing is written.

    Attributes:
        gpus: Each card over the last run, as in `Report.to_dict()["gpus"]`, with these keys:

            - `index`, `name`, `memory_total_bytes`, and `compute_capability`, such as 7.5.
            - `utilization_percent`: the mean share of time in which any kernel was running.
            - `memory_used_bytes`, `process_memory_bytes`, `memory_in_use_bytes`: the peaks reserved
              by all programs, reserved by this one, and holding tensors.
            - `clock_mhz`, `power_w`, `temperature_c`: two means and a peak. Their limits are
              `max_clock_mhz`, `power_limit_w` and `default_power_limit_w`.
            - `throttle_fractions`, `throttled_clock_mhz`: the share of samples slowed by `thermal`,
              `power-cap`, `power-brake` or `hardware`, and their clock. A healthy card is often at
              its power cap.
            - `other_processes`, `other_memory_bytes`: the peaks of other programs on the card.
            - `in_use`: whether this process works on the card.
            - `per_process_memory`: whether memory by process is known.
    """

    _INTERVAL_S = 0.5

    def __init__(self, *, log_dir: LogDir = None) -> None:
        super().__init__()
        self.gpus: list[dict[str, Any]] = []
        self._log_dir = check_log_dir(log_dir)
        self._told_of_gpu = False
        self._step = self._epoch_began = 0
        self._run: tuple[threading.Thread, threading.Event] | None = None
        self._unavailable: str | None = None

    def _log(
        self, stop: threading.Event, anchor: FrameType | None, trainer: int, first: int
    ) -> None:
        sampler, folder = gpu.GpuSampler(interval_s=self._INTERVAL_S), None
        sampler.start()
        try:
            sampler.wait()
            if self._log_dir and sampler.latest():
                host = frameworks.find_host()[0]
                folder = LogFolder(run_folder(self._log_dir, "fit", host), first)
            began = time.monotonic()
            while sampler.latest():
                is_last = stop.is_set()  # Read first, so that the last step is always logged.
                if folder:
                    scalars = (reading.scalars().items() for reading in sampler.latest())
                    folder.scalars(self._step, {tag: v for items in scalars for tag, v in items})
                if is_last or (anchor and not stacks.is_on_stack(anchor, trainer)):
                    break
                stop.wait(min(5.0, max(self._INTERVAL_S, (time.monotonic() - began) / 100)))
        finally:
            sampler.stop()
            if folder:
                folder.close()
            self.gpus = [asdict(card) for card in sampler.summary()]
            self._unavailable = sampler.unavailable

    def _stop(self) -> None:
        run, self._run = self._run, None
        if run:
            run[1].set()
            run[0].join()

    def on_train_begin(self, logs: Any = None) -> None:
        self._stop()
        self._step = 0

    @_never_raises
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_began = self._step
        if self._run is None:
            stop, anchor = threading.Event(), attachment.find_call("fit", self).frame
            first = epoch * max(0, (self.params or {}).get("steps") or 0)
            arguments = (stop, anchor, threading.get_ident(), first)
            thread = threading.Thread(
                target=self._log, args=arguments, name="tfthroughput-gpu-log", daemon=True
            )
            thread.start()
            self._run = (thread, stop)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step = self._epoch_began + batch + 1

    @_never_raises
    def on_train_end(self, logs: Any = None) -> None:
        self._stop()
        lines = [text.describe_card(card) for card in self.gpus]
        if self._unavailable and not self._told_of_gpu:
            self._told_of_gpu = True
            lines.append(f"GPU figures are not available: {self._unavailable}.")
        if lines:
            Console().say("\n".join(lines), mid_line=False)
