"""Workers on a Ray cluster of two nodes, all on loopback."""

import os
import pickle
import signal
import sys

import psutil
import pytest

from tests.converter import forms
from tests.converter.helpers import pids, take, without_pids
from tfthroughput import to_tf_dataset
from tfthroughput._speculate.job import SourceJob
from tfthroughput._state import snapshot
from tfthroughput._state.source import source_of
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.keeps_processes


@pytest.fixture(scope="module")
def cluster():
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    from tfthroughput._exec.ray import private_cluster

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


def converted(**options):
    return to_tf_dataset(forms.wrapping_cursor(True), seed=1, **options)


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


def actors_by_node(rows):
    """For each raylet, one of its actors that made some of `rows`."""
    processes = map(psutil.Process, pids(rows))
    return {p.ppid(): p.pid for p in processes if p.parent().name() == "raylet"}


def test_ray_gives_the_local_batches_through_a_lost_actor_and_a_lost_node(cluster):
    iterator = iter(converted(workers=3, executor="ray"))
    rows = take(iterator, 30)
    for _ in range(100):  # The leader does the first batches, however long Ray takes to start.
        if len(actors := actors_by_node(rows[-15:])) == 2:
            break
        rows += take(iterator, 15)
    assert len(actors) == 2
    with pytest.warns(ConverterWarning, match="was lost"):
        os.kill(actors[raylet_of(cluster.head_node)], signal.SIGKILL)
        rows += take(iterator, 30)
    cluster.remove_node(next(iter(cluster.worker_nodes)))
    rows += take(iterator, 30)
    assert without_pids(rows) == without_pids(take(converted(workers=2), len(rows)))


@pytest.mark.filterwarnings("ignore:A worker was lost")
def test_a_dataset_does_not_start_ray_again_after_a_shutdown(cluster):
    import ray

    iterator = iter(converted(workers=2, executor="ray"))
    take(iterator, 30)
    ray.shutdown()
    with pytest.raises(RuntimeError, match="Ray was shut down"):
        take(iterator, 300)
    assert not ray.is_initialized()


def test_without_ray_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        to_tf_dataset(forms.Slices(), executor="ray")


def test_only_the_variables_that_the_source_names_are_sent(monkeypatch):
    from tfthroughput._exec import ray

    def reads():
        yield os.environ["PHOTO_FOLDER"]

    monkeypatch.setenv("PHOTO_FOLDER", "/photos")
    monkeypatch.setenv("CLOUD_SECRET_KEY", "hunter2")
    source = source_of(reads())
    job = SourceJob(snapshot.take(source, snapshot.survey(source))[0], 0)
    start = ray.RayExecutor.prepare(None, job)
    assert start.variables["PHOTO_FOLDER"] == "/photos"
    assert b"hunter2" not in pickle.dumps(start)
    assert "PATH" not in start.variables


def test_a_ray_that_cannot_be_kept_on_this_machine_is_not_started(monkeypatch):
    pytest.importorskip("ray")
    from tfthroughput._exec.ray import private_cluster

    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(RuntimeError, match="Start it yourself"), private_cluster():
        raise AssertionError("a cluster would have been started here")
