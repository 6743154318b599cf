"""Times a real `fit` of the user's model under one set of settings."""

import contextlib
import inspect
import math
import sys
import time
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

from tfthroughput._monitor import frameworks
from tfthroughput._trials import state
from tfthroughput._trials.batches import Feed
from tfthroughput._util import versions


class Unavailable(Exception):
    """The setting cannot be tried. The message is its row's note."""


@dataclass(frozen=True)
class Settings:
    """What differs from the model as it is. `scale` multiplies the batch size."""

    steps_per_execution: int | None = None
    jit_compile: bool | None = None
    policy: str | None = None
    scale: int | None = None

    def given(self) -> dict[str, Any]:
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def keras_of(model: Any) -> Any:
    """Returns the package of a model's Keras, as two may be loaded."""
    packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    return sys.modules["tf_keras" if "tf_keras" in packages else "keras"]


def _scope(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns the scope in which the model's optimizer has to be made."""
    is_tensorflow = frameworks.backend_of(model) == "tensorflow"
    return model.distribute_strategy.scope() if is_tensorflow else contextlib.nullcontext()


def _stopwatch(model: Any, marked: Collection[int]) -> Any:
    """Returns a callback that notes when the `marked` calls begin, and when the last epoch ends."""
    backend = frameworks.backend_of(model)

    class Stopwatch(keras_of(model).callbacks.Callback):  # type: ignore[misc]
        _supports_tf_logs = True

        def __init__(self) -> None:
            super().__init__()
            self.calls, self.ended = 0, 0.0
            self.marks: list[float] = []

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if self.calls in marked:
                frameworks.wait_for_devices(backend)
                self.marks.append(time.perf_counter())
            self.calls += 1

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            frameworks.read_result(logs)
            self.ended = time.perf_counter()

    return Stopwatch()


def _copy_optimizer(optimizer: Any, policy: str | None, keras: Any) -> Any:
    """Returns a new optimizer of the same kind, with the loss scaling that `compile` would add."""
    if policy:
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    with state.attributes_kept([inner]):
        if callable(vars(inner).get("_learning_rate")):  # The user's schedule may have no config.
            vars(inner)["_learning_rate"] = keras.optimizers.schedules.CosineDecay(1e-5, 10**6)
        copy = type(optimizer).from_config(optimizer.get_config())
    return keras.optimizers.LossScaleOptimizer(copy) if policy == "mixed_float16" else copy


@dataclass
class Trial:
    """One set of settings, and its timings so far.

    Attributes:
        optimizers: Copies of the model's, by the `id` of each. Trials share them, to save memory.
        step_s: The length of a step in each round.
        gains: Its speed in each round, over that of the model as it is in the same round.
        compile_s: How long its first two calls took.
        failure: Why it has no figure.
    """

    model: Any
    feed: Feed
    settings: Settings
    optimizers: dict[int, Any]
    step_s: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    compile_s: float = 0.0
    failure: str | None = None
    _estimate_s: float = 0.0
    _attributes: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)

    @property
    def _per_call(self) -> int:
        return self.settings.steps_per_execution or versions.steps_per_execution(self.model)

    @property
    def _epoch_steps(self) -> int | None:
        return self.feed.length and max(1, self.feed.length // (self.settings.scale or 1))

    def _apply(self) -> None:
        model, settings, keras = self.model, self.settings, keras_of(self.model)
        layers, is_keras_2 = state.layers_of(model), versions.is_keras_2(model)
        if settings.policy and is_keras_2:
            raise Unavailable("not tried: Keras 2 cannot change the policy of a built model")
        copies = {} if settings.policy else self.optimizers
        old_policy = frameworks.policy_of(model)
        for layer in layers:
            for name, value in list(vars(layer).items()):
                if state.is_optimizer(value):
                    policy = settings.policy if name == "optimizer" else None
                    copy = copies.get(id(value)) or _copy_optimizer(value, policy, keras)
                    vars(layer)[name] = copies[id(value)] = copy
            if settings.policy and layer.dtype_policy.name == old_policy:
                layer.dtype_policy = settings.policy
        if settings.steps_per_execution and is_keras_2:
            model._configure_steps_per_execution(settings.steps_per_execution)
        elif settings.steps_per_execution:
            model.steps_per_execution = settings.steps_per_execution
        if settings.jit_compile is not None:
            setattr(model, "_jit_compile" if is_keras_2 else "jit_compile", settings.jit_compile)
            if versions.uses_xla(model) != settings.jit_compile:
                raise Unavailable("not tried: Keras says that this model cannot use XLA")
        vars(model)["train_function"] = None

    def _train(self, steps: int, epochs: int, marked: Collection[int]) -> Any:
        stopwatch = _stopwatch(self.model, marked)
        arguments = self.feed.arguments(steps, self.settings.scale or 1)
        fit = inspect.unwrap(type(self.model).fit)  # Without the monitor that `run` adds.
        fit(self.model, **arguments, epochs=epochs, callbacks=[stopwatch], verbose=0)
        return stopwatch

    def _fit(self, steps: int, epochs: int = 1) -> float:
        """Returns the length of a step, from the second call on, as the first starts `fit` up."""
        stopwatch = self._train(steps, epochs, {1})
        seconds = stopwatch.ended - stopwatch.marks[0]
        return float(seconds / (steps * epochs - min(steps, self._per_call)))

    def _fit_short_epochs(self, calls: int) -> float:
        """Returns the length of a step in the user's own epochs, from two of `calls` calls each.

        Ending one epoch and starting the next can take as long as a hundred quick steps.
        """
        marked = {1, calls - 1, calls + 1, 2 * calls - 1}
        began, paused, resumed, ended = self._train(calls * self._per_call, 2, marked).marks
        call_s = (paused - began + ended - resumed) / (2 * (calls - 2))
        between_s = max(0.0, resumed - paused - 2 * call_s)
        return float(call_s / self._per_call + between_s / (self._epoch_steps or math.inf))

    def _time(self, seconds: float) -> float:
        """Trains for about this long, in epochs no longer than the user's own."""
        per_call, longest = self._per_call, self._epoch_steps
        steps = per_call * (1 + max(1, round(seconds / self._estimate_s / per_call)))
        calls = steps // per_call // 2
        if calls >= 3 and calls * per_call <= (longest or math.inf):
            return self._fit_short_epochs(calls)
        if longest and steps > longest:
            return self._fit(longest, max(1 + (longest <= per_call), round(steps / longest)))
        return self._fit(steps)

    def run(self, seconds: float) -> None:
        """Adds one timing of about this length. The first one compiles the model beforehand."""
        layers = state.layers_of(self.model)
        with state.model_kept(self.model), _scope(self.model), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not self._attributes:
                began = time.perf_counter()
                self._apply()
                self._estimate_s = self._fit(2 * self._per_call)
                self.compile_s = time.perf_counter() - began
                if self._estimate_s * self._per_call < seconds:  # One call tells little.
                    self._estimate_s = self._time(seconds / 2)
            for layer, attributes in self._attributes:
                vars(layer).update(attributes)
            self._estimate_s = self._time(seconds)
            self.step_s.append(self._estimate_s)
            self._attributes = [(layer, dict(vars(layer))) for layer in layers]

    def release(self) -> None:
        """Frees its optimizers and its compiled step."""
        self._attributes = []
