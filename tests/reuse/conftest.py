import numpy as np
import pytest
from PIL import Image

from tests.reuse.helpers import settle


@pytest.fixture
def photos(tmp_path):
    paths = [str(tmp_path / f"photo {number}.png") for number in range(6)]
    for number, path in enumerate(paths):
        pixels = np.random.default_rng(number).integers(0, 255, (60, 80, 3), np.uint8)
        Image.fromarray(pixels).save(path)
    settle()
    return paths
