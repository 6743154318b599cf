"""The data that the loader benchmarks load. This module imports no framework.

Each workload is a function from an index to an element, which every loader can use.
"""

import glob
import os
import tempfile
import time

import numpy as np

from tfthroughput.demo import photos

PHOTOS = os.path.join(tempfile.gettempdir(), "tfthroughput-benchmark-photos")


def photo_paths():
    if not glob.glob(f"{PHOTOS}/*/095.jpg"):
        from pathlib import Path

        os.makedirs(PHOTOS, exist_ok=True)
        photos.make(Path(PHOTOS))
    return sorted(glob.glob(f"{PHOTOS}/*/*.jpg"))


def large(index):
    """A new 25 MB batch."""
    return np.full((32, 256, 256, 3), index, np.float32)


def python(index):
    """About 40 ms of pure Python."""
    total = 0
    for number in range(700_000):
        total += number * number % 7
    return np.full((32, 8), total + index, np.float32)


def jpeg(index):
    """Decodes and augments four photos."""
    names = (f"{('ellipse', 'rectangle')[n % 2]}/{n % 96:03}.jpg" for n in range(index, index + 4))
    return np.stack([photos.load_and_augment(f"{PHOTOS}/{name}") for name in names])


def io(index):
    """40 ms of waiting."""
    time.sleep(0.04)
    return np.full((32, 8), index, np.float32)


def samples(index):
    """One 4 KB sample; the loader batches them by 32."""
    return np.full(1024, index, np.float32)


def fast(index):
    """A small batch that costs nothing."""
    return np.full((32, 8), index, np.float32)


def generator(load):
    index = 0
    while True:
        yield load(index)
        index += 1


class Indexed:
    def __init__(self, load, length=1_000_000):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)
