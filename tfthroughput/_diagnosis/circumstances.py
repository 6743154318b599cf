"""The rules about how and where a run was made, rather than about its model or its data."""

from collections.abc import Callable

from tfthroughput._diagnosis import words
from tfthroughput._diagnosis.finding import Finding
from tfthroughput._diagnosis.measurements import Measurements
from tfthroughput._diagnosis.pipeline import shuffle_fill
from tfthroughput._diagnosis.thresholds import Thresholds


def cpu_shared(run: Measurements, limits: Thresholds) -> Finding | None:
    if run.other_cores is None or run.free_cores is None:
        return None
    if run.free_cores > limits.shared_cores_fraction * run.cores:
        return None
    fraction = run.source.cpu_fraction
    starved = run.waits(limits.minor_share, limits.noise_s)
    source_computes = starved and (fraction is None or fraction >= limits.cpu_source_fraction)
    uses_cpu = run.times.share(run.cpu_s * run.times.steps) >= limits.bound_share
    if not source_computes and (run.setup.on_accelerator or not uses_cpu):
        return None
    return Finding(
        "cpu-shared",
        f"Other programs keep {run.other_cores:.1f} cores busy, which leaves this run about "
        f"{run.free_cores:.1f} of its {run.cores}.",
        "See who they are with `top`, and stop them or run when they are done.",
        "note",
    )


def _stall_before_validation(run: Measurements, limits: Thresholds) -> Finding | None:
    if run.validation_setup_s < limits.long_stall_s:
        return None
    return Finding(
        "long-stall",
        f"Getting validation ready took {words.duration(run.validation_setup_s)}. That is when "
        "Keras reads the first batches of the validation data.",
        "Look at what that data does before its first batch, if the run is short enough to care.",
        "note",
    )


def long_stall(run: Measurements, limits: Thresholds) -> Finding | None:
    if not (stall := run.stall):
        return _stall_before_validation(run, limits)
    if stall.is_wait and shuffle_fill(run, limits):
        return None
    has_workers = run.source.converter or run.source.is_tuned
    is_warm_up = stall.step <= run.steps - run.times.steps
    if stall.is_wait and has_workers and is_warm_up and stall.seconds < limits.long_stall_s:
        return None  # They were starting.
    message = f"Step {stall.step} stood still for {words.duration(stall.seconds)}, once"
    if stall.is_wait:
        message += ", waiting for data."
        fix = "Look for a file or a server that is slow to answer now and then."
    else:
        message += ", outside the model, the data and the callbacks. The figures leave that out."
        fix = "Look for swapping, or for a process or a machine that was suspended."
    is_serious = stall.is_wait and stall.seconds >= limits.long_stall_s
    return Finding("long-stall", message, fix, "problem" if is_serious else "note")


def slow_first_epoch(run: Measurements, limits: Thresholds) -> Finding | None:
    if not (first := run.slow_first_epoch):
        return None
    return Finding(
        "slow-first-epoch",
        f"The start of the run waited for data {first.share(first.wait_s):.0%} of its "
        f"{words.duration(first.total_s)}, as it does while a cache or reuse fills. It counts as "
        "warm-up.",
        "Nothing, unless the run is only a few epochs long.",
        "note",
    )


CIRCUMSTANCE_RULES: tuple[Callable[[Measurements, Thresholds], Finding | None], ...] = (
    cpu_shared,
    long_stall,
    slow_first_epoch,
)
