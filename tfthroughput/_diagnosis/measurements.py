"""What the monitor hands to the diagnosis. `None` means unknown throughout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfthroughput._gpu import CardSummary, Cause

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Times:
    """Totals over some steps.

    Attributes:
        steps: Batches.
        calls: Calls of the model, each of which runs `steps_per_execution` batches.
    """

    steps: int = 0
    calls: int = 0
    samples: int = 0
    wait_s: float = 0.0
    compute_s: float = 0.0
    callback_s: float = 0.0
    overhead_s: float = 0.0

    @property
    def total_s(self) -> float:
        return self.wait_s + self.compute_s + self.callback_s + self.overhead_s

    def per_step(self, seconds: float) -> float:
        return seconds / max(1, self.steps)

    def share(self, seconds: float) -> float:
        return seconds / self.total_s if self.total_s > 0 else 0.0

    def __add__(self, other: "Times") -> "Times":
        return Times(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: "Times") -> "Times":
        return Times(
            *(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps, and the least memory that the process held during them."""

    times: Times
    memory_bytes: int | None = None


@dataclass(frozen=True)
class HotLine:
    """A line of the user's, and its share of the time that the source ran."""

    file: str
    line: int
    share: float
    source: str


@dataclass(frozen=True)
class Converter:
    """The `to_tf_dataset` pipeline that fed the run."""

    strategy: str
    reason: str
    plan_text: str
    workers: int
    busy_fraction: float | None = None


@dataclass(frozen=True)
class Source:
    """Where the batches came from.

    Attributes:
        kind: `arrays`, `generator`, `indexed` or `tf.data`.
        prefetches: Whether the next batch is made while the model works on this one.
        busy_s: Time that the user's code takes to make one batch.
        cpu_fraction: The share of `busy_s` that wanted a core; the rest is I/O.
        memory_bytes: What making a batch takes at its peak.
    """

    kind: str | None = None
    prefetches: bool | None = None
    hot_lines: tuple[HotLine, ...] = ()
    busy_s: float | None = None
    cpu_fraction: float | None = None
    memory_bytes: int | None = None
    batch_bytes: int | None = None
    converter: Converter | None = None


@dataclass(frozen=True)
class Compiles:
    """Steps that compiled the model again because their batch had a new shape."""

    count: int = 0
    seconds: float = 0.0
    last_step: int = 0
    shapes: tuple[Shapes, ...] = ()


@dataclass(frozen=True)
class ShortEpoch:
    """An epoch, counted from 1, whose data ran out. `asked` means `steps_per_epoch` was set."""

    epoch: int
    steps: int
    expected: int
    asked: bool


@dataclass(frozen=True)
class Setup:
    """What can be read off the model and its framework.

    Attributes:
        eager: Whether a model that could be compiled runs operation by operation.
        slow_rnns: For each recurrent layer that cuDNN cannot run, the arguments in the way.
        asynchronous: Whether the device may still work after the call that started it returns.
    """

    backend: str | None = None
    on_accelerator: bool | None = None
    eager: bool = False
    slow_rnns: Mapping[str, str] = field(default_factory=dict)
    asynchronous: bool = False
    host: str | None = None
    hosts: int = 1


@dataclass(frozen=True)
class Measurements:
    """One run so far.

    Attributes:
        mode: `fit`, `evaluate`, `predict` or `watch`.
        steps: Every step, those of warm-up included.
        times: The measured steps, with what is spent between epochs.
        split: False if only the length of a step is known. It is then all in `times.compute_s`.
        callbacks_s: `times.callback_s` by the callback's name.
        cpu_s: The core time that this process takes for one step.
        validation: The validation runs, measured like a run of their own.
        validation_s: All the time in them, their warm-up included.
        gpu_cause: Why the model is not on a GPU.
        gpu_unavailable: Why there are no GPU figures.
    """

    mode: str = "fit"
    steps: int = 0
    epochs: int = 1
    times: Times = Times()
    split: bool = True
    warmup_s: float = 0.0
    timeline: tuple[Stretch, ...] = ()
    callbacks_s: Mapping[str, float] = field(default_factory=dict)
    compiles: Compiles = Compiles()
    short_epoch: ShortEpoch | None = None
    source: Source = Source()
    cpu_s: float = 0.0
    validation: "Measurements | None" = None
    validation_s: float = 0.0
    setup: Setup = field(default_factory=Setup)
    gpus: "tuple[CardSummary, ...]" = ()
    gpu_cause: "Cause | None" = None
    gpu_unavailable: str | None = None
    cores: int = 1
    free_memory_bytes: int | None = None
