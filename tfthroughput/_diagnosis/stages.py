"""Which stage of a `tf.data` pipeline holds the others back."""

from collections.abc import Sequence
from typing import Any

from tfthroughput._diagnosis.measurements import Measurements, Stage
from tfthroughput._diagnosis.thresholds import Thresholds
from tfthroughput._util.usercode import place

# The user did not write these, or they do no work.
_HIDDEN = ("with_options", "restructured", "dataset_v1_adapter")


def label(stage: Stage) -> str:
    """A stage as a sentence names it."""
    if stage.file is None or stage.line is None:
        return stage.name
    return f"{stage.name} at {place(stage.file, stage.line)}"


def upstream_of(stage: Stage, stages: Sequence[Stage]) -> Sequence[Stage]:
    index = next(n for n, one in enumerate(stages) if one is stage)
    return stages[index - stage.upstream : index]


def limiting_stage(run: Measurements, limits: Thresholds) -> Stage | None:
    """The slowest stage, if the run waits for data and the stages' times account for that."""
    timed = [stage for stage in run.source.stages if stage.batch_s]
    if not timed or not run.waits(limits.minor_share, limits.noise_s):
        return None
    wait_s = run.times.per_step(run.times.wait_s)
    # The counters leave out the time that it takes to hand each element on.
    elements = sum(
        s.batch_s * (s.parallelism or 1) / s.element_s for s in timed if s.batch_s and s.element_s
    )
    accounted_s = sum(stage.batch_s or 0.0 for stage in timed) + elements * limits.hand_over_s
    if accounted_s < limits.explained_share * wait_s:
        return None
    return max(timed, key=lambda stage: stage.batch_s or 0.0)


def stage_rows(run: Measurements, limits: Thresholds) -> list[dict[str, Any]]:
    """`stages` as a report has them."""
    stages, limiting = run.source.stages, limiting_stage(run, limits)
    total_s = sum(stage.batch_s or 0.0 for stage in stages)
    return [
        {
            "name": stage.name,
            "file": stage.file,
            "line": stage.line,
            "share": stage.batch_s / total_s if total_s and stage.batch_s is not None else None,
            "ms_per_element": None if stage.element_s is None else 1000 * stage.element_s,
            "parallelism": stage.parallelism,
            "is_limiting": stage is limiting if total_s else None,
        }
        for stage in stages
        if stage.method not in _HIDDEN
    ]
