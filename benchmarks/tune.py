"""`tune` against the plain pipeline, and against one tuned by hand, in elements a second.

    python benchmarks/tune.py [NAME ...]

Each figure is the median of alternating rounds. "By hand" is the best that `tf.data` alone can do
in the same order. Slow storage is a sleep.
"""

import contextlib
import io
import statistics
import sys
import time
import warnings

import monitor_pipelines as p
import tensorflow as tf

from tfthroughput import tune

ROUNDS, WARMUP_S, ROUND_S = 5, 0.5, 0.8
AUTOTUNE = tf.data.AUTOTUNE


def mapped(source, function, calls):
    return lambda: source().map(function), lambda: source().map(function, calls)


def interleaved(source, function):
    return lambda: source().interleave(function, 8), lambda: source().interleave(
        function, 8, None, 8
    )


def threaded(case, threads):
    """Python that waits needs more threads than TensorFlow's one a core."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    return case[0], lambda: case[1]().with_options(options)


def quick_python(x):
    return x + 1


def flip(x):
    return x * tf.random.uniform(())


# Name: the plain pipeline, and the one tuned by hand.
CASES = {
    "random map": mapped(p.numbers, p.augment, AUTOTUNE),
    "decoding": mapped(lambda: p.files().repeat(), p.decode, AUTOTUNE),
    "waiting in a map": threaded(mapped(p.numbers, p.calling(p.fetch), 16), 18),
    "pure Python": mapped(p.numbers, p.calling(p.pure_python), AUTOTUNE),
    "from_generator": (p.generated, p.generated),
    "slow reads": threaded(interleaved(lambda: p.Dataset.range(10**6), p.slow_file), 10),
    "quick reads": interleaved(
        lambda: p.Dataset.range(10**6), p.plain(lambda n: p.Dataset.range(1000))
    ),
    "quick map": mapped(p.numbers, flip, AUTOTUNE),
    "quick Python": mapped(p.numbers, p.calling(quick_python), AUTOTUNE),
}


def rate(dataset):
    iterator = iter(dataset)
    for seconds in (WARMUP_S, ROUND_S):
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + seconds:
            count += len(next(iterator))
    return count / (time.perf_counter() - began)


def main(names):
    warnings.filterwarnings("ignore", "This source starts from its beginning")
    print(f"{'':18} {'plain':>8} {'tuned':>8} {'/ plain':>8} {'/ by hand':>10}")
    for name in names or CASES:
        plain, by_hand = CASES[name]
        size = 256 if name.startswith("quick") else 8
        with contextlib.redirect_stdout(io.StringIO()):
            tuned = tune(plain().batch(size))
        datasets = (plain().batch(size), tuned, by_hand().batch(size).prefetch(AUTOTUNE))
        rounds = [[rate(dataset) for dataset in datasets] for _ in range(ROUNDS)]
        before, after, _ = map(statistics.median, zip(*rounds, strict=True))
        gains = [statistics.median(rates[1] / rates[n] for rates in rounds) for n in (0, 2)]
        print(f"{name:18} {before:8.0f} {after:8.0f} {gains[0]:8.2f} {gains[1]:10.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
