"""State that the code does not plainly show: the graph finds it, or else the replay audit does."""

import collections
import dataclasses
import enum
import functools
import heapq
import itertools
import os
import sys
import threading
import time
import typing

import numpy as np
import pytest

from tests.converter import hidden_sources
from tests.converter.helpers import draws, ids, load, output_of, pids, script, take
from tests.converter.hidden_sources import BEYOND_THE_GRAPH, WAYS, Indexed
from tfthroughput import Loader
from tfthroughput._util.notices import ConverterWarning

parallel = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")
quiet = pytest.mark.filterwarnings("ignore::tfthroughput._util.notices.ConverterWarning")


@pytest.fixture(autouse=True)
def _fresh_state():
    hidden_sources.reset()
    yield
    hidden_sources.reset()


def plain(source, epochs):
    rows = [source[index].tolist() for _ in range(epochs) for index in range(len(source))]
    hidden_sources.reset()
    return rows


@pytest.fixture
def module_with(tmp_path, monkeypatch):
    """Writes the user's files, and imports the first."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        name = next(iter(files)).removesuffix(".py").replace("/", ".")
        monkeypatch.delitem(sys.modules, name, raising=False)
        return __import__(name, fromlist=["_"])

    return write


@quiet
@pytest.mark.parametrize("way", WAYS)
def test_hidden_state_gives_plain_data(way):
    source, epochs = Indexed(WAYS[way]), 1 if way == "a library's ids" else 2
    expected = plain(source, epochs)
    with Loader(source, workers=2) as loader:
        assert [row.tolist() for _ in range(epochs) for row in loader] == expected


@pytest.mark.parametrize("way", BEYOND_THE_GRAPH)
@pytest.mark.parametrize("form", ["map_fn", "shards"])
def test_the_audit_covers_map_fn_and_shards(form, way):
    source = Indexed(WAYS[way])
    expected = plain(source, 1)
    forms = {
        "map_fn": {"source": range(12), "map_fn": source.__getitem__},
        "shards": {"source": source.read, "shards": range(3)},
    }
    with pytest.warns(ConverterWarning, match="state that cannot be seen"):
        assert [row.tolist() for row in Loader(**forms[form], workers=2)] == expected


def test_the_audit_alone_catches_what_the_graph_does(tmp_path):
    text = """
        import warnings
        from tests.converter import hidden_sources, without_graph
        from tfthroughput import Loader

        for name, way in hidden_sources.IN_THE_GRAPH.items():
            source = without_graph.Unchecked(way)
            expected = [source[index].tolist() for index in range(12)]
            hidden_sources.reset()
            with warnings.catch_warnings(record=True) as notices, Loader(source, workers=2) as data:
                warnings.simplefilter("always")
                is_right = [row.tolist() for row in data] == expected
            hidden_sources.reset()
            print(name, is_right, any("cannot be seen" in str(n.message) for n in notices))
    """
    lines = output_of(script(tmp_path, text)).splitlines()
    assert lines == [f"{name} True True" for name in hidden_sources.IN_THE_GRAPH]


def after_forty(index):
    return max(0, next(vars(np.lib).setdefault("calls", itertools.count())) - 20) * (index > 40)


def test_state_that_shows_only_late_is_found_by_a_later_audit():
    with pytest.warns(ConverterWarning, match="state that cannot be seen"):
        rows = [row.tolist() for row in Loader(Indexed(after_forty, 150), workers=2)]
    assert rows[120:] == [[index, index - 20] for index in range(120, 150)]


def half_filled():
    for sample in range(30):
        row = load(sample)
        junk = np.full(40, time.perf_counter())
        del junk
        padded = np.empty(40)
        padded[:2] = row[:2]
        yield row[None], padded


@parallel
def test_memory_that_was_never_written_is_not_taken_for_state():
    assert ids(take(Loader(half_filled(), workers=2))) == list(range(30))


def logging_to(path):
    for sample in range(30):
        row = load(sample)
        print("loaded", int(row[0]))
        if path:
            with open(path, "a") as log:
                log.write(f"{int(row[0])}\n")
        yield row[None, :2]


@parallel
def test_the_audit_does_nothing_twice_that_shows(tmp_path):
    text = """
        from tests.converter.test_hidden_state import Loader, logging_to
        for path in (None, "log"):
            list(Loader(logging_to(path), workers=2))
    """
    printed = output_of(script(tmp_path, text)).count("loaded")
    assert (printed, sorted(map(int, (tmp_path / "log").read_text().split()))) == (60, [*range(30)])


@quiet
def test_a_module_of_the_users_with_a_librarys_name_is_checked(module_with):
    text = "IDS = {}\ndef id_of(word):\n    return IDS.setdefault(word, len(IDS))\n"
    tables = module_with({"tables.py": text})
    rows = list(Loader(Indexed(lambda i: tables.id_of(f"word {i % 8}")), workers=2))
    assert [row[1] for row in rows] == [i % 8 for i in range(12)]
    assert len(tables.IDS) == 8


@parallel
def test_a_generator_in_a_module_that_is_imported_on_first_use_never_repeats(module_with):
    files = {
        "speckle/augment.py": "def jitter(i):\n from . import noise\n return noise.rng.rand()\n",
        "speckle/noise.py": "import numpy as np\nrng = np.random.RandomState(0)\n",
        "speckle/__init__.py": "",
    }
    loader = Loader(Indexed(module_with(files).jitter), workers=2)
    assert len({row[1] for _ in range(2) for row in loader}) == 24


class Augmenter:
    @functools.cached_property
    def rng(self):
        return np.random.RandomState(0)


def augmented(augmenter):
    for sample in range(10):
        yield (load(sample) + np.array([0, augmenter.rng.rand(), 0]))[None]


@parallel
def test_a_generator_that_is_made_on_first_use_never_repeats_and_resumes_alike():
    loader = Loader(augmented(Augmenter()), workers=2, seed=1)
    first, state, second = take(loader), loader.state_dict(), take(loader)
    assert len(set(draws(first + second))) == 20
    resumed = Loader(augmented(Augmenter()), workers=2, seed=1)
    resumed.load_state_dict(state)
    assert draws(take(resumed)) == draws(second)


@functools.cache
def options():
    return {"offset": 0}


@functools.lru_cache(maxsize=8, typed=True)
def split(count, *, share):
    return np.random.permutation(count)[: int(share * count)].tolist()


@functools.cache
def labels(path):
    return np.load(path)


@parallel
def test_workers_have_the_entries_that_a_memo_has_here():
    chosen = split(24, share=0.5)
    rows = take(Loader((load(split(24, share=0.5)[n])[None] for n in range(12)), workers=2))
    assert (ids(rows), len(pids(rows)) > 1) == (chosen, True)


@parallel
def test_a_change_to_a_memos_one_result_shows_in_the_next_batch():
    options.cache_clear()
    batches = iter(Loader((load(n + options()["offset"])[None] for n in range(30)), workers=2))
    assert ids(take(batches, 10)) == list(range(10))
    options()["offset"] = 100
    assert ids(take(batches, 10)) == list(range(110, 120))


def relabelled(path):
    while True:
        yield load(labels(path)[0])[None]


@parallel
@pytest.mark.parametrize("is_endless", [False, True])
def test_clearing_a_memo_reaches_the_workers_each_time(tmp_path, is_endless):
    np.save(path := tmp_path / "labels.npy", [0])
    source = relabelled(path) if is_endless else Indexed(lambda i: labels(path)[0])
    with Loader(source, workers=2) as loader:
        for epoch in range(3):
            rows = itertools.islice(loader, 12)
            assert [row.flat[0 if is_endless else 1] for row in rows] == [epoch] * 12
            np.save(path, [epoch + 1])
            labels.cache_clear()


@functools.cache
def only_generator():
    return np.random.default_rng(0)


@parallel
def test_a_generator_that_is_a_memos_only_result_is_held_like_any_other():
    only_generator.cache_clear()
    loader = Loader(Indexed(lambda i: os.getpid() + only_generator().random()), workers=2)
    values = [row[1] for _ in range(2) for row in loader]
    assert (len({value % 1 for value in values}), len(set(map(int, values))) > 1) == (24, True)


class Masks:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    @functools.lru_cache(maxsize=None)  # noqa: B019, UP033
    def mask_of(self, index):
        return self.rng.random()


def test_a_memo_that_draws_from_the_sources_own_generator_keeps_each_draw():
    masks = Masks()
    with pytest.warns(ConverterWarning, match="the memo of `mask_of`"):
        loader = Loader(Indexed(lambda i: masks.mask_of(i)), workers=2)
    assert len({row[1] for _ in range(3) for row in loader}) == 12


@functools.cache
def boxes():
    return [{"box": [n, 1]} for n in range(20_000)]


def widened(index):
    box = boxes()[index]["box"]
    box[1] += box[0] * (index > 8) * boxes.scale
    return box[1]


@quiet
def test_a_large_result_that_is_changed_in_place_gives_plain_data():
    boxes.scale = 2
    expected = plain(Indexed(widened), 3)
    boxes.cache_clear()
    loader = Loader(Indexed(widened), workers=2)
    assert [row.tolist() for _ in range(3) for row in loader] == expected


def timed(index):
    began = time.perf_counter()
    time.sleep(0.001)
    return round((time.perf_counter() - began) * 1e4)


@parallel
def test_a_rounded_time_is_not_taken_for_state():
    assert len(list(Loader(Indexed(timed, 60), workers=2))) == 60


@parallel
@pytest.mark.parametrize("offset", [3e4, 1e5, 3e5])
def test_noise_that_is_as_small_as_rounding_between_new_processes_is_not_taken_for_state(offset):
    def process_id(index):
        for _ in range(4 if index < 8 else 0):  # Threads use up ids.
            (thread := threading.Thread()).start()
            thread.join()
        time.sleep(0.004)
        return offset + os.getpid()

    assert len(list(Loader(Indexed(process_id, 60), workers=2))) == 60


class AlsoAnIterator(Indexed):
    at = calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return load(index)[None]

    def __next__(self):
        self.at += 1
        return np.fft.fft(self[self.at])


@parallel
def test_an_indexed_source_is_parallel_whatever_its_next_does():
    assert len(pids(take(Loader(AlsoAnIterator(None, 20), workers=2))[10:])) > 1


def test_the_advice_for_a_memo_that_keeps_a_generator_works():
    source = Indexed(lambda i: os.getpid() + hidden_sources.generator(0).random())
    with pytest.warns(ConverterWarning, match="calls of `generator` before you wrap"):
        list(Loader(source, workers=2))
    hidden_sources.reset()
    hidden_sources.generator(0)
    values = [row[1] for loader in [Loader(source, workers=2)] for _ in range(2) for row in loader]
    assert len({value % 1 for value in values}) == 24
    assert len({int(value) for value in values} - {os.getpid()}) > 1


SCALE = 1


class Kind(enum.Enum):
    CAT = 1


class Point(typing.NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True)
class Note:
    number: int
    kind: Kind
    point: Point
    uses: list

    def scaled(self):
        return SCALE * (self.number + self.point.x + self.kind.value - 1)


def notes():
    return [Note(n, Kind.CAT, Point(0), []) for n in range(6000)]


def annotated(notes, first):
    for number in range(14):
        yield load(notes[number].scaled() + (first is not notes[0]))[None]


@parallel
def test_a_long_list_of_the_users_objects_keeps_their_methods_and_aliases(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2)
    held = notes()
    rows = take(Loader(annotated(held, held[0]), workers=2))
    assert (ids(rows), len(pids(rows)) > 1) == (list(range(0, 28, 2)), True)


class Marker:
    pass


def test_an_item_that_is_pointed_at_another_object_that_looks_the_same_is_seen():
    training, validation = Marker(), Marker()
    held = [{"split": training} for _ in range(6000)]
    held[0]["split"] = validation
    with Loader(Indexed(lambda i: held[i]["split"] is validation), workers=2) as loader:
        assert sum(row[1] for row in loader) == 1
        held[9]["split"] = validation
        assert sum(row[1] for row in loader) == 2


def test_a_long_defaultdict_is_still_one_in_a_worker():
    held = collections.defaultdict(list, {n: [n] for n in range(6000)})
    source = Indexed(lambda i: isinstance(held, collections.defaultdict) + len(held.copy()[-1]))
    assert [row[1] for row in Loader(source, workers=2)] == [1] * 12


LONG_CHANGES = {
    "a dict's value": (lambda: dict.fromkeys(range(6000), 0), lambda d: d.update({3: 1}), max),
    "a counter": (lambda: collections.Counter(range(6000)), lambda c: c.update([3]), max),
    "a list's item": (lambda: [0] * 6000, lambda items: items.__setitem__(3, 1), max),
    "a heap": (lambda: list(range(6000)), lambda heap: heapq.heapreplace(heap, 7000), max),
    "a set": (
        lambda: set(range(6000)),
        lambda items: items.symmetric_difference_update({3, -1}),
        min,
    ),
    "an object": (notes, lambda held: held[3].uses.append(1), lambda held: len(held[3].uses)),
}


@quiet
@pytest.mark.parametrize("name", LONG_CHANGES)
def test_a_late_write_to_a_long_container_gives_plain_data(name):
    def source():
        make, change, read = LONG_CHANGES[name]
        held = make()

        def way(index):
            [change][0](held) if index == 12 else None
            return read(held.values() if isinstance(held, dict) else held)

        return Indexed(way, 20)

    assert [row.tolist() for row in Loader(source(), workers=2)] == plain(source(), 1)
