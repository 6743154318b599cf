"""`%load_ext tfthroughput` and `%throughput`, in one real kernel, which the last test kills."""

import os
import sys
import tempfile
import textwrap
from types import SimpleNamespace

import psutil
import pytest
from jupyter_client import KernelManager

from tests.dashboard.browser import until

PATIENCE_S = 180
SET_UP = """
import os, pathlib, time
import keras, numpy as np, tensorflow as tf

seen = []

class Model(keras.Model):
    def build(self, shape):
        self.scale = self.add_weight(())

    def call(self, x):
        tf.numpy_function(lambda x: seen.append(x[0].astype(int).tolist()), [x], [])
        return self.scale * x

model = Model()
model.build(None)
model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)

def train(data, steps=None, **options):
    seen.clear()
    model.fit(data, steps_per_epoch=steps, verbose=0, shuffle=False, **options)
    return [number for number, _ in seen], {pid for _, pid in seen} == {os.getpid()}

def load(number):
    time.sleep(0.03)
    return np.array([[number, os.getpid()]], "float32")

def batches(number=0):
    while True:
        x = load(number)
        yield x, x
        number += 1
"""


class Kernel:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE_S)

    def run(self, code, *, interrupt_at=None):
        """Returns what a cell printed, its error, and the reports that stay under it."""
        cell, shown = SimpleNamespace(text="", error=None), {}

        def note(message):
            content = message["content"]
            cell.text += content.get("text", "")
            if interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()
            if message["msg_type"] == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
            elif "display_data" in message["msg_type"]:
                shown[content["transient"]["display_id"]] = content["data"]["text/html"]

        code = textwrap.dedent(code)
        options = {"timeout": PATIENCE_S, "output_hook": note, "stop_on_error": False}
        self.client.execute_interactive(code, **options)
        cell.reports = list(filter(None, shown.values()))
        return cell

    def check(self, code):
        cell = self.run(code)
        assert cell.error is None, cell.text
        return cell

    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


def have_ended(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as sockets:
        # The kernel is this environment's, whatever kernels the user has installed.
        patch.setenv("JUPYTER_DATA_DIR", str(folder / "jupyter"))
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        local = {"transport": "ipc", "ip": os.path.join(sockets, "kernel")}
        manager = KernelManager(**local if os.name == "posix" else {})
        manager.start_kernel(cwd=str(folder))
        try:
            kernel = Kernel(manager)
            kernel.check("%load_ext tfthroughput")
            kernel.check("import sys; assert not {'keras', 'tensorflow'} & set(sys.modules)")
            yield kernel
            kernel.client.stop_channels()
        finally:
            manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started):
    started.check(SET_UP)
    return started


def test_each_fit_has_one_report_with_a_chart_and_the_slow_line(kernel):
    cell = kernel.check("""
        def load(number):
            time.sleep(0.2)  # <b>slow</b>
            return np.array([[number, os.getpid()]], "float32")

        assert train(batches(), 25) == (list(range(25)), True)
    """)
    [report] = cell.reports  # The one that came after two seconds has made way.
    assert "<svg" in report and "over 25 steps" in report
    assert "notebook cell [" in report and "time.sleep(0.2)  # &lt;b&gt;slow" in report
    assert "Data wait" not in cell.text

    cell = kernel.check("""
        from tfthroughput import ThroughputMonitor
        train(batches(), 5, callbacks=[own := ThroughputMonitor()])
        assert own.report.steps == 5
        for x, y in [next(batches())] * 7:
            model.train_on_batch(x, y)
    """)
    assert ["over 7 steps" in report for report in cell.reports] == [False, True]
    kernel.check("assert not list(pathlib.Path().rglob('report.json'))")


def test_fix_follows_edited_cells_and_off_leaves_nothing(kernel):
    kernel.check("%throughput --off")
    kernel.check("usual = dict(vars(keras.Model))\n%throughput --fix  # Let's see.")
    cell = kernel.check("data = batches()\nassert train(data, 20) == (list(range(20)), False)")
    assert "(batches) now goes through to_tf_dataset()" in cell.text
    assert "to_tf_dataset: " in cell.reports[0]

    kernel.check("""
        def load(number):
            time.sleep(0.03)
            return np.array([[-number, os.getpid()]], "float32")
    """)
    cell = kernel.check("assert train(data, 5) == ([-20, -21, -22, -23, -24], False)")
    assert "Warning" not in cell.text
    kernel.check("""
        def batches():
            for number in range(0, 50, 10):
                x = load(number)
                yield x, x

        class Numbered(keras.utils.PyDataset):
            def __len__(self):
                return 3

            def __getitem__(self, index):
                return load(index), load(index)

        assert train(batches()) == ([0, -10, -20, -30, -40], False)
        assert train(Numbered()) == ([0, -1, -2], False)
        assert next(data)[0][0, 0] == -25
    """)

    workers = kernel.children()
    kernel.check("%throughput --off")
    assert workers and until(lambda: have_ended(workers))
    cell = kernel.check("""
        assert dict(vars(keras.Model)) == usual
        assert train(batches(), 3) == ([0, -10, -20], True)
        assert [next(data)[0][0, 0] for _ in range(2)] == [-26, -27]
        del data
    """)
    assert cell.reports == []


PART_READ = """
    numbers, log = list(range(99)), []

    def is_wanted(number):
        return True

    def wanted():
        for number in numbers:
            if is_wanted(number):
                log.append(number)
                x = load(number)
                yield x, x

    data = wanted()
    assert train(data, 6)[0] == list(range(6))
"""
SAME_LOAD = SET_UP[SET_UP.index("def load") : SET_UP.index("def batches")]


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        ("numbers = list(range(500, 599))\n" + SAME_LOAD, "numbers"),
        ("def is_wanted(number):\n    return number % 5 == 0", "is_wanted"),
    ],
)
def test_a_generator_is_not_put_at_another_place_by_an_edit(kernel, edit, name):
    kernel.check("%throughput --fix")
    kernel.check(PART_READ)
    kernel.check(edit)
    error = kernel.run("train(data, 2)").error
    assert f"`{name}` has changed" in error and "calls `wanted(...)` again" in error
    kernel.check("""
        data = wanted()
        assert train(data, 2)[0] == [number for number in numbers if is_wanted(number)][:2]
        del data
    """)


@pytest.mark.parametrize("reason", [SAME_LOAD, "%throughput --off"])
@pytest.mark.parametrize(
    "listing",
    ["sorted(os.listdir(folder))", "[n for n in '01234567' if os.path.exists(f'{folder}/{n}')]"],
)
def test_a_generator_is_not_put_at_another_place_by_its_files(kernel, listing, reason, tmp_path):
    for number in range(8):
        (tmp_path / str(number)).touch()
    kernel.check("%throughput --fix")
    kernel.check(f"""
        def listed(folder):
            for name in {listing}:
                x = load(int(name))
                yield x, x

        assert train(data := listed({str(tmp_path)!r}), 3)[0] == [0, 1, 2]
    """)
    kernel.check(reason)
    kernel.check("assert next(data)[0][0, 0] == 3")
    (tmp_path / "0").unlink()
    kernel.check(reason.replace("--off", "--fix\n%throughput --off"))
    for _ in range(2):  # A generator that has raised would pass for empty the second time.
        error = kernel.run("list(data)").error
        assert tmp_path.name in error and "calls `listed(...)` again" in error
    kernel.check("del data")


def test_after_off_a_part_read_generator_follows_each_edit(kernel):
    kernel.check("%throughput --fix")
    kernel.check("train(data := batches(), 4)\n%throughput --off")
    for place, offset in enumerate([100, 200, 300], 4):
        edit = SAME_LOAD.replace("[[number", f"[[number + {offset}")
        cell = kernel.check(f"{edit}assert next(data)[0][0, 0] == {place + offset}")
        assert "Warning" not in cell.text
    kernel.check("del data")


def test_a_generator_goes_on_after_its_helpers_cell_is_run_again(kernel):
    kernel.check("%throughput --fix")
    kernel.check(PART_READ)
    kernel.check("numbers = list(range(99))\n" + SAME_LOAD)
    kernel.check("assert (train(data, 2)[0], log) == ([6, 7], list(range(8))), log\ndel data")


def test_a_generator_that_was_read_from_is_not_promised_a_fix_with_no_edit(kernel):
    kernel.check("%throughput")
    kernel.check(SAME_LOAD.replace("0.03", "0.2"))
    cell = kernel.check("next(data := batches())\ntrain(data, 25)")
    assert "Give fit() a new one" in cell.text and "no edit" not in cell.text


def test_a_fit_that_failed_at_its_start_is_sped_up_when_it_is_run_again(kernel, tmp_path):
    kernel.check("%throughput --fix")
    cell = kernel.run(f"""
        def once_there(path):
            os.stat(path)
            yield from batches()

        train(data := once_there({str(tmp_path / "late")!r}), 4)
    """)
    assert cell.error.startswith("FileNotFoundError")
    (tmp_path / "late").touch()
    kernel.check("assert train(data, 4) == ([0, 1, 2, 3], False); del data")


def test_an_interrupted_fit_is_reported_and_the_next_goes_on(kernel):
    kernel.check("%throughput --fix")
    cell = kernel.run(
        """
        data = batches()
        say = lambda batch, logs: batch % 500 == 9 and print("<stop>", flush=True)
        train(data, 10**6, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=say)])
        """,
        interrupt_at="<stop>",
    )
    assert cell.error.startswith("KeyboardInterrupt")
    assert len(cell.reports) == 1
    cell = kernel.check("""
        last = seen[-1][0]
        numbers, _ = train(data, 6)
        assert numbers == list(range(numbers[0], numbers[0] + 6)), numbers
        assert last < numbers[0] <= last + 2, (last, numbers)  # The step in hand may be lost.
    """)
    assert len(cell.reports) == 1


@pytest.mark.parametrize("data", ["batches()", "data := batches()", "generated", "mapped"])
def test_off_ends_the_workers_that_a_traceback_holds(kernel, data):
    kernel.check("""
        %throughput --fix
        import tensorflow as tf

        def compute(number):
            end = time.thread_time() + 0.01
            while time.thread_time() < end:
                pass
            return np.zeros((1, 2), "float32")

        def pair(number):
            return (tf.ensure_shape(tf.numpy_function(compute, [number], "float32"), (1, 2)),) * 2

        spec = tf.TensorSpec((1, 2))
        generated = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
        mapped = tf.data.Dataset.range(100).map(pair)
    """)
    cell = kernel.run(f"""
        fail = lambda batch, logs: 1 / (9 - batch)
        train({data}, 12, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=fail)])
    """)
    assert cell.error.startswith("ZeroDivisionError") and kernel.children()
    kernel.check("data = None\n%throughput --off")
    until(lambda: have_ended(kernel.children()))


def test_the_advice_needs_no_edit_and_works_when_followed(kernel):
    kernel.check("%throughput")
    make = "load = lambda number: time.sleep(0.1) or np.array([[number, os.getpid()]], 'float32')"
    cell = kernel.check(f"{make}\ndata = batches()\ntrain(data, 25)")
    assert "with no edit, run `%throughput --fix" in cell.text
    assert kernel.check("pass").text == ""
    kernel.check("%throughput --fix")
    last_line = kernel.check("train(data, 25)").text.splitlines()[-1]
    assert "--fix could not do that" in last_line and "Make it anew" in last_line
    cell = kernel.check("data = batches()\nassert train(data, 25) == (list(range(25)), False)")
    assert "could not" not in cell.text


def test_reuse_keeps_the_fixed_work_in_the_folder_that_was_named(kernel):
    kernel.check('%throughput --fix --reuse="./my store"')
    cell = kernel.check("""
        def load(number):
            time.sleep(0.03)
            return np.array([[number, 0]], "float32")

        def batches():
            while True:
                for number in range(5):
                    x = load(number)
                    yield x, x * np.random.rand()

        assert train(batches(), 60)[0] == list(range(5)) * 12
        %throughput --off
        import sqlite3
        store = sqlite3.connect("my store/reuse-1.sqlite")
        assert store.execute("SELECT count(value) FROM entries").fetchone()[0] > 0
    """)
    assert "Reuse hit rate" in cell.reports[0]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--reuse", "%throughput --fix --reuse"),
        ("--fix --reuse=store", "such as ./store"),
        ("--off --fix", "no other option"),
        ("--fast", "usage: %throughput [--fix"),
        ("--help", "Puts Keras back as it was"),
        ("--fix '", "No closing quotation"),
    ],
)
def test_a_wrong_option_is_explained(started, line, advice):
    assert advice in started.run(f"%throughput {line}").text


def test_code_for_keras_2_is_explained_and_then_runs(kernel):
    kernel.check("%reload_ext tfthroughput")
    old = "model.fit_generator(batches(), 2, verbose=0)"
    assert "Or run `%throughput --fix` first" in kernel.run(old).text
    kernel.check("%throughput --fix")
    assert len(kernel.check(old).reports) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_no_worker_outlives_its_kernel(kernel):
    kernel.check("%throughput --fix")
    kernel.check("train(data := batches(), 10)")
    workers = kernel.children()
    os.kill(kernel.manager.provisioner.pid, 9)  # A restart at its harshest: nothing tidies up.
    assert workers and until(lambda: have_ended(workers))
