"""State that a reading of the code cannot show. The data must be that of plain iteration."""

import contextlib
import itertools
import operator
import os
import queue
import sys
import time

import numpy as np
import psutil
import pytest

from tests.converter.helpers import (
    ROOT,
    ids,
    load,
    load_all,
    output_of,
    pids,
    script,
    take,
    without_pids,
)
from tfthroughput import Loader, explain, to_tf_dataset
from tfthroughput._util.notices import ConverterWarning
from tfthroughput._util.usercode import is_user_file


def through(loader, *held):
    for sample in range(30):
        yield loader(sample, *held)[None]


def through_with_cursor(loader, *held):
    at = 0
    while at < 30:
        rows = []
        for _ in range(2):
            rows.append(loader(at // 2, *held))
            at += 1
        yield np.array(rows)


def late_in_a_list(sample, held):
    if sample == 12:
        operator.iadd(held, [1])
    return load(sample + 100 * len(held))


def late_in_an_array(sample, held):
    view = held[1000:]
    if sample == 12:
        view[7] = 100
    return load(sample + int(held[1007]))


def late_shuffle(sample, held):
    part = held[1000:1004]
    if sample == 12:
        np.random.RandomState(0).shuffle(part)
    return load(sample + int(held[1000:1004] @ [1, 10, 100, 1000]))


def late_and_caught(sample, held):
    try:
        return late_shuffle(sample, held)
    except ValueError:
        return load(-1)


def late_and_suppressed(sample, held):
    with contextlib.suppress(ValueError):
        return late_shuffle(sample, held)
    return load(-1)


def late_by_a_ufunc(sample, held):
    if sample == 12:
        np.add.at(held, [1007], 100)
    return load(sample + held[1007])


def late_in_a_record(sample, held):
    record = held[sample % 10]
    if sample == 12:
        record["boxes"] += 100
    return load(sample + int(record["boxes"][0]))


def late_in_many_paths(sample, held):
    alias = held
    if sample == 12:
        alias[5000] = "changed"
    return load(sample + 100 * (held[5000] == "changed"))


def late_offset(sample, file):
    read = file.read
    if sample == 12:
        read(3)
    return load(sample + 100 * file.tell())


HIDDEN = {
    late_in_a_list: list,
    late_in_an_array: lambda: np.zeros(500_000),
    late_shuffle: lambda: np.arange(500_000),
    late_and_caught: lambda: np.arange(500_000),
    late_and_suppressed: lambda: np.arange(500_000),
    late_by_a_ufunc: lambda: np.zeros(500_000),
    late_in_a_record: lambda: [{"boxes": np.zeros(2)} for _ in range(500)],
    late_in_many_paths: lambda: [f"{n}.jpg" for n in range(10_000)],
}


@pytest.mark.parametrize("loader", HIDDEN, ids=lambda loader: loader.__name__)
@pytest.mark.parametrize("loop", [through, through_with_cursor])
@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_late_hidden_state_gives_plain_data(loop, loader):
    rows = take(to_tf_dataset(loop(loader, HIDDEN[loader]()), workers=3))
    assert without_pids(rows) == without_pids(take(loop(loader, HIDDEN[loader]())))
    assert len(pids(rows)) > 2


def skips_bad_files(sample, held):
    try:
        return load(sample + held[0] + 100 * (sys.gettrace() is not None))
    except OSError:
        return load(-1)


class SkipsBadFiles:
    def __init__(self, held):
        self.held = held

    def __iter__(self):
        for sample in range(30):
            try:
                row = load(sample + self.held[0] + 100 * (sys.gettrace() is not None))
            except OSError:
                continue
            yield row[None]


UNTRACED = [SkipsBadFiles]
UNTRACED += [lambda held: through(skips_bad_files, held)] * (sys.version_info >= (3, 12))


@pytest.mark.parametrize("make", UNTRACED)
def test_code_that_catches_errors_beside_a_large_array_runs_untraced(make):
    rows = take(Loader(make(np.zeros(500_000)), workers=2))
    assert ids(rows) == list(range(30)) and len(pids(rows)) > 2


def shuffles_and_catches(sample, held):
    late_and_caught(12, held)
    return load(sample)


def test_workers_that_can_never_give_a_result_are_given_up():
    with pytest.warns(ConverterWarning, match="because loading writes to a large array"):
        rows = take(Loader(through(shuffles_and_catches, np.zeros(500_000)), workers=2))
    assert ids(rows) == list(range(30))


def misses_a_stretch(why):
    def read(sample):
        if 20 <= sample < 130:
            raise OSError(why)
        return load(sample)

    for sample in range(160):
        with contextlib.suppress(OSError):
            yield read(sample)[None]


@pytest.mark.parametrize("why", ["No such file", "Read-only file system"])
def test_a_stretch_of_bad_files_does_not_end_parallel_loading(why):
    rows = take(Loader(misses_a_stretch(why), workers=2))
    assert ids(rows) == [*range(20), *range(130, 160)] and len(pids(rows[-12:])) > 1


def test_a_library_that_was_installed_into_a_folder_is_not_the_users_code(tmp_path):
    (tmp_path / "keras_preprocessing").mkdir()
    (tmp_path / "keras_preprocessing" / "__init__.py").write_text("def load(): pass")
    (tmp_path / "keras_preprocessing-1.dist-info").mkdir()
    record = tmp_path / "keras_preprocessing-1.dist-info" / "RECORD"
    record.write_text("keras_preprocessing/__init__.py,,")
    text = """
        from keras_preprocessing import load
        from tfthroughput._util.usercode import is_users_function
        print(is_users_function(load), is_users_function(lambda: 0))
    """
    assert output_of(script(tmp_path, text)).split() == ["False", "True"]


def test_the_notice_names_what_changed():
    with pytest.warns(ConverterWarning, match="one piece, because loading changes `held`"):
        take(to_tf_dataset(through(late_in_a_list, []), workers=3))


def flips_in_place(records):
    for sample in range(30):
        rows = load_all([sample])
        record = records[sample % 3]
        operator.iadd(record, [1])
        yield rows + len(record)


def test_the_notice_shows_the_line_that_names_what_changed_and_stands_at_the_users_line():
    with pytest.warns(ConverterWarning, match=r"record = records\[") as caught:
        list(to_tf_dataset(flips_in_place([[], [], []]), workers=3))
    assert caught[0].filename == __file__


def shuffles_a_large_order():
    order, at = np.arange(200_000), 0
    while True:
        rows = []
        for _ in range(2):
            if at == 0:
                np.random.shuffle(order)
            rows.append(load(order[at]))
            at = (at + 1) % 15
        yield np.array(rows)


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_the_cursor_may_shuffle_a_large_array():
    assert len(pids(take(to_tf_dataset(shuffles_a_large_order(), workers=3), 30)[-8:])) > 1


def test_a_file_offset_is_state(tmp_path):
    (tmp_path / "data").write_bytes(bytes(100))
    with open(tmp_path / "data", "rb") as file:
        with pytest.warns(ConverterWarning):
            rows = take(to_tf_dataset(through(late_offset, file), workers=2))
        offset = file.tell()
        file.seek(0)
        assert ids(rows) == ids(take(through(late_offset, file)))
        assert offset == file.tell() > 0


def without_end(loader, *held):
    """Keeps the workers alive, which the end of an epoch need not."""
    for sample in itertools.count():
        yield loader(sample % 1000, *held)[None]


def read_only(sample, array, paths, records):
    return load(int(array[sample * 1000]) + len(paths[sample]) + records[sample]["id"])


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_large_things_that_are_only_read_stay_parallel_and_shared():
    array, paths = np.ones(25_000_000), ["a.jpg"] * 100_000
    records = [{"id": n, "boxes": np.zeros(4)} for n in range(5000)]
    iterator = iter(to_tf_dataset(without_end(read_only, array, paths, records), workers=3))
    rows = take(iterator, 25)
    assert ids(rows) == list(range(6, 31))
    assert len(pids(rows[-8:])) > 1
    for pid in pids(rows) if sys.platform == "linux" else ():  # Only it tells private pages.
        anonymous = [m for m in psutil.Process(pid).memory_maps() if not m.path.startswith("/")]
        assert sum(m.private_dirty for m in anonymous) < array.nbytes / 2
    assert array.flags.writeable


def logs_its_progress(path):
    for start in range(0, 12, 4):
        with open(path, "a") as log:
            log.write(f"{start}\n")
        for sample in range(start, start + 4):
            yield load_all([sample])


def test_a_cursor_that_writes_a_file_writes_it_once(tmp_path):
    with pytest.warns(ConverterWarning, match="writes a file"):
        rows = take(to_tf_dataset(logs_its_progress(tmp_path / "log"), workers=3))
    assert ids(rows) == list(range(12))
    assert (tmp_path / "log").read_text().split() == ["0", "4", "8"]


def by_the_clock():
    order = list(range(40))
    np.random.RandomState(os.getpid() + time.time_ns() % 1000).shuffle(order)
    for sample in order:
        yield load_all([sample])


def test_a_cursor_that_differs_between_processes_still_covers_its_pass():
    with pytest.warns(ConverterWarning, match="cannot foresee `sample`"):
        assert sorted(ids(take(to_tf_dataset(by_the_clock(), workers=2)))) == list(range(40))


def fed_by_its_results():
    waiting = queue.Queue()
    waiting.put(0)
    put = waiting.put
    while (sample := waiting.get()) < 15:
        rows = load_all([sample])
        yield rows
        put(int(rows[0, 0]) + 1)


def test_a_worker_that_blocks_in_the_cursor_does_not_hang_the_stream():
    with pytest.warns(ConverterWarning, match="cannot follow"):
        assert ids(take(to_tf_dataset(fed_by_its_results(), workers=2))) == list(range(15))


def chase():
    sample = 0
    while True:
        rows = load_all([sample])
        sample = int(rows[0, 0]) + 1
        yield rows


def test_explain_names_the_line_in_the_way_and_the_edit():
    plan = explain(chase())
    assert plan.strategy == "serial"
    assert "`sample` carries loaded data" in plan.reason
    assert "sample = int(rows[0, 0]) + 1" in plan.reason
    assert "map_fn" in plan.reason


def test_explain_shows_the_roles_as_text_and_html():
    plan = explain(through_with_cursor(load))
    roles = {line[17:].strip(): line.split()[0] for line in str(plan).splitlines() if line[17:]}
    assert plan.strategy == "rewritten"
    assert roles["at += 1"] == "cursor"
    assert roles["rows.append(loader(at // 2, *held))"] == "payload"
    assert "at &lt; 30" in plan._repr_html_()


def test_without_source_text_it_runs_serially_and_says_so():
    namespace = {"load_all": load_all}
    exec("def typed():\n for n in range(6):\n  yield load_all([n])", namespace)
    with pytest.warns(ConverterWarning, match="source text of `typed` is not available"):
        assert ids(take(to_tf_dataset(namespace["typed"]()))) == list(range(6))


def test_a_file_edited_since_its_import_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = "from tests.converter.helpers import *\n"
    text += "def batches():\n for n in range(6):\n  yield load_all([n + {}])\n"
    (tmp_path / "edited_later.py").write_text(text.format(1))
    import edited_later

    (tmp_path / "edited_later.py").write_text(text.format(100))
    with pytest.warns(ConverterWarning, match="not the code that is running"):
        assert ids(take(to_tf_dataset(edited_later.batches()))) == list(range(1, 7))


def test_the_line_that_starts_a_worker_is_not_the_users():
    assert not is_user_file("<string>")


def test_the_package_knows_its_own_files_on_a_path_with_dots(tmp_path):
    text = f"""
        import sys, time, warnings
        sys.path.insert(0, {str(ROOT / "tests" / "..")!r})
        from tfthroughput import Loader
        warnings.simplefilter("error", UserWarning)
        print(sum(Loader(time.sleep(0.004) or n for n in range(9))))
    """
    assert script(tmp_path, text).communicate()[0].split() == ["36"]


def test_no_thread_has_to_ask_sysconfig_which_is_not_thread_safe(tmp_path):
    text = """
        import collections, sysconfig
        from tfthroughput._util.usercode import is_user_file
        sysconfig.get_config_vars = None
        print(is_user_file(collections.__file__), is_user_file(__file__))
    """
    assert script(tmp_path, text).communicate()[0].split() == ["False", "True"]


OFFSET = 0


def with_a_global(sample):
    return load(sample + OFFSET)


def test_workers_see_globals_as_they_are_now(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 100)
    assert ids(take(to_tf_dataset(through(with_a_global), workers=2))) == list(range(100, 130))


class FillsABuffer:
    def __init__(self):
        self.buffer, self.count = np.zeros((1, 3)), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.count += int(load(index)[0])
        return np.add(load(index), self.count, out=self.buffer) - self.count


class Overrides(FillsABuffer):
    def __getitem__(self, index):
        return load(index)[None]


class CallsItsParent(FillsABuffer):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.count


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_an_overridden_method_counts_only_if_it_can_be_called():
    assert explain(Overrides()).strategy == "indexed"
    assert explain(CallsItsParent()).strategy == "serial"
    source = CallsItsParent()
    expected = ids([source[index].copy() for index in range(12)])
    assert ids(take(Loader(CallsItsParent(), workers=2))) == expected
