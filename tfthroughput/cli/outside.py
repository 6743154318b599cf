"""Measures and judges any program from outside, by its process tree and the GPU driver."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import psutil

from tfthroughput._gpu import CardSummary, GpuSampler, Reading
from tfthroughput._gpu.install import inspect_machine
from tfthroughput._util import machine
from tfthroughput._util.log import tolerating
from tfthroughput.cli import output

_SHORTEST_S = 2.0
_BUSY_PERCENT = 70
_CONTEXT_BYTES = 64 * 2**20  # Less than any program that starts CUDA takes.


@dataclass(frozen=True)
class Observation:
    """A program so far.

    Attributes:
        cpu_cores: CPU seconds of the whole process tree for each second of the run.
        disk_wait_fraction: The share of samples in which a process was blocked on storage.
        on_gpu: `None` if that cannot be told.
        inferred: Whether `on_gpu` rests on the cards' memory, for want of process ids.
        gpus: The cards that it uses, from when it first did; all of them if that is not known.
        gpu_unavailable: Why there are no GPU figures.
    """

    duration_s: float
    cpu_cores: float
    usable_cores: int
    peak_memory_bytes: int | None = None
    disk_read_bytes: int | None = None
    disk_write_bytes: int | None = None
    disk_wait_fraction: float | None = None
    on_gpu: bool | None = None
    inferred: bool = False
    gpus: tuple[CardSummary, ...] = ()
    gpu_unavailable: str | None = None


class Observer:
    """Make it before the program starts, `attach` it, and then call `sample` now and again."""

    def __init__(self) -> None:
        self._pids: frozenset[int] = frozenset()
        self._gpus = GpuSampler(interval_s=0.25, pids=lambda: self._pids)
        self._gpus.start()
        self._gpus.wait()
        self._before = {reading.card.uuid: reading for reading in self._gpus.latest()}
        # A driver that does not answer would not answer this either.
        host = inspect_machine() if self._before else None
        self._ids_are_ours = bool(host and not host.in_container and host.system != "WSL2")
        self._named: set[str] = set()
        self._grown: set[str] = set()
        self._peaks: dict[str, Any] = {}
        self._samples = self._disk_waits = 0
        self._reaped_s = _reaped_cpu_s()
        self._began = time.monotonic()

    def attach(self, pid: int) -> None:
        self._pids = frozenset([pid])
        self._root = psutil.Process(pid)

    def sample(self) -> None:
        self._sample_processes()
        was_on_gpu = bool(self._named or self._grown)
        for reading in self._gpus.latest():
            if reading.in_use:
                self._named.add(reading.card.uuid)
            elif self._may_be_ours(reading):
                self._grown.add(reading.card.uuid)
        if (self._named or self._grown) and not was_on_gpu:
            self._gpus.reset()  # Start-up is not idleness.

    def _may_be_ours(self, reading: Reading) -> bool:
        if self._ids_are_ours and reading.figures.processes is not None:
            return False
        now = reading.figures.memory_used_bytes
        before = self._before.get(reading.card.uuid, reading).figures.memory_used_bytes
        return now is not None and before is not None and now - before >= _CONTEXT_BYTES

    def _sample_processes(self) -> None:
        tree = [self._root]
        with tolerating("list the program's processes", psutil.Error):
            tree += self._root.children(recursive=True)
        self._pids = frozenset(process.pid for process in tree)
        totals: dict[str, float] = {}
        blocked = False
        for process in tree:
            with tolerating("read a process", psutil.Error), process.oneshot():
                # A process's figures include those of the children that it has waited for.
                figures = {"cpu_s": sum(process.cpu_times()[:4]), "rss": process.memory_info().rss}
                blocked |= process.status() == psutil.STATUS_DISK_SLEEP
                # macOS has no such counters.
                with tolerating("read a process's disk use", psutil.Error, AttributeError):
                    disk = process.io_counters()
                    figures |= {"read": disk.read_bytes, "write": disk.write_bytes}
                for name, value in figures.items():
                    totals[name] = totals.get(name, 0) + value
        for name, value in totals.items():
            self._peaks[name] = max(value, self._peaks.get(name, 0))
        self._samples += 1
        self._disk_waits += blocked

    def stop(self) -> None:
        self._gpus.stop()

    def observation(self) -> Observation:
        duration_s = time.monotonic() - self._began
        cpu_s = max(self._peaks.get("cpu_s", 0), _reaped_cpu_s() - self._reaped_s)
        seen = Observation(
            duration_s=duration_s,
            cpu_cores=cpu_s / max(duration_s, 1e-3),
            usable_cores=machine.usable_cores(),
            peak_memory_bytes=self._peaks.get("rss") or None,
            disk_read_bytes=self._peaks.get("read"),
            disk_write_bytes=self._peaks.get("write"),
            disk_wait_fraction=self._disk_waits / self._samples
            if psutil.LINUX and self._samples
            else None,
            gpus=self._gpus.summary(),
        )
        if not seen.gpus:
            why = self._gpus.unavailable or "the NVIDIA driver does not answer"
            return replace(seen, gpu_unavailable=why)
        if used := self._named or self._grown:
            gpus = tuple(gpu for gpu in seen.gpus if gpu.uuid in used)
            return replace(seen, on_gpu=True, inferred=not self._named, gpus=gpus)
        readings = self._gpus.latest()
        if self._ids_are_ours and all(r.figures.processes is not None for r in readings):
            return replace(seen, on_gpu=False)
        if all(r.figures.memory_used_bytes is not None for r in readings):
            return replace(seen, on_gpu=False, inferred=True)
        return seen


def _reaped_cpu_s() -> float:
    return sum(psutil.Process().cpu_times()[2:4])


def judge(seen: Observation) -> tuple[str, str, str | None]:
    """The verdict, a sentence that says it, and the next step if there is one."""
    if seen.gpu_unavailable:
        return (
            "no-gpu",
            f"No GPU can be seen: {seen.gpu_unavailable}.",
            "If this machine has an NVIDIA GPU, run `tfthroughput doctor`.",
        )
    if seen.duration_s < _SHORTEST_S:
        return "too-short", "The program ended too soon to judge.", None
    if seen.on_gpu is False:
        return (
            "not-on-gpu",
            "This process is not on the GPU.",
            "Check that the program was built with CUDA and told to use it (Darknet: GPU=1 in the "
            "Makefile; MatConvNet: compiled with enableGpu, and `gpus` set), and that "
            "CUDA_VISIBLE_DEVICES does not hide the card.",
        )
    if seen.on_gpu is None:
        return "unknown", "The driver does not say which programs are on the GPU.", None
    loads = [g.utilization_percent for g in seen.gpus if g.utilization_percent is not None]
    where = f"The program is {'probably ' if seen.inferred else ''}on the GPU"
    if not loads:
        return "on-gpu", f"{where}. How busy the card is, is not available.", None
    where += f", which is {max(loads):.0f}% busy"
    if any((gpu.other_memory_bytes or 0) >= 2**30 for gpu in seen.gpus):
        return (
            "gpu-shared",
            f"{where}, but other programs use the card too and count in that figure.",
            "See who with `nvidia-smi`, and pick a free card with CUDA_VISIBLE_DEVICES.",
        )
    if max(loads) < _BUSY_PERCENT:
        return "gpu-underused", f"{where}.", _why_underused(seen)
    if any(_throttled(gpu) for gpu in seen.gpus):
        return (
            "gpu-throttled",
            f"{where}, but the card has slowed its clock for heat or power.",
            "Check the card's cooling and power supply: `nvidia-smi -q -d PERFORMANCE`.",
        )
    return (
        "gpu-busy",
        f"Nothing is wrong. {where}. (Task Manager's default graphs can leave CUDA work out.)",
        None,
    )


def _throttled(gpu: CardSummary) -> bool:
    shares = gpu.throttle_fractions or {}
    return any(share >= 0.25 for why, share in shares.items() if why != "power-cap")


def _why_underused(seen: Observation) -> str:
    if (seen.disk_wait_fraction or 0) >= 0.3:
        return "It is often blocked on storage. Copy the data to a local SSD."
    if seen.cpu_cores >= 0.85 * seen.usable_cores:
        return "Every core is busy. Make loading cheaper (resize the images once, beforehand)."
    if 0.7 <= seen.cpu_cores <= 1.5:
        return "About one core is busy. If that is loading, give it more threads or workers."
    return "Try more loader threads or a larger batch; from outside, the cause does not show."


def as_dict(seen: Observation) -> dict[str, Any]:
    verdict, summary, next_step = judge(seen)
    return {"verdict": verdict, "summary": summary, "next_step": next_step, **asdict(seen)}


def as_text(seen: Observation) -> str:
    _, summary, next_step = judge(seen)
    disk = "not available"
    if seen.disk_read_bytes is not None:
        read, written = map(output.size, (seen.disk_read_bytes, seen.disk_write_bytes))
        disk = f"{read} read, {written} written"
    rows: list[Sequence[str]] = [
        *((f"GPU {gpu.index}", _card_text(gpu)) for gpu in seen.gpus),
        ("CPU", f"{seen.cpu_cores:.1f} of {seen.usable_cores} cores over {seen.duration_s:.1f} s"),
        ("RAM", output.size(seen.peak_memory_bytes)),
        ("Disk", disk),
    ]
    return "\n".join([summary, output.table(rows), *([f"Next: {next_step}"] if next_step else [])])


def _card_text(gpu: CardSummary) -> str:
    load = gpu.utilization_percent
    parts = [
        gpu.name,
        "utilisation not available" if load is None else f"{load:.0f}% busy",
        "memory not available"
        if gpu.memory_used_bytes is None
        else f"{output.size(gpu.memory_used_bytes)} of {output.size(gpu.memory_total_bytes)} held",
    ]
    extras = (gpu.clock_mhz, "MHz"), (gpu.power_w, "W"), (gpu.temperature_c, "C")
    return ", ".join(parts + [f"{value:.0f} {unit}" for value, unit in extras if value is not None])
