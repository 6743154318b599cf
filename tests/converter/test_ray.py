"""Workers on a Ray cluster of two nodes, all on loopback."""

import os
import signal
import sys

import psutil
import pytest

from tests.converter import forms
from tests.converter.helpers import pids, take, without_pids
from tfthroughput import to_tf_dataset
from tfthroughput.notices import ConverterWarning

pytestmark = pytest.mark.keeps_processes


@pytest.fixture(scope="module")
def cluster():
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    from tfthroughput.workers.ray import private_cluster

    node = {"num_cpus": 1, "object_store_memory": 80 << 20}
    with private_cluster():
        cluster = Cluster(True, head_node_args={**node, "include_dashboard": False})
        try:
            cluster.add_node(**node)
            ray.init(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_ray_gives_the_local_batches_through_a_lost_actor_and_a_lost_node(cluster):
    expected = take(to_tf_dataset(forms.wrapping_cursor(True), workers=2, seed=1), 90)
    iterator = iter(to_tf_dataset(forms.wrapping_cursor(True), workers=3, seed=1, executor="ray"))
    rows = take(iterator, 30)
    actors = [psutil.Process(pid) for pid in pids(rows[-15:])]
    assert len({actor.ppid() for actor in actors}) == 2
    with pytest.warns(ConverterWarning, match="was lost"):
        os.kill(actors[0].pid, signal.SIGKILL)
        rows += take(iterator, 30)
    cluster.remove_node(next(iter(cluster.worker_nodes)))
    assert without_pids(rows + take(iterator, 30)) == without_pids(expected)


def test_without_ray_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        to_tf_dataset(forms.Slices(), executor="ray")
