"""The step time to expect once a source is spread over the cores."""

from tfthroughput._diagnosis import words
from tfthroughput._diagnosis.measurements import Measurements

# Handing data over costs something, although a source is often a little quicker in a process of its
# own. So the range leans towards slower, and reaches 25% either way from its middle.
_QUICKEST, _SLOWEST = 0.82, 1.36
_LEAST_GAIN = 0.1


def _source_cpu_s(run: Measurements) -> float:
    """The source wanted a core for this long. Where it had to share one, it needs less."""
    busy_s = min(run.source.busy_s or 0.0, run.times.per_step(run.times.total_s))
    return busy_s * (run.source.cpu_fraction or 0.0)


def step_s(run: Measurements, source_s: float) -> float:
    """The tightest of three limits: the model, the cores, and `source_s` for a batch."""
    times = run.times
    cpu_s = run.cpu_s if run.cpu_s and _is_shared(run) else max(run.cpu_s, _source_cpu_s(run))
    limits_s = (times.per_step(times.total_s - times.wait_s), cpu_s / _own_cores(run), source_s)
    return min(times.per_step(times.total_s), max(limits_s))


def _own_cores(run: Measurements) -> float:
    return run.cores if run.free_cores is None else run.free_cores


def _is_shared(run: Measurements) -> bool:
    return _own_cores(run) < 0.85 * run.cores


def step_range_s(seconds: float) -> tuple[float, float]:
    return _QUICKEST * seconds, _SLOWEST * seconds


def is_a_gain(run: Measurements, seconds: float) -> bool:
    return seconds <= (1 - _LEAST_GAIN) * run.times.per_step(run.times.total_s)


def _cores(run: Measurements) -> str:
    cores = "this one core" if run.cores == 1 else f"these {run.cores} cores"
    return f"{cores}, shared with other programs as now" if _is_shared(run) else cores


def no_gain(run: Measurements) -> str:
    return f"on {_cores(run)}, workers would gain little"


def sentence(run: Measurements, seconds: float) -> str:
    quickest, slowest = map(words.duration, step_range_s(seconds))
    return f"On {_cores(run)}, expect {quickest} to {slowest} a step."


def at_best(run: Measurements) -> str:
    fed_s = run.times.per_step(run.times.total_s - run.times.wait_s)
    return f"With no waiting, a step would take {words.duration(fed_s)}."
