"""Turns measurements into a verdict, its evidence and the next step."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tfthroughput._diagnosis import loop_body, prediction, words
from tfthroughput._diagnosis.circumstances import CIRCUMSTANCE_RULES
from tfthroughput._diagnosis.feeding import (
    Advice,
    feeding_advice,
    minor_wait_advice,
    validation_advice,
)
from tfthroughput._diagnosis.finding import Finding
from tfthroughput._diagnosis.findings import RULES, TRY_SETTINGS
from tfthroughput._diagnosis.less_work import hit_rate, reuse_is_full, slow_call
from tfthroughput._diagnosis.measurements import Measurements, Times
from tfthroughput._diagnosis.mistakes import MISTAKE_RULES
from tfthroughput._diagnosis.pipeline import PIPELINE_RULES, shuffled_validation
from tfthroughput._diagnosis.report import SCHEMA, Report
from tfthroughput._diagnosis.stages import stage_rows
from tfthroughput._diagnosis.thresholds import Thresholds

_LIMITS = Thresholds()
Problems = Mapping[str, Finding]
# The findings that give the next step under each verdict, the first of them that is present.
_LEADING = {
    "input-bound": ("predict-in-a-loop", "retracing", "eager-in-source", "wide-batches"),
    "validation-bound": ("shuffled-validation",),
    "callback-bound": ("predict-in-a-loop", "retracing", "slow-callback"),
    "overhead-bound": ("validation-leak", "frozen-random", "retracing", "small-steps"),
}


def _waits(run: Measurements, share: float, limits: Thresholds) -> bool:
    return run.waits(share, limits.noise_s)


def _is_brief_call(run: Measurements) -> bool:
    """Whether it is a whole `evaluate` or `predict`, which cannot be asked to run for longer."""
    return run.is_finished and run.mode in ("evaluate", "predict") and run.steps > 0


def _whole_validation_s(run: Measurements) -> float:
    """Validation with the start and end of each pass, once the first pass no longer dominates."""
    validation = run.validation
    return run.validation_s - validation.warmup_s if validation and validation.epochs > 2 else 0.0


def _validation_share(run: Measurements) -> float:
    """Both sides are scaled up to all their steps, as if there had been no warm-up."""
    if not (validation := run.validation):
        return 0.0
    spent_s = validation.times.per_step(validation.times.total_s) * validation.steps
    spent_s = max(spent_s, _whole_validation_s(run))
    return spent_s / (spent_s + run.times.per_step(run.times.total_s) * run.steps or 1)


def _verdict(run: Measurements, problems: Problems, limits: Thresholds) -> str:
    times = run.times
    enough = times.steps >= limits.enough_steps
    if not enough and (not times.steps or times.total_s < limits.enough_s):
        return "too-short"
    validation_s = run.validation.times.total_s if run.validation else 0.0
    validation_s = max(validation_s, _whole_validation_s(run))
    if _validation_share(run) >= limits.validation_share and validation_s >= limits.brief_s:
        return "validation-bound"
    if not run.split:
        return "unknown"
    losses = {}
    if _waits(run, limits.bound_share, limits):
        losses["input-bound"] = times.wait_s
    if "slow-callback" in problems and times.share(times.callback_s) >= limits.bound_share:
        losses["callback-bound"] = times.callback_s
    heavy = times.share(times.overhead_s) >= limits.overhead_share
    if problems.keys() & {"retracing", "small-steps"} or (
        heavy and times.overhead_s >= limits.brief_s and times.steps >= 2 * limits.enough_steps
    ):
        losses["overhead-bound"] = times.overhead_s
    if losses:
        return max(losses, key=losses.__getitem__)
    # The first few batches are made ahead of time, so they cannot show that the source keeps up.
    return "compute-bound" if enough else "too-short"


def _summary(run: Measurements, verdict: str, problems: Problems, limits: Thresholds) -> str:
    times = run.times
    step = words.duration(times.per_step(times.total_s))
    needs = f"{run.consumer} needs {words.duration(times.per_step(times.compute_s))}."
    if verdict == "too-short" and _is_brief_call(run):
        length = words.duration(times.total_s + run.warmup_s)
        return f"{run.mode}() took {length} for {words.counted(run.steps, 'step')}."
    if verdict == "too-short":
        return f"Too short to judge: {words.counted(times.steps, 'step')} after warm-up."
    if verdict == "unknown":
        return f"Each step takes {step}. How that splits is not available with this Keras."
    if verdict == "validation-bound":
        return (
            f"Validation-bound: {_validation_share(run):.0%} of the time goes to validation, "
            f"which has taken {words.duration(run.validation_s)}. A training step takes {step}."
        )
    if verdict == "input-bound":
        share = times.share(times.wait_s)
        return f"Input-bound: {share:.0%} of each {step} step is spent waiting for data. {needs}"
    if verdict == "callback-bound":
        share = times.share(times.callback_s)
        return f"Callback-bound: {share:.0%} of each {step} step is spent in callbacks. {needs}"
    if verdict == "overhead-bound":
        share = times.share(times.overhead_s)
        if "small-steps" in problems:
            return f"Overhead-bound: at {step} each, the steps are too small to keep a device busy."
        what = "between steps and epochs"
        if "retracing" in problems:
            what, share = "compiling", max(share, loop_body.tracing_share(run))
        return f"Overhead-bound: {share:.0%} of each {step} step is spent {what}."
    share = times.share(times.compute_s)
    summary = f"Compute-bound: {run.consumer.lower()} takes {share:.0%} of each {step} step."
    if problems or _waits(run, limits.minor_share, limits):
        return summary
    where = " on this host" if run.setup.hosts > 1 else ""
    return f"{summary} Nothing is wrong{where} outside {run.consumer.lower()}."


def _next_step(run: Measurements, verdict: str, problems: Problems, limits: Thresholds) -> Advice:
    for code in ("gpu-not-used", *_LEADING.get(verdict, ())):
        if code in problems:
            return Advice(problems[code].fix)
    if verdict == "input-bound":
        return feeding_advice(run, limits)
    if verdict == "validation-bound" and run.validation:
        text = "Validate less often (validation_freq=) or on less data (validation_steps=)."
        every = min(10, run.epochs_planned)  # With more, the run would never validate.
        if every == 1:
            text = "Validate on less data (validation_steps=)."
        elif run.validation.steps <= limits.enough_steps * run.validation.epochs:
            text = f"Validate less often (validation_freq={every}), since each pass is set up anew."
        if _waits(run.validation, limits.bound_share, limits):
            share = run.validation.times.share(run.validation.times.wait_s)
            machine = ("cores", "free_cores", "free_memory_bytes")
            validation = replace(run.validation, **{name: getattr(run, name) for name in machine})
            text = (
                f"Validation waits for data {share:.0%} of its time. "
                f"{validation_advice(validation, limits)} Or {text[0].lower()}{text[1:]}"
            )
        gain = 1 / max(0.01, 1 - _validation_share(run))
        return Advice(f"{text} Epochs would be up to {gain:.1f}x as fast.")
    if verdict == "overhead-bound":
        return Advice(
            "Use longer epochs or larger batches, so that fixed costs are paid less often."
        )
    if problems:
        first = next(iter(problems.values()))
        return Advice(first.fix, first.step_s)
    if verdict == "too-short" and _is_brief_call(run):
        return Advice("Nothing. To see how its time splits, give it more batches.")
    if verdict == "too-short":
        return Advice(f"Run at least {4 * limits.enough_steps} steps.")
    if verdict == "unknown":
        return Advice("Time the data alone with watch(), or try a newer tfthroughput.")
    if _waits(run, limits.minor_share, limits):
        return minor_wait_advice(run, limits)
    if run.setup.hosts > 1:
        return Advice(
            "Time spent waiting for other hosts counts as compute here. To see if one holds the "
            "rest back, run `tfthroughput report` on the folder with every host's logs."
        )
    text = "Only other settings, a cheaper model or a faster device can be faster."
    if run.mode == "watch":
        return Advice(f"{text} For a Keras model, {TRY_SETTINGS}")
    return Advice(f"{text} {TRY_SETTINGS}" if run.mode == "fit" else text)


def _parts_ms(times: Times, split: bool) -> dict[str, float | None]:
    parts = {
        "data_wait_ms": times.wait_s,
        "compute_ms": times.compute_s,
        "callback_ms": times.callback_s,
        "overhead_ms": times.overhead_s,
    }
    return {name: 1000 * times.per_step(s) if split else None for name, s in parts.items()}


def rates(times: Times, split: bool) -> dict[str, float | None]:
    """The figures of some steps, by the names that they have in TensorBoard and in reports."""
    return {
        "step_ms": 1000 * times.per_step(times.total_s),
        **_parts_ms(times, split),
        "samples_per_second": times.samples / times.total_s if times.samples else None,
    }


def _timeline(run: Measurements) -> list[dict[str, Any]]:
    points, step = [], run.steps - sum(stretch.times.steps for stretch in run.timeline)
    for stretch in run.timeline:
        step += stretch.times.steps
        figures = rates(stretch.times, run.split)
        points.append({"step": step} | {k: v and round(v, 3) for k, v in figures.items()})
    return points


def diagnose(run: Measurements, limits: Thresholds = _LIMITS) -> Report:
    """The report on a run."""
    rules = (*MISTAKE_RULES, *RULES, *PIPELINE_RULES, shuffled_validation, *CIRCUMSTANCE_RULES)
    rules += (reuse_is_full, slow_call)
    findings = [finding for rule in rules if (finding := rule(run, limits))]
    findings.sort(key=lambda finding: finding.severity != "problem")
    problems = {f.code: f for f in findings if f.severity == "problem"}
    verdict = _verdict(run, problems, limits)
    if verdict == "validation-bound":  # Quicker training steps would not help.
        findings = [finding for finding in findings if finding.code != "small-steps"]
    advice = _next_step(run, verdict, problems, limits)
    times = run.times
    # The evidence is about the data that holds the run back, if any does.
    fed = run.validation if verdict == "validation-bound" and run.validation else run
    starved = _waits(fed, limits.minor_share, limits)
    source = fed.source
    figures = rates(times, run.split) if times.steps else {}

    def fraction(seconds: float) -> float | None:
        return times.share(seconds) if times.steps and run.split else None

    return Report(
        {
            "schema": SCHEMA,
            "verdict": verdict,
            "summary": _summary(run, verdict, problems, limits),
            "next_step": advice.text,
            "mode": run.mode,
            "backend": run.setup.backend,
            "host": run.setup.host,
            "steps": run.steps,
            "measured_steps": times.steps,
            "step_ms": figures.get("step_ms"),
            "expected_step_ms": advice.step_s and 1000 * advice.step_s,
            "expected_step_range_ms": advice.step_s
            and [1000 * seconds for seconds in prediction.step_range_s(advice.step_s)],
            "samples_per_second": figures.get("samples_per_second"),
            "data_wait_fraction": fraction(times.wait_s),
            "compute_fraction": fraction(times.compute_s),
            "callback_fraction": fraction(times.callback_s),
            "overhead_fraction": fraction(times.overhead_s),
            "validation_s": run.validation_s,
            "warmup_s": run.warmup_s,
            "wall_s": run.wall_s,
            "findings": [
                {key: getattr(finding, key) for key in ("code", "message", "fix", "severity")}
                for finding in findings
            ],
            "stages": stage_rows(fed, limits),
            "hot_lines": [asdict(line) for line in source.hot_lines] if starved else [],
            "source_cpu_fraction": source.cpu_fraction if starved else None,
            "source_memory_bytes": source.memory_bytes if starved else None,
            "batch_bytes": source.batch_bytes,
            "converter": run.source.converter and asdict(run.source.converter),
            "reuse_hit_rate": hit_rate(run),
            "on_accelerator": run.setup.on_accelerator,
            "asynchronous": run.setup.asynchronous,
            "gpus": [asdict(card) for card in run.gpus],
            "gpus_unavailable": run.gpu_unavailable,
            "timeline": _timeline(run),
        }
    )
