"""The gains that `try_settings` predicts, against those of whole runs of `fit`.

For each model, the row that is checked is fixed beforehand. A new model is built with that setting,
and its epochs alternate with those of the plain model.

    python benchmarks/try_settings.py [NAME ...] [--gpu] [--budget 60] [--pairs 9]
"""

import argparse
import ast
import gc
import statistics
import sys
import time

import numpy as np
from monitor_workloads import keras

import tfthroughput

layers = keras.layers
LIMIT, BATCH_SIZE = 0.2, 32


def dense(width, depth):
    return [layers.Dense(width, "relu") for _ in range(depth)]


def convolutions(kind, filters, depth=2):
    return [kind(filters, 3, activation="relu") for _ in range(depth)]


# Name: a sample's shape, the layers, the steps in an epoch, whether it is a dataset, and the row.
MODELS = {
    "tiny": ((16,), lambda: dense(16, 1), 1024, False, "steps_per_execution"),
    "deep": ((32,), lambda: dense(16, 12), 256, False, "steps_per_execution"),
    "tiny_dataset": ((16,), lambda: dense(32, 2), 1024, True, "steps_per_execution"),
    "deep_xla": ((32,), lambda: dense(16, 12), 256, True, "jit_compile"),
    "wide": ((512,), lambda: dense(1024, 2), 48, False, "batch_size=128"),
    "wide_bfloat16": ((512,), lambda: dense(1024, 2), 48, True, "mixed_bfloat16"),
    "conv2d": ((20, 20, 3), lambda: convolutions(layers.Conv2D, 16), 96, True, "jit_compile"),
    "conv1d": ((64, 8), lambda: convolutions(layers.Conv1D, 16), 192, False, "batch_size=64"),
    "rnn": ((16, 8), lambda: [layers.SimpleRNN(32)], 128, False, "batch_size=128"),
    "embedding": ((16,), lambda: [layers.Embedding(20_000, 32)], 96, True, "jit_compile"),
}
# For a GPU, on any backend: every row that is one setting is checked.
GPU_MODELS = {
    "gpu_small": ((128,), lambda: dense(256, 4), 128, False, ""),
    "gpu_conv2d": ((96, 96, 3), lambda: convolutions(layers.Conv2D, 256, 6), 32, False, ""),
    "gpu_wide": ((512, 32), lambda: dense(2048, 4), 32, False, ""),
}


def build(shape, hidden, **options):
    model = keras.Sequential([keras.Input(shape), *hidden(), layers.Flatten(), layers.Dense(1)])
    model.compile("adam", "mse", **options)
    return model


def epoch_s(model, data):
    marks = []

    def mark(_, logs=None):
        float((logs or {}).get("loss", 0))  # Waits for the device.
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    gc.collect()  # Or what earlier models have left is collected during the epoch.
    model.fit(**data, epochs=2, callbacks=[clock], verbose=0)
    return marks[3] - marks[2]  # The first epoch starts `fit` up.


def check(name, budget_s, pairs):
    """Yields whether each of the model's rows is within the limit."""
    shape, hidden, steps, is_dataset, setting = (MODELS | GPU_MODELS)[name]
    x = np.random.default_rng(0).random((steps * BATCH_SIZE, *shape), "float32")
    y = np.ones((len(x), 1), "float32")

    def data(size):
        if is_dataset:
            import tensorflow as tf

            return {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(size)}
        return {"x": x, "y": y, "batch_size": size}

    plain = build(shape, hidden)
    given = data(BATCH_SIZE)["x"] if is_dataset else (x, y)
    table = tfthroughput.try_settings(plain, given, budget_s=budget_s, verbose=0)
    for row in table.rows[1:]:
        if not row.setting.startswith(setting) or row.setting == "the gains together":
            continue
        if row.gain is None:
            print(f"{name:14} {row.setting:24} {row.note}")
            yield False
            continue
        option, _, value = row.setting.partition("=")
        options = {option: ast.literal_eval(value)} if value else {}
        size = options.pop("batch_size", BATCH_SIZE)
        keras.mixed_precision.set_global_policy("float32" if value else option)
        changed = build(shape, hidden, **options)
        keras.mixed_precision.set_global_policy("float32")
        real = statistics.median(
            epoch_s(plain, data(BATCH_SIZE)) / epoch_s(changed, data(size)) for _ in range(pairs)
        )
        error = row.gain / real - 1
        figures = f"predicted {row.gain:5.2f}x, real {real:5.2f}x, {error:+.0%}"
        print(f"{name:14} {row.setting:24} {figures}", flush=True)
        yield abs(error) <= LIMIT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS | GPU_MODELS))
    parser.add_argument("--gpu", action="store_true", help="the models for a GPU")
    parser.add_argument("--budget", type=float, default=60, help="seconds for each model")
    parser.add_argument("--pairs", type=int, default=9, help="of real epochs for each row")
    given = parser.parse_args()
    names = given.names or (GPU_MODELS if given.gpu else MODELS)
    results = [result for name in names for result in check(name, given.budget, given.pairs)]
    print(f"{sum(results)} of {len(results)} are within {LIMIT:.0%}")
    sys.exit(not all(results))
