"""The self-test's child process: `trials TRIAL BACKEND ON_GPU NOTES`. Notes each check at once."""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import tfthroughput
from tfthroughput import memory
from tfthroughput._gpu import devices
from tfthroughput._gpu.install import inspect_machine
from tfthroughput._util.requirements import MissingPackage, needed_by
from tfthroughput.cli.self_test import checks, nvidia_smi
from tfthroughput.cli.self_test.checks import FAILED, NO_GPU, PASSED, SKIPPED, Check
from tfthroughput.cli.self_test.workers import GreedySource

if TYPE_CHECKING:
    from tfthroughput.cli.self_test.training import Workload

_MIB = 2**20
_GPU_RUN_S = 6.0  # The driver averages utilisation over as much as a second.
_LIMIT_MIB, _PART_MIB = 768, 448


def _first_card() -> nvidia_smi.Sample | None:
    """What nvidia-smi says now of the card that the framework numbers 0."""
    cards = devices.cuda_cards(inspect_machine().cards, os.environ)
    return nvidia_smi.read_cards().get(cards[0].uuid) if cards else None


def _gpu_figures(workload: "Workload") -> Iterator[Check]:
    with nvidia_smi.sampling() as readings:
        _, report = workload.monitored(0.0, max(5, round(_GPU_RUN_S / workload.step_s)))
    used = [card for card in report.gpus if card["in_use"] is not False]
    if not used:
        status = FAILED if any(readings) else SKIPPED
        why = f"The monitor has no figures: {report.gpus_unavailable or 'no card is in use'}."
        yield from (Check(name, status, why) for name in (checks.UTILISATION, checks.MEMORY))
        return
    samples = [reading[used[0]["uuid"]] for reading in readings if used[0]["uuid"] in reading]
    yield checks.utilisation(used[0], samples)
    yield checks.memory(used[0], samples)


def _training(backend: str, on_gpu: bool) -> Iterator[Check]:
    try:
        with needed_by("This check"):
            from tfthroughput.cli.self_test.training import Workload
    except MissingPackage as error:
        yield from (Check(name, SKIPPED, str(error)) for name in checks.BY_TRIAL["train"][:5])
        return
    if on_gpu and backend != "torch":
        before = _first_card()
        memory.allow_growth()
        workload = Workload()
        yield checks.growth(before, _first_card())
    else:
        yield Check(checks.GROWTH, SKIPPED, "PyTorch always grows." if on_gpu else NO_GPU)
        workload = Workload()
    workload = workload.scaled()
    yield checks.wait(checks.INPUT_BOUND, "input-bound", workload.rounds(3.0))
    yield checks.wait(checks.COMPUTE_BOUND, "compute-bound", workload.rounds(0.03))
    if on_gpu:
        yield from _gpu_figures(workload)
    else:
        yield from (Check(name, SKIPPED, NO_GPU) for name in (checks.UTILISATION, checks.MEMORY))


def _workers(on_gpu: bool) -> Iterator[Check]:
    source, before = GreedySource(), _first_card() if on_gpu else None
    values, workers = [], set()
    holders, after = set[int](), None
    with tfthroughput.Loader(source, workers=2) as loader:
        for data, process in loader:
            values.append(set(data.tolist()))
            workers |= {int(process)} - {os.getpid()}
            if on_gpu and len(values) == len(source) - 1:  # The workers are still alive.
                holders, after = nvidia_smi.read_processes(), _first_card()
    right = values == [{index} for index in range(len(source))]
    detail = f"{len(values)} batches, {'right' if right else 'wrong'}; workers: {len(workers)}."
    yield Check(checks.WORKERS, PASSED if right and workers else FAILED, detail)
    if not on_gpu:
        yield Check(checks.WORKER_MEMORY, SKIPPED, NO_GPU)
        return
    grown = None
    if before and after and before.used_bytes is not None and after.used_bytes is not None:
        grown = after.used_bytes - before.used_bytes
    yield checks.worker_memory(os.getpid(), workers, holders, grown)


def _allocate(backend: str, size_bytes: int) -> Any:
    framework, shape = importlib.import_module(backend), (size_bytes // 4,)
    if backend == "torch":
        return framework.ones(shape, device="cuda")
    if backend == "jax":
        return framework.numpy.ones(shape, "float32")
    with framework.device("GPU:0"):
        return framework.ones(shape)


def _limit(backend: str) -> Iterator[Check]:
    """One part fits under the limit, and two do not."""
    card = _first_card()
    if not card or (card.free_bytes or 0) < 3 * _LIMIT_MIB * _MIB:
        why = "nvidia-smi does not show enough free memory to tell the limit from the card's."
        yield Check(checks.LIMIT, SKIPPED, why)
        return
    memory.set_limit(f"{_LIMIT_MIB}MiB")
    parts = memory.find_batch_size(lambda n: _allocate(backend, n * _PART_MIB * _MIB), largest=2)
    outcome = "was refused" if parts == 1 else "was allowed too"
    detail = f"Under {_LIMIT_MIB} MiB, {_PART_MIB} MiB fitted and {2 * _PART_MIB} MiB {outcome}."
    yield Check(checks.LIMIT, PASSED if parts == 1 else FAILED, detail)


def run(trial: str, backend: str, on_gpu: bool) -> Iterator[Check]:
    if trial == "limit":
        yield from _limit(backend)
    else:
        yield from _training(backend, on_gpu)
        yield from _workers(on_gpu)


def main(trial: str, backend: str, on_gpu: str, notes: str) -> None:
    with open(notes, "a", encoding="utf-8") as file:
        for check in run(trial, backend, on_gpu == "1"):
            print(json.dumps(asdict(check)), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
