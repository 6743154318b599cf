"""Chooses the settings to try, and shares the time between them."""

import contextlib
import gc
import math
import re
import statistics
import time
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tfthroughput._gpu.frameworks import is_out_of_memory
from tfthroughput._monitor import frameworks
from tfthroughput._monitor.outputs import LogDir, LogFolder, check_log_dir, run_folder
from tfthroughput._trials import state
from tfthroughput._trials.batches import Feed, map_leaves
from tfthroughput._trials.feeds import read_feed
from tfthroughput._trials.table import LEAST_GAIN, Row, SettingsTable
from tfthroughput._trials.trial import Settings, Trial, Unavailable, keras_of
from tfthroughput._util import machine, versions
from tfthroughput._util.log import logger, tolerating

_MOST_PER_CALL, _LONGEST_CALL_S = 32, 1.0
_ROUNDS = 7
_SURE_TIMINGS = 3  # With fewer, one slow moment of the machine's decides a row's gain.
_MOST_TIMINGS = 62  # Six rows nine times, and the gains together eight times.
_WINDOWS, _LONGEST_WINDOW_S = 150, 1.0  # How many timings a budget is cut into, and their limit.
_NO_TIME = "not tried: the budget ran out"
_EFFECTS = {
    "steps_per_execution": "callbacks run once for each group of steps",
    "jit_compile": "may change rounding and random draws",
    "policy": "changes the arithmetic: another precision",
    "scale": "changes the arithmetic: fewer updates, so tune the learning rate",
}


def _candidates(model: Any, feed: Feed, step_s: float) -> list[Settings]:
    backend, found = frameworks.backend_of(model), []
    most = max(2, min(_MOST_PER_CALL, _LONGEST_CALL_S / step_s, feed.length or math.inf))
    per_call = 2 ** int(math.log2(most))
    if backend != "torch" and per_call > versions.steps_per_execution(model):
        found.append(Settings(steps_per_execution=per_call))
    if backend == "tensorflow" or (backend == "jax" and not versions.uses_xla(model)):
        found.append(Settings(jit_compile=not versions.uses_xla(model)))
    policy = frameworks.policy_of(model) or "float32"
    if policy.startswith("mixed_"):
        found.append(Settings(policy="float32"))
    elif policy == "float32":  # On a CPU, float16 can be a hundred times as slow.
        on_accelerator = frameworks.on_accelerator(backend, model)
        found.append(Settings(policy="mixed_float16" if on_accelerator else "mixed_bfloat16"))
    return found + [Settings(scale=n) for n in (2, 4) if n <= (feed.length or n)]


def _names(settings: Settings, feed: Feed) -> dict[str, str]:
    """Returns each setting as the user would write it."""
    names = {name: f"{name}={value}" for name, value in settings.given().items()}
    if settings.policy:
        names["policy"] = settings.policy
    if settings.scale:
        names["scale"] = f"batch_size={settings.scale * feed.batch_size}"
    return names


def _code(settings: Settings, feed: Feed, model: Any) -> str:
    names, lines = _names(settings, feed), []
    if settings.policy:
        policy = f'keras.mixed_precision.set_global_policy("{settings.policy}")'
        lines.append(f"{policy}  # before the model is built")
    options = [names[name] for name in ("steps_per_execution", "jit_compile") if name in names]
    if options and versions.is_keras_2(model):
        lines.append(f"model.compile(..., {', '.join(options)})  # with your other arguments")
    elif options:
        lines.append(f"# After compile(), or give it {', '.join(options)}:")
        lines += [f"model.{option.replace('=', ' = ')}" for option in options]
        lines.append("model.make_train_function(force=True)")
    if settings.scale:
        size = settings.scale * feed.batch_size
        lines.append(f"batch_size = {size}  # for fit(), or wherever the data is batched")
    return "\n".join(lines)


class _Search:
    def __init__(self, model: Any, feed: Feed, deadline: float, budget_s: float, bar: Any) -> None:
        self._model, self._feed, self._deadline = model, feed, deadline
        self._budget_s, self._bar, self._timings = budget_s, bar, 0
        self._optimizers: dict[int, Any] = {}
        self._window_s = min(_LONGEST_WINDOW_S, budget_s / _WINDOWS)
        self._plain = Trial(model, feed, Settings(), self._optimizers)
        self._trials = [self._plain]
        self._is_on_host = not frameworks.on_accelerator(frameworks.backend_of(model), model)

    def _left_s(self) -> float:
        return self._deadline - time.perf_counter()

    def _rate(self, trial: Trial) -> float:
        return self._gain(trial) * self._feed.batch_size / statistics.median(self._plain.step_s)

    def _gain(self, trial: Trial) -> float:
        return statistics.median(trial.gains) if trial.gains else 0.0

    def _cost_s(self, trial: Trial) -> float:
        """Estimates the next timing of a trial. Compiling cannot be cut short, so it errs high."""
        settings = trial.settings
        step_s = trial.step_s[-1] if trial.step_s else self._plain.step_s[0] * (settings.scale or 1)
        call_s = step_s * (settings.steps_per_execution or 1)
        if trial.step_s:
            return 1.5 * max(self._window_s, call_s) + call_s
        return 1.5 * (self._plain.compile_s + self._window_s) + 4 * call_s

    def _run(self, trial: Trial) -> None:
        try:
            # Filling the host's memory ends the process, with no error to catch.
            extra_bytes = machine.peak_memory_bytes() * ((trial.settings.scale or 1) - 1)
            if self._is_on_host and not trial.step_s and extra_bytes > machine.free_memory_bytes():
                raise Unavailable("not tried: it might fill the host's memory")
            trial.run(self._window_s)
            gain = (trial.settings.scale or 1) * self._plain.step_s[-1] / trial.step_s[-1]
            trial.gains.append(gain)
        except Unavailable as error:
            trial.failure = str(error)
        except Exception as error:  # A setting can break a model in any way.
            if trial is self._plain:
                raise
            logger.debug("A trial failed", exc_info=True)
            trial.failure = "ran out of memory" if is_out_of_memory(error) else _failure(error)
        if trial.failure:
            trial.release()
            gc.collect()
        self._timings += 1
        if self._bar:
            spent = int(_MOST_TIMINGS * (1 - self._left_s() / self._budget_s))
            self._bar.update(min(max(self._timings, spent), _MOST_TIMINGS - 1))

    def _add(self, settings: Settings) -> None:
        self._trials.append(trial := Trial(self._model, self._feed, settings, self._optimizers))
        if self._cost_s(trial) > self._left_s():
            trial.failure = _NO_TIME
        else:
            self._run(trial)

    def _round(self) -> None:
        """Times each trial once more, so that a drift in the machine's speed meets them all."""
        trials = [trial for trial in self._trials if trial.step_s]
        if sum(map(self._cost_s, trials)) < self._left_s():
            for trial in trials:
                self._run(trial)

    def run(self) -> SettingsTable:
        self._run(self._plain)
        for settings in _candidates(self._model, self._feed, self._plain.step_s[0]):
            self._add(settings)
        self._round()
        together: dict[str, Any] = {}
        for trial in sorted(self._trials, key=self._gain):
            if self._gain(trial) >= LEAST_GAIN:
                together |= trial.settings.given()
        if len(together) > 1:  # Gains do not multiply.
            self._add(Settings(**together))
        for _ in range(_ROUNDS):
            self._round()
        return SettingsTable(tuple(map(self._row, self._trials)))

    def _row(self, trial: Trial) -> Row:
        names = _names(trial.settings, self._feed)
        setting = "the gains together" if len(names) > 1 else next(iter(names.values()), "as it is")
        changes, code = (
            bool(names.keys() & {"policy", "scale"}),
            _code(trial.settings, self._feed, self._model),
        )
        if not trial.step_s:
            return Row(setting, changes_arithmetic=changes, note=trial.failure or "", code=code)
        note = ", ".join(names.values() if len(names) > 1 else map(_EFFECTS.__getitem__, names))
        if names and min(len(trial.step_s), len(self._plain.step_s)) < _SURE_TIMINGS:
            note += "; rough: raise budget_s"
        step_ms = 1000 * self._feed.batch_size * (trial.settings.scale or 1) / self._rate(trial)
        return Row(setting, step_ms, self._rate(trial), self._gain(trial), changes, note, code)


def _failure(error: Exception) -> str:
    """TensorFlow puts a traceback before its reason, and Keras the layer's name."""
    text = re.sub(r"\x1b\[\dm|Exception encountered when calling.*", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    reasons = [line for line in lines if re.search("unsupported|not supported", line, re.I)]
    return f"failed: {type(error).__name__}: {next(iter(reasons or lines), '')[:160]}"


def _check(model: Any, batch_size: Any, budget_s: Any) -> None:
    if not hasattr(model, "train_step") or isinstance(model, type):
        raise TypeError(f"`model` must be a Keras model. Received: a {type(model).__name__}")
    if not getattr(model, "compiled", getattr(model, "_is_compiled", False)):
        raise ValueError("`model` has not been compiled. Call model.compile(...) first.")
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise ValueError(
            f"`batch_size` must be a positive integer. Received: batch_size={batch_size!r}"
        )
    if not isinstance(budget_s, int | float) or not 0 < budget_s < math.inf:
        raise ValueError(
            f"`budget_s` must be a positive number of seconds. Received: budget_s={budget_s!r}"
        )
    state.check_optimizers(model)


def _on_host(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "detach") else array)


def _build(model: Any, feed: Feed) -> None:
    """Makes the weights that `fit` would make, so that there are some to put back."""
    if all(layer.built for layer in state.layers_of(model)):
        return
    x = feed.batch[0] if isinstance(feed.batch, tuple) else feed.batch
    # A model with a `train_step` of its own may have no `call`, or one that takes other inputs.
    with state.values_kept(model), tolerating("build the model", Exception):
        model(map_leaves(_on_host, x))


def _log(table: SettingsTable, path: Path) -> None:
    best = table.rows.index(table.best) if table.best else None
    with contextlib.closing(LogFolder(path)) as folder:
        folder.settings({"rows": list(map(asdict, table.rows)), "best": best, "code": table.code})


def try_settings(
    model: Any,
    data: Any,
    *,
    batch_size: int | None = None,
    budget_s: float = 60.0,
    log_dir: LogDir = None,
    verbose: int = 1,
) -> SettingsTable:
    """Measures what `steps_per_execution`, XLA, precision and batch size would gain on a model.

    ```python
    table = try_settings(model, (x, y), batch_size=64)
    print(table.code)
    ```

    It trains for a moment under each setting. Afterwards the weights, the optimizer, the metrics,
    the random state, the global policy and the data's position are as they were. So are the
    variables, generators and models that your `train_step`, layers and loss reach. The exceptions:

    - A model that was not built is built. One with a layer that only training builds is refused.
    - An optimizer outside the model, or in a list, a dict or a helper, is refused.
    - One batch is read from a `PyDataset` that cannot be copied, and from the Python behind
      `from_generator`.
    - A seeded `shuffle` before a step that `tune` cannot rebuild moves on by one pass.

    Args:
        model: A compiled Keras model.
        data: `(x, y)` arrays, a `tf.data.Dataset`, a `PyDataset`, or a generator that has not
            been started.
        batch_size: For arrays, the size that you train with. As in `fit`, it is 32 by default.
        budget_s: The time to take at most. What there is no time for is a row that says so. The
            model as it is gets timed in any case, and a compilation is never cut short.
        log_dir: A run's log folder, whose page in the dashboard then has the table too.
        verbose: 0 prints neither the progress bar nor the table.

    Returns:
        A table. Its `rows` each have `setting`, `gain`, `step_ms`, `samples_per_second`,
        `changes_arithmetic`, `note` and `code`. Where `gain` is `None`, the note says why. The
        table's own `code` is that of the fastest row.
    """
    _check(model, batch_size, budget_s)
    folder = check_log_dir(log_dir)
    deadline, bar = time.perf_counter() + budget_s, None
    if verbose:
        bar = keras_of(model).utils.Progbar(_MOST_TIMINGS, unit_name="timing")
        bar.update(0)
    with state.random_state_kept():
        feed = read_feed(data, batch_size)
        _build(model, feed)
        table = _Search(model, feed, deadline, budget_s, bar).run()
    if bar:
        bar.update(bar.target)
        print(table)
    if folder:
        _log(table, run_folder(folder, "fit", frameworks.find_host()[0]))
    return table
