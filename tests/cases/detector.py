"""An augmenting generator, in a module of its own so that workers need not import Keras."""

import numpy as np
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image


def detector_batches(paths, batch_size):
    position = 0
    while True:
        images = []
        for _ in range(batch_size):
            if position == 0:
                np.random.shuffle(paths)
            pixels = np.asarray(Image.open(paths[position])) / 255.0
            shades = rgb_to_hsv(pixels)
            shades[..., 2] *= np.random.uniform(0.7, 1.0)
            images.append(hsv_to_rgb(shades))
            position = (position + 1) % len(paths)
        yield np.array(images, "float32"), np.zeros((batch_size, 1), "float32")
