"""The library calls whose result follows from their arguments and the files that they read.

They are listed in `libraries`. Any other call is taken to draw, to read the clock or to have an
effect, and the work around it is not reused.
"""

import builtins
import enum
import functools
import re
import sys
import types
from typing import Any

import numpy as np

from tfthroughput._util import libraries
from tfthroughput._util.usercode import is_library

# Modules in which everything counts, with their submodules, unless `_EXCEPTED` matches its name.
_MODULES = libraries.words(lambda row: row.pure_modules)
_NEVER = re.compile(
    r"numpy\.(random|ctypeslib|testing)|PIL\.Image(Grab|Show|Tk|Qt)|pandas\.io\.sql"
)
_EXCEPTED = re.compile(
    r"(?i:rand|shuffle|noise|seed|save|dump$|write|tofile|show|kmeans|grabcut|ransac|griffin)"
    r"|^(set(_|[A-Z]|err|buf)|register|get(Tick|CPUTick)|waitKey|theRNG|effect_|sample|extractall"
    r"|to_(csv|json|pickle|parquet|hdf|sql|excel|feather|datetime)$|read_(sql|clipboard)|truncate)"
    r"|^(now|utcnow|today|datetime64|Timestamp|eval|query|call|methodcaller|attrgetter|fileno)$"
    r"|^(lru_cache|cache|ImageCollection|imread_collection|mel_to_audio|mfcc_to_audio)$"
)
_FUNCTIONS = libraries.by_module(lambda row: row.pure_calls)
_DATA = (str, bytes, bytearray, int, float, complex, list, tuple, dict, set, frozenset, memoryview)
_READS = re.compile(
    r"(?i:read|load|open|exists|is_?file|is_?dir|getsize|fromfile|from_?txt|memmap|parse)"
    r"|File$|Capture$|^(info|get_duration|get_samplerate|stream|blocks)$"
)
_FUNCTION_TYPES = ("cython_function_or_method", "_ArrayFunctionDispatcher", "fused_cython_function")


class Kind(enum.Enum):
    PURE = "pure"
    READER = "takes file names, and may open the files where Python does not see it"
    UNKNOWN = "unknown"


def _prefixes(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def is_known_module(module: str) -> bool:
    """Whether the constants of a module are taken to stay as they are."""
    is_listed = any(prefix in _MODULES or prefix in _FUNCTIONS for prefix in _prefixes(module))
    is_usual = module.partition(".")[0] in ("os", "random", "time", "scipy", "skimage")
    return (is_listed or is_usual) and is_library(module)


@functools.lru_cache(maxsize=8192)
def _kind(module: str, name: str) -> Kind:
    is_known = any(
        name in _FUNCTIONS.get(prefix, ())
        or (prefix in _MODULES and not _NEVER.match(module) and not _EXCEPTED.search(name))
        for prefix in _prefixes(module)
    )
    if not is_known:
        return Kind.UNKNOWN
    takes_text = name == "loads" or name.startswith("read") and module in ("_io", "io")  # noqa: RUF021
    return Kind.READER if _READS.search(name) and not takes_text else Kind.PURE


def receiver_of(function: Any) -> Any:
    """The object that a method is bound to; None for a function."""
    is_method = isinstance(function, types.MethodType | types.BuiltinMethodType)
    receiver = function.__self__ if is_method else None
    return None if isinstance(receiver, types.ModuleType) else receiver


def name_of(function: Any) -> tuple[str, str] | None:
    """The module and name of a library function, method or class; None for other callables."""
    name = getattr(function, "__name__", "")
    if function is builtins.open:  # Workers have a stand-in for it.
        return "builtins", "open"
    if isinstance(function, np.ufunc):
        return None if "vectorized" in name else ("numpy", name)
    if isinstance(function, types.MethodType):
        return name_of(function.__func__) if not _is_random(function.__self__) else None
    if (receiver := receiver_of(function)) is not None:
        owner = receiver if isinstance(receiver, type) else type(receiver)
        if issubclass(owner, _DATA):
            return "operator", "method"
        if not type(receiver).__name__.startswith(("PyCapsule", "pybind11")):
            return owner.__module__, name
    if isinstance(function, types.MethodDescriptorType):
        owner = function.__objclass__
        return ("operator", "method") if owner in _DATA else (owner.__module__, name)
    is_function = isinstance(function, types.FunctionType | types.BuiltinFunctionType | type)
    if not is_function and type(function).__name__ not in _FUNCTION_TYPES:
        return None
    module = getattr(function, "__module__", None)
    if module is None and getattr(sys.modules.get("cv2"), name, None) is function:
        module = "cv2"
    return (module, name) if isinstance(module, str) else None


def _is_random(value: object) -> bool:
    return type(value).__module__.startswith(("numpy.random", "random", "_random"))


def kind_of(function: Any) -> Kind:
    """What calling a library's function does."""
    if isinstance(function, type) and issubclass(function, BaseException):
        return Kind.PURE if function.__module__ == "builtins" else Kind.UNKNOWN
    name = name_of(function)
    return _kind(*name) if name and is_library(name[0]) else Kind.UNKNOWN


@functools.lru_cache(maxsize=1024)
def may_open_unseen(module: str) -> bool:
    """Tells whether a library may open a file from C, in whichever of its calls."""
    row = libraries.row_of(module)
    is_seen = row and row.opens is libraries.Opens.THROUGH_PYTHON and not row.unseen_calls
    return not is_seen and row is not libraries.LIBRARIES["builtins"]


def version_of(module: str) -> str:
    package = sys.modules.get(module.partition(".")[0])
    return str(vars(package).get("__version__", "")) if package else ""
