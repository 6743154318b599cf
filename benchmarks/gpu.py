"""The monitor, `Loader` and `memory` on a real GPU, with a real model. Nothing is simulated.

    KERAS_BACKEND=jax python benchmarks/gpu.py [CASE ...] [--reports] [--side 128]

Each case trains a convolutional network three ways: fed from memory, as given, and as given under
the monitor. The reference wait is 1 - (step fed from memory / step as given). `--side` scales the
images, so that a step takes 10 ms or more.
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
import time
import warnings

import gpu_sources as sources
import keras
import numpy as np

from tfthroughput import Loader, ThroughputMonitor, memory, watch

STEPS, SKIPPED, LIMIT_POINTS = 70, 10, 5
BACKEND = keras.config.backend()
OTHER_PROGRAM = """
import sys, torch
held = torch.ones(2**30, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def network(side, width=128, depth=8):
    layers = [
        keras.layers.Conv2D(width, 3, padding="same", activation="relu") for _ in range(depth)
    ]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((side, side, 3)), *layers, *head])
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    return model


class Stopwatch(keras.callbacks.Callback):
    """The mean step after the first few. It waits for the device only at its two ends."""

    def on_train_batch_end(self, batch, logs=None):
        if batch in (SKIPPED - 1, self.params["steps"] - 1):
            float(logs["loss"])
            self.ends = [*getattr(self, "ends", ()), time.perf_counter()]

    @property
    def step_s(self):
        return (self.ends[1] - self.ends[0]) / (self.params["steps"] - SKIPPED)


def fit(model, data, is_monitored, steps=STEPS):
    """Returns the mean step, and the report."""
    stopwatch, monitor = Stopwatch(), ThroughputMonitor(verbose=0)
    callbacks = [stopwatch, monitor] if is_monitored else [stopwatch]
    model.fit(data, steps_per_epoch=steps, callbacks=callbacks, verbose=0, shuffle=False)
    return stopwatch.step_s, monitor.report


def own_step(model):
    """A step that returns before the device has finished it, in the backend's own calls."""
    if BACKEND == "torch":
        import torch

        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        device = next(model.parameters()).device

        def step(x, y):
            x, y = (torch.as_tensor(part).to(device, non_blocking=True) for part in (x, y))
            optimizer.zero_grad()
            (loss := ((model(x) - y) ** 2).mean()).backward()
            optimizer.step()
            return loss.detach()

        return step
    import jax

    @jax.jit
    def update(weights, x, y):
        def loss_of(weights):
            return ((model.stateless_call(weights, [], x)[0] - y) ** 2).mean()

        loss, slopes = jax.value_and_grad(loss_of)(weights)
        return loss, [w - 1e-6 * slope for w, slope in zip(weights, slopes, strict=True)]

    state = [[jax.numpy.array(w.value) for w in model.trainable_variables]]

    def step(x, y):
        loss, state[0] = update(state[0], x, y)
        return loss

    return step


def loop(step, data, is_monitored, steps=STEPS):
    data, ends = itertools.islice(data, steps), []
    data = watch(data, verbose=0) if is_monitored else data
    for number, (x, y) in enumerate(data):
        loss = step(x, y)
        if number in (SKIPPED - 1, steps - 1):
            float(loss)
            ends.append(time.perf_counter())
    return (ends[1] - ends[0]) / (steps - SKIPPED), data.report if is_monitored else None


@contextlib.contextmanager
def other_program():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OTHER_PROGRAM], **pipes) as program:
        program.stdout.readline()
        yield


# Name: how to train, the source's work, its cost in steps, its workers, the verdict, the findings.
CASES = {
    "full load": (fit, time.sleep, 0, None, "compute-bound", set()),
    "source keeps up": (fit, time.sleep, 0.05, None, "compute-bound", set()),
    "slow reads": (fit, time.sleep, 3, None, "input-bound", None),
    "somewhat slow reads": (fit, time.sleep, 1.5, None, "input-bound", None),
    "pure Python": (fit, sources.spin, 3, None, "input-bound", None),
    "pure Python, Loader": (fit, sources.spin, 3, "auto", "compute-bound", set()),
    "shared card": (fit, time.sleep, 0, None, "compute-bound", {"gpu-shared"}),
    "loop, source keeps up": (loop, time.sleep, 0.3, None, "compute-bound", set()),
    "loop, slow reads": (loop, time.sleep, 3, None, "input-bound", None),
    "loop, somewhat slow reads": (loop, time.sleep, 1.5, None, "input-bound", None),
    "loop, pure Python, Loader": (loop, sources.spin, 3, "auto", "compute-bound", set()),
}


def run_case(name, runners, side):
    train, work, cost, workers, verdict, codes = CASES[name]
    runner, steps = runners[train], 4 * STEPS if name == "full load" else STEPS
    fed_s, _ = train(runner, sources.batches(side, time.sleep, 0), False)
    with other_program() if name == "shared card" else contextlib.ExitStack() as stack:
        data = sources.batches(side, work, cost * fed_s)
        if workers:
            data = (batch for batch in stack.enter_context(Loader(data, workers=workers)))
            train(runner, data, False, 2 * STEPS)  # The number of workers settles.
        given_s, _ = train(runner, (batch for batch in data), False)
        monitored_s, report = train(runner, (batch for batch in data), True, steps)
    document = report.to_dict()
    found = {f["code"] for f in document["findings"] if f["severity"] == "problem"}
    reference = max(0.0, 1 - fed_s / given_s)
    points = 100 * (report.data_wait_fraction - reference)
    busy = next((card["utilization_percent"] for card in document["gpus"]), None)
    is_right = report.verdict == verdict and codes in (None, found) and abs(points) <= LIMIT_POINTS
    print(
        f"| {name} | {1000 * fed_s:.1f} | {1000 * given_s:.1f} | "
        f"{monitored_s / given_s - 1:+.1%} | {reference:.1%} | {report.data_wait_fraction:.1%} | "
        f"{busy and round(busy)} | {report.verdict} {' '.join(sorted(found))} | "
        f"{'' if is_right else 'MISS'} |",
        flush=True,
    )
    return is_right, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--reports", action="store_true", help="print each report")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Your input ran out of data")
    memory.allow_growth()
    runners = {fit: network(options.side)}
    if BACKEND != "tensorflow":
        runners[loop] = own_step(network(options.side))
    for train, runner in runners.items():
        train(runner, sources.batches(options.side, time.sleep, 0), False, 2 * SKIPPED)
    print(f"Keras {keras.__version__} on {BACKEND}, NumPy {np.__version__}")
    print(
        "| Case | Fed, ms | Given, ms | Monitor's cost | Reference | Monitor | GPU % | Report | |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    names = [name for name in options.cases or CASES if CASES[name][0] in runners]
    results = {name: run_case(name, runners, options.side) for name in names}
    for name, (_, report) in results.items() if options.reports else ():
        print(f"\n{name}\n{report}")
    print(*memory.usage(), sep="\n")
    return not all(is_right for is_right, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
