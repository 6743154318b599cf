"""Quicker stand-ins for costly library calls, with the same bytes. Only worker processes use them.

    kernel          when a stand-in is used, and how it is checked against the library
    colours         matplotlib's HSV conversions
    interpolation   SciPy's affine_transform, map_coordinates, zoom and shift
    rotation        SciPy's rotate of several planes
    filters         SciPy's Gaussian and spline filters
    pillow          Pillow's resize
    normalising     albumentations's Normalize
    audio           librosa's mel filters and windows
    *_loops         the parts that Numba compiles, as `compiler` says

A stand-in does the library's arithmetic in the library's order. It returns None for any argument
that `tests/kernels` does not cover, and the library then does the call.
"""

import functools
from collections.abc import Callable

from tfthroughput._kernels import (
    audio,
    colours,
    filters,
    interpolation,
    kernel,
    normalising,
    pillow,
    rotation,
)
from tfthroughput._util import strictness
from tfthroughput._util.imports import when_imported


def use(on_use: Callable[[str], object], at_once: bool = False) -> None:
    """Turns the stand-ins on in this process, for one job.

    Args:
        on_use: Is told the name of a call that is replaced.
        at_once: Whether not to wait until a call has cost enough to be worth loading Numba for.
    """
    kernel.policy = kernel.Policy(0.0 if at_once else kernel.PATIENCE_S, on_use)
    strictness.begin()
    _install()


@functools.cache
def _install() -> None:
    """Puts the stand-ins in each library that this process has imported, or imports later."""
    when_imported("matplotlib.colors", colours.install)
    when_imported("scipy.ndimage._nd_image", interpolation.install)
    when_imported("scipy.ndimage._nd_image", filters.install)
    when_imported("scipy.ndimage._interpolation", rotation.install)
    when_imported("PIL.Image", pillow.install)
    when_imported("albucore.functions", normalising.install)
    when_imported("librosa.filters", audio.install)
