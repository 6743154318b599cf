"""Sets reports side by side, for the dashboard and the command line alike."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tfthroughput._diagnosis import Report, Straggler, find_straggler, words

_NOTABLE_SHARE = 0.1
_SAME_WORK = 0.03  # Samples are counted from a mean, which a short last batch moves.


@dataclass(frozen=True)
class Speedup:
    """How many times as fast the second run is, and the report key that this was read from."""

    ratio: float
    basis: str

    def sentence(self, first: str, second: str) -> str:
        per_step = ", by step time" if self.basis == "step_ms" else ""
        return f"{second} is {self.ratio:.2f}x as fast as {first}{per_step}."


def speedup(first: Report, second: Report) -> Speedup | None:
    """By samples per second, which allows for batch sizes; `None` if a run is too short to tell."""
    if "too-short" in (first.verdict, second.verdict):
        return None
    for basis, power in (("samples_per_second", 1), ("step_ms", -1)):
        before, after = getattr(first, basis) or 0, getattr(second, basis) or 0
        if before > 0 and after > 0:
            return Speedup((after / before) ** power, basis)
    return None


def wall_s(report: Report) -> float:
    """Returns the length of the whole run: by the clock, or else as the sum of its parts."""
    steps_s = (report.step_ms or 0) * (report.measured_steps or 0) / 1000
    return report.wall_s or steps_s + (report.validation_s or 0) + (report.warmup_s or 0)


def wall_ratio(first: Report, second: Report) -> float | None:
    """Returns how many times as long the first run took, with validation and warm-up."""
    before, after = wall_s(first), wall_s(second)
    return before / after if before > 0 and after > 0 else None


def host_groups(reports: Mapping[str, Report]) -> dict[str, list[Report]]:
    """The hosts that trained together, by the folder that they share; keys are relative paths."""
    groups: dict[str, list[Report]] = {}
    for name, report in reports.items():
        if report.host:
            groups.setdefault(posixpath.dirname(name), []).append(report)
    return {
        folder: group
        for folder, group in groups.items()
        if len({report.host for report in group}) == len(group) > 1
    }


def stragglers(reports: Mapping[str, Report]) -> list[Straggler]:
    return [late for group in host_groups(reports).values() if (late := find_straggler(group))]


def comparison(reports: Mapping[str, Report]) -> str | None:
    """Says which of two runs is faster, in whichever order they come.

    If validation or warm-up gives the whole runs another ratio than their training, it says both.
    `None` if they cannot be compared: different jobs, or hosts of one run.
    """
    jobs = {"fit" if report.mode == "watch" else report.mode for report in reports.values()}
    if len(reports) != 2 or len(jobs) != 1 or host_groups(reports):
        return None
    named = {_quoted(name): report for name, report in reports.items()}
    first, second = named.values()
    whole, asides = wall_ratio(first, second), _outside_training(named)
    if not (gain := speedup(first, second)):
        overall = [_whole_runs(named, whole), *asides] if whole and asides else []
        return " ".join([*overall, "There are too few steps to compare their speed."])
    training = _which_is_faster(list(named), gain)
    if not whole or not asides or abs(math.log(whole / gain.ratio)) < _NOTABLE_SHARE:
        return f"{training[0].upper()}{training[1:]}"
    return " ".join([_whole_runs(named, whole), *asides, f"In training alone, {training}"])


def _whole_runs(reports: Mapping[str, Report], ratio: float) -> str:
    """Calls the shorter run faster only if both did the same work."""
    sizes = [(one.samples_per_second or 0) * (one.step_ms or 0) / 1000 for one in reports.values()]
    counts, unit = [one.steps for one in reports.values()], "step"
    if all(sizes) and not math.isclose(*sizes, rel_tol=_SAME_WORK):
        counts, unit = [round(n * size) for n, size in zip(counts, sizes, strict=True)], "sample"
    if math.isclose(*counts, rel_tol=_SAME_WORK if unit == "sample" else 0):
        lengths = " against ".join(map(_length, sorted(map(wall_s, reports.values()))))
        faster = _which_is_faster(list(reports), Speedup(ratio, "wall_s")).removesuffix(".")
        return f"Over the whole run, {faster}: {lengths}."
    lengths = ", and ".join(
        f"{name} took {_length(wall_s(one))} for {words.counted(count, unit)}"
        for (name, one), count in zip(reports.items(), counts, strict=True)
    )
    return f"In all, {lengths}: a ratio of {max(ratio, 1 / ratio):.2f}x."


def _quoted(name: str) -> str:
    return "the log folder itself" if name == "." else f"“{name}”"


def _length(seconds: float) -> str:
    return f"{seconds:.1f} s" if 0.1 <= seconds < 100 else words.duration(seconds)


def _which_is_faster(names: Sequence[str], gain: Speedup) -> str:
    slower, faster = names
    if gain.ratio < 1:
        slower, faster, gain = faster, slower, Speedup(1 / gain.ratio, gain.basis)
    if round(gain.ratio, 2) == 1:
        return "the two runs are equally fast."
    return gain.sentence(slower, faster)


def _outside_training(reports: Mapping[str, Report]) -> list[str]:
    """Returns a sentence on validation, and one on warm-up, if it is a notable part of a run."""
    sentences = []
    for label, key in (("Validation", "validation_s"), ("Warm-up", "warmup_s")):
        seconds = {name: getattr(report, key) or 0 for name, report in reports.items()}
        if any(seconds[name] > _NOTABLE_SHARE * wall_s(one) for name, one in reports.items()):
            parts = (f"{_length(s) if s else 'none'} of {n}" for n, s in seconds.items())
            sentences.append(f"{label} took {' and '.join(parts)}.")
    return sentences


def default_choice(names: Sequence[str]) -> list[str]:
    """Of runs from oldest to newest, the newest that trains. Two are taken for before and after."""
    training = [name for name in names if not {"evaluate", "predict"} & set(name.split("/")[-2:])]
    names = training or names
    return list(names if len(names) == 2 else names[-1:])
