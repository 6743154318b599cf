"""`tfthroughput run SCRIPT`: runs a script as Python would, with the monitor on every `fit`.

The script runs in this process, so signals, standard input and the exit code are its own. Keras is
patched when the script imports it, and not before: scripts choose their backend, devices and
threads by setting variables first.
"""

import builtins
import contextvars
import functools
import importlib
import inspect
import os
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import wrapt

from tfthroughput.cli import output

_KEPT_REPORTS = 100
_inside_fit = contextvars.ContextVar("inside_fit", default=False)


class _Fits:
    """Adds a monitor to each call of `fit`, and keeps the last reports."""

    def __init__(self, log_dir: Path) -> None:
        self.log_dir = log_dir
        self.count = 0
        self.logged = False
        self.reports: deque[Any] = deque(maxlen=_KEPT_REPORTS)

    def patch(self, keras: Any) -> None:
        models = [keras.Model]
        # After `disable_eager_execution()`, Keras 2 gives its models another base class.
        if graph_mode := sys.modules.get(f"{keras.__name__}.src.engine.training_v1"):
            models.append(graph_mode.Model)
        for model in models:
            model.fit = self._monitored(model.fit, keras)

    def _monitored(self, fit: Callable[..., Any], keras: Any) -> Callable[..., Any]:
        position = list(inspect.signature(fit).parameters).index("callbacks")

        @functools.wraps(fit)
        def monitored_fit(*args: Any, **kwargs: Any) -> Any:
            if _inside_fit.get():
                return fit(*args, **kwargs)
            positional = len(args) > position
            given = args[position] if positional else kwargs.get("callbacks")
            callbacks, monitor = self._with_monitor(given, args[0], keras)
            if positional:
                args = (*args[:position], callbacks, *args[position + 1 :])
            else:
                kwargs["callbacks"] = callbacks
            token = _inside_fit.set(True)
            try:
                return fit(*args, **kwargs)
            finally:
                _inside_fit.reset(token)
                self.count += 1
                if monitor.report is not None:
                    self.reports.append(monitor.report)

        return monitored_fit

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


def _flatten(callbacks: Any) -> list[Any]:
    """Keras takes one callback, or any nest of them."""
    if isinstance(callbacks, dict):
        callbacks = [callbacks[key] for key in sorted(callbacks)]
    if isinstance(callbacks, list | tuple):
        return [callback for part in callbacks for callback in _flatten(part)]
    return [] if callbacks is None else [callbacks]


def _read(script: str) -> bytes:
    hint = "To watch a program that is not a Python script: tfthroughput run -- COMMAND"
    if not os.path.exists(script) and os.path.basename(script).startswith("python"):
        hint = f"Leave out `{script}`: tfthroughput run SCRIPT.py"
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        raise output.CommandError(f"Cannot read {script!r}: {error.strerror}. {hint}") from None
    interpreter = source.partition(b"\n")[0] if source.startswith(b"#!") else b"python"
    if b"\0" in source or not (script.endswith(".py") or b"python" in interpreter):
        raise output.CommandError(f"{script!r} is not Python source. {hint}")
    return source


def _become(script: str, arguments: Sequence[str]) -> types.ModuleType:
    """Sets this interpreter up as `python SCRIPT` does. `runpy` would undo that too early for the
    script's threads and exit handlers."""
    path = os.path.abspath(script)
    module = types.ModuleType("__main__")
    vars(module).update(
        __file__=path, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    sys.modules["__main__"] = module
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    return module


def _start_tracebacks_at_the_script() -> None:
    usual = sys.excepthook

    def show(kind: Any, error: BaseException, trace: types.TracebackType | None) -> None:
        frame = trace
        while frame and frame.tb_frame.f_code is not run_script.__code__:
            frame = frame.tb_next
        if frame:
            trace = frame.tb_next
        usual(kind, error.with_traceback(trace), trace)

    sys.excepthook = show


def run_script(program: Sequence[str], log_dir: Path | None, as_json: bool) -> int:
    script, *arguments = program
    source = _read(script)
    default = Path("logs", f"{Path(script).stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    fits = _Fits((log_dir or default).absolute())  # The script may change its directory.
    for name in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(fits.patch, name)
    module, owner = _become(script, arguments), os.getpid()
    _start_tracebacks_at_the_script()
    with output.json_stream(as_json) as stream:
        succeeded = False
        try:
            exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))
            succeeded = True
        except SystemExit as stop:
            succeeded = not stop.code
            raise
        finally:
            if os.getpid() == owner:  # Not in a fork that the script made.
                _conclude(fits, script, succeeded, stream)
    return output.OK


def _conclude(fits: _Fits, script: str, succeeded: bool, stream: Any) -> None:
    if stream:
        reports = [report.to_dict() for report in fits.reports]
        log_dir = str(fits.log_dir) if fits.logged else None
        output.say_json({"schema": 1, "log_dir": log_dir, "reports": reports}, stream)
    if fits.logged:
        folder = output.quoted(fits.log_dir)
        output.say(
            f"tfthroughput: for the charts, run `tensorboard --logdir {folder}`", sys.__stderr__
        )
    elif succeeded and not fits.count:
        output.say(
            f"tfthroughput: {script} did not call Keras's fit() in this process, so nothing was "
            "measured. Wrap a hand-written loop's data in tfthroughput.watch(), or watch from "
            "outside with `tfthroughput run -- COMMAND`.",
            sys.__stderr__,
        )
