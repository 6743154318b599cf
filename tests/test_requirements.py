"""What happens where the package was installed without its requirements."""

import re
import subprocess
import sys

import pytest

from tests.installs import light_line
from tests.matrix import ROOT, requirements

HEAVY = {"tensorflow", "tensorboard", "pillow", "plotly"}
WITHOUT = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1].split()))\n"


def run_without(modules, code, cwd=ROOT):
    command = [sys.executable, "-c", WITHOUT + code, modules]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_the_readmes_light_line_has_every_light_requirement():
    names = {requirement.partition(">=")[0] for requirement in requirements()}
    assert set(light_line()) == {"--no-deps", "."} | names - HEAVY


@pytest.mark.parametrize(
    ("module", "code", "distribution"),
    [
        ("keras", "from tfthroughput import ThroughputMonitor", "keras"),
        ("tensorflow", "import tfthroughput as t; t.to_tf_dataset([1.0, 2.0])", "tensorflow"),
        ("pynvml", "from tfthroughput.cli import main; main(['doctor'])", "nvidia-ml-py"),
        ("PIL", "from tfthroughput.cli import main; main(['demo'])", "pillow"),
    ],
)
def test_what_is_missing_is_named_with_its_command(module, code, distribution):
    last = run_without(module, code).stderr.splitlines()[-1]
    assert re.search(f"needs {distribution}, .* pip install {distribution}", last)


def test_the_report_is_written_without_tensorboard(tmp_path):
    code = f"import tfthroughput as t; list(t.watch(range(9), log_dir={str(tmp_path)!r}))"
    assert "pip install tensorboard" in run_without("tensorboard", code).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
