"""Reads from TensorBoard's data provider everything that the page shows."""

import json
import math
import posixpath
from collections.abc import Collection, Sequence
from typing import Any

from tensorboard import plugin_util
from tensorboard.data.provider import RunTagFilter

from tfthroughput._diagnosis import Report, ReportError, text
from tfthroughput._events import FORMAT_VERSION, PLUGIN_NAME, REPORT_TAG
from tfthroughput.dashboard import runs

_POINTS = 1000
_TAG_PREFIXES = ("throughput/", "gpu/")
# Other tools log under these prefixes too. A run is ours if it has a report or a tag like these.
_OUR_SUFFIXES = ("throughput/step_ms", "/utilization_percent", "/memory_used_bytes")


class Logs:
    """TensorBoard's logs, for the length of one request."""

    def __init__(self, provider: Any, environ: dict[str, Any]) -> None:
        self._provider = provider
        self._context = plugin_util.context(environ)
        self._experiment = plugin_util.experiment_id(environ)
        self._scalars = self._ask("list_scalars", "scalars")

    def _ask(self, method: str, plugin: str, **options: Any) -> Any:
        return getattr(self._provider, method)(
            self._context, experiment_id=self._experiment, plugin_name=plugin, **options
        )

    def names(self) -> list[str]:
        """The monitored runs, the one last written to at the end."""
        written: dict[str, float] = {}
        for listing in (self._scalars, self._ask("list_tensors", PLUGIN_NAME)):
            for name, tags in listing.items():
                for tag, series in tags.items():
                    if tag == REPORT_TAG or (
                        tag.startswith(_TAG_PREFIXES) and tag.endswith(_OUR_SUFFIXES)
                    ):
                        written[name] = max(written.get(name, 0), series.max_wall_time or 0)
        return sorted(written, key=lambda name: (written[name], name))

    def reports(self, names: Collection[str]) -> dict[str, Report | str]:
        """The last report of each of these runs that has one, or why it cannot be read."""
        wanted = RunTagFilter(runs=names, tags=[REPORT_TAG])
        found = self._ask("read_tensors", PLUGIN_NAME, downsample=1, run_tag_filter=wanted)
        return {
            name: _decode(tags[REPORT_TAG][-1].numpy)
            for name, tags in found.items()
            if tags.get(REPORT_TAG)
        }

    def series(self, name: str) -> dict[str, dict[str, list[float]]]:
        tags = [tag for tag in self._scalars.get(name, ()) if tag.startswith(_TAG_PREFIXES)]
        wanted = RunTagFilter(runs=[name], tags=tags)
        found = self._ask("read_scalars", "scalars", downsample=_POINTS, run_tag_filter=wanted)
        result = {}
        for tag, points in found.get(name, {}).items():
            values = {point.step: point.value for point in points if math.isfinite(point.value)}
            if steps := sorted(values):
                result[tag] = {"steps": steps, "values": [values[step] for step in steps]}
        return result


def _decode(tensor: Any) -> Report | str:
    try:
        # NaN is not JSON, and a browser refuses a whole document that holds one.
        snapshot = json.loads(tensor.item(), parse_constant=lambda name: None)
        if snapshot["version"] > FORMAT_VERSION:
            raise ReportError("a newer version wrote it. Upgrade tfthroughput")
        return Report(snapshot["report"])
    except ReportError as error:
        why = str(error)
    except (ValueError, LookupError, TypeError, RecursionError):
        why = "it is damaged"
    return f"This run's report cannot be read: {why}."


def _run(logs: Logs, name: str, report: Report | str | None) -> dict[str, Any]:
    run: dict[str, Any] = {"name": name, "series": logs.series(name)}
    if not isinstance(report, Report):
        return run | {"report": None, "problem": report}
    data = report.to_dict()
    for line in data["hot_lines"]:
        line["place"] = text.place(line["file"], line["line"])
    return run | {
        "report": data,
        "headline": text.headline(data),
        "findings": text.other_findings(data),
        "cards": [text.describe_card(card) for card in data["gpus"]],
    }


def page_data(logs: Logs, chosen: Sequence[str]) -> dict[str, Any]:
    """With no choice, the newest run; two runs are taken for before and after."""
    names = logs.names()
    shown = [name for name in dict.fromkeys(chosen) if name in names][:2]
    shown = shown or (names if len(names) == 2 else names[-1:])
    reports = logs.reports(shown) if shown else {}
    good = {name: report for name, report in reports.items() if isinstance(report, Report)}
    folders = {posixpath.dirname(name) for name, report in good.items() if report.host}
    peers = logs.reports([n for n in names if posixpath.dirname(n) in folders]) if folders else {}
    hosts = {name: report for name, report in peers.items() if isinstance(report, Report)}
    notices = [late.message for late in runs.stragglers(hosts)]
    jobs = {"fit" if report.mode == "watch" else report.mode for report in good.values()}
    two_runs = len(good) == 2 and len(jobs) == 1 and not runs.host_groups(good)
    if two_runs and (gain := runs.speedup(*(good[name] for name in shown))):
        notices.insert(0, gain.sentence(*(f"“{name}”" for name in shown)))
    return {
        "names": sorted(names),
        "notices": notices,
        "runs": [_run(logs, name, reports.get(name)) for name in shown],
    }
