"""Tells from a thread's stack which line of the user's is running, and what kind of work it is."""

import dis
import functools
import itertools
import re
import time
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tfthroughput._diagnosis.measurements import Activity
from tfthroughput._monitor import stacks
from tfthroughput._util import usercode, versions
from tfthroughput._util.log import tolerating

# Keras's image loaders are a library like any other, and `platform` only starts the program.
_FRAMEWORK = re.compile(
    r"-packages/(tensorflow|tf_keras|keras|jax|torch)/(?!.*(preprocessing/image|image_utils|platform/))"
)
_PARTS = {
    "data": re.compile(r"data_adapter|epoch_iterator|/python/data/"),
    "saving": re.compile(r"/(saving|checkpoint|saved_model)/|torch/serialization"),
    "function": re.compile(r"/(polymorphic_function|def_function)\.py$"),
    "kernel": re.compile(r"/gen_\w+_ops\.py$|/eager/execute\.py$"),
    "model": re.compile(r"/models/\w+\.py$|/engine/(functional|sequential)\.py$"),
    "training": re.compile(r"/eager/backprop\.py$|/optimizers/|/layers/"),
}
_LOOPS = ("predict", "evaluate", "fit")
_STEPS = ("train_on_batch", "test_on_batch", "predict_on_batch")
_READS = ("numpy", "_numpy", "_numpy_internal", "__float__", "__int__", "__bool__", "__array__")
_BRIEF_S = 0.0003
_FEW_BATCHES, _DEFAULT_BATCH_SIZE = 8, 32
# Python hands over the GIL at these while it runs a loop or enters a function.
_IN_PYTHON = re.compile(r"JUMP|RESUME|FOR_ITER|LOAD_|STORE_")


class Doing(NamedTuple):
    """What one sample saw.

    Attributes:
        call: The method of a Keras model that the line called, or `save`.
        framework: The framework, if it was running a model.
        function_call: While a `tf.function` is traced, the frame of its call.
    """

    line: tuple[str, int]
    activity: Activity
    call: str | None = None
    framework: str | None = None
    function_call: FrameType | None = None


class _File(NamedTuple):
    framework: str | None
    part: str | None


@functools.lru_cache(maxsize=4096)
def _classify(path: str) -> _File:
    posix = path.replace("\\", "/")
    if not (found := _FRAMEWORK.search(posix)):
        return _File(None, None)
    inside = posix[found.start() :]
    return _File(found[1], next((name for name in _PARTS if _PARTS[name].search(inside)), None))


def is_users(frame: FrameType) -> bool:
    return usercode.is_user_file(frame.f_code.co_filename)


def _has_few_batches(call: FrameType) -> bool:
    """Tells whether a call of `predict`, `evaluate` or `fit` was given only a batch or so."""
    names = call.f_locals
    x: Any = names.get("x")
    while type(x) in (list, tuple, dict) and x:
        x = next(iter(x.values() if type(x) is dict else x))
    with tolerating("size a call's input", AttributeError, TypeError, IndexError):
        return bool(x.shape[0] <= _FEW_BATCHES * (names.get("batch_size") or _DEFAULT_BATCH_SIZE))
    return False


def _outside_frameworks(stack: Sequence[FrameType]) -> Doing | None:
    innermost, own = stack[-1], next(filter(is_users, reversed(stack)))
    line = (own.f_code.co_filename, own.f_lineno)
    if any(usercode.is_own_file(frame.f_code.co_filename) for frame in stack[stack.index(own) :]):
        return None
    if innermost is not own:
        return Doing(line, Activity.LIBRARY)
    is_python = _IN_PYTHON.search(dis.opname[own.f_code.co_code[max(0, own.f_lasti)]])
    return Doing(line, Activity.PYTHON if is_python else Activity.NATIVE)


def _inside_framework(line: tuple[str, int], stack: Sequence[FrameType]) -> Doing:
    files = [_classify(frame.f_code.co_filename) for frame in stack]
    parts, frameworks = {file.part for file in files}, {file.framework for file in files}
    own = {f.f_code.co_name: f for f, file in zip(stack, files, strict=True) if file.framework}
    call = next((name for name in own if name in _LOOPS + _STEPS), None)
    call = call or ("__call__" if "model" in parts else None)
    is_compiled = "function" in parts
    framework: str | None = next((name for name in ("torch", "jax") if name in frameworks), None)
    if not framework and (call or is_compiled or "training" in parts):
        framework = "tensorflow" if "tensorflow" in frameworks else None
    if call in _LOOPS and "data" in parts:  # Setting up a dataset traces functions too.
        activity = Activity.SET_UP if _has_few_batches(own[call]) else Activity.MODEL
        return Doing(line, activity, call, framework)
    if not versions.COMPILER_FUNCTIONS.isdisjoint(own):
        calls = (
            frame
            for frame, file in zip(stack, files, strict=True)
            if file.part == "function" and frame.f_code.co_name == "__call__"
        )
        return Doing(line, Activity.TRACING, call, framework, next(calls, None))
    if "saving" in parts:
        return Doing(line, Activity.LIBRARY, "save")
    runs_a_graph = (is_compiled or call in _LOOPS + _STEPS) and "train_step" not in own
    is_at_work = files[-1].part == "kernel" or stack[-1].f_code.co_name in _READS
    is_eager = not (runs_a_graph or is_at_work or frameworks & {"torch", "jax"})
    return Doing(line, Activity.EAGER if is_eager else Activity.MODEL, call, framework)


class BriefKernels:
    """Finds the eager operations that end at once, and so take less time than starting them does.

    A sampler is handed the GIL when an operation starts. So among brief operations it would always
    find one running, and never the Python between them that takes the time.
    """

    def __init__(self) -> None:
        self._is_brief: dict[tuple[CodeType, ...], bool] = {}

    def past(self, frames: list[FrameType], thread: int) -> list[FrameType]:
        """Returns a thread's stack without its eager operation, if that is a brief one."""
        parts = [_classify(frame.f_code.co_filename).part for frame in frames]
        if parts[:1] != ["kernel"] or "function" in parts:
            return frames
        callers, began = tuple(frame.f_code for frame in frames), time.perf_counter()
        time.sleep(_BRIEF_S)
        # After a late wake-up, an operation that has ended may have been of any length. What was
        # last seen of the same call then stands.
        if stacks.is_on_stack(frames[0], thread):
            self._is_brief[callers] = False
        elif time.perf_counter() - began <= 8 * _BRIEF_S:
            self._is_brief[callers] = True
        if not self._is_brief.get(callers):
            return frames
        return frames[next(n for n, part in enumerate(parts) if part != "kernel") :]


def read_source_activity(frames: Sequence[FrameType]) -> Doing | None:
    """As `read_activity`, for a source. There Keras alone is a library, as in `pad_sequences`."""
    doing = read_activity(frames)
    if not doing or doing.activity is not Activity.EAGER or doing.call:
        return doing
    inside = itertools.takewhile(lambda frame: not is_users(frame), frames)
    if any(_classify(frame.f_code.co_filename).framework == "tensorflow" for frame in inside):
        return doing
    return doing._replace(activity=Activity.LIBRARY)


def read_activity(frames: Sequence[FrameType]) -> Doing | None:
    """Returns what a stack, innermost frame first, is doing. None if it is not the user's work."""
    outermost = max((n for n, frame in enumerate(frames) if is_users(frame)), default=None)
    if outermost is None:
        return None
    stack = frames[outermost::-1]
    for n, frame in enumerate(stack):
        if _classify(frame.f_code.co_filename).framework:
            own = next(filter(is_users, reversed(stack[:n])))
            return _inside_framework((own.f_code.co_filename, own.f_lineno), stack[n:])
    return _outside_frameworks(stack)
