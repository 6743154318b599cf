"""Workers match the script as it is now: its settings, its environment and its modules."""

import contextlib
import csv
import datetime
import decimal
import functools
import importlib
import json
import os
import sqlite3
import sys
import time
import warnings
import zipfile

import numpy as np
import pytest

from tests.converter.helpers import output_of, script
from tests.converter.test_hidden_state import module_with  # noqa: F401
from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning

pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def late(function):
    """Calls `function` only after all that the start check compares, and swallows its errors."""
    for number in range(16):
        time.sleep(0.004)
        try:
            value = str(function()) if number >= 10 else ""
        except Exception as error:
            value = type(error).__name__
        yield value, os.getpid()


def check(function):
    values, pids = zip(*Loader(late(function), workers=2), strict=True)
    assert list(values) == [value for value, _ in late(function)]
    assert len(set(pids) - {os.getpid()}) > 1
    return values[-1]


@contextlib.contextmanager
def restoring(get, put, value):
    before = get()
    put(value)
    yield
    put(before)


@contextlib.contextmanager
def raising_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@contextlib.contextmanager
def dialect():
    csv.register_dialect("ours", delimiter=";")
    yield
    csv.unregister_dialect("ours")


def pandas_option(name, value):
    return lambda: importlib.import_module("pandas").option_context(name, value)


def pandas_text():
    import pandas

    return pandas.Series(["word " * 20]).to_frame().assign(share=1 / 3)


def pandas_dtype():
    import pandas

    return pandas.Series(["a"]).dtype


SETTINGS = {
    "csv's limit": (
        lambda: restoring(csv.field_size_limit, csv.field_size_limit, 10),
        lambda: next(csv.reader(["x" * 20])),
    ),
    "a csv dialect": (dialect, lambda: next(csv.reader(["a;b"], "ours"))),
    "NumPy's errors": (lambda: np.errstate(divide="raise"), lambda: np.float64(1) / 0),
    "NumPy's error handler": (
        lambda: np.errstate(divide="call", call=lambda kind, _: {}[kind]),
        lambda: np.float64(1) / 0,
    ),
    "NumPy's printing": (lambda: np.printoptions(precision=2), lambda: np.array([1 / 3])),
    "warnings": (raising_warnings, lambda: np.log(np.zeros(1))),
    "decimals": (
        lambda: decimal.localcontext(decimal.Context(prec=3)),
        lambda: decimal.Decimal(1) / 3,
    ),
    "pandas": (pandas_option("future.infer_string", False), pandas_dtype),
    "pandas's text": (pandas_option("display.max_colwidth", 70), pandas_text),
    "pandas's formatter": (pandas_option("display.float_format", lambda _: "?"), pandas_text),
    "NumPy's formatter": (
        lambda: np.printoptions(formatter={"float": lambda _: "?"}),
        lambda: np.array([1 / 3]),
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_reaches_the_workers(name):
    setting, function = SETTINGS[name]
    usual = list(late(function))[-1][0]
    with setting():
        assert check(function) != usual


def text_limit():
    from PIL import PngImagePlugin

    return PngImagePlugin.MAX_TEXT_CHUNK


def test_any_public_attribute_of_a_library_reaches_them_also_between_epochs(monkeypatch):
    with Loader(functools.partial(late, text_limit), workers=2) as loader:
        for limit in (5, 6):
            monkeypatch.setattr("PIL.PngImagePlugin.MAX_TEXT_CHUNK", limit)
            assert list(loader)[-1][0] == str(limit)


def test_a_function_that_the_script_put_in_a_library_reaches_them_until_it_is_taken_out():
    original = json.loads
    with Loader(functools.partial(late, lambda: json.loads("1")), workers=2) as loader:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json, "loads", functools.wraps(original)(lambda text: original(text) + 1))
            assert list(loader)[-1][0] == "2"
        assert list(loader)[-1][0] == "1"


def test_a_method_that_the_script_put_in_a_library_and_a_new_builtin_reach_them(monkeypatch):
    monkeypatch.setattr(json.JSONEncoder, "default", lambda self, value: "a set")
    monkeypatch.setattr("builtins.SUFFIX", "!", raising=False)
    assert check(lambda: json.dumps({1}) + SUFFIX) == '"a set"!'  # noqa: F821


def test_an_accessor_that_the_script_registered_reads_the_scripts_present_values(tmp_path):
    text = """
        import os, time, warnings
        import pandas as pd
        from tfthroughput import Loader
        warnings.simplefilter("error")
        SCALE = OFFSET = 1

        @pd.api.extensions.register_dataframe_accessor("scaled")
        class Scaled:
            def __init__(self, frame):
                self.first = int(frame.iloc[0, 0]) * SCALE

        pd.DataFrame.offset = property(lambda frame: OFFSET)
        frame = pd.DataFrame({"a": range(12)})

        def rows():
            for number in range(12):
                time.sleep(0.01)
                part = frame.iloc[number:]
                yield part.scaled.first + part.offset, os.getpid()

        with Loader(rows, workers=2) as loader:
            for SCALE, OFFSET in ((1, 1), (5, 1), (5, 7)):
                values, pids = zip(*loader)
                assert list(values) == [n * SCALE + OFFSET for n in range(12)]
                assert len(set(pids)) > 1
    """
    output_of(script(tmp_path, text))


def test_a_change_of_folder_reaches_them(tmp_path, monkeypatch):
    with Loader(functools.partial(late, lambda: os.getcwd()), workers=2) as loader:
        list(loader)
        monkeypatch.chdir(tmp_path)
        assert list(loader)[-1][0] == os.getcwd()


def marks(index):
    time.sleep(0.004)
    if index == 9:
        os.environ["SEEN_BY_A_TEST"] = "1"
    return os.environ.get("SEEN_BY_A_TEST", "0")


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_a_variable_that_the_source_sets_is_state(monkeypatch):
    monkeypatch.setenv("SEEN_BY_A_TEST", "")
    monkeypatch.delenv("SEEN_BY_A_TEST")
    with Loader(lambda: (marks(index) for index in range(12)), workers=2) as loader:
        assert ["".join(loader) for _ in range(2)] == ["0" * 9 + "111", "1" * 12]


@pytest.mark.usefixtures("either_system")
def test_a_workers_import_does_not_empty_the_scripts_log(module_with, tmp_path):  # noqa: F811
    text = f"LOG = open({str(tmp_path / 'log')!r}, 'w')\nLOG.write('a')\ndef one():\n return 1\n"
    module = module_with({"keeps_a_log.py": text})
    with module.LOG:
        print("b", end="", file=module.LOG, flush=True)
        check(module.one)
    assert (tmp_path / "log").read_text() == "ab"


def columns(path):
    time.sleep(0.004)
    with open(path) as file:
        return np.array([len(row) for row in csv.reader(file, "ours")])


def test_reuse_does_not_serve_what_was_made_under_another_setting(tmp_path):
    paths = [tmp_path / f"{number}.csv" for number in range(12)]
    for path in paths:
        path.write_text("a,b,c;d")
    time.sleep(0.05)  # A file that is newer is not stored.
    for delimiter, count in ((",", 3), (";", 2)):
        csv.register_dialect("ours", delimiter=delimiter)
        with Loader((columns(path) for path in paths), workers=2, reuse=tmp_path / "store") as data:
            assert [row[0] for _ in range(2) for row in data] == [count] * 24
    csv.unregister_dialect("ours")


def test_a_connection_keeps_its_types_and_the_scripts_converters(tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "DAY", lambda text: datetime.date(2020, 1, int(text)))
    options = {"detect_types": sqlite3.PARSE_DECLTYPES, "check_same_thread": False}
    with contextlib.closing(sqlite3.connect(tmp_path / "db", **options)) as db:
        db.executescript("create table visits (day day); insert into visits values (5)")
        assert check(lambda: db.execute("select day from visits").fetchone()[0]) == "2020-01-05"
        db.create_function("twice", 1, lambda value: 2 * value)
        with pytest.warns(ConverterWarning, match="has been given `twice`"):
            loader = Loader(late(lambda: db.execute("select twice(2)").fetchone()[0]))
        assert list(loader)[-1][0] == "4"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="`metadata_encoding` is new in 3.11")
def test_an_archive_keeps_its_encoding(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("X", "")
    data = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(b"XPK", b"\xe4PK"))
    with zipfile.ZipFile(tmp_path / "a.zip", metadata_encoding="cp1251") as archive:
        assert check(lambda: archive.namelist()[0]) == "д"


def test_a_deleted_variable_is_gone_in_the_workers(monkeypatch):
    monkeypatch.setenv("DEBUG_SUBSET", "10")
    with Loader(range(3)):  # It keeps a fork server that has the variable.
        assert check(lambda: os.environ.get("DEBUG_SUBSET")) == "10"
        monkeypatch.delenv("DEBUG_SUBSET")
        assert check(lambda: os.environ.get("DEBUG_SUBSET")) == "None"


def test_a_reloaded_module_is_the_one_that_workers_run(module_with, tmp_path):  # noqa: F811
    files = {"birds.py": "import rules\ndef label():\n return rules.label()\n"}
    birds = module_with(files | {"rules.py": "def label():\n return 1\n"})
    with Loader(functools.partial(late, birds.label), workers=2) as loader:
        assert list(loader)[-1][0] == "1"
        (tmp_path / "rules.py").write_text("def two():\n return 2\ndef label():\n return two()\n")
        importlib.reload(birds.rules)
        assert (list(loader)[-1][0], check(birds.label)) == ("2", "2")


def test_no_worker_inherits_a_thread_pool_or_shares_a_files_offset(tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(20)))
    (tmp_path / "opens.py").write_text(
        "import os, time\nDESCRIPTOR = os.open('records', os.O_RDONLY)\n"
        "def read(i):\n os.lseek(DESCRIPTOR, i, 0)\n time.sleep(0.01)\n"
        " return os.read(DESCRIPTOR, 1)[0]\n"
    )
    (tmp_path / "pools.py").write_text(
        "import concurrent.futures as futures, time\n"
        "futures.ours = futures.ThreadPoolExecutor(1)\nfutures.ours.submit(int).result()\n"
        "def read(i):\n time.sleep(0.01)\n return futures.ours.submit(int, i).result(10)\n"
    )
    text = """
        import opens, pools
        from tfthroughput import Loader
        for read in (opens.read, pools.read):
            print(list(Loader((read(i) for i in range(20)), workers=2)) == list(range(20)))
    """
    assert output_of(script(tmp_path, text)).split() == ["True", "True"]


def test_what_a_source_logs_reaches_the_scripts_handlers_once(tmp_path):
    (tmp_path / "talks.py").write_text(
        "import logging, os, time\n"
        "own = logging.getLogger('talks.own')\n"
        "own.addHandler(logging.FileHandler(os.environ['RUN'] + '.own'))\n"
        "logging.getLogger('talks').addHandler(logging.NullHandler())\n"
        "def tag(record):\n record.msg = '[own] ' + record.msg\n return record.args[0] % 2\n"
        "own.addFilter(tag)\n"
        "def load(i):\n time.sleep(0.01)\n logging.info('loaded %s', range(i))\n"
        " own.warning('odd %s', i)\n logging.getLogger('talks').debug('detail %d', i)\n"
        " logging.debug('unwanted')\n"
        " try:\n  1 / (i - 12)\n except ZeroDivisionError:\n  logging.exception('skipped')\n"
        " return os.getpid()\n"
        "def batches():\n for i in range(20):\n  logging.info('at %d', i)\n  yield load(i)\n"
    )
    text = """
        import logging, os
        from tfthroughput import Loader
        os.environ["RUN"] = "{run}"
        import talks
        logging.basicConfig(filename="{run}.log", filemode="w", level=logging.INFO)
        logging.getLogger("talks").setLevel(logging.DEBUG)
        logging.getLogger("talks").addHandler(logging.FileHandler("{run}.added"))
        logging.getLogger("tfthroughput").setLevel(logging.WARNING)
        print(len(set({source})))
    """
    assert output_of(script(tmp_path, text.format(run="plain", source="talks.batches()"))) == "1\n"
    wrapped = text.format(run="wrapped", source="Loader(talks.batches(), workers=2)")
    assert int(output_of(script(tmp_path, wrapped))) > 1
    for suffix in (".log", ".own", ".added"):
        plain, ours = ((tmp_path / (run + suffix)).read_text() for run in ("plain", "wrapped"))
        assert sorted(ours.splitlines()) == sorted(plain.splitlines())


def test_a_handler_that_the_start_check_has_made_still_prints(tmp_path):
    text = """
        import logging, sys, time
        from tfthroughput import Loader
        log = logging.getLogger("data")
        def batches():
            for i in range(8):
                if not log.handlers:
                    log.addHandler(logging.StreamHandler(sys.stdout))
                time.sleep(0.01)
                log.warning("item %d", i)
                yield i
        list(Loader(batches(), workers=2))
        log.warning("done")
    """
    lines = output_of(script(tmp_path, text)).splitlines()
    assert sorted(lines) == ["done", *(f"item {i}" for i in range(8))]


def test_a_warning_that_the_script_ignores_is_ignored_in_workers(tmp_path):
    text = """
        import time, warnings
        from tfthroughput import Loader

        def numbers():
            for number in range(24):
                time.sleep(0.004)
                warnings.warn("OF THE SOURCE", stacklevel=1)
                yield number

        warnings.filterwarnings("ignore")
        print("SUM", sum(Loader(numbers(), workers=2)))
    """
    assert output_of(script(tmp_path, text)) == "SUM 276\n"
