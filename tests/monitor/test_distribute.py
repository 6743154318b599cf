import importlib.util

import pytest

from tests.monitor.helpers import finish, problems, start
from tests.two_hosts import on_two_hosts
from tfthroughput import Report
from tfthroughput._diagnosis import find_straggler

RUNS = "tests.monitor.distributed_runs"
needs_tf_keras = pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="no tf_keras")


@pytest.mark.parametrize("legacy", [0, pytest.param(1, marks=needs_tf_keras)])
def test_mirrored_strategy(tmp_path, legacy):
    finish(start(RUNS, "mirrored", tmp_path, TF_USE_LEGACY_KERAS=str(legacy)))
    for name, samples in [("starved-1", 32), ("starved-2", 32) if legacy else ("watch", 64)]:
        report = Report.load(tmp_path / name)
        assert report.verdict == "input-bound", name
        assert report.samples_per_second == pytest.approx(1000 * samples / report.step_ms), name
    healthy = Report.load(tmp_path / "healthy")
    assert (healthy.verdict, healthy.steps, problems(healthy)) == ("compute-bound", 24, {})


def two_hosts(folder, **environment):
    on_two_hosts("tests.monitor.distributed_runs", "multi-worker", folder, **environment)


def assert_worker_1_is_late(folder):
    fed, starved = (Report.load(folder / f"worker-{n}") for n in (0, 1))
    assert (fed.host, fed.verdict, starved.verdict) == ("worker-0", "compute-bound", "input-bound")
    assert "other hosts" in fed.next_step
    assert find_straggler([fed, starved]).host == "worker-1"


def test_two_hosts_under_keras_3_need_a_loop_of_their_own(tmp_path):
    two_hosts(tmp_path)
    assert_worker_1_is_late(tmp_path / "watch")
    # With no monitor at all. If this starts to work, the docs are out of date.
    assert "PerReplica" in (tmp_path / "plain-fit-0.txt").read_text()


@needs_tf_keras
def test_two_hosts_under_keras_2_can_use_fit(tmp_path):
    two_hosts(tmp_path, TF_USE_LEGACY_KERAS="1")
    assert_worker_1_is_late(tmp_path / "fit")
