"""Spline interpolation of orders 0, 1 and 3 in up to three axes, compiled on import.

A value is a sum over its neighbours, the last axis running fastest. Each is multiplied by its
weights one at a time, first axis first. Any other order of the operations rounds differently.
"""

import math
from typing import Any

import numba
import numpy as np

from tfthroughput._kernels.compiler import compile_loop
from tfthroughput._kernels.ndimage import CONSTANT, GRID_CONSTANT, MIRROR, NEAREST, REFLECT

_part = compile_loop(cache=False, forceinline=True, no_cpython_wrapper=True)
_INSIDE, _OUTSIDE, _UNSERVED = range(3)
_ROUNDS_TO_THE_EDGE, _RUN = -1e-15, 256


@_part
def _folded(point: float, length: int, mode: int) -> float:
    """Reflects a point that is outside an axis into it. NaN where versions of SciPy disagree."""
    if length == 1:
        return 0.0
    period = 2 * length - (2 if mode == MIRROR else 0)
    if point > 0:
        point -= period * int(point / period)
        return point if point < length else period - point - (mode == REFLECT)
    if mode == MIRROR:
        point += period * int(-point / period)
        return point + period if point <= 1 - length else -point
    if point < -period:
        point += period * int(-point / period)
    if point > _ROUNDS_TO_THE_EDGE:
        return math.nan
    return point + period if point < -length else -point - 1


@_part
def _weights(point: float, order: int) -> tuple[float, float, float, float]:
    past = point - np.floor(point)
    rest = 1.0 - past
    if order < 3:
        return (rest if order else 1.0), 1.0 - rest, 0.0, 0.0
    first = rest * rest * rest / 6.0
    second = (past * past * (past - 2.0) * 3.0 + 4.0) / 6.0
    third = (rest * rest * (rest - 2.0) * 3.0 + 4.0) / 6.0
    return first, second, third, 1.0 - first - second - third


@_part
def _first(point: float, order: int) -> int:
    return int(np.floor(point if order else point + 0.5)) - order // 2


@_part
def _locate(point: float, length: int, order: int, mode: int) -> tuple[int, float, int]:
    """Returns where a point is, the point as folded into the axis, and its first neighbour."""
    if (point < 0 or point > length - 1) and mode != NEAREST and mode != GRID_CONSTANT:
        if mode == CONSTANT:
            return _OUTSIDE, 0.0, 0
        point = _folded(point, length, mode)
        if not point > -1:
            return _UNSERVED, 0.0, 0
    return _INSIDE, point, _first(point, order)


@_part
def _neighbour(index: int, length: int, mode: int) -> int:
    """Returns the element that stands at an index, or -1 for the fill."""
    if 0 <= index < length:
        return index
    if mode == NEAREST:
        return 0 if index < 0 else length - 1
    if mode == GRID_CONSTANT:
        return -1
    return int(_folded(float(index), length, REFLECT if mode == REFLECT else MIRROR))


@compile_loop("b1(f8[::1], i8, i8, i8, i8[:, ::1], f8[:, ::1])")
def tabulate(points: Any, length: int, order: int, mode: int, indices: Any, weights: Any) -> bool:
    """Fills in the neighbours of points along one axis. Returns whether all are served."""
    for n in range(len(points)):
        where, point, first = _locate(points[n], length, order, mode)
        if where == _UNSERVED:
            return False
        shares = _weights(point, order)
        for k in range(order + 1):
            indices[n, k], weights[n, k] = _neighbour(first + k, length, mode), shares[k]
    return True


@compile_loop(f"void(f8[:, :, ::1], {'i8[:, ::1], f8[:, ::1], ' * 3} f8, f8[:, :, ::1])")
def resample(
    image: Any, zs: Any, by_z: Any, ys: Any, by_y: Any, xs: Any, by_x: Any, fill: float, result: Any
) -> None:
    """Interpolates on a grid, given the neighbours along each axis and their weights."""
    for i in range(len(zs)):
        for j in range(len(ys)):
            for k in range(len(xs)):
                result[i, j, k] = 0.0
            for a in range(zs.shape[1]):
                for b in range(ys.shape[1]):
                    z, y, share_z, share_y = zs[i, a], ys[j, b], by_z[i, a], by_y[j, b]
                    for c in range(xs.shape[1]):
                        for k in range(len(xs)):
                            x = xs[k, c]
                            value = fill if z | y | x < 0 else image[z, y, x]
                            result[i, j, k] += value * share_z * share_y * by_x[k, c]


@compile_loop("void(UniTuple(f8, 3), f8, b1, UniTuple(i8, 3), f8[:, :, ::1])")
def project(factors: Any, offset: float, adds_offset_last: bool, corner: Any, result: Any) -> None:
    """Fills in one coordinate of an affine map, for a grid that starts at `corner`."""
    first, last = (0.0, offset) if adds_offset_last else (offset, 0.0)
    columns = factors[2] * np.arange(result.shape[2])
    for i in range(result.shape[0]):
        for j in range(result.shape[1]):
            so_far = first + factors[0] * (corner[0] + i) + factors[1] * (corner[1] + j)
            for k in range(len(columns)):
                result[i, j, k] = so_far + columns[k] + last


@_part
def _clamped(index: int, length: int) -> int:
    return numba.uint64(min(max(index, 0), length - 1))


@compile_loop(cache=False, inline="always")
def _direct(image: Any, points: Any, order: int, rank: int, result: Any) -> None:
    """Interpolates as if the edges went on for ever."""
    deep, (depth, height, width) = order if rank == 3 else 0, image.shape
    for n in range(len(result)):
        z, y, x = points[0, n], points[rank - 2, n], points[rank - 1, n]
        by_z, by_y, by_x = _weights(z, deep), _weights(y, order), _weights(x, order)
        front, top, left, total = _first(z, order), _first(y, order), _first(x, order), 0.0
        for a in range(deep + 1):
            i = _clamped(front + a, depth) if rank == 3 else numba.uint64(0)
            for b in range(order + 1):
                for c in range(order + 1):
                    value = image[i, _clamped(top + b, height), _clamped(left + c, width)]
                    total += value * by_z[a] * by_y[b] * by_x[c]
        result[n] = total


@compile_loop(cache=False, no_cpython_wrapper=True)
def _bilinear(image: Any, points: Any, result: Any) -> None:
    """Does what `_direct` does. It finds the neighbours of many points first, several at once."""
    ends, shares = np.empty((2, 2, _RUN), np.uint32), np.empty((2, _RUN))
    zero, one = numba.int32(0), numba.int32(1)
    for start in range(0, len(result), _RUN):
        values = result[start : start + _RUN]
        for axis in range(2):
            along, last = points[axis, start:], numba.int32(image.shape[axis] - 1)
            for n in range(len(values)):
                whole = np.floor(along[n])
                index, shares[axis, n] = numba.int32(whole), 1.0 - (along[n] - whole)
                ends[axis, 0, n] = min(max(index, zero), last)
                ends[axis, 1, n] = min(max(numba.int32(index + one), zero), last)
        for n in range(len(values)):
            by_y, by_x = (shares[0, n], 1.0 - shares[0, n]), (shares[1, n], 1.0 - shares[1, n])
            total = 0.0
            for a in range(2):
                for b in range(2):
                    total += image[ends[0, a, n], ends[1, b, n]] * by_y[a] * by_x[b]
            values[n] = total


@compile_loop("b1(f8[:, :, ::1], f8[:, ::1], i8, i8, f8, f8[::1])")
def warp(image: Any, points: Any, order: int, mode: int, fill: float, result: Any) -> bool:
    """Interpolates at points of two or three axes. Returns whether all are served.

    The image and the fill must be finite, so that a neighbour of weight 0 does not matter.
    """
    rank, (depth, height, width) = len(points), image.shape
    one, two, three = numba.int64(1), numba.int64(2), numba.int64(3)
    if rank == 2 and order == 1:
        _bilinear(image[0], points, result)
    elif rank == 2 and order == 3:  # With constants, its loops are unrolled.
        _direct(image, points, three, two, result)
    elif order == 1:
        _direct(image, points, one, three, result)
    else:
        _direct(image, points, order, rank, result)
    if mode == NEAREST:
        return True
    indices, weights = np.zeros((3, 4), np.int64), np.ones((3, 4))
    # A cubic's last weight is what the others leave, which on a whole number is not quite 0.
    near, far = (1.0, 2.001) if order == 3 else (0.0, 1.0)
    for n in range(len(result)):
        z, y, x = points[0, n], points[rank - 2, n], points[rank - 1, n]
        is_inner = near <= y <= height - far and near <= x <= width - far
        if is_inner and (rank == 2 or near <= z <= depth - far):
            continue
        where = _INSIDE
        for axis in range(3 - rank, 3):
            length = image.shape[axis]
            where, point, first = _locate(points[axis + rank - 3, n], length, order, mode)
            if where != _INSIDE:
                break
            shares = _weights(point, order)
            for k in range(order + 1):
                indices[axis, k], weights[axis, k] = _neighbour(first + k, length, mode), shares[k]
        if where == _UNSERVED:
            return False
        if where == _OUTSIDE:
            result[n] = fill
            continue
        total = 0.0
        for a in range(order + 1 if rank == 3 else 1):
            for b in range(order + 1):
                for c in range(order + 1):
                    i, j, k = indices[0, a], indices[1, b], indices[2, c]
                    value = fill if i | j | k < 0 else image[i, j, k]
                    total += value * weights[0, a] * weights[1, b] * weights[2, c]
        result[n] = total
    return True


@_part
def _neighbours(first: int, length: int, mode: int) -> tuple[int, int, int, int]:
    return (
        numba.uint64(_neighbour(first, length, mode)),
        numba.uint64(_neighbour(first + 1, length, mode)),
        numba.uint64(_neighbour(first + 2, length, mode)),
        numba.uint64(_neighbour(first + 3, length, mode)),
    )


@compile_loop(cache=False, inline="always")
def _across_planes(
    planes: Any, points: Any, order: int, mode: int, fill: float, result: Any
) -> bool:
    width, height, count = planes.shape
    for n in range(len(result)):
        where, y, top = _locate(points[0, n], height, order, mode)
        x, left = 0.0, 0
        if where == _INSIDE:
            where, x, left = _locate(points[1, n], width, order, mode)
        if where == _UNSERVED:
            return False
        if where == _OUTSIDE:
            for plane in range(count):
                result[n, plane] = fill
            continue
        ys, xs = _neighbours(top, height, mode), _neighbours(left, width, mode)
        by_y, by_x = _weights(y, order), _weights(x, order)
        for plane in range(count):
            total = 0.0
            for a in range(order + 1):
                for b in range(order + 1):
                    total += planes[xs[b], ys[a], plane] * by_y[a] * by_x[b]
            result[n, plane] = total
    return True


@compile_loop("b1(f8[:, :, ::1], f8[:, ::1], i8, i8, f8, f8[:, ::1])")
def warp_planes(planes: Any, points: Any, order: int, mode: int, fill: float, result: Any) -> bool:
    """Does what `warp` does, for planes that lie side by side. Their columns come first.

    The mode may not be `GRID_CONSTANT`.
    """
    if order == 3:
        return _across_planes(planes, points, numba.int64(3), mode, fill, result)
    if order == 1:
        return _across_planes(planes, points, numba.int64(1), mode, fill, result)
    return _across_planes(planes, points, numba.int64(0), mode, fill, result)
