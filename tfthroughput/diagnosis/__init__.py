"""Judges a run: pure functions from `Measurements` to a `Report`. Nothing here imports Keras."""

from tfthroughput.diagnosis.hosts import Straggler, find_straggler
from tfthroughput.diagnosis.judge import diagnose
from tfthroughput.diagnosis.report import REPORT_FILE, SCHEMA, Report, ReportError

__all__ = [
    "REPORT_FILE",
    "SCHEMA",
    "Report",
    "ReportError",
    "Straggler",
    "diagnose",
    "find_straggler",
]
