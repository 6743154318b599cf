"""How often the report names a planted cause, and whether it ever faults a healthy run.

A planted run is right if its verdict, its finding and its first hot line are those expected. A
healthy run is right if it is told that nothing is wrong. Models and most loaders sleep.

    python benchmarks/monitor_planted.py [NAME ...]
"""

import hashlib
import itertools
import sys
import tempfile
import time
import zlib
from typing import NamedTuple

import monitor_workloads as w
import numpy as np
import tensorflow as tf
from monitor_workloads import keras

from tfthroughput import ThroughputMonitor, to_tf_dataset, watch

MODEL = w.sleeping_model(0.02)
NOISE = np.random.default_rng(0).bytes(2_000_000)
ARRAYS = {"x": np.ones((32 * 14 + 7, 8), "float32"), "y": np.ones((32 * 14 + 7, 1), "float32")}


class Expect(NamedTuple):
    verdict: str | None = None
    finding: str | None = None
    line: str | None = None


def fit(x, steps=None, model=MODEL, callbacks=(), verbose=0, **options):
    monitor = ThroughputMonitor(verbose=0)
    model.fit(x, steps_per_epoch=steps, callbacks=[*callbacks, monitor], verbose=verbose, **options)
    return monitor.report


def other(method, data):
    monitor = ThroughputMonitor(verbose=0)
    getattr(MODEL, method)(data, callbacks=[monitor], verbose=0)
    return monitor.report


def loop(source, steps):
    for _ in zip(range(steps), watched := watch(source, verbose=0), strict=False):
        time.sleep(0.02)
    return watched.report


def storage(seconds):
    while True:
        time.sleep(seconds)  # The disk.
        yield np.ones((32, 8), "float32"), np.ones((32, 1), "float32")


def compressing():
    while True:
        hashlib.md5(NOISE).digest()
        zlib.compress(NOISE)
        yield w.X, w.Y


def now_and_then():
    for step in itertools.count():
        if step % 10 == 9:
            time.sleep(0.4)  # The next file.
        yield w.X, w.Y


def leaking(kept):
    while True:
        kept.append(np.ones(6 * 2**20, "uint8"))
        yield w.X, w.Y


def slowing():
    for step in itertools.count():
        time.sleep(0.025 + 0.001 * step)
        yield w.X, w.Y


def sequences(lengths):
    for length in lengths:
        yield np.ones((4, length, 2), "float32"), np.ones((4, 1), "float32")


def pooling(**options):
    layers = [keras.layers.GlobalAveragePooling1D()] + [w.Sleep(0.02)] * (not options)
    return w.model_of(*layers, shape=(None, 2), **options)


def hook(name, seconds, every=1):
    def nap(number, logs):
        time.sleep(seconds * (number % every == every - 1))

    return [keras.callbacks.LambdaCallback(**{name: nap})]


def unprefetched():
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    signature = (tf.TensorSpec((32, 8)), tf.TensorSpec((32, 1)))
    data = tf.data.Dataset.from_generator(lambda: w.generator(0.02), output_signature=signature)
    return data.with_options(options)


def native(size):
    def load(x, y):
        image = tf.image.resize(tf.random.uniform((size, size, 3)), (8, 8), antialias=True)
        return x + tf.reduce_mean(image), y

    return tf.data.Dataset.from_tensors((w.X, w.Y)).repeat().map(load)


def usual_callbacks():
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [
            keras.callbacks.CSVLogger(f"{folder}/log.csv"),
            keras.callbacks.ModelCheckpoint(f"{folder}/m.weights.h5", save_weights_only=True),
            keras.callbacks.TensorBoard(folder, write_graph=False),
        ]
        return fit(w.generator(0), 40, callbacks=callbacks, epochs=2)


def starved(line=None):
    return Expect("input-bound", line=line)


SLOW_CALLBACK = Expect("callback-bound", "slow-callback")
PLANTED = {
    "slow storage": (lambda: fit(w.generator(0.06), 15), starved("work(")),
    "mildly slow storage": (lambda: fit(w.generator(0.036), 30), starved("work(")),
    "slow decoding": (lambda: fit(compressing(), 20), starved("zlib.compress")),
    "pure Python": (lambda: fit(w.generator(0.05, w.spin), 30), starved("sum(range")),
    "a stall per file": (lambda: fit(now_and_then(), 40), starved("The next file")),
    "PyDataset": (lambda: fit(w.Indexed(0.06, 15)), starved("self.work")),
    "PyDataset, threads": (lambda: fit(w.Indexed(0.12, 24, workers=2)), starved("self.work")),
    "Python in a map": (lambda: fit(w.dataset(0.06), 15), starved("time.sleep")),
    "native tf.data": (lambda: fit(native(3000), 12), starved()),
    "too few workers": (
        lambda: fit(to_tf_dataset(storage(0.06), workers=1), 40),
        starved("The disk"),
    ),
    "grouped steps": (
        lambda: fit(w.generator(0.05), 24, w.sleeping_model(0.02, steps_per_execution=4)),
        starved("work("),
    ),
    "XLA": (lambda: fit(w.generator(0.05), 15, w.model_of(jit_compile=True)), starved("work(")),
    "evaluate": (lambda: other("evaluate", w.Indexed(0.06, 15)), starved("self.work")),
    "predict": (lambda: other("predict", w.Indexed(0.06, 15)), starved("self.work")),
    "own loop": (
        lambda: loop(w.generator(0.03), 20),
        Expect("input-bound", "no-prefetch", "work("),
    ),
    "no prefetch": (lambda: fit(unprefetched(), 20), Expect("input-bound", "no-prefetch")),
    "slow callback": (
        lambda: fit(w.generator(0), 15, callbacks=hook("on_train_batch_end", 0.03)),
        SLOW_CALLBACK,
    ),
    "periodic callback": (
        lambda: fit(w.generator(0), 30, callbacks=hook("on_train_batch_end", 0.3, every=10)),
        SLOW_CALLBACK,
    ),
    "epoch callback": (
        lambda: fit(w.generator(0), 10, callbacks=hook("on_epoch_end", 0.4), epochs=2),
        SLOW_CALLBACK,
    ),
    "large validation set": (
        lambda: fit(w.generator(0), 10, validation_data=w.Indexed(0, 40)),
        Expect("validation-bound"),
    ),
    "slow validation data": (
        lambda: fit(w.generator(0), 10, validation_data=w.Indexed(0.15, 8)),
        Expect("validation-bound", line="self.work"),
    ),
    "eager": (
        lambda: fit(w.generator(0), 10, w.model_of(run_eagerly=True)),
        Expect(finding="eager-mode"),
    ),
    "retracing": (
        lambda: fit(sequences(range(3, 15)), model=pooling(jit_compile=True)),
        Expect("overhead-bound", "retracing"),
    ),
    "small steps": (
        lambda: fit(w.generator(0), 300, w.model_of()),
        Expect("overhead-bound", "small-steps"),
    ),
    "spent generator": (
        lambda: fit((batch for batch in [(w.X, w.Y)] * 10), epochs=2),
        Expect(finding="short-epoch"),
    ),
    "leak": (lambda: fit(leaking([]), 30, epochs=2), Expect(finding="host-memory-growing")),
    "slowing down": (lambda: fit(slowing(), 50), Expect(finding="slowing-down")),
}
HEALTHY = {
    "arrays": lambda: fit(**ARRAYS, epochs=3),
    "generator": lambda: fit(w.generator(0), 50),
    "storage that keeps up": lambda: fit(w.generator(0.014), 50),
    "PyDataset that keeps up": lambda: fit(w.Indexed(0.01, 25), epochs=2),
    "threads that keep up": lambda: fit(w.Indexed(0.04, 80, workers=4)),
    "tf.data that keeps up": lambda: fit(w.dataset(0.012), 50),
    "converted": lambda: fit(to_tf_dataset(storage(0.04), workers=4), 80),
    "some validation": lambda: fit(**ARRAYS, epochs=2, validation_split=0.2),
    "the usual callbacks": usual_callbacks,
    "grouped, fed": lambda: fit(
        w.generator(0.01), 48, w.sleeping_model(0.02, steps_per_execution=4)
    ),
    "XLA, fed": lambda: fit(w.generator(0), 50, w.dense_model(jit_compile=True)),
    "shapes that vary": lambda: fit(sequences(range(3, 50)), model=pooling()),
    "own loop, fed": lambda: loop(w.dataset(0.01), 50),
}


def is_right(report, expect):
    found = [finding["code"] for finding in report.findings if finding["severity"] == "problem"]
    line = report.hot_lines[0]["source"] if report.hot_lines else ""
    return (
        expect.verdict in (None, report.verdict)
        and found == ([expect.finding] if expect.finding else [])
        and (expect.line or "") in line
    )


def main(names):
    print(w.LABEL)
    cases = PLANTED | {name: (run, None) for name, run in HEALTHY.items()}
    results = {True: [], False: []}
    for name in names or cases:
        run, expect = cases[name]
        report = run()
        right = is_right(report, expect) if expect else "Nothing is wrong" in report.summary
        results[bool(expect)].append(right)
        print(f"{'right' if right else 'WRONG'}  {name:24} {report.verdict}", flush=True)
        if not right:
            print(report)
    planted, healthy = results[True], results[False]
    print(f"Planted causes named: {sum(planted)} of {len(planted)}.")
    print(f"False alarms: {len(healthy) - sum(healthy)} in {len(healthy)} healthy runs.")
    return sum(planted) < 0.95 * len(planted) or not all(healthy)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
