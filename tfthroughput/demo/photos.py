"""The demo's photos, and an ordinary augmenting generator that knows nothing of this package."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SIDE = 96
_FILTERS: Any = getattr(Image, "Resampling", Image)  # Pillow 9.0 has no such class.
_MARGIN = 16
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


class DemoError(Exception):
    """The demo cannot run on what it was given. The message says what to do."""


def make(folder: Path, count: int = 160) -> None:
    """Draws textured pictures of uneven size, in a folder for each shape."""
    rng = np.random.default_rng(0)
    for number in range(count):
        shape = ("ellipse", "rectangle")[number % 2]
        size = int(rng.integers(1120, 1440)), int(rng.integers(840, 1080))
        texture = Image.fromarray(rng.integers(0, 128, (60, 80, 3), np.uint8))
        image = texture.resize(size, _FILTERS.BILINEAR)
        left, top = rng.integers(80, 320, 2).tolist()
        colour = tuple(rng.integers(128, 256, 3).tolist())
        getattr(ImageDraw.Draw(image), shape)((left, top, left + 640, top + 480), fill=colour)
        (folder / shape).mkdir(exist_ok=True)
        image.save(folder / shape / f"{number:03}.jpg", quality=90)


def find(folder: Path) -> tuple[list[str], list[int]]:
    """Up to 512 readable images under `folder`, each labelled by the folder that it is in."""
    advice = "Pass a folder of JPEG files, or leave out --images to use generated ones."
    if not folder.is_dir():
        raise DemoError(f"There is no folder {str(folder)!r}. {advice}")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES and path.is_file() and not path.name.startswith(".")
    )
    if not paths:
        raise DemoError(f"The folder {str(folder)!r} has no images. {advice}")
    paths = paths[:: -(-len(paths) // 512)]
    for path in paths:
        try:
            with Image.open(path) as image:
                image.draft("L", (1, 1))  # Reads the whole file at a fraction of the cost.
                image.load()
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            message = f"{str(path)!r} cannot be read as an image ({error}). Remove or replace it."
            raise DemoError(message) from None
    folders = sorted({path.parent for path in paths})
    return list(map(str, paths)), [folders.index(path.parent) for path in paths]


def load_and_augment(path: str) -> np.ndarray:
    with Image.open(path) as file:
        image = file.convert("RGB")
    image = image.resize((SIDE + _MARGIN, SIDE + _MARGIN), _FILTERS.LANCZOS)
    left, top = np.random.randint(_MARGIN + 1, size=2)
    image = image.rotate(np.random.uniform(-20, 20)).crop((left, top, left + SIDE, top + SIDE))
    pixels = np.asarray(image, np.float32) * np.float32(np.random.uniform(0.8, 1.2) / 255)
    return pixels[:, ::-1] if np.random.rand() < 0.5 else pixels


def batches(
    paths: list[str], labels: list[int], batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    order = np.arange(len(paths))
    position = 0
    while True:
        images, targets = [], []
        for _ in range(batch_size):
            if position == 0:
                np.random.shuffle(order)
            images.append(load_and_augment(paths[order[position]]))
            targets.append(labels[order[position]])
            position = (position + 1) % len(paths)
        yield np.stack(images), np.array(targets)
