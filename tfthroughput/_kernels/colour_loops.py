"""The HSV conversions of a flat run of pixels, compiled on import.

Every choice is between values that have been worked out already, so several pixels go at once.
"""

from typing import Any

import numba
import numpy as np

from tfthroughput._kernels.compiler import compile_loop

_loop = compile_loop(["void(f4[::1], f4[::1])", "void(f8[::1], f8[::1])"])


@_loop
def to_hsv(pixels: Any, result: Any) -> None:
    number = pixels.dtype.type  # A plain constant would widen float32.
    zero, one, two, four = number(0), number(1), number(2), number(4)
    for n in range(len(pixels) // 3):
        red, green, blue = pixels[3 * n], pixels[3 * n + 1], pixels[3 * n + 2]
        high, low = (red, green) if red > green else (green, red)
        value = high if high > blue else blue
        spread = value - (low if low < blue else blue)
        lead = red - green if blue == value else blue - red if green == value else green - blue
        centre = four if blue == value else two if green == value else zero
        hue, saturation = (centre + lead / spread) / number(6), spread / value
        hue += one if hue < 0 else zero
        result[3 * n] = hue if spread > 0 else zero
        result[3 * n + 1] = saturation if value > 0 else zero
        result[3 * n + 2] = value


@_loop
def to_rgb(pixels: Any, result: Any) -> None:
    number = pixels.dtype.type
    for n in range(len(pixels) // 3):
        angle, saturation, value = pixels[3 * n] * number(6), pixels[3 * n + 1], pixels[3 * n + 2]
        sixth = np.floor(angle)
        past = numba.float64(angle) - sixth  # matplotlib works out the middle level in float64.
        in_0, in_1, in_2 = (sixth == 0) | (sixth == 6), sixth == 1, sixth == 2
        in_3, in_4, in_5 = sixth == 3, sixth == 4, sixth == 5
        low = value * (number(1) - saturation)
        middle = number(value * (1.0 - saturation * (past if in_1 | in_3 | in_5 else 1.0 - past)))
        result[3 * n] = value if in_0 | in_5 else middle if in_1 | in_4 else low
        result[3 * n + 1] = value if in_1 | in_2 else middle if in_0 | in_3 else low
        result[3 * n + 2] = value if in_3 | in_4 else middle if in_2 | in_5 else low
