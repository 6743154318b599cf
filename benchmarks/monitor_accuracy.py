"""Data wait as the monitor reads it, against a reference taken without the monitor.

The reference is 1 - (step time fed from memory / step time as given). Each figure is the
median of three rounds, and a round has one run of each of the three kinds.

    python benchmarks/monitor_accuracy.py [CASE ...]
    KERAS_BACKEND=jax python benchmarks/monitor_accuracy.py
"""

import statistics
import sys
import time

import monitor_workloads as w

from tfthroughput import ThroughputMonitor

MODEL_S, STEPS, ROUNDS, LIMIT_POINTS = 0.015, 40, 3, 3


def python_source(seconds):
    return w.generator(seconds, w.spin)


def sleeping(**options):
    return lambda: w.sleeping_model(MODEL_S, **options)


# Name: model, source, method.
CASES = {
    "generator": (sleeping(), w.generator, "fit"),
    "pure-python": (sleeping(), python_source, "fit"),
    "pydataset": (sleeping(), lambda seconds: w.Indexed(seconds, 1000), "fit"),
    "tf.data": (sleeping(), w.dataset, "fit"),
    "steps_per_execution": (sleeping(steps_per_execution=4), w.generator, "fit"),
    "xla": (lambda: w.dense_model(jit_compile=True), w.generator, "fit"),
    "evaluate": (sleeping(), w.generator, "evaluate"),
    "predict": (sleeping(), w.generator, "predict"),
}


def run(model, source, method, callback, steps=STEPS):
    count = {"steps_per_epoch" if method == "fit" else "steps": steps}
    getattr(model, method)(source, callbacks=[callback], verbose=0, **count)
    return callback


def step_s(model, source, method):
    """JAX queues calls, so the time to the end of the run counts, over more steps."""
    if w.BACKEND != "jax":
        return run(model, source, method, w.Stopwatch()).step_s
    watch = run(model, source, method, w.Stopwatch(skip=0))
    return (time.perf_counter() - watch.marks[0][1]) / STEPS


def one_round(model, make_source, source_s, method):
    """The reference, and the monitor's reading."""
    fed_s, given_s = (step_s(model, make_source(s), method) for s in (0, source_s))
    report = run(model, make_source(source_s), method, ThroughputMonitor(verbose=0)).report
    return max(0.0, 1 - fed_s / given_s), report.data_wait_fraction


def main(names):
    print(f"{w.LABEL}\n{'case':20} {'reference':>9} {'monitor':>8} {'points':>7}")
    worst = 0.0
    for name in names:
        make_model, make_source, method = CASES[name]
        model = make_model()
        run(model, make_source(0), method, w.Stopwatch(), steps=8)
        fed_s = statistics.median(step_s(model, make_source(0), method) for _ in range(3))
        # A source that takes turns with the model costs its whole time; one that overlaps, less.
        overlaps = (
            step_s(model, make_source(fed_s / 2), method) < 1.3 * fed_s or name == "pure-python"
        )
        for aim in (0, 0.35, 0.75):
            source_s = aim and fed_s / (1 - aim) - (0 if overlaps else fed_s)
            rounds = [one_round(model, make_source, source_s, method) for _ in range(ROUNDS)]
            reference, read = map(statistics.median, zip(*rounds, strict=True))
            points = 100 * (read - reference)
            worst = max(worst, abs(points))
            print(f"{name:20} {reference:9.1%} {read:8.1%} {points:+7.1f}", flush=True)
    print(f"Largest error: {worst:.1f} points; the limit is {LIMIT_POINTS}.")
    return worst > LIMIT_POINTS


if __name__ == "__main__":
    absent = {"jax": {"tf.data"}, "torch": {"tf.data", "xla"}}.get(w.BACKEND, ())
    sys.exit(main(sys.argv[1:] or [name for name in CASES if name not in absent]))
