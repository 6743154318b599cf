"""What the monitor hands to the diagnosis. `None` means unknown throughout."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfthroughput._core.activity import ReuseStatus
    from tfthroughput._gpu import CardSummary, Cause

Shapes = tuple[tuple[int, ...], ...]
PILLOW_RESIZE = "PIL.Image.open, then resize"  # Stands among a hot line's calls.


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


class Activity(enum.Enum):
    """The kind of work that a line of the user's is doing."""

    MODEL = enum.auto()  # A framework's operations, or the wait for their results.
    EAGER = enum.auto()  # A framework's Python, between operations that it starts one by one.
    TRACING = enum.auto()
    SET_UP = enum.auto()  # The input pipeline that `predict` or its kin make for a batch or so.
    PYTHON = enum.auto()  # The line's own bytecode.
    LIBRARY = enum.auto()  # Another library's Python, and what that calls.
    NATIVE = enum.auto()  # A call straight into C, of any library.


class Variation(enum.Enum):
    """How an argument of a `tf.function` differs from call to call."""

    VALUE = enum.auto()
    LENGTH = enum.auto()
    SHAPE = enum.auto()
    OBJECT = enum.auto()


@dataclass(frozen=True)
class Retraces:
    """The tracing that one line has caused since warm-up.

    Attributes:
        steps: In how many steps it was seen.
        last_call: How many calls of the model there had been when it was last seen.
        is_new: Whether the `tf.function` was a new one each time.
        arguments: Those that varied, by name.
    """

    steps: int
    last_call: int
    function: str | None = None
    is_new: bool = False
    arguments: tuple[tuple[str, Variation], ...] = ()


@dataclass(frozen=True)
class BusyLine:
    """A line of the user's, and the share of the whole run that it spent on one activity.

    Attributes:
        call: The method of a Keras model that it called, or `save`.
        in_source: Whether it makes batches, and so may overlap the model.
    """

    file: str
    line: int
    share: float
    source: str
    activity: Activity
    samples: int
    call: str | None = None
    in_source: bool = False
    retraces: Retraces | None = None


@dataclass(frozen=True)
class Body:
    """What the user's lines do during steps. `frameworks` are those seen to run a model."""

    lines: tuple[BusyLine, ...] = ()
    frameworks: frozenset[str] = frozenset()


@dataclass(frozen=True)
class FrozenDraw:
    """A random draw in traced code: its `call` as written, and the generator's `method`."""

    file: str
    line: int
    call: str
    method: str


@dataclass(frozen=True)
class LeakySplit:
    """The `call` that reshuffles a dataset which `take` and `skip` then split."""

    file: str | None
    line: int | None
    call: str


@dataclass(frozen=True)
class Growth:
    """A container that keeps growing, and the line that adds to it."""

    name: str
    kind: str
    file: str
    line: int | None


@dataclass(frozen=True)
class Converter:
    """The `to_tf_dataset` pipeline that fed the run."""

    strategy: str
    reason: str
    plan_text: str
    workers: int
    busy_fraction: float | None = None
    quicker_calls: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stage:
    """One call in a `tf.data` pipeline.

    Attributes:
        name: As a report shows it, such as `map(decode)`.
        method: The call alone, such as `map`.
        length: How many elements it gives in a pass.
        asks_parallel: Whether the user asked for parallel calls; `is_autotuned`, for any number.
        is_from_a_helper: Whether a library made the call for the user.
        is_tuned: Whether `tune` has seen it, whatever that changed.
        is_light: Whether its function has only a few operations, on small values.
        only_parses: Whether its function parses a CSV line or an `Example`, and decodes no more.
        is_random: Whether it is known to give other values, or another order, on each pass.
        reads_a_variable: Whether its results can change with a variable.
        upstream: How many of the stages just before it feed it.
        downstream: The methods of the stages that it feeds.
        elements, total_s: What it has done in the whole run, without its upstream.
        element_s: Its own time for one element.
        batch_s: Its own time for one batch of the run, divided by its parallelism.
        fields: How many tensors an element has.
    """

    name: str
    method: str
    file: str | None = None
    line: int | None = None
    length: int | None = None
    asks_parallel: bool = False
    is_autotuned: bool = False
    is_from_a_helper: bool = False
    is_tuned: bool = False
    runs_python: bool = False
    is_light: bool = False
    only_parses: bool = False
    is_random: bool = False
    reads_a_variable: bool = False
    holds_state: bool = False
    buffer_size: int | None = None
    cycle_length: int | None = None
    upstream: int = 0
    downstream: tuple[str, ...] = ()
    parallelism: int | None = None
    elements: int = 0
    total_s: float = 0.0
    element_s: float | None = None
    element_bytes: int | None = None
    batch_s: float | None = None
    fields: int = 1


@dataclass(frozen=True)
class Source:
    """Where the batches came from.

    Attributes:
        kind: `arrays`, `generator`, `indexed`, `tf.data`, `torch` or `torch-iterable`.
        prefetches: Whether the next batch is made while the model works on this one.
        busy_s: Time that the user's code takes to make one batch.
        seen_fraction: The share of the samples in which the user's source was running.
        cpu_fraction: The share of `busy_s` that wanted a core; the rest is I/O.
        memory_bytes: What making a batch takes at its peak.
        is_finite: Whether it is known to end, so that a cache of it would fill.
        loader_workers: The `num_workers` of a PyTorch `DataLoader`.
        stages: Those of a `tf.data` pipeline, in order.
        hot_calls: For each hot line, the full names of what it calls.
        fixed_share: The share of the source's time on lines that do the same in every epoch.
        may_draw: Whether the functions round the hot lines seem to draw random numbers.
        reuse: What the converter's `reuse=` has done, if it is on.
        fills_cache: Whether the converter has a `cache=` that it does not read from yet.
    """

    kind: str | None = None
    prefetches: bool | None = None
    hot_lines: tuple[HotLine, ...] = ()
    busy_s: float | None = None
    cpu_fraction: float | None = None
    memory_bytes: int | None = None
    batch_bytes: int | None = None
    converter: Converter | None = None
    is_finite: bool = False
    loader_workers: int | None = None
    stages: tuple[Stage, ...] = ()
    hot_calls: tuple[frozenset[str], ...] = ()
    fixed_share: float = 0.0
    may_draw: bool = False
    reuse: "ReuseStatus | None" = None
    frozen_draws: tuple[FrozenDraw, ...] = ()
    leaky_split: LeakySplit | None = None
    seen_fraction: float | None = None
    fills_cache: bool = False

    @property
    def is_tuned(self) -> bool:
        """Whether it is a pipeline that `tune` has seen."""
        return any(stage.is_tuned for stage in self.stages)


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
class Stall:
    """One step that took longer than all the others together: in data wait, or else overhead."""

    step: int
    seconds: float
    is_wait: bool


@dataclass(frozen=True)
class DenseTable:
    """The largest embedding that is trained, by an `optimizer` that updates every row."""

    layer: str
    rows: int
    width: int
    optimizer: str


@dataclass(frozen=True)
class Setup:
    """What can be read off the model and its framework.

    Attributes:
        eager: Whether a model that could be compiled runs operation by operation.
        slow_rnns: For each recurrent layer that cuDNN cannot run, the arguments in the way.
        asynchronous: Whether the device may still work after the call that started it returns.
        policy: The dtype policy of most of the model, such as `mixed_float16`.
        cpu_dtypes: The 16-bit types that this CPU computes in.
        data_sizes: The lines at which, under XLA, a size or an index comes from a batch's values.
        frozen_draws: Those in the model's own layers and losses.
    """

    backend: str | None = None
    on_accelerator: bool | None = None
    eager: bool = False
    slow_rnns: Mapping[str, str] = field(default_factory=dict)
    asynchronous: bool = False
    host: str | None = None
    hosts: int = 1
    policy: str | None = None
    cpu_dtypes: frozenset[str] | None = None
    dense_table: DenseTable | None = None
    data_sizes: tuple[tuple[str, int], ...] = ()
    frozen_draws: tuple[FrozenDraw, ...] = ()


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
        validation_setup_s: The longest that Keras has taken to get a pass of validation ready.
        wall_s: The whole run by the clock, with validation and warm-up.
        gpu_cause: Why the model is not on a GPU.
        gpu_unavailable: Why there are no GPU figures.
        other_cores: How many cores other programs have kept busy.
        free_cores: How many of `cores` this run could get beside them.
        iterators: How many times the data has been started afresh.
        slow_first_epoch: The first epoch or pass, if it waited far more and is left out.
        repeats: How many calls in a row, this one included, have come from the same loop.
        caller: Where that loop makes the call.
        frozen_draws: Those in the functions that the loop's body has traced.
        mapped_bytes: How much of mapped files has become resident since warm-up.
        is_finished: Whether the call has run to its end.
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
    validation_setup_s: float = 0.0
    wall_s: float | None = None
    setup: Setup = field(default_factory=Setup)
    gpus: "tuple[CardSummary, ...]" = ()
    gpu_cause: "Cause | None" = None
    gpu_unavailable: str | None = None
    cores: int = 1
    free_memory_bytes: int | None = None
    other_cores: float | None = None
    free_cores: float | None = None
    epochs_planned: int = 1
    iterators: int = 1
    stall: Stall | None = None
    slow_first_epoch: Times | None = None
    repeats: int = 1
    caller: str | None = None
    body: Body = Body()
    frozen_draws: tuple[FrozenDraw, ...] = ()
    growth: Growth | None = None
    mapped_bytes: int | None = None
    is_finished: bool = False

    @property
    def cards(self) -> "list[CardSummary]":
        """The cards that the model works on, or may work on."""
        if self.setup.on_accelerator is False:
            return []
        return [card for card in self.gpus if card.in_use is not False]

    @property
    def consumer(self) -> str:
        """What takes the batches, as the subject of a sentence."""
        return "The loop's body" if self.mode == "watch" else "The model"

    def waits(self, share: float, noise_s: float) -> bool:
        """Whether data wait is at least `share` of a step, and more than noise."""
        times = self.times
        return times.share(times.wait_s) >= share and times.per_step(times.wait_s) >= noise_s
