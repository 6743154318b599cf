"""Decides when a stand-in serves a library call, and checks it against the installed library."""

import collections
import contextlib
import functools
import importlib
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._util import strictness
from tfthroughput._util.log import logger, tolerating

StandIn = Callable[..., Any]

LEAST_SIZE = 4096  # On fewer numbers, the library is as quick.
PATIENCE_S, _LEAST_SHARE = 0.1, 0.1
LEADERS_PATIENCE = 5  # It may run few iterations, and all wait while it loads Numba.
_FIRST_CHECKS, _CHECK_EVERY = 2, 200
_MOST_UNSERVED, _TRY_EVERY = 64, 17  # After so many calls in a row, only some are offered.


@dataclass
class Policy:
    """What the job that this process is running wants of the kernels.

    Attributes:
        patience_s: The time that the libraries spend on such calls before stand-ins are loaded.
            A function must have had a share of that.
        on_use: Is told the name of a call that is replaced.
        told: The kinds of call that it has been told of.
    """

    patience_s: float = PATIENCE_S
    on_use: Callable[[str], object] = lambda name: None
    told: set[object] = field(default_factory=set)


policy, _loading = Policy(), threading.Lock()


def _would_miss_a_warning() -> bool:
    """Whether the source's code could tell that the library has not warned."""
    return strictness.is_recorded() or strictness.may_raise(RuntimeWarning, UserWarning)


@functools.cache
def compiled(name: str) -> Any:
    """Returns one of the modules of loops, or None if Numba is missing or cannot compile it."""
    with _loading, _leaving_no_trace(), tolerating("load compiled loops", Exception):
        if not importlib.import_module("numba").config.DISABLE_JIT:
            return importlib.import_module(f"{__package__}.{name}")
    return None


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Compiling comes at no set point in the user's code, so it may not draw, log or warn there."""
    place, muted = seeding.entropy.place, logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        seeding.entropy.place = place
        logging.disable(muted)


def is_identical(one: np.ndarray, other: np.ndarray) -> bool:
    """Tells whether two arrays have the same type, shape and bytes."""
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def _contents(result: Any) -> object:
    """Returns all that there is to an array or a Pillow image."""
    names = "dtype", "shape", "strides", "mode", "size", "info", "readonly"
    return type(result), [getattr(result, name, None) for name in names], result.tobytes()


def _kind(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim
    is_option = isinstance(value, str) or (isinstance(value, int) and 0 <= value < 8)  # No angle.
    return value if is_option else type(value)


class Kernel:
    """One library function, served by its stand-in for as long as the two agree.

    They are compared on the first calls with each kind of arguments, and on a share ever after.

    Args:
        package: Where users find the function, or those that call it.
        output: If the function writes its result into an argument, the position of that.
        tolerates: The stand-in's errors after which the library does the call.
        compiles: Whether the stand-in may load Numba. If not, it is used from the first call.
    """

    _all_s = 0.0  # What this process has spent in all such functions, before their stand-ins.

    def __init__(
        self,
        package: str,
        library: Callable[..., Any],
        quick: StandIn,
        output: int | None = None,
        tolerates: tuple[type[Exception], ...] = (Exception,),
        compiles: bool = True,
    ) -> None:
        self._package, self.library, self._quick = package, library, quick
        self._output, self._tolerates, self._compiles = output, tolerates, compiles
        self._library_s, self._is_trusted, self._unserved = 0.0, True, 0
        self._calls: collections.Counter[Any] = collections.Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._unserved += 1
        if self._unserved > _MOST_UNSERVED and self._unserved % _TRY_EVERY:
            return self.library(*args, **kwargs)  # To ask would cost as much as a small call.
        patience_s = policy.patience_s if self._compiles else 0.0
        if Kernel._all_s < patience_s or self._library_s < patience_s * _LEAST_SHARE:
            start = time.thread_time()
            result = self.library(*args, **kwargs)
            self._library_s += (seconds := time.thread_time() - start)
            Kernel._all_s, self._unserved = Kernel._all_s + seconds, 0
            return result
        result = None
        if self._is_trusted and not _would_miss_a_warning():
            with tolerating("replace a library call", *self._tolerates), np.errstate(all="ignore"):
                result = self._quick(*args, **kwargs)
        if result is None:
            return self.library(*args, **kwargs)
        self._unserved = 0
        kind = self, *map(_kind, args), *map(_kind, kwargs.values())
        count = self._calls[kind] = self._calls[kind] + 1
        if count <= _FIRST_CHECKS or count % _CHECK_EVERY == 0 or kind not in policy.told:
            return self._checked(result, kind, args, kwargs)
        if self._output is None:
            return result
        args[self._output][...] = result
        return None

    def _checked(self, result: Any, kind: object, args: Any, kwargs: Any) -> Any:
        returned = self.library(*args, **kwargs)
        if self._output is None:
            agrees = _contents(result) == _contents(returned)
        else:
            agrees = is_identical(result, args[self._output])
        if not agrees:
            logger.info("%s is no longer replaced: its library gives other bytes", self._name())
            self._is_trusted = False
        elif kind not in policy.told:
            policy.told.add(kind)
            policy.on_use(self._name())
        return returned

    def _name(self) -> str:
        """Names the outermost call into the package that has led here."""
        name, frame = self.library.__name__, sys._getframe(1)
        while frame.f_back:
            if (frame := frame.f_back).f_globals.get("__name__", "").startswith(self._package):
                name = frame.f_code.co_name
        return f"{self._package}.{name}"


def _forward(*args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def replace_function(
    module: ModuleType,
    path: str,
    quick: Callable[[Any], StandIn],
    package: str = "",
    **options: Any,
) -> None:
    """Gives a library's Python function another body, so that every name for it is served.

    Args:
        path: The function's name, or `Class.method`.
        quick: Makes the stand-in, given a copy of the function as it was.
        package: For `Kernel`, if it is not the module.
        options: For `Kernel`.
    """
    function = functools.reduce(lambda owner, n: getattr(owner, n, None), path.split("."), module)  # type: ignore[arg-type, return-value]
    if type(function) is not FunctionType or function.__code__.co_filename != module.__file__:
        return  # The script has replaced or wrapped it.
    name = function.__name__
    original = FunctionType(function.__code__, vars(module), name, function.__defaults__)
    original.__kwdefaults__, alias = function.__kwdefaults__, f"_tfthroughput_{name}"
    setattr(module, alias, Kernel(package or module.__name__, original, quick(original), **options))
    function.__wrapped__ = original
    function.__code__ = _forward.__code__.replace(co_names=(alias,), co_name=name)
