"""What to do about a source that cannot keep up, and what to expect from it."""

from dataclasses import dataclass

from tfthroughput._diagnosis import words
from tfthroughput._diagnosis.measurements import Measurements
from tfthroughput._diagnosis.thresholds import Thresholds


@dataclass(frozen=True)
class Advice:
    text: str
    step_s: float | None = None


def _source_cpu_s(run: Measurements) -> float:
    """At least this much, even if other programs kept the source from a core."""
    busy_s = min(run.source.busy_s or 0.0, run.times.per_step(run.times.total_s))
    return busy_s * (run.source.cpu_fraction or 0.0)


def _converted_step_s(run: Measurements, workers: int) -> float:
    """The step time with the source on `workers` processes: the tightest of three limits."""
    times, source = run.times, run.source
    model_s = times.per_step(times.total_s - times.wait_s)
    cores_s = max(run.cpu_s, _source_cpu_s(run)) / run.cores
    workers_s = (source.busy_s or 0.0) / workers
    return min(times.per_step(times.total_s), max(model_s, cores_s, workers_s))


def _convert(run: Measurements, limits: Thresholds, what: str) -> Advice:
    source, now_s = run.source, run.times.per_step(run.times.total_s)
    if source.busy_s is None:
        return Advice(f"Wrap {what} in to_tf_dataset(). {_at_best(run)}")
    workers = limits.most_workers
    if source.memory_bytes and run.free_memory_bytes is not None:
        workers = min(workers, max(1, run.free_memory_bytes // source.memory_bytes))
        needs = words.size(source.memory_bytes)
        first = "Make the first line above do less."
        if workers < max(2, min(run.cores, limits.few_workers)):
            return Advice(
                f"{first} More workers would exhaust RAM: each needs {needs}, and "
                f"{words.size(run.free_memory_bytes)} is free. {_at_best(run)}"
            )
        waste = source.memory_bytes / (source.batch_bytes or source.memory_bytes)
        if source.memory_bytes >= limits.large_loader_bytes and waste >= limits.wasteful_ratio:
            return Advice(
                f"{first} The loader goes through {waste:,.0f} times the data that it delivers. "
                f"Each worker would need {needs}, and RAM has room for {workers}. {_at_best(run)}"
            )
    step_s = _converted_step_s(run, workers)
    cores = "this one core" if run.cores == 1 else f"these {run.cores} cores"
    if step_s > (1 - limits.minor_share) * now_s:
        return Advice(
            f"Make the lines above do less, or get more cores: on {cores}, workers would gain "
            f"little. {_at_best(run)}",
            step_s,
        )
    expect = f"On {cores}, expect about {words.duration(step_s)} a step."
    return Advice(f"Wrap {what} in to_tf_dataset(). {expect}", step_s)


def _at_best(run: Measurements) -> str:
    fed_s = run.times.per_step(run.times.total_s - run.times.wait_s)
    return f"With no waiting, a step would take {words.duration(fed_s)}."


def feeding_advice(run: Measurements, limits: Thresholds) -> Advice:
    """The next step for a run that waits for its data."""
    source = run.source
    if converter := source.converter:
        if converter.strategy == "serial":
            text = " ".join(converter.reason.split()) or "The source runs in one piece."
        elif converter.busy_fraction is not None and converter.busy_fraction < 0.5:
            text = (
                "The workers are mostly idle, so more would not help. Use longer passes, or see "
                "in explain() whether the slow lines are cursor or tail, which workers don't share."
            )
        elif source.cpu_fraction is not None and source.cpu_fraction < limits.cpu_source_fraction:
            text = (
                "The workers are often off the CPU. Unless other programs hold the cores, that is "
                "I/O: raise workers=, or use faster storage."
            )
        elif converter.workers < run.cores - 1:
            text = f"Only {converter.workers} of {run.cores} cores have a worker: raise workers=."
        else:
            text = (
                "The cores are the limit. Make the source do less, keep its fixed part with "
                "cache=, or get more cores."
            )
    elif source.kind == "arrays":
        text = "Slicing and copying the arrays is slow. Keep them in RAM, and in a small dtype."
    elif source.kind == "tf.data" and not source.hot_lines:
        text = (
            "Give each map() num_parallel_calls=tf.data.AUTOTUNE, cache() what is the same in "
            "every epoch, and check the storage."
        )
    elif source.kind == "tf.data":
        what = "the Python that feeds the tf.data pipeline"
        return _convert(run, limits, what)
    else:
        return _convert(
            run, limits, "the generator" if source.kind == "generator" else "the source"
        )
    return Advice(f"{text} {_at_best(run)}")
