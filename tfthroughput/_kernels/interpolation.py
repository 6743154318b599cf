"""Stand-ins for the two functions behind SciPy's `affine_transform`, `rotate`, `zoom` and the like.

Versions and builds of SciPy round in different ways, and a result in float32 or bytes seldom shows
it. So each order and mode is first tried in float64, on points far outside a small image too.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tfthroughput._kernels import ndimage
from tfthroughput._kernels.kernel import compiled, is_identical
from tfthroughput._kernels.ndimage import CONSTANT, NEAREST, REFLECT, as_doubles, sample

_MOST_POINTS = 1 << 18  # Whose coordinates are held at once.
_FARTHEST = 1e9  # That a point may be from the image.


class Method(NamedTuple):
    """How to interpolate. `padding` is what SciPy has added for its spline filter."""

    order: int
    mode: int
    fill: float
    padding: int


class Dialect(NamedTuple):
    """The ways in which older versions of SciPy differ.

    Attributes:
        adds_offset_last: In an affine map, after the products with the matrix.
        clips_points: In the mode "nearest", moves a point onto the edge, not just its neighbours.
    """

    adds_offset_last: bool
    clips_points: bool


_DIALECTS = [Dialect(*flags) for flags in itertools.product((False, True), repeat=2)]


def install(module: ModuleType) -> None:
    ndimage.replace(module, "geometric_transform", geometric_transform, output=5)
    ndimage.replace(module, "zoom_shift", zoom_shift, output=3)


def geometric_transform(
    library: Callable[..., None],
    image: np.ndarray,
    mapping: Any,
    points: np.ndarray | None,
    matrix: np.ndarray | None,
    offset: np.ndarray | None,
    output: np.ndarray,
    *options: Any,
) -> np.ndarray | None:
    method, is_affine = Method(*options[:4]), points is None
    if mapping or image.ndim == 1 or not _is_served(image, output, method):
        return None
    if output.ndim != image.ndim if is_affine else not ndimage.are_served(points, output):
        return None
    dialect = warp_dialect(library, image.ndim, method.order, method.mode, is_affine)
    if dialect is None:
        return None
    return rounded(_warped(image, points, matrix, offset, output.shape, method, dialect), output)


def zoom_shift(
    library: Callable[..., None],
    image: np.ndarray,
    zooms: np.ndarray | None,
    shifts: np.ndarray | None,
    output: np.ndarray,
    *options: Any,
) -> np.ndarray | None:
    method, is_grid = Method(*options[:4]), options[4]
    if method.order == 0 and ndimage.are_served(image, output):
        return _picked(library, image, zooms, shifts, output, method, is_grid)
    if not _is_served(image, output, method):
        return None
    if (dialect := _zoom_dialect(library, method.order, method.mode)) is None:
        return None
    return rounded(_zoomed(image, zooms, shifts, output.shape, method, is_grid, dialect), output)


def _is_served(image: Any, output: np.ndarray, method: Method) -> bool:
    return (
        ndimage.are_served(image, output)
        and image.ndim <= 3
        and method.order in (0, 1, 3)
        and method.mode in ndimage.MODES
        and not np.may_share_memory(image, output)
        and bool(compiled("interpolation_loops"))
    )


def rounded(values: np.ndarray | None, output: np.ndarray) -> np.ndarray | None:
    """Returns the values in the output's type, as SciPy stores them. They are overwritten."""
    if values is None:
        return None
    if output.dtype.kind in "iu":
        limits = np.iinfo(output.dtype)
        values += np.copysign(0.5, values)
        np.clip(values, limits.min, limits.max, out=values)
    return ndimage.truncated(values, output.dtype)


def _picked(
    library: Callable[..., None],
    image: np.ndarray,
    zooms: np.ndarray | None,
    shifts: np.ndarray | None,
    output: np.ndarray,
    method: Method,
    is_grid: bool,
) -> np.ndarray | None:
    """Zooms with order 0. SciPy itself zooms the indices along each axis."""
    if image.ndim == 1 or method.mode not in ndimage.MODES or np.may_share_memory(image, output):
        return None
    indices = [np.empty(length, np.int64) for length in output.shape]
    for axis, length in enumerate(image.shape):
        along = (None if array is None else array[axis : axis + 1] for array in (zooms, shifts))
        library(np.arange(length), *along, indices[axis], 0, method.mode, -1.0, 0, is_grid)
    result = image
    # An inner axis is taken in the smallest pieces, so that is done while there are fewest.
    shrinks = [new < old for new, old in zip(output.shape, image.shape, strict=True)]
    axes = range(image.ndim)
    for axis in [n for n in axes if shrinks[n]] + [n for n in axes[::-1] if not shrinks[n]]:
        if not np.array_equal(indices[axis], np.arange(image.shape[axis])):
            result = result.take(indices[axis], axis)
    if output.dtype != image.dtype or image.dtype.kind == "f" or image.itemsize > 4:
        converted = rounded(np.add(ndimage.numbers(result), 0.0, dtype=np.float64), output)
    else:
        converted = result.copy() if result is image else result
    # Where the fill stands for a neighbour it is added to 0, which makes -0.0 positive.
    fill = rounded(np.array([method.fill + (-0.0 if method.mode == CONSTANT else 0.0)]), output)
    if converted is None or fill is None:
        return None
    for axis, along_axis in enumerate(indices):
        converted.swapaxes(0, axis)[along_axis < 0] = fill
    return converted


def _as_cube(image: np.ndarray, method: Method) -> np.ndarray | None:
    """Returns an image with three axes, in float64. None unless it and the fill are finite."""
    cube = as_doubles(image).reshape((1, 1, *image.shape)[-3:])
    is_finite = np.isfinite(method.fill) and (image.dtype.kind != "f" or np.isfinite(cube).all())
    return cube if is_finite else None


def _placed(points: np.ndarray, length: int, method: Method, dialect: Dialect) -> int:
    """Moves points into the padded image, and returns the mode that the loops are to use."""
    if method.padding:
        points += method.padding
    if method.mode != NEAREST or not dialect.clips_points:
        return method.mode
    np.clip(points, 0, length - 1, out=points)
    return REFLECT


def _warped(
    image: np.ndarray,
    points: np.ndarray | None,
    matrix: Any,
    offset: Any,
    shape: tuple[int, ...],
    method: Method,
    dialect: Dialect,
) -> np.ndarray | None:
    if (cube := _as_cube(image, method)) is None:
        return None
    if points is None and not _is_near(matrix, offset, shape):
        return None
    result = np.empty(shape)
    step = max(1, _MOST_POINTS * len(result) // result.size)
    for start in range(0, len(result), step):
        part = result[start : start + step]
        if points is None:
            places = _mapped(matrix, offset, start, part.shape, dialect)
        else:
            places = ndimage.numbers(points)[:, start : start + step].astype(np.float64, order="C")
        places = places.reshape(image.ndim, -1)
        if points is not None and not np.abs(places).max() < _FARTHEST:
            return None
        for along, length in zip(places, image.shape, strict=True):
            mode = _placed(along, length, method, dialect)
        loop = compiled("interpolation_loops").warp
        if not loop(cube, places, method.order, mode, method.fill, part.reshape(-1)):
            return None
    return result


def warped_planes(
    planes: np.ndarray,
    matrix: np.ndarray,
    offset: np.ndarray,
    shape: tuple[int, ...],
    method: Method,
    dialect: Dialect,
) -> np.ndarray | None:
    """Returns a row for each point of an affine map, with the value there of each plane."""
    cube = _as_cube(planes.swapaxes(0, 1), method)
    if cube is None or not _is_near(matrix, offset, shape):
        return None
    places = _mapped(matrix, offset, 0, shape, dialect).reshape(2, -1)
    for along, length in zip(places, planes.shape, strict=False):
        mode = _placed(along, length, method, dialect)
    result, loops = np.empty((places.shape[1], planes.shape[2])), compiled("interpolation_loops")
    is_served = loops.warp_planes(cube, places, method.order, mode, method.fill, result)
    return result if is_served else None


def _is_near(matrix: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]) -> bool:
    return bool((abs(matrix) @ shape + abs(offset)).max() < _FARTHEST)


def _mapped(
    matrix: np.ndarray, offset: np.ndarray, start: int, shape: tuple[int, ...], dialect: Dialect
) -> np.ndarray:
    """Returns where an affine map takes the points of a grid, from row `start` on."""
    result, lacking = np.empty((len(shape), *shape)), 3 - len(shape)
    project = compiled("interpolation_loops").project  # It takes three axes.
    for row, shift, along in zip(matrix, offset, result, strict=True):
        factors = (*[0.0] * lacking, *map(float, row))
        corner, cube = (*[0] * lacking, start, 0, 0)[:3], along[(None,) * lacking]
        project(factors, shift, dialect.adds_offset_last, corner, cube)
    return result


def _zoomed(
    image: np.ndarray,
    zooms: np.ndarray | None,
    shifts: np.ndarray | None,
    shape: tuple[int, ...],
    method: Method,
    is_grid: bool,
    dialect: Dialect,
) -> np.ndarray | None:
    if (cube := _as_cube(image, method)) is None:
        return None
    tables = [np.zeros((1, 1), np.int64), np.ones((1, 1))] * (3 - image.ndim)
    loops, outside = compiled("interpolation_loops"), []
    for axis, length in enumerate(image.shape):
        points = np.arange(float(shape[axis])) + (0.0 if shifts is None else shifts[axis])
        if zooms is not None:
            points = (points + 0.5) * zooms[axis] - 0.5 if is_grid else points * zooms[axis]
        if not np.abs(points).max() < _FARTHEST:
            return None
        mode = _placed(points, length, method, dialect)
        indices = np.zeros((len(points), method.order + 1), np.int64)
        weights = np.zeros(indices.shape)
        if not loops.tabulate(points, length, method.order, mode, indices, weights):
            return None
        counts = weights.any(axis=0)  # The neighbours along an axis of channels add nothing.
        tables += [np.ascontiguousarray(table[:, counts]) for table in (indices, weights)]
        outside.append((mode == CONSTANT) & ((points < 0) | (points > length - 1)))
    result = np.empty(shape)
    loops.resample(cube, *tables, method.fill, result.reshape((1, 1, *shape)[-3:]))
    for axis, is_outside in enumerate(outside):
        result.swapaxes(0, axis)[is_outside] = method.fill
    return result


def _dialect_giving(
    expected: np.ndarray, compute: Callable[[Dialect], Any], among: Iterable[Dialect | None]
) -> Dialect | None:
    results = ((dialect, compute(dialect)) for dialect in among if dialect is not None)
    return next((d for d, r in results if r is not None and is_identical(r, expected)), None)


@functools.cache
def warp_dialect(
    library: Callable[..., None], rank: int, order: int, mode: int, is_affine: bool
) -> Dialect | None:
    """Returns the way in which this SciPy warps, or None if it is none that is known."""
    image, expected = sample(*(7, 9, 6)[:rank]), np.empty((40, 40, 12)[:rank])
    where: Any = None, np.eye(rank) * 0.7 + sample(rank, rank) / 2, np.full(rank, -8.3)
    if not is_affine:
        where = 12 * sample(rank, *expected.shape), None, None
    method = Method(order, mode, 0.3, 1)
    library(image, None, *where, expected, *method, None, None)
    # Order 0 would hide a point's last bits, though they decide which pixel wins a tie.
    among = _DIALECTS if order else [warp_dialect(library, rank, 1, mode, is_affine)]
    compute = functools.partial(
        _warped, image, where[0], where[1], where[2], expected.shape, method
    )
    return _dialect_giving(expected, compute, among)


@functools.cache
def _zoom_dialect(library: Callable[..., None], order: int, mode: int) -> Dialect | None:
    """Returns the way in which this SciPy zooms, or None if it is none that is known."""
    image, expected, method = sample(7, 9, 6), np.empty((40, 20, 12)), Method(order, mode, 0.3, 1)
    zooms, shifts = np.array([0.93, 0.61, 0.77]), np.array([-18.3, -4.1, -2.6])
    library(image, zooms, shifts, expected, *method, True)
    compute = functools.partial(_zoomed, image, zooms, shifts, expected.shape, method, True)
    return _dialect_giving(expected, compute, _DIALECTS)
