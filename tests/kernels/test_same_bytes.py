"""Each stand-in against its library, bit for bit, with none of the checks of a real run between."""

import collections
import contextlib
import os
import traceback
import warnings
from unittest import mock

import matplotlib.colors
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.ndimage import _interpolation, _nd_image

from tfthroughput._kernels import colours, filters, interpolation, normalising, pillow, rotation

many = settings(
    max_examples=int(os.environ.get("KERNEL_EXAMPLES", 500)),
    deadline=None,
    derandomize=True,
    database=None,
)
seeds = st.integers(0, 2**32 - 1)
MODES = ["nearest", "reflect", "mirror", "constant", "grid-constant", "wrap", "grid-wrap"]
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8", "f4", "f4", "f8", "f8", "f8"]
STAND_INS = {
    "geometric_transform": (interpolation.geometric_transform, 5),
    "zoom_shift": (interpolation.zoom_shift, 3),
    "correlate1d": (filters.correlate1d, 3),
    "spline_filter1d": (filters.spline_filter1d, 3),
}


@contextlib.contextmanager
def compared():
    """Has each call into SciPy's C code done both ways. Counts those that a stand-in served."""
    served = collections.Counter()

    def both(name, library, quick, output):
        def call(*args):
            with np.errstate(all="ignore"):
                result = quick(library, *args)
            library(*args)
            if result is not None:
                served[name] += 1
                assert (result.dtype, result.shape) == (args[output].dtype, args[output].shape)
                assert result.tobytes() == args[output].tobytes()

        return call

    calls = {name: both(name, getattr(_nd_image, name), *rest) for name, rest in STAND_INS.items()}
    with mock.patch.multiple(_nd_image, **calls), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with mock.patch("tfthroughput._kernels.ndimage.LEAST_SIZE", 1):
            yield served


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def laid_out(rng, array):
    """The same numbers, in one of the ways in which they lie in memory."""
    way = rng.integers(8)
    if way == 0:
        return np.asfortranarray(array)
    if way == 1:
        return np.flip(np.flip(array).copy())
    if way == 2:
        return np.stack([array, array], axis=-1)[..., 1]
    if way == 3:
        array.flags.writeable = False
    return array


def image_of(rng, rank, longest=24):
    shape = [pick(rng, [1, 2, 3, *rng.integers(4, longest, 6)]) for _ in range(rank)]
    dtype = np.dtype(pick(rng, DTYPES))
    if dtype.kind == "b":
        values = (rng.integers(0, 2, shape) * pick(rng, [1, 255])).astype("u1").view(bool)
    elif dtype.kind == "f":
        values = rng.normal(size=shape).astype(dtype)
        odd = pick(rng, [0.0, -0.0, -0.0, 1e30, 1e-42, 0.5, np.nan, np.inf, np.finfo(dtype).max])
        values[rng.random(shape) < pick(rng, [0, 0.02, 0.6])] = odd
    else:
        limits = np.iinfo(dtype)
        low, high = pick(rng, [(0, 3), (0, 127), (limits.min, limits.max)])
        values = rng.integers(low, high, shape, dtype, endpoint=True)
    return laid_out(rng, values)


def numbers(rng, shape, spread):
    """Any numbers, or round ones, which put points on edges and ties, or just beside them."""
    values = rng.normal(size=shape) * spread
    step = pick(rng, [None, None, 1, 0.5, 0.1])
    return values if step is None else (values / step).round() * step + pick(rng, [0, 0, -1e-16])


def options_of(rng):
    return {
        "order": pick(rng, [0, 1, 1, 3, 3, 2]),
        "mode": pick(rng, MODES),
        "cval": pick(rng, [0.0, 0.0, 0.0, -0.0, 1, 2.5, -7.5, 300.0, np.nan]),
        "output": pick(rng, [None, None, None, "f8", "f4", "u1", "i2"]),
    }


def affine_transform(rng):
    rank = pick(rng, [2, 2, 3])
    matrix = np.eye(rank) + numbers(rng, (rank, rank), pick(rng, [0.1, 1, 5]))
    shape = tuple(rng.integers(1, 20, rank))
    ndimage.affine_transform(
        image_of(rng, rank), matrix, numbers(rng, rank, 4), shape, **options_of(rng)
    )


def rotate(rng):
    angle = pick(rng, [90, 180, 45, -30, *rng.uniform(-180, 180, 3)])
    image = image_of(rng, pick(rng, [2, 3]))
    ndimage.rotate(image, angle, reshape=bool(rng.integers(2)), **options_of(rng))


def map_coordinates(rng):
    image = image_of(rng, pick(rng, [2, 3]))
    shape = image.ndim, *rng.integers(1, 12, rng.integers(1, 4))
    points = (4 + numbers(rng, shape, 8)).astype(pick(rng, ["f8", "f8", "f4", "i8"]))
    ndimage.map_coordinates(image, laid_out(rng, points), **options_of(rng))


def zoom(rng):
    image = image_of(rng, pick(rng, [1, 2, 3, 3, 4]), longest=16)
    factors = [pick(rng, [1, 1, 2, 0.68, *rng.uniform(0.55, 2.5, 3)]) for _ in image.shape]
    ndimage.zoom(image, factors, grid_mode=bool(rng.integers(2)), **options_of(rng))


def shift(rng):
    image, options = image_of(rng, pick(rng, [2, 3])), options_of(rng)
    offsets = numbers(rng, image.ndim, pick(rng, [1, 30]))
    if (
        options["mode"] == "reflect"
    ):  # Older versions of SciPy crash on a point just outside the edge.
        offsets = offsets.round(9)
    ndimage.shift(image, offsets, **options)


def gaussian_filter(rng):
    image, options = image_of(rng, rng.integers(1, 5), longest=20), options_of(rng)
    sigmas = [pick(rng, [0, 0.3, 1, rng.uniform(0.2, 3)]) for _ in image.shape]
    ndimage.gaussian_filter(image, sigmas, **options | {"order": pick(rng, [0, 0, 1, 2])})


def spline_filter(rng):
    image = image_of(rng, pick(rng, [2, 3]), longest=pick(rng, [8, 60]))
    ndimage.spline_filter(image, 3, pick(rng, ["f8", "f4"]), pick(rng, MODES))


CALLS = affine_transform, rotate, map_coordinates, zoom, shift, gaussian_filter, spline_filter


@pytest.mark.parametrize("call", CALLS)
def test_scipy(call):
    with compared() as served:

        @many
        @given(seeds)
        def check(seed):
            try:
                call(np.random.default_rng(seed))
            except (OverflowError, ValueError):  # NumPy will not pad with a fill out of range.
                if "arraypad" not in traceback.format_exc():
                    raise

        check()
    assert sum(served.values()) > 60


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("mode", MODES[:5])
def test_every_order_and_mode_is_served(order, mode):
    image = np.random.default_rng(0).random((600, 500))  # More points than are mapped at once.
    with compared() as served:
        ndimage.rotate(image, 17, order=order, mode=mode)
        ndimage.map_coordinates(image, np.indices(image.shape) * 1.1, order=order, mode=mode)
        ndimage.zoom(image, 0.68, order=order, mode=mode)
    assert (served["geometric_transform"], served["zoom_shift"]) == (2, 1)
    assert served["spline_filter1d"] == (6 if order == 3 else 0)


def test_a_stack_is_rotated_as_each_of_its_planes_would_be(monkeypatch):
    monkeypatch.setattr("tfthroughput._kernels.ndimage.LEAST_SIZE", 1)
    monkeypatch.setattr(rotation, "_NUMBERS_AT_ONCE", 1000)
    served = collections.Counter()

    @many
    @given(seeds)
    def check(seed):
        rng = np.random.default_rng(seed)
        image = image_of(rng, pick(rng, [3, 3, 4]), longest=pick(rng, [8, 24]))
        angle = pick(rng, [0, 90, 180, 45, -30, *rng.uniform(-180, 180, 5)])
        axes = [int(n) - pick(rng, [0, image.ndim]) for n in rng.permutation(image.ndim)[:2]]
        options = options_of(rng) | {"reshape": rng.random() < 0.5, "prefilter": rng.random() < 0.8}
        library = _interpolation.rotate
        with np.errstate(all="ignore"):
            result = rotation.rotate(_interpolation, library, image, angle, axes, **options)
        if result is not None:
            expected = library(image, angle, axes, **options)
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert (result.strides, result.base) == (expected.strides, None)
            assert result.tobytes() == expected.tobytes()
            served[options["order"], options["mode"]] += 1

    check()
    assert served.keys() == {(order, mode) for order in (0, 1, 3) for mode in MODES[:4]}


@pytest.mark.parametrize("name", ["rgb_to_hsv", "hsv_to_rgb"])
@pytest.mark.parametrize("has_numba", [True, False])
def test_colours(name, has_numba, monkeypatch):
    monkeypatch.setattr(colours, "LEAST_SIZE", 1)
    monkeypatch.setattr(colours, "_BLOCK", 100)
    if not has_numba:
        monkeypatch.setattr(colours, "compiled", lambda name: None)
    served = []

    @many
    @given(seeds)
    def check(seed):
        rng = np.random.default_rng(seed)
        shape = *rng.integers(1, 16, rng.integers(1, 4)), 3
        levels = pick(rng, [1, 2, 6, 255, 2**53])  # Few levels give ties, greys and whole sixths.
        image = (rng.integers(0, levels, shape, endpoint=True) / levels).astype(pick(rng, "fd"))
        odd = pick(
            rng, [*[0.0] * 5, 1e-44, 5e-324, 1 - 2**-24, 1 - 2**-53, -0.0, -0.1, 1.5, np.nan]
        )
        image[rng.random(shape) < 0.05] = odd
        image = laid_out(rng, image)
        with np.errstate(all="ignore"):
            result = getattr(colours, name)(image)
        if result is not None:
            expected = getattr(matplotlib.colors, name)(image)
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert result.tobytes() == expected.tobytes()
            assert result.flags.c_contiguous and expected.flags.c_contiguous
            assert result.flags.owndata
            served.append(seed)

    check()
    assert len(served) > 120


def test_normalising(monkeypatch):
    library = pytest.importorskip("albucore.functions")
    monkeypatch.setattr(normalising, "LEAST_SIZE", 0)
    served = []

    @many
    @given(seeds)
    def check(seed):
        rng = np.random.default_rng(seed)
        image = rng.integers(0, 256, (*rng.integers(1, 40, 2), pick(rng, [3, 3, 3, 1])), "u1")
        image = pick(rng, [image, image[::-1, ::2], image.swapaxes(0, 1), image[..., ::-1]])
        mean, scale = (rng.normal(0, 10.0 ** rng.integers(-9, 9), 3).astype("f") for _ in "ms")
        if (result := normalising.normalize(image, mean, scale)) is not None:
            expected = library.normalize(image, mean, scale)
            assert (result.tobytes(), result.shape) == (expected.tobytes(), expected.shape)
            assert result.flags.c_contiguous and expected.flags.c_contiguous
            served.append(seed)

    check()
    assert len(served) > 200


def test_pillow(monkeypatch):
    monkeypatch.setattr(pillow, "LEAST_SIZE", 0)
    served = []

    @many
    @given(seeds)
    def check(seed):
        rng = np.random.default_rng(seed)
        height, width = (pick(rng, [1, 2, 32, 64, *rng.integers(3, 300, 4)]) for _ in "hw")
        pixels = rng.integers(0, 256, (height, width, 3)) * pick(rng, [1, 1, 255, 0]) % 510
        image = Image.fromarray(pixels.clip(0, 255).astype("u1"))
        image.info["dpi"] = 72, 72
        size = [max(1, int(n * pick(rng, [1, 0.5, 2, *rng.uniform(0, 2, 4)]))) for n in image.size]
        resample = pick(rng, [None, Image.BILINEAR, Image.BICUBIC, 2, 3, Image.LANCZOS])
        if (result := pillow.resize(Image, image, size, resample)) is not None:
            expected = image.resize(size, resample)
            assert result == expected and not result.readonly
            assert result.tobytes("raw", "RGBX") == expected.tobytes("raw", "RGBX")
            served.append(seed)

    check()
    assert len(served) > 120
