"""The self-test's planted runs: a model whose step suits the device, and sources of known cost."""

import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfthroughput import Report, ThroughputMonitor
from tfthroughput.cli.self_test.checks import Round

_STEP_S = 0.03
_FIRST_WIDTH, _WIDEST = 128, 8192
_STEPS, _ROUNDS, _ROUNDS_S = 20, 3, 10.0


class _Stopwatch(keras.callbacks.Callback):
    """Times an epoch without its first step. Keras waits for the device at the end of it."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 1:
            self._began = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epoch_s = time.perf_counter() - self._began


class Workload:
    """Dense layers on a tiny input. The work grows with the cube of `width`.

    Attributes:
        step_s: The length of a step that is fed from memory.
    """

    def __init__(self, width: int = _FIRST_WIDTH) -> None:
        self._width = width
        layers = [keras.layers.Dense(width, "tanh") for _ in range(3)]
        self._model = keras.Sequential([keras.Input((8,)), *layers, keras.layers.Dense(1)])
        self._model.compile(keras.optimizers.SGD(1e-6), "mse")
        self._fit(0.0, 3)  # JAX compiles after the first step too.
        self.step_s = self._fit(0.0, 6)

    def scaled(self) -> "Workload":
        """A workload whose step is long beside Keras's own overhead."""
        if self.step_s >= _STEP_S or self._width >= _WIDEST:
            return self
        factor = min(4.0, max(1.4, (1.5 * _STEP_S / self.step_s) ** (1 / 3)))
        return Workload(min(_WIDEST, round(self._width * factor / 32) * 32)).scaled()

    def _batches(self, delay_s: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        batch = np.ones((self._width, 8), "float32"), np.ones((self._width, 1), "float32")
        while True:
            if delay_s:
                time.sleep(delay_s)
            yield batch

    def _fit(self, delay_s: float, steps: int, *callbacks: Any) -> float:
        """The mean step, over the same steps as the monitor measures."""
        stopwatch = _Stopwatch()
        options = {"steps_per_epoch": steps, "verbose": 0, "shuffle": False}
        self._model.fit(self._batches(delay_s), callbacks=[stopwatch, *callbacks], **options)
        return stopwatch.epoch_s / (steps - 1)

    def monitored(self, delay_s: float, steps: int) -> tuple[float, Report]:
        monitor = ThroughputMonitor(verbose=0)
        step_s = self._fit(delay_s, steps, monitor)
        if monitor.report is None:
            raise RuntimeError("The monitor stopped, and gave no report.")
        return step_s, monitor.report

    def rounds(self, cost: float) -> list[Round]:
        """Runs from memory and from a source whose batch takes `cost` steps' time, by turns."""
        rounds: list[Round] = []
        deadline = time.monotonic() + _ROUNDS_S
        while len(rounds) < (_ROUNDS if time.monotonic() < deadline else 2):
            memory_s = self._fit(0.0, _STEPS)
            given_s, report = self.monitored(cost * memory_s, _STEPS)
            rounds.append(Round(memory_s, given_s, report.data_wait_fraction, report.verdict))
        return rounds
