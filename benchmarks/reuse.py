"""What `reuse=True` gains, beside plain iteration and other loaders, and what faster calls gain.

    python benchmarks/reuse.py epochs [--photos N] [--peers]    # --peers needs torch, grain, spdl
    python benchmarks/reuse.py calls                            # needs OpenCV, scikit-image, SciPy

Every figure is a ratio within one run. The photos are 1920x1080 JPEGs.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time

import numpy as np
import psutil
from PIL import Image

BATCH, SIDE, CROP, WORKERS = 16, 256, 224, 2


def make_photos(folder, count):
    paths = [os.path.join(folder, f"{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        pixels = np.random.default_rng(number).integers(0, 255, (108, 192, 3), np.uint8)
        Image.fromarray(pixels).resize((1920, 1080), Image.BILINEAR).save(path, quality=90)
    return paths


def load(path):
    image = Image.open(path).convert("RGB")
    pixels = np.asarray(image.resize((SIDE, SIDE)))
    top, left = np.random.randint(0, SIDE - CROP, 2)
    pixels = pixels[top : top + CROP, left : left + CROP]
    return np.ascontiguousarray(pixels[:, ::-1] if np.random.rand() < 0.5 else pixels)


def batches(paths):
    while True:
        order = np.random.permutation(len(paths))
        for start in range(0, len(paths), BATCH):
            yield np.stack([load(paths[i]) for i in order[start : start + BATCH]])


class Photos:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return load(self.paths[index])


def ours(paths, **options):
    from tfthroughput import Loader

    with Loader(batches(paths), workers=WORKERS, seed=1, **options) as loader:
        yield from loader


def torch_loader(paths):
    from torch.utils.data import DataLoader

    options = {"num_workers": WORKERS, "persistent_workers": True, "shuffle": True}
    loader = DataLoader(Photos(paths), BATCH, **options)
    while True:
        yield from loader


def grain_loader(paths):
    import grain

    samples = grain.MapDataset.source(Photos(paths)).shuffle(seed=1).repeat()
    yield from samples.to_iter_dataset(grain.ReadOptions(WORKERS, 2 * BATCH)).batch(BATCH)


def spdl_loader(paths):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(itertools.cycle(paths)).pipe(load, concurrency=WORKERS)
    pipeline = builder.aggregate(BATCH).pipe(np.stack).add_sink(2).build(num_threads=WORKERS + 1)
    with pipeline.auto_stop():
        yield from pipeline


def cpu_s():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def timed(stream, count, epochs):
    """The milliseconds a sample in each epoch, by the clock and in CPU time of all processes."""
    figures = []
    for _ in range(epochs):
        before = time.perf_counter(), cpu_s()
        for _ in range(count // BATCH):
            next(stream)
        after = time.perf_counter(), cpu_s()
        figures.append((np.array(after) - before) * 1000 / count)
    stream.close()
    return figures


def compare_epochs(count, with_peers, rounds):
    loaders = {
        "plain iteration": (batches, 2),
        "Loader": (ours, 2),
        "Loader, reuse=True": (lambda paths: ours(paths, reuse=True), 5),
    }
    if with_peers:
        peers = {"DataLoader": torch_loader, "Grain": grain_loader, "SPDL": spdl_loader}
        loaders |= {name: (make, 2) for name, make in peers.items()}
    runs = {name: [] for name in loaders}
    with tempfile.TemporaryDirectory() as folder:
        paths = make_photos(folder, count)
        for _, (name, (make, epochs)) in itertools.product(range(rounds), loaders.items()):
            runs[name].append(timed(make(paths), count, epochs))
    medians = {name: np.median(figures, axis=0) for name, figures in runs.items()}
    print(f"{'ms a sample: clock (CPU)':24}{'epoch 1':>16}{'epoch 2':>16}{'epochs 2 on':>16}")
    for name, epochs in medians.items():
        cells = (epochs[0], epochs[1], epochs[1:].mean(axis=0))
        print(f"{name:24}" + "".join(f"{f'{wall:.2f} ({cpu:.2f})':>16}" for wall, cpu in cells))
    reused = medians.pop("Loader, reuse=True")
    wall, cpu = reused[0] / medians["Loader"][0] - 1
    print(f"\nThe first epoch costs {wall:+.0%} ({cpu:+.0%} CPU) with reuse. From the second on:")
    for name, epochs in medians.items():
        wall, cpu = epochs[1] / reused[1:].mean(axis=0)
        print(f"  {wall:.1f}x {name} ({cpu:.1f}x in CPU time)")


def compare_calls():
    """The pairs that the finding `slow-call` names, as it spells them."""
    import cv2
    import skimage.transform
    from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
    from scipy import ndimage

    def drafted():
        image = Image.open(path)
        image.draft("RGB", (SIDE, SIDE))
        return image.resize((SIDE, SIDE))

    def warped():
        matrix = cv2.getRotationMatrix2D((207.5, 207.5), 20, 1)
        return cv2.warpAffine(small, matrix, (416, 416))

    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as folder:
        (path,) = make_photos(folder, 1)
        photo = np.asarray(Image.open(path))
        small = cv2.resize(photo, (416, 416))
        x = small.astype(np.float32) / 255
        pairs = {
            "matplotlib rgb_to_hsv and back, 416x416": (
                lambda: hsv_to_rgb(rgb_to_hsv(x)),
                lambda: cv2.cvtColor(cv2.cvtColor(x, cv2.COLOR_RGB2HSV), cv2.COLOR_HSV2RGB),
            ),
            "skimage resize, to 256x256": (
                lambda: skimage.transform.resize(photo, (SIDE, SIDE)),
                lambda: cv2.resize(photo, (SIDE, SIDE), interpolation=cv2.INTER_AREA),
            ),
            "scipy rotate, 416x416": (lambda: ndimage.rotate(small, 20, reshape=False), warped),
            "Pillow open and resize, to 256x256": (
                lambda: Image.open(path).resize((SIDE, SIDE)),
                drafted,
            ),
        }
        for name, functions in pairs.items():
            slow, quick = map(cpu_ms, functions)
            print(f"{name:42}{slow:7.1f} ms{quick:7.2f} ms{slow / quick:7.1f}x")


def cpu_ms(function):
    times = []
    for _ in range(9):
        start = time.process_time()
        function()
        times.append(1000 * (time.process_time() - start))
    return statistics.median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["epochs", "calls"])
    parser.add_argument("--photos", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args()
    if options.what == "calls":
        compare_calls()
    else:
        compare_epochs(options.photos // BATCH * BATCH, options.peers, options.rounds)
