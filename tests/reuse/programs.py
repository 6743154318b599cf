"""Composes random loaders, hostile ones among them, and runs each with and without reuse.

    python -m tests.reuse.programs FIRST_SEED COUNT [--workers]

Here every cut counts as worth making, the choice among them is random, and no hit is spot-checked,
so whatever the rules allow does get reused. With `--workers` the programs go through `Loader`
instead, with nothing changed, which covers the split loop too.
"""

# ruff: noqa: E501 - one fragment a line

import contextlib
import functools
import os
import random
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

from tests.reuse.helpers import frozen, hits, module_of, reusing, run_cell, seed, settle
from tfthroughput._reuse import recording, site
from tfthroughput._reuse.instrument import Instrumenter
from tfthroughput._util import files

COUNT, EPOCHS = 5, 5

PRELUDE = """
import contextlib, functools, itertools, pathlib
SCALE, LOG, TABLE, SETTINGS = 2.0, [], np.arange(48.0).reshape(6, 8), dict(gain=1.0, sizes=[3, 4])
calls = 0
RNG = np.random.default_rng(5)
TICKS = itertools.count()

def read(path):
    return np.load(path)

def read_open(path):
    with open(path, "rb") as file:
        return np.load(io.BytesIO(file.read()))

def read_or_zeros(path):
    try:
        return np.load(path.replace(".npy", ".extra.npy"))
    except OSError:
        return np.load(path)

def read_if_there(path):
    extra = pathlib.Path(path).with_suffix(".extra.npy")
    return np.load(extra) if extra.exists() else np.load(path)

def read_rarely_drawn(path):
    data = np.load(path)
    if path.endswith("3.npy"):
        data = np.roll(data, np.random.randint(8), 1)
    return data

def read_counted(path):
    global calls
    calls += 1
    return np.load(path)

def read_logged(path, log=LOG):
    log.append(1)
    return np.load(path)

def read_and_flip(path):
    data = np.load(path)
    flip = random.random() < 0.5
    data = np.tanh(data) * SCALE
    data[random.randrange(6)] = 0
    return data[:, ::-1] if flip else data

def scaled(x, by=None):
    return np.multiply(x, SETTINGS["gain"] if by is None else by) + SCALE

def in_place(x):
    np.add(x, 1, out=x)
    return x

def same(x):
    return np.atleast_2d(x)

def jitter(x, rng=RNG):
    return x + rng.random()

def rows(x):
    for row in x:
        yield np.cumsum(row)

def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return np.multiply(function(*args, **kwargs), 2)
    return wrapper

doubled = twice(scaled)
FILTERS = [np.sin, scaled]
partial = functools.partial(scaled, by=3.0)

class Base:
    power = 2
    def shape(self, x):
        return np.power(np.abs(x), self.power)

class Data(Base):
    def __init__(self, paths):
        self.paths, self.size, self.__offset, self.seen = list(paths), 4, 1.0, 0
        self.buffer, self.memo, self.rng = np.zeros((6, 8)), {}, random.Random(3)
    @property
    def width(self):
        return self.size + 1
    def __getitem__(self, i):
        return np.load(self.paths[i])
    def load(self, i):
        return np.sqrt(np.abs(read(self.paths[i]))) + self.__offset
    def shape(self, x):
        return super().shape(x) / self.width
    def note(self, x):
        self.seen += 1
        return np.negative(x)
    def remembered(self, i):
        if i not in self.memo:
            self.memo[i] = read(self.paths[i])
        return self.memo[i]
    def random(self):
        self.size = 9 - self.size
        return 0.5
    def shift(self):
        self.__offset += 1

def through(data, i):
    return np.exp2(data.load(i) / 9) * data.size
"""

READS = [
    *(f"x = {name}(path)" for name in ("read", "read_open", "read_or_zeros", "read_if_there", "np.load")),
    *(f"x = {name}(path)" for name in ("read_rarely_drawn", "read_counted", "read_logged", "read_and_flip")),
    "x = data[i]",
    "x = data.load(i)",
    "x = through(data, i)",
    "x = data.remembered(i)",
    "x = scaled(np.load(data.paths[i]))",
    "x = jitter(np.tanh(np.load(path)))",
    "x = np.sin(TABLE) + i",
    "with open(path, 'rb') as file:\n    x = np.load(file)",
    "with open(path, 'rb') as file:\n    x = np.load(file)\n    x = np.tanh(x) + random.random()",
    "with open(path, 'rb') as file:\n    x = np.load(file)\n    x = x + random.random() + file.tell()",
    "with Image.open(path[:-3] + 'png') as image:\n    image.thumbnail((8, 6))\n    x = np.array(image, float)\n    x = x + random.random() + image.width",
    "with Image.open(path[:-3] + 'png') as image:\n    image = image.resize((8, 6))\n    x = np.array(image.rotate(random.randrange(3) * 180), float)",
    "x = np.mean([np.load(p) for p in data.paths[i : i + 2]], 0)",
    "x = sum(read(p) for p in (path, data.paths[0]))",
    "x = np.add(*map(np.load, [path, data.paths[1]]))",
    "image = Image.open(path[:-3] + 'png')\nimage = image.resize((8, 6))\nx = np.array(image, float)",
    "try:\n    x = np.load(path.replace('.npy', '.extra.npy'))\nexcept OSError:\n    x = read(path)",
]  # fmt: skip

WORK = [
    "x = np.tanh(x)",
    "x = scaled(x)",
    "x = scaled(x, by=k)",
    "x = doubled(x)",
    "x = partial(x)",
    "x = FILTERS[i % 2](x)",
    "x = data.shape(np.tanh(x))",
    "x = data.note(x)",
    "x = in_place(x)",
    "x = same(x)",
    "x = jitter(x)",
    "x = np.flip(x, 1)",
    "x = np.asfortranarray(x)",
    "x = np.vstack(list(rows(x)))",
    "x = np.apply_along_axis(lambda row: row * data.size, 1, x)",
    "x = np.apply_along_axis(lambda row: row + next(TICKS), 1, x)",
    "x = x + np.fromiter(iter(RNG.random, 2), float, 1)",
    "x += 1",
    "x[0] = np.cos(x[1])",
    "x[random.randrange(6)] = 0",
    "x *= np.random.uniform(0.5, 1)",
    "x = np.hypot(x, y)",
    "x = np.hypot(x, TABLE[i])",
    "x = np.hypot(x, next(TICKS))",
    "x = np.hypot(x, epoch // 3)",
    "x = np.hypot(x, SETTINGS['sizes'][i % 2])",
    "x = np.hypot(x, getattr(data, 'size'))",
    "x = np.hypot(x, float(os.environ['REUSE_TEST']))",
    "x, y = np.sin(y), x",
    "y = x",
    "y = np.ravel(x)[:8]",
    "y = same(TABLE)",
    "y = np.transpose(data.buffer).T",
    "y = np.exp2(np.tanh(x))",
    "y += 1",
    "y = np.cos(y); del x; x = np.tile(y, (6, 1))[:6]",
    "np.copyto(data.buffer, x)",
    "np.sin(x, out=data.buffer)",
    "TABLE[i] = np.tanh(x[0])",
    "k = random.random()",
    "k = int(np.random.randint(2))",
    "k = data.rng.choice([1, 2])",
    "k = np.ptp(x) if i % 2 else k",
    "k = float(np.std(x)) + random.random()",
    "random_state = data\nx = np.tanh(x)\nk = random_state.random()\nx = np.hypot(x, data.size)",
    "if i % 2:\n    y = np.cbrt(x)",
    "if i == 2:\n    x = x + data.rng.random()",
    "if np.median(x) > 0.2:\n    continue",
    "if random.random() < 0.3:\n    x = np.flipud(x)",
    "for step in range(2):\n    x = np.arctan(x) + step",
    "for row in x:\n    if np.median(row) > 0:\n        break\n    k = np.ptp(row)",
    "with contextlib.suppress(IndexError):\n    y = np.cos(x)\n    y = np.take(x, [9 * (i + 2)])\n    y = np.sin(x)",
    "try:\n    y = np.cos(x)\n    k = random.randrange(i % 3)\n    y = np.sin(x)\nexcept ValueError:\n    out.append(y + 0)",
    "try:\n    k = np.take(x, 12 * i)\nfinally:\n    y = np.sin(x)" ,
    "parts = [np.sin(x), x]\nparts.append(parts[0])\nparts[2] += random.random()\nx = parts[0]",
    "late = lambda: y\ny = np.cos(x)\nx = x + random.random()\nx = x + late()",
    "out.append(np.sinh(np.tanh(x)))",
    "LOG.append(np.size(x))",
    "np.random.seed(i)",
    "k = (k + 1) % len(data.paths)",
    "k += 1",
    "out.append(i)",
    "SETTINGS['sizes'][0] = epoch",
    "SETTINGS['sizes'].append(i)\nx = np.hypot(x, SETTINGS['sizes'][-1])",
    "TABLE[i, 0] = epoch",
    "alias = TABLE.T\nx = np.tanh(x)\nalias[0] = epoch % 2\nx = np.hypot(x, TABLE[i])",
    "alias = TABLE\nx = np.tanh(x)\nalias += epoch % 2\nx = np.hypot(x, TABLE[i])",
    "if epoch == 3 and i == 1:\n    break",
    "if epoch == 4 and np.median(x) > 0.1:\n    return",
    "yield np.cbrt(x)",
]  # fmt: skip

LOOP = """
def source(data):
    y, k = np.ones(8), 1
    for epoch in range({epochs}):
        {shuffle}
        for i, path in enumerate(data.paths):
            out = []
{body}
            yield {result}, calls, len(LOG), data.seen, TABLE.sum(), data.buffer.sum(), random.random()
        between(data, epoch)

def between(data, epoch):
    global SCALE
    if epoch == 2:
        {change}
"""
CHANGES = [
    "pass",
    "SCALE = 3.0",
    "SETTINGS['gain'] = 4.0",
    "SETTINGS['sizes'].reverse()",
    "TABLE[:] = TABLE[::-1] + 1",
    "data.size = 2",
    "data.shift()",
    "Base.power = 3",
    "FILTERS.reverse()",
    "partial.keywords['by'] = 5.0",
    "scaled.__defaults__ = (7.0,)",
    "os.environ['REUSE_TEST'] = '2'",
    "np.save(data.paths[1], np.load(data.paths[1]) + 1)",
    "np.save(data.paths[2].replace('.npy', '.extra.npy'), np.ones((6, 8)))",
    "Image.new('L', (16, 12), 9).save(data.paths[3][:-3] + 'png')",
    "os.replace(data.paths[0], data.paths[0] + '~'); os.replace(data.paths[1], data.paths[0]); os.replace(data.paths[0] + '~', data.paths[1])",
]


def compose(number, is_slow=False):
    rng = random.Random(number)
    parts = [rng.choice(READS), *rng.choices(WORK + READS[:4], k=rng.randint(1, 6))]
    if is_slow:  # Workers reuse only what really takes time.
        parts.insert(rng.randint(1, len(parts)), "x = slow(np.copy(x))")
        parts.insert(1, "x = slow(x)")
    return LOOP.format(
        epochs=EPOCHS,
        shuffle=rng.choice(["pass", "random.shuffle(data.paths)"]),
        body=textwrap.indent("\n".join(parts), " " * 12),
        result=rng.choice(["x", "x, k", "x, y, k", "x, y, k, *out"]),
        change="; ".join(rng.sample(CHANGES, 3)),
    )


def module_with(loop):
    module = module_of(PRELUDE)
    run_cell(module, loop)
    return module


@functools.lru_cache(maxsize=1)
def instrumenter_for(batch):
    """Programs in a row share one, which then reads the prelude only once."""
    return Instrumenter()


def make_files(folder):
    from PIL import Image

    paths = [str(Path(folder, f"{number}.npy")) for number in range(COUNT)]
    for old in Path(folder).iterdir():
        old.unlink()
    for number, path in enumerate(paths):
        rng = np.random.default_rng(number)
        np.save(path, rng.normal(size=(6, 8)))
        Image.fromarray(rng.integers(0, 255, (12, 16), np.uint8)).save(path[:-3] + "png")
    os.environ["REUSE_TEST"] = "1"
    return paths


def collect(items):
    results = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results.extend(map(frozen, items))
    except Exception as error:
        results.append(type(error))
    return results


@contextlib.contextmanager
def eager(number):
    """Has every cut seem worth making, and takes away the spot checks."""
    rng = random.Random(number)
    with (
        mock.patch.object(recording, "gain_of", lambda *_: 1 + rng.random()),
        mock.patch.object(recording, "LEAST_GAIN_S", 0.0),
        mock.patch.object(recording, "_LEAST_OWN_S", rng.choice([-1.0, 1.0])),
        mock.patch.object(site.Site, "wants_check", lambda _: False),
        mock.patch.object(files, "TICK_NS", 0),
    ):
        yield


def loaded(number, folder, reuse):
    """The program's elements from a `Loader`, and the number of hits."""
    from tfthroughput import Loader

    module = module_with(compose(number, is_slow=True))
    data = module.Data(make_files(folder))
    settle()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            loader = Loader(module.source(data), workers=2, seed=number, reuse=reuse)
        except Exception as error:
            return [type(error)], 0
    with loader:
        if loader._epochs.pipeline.runner.is_in_process:  # There, nothing is seeded or reused.
            return [], 0
        elements = collect(np.ravel(part).tobytes() for element in loader for part in element)
        return elements, hits(loader._epochs.pipeline.reuse) if reuse else 0


def compare_in_workers(number, folder):
    (plain, _), (reused, found) = loaded(number, folder, False), loaded(number, folder, True)
    return plain == reused, found


def compare(number, folder):
    """Returns whether the program gave the same with reuse as without, and the number of hits."""
    module = module_with(compose(number))
    seed(number)
    plain = collect(module.source(module.Data(make_files(folder))))
    module = module_with(compose(number))
    data = module.Data(make_files(folder))
    shared = instrumenter_for(number // 100)
    with eager(number), reusing(module.source, data, instrumenter=shared) as session:
        seed(number)
        return collect(module.source(data)) == plain, hits(session)


def main(first, count, compare):
    wrong, total, reused = [], 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for number in range(first, first + count):
            is_same, found = compare(number, folder)
            total, reused = total + found, reused + bool(found)
            if not is_same:
                wrong.append(number)
                print(f"Program {number} differs:{compose(number)}", flush=True)
    print(f"{count} programs, {reused} with hits, {total} hits, {len(wrong)} wrong", *wrong)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), compare_in_workers if sys.argv[3:] else compare))
