"""A stand-in for SciPy's `rotate` of a colour image or a volume.

SciPy turns one plane after another. All have the same neighbours and weights, so this turns them
side by side.
"""

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tfthroughput._kernels import filters, interpolation, ndimage
from tfthroughput._kernels.interpolation import Method
from tfthroughput._kernels.kernel import compiled, replace_function
from tfthroughput._kernels.ndimage import GRID_CONSTANT

_C_FUNCTIONS = "geometric_transform", "spline_filter1d"
# The planes that are turned together are held in float64, several times over.
_NUMBERS_AT_ONCE, _FEWEST_AT_ONCE, _LARGEST_PLANE = 1 << 19, 4, 1 << 22


def install(module: ModuleType) -> None:
    def quick(library: FunctionType) -> Callable[..., Any]:
        return functools.partial(rotate, module, library)

    replace_function(module, "rotate", quick, package=ndimage.PACKAGE)


def rotate(
    module: ModuleType,
    library: FunctionType,
    input: Any,
    angle: Any,
    axes: Any = (1, 0),
    reshape: Any = True,
    output: Any = None,
    order: Any = 3,
    mode: Any = "constant",
    cval: Any = 0.0,
    prefilter: Any = True,
) -> np.ndarray | None:
    is_stack = type(input) is np.ndarray and input.ndim > 2 and not isinstance(output, np.ndarray)
    is_pair = type(axes) in (tuple, list) and [type(axis) for axis in axes] == [int, int]
    is_plain = type(order) is int and order in (0, 1, 3) and isinstance(cval, int | float)
    code = module._ni_support._extend_mode_to_code(mode)
    if not (is_stack and is_pair and is_plain and code in ndimage.MODES) or code == GRID_CONSTANT:
        return None
    axes = sorted(range(input.ndim)[axis] for axis in axes)
    stack = np.moveaxis(input, axes, (0, 1))
    planes = stack.reshape(*stack.shape[:2], -1)
    matrix, offset, blank = _turn_of(library, planes[..., 0], angle, reshape, output)
    result = np.empty((*blank.shape, *stack.shape[2:]), blank.dtype)
    turned = result.reshape(*blank.shape, -1)
    is_in_range = min(planes.shape[:2]) > 1 and blank.size <= _LARGEST_PLANE
    if not (is_in_range and ndimage.are_served(input, turned) and compiled("interpolation_loops")):
        return None
    warp, spline = (ndimage.original(module._nd_image, name) for name in _C_FUNCTIONS)
    dialect = interpolation.warp_dialect(warp, 2, order, code, True)
    is_filtered = prefilter and order == 3
    if dialect is None or (is_filtered and not filters.prefilters_alike(spline, code)):
        return None
    padding = module._prepad_for_spline_filter(np.zeros((1, 1)), mode, 0)[1] if is_filtered else 0
    method = Method(order, code, cval, padding)
    count = max(_FEWEST_AT_ONCE, _NUMBERS_AT_ONCE // blank.size)
    for first in range(0, planes.shape[2], count):
        some, part = planes[..., first : first + count], turned[..., first : first + count]
        some = _coefficients(some, method) if is_filtered else some
        values = interpolation.warped_planes(some, matrix, offset, blank.shape, method, dialect)
        if (values := interpolation.rounded(values, part)) is None:
            return None
        part[...] = values.reshape(part.shape)
    return result if axes == [0, 1] else np.moveaxis(result, (0, 1), axes).copy()


def _coefficients(planes: np.ndarray, method: Method) -> np.ndarray:
    """Returns those of each plane's cubic spline."""
    if method.padding:
        planes = np.pad(planes, [(method.padding, method.padding)] * 2 + [(0, 0)], "edge")
    return filters.prefiltered(filters.prefiltered(planes, 0, method.mode), 1, method.mode)


def _turn_of(
    library: FunctionType, plane: np.ndarray, angle: Any, reshape: Any, output: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the matrix, the offset and the blank output that SciPy makes to turn one plane."""
    calls = []
    names = library.__globals__ | {"affine_transform": lambda *args: calls.append(args)}
    dry_run = FunctionType(library.__code__, names, None, library.__defaults__)
    blank = dry_run(plane, angle, reshape=reshape, output=output)
    ((_, matrix, offset, *_),) = calls
    return matrix, offset, blank
