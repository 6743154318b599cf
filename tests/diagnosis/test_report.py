import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.diagnosis.runs import SLOW_SOURCE, report, starved
from tfthroughput._diagnosis import Report, ReportError, diagnose
from tfthroughput._diagnosis.measurements import HotLine

SAMPLE = Path(__file__).with_name("report-1.json")


def test_a_report_in_format_1_still_opens():
    kept = Report.load(SAMPLE)
    assert (kept.verdict, kept.hot_lines[0]["line"], kept.gpus[0]["name"]) == (
        "input-bound",
        95,
        "Card",
    )
    assert "utils.py:95" in str(kept)
    assert kept.to_dict().keys() <= report().to_dict().keys()


def test_a_report_survives_saving_and_pickling_and_cannot_be_changed(tmp_path):
    made = diagnose(starved())
    made.to_dict()["findings"].clear()
    made.hot_lines.clear()
    assert made.save(tmp_path / "new") == tmp_path / "new" / "report.json"
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["report.json"]
    for copy in (Report.load(tmp_path / "new"), pickle.loads(pickle.dumps(made))):
        assert copy.to_dict() == diagnose(starved()).to_dict()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such file"),
        (SAMPLE.read_text()[:200], "cut off"),
        ("[1]", "not a tfthroughput report"),
        ('{"schema": 2}', "Upgrade tfthroughput"),
        ('{"schema": 1, "verdict": "x", "steps": 1, "step_ms": "fast"}', "`step_ms` is 'fast'"),
        ('{"schema": 1, "verdict": "x", "steps": 1, "step_ms": NaN}', "`step_ms` is nan"),
        ('{"schema": 1, "verdict": "x", "steps": 1, "hot_lines": [null]}', "hot_lines"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_clear_message(tmp_path, content, words):
    if content is not None:
        (tmp_path / "report.json").write_text(content)
    with pytest.raises(ReportError, match=words):
        Report.load(tmp_path)


def test_unknown_keys_are_kept_and_missing_ones_are_unknown():
    bare = Report({"schema": 1, "verdict": "new-kind", "steps": 3, "later": [1]})
    assert (bare.later, bare.step_ms, bare.findings) == ([1], None, [])
    assert str(bare) == "new-kind\n  3 steps."
    assert "new-kind" in bare._repr_html_()


def test_the_notebook_view_has_a_chart_of_the_run():
    page = ElementTree.fromstring(diagnose(starved())._repr_html_())
    bars = page.findall("svg/rect")
    assert len(bars) == 2 * 50
    assert bars[0].findtext("title") == "Step 3: compute 35 ms"
    assert "rgb_to_hsv" in "".join(page.find("table").itertext())


def test_a_source_line_stays_text():
    line = HotLine('a"<b>.py', 1, 1.0, "<script>alert(1)</script> \x1b[2J")
    made = diagnose(starved(source=replace(SLOW_SOURCE, hot_lines=(line,))))
    assert "\x1b" not in str(made)
    page = ElementTree.fromstring(made._repr_html_().replace("\x1b", ""))
    assert not page.findall(".//script") + page.findall(".//b")


def test_reports_and_watch_need_no_framework():
    code = (
        "import json, sys\n"
        "from tfthroughput import Report, watch\n"
        "assert list(w := watch(range(9), verbose=0)) and isinstance(w.report, Report)\n"
        "print(json.dumps(list({'keras', 'tensorflow', 'jax', 'torch'} & set(sys.modules))))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == []
