"""Native `tf.data` pipelines with one planted fault each, and healthy ones.

    python benchmarks/monitor_pipelines.py [NAME ...]

A planted run is right if the limiting stage and the finding are those expected. A healthy run is
right if it has no problem. The model sleeps, and so does slow storage.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path

import monitor_workloads as w
import numpy as np
import tensorflow as tf
from PIL import Image

from tfthroughput import ThroughputMonitor

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
FOLDER = tempfile.TemporaryDirectory()
plain = tf.autograph.experimental.do_not_convert


@functools.cache
def photos():
    folder = Path(FOLDER.name, "photos", "class")
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for n in range(96):
        Image.fromarray(rng.integers(0, 255, (600, 800, 3), "uint8")).save(folder / f"{n}.jpg")
    return sorted(map(str, folder.iterdir()))


@functools.cache
def records(compression=None):
    rng, paths = np.random.default_rng(0), []
    for n in range(8):
        paths.append(f"{FOLDER.name}/{n}-{compression}.tfrecord")
        with tf.io.TFRecordWriter(paths[-1], compression) as writer:
            for _ in range(30):
                writer.write(rng.integers(0, 4, 400_000, "uint8").tobytes())
    return paths


def decode(path):
    image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (64, 64))
    return image[0, :8, 0] / 255


def augment(x):
    return x + 0 * tf.sort(tf.random.uniform([60_000]))[0]


def scale(x):
    return tf.fill([8], tf.cast(x, "float32") / 1e4)


def labelled(x):
    return x, x[..., :1]


def from_record(record):
    return tf.cast(tf.io.decode_raw(tf.strings.substr(record, 0, 8), "uint8"), "float32")[:8]


def pure_python(x):
    return np.float32(x + 0 * sum(n * n for n in range(100_000)))


def fetch(x):
    time.sleep(0.008)
    return x


def calling(function):
    def python(x):
        return tf.ensure_shape(tf.numpy_function(function, [x], x.dtype), x.shape)

    return python


def samples():
    for n in range(10**6):
        yield pure_python(np.full(8, n / 1e6))


def slow_file(n):
    return numbers(30).map(calling(fetch))


def numbers(count=10**6):
    return Dataset.range(count).map(scale)


def files():
    return Dataset.from_tensor_slices(photos())


def batched(data, size=8):
    return data.batch(size).map(labelled)


def directory():
    data = w.keras.utils.image_dataset_from_directory(
        Path(photos()[0]).parents[1], batch_size=8, image_size=(32, 32), verbose=False
    )
    return data.map(plain(lambda images, _: labelled(images[:, 0, :8, 0] / 255)))


def unprefetched():
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return (
        numbers().batch(8).map(plain(lambda x: labelled(calling(fetch)(x)))).with_options(options)
    )


def generated():
    return Dataset.from_generator(samples, output_signature=tf.TensorSpec([8]))


# Name: the pipeline, how to train on it, the start of the limiting stage's name, and the finding.
STEPS, EPOCHS = {"steps_per_epoch": 40}, {"epochs": 3}
PLANTED = {
    "serial map": (lambda: batched(numbers().map(augment)), STEPS, "map(augment", "serial-map"),
    "waiting in a map": (
        lambda: batched(numbers().map(calling(fetch))),
        STEPS,
        "map(python",
        "serial-map",
    ),
    "numpy_function": (
        lambda: batched(numbers().map(calling(pure_python), 4)),
        STEPS,
        "map(python",
        "python-in-pipeline",
    ),
    "py_function": (
        lambda: batched(
            numbers().map(
                plain(lambda x: tf.reshape(tf.py_function(pure_python, [x], x.dtype), [8]))
            )
        ),
        STEPS,
        "map(lambda",
        "python-in-pipeline",
    ),
    "from_generator": (lambda: batched(generated()), STEPS, "from_generator", "python-in-pipeline"),
    "slow reads": (
        lambda: batched(Dataset.range(999).interleave(slow_file, cycle_length=8)),
        STEPS,
        "interleave",
        "serial-reads",
    ),
    "compressed records": (
        lambda: batched(tf.data.TFRecordDataset(records("GZIP"), "GZIP").map(from_record), 16),
        EPOCHS,
        "TFRecordDataset",
        "serial-reads",
    ),
    "decoding again": (
        lambda: batched(files().map(decode, AUTOTUNE)),
        EPOCHS,
        "map(decode",
        "repeated-decoding",
    ),
    "image directory": (directory, EPOCHS, "map in image_dataset", "repeated-decoding"),
    "map before batch": (lambda: batched(numbers(), 2048), STEPS, "map(scale", "unbatched-map"),
    "shuffle refills": (
        lambda: batched(numbers(128).map(calling(fetch)).shuffle(128)),
        EPOCHS,
        None,
        "shuffle-fill",
    ),
    "cache after random": (
        lambda: batched(numbers(128).map(augment).cache()),
        EPOCHS,
        None,
        "cache-after-random",
    ),
    "no prefetch": (unprefetched, STEPS, "map(lambda", "no-prefetch"),
}
HEALTHY = {
    "from memory": (lambda: batched(numbers(320).cache().shuffle(320)), EPOCHS),
    "cached decoding": (lambda: batched(files().map(decode, AUTOTUNE).cache().shuffle(96)), EPOCHS),
    "cached directory": (lambda: directory().cache().shuffle(12).prefetch(AUTOTUNE), EPOCHS),
    "records": (
        lambda: batched(tf.data.TFRecordDataset(records(), num_parallel_reads=2).map(from_record)),
        EPOCHS,
    ),
    "parallel reads": (
        lambda: batched(Dataset.range(999).interleave(slow_file, 16, num_parallel_calls=16)),
        STEPS,
    ),
    "a map that keeps up": (lambda: numbers().batch(8).map(augment).map(labelled), STEPS),
}


def train(model, data, options):
    monitor = ThroughputMonitor(verbose=0)
    model.fit(data, callbacks=[monitor], verbose=0, shuffle=False, **options)
    return monitor.report


def main(names):
    quick, slow, right = w.sleeping_model(0.008), w.sleeping_model(0.04), []
    for name in names or [*PLANTED, *HEALTHY]:
        build, options, stage, code = (*(PLANTED | HEALTHY)[name], None, None)[:4]
        report = train(quick if code else slow, build(), options)
        problems = [found["code"] for found in report.findings if found["severity"] == "problem"]
        limiting = next((one["name"] for one in report.stages if one["is_limiting"]), "")
        right.append(
            (code in problems and limiting.startswith(stage or "")) if code else not problems
        )
        print(
            f"{'right' if right[-1] else 'WRONG'}  {name:20} {limiting:36} {problems}", flush=True
        )
        if not right[-1] or names:
            print(report)
    print(f"{sum(right)} of {len(right)} are right.")
    return not all(right)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
