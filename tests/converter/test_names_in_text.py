"""Variables that the code reaches only through a text: a query, a format or a module's name."""

import importlib
import re
import sys
import time

import numpy as np
import pandas as pd
import pytest

from tests.converter.helpers import output_of, script
from tfthroughput import Loader, explain

pytestmark = pytest.mark.filterwarnings("ignore:The source runs in one piece")
TABLE = pd.DataFrame({"t": np.arange(100)})
VALUES = np.arange(100)
BELOW_END, BELOW_LIMIT = "t < @end", "t < @LIMIT"
LIMIT = 5


def load(number):
    time.sleep(0.004)
    return np.full(4, number)


def literal():
    rows = []
    for number in range(24):
        row = load(number)
        end = int(row[-1])  # noqa: F841
        rows.append(row)
        if len(rows) == 2:
            yield np.array(rows).tolist(), len(TABLE.query(f"t < @end and t > {-1}"))
            rows = []


def kept_elsewhere():
    for number in range(12):
        row = load(number)
        end = int(row[-1])  # noqa: F841
        for at in range(2):
            yield int(row[at]), len(TABLE.query(BELOW_END))


def of_pandas_eval():
    for number in range(12):
        row = load(number)
        end = int(row[-1])  # noqa: F841
        for at in range(2):
            yield int(row[at]), int(pd.eval("VALUES < end", engine="python").sum())


def in_a_comprehension():
    for number in range(12):
        ends = load(number) + np.arange(4)
        yield sum([len(TABLE.query("t < @end")) for end in ends])


def decode(number):
    time.sleep(0.01)
    return np.full(4, number)


def sample(number, end):
    row = decode(number)
    end = end + int(row[0])
    row = decode(int(row[1]))
    return len(TABLE.query("t < @end")), int(row[-1])


def in_a_helper():
    for number in range(12):
        yield sample(number, 10)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(
    "source", [literal, kept_elsewhere, of_pandas_eval, in_a_comprehension, in_a_helper]
)
def test_a_variable_that_only_a_query_reads_has_its_plain_value(source, reuse):
    with Loader(source, workers=2, reuse=reuse) as loader:
        assert [list(loader) for _ in range(4)] == [list(source())] * 4


def limit():
    return LIMIT


class Samples:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return int(load(index)[0]) + self.read()


@pytest.mark.parametrize(
    "read",
    [
        lambda: len(TABLE.query("t < @LIMIT")),
        lambda: len(TABLE.query(BELOW_LIMIT)),
        lambda: len(pd.eval("VALUES[VALUES < LIMIT]", engine="python")),
    ],
    ids=["literal", "elsewhere", "eval"],
)
def test_a_global_that_only_a_query_reads_follows_the_script(read, monkeypatch):
    with Loader(Samples(read), workers=2) as loader:
        for value in (5, 20, 70):
            monkeypatch.setitem(globals(), "LIMIT", value)
            assert list(loader) == list(range(value, value + 8))


SETTINGS = """
import importlib, sys
import pandas as pd

TABLE, KEEP, SIZE = pd.DataFrame({"t": range(200)}), [], 1
NAME, TEMPLATE, BELOW, AMONG = "named_in_text", "{0.SIZE}", "t < @config.SIZE", "t in @KEEP"

def size():
    return SIZE

def by_own_name(name="size"):
    return getattr(sys.modules[__name__], name)()

def by_kept_name():
    return importlib.import_module(NAME).size()

def by_format():
    import named_in_text as config
    return int("{config.SIZE}".format(config=config))

def by_kept_format():
    import named_in_text as config
    return int(TEMPLATE.format(config))

def by_query():
    import named_in_text as config
    return len(TABLE.query(BELOW))

def by_query_of_a_list():
    return len(TABLE.query(AMONG))
"""


@pytest.mark.parametrize("read", re.findall(r"def (by_\w+)", SETTINGS))
def test_a_modules_value_that_only_a_text_names_follows_the_script(read, tmp_path, monkeypatch):
    (tmp_path / "named_in_text.py").write_text(SETTINGS)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("named_in_text")
    module.KEEP.append(0)
    try:
        with Loader(Samples(getattr(module, read)), workers=2) as loader:
            for size in (1, 10, 100):
                module.SIZE, module.KEEP[:] = size, range(size)
                assert list(loader) == list(range(size, size + 8))
    finally:
        del sys.modules["named_in_text"]


def test_a_script_that_first_looks_into_its_own_module_late_gives_plain_data(tmp_path):
    text = """
        import sys, time
        from tfthroughput import Loader

        def double(number):
            return 2 * number

        def numbers():
            for number in range(24):
                time.sleep(0.004)
                yield getattr(sys.modules[__name__], "double")(number) if number > 20 else 0

        print("SUM", sum(Loader(numbers(), workers=2)))
    """
    output = output_of(script(tmp_path, text))
    assert "SUM 132" in output and "to a module that the script imports" in output


def neighbours(tree, points):
    nearest = None
    for number in range(12):
        cloud = points + load(number)[0]
        _, nearest = tree.query(cloud, k=2)
        mask = np.where(cloud > 0)
        yield nearest, mask


def test_calls_that_only_share_a_querys_name_stay_parallel():
    from scipy.spatial import KDTree

    points = np.eye(3)
    assert explain(neighbours(KDTree(points), points)).strategy == "rewritten"
