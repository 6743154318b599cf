"""A stand-in for albumentations's `Normalize` of bytes, which looks each channel up in a table."""

from types import ModuleType
from typing import Any

import numpy as np

from tfthroughput._kernels.kernel import LEAST_SIZE, replace_function


def install(module: ModuleType) -> None:
    replace_function(module, "normalize", lambda _: normalize, compiles=False)


def normalize(img: Any, mean: Any, denominator: Any) -> np.ndarray | None:
    """Does the arithmetic of the table's entries on whole rows of pixels."""
    if type(img) is not np.ndarray or (img.dtype, img.shape[2:]) != (np.uint8, (3,)):
        return None
    is_usual = all(
        type(value) is np.ndarray and (value.dtype, value.shape) == (np.float32, (3,))
        for value in (mean, denominator)
    )
    if not is_usual or img.size < LEAST_SIZE:
        return None
    result = img.astype(np.float32, order="C")
    rows, width = result.reshape(len(img), -1), img.shape[1]
    rows -= mean[None].repeat(width, 0).ravel()
    rows *= denominator[None].repeat(width, 0).ravel()
    return result
