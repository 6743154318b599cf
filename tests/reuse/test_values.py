import pathlib

import numpy as np
import pytest
from PIL import Image

from tests.reuse.helpers import frozen
from tfthroughput._reuse.values import Encoder, Unstorable, decode

GRID = np.arange(24.0).reshape(2, 3, 4)
KEPT = [
    [None, True, 10**30, -0.0, float("inf"), float("nan"), "é\udc80\ud83d\ude00", b"\0", ()],
    {"a": (1, [2]), 3: pathlib.Path("a b"), (1, 2): {}},
    [np.float16(1.5), np.bool_(True), np.str_("ab"), np.datetime64("2020-01-01"), np.array(3)],
    GRID.T,
    GRID[::-1, 1:, ::2],
    GRID.astype(">i2"),
    np.broadcast_to(np.arange(3), (4, 3)),
    np.frombuffer(b"abcd", np.uint8),
    *(Image.effect_noise((9, 5), 50).convert(mode) for mode in ("1", "L", "P", "RGB", "RGBA", "F")),
]


@pytest.mark.parametrize("value", KEPT, ids=lambda value: type(value).__name__)
def test_a_restored_value_cannot_be_told_from_the_original(value):
    assert frozen(decode(Encoder(value).tobytes())) == frozen(value)


def test_an_object_that_stood_in_two_places_still_does():
    items = [GRID]
    first, second, array = decode(Encoder((items, items, GRID)).tobytes())
    assert first is second and first[0] is array


@pytest.mark.parametrize(
    ("value", "inputs"),
    [
        ((GRID, GRID[0]), []),
        (GRID[0], [GRID]),
        (KEPT[1], [KEPT[1]]),
        (np.array([{}]), []),
        (np.ma.array([1]), []),
        (np.frombuffer(bytearray(8)), []),
        (Image.fromarray(np.zeros((2, 2), np.uint8)), []),
        ({1}, []),
        (iter([]), []),
    ],
)
def test_what_cannot_be_restored_exactly_is_refused(value, inputs):
    with pytest.raises(Unstorable):
        Encoder(value, inputs)
