"""A sample is the row `[id, noise, pid]`. With no framework here, workers start fast."""

import itertools
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from tfthroughput._core.elements import Block

ROOT = Path(__file__).parents[2]


def load(sample, augment=False):
    time.sleep(0.004)
    noise = np.random.rand(1 + sample % 3).sum() + random.random() if augment else 0.0
    return np.array([sample, noise, os.getpid()])


def load_all(samples, augment=False):
    return np.stack([load(sample, augment) for sample in samples])


def counting(count=None, width=3):
    for number in itertools.count() if count is None else range(count):
        yield np.resize(load(number), (1, width)), np.array([number])


def refilling(size):
    raw = np.zeros(size + 8)
    buffer = raw[-raw.ctypes.data % 64 // 8 :][:size]
    for number in range(8):
        buffer[:] = number
        yield buffer


def take(batches, count=None):
    """The first array of each batch, copied."""
    return [np.array(Block.of(b).leaves[0][0]) for b in itertools.islice(batches, count)]


def ids(rows):
    return [int(sample) for batch in rows for sample in batch[:, 0]]


def draws(rows):
    return [noise for batch in rows for noise in batch[:, 1]]


def pids(rows):
    return {int(pid) for batch in rows for pid in batch[:, 2]}


def without_pids(rows):
    return [batch[:, :2].tolist() for batch in rows]


def tiny_model(width=3):
    import keras

    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    return model


def steps_by_epoch(model, data, **options):
    import keras

    steps = []
    counter = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_, **__: steps.append(0),
        on_train_batch_end=lambda *_, **__: steps.append(steps.pop() + 1),
    )
    model.fit(
        data,
        callbacks=[counter, *options.pop("callbacks", [])],
        verbose=0,
        shuffle=False,
        **options,
    )
    return steps


def script(folder, text, **environment):
    """Starts `text` as a script with no `__main__` guard."""
    path = Path(folder) / "train.py"
    path.write_text(textwrap.dedent(text))
    return subprocess.Popen(
        [sys.executable, path],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process, code=0):
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output
