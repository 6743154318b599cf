"""Databases, archives, videos, settings and imports: each worker gets its own."""

import functools
import io
import itertools
import os
import sqlite3
import sys
import tarfile
import zipfile

import numpy as np
import psutil
import pytest

from tests.converter.helpers import ids, load, load_all, output_of, pids, script, take
from tfthroughput import Loader, explain
from tfthroughput._state import mirror
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.keeps_processes  # The sources' own handles stay open.
parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
COUNT = 20


def database(path):
    with sqlite3.connect(path) as connection:
        connection.execute("create table rows (id, value)")
        connection.executemany("insert into rows values (?, ?)", [(n, n) for n in range(COUNT)])
    query = "select value from rows where id = ?"
    return functools.partial(sqlite3.connect, path), lambda c, n: c.execute(query, (n,)).fetchone()[
        0
    ]


def database_cursor(path):
    connect, read = database(path)
    return lambda: connect().cursor(), read


def zip_file(path):
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(COUNT):
            archive.writestr(str(number), bytes([number]))
    return lambda: zipfile.ZipFile(path), lambda archive, n: archive.read(str(n))[0]


def tar_file(path):
    with tarfile.open(path, "w:gz") as archive:
        for number in range(COUNT):
            (member := tarfile.TarInfo(str(number))).size = 1
            archive.addfile(member, io.BytesIO(bytes([number])))
    return functools.partial(tarfile.open, path), lambda tar, n: tar.extractfile(str(n)).read()[0]


def npz_file(path):
    np.savez(f"{path}.npz", **{str(number): number for number in range(COUNT)})
    return lambda: np.load(f"{path}.npz"), lambda arrays, n: arrays[str(n)]


def binary_file(path):
    with open(path, "wb") as file:
        file.write(bytes(range(COUNT)))
    return lambda: open(path, "rb"), lambda file, n: file.seek(n) * 0 + file.read(1)[0]


def hdf5(path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file["rows"] = np.arange(COUNT)
    return lambda: h5py.File(path, "r"), lambda file, n: file["rows"][n]


def lmdb(path):
    library = pytest.importorskip("lmdb")
    with library.open(path, map_size=1 << 20) as made, made.begin(write=True) as writer:
        for number in range(COUNT):
            writer.replace(bytes([number + 1]), bytes([number]))
    return lambda: library.open(path, readonly=True), lambda e, n: e.begin().get(bytes([n + 1]))[0]


def video(path):
    cv2, path = pytest.importorskip("cv2"), f"{path}.avi"
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 10, (16, 16))
    for number in range(COUNT):
        writer.write(np.full((16, 16, 3), 8 * number + 4, "uint8"))
    writer.release()

    def read(capture, number):
        capture.set(cv2.CAP_PROP_POS_FRAMES, number)
        return capture.read()[1].mean() // 8

    return lambda: cv2.VideoCapture(path), read


class Rows:
    def __init__(self, opener, read, is_lazy):
        self.opener, self.read, self.handle = opener, read, None if is_lazy else opener()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = self.opener()
        return load_all([int(self.read(self.handle, 7 * int(index) % COUNT))])


@parallel
@pytest.mark.parametrize("how", ["lazily", "in __init__", "lazily in map_fn"])
@pytest.mark.parametrize(
    "kind",
    [database, database_cursor, zip_file, tar_file, npz_file, binary_file, hdf5, lmdb, video],
)
def test_a_handle_that_is_only_read_is_opened_in_each_worker(tmp_path, kind, how):
    rows = Rows(*kind(str(tmp_path / "a b")), is_lazy="lazily" in how)
    source = (
        {"source": range(COUNT), "map_fn": rows.__getitem__} if "map" in how else {"source": rows}
    )
    with Loader(**source, workers=2) as loader:
        for _ in range(2):
            batches = take(loader)
            assert ids(batches) == [7 * n % COUNT for n in range(COUNT)]
            # A source's batches go to the workers in turn, and `map_fn`'s to whichever is free.
            assert len(pids(batches[12:]) - {os.getpid()}) >= (1 if "map" in how else 2)


def read_on(cursor, number):
    fetch = cursor.fetchone
    return fetch()[0] if number else cursor.execute("select value from rows").fetchone()[0]


def test_a_cursor_that_is_read_on_from_batch_to_batch_keeps_its_order(tmp_path):
    opener, _ = database_cursor(str(tmp_path / "db"))
    with pytest.warns(ConverterWarning, match="one piece"):
        assert ids(take(Loader(Rows(opener, read_on, False), workers=2))) == list(range(COUNT))


def test_a_database_that_is_written_is_written_once(tmp_path):
    database(path := str(tmp_path / "db"))
    connection = sqlite3.connect(path, check_same_thread=False)

    def marking():
        for number in range(COUNT):
            connection.execute("update rows set value = value + 100 where id = ?", (number,))
            yield load_all([number])

    with pytest.warns(ConverterWarning, match="may write through"):
        take(Loader(marking(), workers=2))
    assert [v for (v,) in connection.execute("select value from rows")] == [*range(100, 120)]


def importing(path):
    import time

    from tests.converter import helpers

    for line in open(path):  # noqa: SIM115
        import math

        time.sleep(0.001)
        yield helpers.load_all([math.floor(float(line))])


def querying(path):
    for (number,) in sqlite3.connect(path).execute("select value from rows"):
        yield load_all([number])


@parallel
def test_a_generator_that_imports_opens_and_connects_for_itself(tmp_path):
    (tmp_path / "list").write_text("".join(f"{n}.5\n" for n in range(COUNT)))
    database(str(tmp_path / "db"))
    for source in (importing(tmp_path / "list"), querying(str(tmp_path / "db"))):
        rows = take(Loader(source, workers=2))
        assert (ids(rows), len(pids(rows[8:])) >= 2) == (list(range(COUNT)), True)


@parallel
def test_command_line_flags_reach_the_workers():
    flags = pytest.importorskip("absl.flags")
    own = flags.FlagValues()
    holder = flags.DEFINE_integer("first", 0, "", flag_values=own)
    flags.DEFINE_integer("step", 1, "", flag_values=own)
    own(["train", "--first=100", "--step=2"])
    rows = take(Loader((load_all([holder.value + own.step * n]) for n in range(COUNT)), workers=2))
    assert (ids(rows), len(pids(rows[8:])) >= 2) == (list(range(100, 140, 2)), True)


def test_a_pytorch_dataset_is_parallel_and_a_data_loader_says_why_not():
    torch = pytest.importorskip("torch")

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return COUNT

        def __getitem__(self, index):
            return torch.from_numpy(load(index))

    loader = torch.utils.data.DataLoader(Samples(), batch_size=4)
    assert "to_tf_dataset(loader.dataset, batch_size=32)" in explain(loader).reason
    rows = take(Loader(loader.dataset, batch_size=32, workers=2))
    assert (ids(rows), len(pids(rows)) > 1) == (list(range(COUNT)), True)


def test_a_scripts_memo_stays_warm_and_a_timed_cell_is_split(tmp_path):
    pytest.importorskip("IPython")
    text = r"""
        import functools, os
        from IPython.core.interactiveshell import InteractiveShell
        from tests.converter.helpers import load, load_all
        from tfthroughput import Loader, explain

        OFFSET = 0

        @functools.lru_cache(maxsize=None)
        def read(sample):
            with open("reads", "a") as log:
                log.write(".")
            return sample + OFFSET

        loader = Loader((load(read(n)) for n in range(12)), workers=1)
        for OFFSET in (0, 0, 0, 0, 100):
            before = os.path.getsize("reads")
            print("EPOCH", [int(row[0]) for row in loader][-1], os.path.getsize("reads") > before)

        shell = InteractiveShell.instance(user_ns={"load_all": load_all})
        cell = "%%time\ndef batches():\n    for n in range(20):\n        yield load_all([n])\n"
        shell.run_cell(cell, store_history=True)
        print("CELL", explain(shell.user_ns["batches"]()).strategy)
    """
    output = output_of(script(tmp_path, text, IPYTHONDIR=str(tmp_path)))
    assert "EPOCH 11 False\nEPOCH 111 True" in output
    assert "CELL rewritten" in output


class Annotated:
    """Tables that share their records, as COCO's index does."""

    def __init__(self, count=6000):
        self.notes = [{"id": n, "box": [n, 1.5], "mask": np.zeros(2)} for n in range(count)]
        self.by_id = {note["id"]: note for note in self.notes}
        self.first, self.order = self.notes[0], list(range(COUNT))

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        note = self.notes[self.order[index]]
        assert self.by_id[note["id"]] is note and self.first is self.notes[0]
        return load_all([note["box"][0]])

    def on_epoch_end(self):
        self.order.reverse()


@parallel
def test_tables_keep_their_sharing_and_follow_the_users_changes():
    source = Annotated()
    loader = Loader(source, workers=2)
    assert ids(take(loader) + (rows := take(loader))) == [*range(COUNT), *range(COUNT)[::-1]]
    assert len(pids(rows)) >= 2
    source.notes[3]["box"][0] = 99
    assert ids(take(loader))[:5] == [0, 1, 2, 99, 4]


class Worn(Annotated):
    def __getitem__(self, index):
        box = self.notes[index % 4]["box"]
        rows = load_all([box[0]])
        box.__setitem__(0, box[0] + 10)
        return rows


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("as_map_fn", [False, True])
def test_a_table_that_loading_changes_gives_plain_data_in_every_epoch(as_map_fn):
    source, plain = Worn(), Worn()
    options = (
        {"source": range(COUNT), "map_fn": source.__getitem__} if as_map_fn else {"source": source}
    )
    loader = Loader(**options, workers=2)
    for _ in range(3):
        assert ids(take(loader)) == ids(plain[n] for n in range(COUNT))


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_the_sources_own_write_to_a_record_is_not_taken_for_an_edit_of_its_table(monkeypatch):
    monkeypatch.setattr(mirror, "_SHARE", 1e9)  # All of the source is looked at before each batch.
    plain = Worn()
    with Loader(Worn(), workers=2) as loader:
        assert ids(take(loader)) == ids(plain[n] for n in range(COUNT))


def reading(notes, paths):
    for number in itertools.count():
        yield load_all([notes[number]["id"] + len(paths[number]) - len(paths[number])])


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers share pages")
@parallel
def test_workers_share_one_copy_of_a_table():
    notes = [{"id": n, "file": f"{n}.jpg", "box": [n + 0.5, n + 1.5]} for n in range(150_000)]
    paths = [f"photos/of/things/{n}.jpg" for n in range(500_000)]
    with Loader(reading(notes, paths), workers=2) as loader:
        rows = take(iterator := iter(loader), 30)
        workers = pids(rows) - pids(rows[:1])  # The leader makes the first, and those it audits.
        private = [psutil.Process(pid).memory_full_info().uss for pid in workers]
    assert ids(rows) == list(range(30)) and iterator
    assert max(private) < 25 << 20  # A copy of either takes over 35 MB.
