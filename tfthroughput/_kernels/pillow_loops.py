"""Resampling of bytes in fixed point, compiled on import. Whole rows go through each step."""

from typing import Any

import numba
import numpy as np

from tfthroughput._kernels.compiler import compile_loop

_BITS, STRIP = 22, 32
_TAPS = numba.int64[:, ::1], numba.int32[:, ::1]


@compile_loop("Tuple((i8[:, ::1], i4[:, ::1]))(i8, i8, b1)")
def taps(length: int, new_length: int, is_cubic: bool) -> Any:
    """Returns the range of old pixels behind each new one, and their weights."""
    scale = length / new_length
    reach, narrowing = max(scale, 1.0) * (2 if is_cubic else 1), 1.0 / max(scale, 1.0)
    ranges, shares = np.empty((new_length, 2), np.int64), np.empty(2 * int(reach) + 3)
    weights = np.empty((new_length, len(shares)), np.int32)
    for n in range(new_length):
        centre, total = (n + 0.5) * scale, 0.0
        first, end = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length)
        ranges[n, 0], ranges[n, 1] = first, end
        for k in range(end - first):
            x = abs((first + k - centre + 0.5) * narrowing)
            if x < 1:
                shares[k] = (1.5 * x - 2.5) * x * x + 1 if is_cubic else 1 - x
            else:
                shares[k] = (((x - 5) * x + 8) * x - 4) * -0.5 if is_cubic and x < 2 else 0.0
            total += shares[k]
        for k in range(end - first):
            share = shares[k] / total
            weights[n, k] = int(share * (1 << _BITS) + (-0.5 if share < 0 else 0.5))
    return ranges, weights


@compile_loop(numba.void(numba.uint8[:, ::1], *_TAPS, numba.uint8[:, ::1]))
def down(rows: Any, ranges: Any, weights: Any, result: Any) -> None:
    """Resamples from row to row."""
    sums, lowest, highest = np.empty(rows.shape[1], np.int32), numba.int32(0), numba.int32(255)
    for n in range(len(result)):
        for x in range(len(sums)):
            sums[x] = 1 << (_BITS - 1)
        first, count = ranges[n, 0], ranges[n, 1] - ranges[n, 0]
        for k in range(0, count - 3, 4):  # Four rows to a pass spare three trips through the sums.
            a, b = numba.uint64(first + k), numba.uint64(first + k + 1)
            c, d = numba.uint64(first + k + 2), numba.uint64(first + k + 3)
            by_a, by_b = weights[n, k], weights[n, k + 1]
            by_c, by_d = weights[n, k + 2], weights[n, k + 3]
            for x in range(len(sums)):
                half = rows[a, x] * by_a + rows[b, x] * by_b
                sums[x] += half + rows[c, x] * by_c + rows[d, x] * by_d
        for k in range(count - count % 4, count):
            row, weight = numba.uint64(first + k), weights[n, k]
            for x in range(len(sums)):
                sums[x] += rows[row, x] * weight
        for x in range(len(sums)):
            result[n, x] = min(max(numba.int32(sums[x] >> _BITS), lowest), highest)


@compile_loop(numba.void(numba.uint32[:, ::1].copy(readonly=True), *_TAPS, numba.uint32[:, ::1]))
def across(pixels: Any, ranges: Any, weights: Any, result: Any) -> None:
    """Resamples from column to column, by turning strips of rows on their side.

    There must be rows for one strip.
    """
    before = np.zeros((pixels.shape[1], STRIP), np.uint32)
    after = np.empty((result.shape[1], STRIP), np.uint32)
    for start in range(0, len(pixels), STRIP):
        top = min(start, len(pixels) - STRIP)  # A strip of fixed height is turned sooner.
        strip, done = pixels[top : top + STRIP], result[top : top + STRIP]
        for x in range(len(before)):
            for y in range(STRIP):
                before[x, y] = strip[y, x]
        down(before.view(np.uint8), ranges, weights, after.view(np.uint8))
        for y in range(STRIP):
            for x in range(len(after)):
                done[y, x] = after[x, y]
