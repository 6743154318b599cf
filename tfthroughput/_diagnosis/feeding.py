"""What to do about a source that cannot keep up, and what to expect from it."""

from dataclasses import dataclass

from tfthroughput._diagnosis import loop_body, prediction, words
from tfthroughput._diagnosis.circumstances import long_stall
from tfthroughput._diagnosis.less_work import reuse_gain
from tfthroughput._diagnosis.measurements import Converter, Measurements
from tfthroughput._diagnosis.pipeline import PIPELINE_RULES
from tfthroughput._diagnosis.prediction import at_best
from tfthroughput._diagnosis.stages import is_repeatable, label, limiting_stage
from tfthroughput._diagnosis.thresholds import Thresholds


@dataclass(frozen=True)
class Advice:
    text: str
    step_s: float | None = None


def _workers_that_fit(run: Measurements, limits: Thresholds) -> int:
    if not run.source.memory_bytes or run.free_memory_bytes is None:
        return limits.most_workers
    return min(limits.most_workers, max(1, run.free_memory_bytes // run.source.memory_bytes))


def _memory_advice(run: Measurements, limits: Thresholds) -> str | None:
    """What to do first, if the source needs too much memory to be run many times over."""
    source, workers = run.source, _workers_that_fit(run, limits)
    if not source.memory_bytes or run.free_memory_bytes is None:
        return None
    first, needs = "Make the first line above do less.", words.size(source.memory_bytes)
    if workers < max(2, min(run.cores, limits.few_workers)):
        free = words.size(run.free_memory_bytes)
        return f"{first} More workers would exhaust RAM: each needs {needs}, and {free} is free."
    waste = source.memory_bytes / (source.batch_bytes or source.memory_bytes)
    if source.memory_bytes >= limits.large_loader_bytes and waste >= limits.wasteful_ratio:
        return (
            f"{first} The loader goes through {waste:,.0f} times the data that it delivers. "
            f"Each worker would need {needs}, and RAM has room for {workers}."
        )
    return None


def _spread(run: Measurements, limits: Thresholds, action: str) -> Advice:
    """Advises `action`, which runs Python in workers, if that would help."""
    if run.source.busy_s is None:
        return Advice(f"{action}. {at_best(run)}")
    if text := _memory_advice(run, limits):
        return Advice(f"{text} {at_best(run)}")
    step_s = prediction.step_s(run, run.source.busy_s / _workers_that_fit(run, limits))
    if not prediction.is_a_gain(run, step_s):
        text = f"Make the lines above do less, or get more cores: {prediction.no_gain(run)}."
        return Advice(f"{text} {at_best(run)}", step_s)
    # Only the converter can tell whether a source can be split.
    return Advice(
        f"{action}. {prediction.sentence(run, step_s)} If it says that the source cannot be split, "
        "expect that only after the edit that it names.",
        step_s,
    )


def _is_idle(converter: Converter) -> bool:
    is_known = converter.strategy != "serial" and converter.busy_fraction is not None
    return is_known and (converter.busy_fraction or 0) < 0.5


def _for_converted(run: Measurements, converter: Converter, limits: Thresholds) -> str:
    source = run.source
    if converter.strategy == "serial":
        return " ".join(converter.reason.split()) or "The source runs in one piece."
    waits = source.cpu_fraction is not None and source.cpu_fraction < limits.cpu_source_fraction
    needed = 0 if waits else min(run.cores, converter.workers)
    if run.free_cores is not None and run.free_cores < needed / 2:
        return "Other programs hold the cores that the workers need. Stop them, or wait for them."
    if _is_idle(converter):
        text = "The workers are mostly idle, as they are between epochs: use more steps an epoch"
        if converter.strategy == "rewritten":
            text += ", or see in explain() whether the slow lines are cursor or tail"
        return f"{text}."
    if waits:
        return (
            "The workers are often off the CPU. Unless other programs hold the cores, that is "
            "I/O: raise workers=, or use faster storage."
        )
    if converter.workers < run.cores - 1:
        return f"Only {converter.workers} of {run.cores} cores have a worker: raise workers=."
    return "More workers would find no free core. Make the source do less, or get more cores."


def _for_torch_loader(run: Measurements, workers: int, limits: Thresholds) -> str:
    cpu_fraction = run.source.cpu_fraction
    waits = cpu_fraction is not None and cpu_fraction < limits.cpu_source_fraction
    wanted = min(max(run.cores, limits.parallel_reads * waits), _workers_that_fit(run, limits))
    if workers >= wanted:
        return (
            f"The DataLoader has {words.counted(workers, 'worker')} already. Make its dataset do "
            "less, or get more cores or faster storage."
        )
    text = f"Give the DataLoader num_workers={wanted} and persistent_workers=True."
    if run.source.kind == "torch-iterable":
        text += " Have its dataset split itself by get_worker_info(), or each worker repeats it."
    return text


def _for_pipeline(run: Measurements, limits: Thresholds) -> Advice:
    for rule in PIPELINE_RULES:
        if (found := rule(run, limits)) and found.severity == "problem":
            if found.code == "python-in-pipeline" and (text := _memory_advice(run, limits)):
                return Advice(f"{text} {at_best(run)}")
            if found.code != "cache-after-random":
                return Advice(found.fix, found.step_s)
    if stage := limiting_stage(run, limits):
        if "cache" in stage.downstream and run.epochs <= 1:
            text = f"Nothing: {label(stage)} is filling a cache, which later epochs will read."
        else:
            text = f"Make {label(stage)} do less, or get more cores or faster storage."
            if (stage.parallelism or 1) > 1 and not stage.asks_parallel:
                text += " TensorFlow has made it parallel already."
        return Advice(f"{text} {at_best(run)}")
    if run.source.is_tuned:
        return Advice(
            "The dataset is tuned already. If tune() left a step as it is, remove the cause that "
            f"it printed. Else do less, or get more cores or faster storage. {at_best(run)}"
        )
    action = "Wrap the dataset in tfthroughput.tune()"
    if run.source.hot_lines:
        return _spread(run, limits, action)
    return Advice(
        f"{action}, which gives its map() and interleave() calls num_parallel_calls, and check the "
        f"storage. {at_best(run)}"
    )


def _beyond_workers(run: Measurements, limits: Thresholds) -> str | None:
    """Returns the next step for a wait that no number of workers would shorten."""
    if found := loop_body.predict_in_a_loop(run, limits):
        return found.fix
    stall = long_stall(run, limits)
    if stall and run.stall and run.stall.is_wait and run.stall.seconds <= run.times.wait_s:
        rest_s = run.times.wait_s - run.stall.seconds
        if rest_s < limits.minor_share * (run.times.total_s - run.stall.seconds):
            return f"The other steps do not wait. {stall.fix}"
    models = [line for line in run.body.lines if line.in_source and line.call not in (None, "save")]
    if models and sum(line.share for line in models) >= run.times.share(run.times.wait_s) / 2:
        return (
            f"{loop_body.label(loop_body.busiest(models))} runs a model, which workers cannot. "
            "Call it once for each batch, or make it a part of the model that trains."
        )
    return None


def feeding_advice(run: Measurements, limits: Thresholds, what: str = "") -> Advice:
    """The next step for a run that waits for its data."""
    source = run.source
    if text := _beyond_workers(run, limits):
        return Advice(f"{text} {at_best(run)}")
    if source.converter:
        text = _for_converted(run, source.converter, limits)
        step_s = run.times.per_step(run.times.total_s)
        if source.reuse and source.reuse.is_filling and not source.reuse.is_full:
            text = (
                "Go on: reuse is filling its store, and helps from the second pass over the data."
            )
        if source.fills_cache and run.epochs <= 1 and source.converter.strategy != "mapped":
            text = "Go on: the cache is filling, and later epochs will read it."
        # A tuned pipeline takes no `reuse=`.
        if not source.is_tuned and (gain := reuse_gain(run, limits, step_s)):
            is_serial = source.converter.strategy == "serial"
            return Advice(f"{text} {gain[0]}") if is_serial else Advice(*gain)
    elif source.loader_workers is not None:
        text = _for_torch_loader(run, source.loader_workers, limits)
    elif source.kind == "arrays":
        text = "Slicing and copying the arrays is slow. Keep them in RAM, and in a small dtype."
    elif source.kind == "tf.data":
        return _for_pipeline(run, limits)
    else:
        what = what or ("the generator" if source.kind == "generator" else "the source")
        advice = _spread(run, limits, f"Wrap {what} in to_tf_dataset()")
        gain = reuse_gain(run, limits, advice.step_s) if advice.step_s else None
        return Advice(f"{advice.text} {gain[0]}", advice.step_s) if gain else advice
    return Advice(f"{text} {at_best(run)}")


def minor_wait_advice(run: Measurements, limits: Thresholds) -> Advice:
    """The next step for a compute-bound run that still waits a little for its data."""
    share, advice = run.times.share(run.times.wait_s), feeding_advice(run, limits)
    return Advice(
        f"{run.consumer} is the limit: removing the wait for data would save {share:.0%} of a step "
        f"at most. As for that wait: {advice.text}",
        advice.step_s,
    )


def validation_advice(validation: Measurements, limits: Thresholds) -> str:
    """The next step for validation that waits for its data."""
    source, converter = validation.source, validation.source.converter
    is_cached = any(stage.method == "cache" for stage in source.stages)
    if converter and _is_idle(converter) and (not source.is_finite or source.may_draw):
        return (
            "Its own workers are mostly idle, since each pass starts them anew. Load it once and "
            "pass it as arrays, if it fits in memory."
        )
    # An endless source, cut short by `validation_steps`, would never fill a cache.
    if not source.is_finite or is_cached or source.kind == "arrays":
        return feeding_advice(validation, limits, "the validation data").text
    if source.kind == "tf.data" and not source.converter:
        if is_repeatable(source.stages):
            return "End its dataset with .cache(), if it fits in memory."
    elif source.hot_lines and not source.may_draw and source.loader_workers is None:
        action = "Feed it through to_tf_dataset(..., cache=True)"
        if source.is_tuned:
            action = "End its dataset with .cache()"
        elif source.converter:
            action = "Give its to_tf_dataset() cache=True"
        return f"{action}, if it fits in memory and is the same in every epoch."
    return feeding_advice(validation, limits, "the validation data").text
