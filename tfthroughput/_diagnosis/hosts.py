"""Compares the reports of hosts that train together."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfthroughput._diagnosis import words
from tfthroughput._diagnosis.report import Report
from tfthroughput._diagnosis.thresholds import Thresholds

_LIMITS = Thresholds()


@dataclass(frozen=True)
class Straggler:
    """The host that the others wait for.

    Attributes:
        host: Its name, as in its report.
        delay_ms: How much later than a typical other host it starts each step's work.
        message: The same as a sentence, with the cause.
    """

    host: str
    delay_ms: float
    message: str


def find_straggler(
    reports: Iterable[Report | Mapping[str, Any]], limits: Thresholds = _LIMITS
) -> Straggler | None:
    """Names the host that holds the others back, given the reports of one run or their dicts.

    Hosts in step with each other all have the same step time, and wait for each other inside the
    model. So the late one is the one that spends the most time outside it. A host whose device is
    slow cannot be told from the rest in this way.
    """
    causes = {"data_wait": "its data", "callback": "its callbacks", "overhead": "overhead"}
    outside_ms: dict[str, dict[str, float]] = {}
    step_ms = 0.0
    for given in reports:
        report = given if isinstance(given, Report) else Report(given)
        if report.host and report.step_ms and report.verdict != "too-short":
            shares = {why: getattr(report, f"{key}_fraction") for key, why in causes.items()}
            if None not in shares.values():
                outside_ms[report.host] = {k: v * report.step_ms for k, v in shares.items()}
                step_ms = max(step_ms, report.step_ms)
    if len(outside_ms) < 2:
        return None
    host = max(outside_ms, key=lambda name: sum(outside_ms[name].values()))
    late = outside_ms.pop(host)
    others_ms = statistics.median(sum(parts.values()) for parts in outside_ms.values())
    delay_ms = sum(late.values()) - others_ms
    if delay_ms < max(limits.bound_share * step_ms, 1000 * limits.noise_s):
        return None
    return Straggler(
        host,
        delay_ms,
        f"The other hosts wait for {host}, which is {words.duration(delay_ms / 1000)} late in each "
        f"{words.duration(step_ms / 1000)} step because of {max(late, key=late.__getitem__)}.",
    )
