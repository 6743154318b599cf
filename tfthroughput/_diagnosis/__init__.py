"""Judges a run: pure functions from `Measurements` to a `Report`. Nothing here imports Keras."""

from tfthroughput._diagnosis.hosts import Straggler, find_straggler
from tfthroughput._diagnosis.judge import diagnose
from tfthroughput._diagnosis.report import REPORT_FILE, SCHEMA, Report, ReportError

__all__ = [
    "REPORT_FILE",
    "SCHEMA",
    "Report",
    "ReportError",
    "Straggler",
    "diagnose",
    "find_straggler",
]
