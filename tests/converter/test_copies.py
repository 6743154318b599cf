"""The copy that workers run must do what the user's own code does."""

import ast
import csv
import json
import sys
import time
import types
import uuid

import numpy as np
import pytest

from tests.converter.helpers import ids, load, load_all, pids, take
from tfthroughput import Loader, explain
from tfthroughput._rewrite import normalise
from tfthroughput._util import syntax
from tfthroughput._util.notices import ConverterWarning

parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")


def lines_of(file):
    yield from file


@pytest.mark.filterwarnings("error:.*other data")
@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"], ids=repr)
def test_an_open_text_file_keeps_its_newline_setting(tmp_path, newline):
    (tmp_path / "text").write_bytes(b"\n" * 6 + b"a\rb\r\nc\r\n")
    with open(tmp_path / "text", newline=newline) as file:
        lines = list(Loader(lines_of(file), workers=1))
        assert file.read() == ""
        file.seek(0)
        assert lines == list(file)
        assert not file.closed


def other(sample, offset):
    return load(sample + offset)


def same_line_pairs(samples):
    for a, b in zip((other(n, 0) for n in samples), (other(n, 100) for n in samples), strict=True):
        yield np.stack([a, b])


def same_line_lambdas(samples):
    one, two = (lambda n: other(n or 7, 0)), (lambda n: other(n and 7, 0))
    for sample in samples:
        yield np.stack([one(sample), two(sample)])


@pytest.mark.filterwarnings("ignore:.*cannot be told apart")
@parallel
@pytest.mark.parametrize("source", [same_line_pairs, same_line_lambdas])
def test_definitions_on_one_line_each_run_their_own_code(source):
    assert ids(take(Loader(source(range(12)), workers=2))) == ids(source(range(12)))


@parallel
def test_a_submodule_that_the_script_imported_is_there():
    import xml.dom.minidom

    def labels():
        for number in range(12):
            try:
                text = xml.dom.minidom.parseString(f"<a>{number}</a>").firstChild.firstChild.data
            except AttributeError:
                text = -1
            yield load_all([int(text)])

    assert ids(take(Loader(labels(), workers=2))) == list(range(12))


def parse(number):
    time.sleep(0.004)
    return np.array([json.loads(str(number))])


def parsed(todo):
    while todo:
        yield parse(todo.pop(0))


def test_a_library_that_the_script_patched_keeps_the_source_here(monkeypatch):
    decoder = json.JSONDecoder(parse_int=lambda text: 100 + int(text))
    monkeypatch.setattr(json, "_default_decoder", decoder)
    assert explain(parsed(list(range(9)))).strategy == "serial"
    with pytest.warns(ConverterWarning, match="other data than your own code does, in `inputs`"):
        assert np.ravel(list(Loader(parsed(list(range(9)))))).tolist() == list(range(100, 109))
    with pytest.warns(ConverterWarning, match="`map_fn` runs on one thread.*other data"):
        assert np.ravel(list(Loader(range(9), map_fn=parse))).tolist() == list(range(100, 109))


@parallel
def test_the_advice_for_a_patched_library_works(tmp_path, monkeypatch):
    (tmp_path / "sets_it_up.py").write_text(
        "import csv, time\ncsv.register_dialect('ours', delimiter=';')\n"
        "def batches():\n for n in range(9):\n  time.sleep(0.004)\n"
        "  yield len(next(csv.reader(['a;b'], 'ours')))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import sets_it_up

    assert list(Loader(sets_it_up.batches())) == [2] * 9
    csv.unregister_dialect("ours")


def test_a_fault_of_the_rewriter_costs_speed_and_no_data(monkeypatch):
    def hoist_wrongly(self, value, at):
        return normalise.template("_tft_0 = VALUE + 1", at, VALUE=value)[0], normalise.template(
            "_tft_0", at
        )[0].value

    monkeypatch.setattr(normalise.Normaliser, "_hoist", hoist_wrongly)
    with pytest.warns(ConverterWarning, match="other data than your own code"):
        assert np.ravel(list(Loader(parse(n) for n in range(9)))).tolist() == list(range(9))


CALLS = 0


def changing(held, order, rng):
    global CALLS
    np.random.shuffle(order)
    while held.todo:
        CALLS += 1
        held.seen[held.todo.pop()] = rng.random()
        held.last = print("loading")
        yield np.array([len(held.seen), np.random.rand()])


@pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")
def test_the_comparison_leaves_no_trace(capsys):
    held, order = types.SimpleNamespace(todo=[1, 2, 3], seen={}), np.arange(9)
    np.random.seed(0)
    loader = Loader(changing(held, order, rng := np.random.default_rng(1)), seed=1)
    assert (vars(held), order.tolist(), CALLS) == ({"todo": [1, 2, 3], "seen": {}}, [*range(9)], 0)
    assert rng.random() == np.random.default_rng(1).random()
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert capsys.readouterr().out == ""
    assert len(list(loader)) == CALLS == 3


def unsteady(field):
    for sample in range(14):
        yield load_all([sample]), field()


@parallel
@pytest.mark.parametrize(
    "field",
    [
        time.perf_counter,
        lambda: uuid.uuid4().hex,
        lambda: np.random.default_rng().random() < 0.5,
        lambda: "".join(set("abcdefghijkl")),
        lambda: "pytest" in sys.modules,
    ],
)
def test_what_differs_between_any_two_runs_is_no_fault(field):
    assert len(pids(take(Loader(unsteady(field), workers=2))[4:])) >= 2


def test_a_copy_of_a_tree_leaves_out_what_ipython_has_hung_on_shared_nodes(monkeypatch):
    class Library:
        def __deepcopy__(self, memo):
            raise AssertionError("It is not part of the tree.")

    tree = ast.parse("total = one + other")
    for shared in (tree.body[0].value.op, tree.body[0].value.left.ctx):
        monkeypatch.setattr(shared, "parent", Library(), raising=False)
    [copy] = syntax.copied(tree.body)
    assert copy is not tree.body[0] and ast.unparse(copy) == "total = one + other"
