"""What `run` and `%throughput` add to Keras's `Model`: the monitor, and faster data."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wrapt

from tfthroughput._util import usercode
from tfthroughput.cli import advice, conversion, output
from tfthroughput.cli.conversion import Reuse
from tfthroughput.cli.fix import REMOVED_METHODS, Fixer, has_started

# The order of Keras 2's arguments, which scripts pass by position.
_FIT_GENERATOR_ARGUMENTS = (
    "x steps_per_epoch epochs verbose callbacks validation_data validation_steps validation_freq "
    "class_weight max_queue_size workers use_multiprocessing shuffle initial_epoch"
)
_OTHER_GENERATOR_ARGUMENTS = "x steps callbacks max_queue_size workers use_multiprocessing verbose"
_KEPT_REPORTS = 100
_MANY_PREDICTS = 20
_inside_fit = contextvars.ContextVar("inside_fit", default=False)

Method = Callable[..., Any]


def _flatten(callbacks: Any) -> list[Any]:
    """Keras takes one callback, or any nest of them."""
    if isinstance(callbacks, dict):
        callbacks = [callbacks[key] for key in sorted(callbacks)]
    if isinstance(callbacks, list | tuple):
        return [callback for part in callbacks for callback in _flatten(part)]
    return [] if callbacks is None else [callbacks]


def _by_name(method: Method, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments after `self`, all by name. None if Keras will refuse them."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    given = dict(zip(names, args, strict=False))
    return None if len(args) > len(names) or given.keys() & kwargs.keys() else given | kwargs


def _old_method(name: str) -> Method:
    """`fit_generator` or one of its kin, as a call of the method that took its place."""
    order = _FIT_GENERATOR_ARGUMENTS if name == "fit_generator" else _OTHER_GENERATOR_ARGUMENTS

    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        if "generator" in kwargs:
            kwargs["x"] = kwargs.pop("generator")
        given = dict(zip(order.split(), args, strict=False))
        return getattr(model, name.removesuffix("_generator"))(**given, **kwargs)

    return method


def _take_back(model: type, name: str, ours: Method, original: Method | None) -> None:
    if vars(model).get(name) is not ours:
        return
    if original:
        setattr(model, name, original)
    else:
        delattr(model, name)


def _is_one_sample(x: Any) -> bool:
    first = x[0] if isinstance(x, list | tuple) and x else x
    return tuple(getattr(first, "shape", None) or ())[:1] == (1,)


class KerasPatches:
    """Patches Keras for one script or notebook, and keeps the last reports.

    Args:
        console: Makes the `Console` for each run, in place of the monitor's own. It gets the
            report of an interrupted `fit` too.

    Attributes:
        count: How many calls of `fit`, and loops over `train_on_batch`, there have been.
        logged: Whether any has been logged to `log_dir`.
    """

    def __init__(
        self,
        log_dir: Path | None,
        *,
        fix: bool,
        reuse: Reuse = False,
        console: Callable[[], Any] | None = None,
    ) -> None:
        self.log_dir = log_dir
        self.count = 0
        self.logged = False
        self.reports: deque[Any] = deque(maxlen=_KEPT_REPORTS)
        self._fixer = Fixer(reuse) if fix else None
        self._batch_calls: Any = None
        self._unadvised: Any = None
        self._was_read = False
        self._predicts: Counter[tuple[str, int] | None] = Counter()
        self._console = console
        self._undo = contextlib.ExitStack()
        self._is_removed = False

    def install(self) -> None:
        """Patches each Keras now if it has been imported, and otherwise when it is."""
        for name in ("keras", "tf_keras"):
            wrapt.register_post_import_hook(self.patch, name)

    def patch(self, keras: Any) -> None:
        if self._is_removed:
            return
        models = [keras.Model]
        # After `disable_eager_execution()`, Keras 2 gives its models another base class.
        if graph_mode := sys.modules.get(f"{keras.__name__}.src.engine.training_v1"):
            models.append(graph_mode.Model)
        for model in models:
            self._put(model, "fit", self._monitored(model.fit, keras, may_fix=model is keras.Model))
            self._put(model, "train_on_batch", self._timed_step(model.train_on_batch))
            for name in ("evaluate", "predict", "test_on_batch", "predict_on_batch"):
                self._put(model, name, self._other_call(getattr(model, name), name))
        for name in REMOVED_METHODS if self._fixer else ():
            if not hasattr(keras.Model, name):
                self._put(keras.Model, name, _old_method(name))

    def _put(self, model: type, name: str, method: Method) -> None:
        self._undo.callback(_take_back, model, name, method, vars(model).get(name))
        setattr(model, name, method)

    def remove(self) -> None:
        """Puts Keras back as it was, and ends the workers.

        A method that something else has wrapped or kept since then only passes its calls on.
        """
        self.end_loop()
        self._undo.close()
        self._fixer, self._is_removed = None, True
        conversion.close_all()

    def end_cell(self) -> None:
        """Ends what belongs to one cell of a notebook: its loop, and what has been said."""
        self.end_loop()
        conversion.close_stale()
        if self._fixer:
            self._fixer.forget_messages()

    def end_loop(self) -> None:
        """Ends the measurement of a loop over `train_on_batch`, if there is one."""
        calls, self._batch_calls = self._batch_calls, None
        if calls and (report := calls.close()):
            self.reports.append(report)

    def take_advice(self, command: str) -> str | None:
        """Returns, once, how `command` can take the next step of the last `fit`'s report."""
        report, self._unadvised = self._unadvised, None
        return report and advice.without_an_edit(report, self._fixer, command, self._was_read)

    def _stands_aside(self) -> bool:
        return self._is_removed or _inside_fit.get()

    def _monitored(self, fit: Method, keras: Any, *, may_fix: bool) -> Method:
        @functools.wraps(fit)
        def monitored_fit(model: Any, *args: Any, **kwargs: Any) -> Any:
            given = None if self._stands_aside() else _by_name(fit, args, kwargs)
            if given is None:
                return fit(model, *args, **kwargs)
            self.end_loop()
            # The monitor looks for itself in `callbacks`, if the first batch is long in coming.
            callbacks, monitor = self._with_monitor(given.get("callbacks"), model, keras)
            self._was_read = has_started(given.get("x")) and not conversion.conversion_of(
                given["x"]
            )
            if self._fixer and may_fix:
                self._fix(self._fixer, fit, given, keras)
            given["callbacks"] = callbacks
            token = _inside_fit.set(True)
            try:
                with self._shown(monitor):
                    return fit(model, **given)
            finally:
                _inside_fit.reset(token)
                self.count += 1
                if monitor.report is not None:
                    self.reports.append(monitor.report)
                self._unadvised = monitor.report if may_fix and monitor._console else None

        return monitored_fit

    @contextlib.contextmanager
    def _shown(self, monitor: Any) -> Iterator[None]:
        """Has a monitor, which may be the user's own, report to our console during one `fit`."""
        if not self._console:
            yield
            return
        usual, monitor._console = monitor._console, (console := self._console())
        try:
            yield
        except KeyboardInterrupt:
            if monitor.report is not None:
                console.show(monitor.report, mid_line=True)
            raise
        finally:
            monitor._console = usual

    @staticmethod
    def _fix(fixer: Fixer, fit: Method, given: dict[str, Any], keras: Any) -> None:
        fixer.begin_fit()
        fixer.drop_removed_arguments(fit, given)
        given["x"] = fixer.fixed(given.get("x"), "training data", keras)
        if (validation := given.get("validation_data")) is not None:
            given["validation_data"] = fixer.fixed(validation, "validation data", keras)

    def _with_monitor(self, given: Any, model: Any, keras: Any) -> tuple[Any, Any]:
        """New callbacks, so that the script's own list stays as it is, and their monitor."""
        monitor_class = importlib.import_module("tfthroughput").ThroughputMonitor
        is_container = isinstance(given, keras.callbacks.CallbackList)
        callbacks = _flatten(given.callbacks if is_container else given)
        for callback in callbacks:
            if isinstance(callback, monitor_class):
                return given, callback
        self.logged = True
        monitor = monitor_class(log_dir=self.log_dir)
        callbacks.append(monitor)
        if is_container:
            params = getattr(given, "params", None) or {}
            return type(given)(callbacks, model=model, **params), monitor
        return callbacks, monitor

    def _timed_step(self, train_on_batch: Method) -> Method:
        @functools.wraps(train_on_batch)
        def timed(model: Any, *args: Any, **kwargs: Any) -> Any:
            if self._stands_aside():
                return train_on_batch(model, *args, **kwargs)
            if self._batch_calls is None:
                from tfthroughput._monitor.batch_calls import BatchCalls
                from tfthroughput._monitor.outputs import Console

                text = "measuring train_on_batch(). The loading between its calls is data wait."
                output.say(f"tfthroughput: {text}", sys.stderr)
                console = (self._console or Console)()
                self._batch_calls, self.logged = BatchCalls(self.log_dir, console), True
                self.count += 1
            with self._batch_calls.call((*args, *kwargs.values())):
                return train_on_batch(model, *args, **kwargs)

        return timed

    def _other_call(self, method: Method, name: str) -> Method:
        @functools.wraps(method)
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            if self._fixer:
                self._fixer.drop_removed_arguments(method, kwargs)
                args = tuple(map(self._fixer.known, args))
                kwargs = {key: self._fixer.known(value) for key, value in kwargs.items()}
            x = args[0] if args else kwargs.get("x")
            if name == "predict" and not self._is_removed and _is_one_sample(x):
                self._count_predict()
            with self._batch_calls.call() if self._batch_calls else contextlib.nullcontext():
                return method(model, *args, **kwargs)

        return call

    def _count_predict(self) -> None:
        self._predicts[line := usercode.user_line(sys._getframe())] += 1
        if line and self._predicts[line] == _MANY_PREDICTS:
            from tfthroughput._diagnosis.loop_body import PREDICT_FIX

            where = usercode.place(*line)
            text = f"[predict-in-a-loop] {where} calls predict() for one sample at a time."
            output.say(f"\ntfthroughput: {text} {PREDICT_FIX}", sys.stderr)
