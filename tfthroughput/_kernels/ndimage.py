"""What the stand-ins for `scipy.ndimage` share. They replace the functions of its C module."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tfthroughput._kernels.kernel import LEAST_SIZE, Kernel

PACKAGE = "scipy.ndimage"
NEAREST, REFLECT, MIRROR, CONSTANT, GRID_CONSTANT = 0, 2, 3, 4, 6  # SciPy's numbers for its modes.
MODES = NEAREST, REFLECT, MIRROR, CONSTANT, GRID_CONSTANT


def replace(module: ModuleType, name: str, quick: Callable[..., Any], output: int) -> None:
    """Replaces a function. `quick` gets the original, and then the call's arguments."""
    if library := getattr(module, name, None):
        kernel = Kernel(PACKAGE, library, functools.partial(quick, library), output)
        setattr(module, name, kernel)


def original(module: ModuleType, name: str) -> Callable[..., None]:
    """Returns a function as it was before `replace`."""
    function = getattr(module, name)
    return function.library if isinstance(function, Kernel) else function


def are_served(image: Any, output: np.ndarray) -> bool:
    """Tells whether these are plain arrays of numbers, and large enough to gain."""
    is_plain = all(
        type(array) is np.ndarray and array.dtype.char in "?bBhHiIlLqQfd" and array.dtype.isnative
        for array in (image, output)
    )
    return is_plain and output.size >= LEAST_SIZE and image.size > 0 and output.flags.writeable


def numbers(image: np.ndarray) -> np.ndarray:
    """Returns an array as SciPy reads it. The byte of a Boolean from Pillow is 255."""
    return image.view(np.uint8) if image.dtype == bool else image


def as_doubles(array: np.ndarray) -> np.ndarray:
    return np.require(numbers(array), np.float64, ["C", "A", "W"])


def truncated(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Casts as C does. Returns None where C leaves the result open, and for NaN and infinity."""
    if dtype.kind == "f":
        return values.astype(dtype, copy=False) if np.isfinite(values).all() else None
    whole = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    limits = np.iinfo(whole)
    fits = max(limits.min - 1, -(2**53)) < values.min() and values.max() < min(
        limits.max + 1, 2**53
    )
    return values.astype(whole).view(dtype) if fits else None


def sample(*shape: int) -> np.ndarray:
    """Returns fixed numbers that use all their digits, so that any other rounding shows."""
    return np.sin(np.arange(1.0, np.prod(shape) + 1) ** 2).reshape(shape)
