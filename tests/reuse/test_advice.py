"""What the report says about reuse and quicker calls."""

import linecache
import sys
from dataclasses import replace

import pytest

from tests.reuse.helpers import module_of
from tfthroughput._core.activity import ReuseStatus
from tfthroughput._diagnosis import diagnose
from tfthroughput._diagnosis.measurements import Converter, HotLine, Measurements, Source, Times
from tfthroughput._monitor.line_facts import facts_of

LOADER = """
from matplotlib.colors import rgb_to_hsv
from scipy import ndimage

def fixed_then_drawn(paths):
    image = Image.open(random.choice(paths))  # drawn on the same line
    path = random.choice(paths)
    image = Image.open(path).convert("RGB")  # fixed
    image = image.resize((64, 64))  # fixed
    side = np.random.randint(32, 64)
    image = image.resize((side, side))
    pixels = np.asarray(image) / 255
    return ndimage.rotate(pixels, 10)

def unknown(self, path, image):
    small = image.resize((64, 64))
    pixels = np.load(path)  # fixed
    pixels = self.transform(image=pixels)
    pixels = np.clip(pixels, 0, 1)
    return rgb_to_hsv(pixels)
"""
CONVERTED = Converter("rewritten", "", "", workers=2, busy_fraction=1.0)


@pytest.fixture
def lines(monkeypatch):
    """Each statement of the loader, as a hot line."""
    pytest.importorskip("matplotlib")
    module = module_of(LOADER)
    monkeypatch.setitem(sys.modules, "__main__", module)
    file = module.unknown.__code__.co_filename
    texts = enumerate(linecache.getlines(file), 1)
    return [HotLine(file, number, 0.9, text.strip()) for number, text in texts if text[0] == " "]


def report_on(line, wait_s=0.4, **source):
    facts = facts_of(line.file, line.line)
    hot = {"hot_lines": (line,), "hot_calls": (facts.calls,), "fixed_share": 0.9 * facts.is_fixed}
    source = Source("generator", True, busy_s=wait_s, cpu_fraction=1.0, **hot, **source)
    times = Times(100, 100, 3200, 100 * wait_s, 100 * 0.02)
    return diagnose(Measurements(steps=100, times=times, source=source, cores=2))


def test_reuse_is_advised_for_the_fixed_lines_only(lines):
    for converter in (None, CONVERTED):
        for line in lines:
            advice = report_on(line, converter=converter).next_step
            assert ("reuse=True" in advice) == line.source.endswith("# fixed"), line.source


def test_the_predicted_step_lies_between_the_models_and_todays(lines):
    line = next(line for line in lines if line.source.endswith("# fixed"))
    assert 20 < report_on(line, converter=CONVERTED).expected_step_ms < 420 / 4
    assert "reuse" not in str(report_on(line, wait_s=0.0, converter=CONVERTED))


def test_the_report_gives_the_hit_rate_and_names_a_full_budget(lines):
    full = ReuseStatus(hits=30, misses=70, is_filling=False, is_full=True, budget_bytes=2**30)
    report = report_on(lines[3], converter=CONVERTED, reuse=full)
    assert report.to_dict()["reuse_hit_rate"] == 0.3
    assert "hit rate 30%" in str(report) and "[reuse-full]" in str(report)
    filling = replace(full, hits=0, misses=0, is_filling=True, is_full=False)
    assert "filling its store" in report_on(lines[3], converter=CONVERTED, reuse=filling).next_step


@pytest.mark.parametrize(
    ("text", "quicker"),
    [
        ("return rgb_to_hsv", "cv2.cvtColor"),
        ("return ndimage.rotate", "cv2.warpAffine"),
        ("image = image.resize((64", "image.draft"),
        ("small = image.resize", None),
    ],
)
def test_a_known_slow_call_gets_the_quicker_one(lines, text, quicker):
    line = next(line for line in lines if line.source.startswith(text))
    fixes = [f["fix"] for f in report_on(line).findings if f["code"] == "slow-call"]
    assert [quicker in fix for fix in fixes] == [True] * bool(quicker)
    assert "slow-call" not in str(report_on(line, wait_s=0.0))
    reused = ReuseStatus(hits=99, misses=1, is_filling=False, is_full=False, budget_bytes=2**30)
    assert "slow-call" not in str(report_on(line, converter=CONVERTED, reuse=reused))
