"""Sets reports side by side, for the dashboard and the command line alike."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from tfthroughput._diagnosis import Report, Straggler, find_straggler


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
