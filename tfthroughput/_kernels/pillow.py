"""A stand-in for Pillow's `resize` of a whole RGB image, with a bilinear or bicubic filter."""

import functools
import platform
from types import ModuleType
from typing import Any

import numpy as np

from tfthroughput._kernels.kernel import LEAST_SIZE, compiled, replace_function

_BILINEAR, _BICUBIC = 2, 3
# Rounding comes between the two passes, and which goes first has changed from version to version.
_VERSIONS, _MOST_UPRIGHT = range(9, 14), 50


def install(module: ModuleType) -> None:
    # Compilers for other processors fuse steps of the weights' arithmetic, which seldom shows.
    is_tested = platform.machine() in ("x86_64", "AMD64")
    if is_tested and int(module.__version__.partition(".")[0]) in _VERSIONS:
        quick = functools.partial(resize, module)
        # It decodes the file, and an error in that must not lead to a second try.
        replace_function(module, "Image.resize", lambda _: quick, tolerates=())


def resize(
    module: ModuleType, image: Any, size: Any = None, resample: Any = None, *rest: Any, **more: Any
) -> Any:
    resample = _BICUBIC if resample is None else resample
    is_size = type(size) in (tuple, list) and [type(side) for side in size] == [int, int]
    if not (is_size and min(size) > 0 and isinstance(resample, int)):
        return None
    is_plain = type(image).__module__.startswith("PIL.") and image.mode == "RGB"
    has_options = len(rest) > 2 or more.keys() - {"box", "reducing_gap"}
    if not is_plain or has_options or any(value is not None for value in (*rest, *more.values())):
        return None
    (width, height), (new_width, new_height) = image.size, size
    goes_across_first = height - new_height <= max(0, 2 * (width - new_width))
    if width == new_width or not goes_across_first or height > _MOST_UPRIGHT * width:
        return None
    is_large = min(width * height, 4 * new_width * new_height) >= 4 * LEAST_SIZE
    if not (is_large and resample in (_BILINEAR, _BICUBIC) and (loops := compiled("pillow_loops"))):
        return None
    if height < loops.STRIP:
        return None
    image.load()
    if (image.mode, image.size) != ("RGB", (width, height)):
        return None
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(height, width)
    result = np.empty((height, new_width), np.uint32)
    loops.across(pixels, *loops.taps(width, new_width, resample == _BICUBIC), result)
    if height != new_height:
        rows, result = result.view(np.uint8), np.empty((new_height, 4 * new_width), np.uint8)
        loops.down(rows, *loops.taps(height, new_height, resample == _BICUBIC), result)
    result.view(np.uint32)[...] &= 0xFFFFFF  # Pillow leaves 0 in the spare byte; `paste` keeps it.
    resized = module.new("RGB", (new_width, new_height), None)
    resized.paste(module.frombuffer("RGBA", resized.size, result, "raw", "RGBA", 0, 1))
    return image._new(resized.im)
