"""`tfthroughput run -- COMMAND`."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from tests.cli.helpers import COMMAND, tfthroughput
from tests.gpu.fake_driver import GIB, card
from tfthroughput._gpu import CardSummary
from tfthroughput._gpu.install import Machine
from tfthroughput.cli import command, main, outside

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and shells")

COUNT_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(seen))
"""


def test_arguments_input_output_and_exit_code_pass_through():
    arguments = ["--json", "--", "-h", "a b", "$HOME;*", ""]
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    done = tfthroughput("run", "--", sys.executable, "-c", code, *arguments, stdin="typed\n")
    assert (done.returncode, done.stdout) == (7, f"{arguments} typed\n")
    assert "CPU" in done.stderr


def test_json_has_standard_output_to_itself_and_counts_the_work_of_grandchildren(fake_driver):
    fake_driver.set(init_error=12)
    burn = "import time\nwhile time.process_time() < 0.6: pass\nprint('noise')"
    done = tfthroughput(
        "run", "--json", "--", "sh", "-c", '"$0" -c "$1"; true', sys.executable, burn
    )
    result = json.loads(done.stdout)
    assert (result["verdict"], result["on_gpu"], result["exit_code"]) == ("no-gpu", None, 0)
    assert 0.55 < result["cpu_cores"] * result["duration_s"] < 1.15  # Counted once.
    assert "noise" in done.stderr


def test_a_program_that_cannot_start_gets_the_shells_exit_code(tmp_path):
    (tmp_path / "plain").touch()
    for name, code in (("missing", 127), ("plain", 126)):
        done = tfthroughput("run", "--", tmp_path / name)
        assert (done.returncode, done.stderr.count("\n")) == (code, 1)
        assert name in done.stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_reaches_the_program_once(name):
    number = getattr(signal, name)
    with subprocess.Popen(
        [*COMMAND, "run", "--", sys.executable, "-c", COUNT_SIGNALS, str(int(number))],
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        watcher.stdout.readline()
        watcher.send_signal(number)
        assert watcher.wait() == 41


def test_ctrl_c_at_a_terminal_reaches_the_program_once():
    ours, theirs = os.openpty()

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.close(os.open(name, os.O_RDWR))

    name = os.ttyname(theirs)
    with subprocess.Popen(
        [*COMMAND, "run", "--", sys.executable, "-c", COUNT_SIGNALS, "2"],
        stdin=theirs,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=take_terminal,
    ) as watcher:
        watcher.stdout.readline()
        os.write(ours, b"\x03")
        assert watcher.wait() == 41
    os.close(ours)
    os.close(theirs)


def test_death_by_a_signal_shows_in_the_exit_code():
    assert tfthroughput("run", "--", "sh", "-c", "kill -KILL $$").returncode == 137


def test_a_long_run_is_reported_on_before_it_ends(monkeypatch, capsys, fake_driver):
    monkeypatch.setattr(command, "_FIRST_NEWS_S", 0)
    monkeypatch.setattr(outside, "_SHORTEST_S", 0)
    fake_driver.set(card(processes={}))
    assert main(["run", "--", "sleep", "0.6"]) == 0
    text = capsys.readouterr().err
    assert text.count("so far: This process is not on the GPU") == 1
    assert text.count("This process is not on the GPU") == 2


@pytest.fixture
def observe(fake_driver, monkeypatch):
    """Watches a real process while the driver shows `during(pid)`."""
    monkeypatch.setattr(outside, "_SHORTEST_S", 0)

    def observe(before, during, **machine):
        monkeypatch.setattr(outside, "inspect_machine", lambda: Machine(**machine))
        fake_driver.set(*before)
        observer = outside.Observer()
        with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as shell:
            observer.attach(shell.pid)
            while not (children := psutil.Process(shell.pid).children()):
                time.sleep(0.01)
            observer.sample()
            fake_driver.set(*({**state, "temperature": 77} for state in during(children[0].pid)))
            while not any(
                g.temperature_c == 77 and g.samples > 2 for g in observer.observation().gpus
            ):
                observer.sample()
                time.sleep(0.02)
        observer.stop()
        return observer.observation()

    return observe


IDLE = card(utilization=0, used=0, processes={})


def test_darknet_on_a_busy_card_is_told_that_nothing_is_wrong(observe):
    seen = observe([IDLE, IDLE], lambda pid: [IDLE, card(utilization=85, processes={pid: GIB})])
    assert [(gpu.index, gpu.utilization_percent) for gpu in seen.gpus] == [(1, 85)]
    assert outside.as_text(seen).startswith(
        "Nothing is wrong. The program is on the GPU, which is 85% busy."
    )


def test_a_build_without_cuda_is_not_credited_with_another_programs_work(observe):
    seen = observe([IDLE], lambda pid: [card(utilization=99, processes={1: 6 * GIB})])
    assert outside.judge(seen)[:2] == ("not-on-gpu", "This process is not on the GPU.")


def test_in_a_container_the_cards_memory_is_the_evidence(observe):
    seen = observe([IDLE], lambda pid: [card(processes={})], in_container=True)
    assert "probably on the GPU" in outside.judge(seen)[1]


def test_with_neither_ids_nor_memory_it_does_not_guess(observe):
    mute = card(processes=None, used=None)
    assert outside.judge(observe([mute], lambda pid: [mute], system="WSL2"))[0] == "unknown"


@pytest.mark.parametrize(
    ("gpu", "program", "verdict", "words"),
    [
        ({}, {"duration_s": 1}, "too-short", "too soon"),
        ({}, {"cpu_cores": 1.0}, "gpu-underused", "one core"),
        ({}, {"cpu_cores": 7.8}, "gpu-underused", "Every core"),
        ({}, {"disk_wait_fraction": 0.8}, "gpu-underused", "storage"),
        ({"utilization_percent": None}, {}, "on-gpu", "not available"),
        ({"other_memory_bytes": 4 * GIB}, {}, "gpu-shared", "other programs"),
        (
            {"utilization_percent": 95, "throttle_fractions": {"thermal": 0.9}},
            {},
            "gpu-throttled",
            "cooling",
        ),
        (
            {"utilization_percent": 95, "throttle_fractions": {"power-cap": 1}},
            {},
            "gpu-busy",
            "Nothing",
        ),
    ],
)
def test_verdicts(gpu, program, verdict, words):
    summary = replace(CardSummary(0, "T4", "GPU-a", 9, utilization_percent=20), **gpu)
    seen = replace(outside.Observation(60, 3, 8, on_gpu=True, gpus=(summary,)), **program)
    assert outside.judge(seen)[0] == verdict
    assert words in outside.as_text(seen)
