"""The self-test, against a fake driver and a fake `nvidia-smi` that may disagree with it."""

import json
import os

import pytest

from tests.cli.test_doctor import STAND_IN
from tests.converter.helpers import output_of, script
from tests.gpu.fake_driver import GIB, uuid_of
from tfthroughput.cli import main, self_test
from tfthroughput.cli.self_test import checks, nvidia_smi, training, trials
from tfthroughput.cli.self_test.checks import Round
from tfthroughput.cli.self_test.nvidia_smi import Sample


@pytest.fixture
def smi(fake_driver, tmp_path, monkeypatch):
    """Sets the answer for a card, whose driver says 80% busy and 6,144 MiB used."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def answer(figures):
        (tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\ncase "$1" in *apps*) echo {os.getpid()};;\n'
            f'*) printf "{uuid_of(0)}, {figures}\\r\\n";; esac\n'
        )
        (tmp_path / "nvidia-smi").chmod(0o755)

    return answer


@pytest.fixture(scope="module")
def workload():
    return training.Workload()


def statuses(found):
    return [check.status for check in found]


@pytest.mark.parametrize(
    ("figures", "status"),
    [("85, 6400, 18000", "passed"), ("20, 20000, 4000", "failed"), ("[N/A], [N/A], 1", "skipped")],
)
def test_a_runs_gpu_figures_are_compared_with_nvidia_smi(
    smi, workload, monkeypatch, figures, status
):
    smi(figures)
    monkeypatch.setattr(trials, "_GPU_RUN_S", 0)
    assert statuses(trials._gpu_figures(workload)) == [status, status]


def test_a_round_has_a_stopwatch_and_the_monitors_account(workload, monkeypatch):
    monkeypatch.setattr(training, "_ROUNDS_S", 0)
    for one in workload.rounds(3.0):
        assert min(one.memory_s, one.given_s) > 0
        assert 0 <= one.wait <= 1


def test_the_step_that_sizes_the_workload_holds_no_compilation(tmp_path):
    text = """
        import jax
        from tfthroughput.cli.self_test import training

        events, fit = [], training.Workload._fit
        jax.monitoring.register_event_duration_secs_listener(lambda e, *_, **__: events.append(e))

        def noted(*arguments):
            events.append("fit")
            return fit(*arguments)

        training.Workload._fit = noted
        training.Workload()
        print(any("compile" in event for event in events), events[-1])
    """
    assert output_of(script(tmp_path, text, KERAS_BACKEND="jax")).endswith("True fit\n")


def test_real_workers_are_looked_for_among_the_cards_processes(smi):
    smi("80, 6144, 18000")
    assert statuses(trials._workers(True)) == ["passed", "passed"]
    assert nvidia_smi.read_processes() == {os.getpid()}


@pytest.mark.parametrize(
    ("free_mib", "capped", "status"),
    [(18000, True, "passed"), (18000, False, "failed"), (900, True, "skipped")],
)
def test_the_limit_has_to_refuse_something(smi, monkeypatch, free_mib, capped, status):
    limits = []

    def allocate(backend, size_bytes):
        if capped and size_bytes > int(limits[0].removesuffix("MiB")) * 2**20:
            raise MemoryError

    smi(f"0, 100, {free_mib}")
    monkeypatch.setattr(trials.memory, "set_limit", limits.append)
    monkeypatch.setattr(trials.memory, "_totals", lambda _: {0: 24 * GIB})
    monkeypatch.setattr(trials, "_allocate", allocate)
    assert statuses(trials.run("limit", "tensorflow", True)) == [status]


@pytest.mark.parametrize(
    ("given_s", "wait", "verdict", "status"),
    [
        ([4, 4, 4], 0.72, "input-bound", "passed"),
        ([4, 4, 4], 0.40, "input-bound", "failed"),
        ([4, 4, 4], 0.72, "compute-bound", "failed"),
        ([4, 4, 4], None, "unknown", "failed"),
        ([2, 4, 9], 0.40, "input-bound", "skipped"),
    ],
)
def test_the_wait_is_judged_against_the_reference(given_s, wait, verdict, status):
    rounds = [Round(1, seconds, wait, verdict) for seconds in given_s]
    assert checks.wait("wait", "input-bound", rounds).status == status


def test_growth_is_judged_by_what_a_small_model_takes():
    empty, little, most = (Sample(0, n * GIB, (24 - n) * GIB) for n in (0, 1, 23))
    pairs = [(empty, little), (empty, most), (most, most), (None, None)]
    found = [checks.growth(*pair) for pair in pairs]
    assert statuses(found) == ["passed", "failed", "skipped", "skipped"]


@pytest.mark.parametrize(
    ("holders", "grown", "status"),
    [({1, 3}, 0, "failed"), ({9}, 0, "passed"), ({9}, GIB, "skipped"), (set(), None, "skipped")],
)
def test_a_workers_memory_is_judged_only_on_evidence(holders, grown, status):
    assert checks.worker_memory(1, {2, 3}, holders, grown).status == status


@pytest.fixture
def run(fake_driver, tmp_path, monkeypatch, capsys):
    """Runs the command on a stand-in for TensorFlow, and a Keras that consists of `keras`."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    fake_driver.set(init_error=12)

    def run(keras, *options):
        (tmp_path / "tensorflow.py").write_text(STAND_IN + "sees([])")
        (tmp_path / "keras.py").write_text(keras)
        code = main(["doctor", "--self-test", "--backend", "tensorflow", *options])
        return code, capsys.readouterr().out

    return run


def test_with_no_gpu_and_no_keras_only_the_workers_pass(run):
    code, text = run("raise ModuleNotFoundError(name='keras')", "--json")
    result = json.loads(text)
    assert (code, result["passed"], result["failed"], result["skipped"]) == (0, 1, 0, 8)
    assert "pip install keras" in result["checks"][2]["detail"]


def test_a_crash_fails_with_its_last_words(run):
    code, text = run("import os; os.write(2, b'bad cuDNN'); os.abort()")
    assert (code, text.splitlines()[0].endswith("0 passed, 1 failed, 8 skipped.")) == (1, True)
    assert "bad cuDNN" in text


def test_a_trial_that_runs_out_of_time_is_skipped():
    assert set(statuses(self_test._run_trial("train", "tensorflow", False, 0.01))) == {"skipped"}
