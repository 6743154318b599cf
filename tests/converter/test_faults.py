"""Real processes, really killed. The teardown of each test checks that nothing is left."""

import contextlib
import gc
import importlib
import os
import re
import signal
import textwrap
import time
import traceback
import warnings

import numpy as np
import psutil
import pytest

from tests.converter import forms
from tests.converter.fault_sources import (
    WIDE,
    by_shard,
    chatty,
    dying,
    exit_at_ten,
    failing,
    forking_in_c,
    load_or_time_out,
    mostly_waiting,
    noisy,
    stalling,
    with_its_own_pool,
)
from tests.converter.helpers import (
    counting,
    ids,
    load,
    output_of,
    pids,
    script,
    steps_by_epoch,
    take,
    tiny_model,
    without_pids,
)
from tfthroughput import Loader, to_tf_dataset
from tfthroughput._core import shared_memory
from tfthroughput._exec import process as processes
from tfthroughput._exec import scheduler
from tfthroughput._util.notices import ConverterWarning

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs signals, limits or fork")


@pytest.mark.parametrize("how", ["kill", "segfault", "exit"])
@pytest.mark.parametrize("fatal", [1, 12], ids=["leader", "worker"])
def test_a_dead_process_is_replaced(either_system, tmp_path, how, fatal):
    with pytest.warns(ConverterWarning, match="no data is lost"):
        rows = take(to_tf_dataset(dying(fatal, how, str(tmp_path / "mark")), workers=2))
    assert ids(rows) == list(range(20))


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize(
    ("how", "fatal", "message"),
    [
        pytest.param(
            "kill", 12, "SIGKILL while loading loop iteration 12.*out of memory", marks=posix_only
        ),
        pytest.param(
            "segfault", 12, "SIGSEGV while loading loop iteration 12.*workers=0", marks=posix_only
        ),
        ("exit", 1, "exited with code 0 while loading batch 1"),
    ],
)
def test_a_batch_that_kills_twice_is_an_error_after_the_batches_before_it(how, fatal, message):
    seen = []
    with pytest.raises(RuntimeError, match=message):
        seen.extend(to_tf_dataset(dying(fatal, how), workers=2))
    assert ids(take(seen)) == list(range(fatal))


KILLED = {
    "forwarded": lambda: to_tf_dataset(forms.wrapping_cursor(True), workers=3, seed=1),
    "with a tail": lambda: to_tf_dataset(forms.fill_and_skip(True), workers=3, seed=1),
    "shards": lambda: to_tf_dataset(by_shard, shards=[0, 1], workers=2, seed=1),
    "map_fn": lambda: to_tf_dataset(counting(), map_fn=noisy, workers=2, seed=1),
}


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("name", KILLED)
def test_killing_any_process_at_any_time_changes_nothing(name):
    expected = without_pids(take(KILLED[name](), 60))
    gc.collect()
    known = set(psutil.Process().children(recursive=True))
    iterator, rows = iter(KILLED[name]()), []
    for victim in (-1, 1, 0):  # The newest worker, the oldest child, and the fork server.
        rows += take(iterator, 15)
        family = sorted(set(psutil.Process().children(recursive=True)) - known, key=lambda p: p.pid)
        with contextlib.suppress(psutil.NoSuchProcess):
            family[victim].kill()
    assert without_pids(rows + take(iterator, 15)) == expected


def test_a_death_in_the_middle_of_a_write_loses_nothing(monkeypatch):
    monkeypatch.setattr(
        shared_memory.SegmentPool, "take", lambda self: None
    )  # Big messages fill the pipe.
    iterator = iter(to_tf_dataset(counting(40, width=500_000), workers=2))
    rows = take(iterator, 12)
    time.sleep(0.5)
    psutil.Process(int(rows[-1][0, 2])).kill()
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert ids(rows + take(iterator)) == list(range(40))
    # Windows buffers whole messages, so the worker may have had no task left.
    assert os.name == "nt" or "no data is lost" in str(notices[-1].message)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_users_error_comes_as_itself_after_the_batches_before_it(workers):
    data, seen = to_tf_dataset(failing(), workers=workers), []
    with pytest.raises(FileNotFoundError, match="no-such-photo") as caught:
        seen.extend(data)
    assert ids(take(seen)) == list(range(9))
    assert "in open_missing" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(FileNotFoundError):
        tiny_model().fit(data, verbose=0, shuffle=False)
    with pytest.raises(Exception, match=r"(?s)FileNotFoundError: .*no-such-photo.*in open_missing"):
        list(data.take(15))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stall_is_reported_with_the_stack(monkeypatch, tmp_path, workers):
    def notify(message):
        notices.append(message)
        (tmp_path / "release").touch()

    notices = []
    monkeypatch.setattr(scheduler, "notify", notify)
    monkeypatch.setattr(scheduler, "STALL_S", 3.0)
    monkeypatch.setattr(scheduler, "STALL_FACTOR", 0)
    data = to_tf_dataset(stalling(str(tmp_path / "release")), workers=workers)
    assert ids(take(data)) == list(range(9))
    assert re.search(r"(?s)given nothing.*in stalling", notices[0])


@pytest.mark.parametrize("hold", [list, lambda d: list(d.shuffle(50)), lambda d: list(d.cache())])
def test_a_consumer_that_holds_every_tensor_gets_right_data(either_system, hold):
    held = hold(to_tf_dataset(counting(60, WIDE), workers=2))
    assert sorted(int(number[0]) for _, number in held) == list(range(60))
    assert all((rows.numpy()[0, ::3] == number.numpy()).all() for rows, number in held)


def test_a_batch_larger_than_the_budget(monkeypatch):
    monkeypatch.setattr(scheduler, "BUDGET_BYTES", 1000)
    assert ids(take(to_tf_dataset(counting(15, WIDE), workers=2))) == list(range(15))


def test_no_room_for_shared_memory(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def holding(table):
        for sample in range(15):
            yield np.resize(load(int(table[sample])), (1, WIDE))

    monkeypatch.setattr(os, "ftruncate", full)
    assert ids(take(to_tf_dataset(holding(np.arange(500_000)), workers=2))) == list(range(15))


@posix_only
def test_a_low_descriptor_limit():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        assert ids(take(to_tf_dataset(counting(40, WIDE), workers=16))) == list(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_many_datasets_dropped_early():
    most = 0
    for _ in range(25):
        data = to_tf_dataset(counting(width=WIDE), workers=2)
        for rows, _ in data:
            assert rows[0, 0] == 0
            break
        most = max(most, len(psutil.Process().children(recursive=True)))
    assert most < 20


def test_the_workers_of_fits_that_raised_do_not_pile_up(tmp_path):
    text = """
        import gc, keras, psutil
        from tests.converter.helpers import counting, tiny_model
        from tfthroughput import to_tf_dataset

        def stop(batch, logs):
            if batch == 20:
                counts.append(len(psutil.Process().children(recursive=True)))
                raise KeyboardInterrupt

        model, counts = tiny_model(), []
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
        gc.disable()  # In a long run, the oldest objects are hardly ever collected.
        for _ in range(8):
            try:
                model.fit(to_tf_dataset(counting(), workers=2), callbacks=callbacks, verbose=0)
            except KeyboardInterrupt:
                pass
        assert len(counts) == 8 and max(counts) <= 4 * counts[0], counts
    """
    output_of(script(tmp_path, text))


def test_fit_again_with_validation(either_system):
    model, data = tiny_model(), to_tf_dataset(counting(), workers=2)
    options = {"validation_data": to_tf_dataset(counting(), workers=2), "validation_steps": 3}
    for _ in range(2):
        assert steps_by_epoch(model, data, epochs=2, steps_per_epoch=5, **options) == [5, 5]


TRAINING = """
    import itertools, time
    import keras, numpy as np, psutil
    from tests.converter.helpers import load_all, tiny_model
    from tfthroughput import to_tf_dataset

    def batches():
        for number in itertools.count():
            rows = np.resize(load_all([number]), (20_000, 3))
            time.sleep(600 if number >= 12 else 0)
            yield rows, rows[:, 0]

    def note(step, logs):
        if step == 11:
            print("READY", *(child.pid for child in psutil.Process().children(recursive=True)))

    def fit(workers, hook=note):
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=hook)]
        data = to_tf_dataset(batches(), workers=workers)
        tiny_model().fit(data, steps_per_epoch=99, verbose=0, callbacks=callbacks)
"""


def line_starting(process, word):
    for line in process.stdout:
        if line.startswith(word):
            return line.split()[1:]
    raise AssertionError(f"the script ended before it printed {word}")


def assert_gone(children):
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@posix_only
def test_ctrl_c_ends_fit_and_an_error_ends_the_interpreter(tmp_path):
    ending = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    for workers in (2, 0):
        try:
            fit(workers)
        except KeyboardInterrupt:
            print("INTERRUPTED")
    try:
        iterator = iter(to_tf_dataset(batches(), workers=0))
        for number in itertools.count():
            number == 12 and print("BLOCKED")
            next(iterator)
    except KeyboardInterrupt:
        print("INTERRUPTED")
    fit(2, lambda step, logs: note(step, logs) or 1 / (step - 11))
    """
    with script(tmp_path, TRAINING + ending) as process:
        try:
            for word in ("READY", "READY", "BLOCKED"):
                line_starting(process, word)
                time.sleep(0.5)
                process.send_signal(signal.SIGINT)
                line_starting(process, "INTERRUPTED")  # The source is blocked for ten minutes.
            assert "ZeroDivisionError" in process.stdout.read()
            assert process.wait(60) == 1
        finally:
            process.kill()


@pytest.mark.parametrize("portable", ["", "1"])
def test_a_killed_parent_leaves_nothing(tmp_path, portable):
    (temporary := tmp_path / "tmp").mkdir()
    environment = {shared_memory.PORTABLE: portable, "TMPDIR": str(temporary)}
    with script(tmp_path, TRAINING + "    fit(2)", **environment) as process:
        try:
            children = [psutil.Process(int(pid)) for pid in line_starting(process, "READY")]
            has_files = bool(portable) and os.name != "nt"
            assert bool(list(temporary.glob("tfthroughput-*"))) == has_files
        finally:
            process.kill()
    assert len(children) >= 3
    assert_gone(children)
    assert not list(temporary.glob("tfthroughput-*"))


def test_a_module_that_starts_tensorflow_on_import_does_not_hang(tmp_path):
    (tmp_path / "loader.py").write_text(
        "import time, tensorflow as tf\n"
        "ONES = tf.ones((200, 200))\n"
        "def batches():\n"
        "    for n in range(6):\n"
        "        yield (tf.matmul(ONES, ONES)[:1, :1] + n).numpy()\n"
    )
    text = """
        import loader
        from tfthroughput import to_tf_dataset
        print("GOT", [int(b[0, 0]) for b in to_tf_dataset(loader.batches(), workers=1)])
    """
    assert f"GOT {list(range(200, 206))}" in output_of(script(tmp_path, text))


def test_what_the_cursor_prints_appears_once(capfd):
    processes.servers.clear()  # A server that is already running writes elsewhere.
    assert len(pids(take(to_tf_dataset(chatty(), workers=3)))) > 2
    assert capfd.readouterr().out.count("starting") == 1


def test_workers_see_no_gpu_and_use_one_thread():
    def settings():
        yield os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OPENBLAS_NUM_THREADS"]

    assert list(to_tf_dataset(settings()).as_numpy_iterator()) == [(b"-1", b"1")]


def test_auto_starts_more_workers_than_cores_for_waiting(monkeypatch):
    monkeypatch.setattr("tfthroughput._exec.process.usable_cores", lambda: 1)
    assert len(pids(take(to_tf_dataset(mostly_waiting())))) > 2


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@posix_only
def test_a_death_is_seen_although_a_process_that_the_source_forked_lives_on(tmp_path):
    assert ids(take(Loader(with_its_own_pool(str(tmp_path / "mark")), workers=1))) == [*range(20)]


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@posix_only
def test_a_death_is_seen_although_the_pipe_stays_open(tmp_path):
    assert ids(take(Loader(forking_in_c(str(tmp_path / "mark")), workers=1))) == [0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("where", ["source", "map_fn"])
def test_sys_exit_is_an_error_after_the_batches_before_it(workers, where):
    source, seen = (exit_at_ten(rows) for rows, _ in counting(20)), []
    given = {"source": source} if where == "source" else {"map_fn": exit_at_ten}
    is_plain = (workers, where) == (0, "source")
    with pytest.raises(SystemExit if is_plain else RuntimeError, match="bad sample"):
        seen.extend(Loader(**{"source": counting(20), **given}, workers=workers))
    assert ids(take(seen)) == list(range(10))


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_an_error_that_passes_costs_neither_data_nor_workers(tmp_path):
    mark = str(tmp_path / "mark")
    rows = take(Loader((load_or_time_out(n, mark) for n in range(60)), workers=2))
    assert ids(rows) == list(range(60))
    assert len(pids(rows[30:])) >= 2


def test_a_module_that_picks_its_gpu_on_import_still_sees_none(
    either_system, tmp_path, monkeypatch
):
    (tmp_path / "picks_gpu.py").write_text(
        "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n"
        "def batches():\n yield os.environ['CUDA_VISIBLE_DEVICES']\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert list(Loader(importlib.import_module("picks_gpu").batches())) == ["-1"]


def test_a_monitored_fit_and_a_stepped_dataset_leave_no_errors_on_the_console(tmp_path):
    text = """
        import keras, numpy as np
        from tfthroughput import ThroughputMonitor, to_tf_dataset

        def batches():
            while True:
                yield np.zeros((2, 1), "float32"), np.zeros(2, "float32")

        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        dataset = to_tf_dataset(batches(), workers=0)
        model.fit(dataset, steps_per_epoch=25, callbacks=[ThroughputMonitor()], verbose=0)
        next(dataset)
        print("finished")
    """
    output = output_of(script(tmp_path, text, TF_CPP_MIN_LOG_LEVEL="0"))
    assert "finished" in output
    assert "NOT_FOUND" not in output
    assert "Error occurred" not in output


def test_a_worker_that_is_slow_to_start_is_not_a_stalled_source(tmp_path, monkeypatch):
    """First the leader is slow to start, and then the workers for which it waits."""
    text = f"""
        import os, time
        time.sleep(6 * (os.getpid() != {os.getpid()}))
        def load(number):
            time.sleep(0.02)
            return [os.getpid()]
        def batches():
            for number in range(12):
                yield load(number)
    """
    (tmp_path / "slow_to_import.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(shared_memory.PORTABLE, "1")
    monkeypatch.setattr(scheduler, "STALL_S", 2.0)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        with Loader(importlib.import_module("slow_to_import").batches, workers=2) as loader:
            assert len({int(pid) for (pid,) in loader}) > 1
    assert not [notice for notice in notices if "given nothing" in str(notice.message)]
