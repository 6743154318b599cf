"""Stand-ins for matplotlib's `rgb_to_hsv` and `hsv_to_rgb`, with and without Numba."""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tfthroughput._kernels.kernel import LEAST_SIZE, compiled, replace_function

_BLOCK = 8192  # Pixels whose temporary arrays stay in the processor's cache.
# For each sixth of the hue, which of (value, lowest, falling, rising) each channel gets.
_LEVELS = np.array([[0, 3, 1], [2, 0, 1], [1, 0, 3], [1, 2, 0], [3, 1, 0], [0, 1, 2], [0, 3, 1]])


def install(module: ModuleType) -> None:
    replace_function(module, "rgb_to_hsv", lambda _: rgb_to_hsv)
    replace_function(module, "hsv_to_rgb", lambda _: hsv_to_rgb)


def rgb_to_hsv(image: Any) -> np.ndarray | None:
    return _converted(image, "to_hsv", _block_to_hsv)


def hsv_to_rgb(image: Any) -> np.ndarray | None:
    return _converted(image, "to_rgb", _block_to_rgb)


def _converted(image: Any, loop: str, by_block: Callable[..., None]) -> np.ndarray | None:
    """Serves floats from +0 to 1, whose axes are in memory in their own order."""
    if type(image) is not np.ndarray or image.dtype not in (np.float32, np.float64):
        return None
    steps = [abs(step) for step, size in zip(image.strides, image.shape, strict=True) if size > 1]
    is_ordered = all(outer > inner > 0 for outer, inner in itertools.pairwise(steps))
    if image.size < LEAST_SIZE or image.shape[-1] != 3 or not is_ordered:
        return None
    pixels, bits = (
        np.require(image, requirements=["C", "A", "W"]).reshape(-1, 3),
        f"u{image.itemsize}",
    )
    if pixels.view(bits).max() > image.dtype.type(1).view(bits):
        return None
    whole = np.empty(image.shape, image.dtype)
    result = whole.reshape(-1, 3)
    if loops := compiled("colour_loops"):
        getattr(loops, loop)(pixels.reshape(-1), result.reshape(-1))
    else:
        for start in range(0, len(pixels), _BLOCK):
            by_block(pixels[start : start + _BLOCK], result[start : start + _BLOCK])
    return whole


def _block_to_hsv(pixels: np.ndarray, result: np.ndarray) -> None:
    red, green, blue = pixels.T.copy()
    value = np.maximum(np.maximum(red, green), blue)
    spread = value - np.minimum(np.minimum(red, green), blue)
    is_blue, is_green = blue == value, green == value
    lead = np.where(is_blue, red - green, np.where(is_green, blue - red, green - blue))
    centre = np.maximum(is_blue * np.uint8(4), is_green * np.uint8(2))
    hue = (centre + lead / spread) / 6.0
    result[:, 0] = np.where(spread > 0, hue + (hue < 0), 0)
    result[:, 1] = np.where(value > 0, spread / value, 0)
    result[:, 2] = value


def _block_to_rgb(pixels: np.ndarray, result: np.ndarray) -> None:
    hue, saturation, value = pixels.T.copy()
    sixth = (hue * 6.0).astype(np.int64)
    past = hue * 6.0 - sixth
    levels = np.empty((len(pixels), 4), pixels.dtype)
    levels[:, 0], levels[:, 1] = value, value * (1.0 - saturation)
    levels[:, 2] = value * (1.0 - saturation * past)
    levels[:, 3] = value * (1.0 - saturation * (1.0 - past))
    places = _LEVELS.take(sixth, axis=0) + np.arange(0, levels.size, 4)[:, None]
    result[:] = levels.take(places)
