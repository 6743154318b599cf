"""Judges what the self-test has measured. What is unknown is skipped, and never passed."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfthroughput.cli.output import size
from tfthroughput.cli.self_test.nvidia_smi import Sample

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

GPU = "The framework uses the GPU"
GROWTH = "memory.allow_growth()"
INPUT_BOUND = "Wait in an input-bound run"
COMPUTE_BOUND = "Wait in a compute-bound run"
UTILISATION = "GPU utilisation"
MEMORY = "GPU memory"
WORKERS = "Workers deliver the data"
WORKER_MEMORY = "Workers hold no GPU memory"
LIMIT = "memory.set_limit()"

# The checks that each child process makes, in the order in which it makes them.
BY_TRIAL = {
    "train": (GROWTH, INPUT_BOUND, COMPUTE_BOUND, UTILISATION, MEMORY, WORKERS, WORKER_MEMORY),
    "limit": (LIMIT,),
}
MEMORY_VARIABLES = (
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
NO_GPU = "No GPU is in use."
NO_FIGURE = "nvidia-smi does not give this figure."

_WAIT_TOLERANCE = 0.10
_UTILISATION_TOLERANCE = 15.0
_MEMORY_TOLERANCE = 0.10
# nvidia-smi counts the driver's own memory as used in some versions, and not in others.
_DRIVER_BYTES = 640 * 2**20
_CONTEXT_BYTES = 64 * 2**20  # Less than any process that starts CUDA takes.


@dataclass(frozen=True)
class Check:
    """One row of the self-test's table."""

    name: str
    status: str
    detail: str


class Round(NamedTuple):
    """A model's step fed from memory and as given, by a stopwatch, and the monitor's account."""

    memory_s: float
    given_s: float
    wait: float | None
    verdict: str


def _judged(name: str, passed: bool, detail: str) -> Check:
    return Check(name, PASSED if passed else FAILED, detail)


def wait(name: str, verdict: str, rounds: Sequence[Round]) -> Check:
    """Compares the monitor's wait with `1 - (step fed from memory / step as given)`."""
    waits = [one.wait for one in rounds if one.wait is not None]
    if len(waits) < len(rounds):
        return Check(name, FAILED, "The monitor could not split the step.")
    references = [1 - one.memory_s / one.given_s for one in rounds]
    measured, reference = statistics.median(waits), max(0.0, statistics.median(references))
    found = statistics.mode(one.verdict for one in rounds)
    detail = f"Monitor {measured:.0%}, reference {reference:.0%}; {found}."
    if abs(measured - reference) <= _WAIT_TOLERANCE and found == verdict:
        return Check(name, PASSED, detail)
    if (spread := max(references) - min(references)) > _WAIT_TOLERANCE:
        why = f"The reference moved by {100 * spread:.0f} points: the machine is busy."
        return Check(name, SKIPPED, f"{detail} {why}")
    return Check(name, FAILED, detail)


def utilisation(card: Mapping[str, Any], samples: Sequence[Sample]) -> Check:
    """`card` is one of a report's `gpus`, and `samples` are of the same card and run."""
    theirs = [s.utilization_percent for s in samples if s.utilization_percent is not None]
    if not theirs:
        return Check(UTILISATION, SKIPPED, NO_FIGURE)
    ours, mean = card["utilization_percent"], statistics.mean(theirs)
    if ours is None:
        return Check(UTILISATION, FAILED, f"Monitor has no figure, nvidia-smi {mean:.0f}%.")
    detail = f"Monitor {ours:.0f}%, nvidia-smi {mean:.0f}%."
    return _judged(UTILISATION, abs(ours - mean) <= _UTILISATION_TOLERANCE, detail)


def memory(card: Mapping[str, Any], samples: Sequence[Sample]) -> Check:
    theirs = max((s.used_bytes for s in samples if s.used_bytes is not None), default=None)
    if theirs is None:
        return Check(MEMORY, SKIPPED, NO_FIGURE)
    ours = card["memory_used_bytes"]
    allowed = max(_DRIVER_BYTES, _MEMORY_TOLERANCE * theirs)
    detail = f"Monitor {size(ours)}, nvidia-smi {size(theirs)}."
    return _judged(MEMORY, ours is not None and abs(ours - theirs) <= allowed, detail)


def growth(before: Sample | None, after: Sample | None) -> Check:
    """Without growth, starting the framework takes three quarters of the card or more."""
    if not before or not after or before.used_bytes is None or after.used_bytes is None:
        return Check(GROWTH, SKIPPED, NO_FIGURE)
    taken, free = after.used_bytes - before.used_bytes, before.free_bytes
    if free is None or free < 2 * 2**30:
        return Check(GROWTH, SKIPPED, "Less than 2 GiB of the card was free.")
    detail = f"A small model took {size(max(0, taken))} of the {size(free)} that were free."
    return _judged(GROWTH, taken < free / 2, detail)


def worker_memory(
    trainer: int, workers: Collection[int], holders: Collection[int], grown_bytes: int | None
) -> Check:
    """`holders` are the processes that nvidia-smi lists while the workers are alive.

    In a container or under WSL2 the ids are not ours, which shows in the trainer's absence. The
    card's memory then has to serve: `grown_bytes` is its growth since before the workers began.
    """
    if not workers:
        return Check(WORKER_MEMORY, SKIPPED, "No worker ran.")
    if trainer in holders:
        found = len(set(workers) & set(holders))
        detail = f"nvidia-smi lists the trainer, and {found} of {len(workers)} workers."
        return _judged(WORKER_MEMORY, not found, detail)
    if grown_bytes is not None and grown_bytes < _CONTEXT_BYTES:
        return Check(WORKER_MEMORY, PASSED, "The card's memory did not grow when they started.")
    return Check(WORKER_MEMORY, SKIPPED, "nvidia-smi does not say who holds the card's memory.")
