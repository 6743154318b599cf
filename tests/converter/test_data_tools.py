"""Sources built on the usual tools for tables and dispatch. Their workers need no TensorFlow."""

import functools
import operator
import sys
import types

import pytest

from tests.converter.helpers import ids, load, pids, take
from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning


@functools.singledispatch
def number_of(value):
    return value


@number_of.register
def _(value: str):
    return int(value) + 100


def dispatched(_):
    return (load(number_of(str(n) if n % 2 else n) - n % 2 * 100)[None] for n in range(20))


def parquet_rows(folder):
    arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    parquet.write_table(arrow.table({"n": range(20)}), folder / "a.parquet", row_group_size=1)
    file = parquet.ParquetFile(folder / "a.parquet")
    return (load(file.read_row_group(n)["n"][0].as_py())[None] for n in range(20))


def hugging_face_rows(_):
    table = pytest.importorskip("datasets").Dataset.from_dict({"n": range(20)})
    return (load(table[n]["n"])[None] for n in range(20))


class RarelyNotes:
    def __call__(self, sample):
        if sample % 7 == 1:
            operator.methodcaller("__setattr__", "last", sample)(self)
        return load(sample)[None]


def rare_scratch(_):
    return map(RarelyNotes(), range(20))


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("make", [dispatched, parquet_rows, hugging_face_rows, rare_scratch])
def test_the_usual_data_tools_run_in_parallel(make, tmp_path):
    rows = take(Loader(make(tmp_path), workers=2))
    assert (ids(rows), len(pids(rows[10:])) > 1) == (list(range(20)), True)


def test_a_map_fn_that_needs_a_module_which_only_the_script_has_runs_here(tmp_path, monkeypatch):
    text = "from retired import twice\ndef f(n):\n return twice(n)"
    (tmp_path / "needs_a_shim.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "retired", types.SimpleNamespace(twice=lambda n: 2 * n))
    import needs_a_shim

    with pytest.warns(ConverterWarning, match="`map_fn` runs on one thread.*retired"):
        assert list(Loader(range(9), map_fn=needs_a_shim.f)) == list(range(0, 18, 2))


class Packed:
    def __init__(self, msgpack):
        self.unpack, self.records = msgpack.unpackb, [msgpack.packb(n) for n in range(40)]

    def __len__(self):
        return 40

    def __getitem__(self, number):
        return load(unpacked(self, number))[None]


def unpacked(packed, number):
    packed.latest = packed.records[number]
    return packed.unpack(packed.latest)


@pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
def test_a_source_that_sets_an_attribute_may_call_cython():
    rows = take(Loader(Packed(pytest.importorskip("msgpack")), workers=2))
    assert ids(rows) == list(range(40))
    assert len(pids(rows[-16:])) >= 2
