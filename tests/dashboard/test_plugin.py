import subprocess
import sys
from types import SimpleNamespace

import pytest
from werkzeug.test import Client

from tfthroughput.dashboard import plugin, run_data
from tfthroughput.dashboard.plugin import ThroughputPlugin


def get(route, **options):
    tab = ThroughputPlugin(SimpleNamespace(data_provider=None, flags=None))
    return Client(tab.get_plugin_apps()[route]).get(f"/data/plugin/tfthroughput{route}", **options)


def test_tensorboard_loads_none_of_our_dependencies_as_it_starts():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['plotly', 'google_crc32c', 'pynvml',"
        "'tensorflow', 'keras', 'tfthroughput._diagnosis']));"
        "from tfthroughput.dashboard.plugin import ThroughputPlugin;"
        "print('/data' in ThroughputPlugin(None).get_plugin_apps())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"True"


def test_a_fault_of_ours_is_an_answer():
    response = get("/data")
    assert response.status_code == 500
    assert "list_scalars" in response.json["error"]


def test_the_chart_library_is_sent_once():
    first = get("/plotly.js")
    assert b"plotly.js" in first.data[:100]
    assert get("/plotly.js", headers={"If-None-Match": first.headers["ETag"]}).status_code == 304


def test_a_missing_chart_library_is_told_from_a_failed_download(monkeypatch):
    monkeypatch.setattr(plugin, "plotly_script", lambda: None)
    assert get("/plotly.js").json["missing"]


@pytest.mark.parametrize(
    ("snapshot", "words"),
    [
        (b'{"version": 2, "report": {}}', "Upgrade"),
        (b'{"version": 1, "report": {"schema": 1}}', "damaged"),
        (b'{"version": 1', "damaged"),
        (b"\xff", "damaged"),
        (b"[]", "damaged"),
        (b"", "damaged"),
    ],
)
def test_a_bad_snapshot_is_explained(snapshot, words):
    assert words in run_data.decode_report(snapshot)
