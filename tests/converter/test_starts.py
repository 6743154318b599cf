"""A worker that the system refuses to start, or that dies before it has answered anything."""

import collections
import colorsys
import errno
import itertools
import subprocess
import sys

import pytest

from tests.converter.helpers import counting, ids, load, output_of, script, take
from tfthroughput import Loader
from tfthroughput._core import shared_memory
from tfthroughput._exec import process as processes

pytestmark = pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")

DIES = "import sys; sys.stdin.buffer.read(); sys.exit(3)"  # On Windows, its socket comes that way.


@pytest.fixture
def plant(monkeypatch):
    """Starts workers as programs. By their numbers, some are refused and some die at once."""
    monkeypatch.setenv(shared_memory.PORTABLE, "1")
    monkeypatch.setattr(processes, "_PAUSES_S", (0.0, 0.0, 0.0))
    real = subprocess.Popen

    def plant(is_refused=lambda number: False, killed=()):
        numbers = itertools.count()

        def popen(command, **options):
            if not any("worker_process" in part for part in map(str, command)):
                return real(command, **options)
            if is_refused(number := next(numbers)):
                raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
            return real([command[0], "-c", DIES] if number in killed else command, **options)

        monkeypatch.setattr(subprocess, "Popen", popen)
        return numbers

    return plant


def restarting(samples):
    """Its `break` skips a line of the cursor, so its leader and workers are replaced."""
    todo, seen = collections.deque(samples), 0
    while True:
        rows = []
        while len(rows) < 3:
            sample = todo.popleft()
            todo.append(sample)
            row = load(sample + 1)
            seen += 1
            if row[0] == 2 and seen > 8:
                break
            if sample == 1:
                samples[0], samples[-1] = samples[-1], samples[0]
            rows.append(int(row[0]))
        yield rows


def test_a_refused_start_is_tried_again(plant):
    numbers = plant(lambda number: number % 2 == 0)  # Each start, the first time.
    with Loader(restarting(list(range(7))).__next__, workers=2) as loader:
        found = list(itertools.islice(loader, 14))
    assert found == list(itertools.islice(restarting(list(range(7))), 14))
    assert next(numbers) > 6


def test_a_lasting_refusal_is_an_error_that_says_what_to_do(plant):
    plant(lambda number: True)
    with pytest.raises(RuntimeError, match=r"would not start a worker.*unavailable.*workers=0"):
        list(Loader(counting(12), workers=2))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a fork server")
def test_a_refused_fork_costs_no_other_worker(tmp_path):
    (tmp_path / "rows.py").write_text(
        "import itertools, os, time\n"
        "def fork(real=os.fork, numbers=itertools.count()):\n"
        "    if next(numbers) % 2:\n"
        f"        raise OSError({errno.EAGAIN}, 'Resource temporarily unavailable')\n"
        "    return real()\n"
        "os.fork = fork\n"
        "def load(i):\n"
        "    time.sleep(0.02)\n"
        "    return i\n"
        "def rows():\n"
        "    for i in range(30):\n"
        "        yield load(i)\n"
    )
    text = """
        import rows, tfthroughput
        print(list(tfthroughput.Loader(rows.rows(), workers=2)) == list(range(30)))
    """
    assert output_of(script(tmp_path, text, **{shared_memory.PORTABLE: ""})).split() == ["True"]


def test_a_factory_is_known_for_one_though_its_first_worker_dies(plant):
    plant(killed=[0])
    with Loader(lambda: counting(12), workers=2) as loader:
        assert ids(take(loader)) == list(range(12))


def lumas():
    for number in range(12):
        yield colorsys.rgb_to_yiq(number + 1, 0, 0)[0]


@pytest.mark.parametrize("killed", [[], [0]], ids=["lives", "dies"])
def test_the_start_is_checked_whatever_becomes_of_its_first_worker(plant, monkeypatch, killed):
    monkeypatch.setattr(colorsys, "rgb_to_yiq", colorsys.yiq_to_rgb)  # No worker has this.
    plant(killed=killed)
    with Loader(lumas(), workers=2) as loader:
        assert list(loader) == list(lumas())
