"""Stand-ins for SciPy's filters along one axis: symmetric ones, as Gaussians are, and the spline's.

SciPy filters one line at a time. These filter many side by side, with the same steps for each.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from tfthroughput._kernels import ndimage
from tfthroughput._kernels.kernel import compiled, is_identical
from tfthroughput._kernels.ndimage import CONSTANT, MIRROR, NEAREST, REFLECT

_PADDINGS = {NEAREST: "edge", REFLECT: "symmetric", MIRROR: "reflect", CONSTANT: "edge"}
_CUBIC_POLE = -0.2679491924311227  # The square root of 3, less 2.


def install(module: ModuleType) -> None:
    ndimage.replace(module, "correlate1d", correlate1d, output=3)
    ndimage.replace(module, "spline_filter1d", spline_filter1d, output=3)


def _are_served(image: np.ndarray, output: np.ndarray) -> bool:
    is_apart = image is output or not np.may_share_memory(image, output)
    return ndimage.are_served(image, output) and is_apart and bool(compiled("filter_loops"))


def correlate1d(
    library: Callable[..., None],
    image: np.ndarray,
    weights: np.ndarray,
    axis: int,
    output: np.ndarray,
    mode: int,
    fill: float,
    origin: int,
) -> np.ndarray | None:
    is_symmetric = len(weights) % 2 and not origin and is_identical(weights, weights[::-1])
    if not (is_symmetric and mode in _PADDINGS and 0 < len(weights) // 2 < image.shape[axis]):
        return None
    if not (_are_served(image, output) and _correlates_alike(library, mode)):
        return None
    return ndimage.truncated(_correlated(image, weights, axis, mode, fill), output.dtype)


def _correlated(
    image: np.ndarray, weights: np.ndarray, axis: int, mode: int, fill: float
) -> np.ndarray:
    reach, length = len(weights) // 2, image.shape[axis]
    padded = np.empty((*image.shape[:axis], length + 2 * reach, *image.shape[axis + 1 :]))
    lines, sources = padded.swapaxes(0, axis), _padded_indices(length, reach, mode)
    lines[reach:-reach] = ndimage.numbers(image).swapaxes(0, axis)
    for edge in (slice(reach), slice(-reach, None)):
        lines[edge] = fill if mode == CONSTANT else lines[sources[edge]]
    result, count = np.empty(image.shape), math.prod(image.shape[:axis])
    rows = padded.reshape(count, -1), result.reshape(count, -1)
    step = math.prod(image.shape[axis + 1 :])
    compiled("filter_loops").correlate(*rows, ndimage.as_doubles(weights), step)
    return result


@functools.lru_cache(maxsize=32)
def _padded_indices(length: int, reach: int, mode: int) -> np.ndarray:
    return np.pad(np.arange(reach, reach + length), reach, _PADDINGS[mode])  # type: ignore[call-overload]


@functools.cache
def _correlates_alike(library: Callable[..., None], mode: int) -> bool:
    image, expected, weights = ndimage.sample(30, 9), np.empty((30, 9)), ndimage.sample(11)
    weights = weights + weights[::-1]
    library(image, weights, 1, expected, mode, 0.3, 0)
    return is_identical(_correlated(image, weights, 1, mode, 0.3), expected)


def spline_filter1d(
    library: Callable[..., None],
    image: np.ndarray,
    order: int,
    axis: int,
    output: np.ndarray,
    mode: int,
) -> np.ndarray | None:
    has_lines = 1 < image.shape[axis] <= image.size // 16
    if not (order == 3 and mode in ndimage.MODES and has_lines and output.dtype.kind == "f"):
        return None
    if not (_are_served(image, output) and prefilters_alike(library, mode)):
        return None
    return ndimage.truncated(prefiltered(image, axis, mode), output.dtype)


def prefiltered(image: np.ndarray, axis: int, mode: int) -> np.ndarray:
    """Returns the coefficients of a cubic spline along an axis, which comes first in memory."""
    lines = ndimage.numbers(image).swapaxes(0, axis).astype(np.float64, order="C")
    reflects = mode in (NEAREST, REFLECT)
    far = math.pow(_CUBIC_POLE, len(lines) - (not reflects))
    compiled("filter_loops").prefilter(lines.reshape(len(lines), -1), _CUBIC_POLE, far, reflects)
    return lines.swapaxes(0, axis)


@functools.cache
def prefilters_alike(library: Callable[..., None], mode: int) -> bool:
    """Tells whether `prefiltered` rounds as this SciPy does."""
    image, expected = ndimage.sample(60, 5), np.empty((60, 5))
    library(image, 3, 1, expected, mode)
    return is_identical(prefiltered(image, 1, mode), expected)
