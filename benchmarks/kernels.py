"""CPU time of each library call that workers replace, against the library in the same run.

python benchmarks/kernels.py
"""

import time

import albumentations
import librosa
import matplotlib.colors
import numpy as np
import skimage.transform
from PIL import Image
from scipy import ndimage

from tfthroughput import _kernels
from tfthroughput._exec.worker_process import _keep_freed_memory


def calls():
    rng = np.random.default_rng(0)
    photo = Image.fromarray(rng.integers(0, 255, (90, 160, 3), np.uint8)).resize((1280, 720))
    pixels, volume = np.array(photo), rng.random((128, 128, 96), "f")
    colours, plane = pixels[:416, :416] / 255, pixels[:224, :224, 0].astype("f")
    hsv, masks = matplotlib.colors.rgb_to_hsv(colours), np.dstack([pixels, pixels]) > 100
    turn, points = [[0.9, 0.3], [-0.3, 0.9]], np.indices(plane.shape) + rng.random((2, 224, 224))
    normalize, square = albumentations.Normalize(), pixels[:256, :256].copy()
    return {
        "`rgb_to_hsv`, 416x416": lambda: matplotlib.colors.rgb_to_hsv(colours),
        "`hsv_to_rgb`, 416x416": lambda: matplotlib.colors.hsv_to_rgb(hsv),
        "Pillow's `resize`, 1280x720 to 416x234": lambda: photo.resize((416, 234)),
        "`affine_transform`, order 1, 224x224": lambda: ndimage.affine_transform(
            plane, turn, (-20, 40), order=1, mode="nearest"
        ),
        "`map_coordinates`, order 1, 224x224": lambda: ndimage.map_coordinates(
            plane, points, order=1
        ),
        "`rotate`, order 3, 128x128x96": lambda: ndimage.rotate(volume, 13, reshape=False),
        "`zoom`, order 1, 128x128x96 by 0.75": lambda: ndimage.zoom(volume, 0.75, order=1),
        "`zoom`, order 0, six 1280x720 masks by 0.4": lambda: ndimage.zoom(
            masks, (0.4, 0.4, 1), order=0
        ),
        "`gaussian_filter`, sigma 10, 224x224": lambda: ndimage.gaussian_filter(plane, 10),
        "scikit-image's `resize`, 1280x720 to 256x256": lambda: skimage.transform.resize(
            pixels, (256, 256)
        ),
        "albumentations's `Normalize`, 256x256": lambda: normalize(image=square)["image"],
        "librosa's `filters.mel`, 128 bands": lambda: librosa.filters.mel(sr=22050, n_fft=2048),
    }


def measured(call):
    """Returns the least of some timings, in milliseconds, and the result's bytes."""
    times = []
    for _ in range(9):
        start = time.thread_time()
        result = call()
        times.append(time.thread_time() - start)
    return 1000 * min(times), result.tobytes()


def main():
    _keep_freed_memory()
    every = calls()
    plain = {name: measured(call) for name, call in every.items()}
    _kernels.use(lambda name: None, at_once=True)
    print("| Call | Library, ms | In a worker, ms | Gain |\n|---|---|---|---|")
    for name, call in every.items():
        (before, expected), (after, found) = plain[name], measured(call)
        assert found == expected, name
        print(f"| {name} | {before:.1f} | {after:.2f} | {before / after:.1f}x |")


if __name__ == "__main__":
    main()
