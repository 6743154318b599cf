"""Follows the advice that a report prints about its data, and measures what comes of it.

    python benchmarks/monitor_advice.py [NAME ...]

Each case has an edit for a pattern of words, and takes the edit's numbers from the advice. The
model sleeps, and so does slow storage.
"""

import functools
import io
import re
import sys
import time

import monitor_pipelines as p
import monitor_workloads as w
import numpy as np
import tensorflow as tf
from PIL import Image, ImageFilter

from tfthroughput import ThroughputMonitor, to_tf_dataset, tune

MEASURED_S = 5


def photos(jpeg):
    while True:
        images = []
        for _ in range(8):
            image = Image.open(io.BytesIO(jpeg)).rotate(np.random.uniform(-10, 10))
            images.append(np.asarray(image.filter(ImageFilter.SMOOTH).resize((8, 8)))[0, :, 0])
        yield np.array(images, "float32"), np.ones((8, 1), "float32")


def python(count):
    while True:
        total = sum(n * n for n in range(count))
        yield np.full((8, 8), total % 2, "float32"), np.ones((8, 1), "float32")


def storage(seconds):
    while True:
        time.sleep(seconds)
        yield np.ones((8, 8), "float32"), np.ones((8, 1), "float32")


@functools.cache
def jpeg():
    file = io.BytesIO()
    Image.fromarray(np.random.randint(0, 255, (480, 640, 3), "uint8")).save(file, "JPEG")
    return file.getvalue()


def wrapped(build, words, wrap):
    return build, words, lambda: wrap(build())


def converted(build):
    return wrapped(build, r"Wrap the generator in to_tf_dataset\(\)", to_tf_dataset)


def tuned(name):
    return wrapped(p.PLANTED[name][0], r"Wrap the dataset in tfthroughput\.tune\(\)", tune)


def edited(build, words):
    """`build` takes the text that the advice has in the pattern's group."""
    return build, words, build


def serial_map(calls=None):
    return p.batched(p.numbers().map(p.augment, calls and tf.data.AUTOTUNE))


def interleaved(calls=None):
    files = p.Dataset.from_tensor_slices(p.records("GZIP") * 99)
    read = p.plain(lambda file: tf.data.TFRecordDataset(file, "GZIP"))
    return p.batched(files.interleave(read, 4, None, calls and int(calls)).map(p.from_record), 16)


def records(reads=None):
    files = p.records("GZIP") * 99
    data = tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=reads and int(reads))
    return p.batched(data.map(p.from_record), 16)


def decoding(cache=None):
    data = p.files().map(p.decode, tf.data.AUTOTUNE)
    return p.batched((data.cache() if cache else data).repeat())


def cheap_map(batch_first=None):
    data = p.Dataset.range(10**8)
    if batch_first:
        whole = p.plain(lambda n: tf.tile(tf.cast(n, "float32")[:, None] / 1e4, [1, 8]))
        return data.batch(1024).map(whole).map(p.labelled)
    return p.batched(data.map(p.scale), 1024)


# Name: the data, the advice to look for, and the data after following it.
CASES = {
    "photos": converted(lambda: photos(jpeg())),
    "pure Python": converted(lambda: python(1_000_000)),
    "slow storage": converted(lambda: storage(0.1)),
    "numpy_function": tuned("numpy_function"),
    "from_generator": tuned("from_generator"),
    "waiting in a map": tuned("waiting in a map"),
    "serial map": edited(serial_map, r"num_parallel_calls=(tf\.data\.AUTOTUNE)"),
    "slow reads": tuned("slow reads"),
    "interleaved records": edited(interleaved, r"interleave\(\) num_parallel_calls=(\d+)"),
    "compressed records": edited(records, r"num_parallel_reads=(\d+)"),
    "decoding again": edited(decoding, r"Put (\.cache\(\)) after it"),
    "map before batch": edited(cheap_map, r"(Move batch\(\) before)"),
}


def train(model, data, steps):
    monitor, watch = ThroughputMonitor(verbose=0), w.Stopwatch(skip=steps // 2)
    model.fit(data, steps_per_epoch=steps, callbacks=[monitor, watch], verbose=0, shuffle=False)
    return monitor.report, 1000 * watch.step_s


def main(names):
    model, helped, within = w.sleeping_model(0.01), [], []
    print(f"{w.LABEL}\n{'ms a step':20} {'before':>7} {'expected':>11} {'after':>7}")
    for name in names or CASES:
        build, words, follow = CASES[name]
        report, before_ms = train(model, build(), 40)
        if not (found := re.search(words, report.next_step)):
            print(f"{name:20} {before_ms:7.0f}  Other advice: {report.next_step}")
            helped.append(False)
            continue
        steps = round(1000 * MEASURED_S / (report.expected_step_ms or 20))
        after_ms = train(model, follow(*found.groups()), max(40, steps))[1]
        helped.append(after_ms < before_ms)
        expected = ""
        if span := report.expected_step_range_ms:
            within.append(span[0] <= after_ms <= span[1])
            expected = "{:.0f} to {:.0f}".format(*span)
        print(f"{name:20} {before_ms:7.0f} {expected:>11} {after_ms:7.0f}", flush=True)
    print(f"{sum(helped)} of {len(helped)} helped; {sum(within)} of {len(within)} were in range.")
    return not all(helped) or sum(within) < 0.9 * len(within)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
