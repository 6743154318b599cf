"""The answer to the page's one request: the names of all runs, and all about the chosen ones."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from tfthroughput._diagnosis import Report, ReportError
from tfthroughput._events.reader import RunLog
from tfthroughput._util.log import tolerating
from tfthroughput.dashboard import run_data, runs
from tfthroughput.dashboard.logs import LocalFolders, TensorBoardLogs
from tfthroughput.dashboard.series import Zoom

_POINTS = 1000
_READ_TIMEOUT_S = 0.4


def _read(source: TensorBoardLogs, folders: LocalFolders, name: str) -> tuple[RunLog, bool]:
    """A run's log, and whether more is to come. A long one is read over several requests."""
    reader = folders.reader(name)
    if reader and reader.catch_up(_READ_TIMEOUT_S):
        return reader.log(), False
    return source.log(name), reader is not None


def _stragglers(
    source: TensorBoardLogs,
    folders: LocalFolders,
    names: Sequence[str],
    shown: Mapping[str, Report],
) -> list[str]:
    parents = {posixpath.dirname(name) for name, report in shown.items() if report.host}
    if not parents:
        return []
    peers = source.segments([name for name in names if posixpath.dirname(name) in parents])
    reports = {name: run_data.decode_report(peer.report or b"") for name, peer in peers.items()}
    for name in peers:  # TensorBoard's copy may be of a run that has since been replaced.
        if folder := folders.folder(name):
            with tolerating(f"read the report in {folder}", ReportError):
                reports[name] = Report.load(folder)
    hosts = {name: report for name, report in reports.items() if isinstance(report, Report)}
    return [late.message for late in runs.stragglers(hosts)]


def page_data(
    source: TensorBoardLogs, folders: LocalFolders, chosen: Sequence[str], zoom: Zoom = None
) -> dict[str, Any]:
    """Describes up to two chosen runs, or the default ones if none of those exists."""
    names = [name for name in source.names() if not folders.is_deleted(name)]
    shown = [name for name in dict.fromkeys(chosen) if name in names][:2]
    entries, reports, loading = [], {}, False
    for name in shown or runs.default_choice(names):
        log, is_partial = _read(source, folders, name)
        report = run_data.last_report(log)
        entries.append(run_data.describe(name, log, report, _POINTS, zoom))
        loading |= is_partial
        if isinstance(report, Report):
            reports[name] = report
    notices = [runs.comparison(reports), *_stragglers(source, folders, names, reports)]
    return {
        "names": sorted(names),
        "notices": [notice for notice in notices if notice],
        "runs": entries,
        "loading": loading,
    }
