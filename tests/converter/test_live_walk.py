"""A walk that is brought up to date sees every change, and equals one that starts afresh."""

import collections
import enum
import functools
import io
import itertools
import pathlib
import random
import types

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from tfthroughput._core import seeding, twister
from tfthroughput._core.streams import RandomStreams
from tfthroughput._state import large, watched
from tfthroughput._state.live_walk import LiveWalk, LiveWalks
from tfthroughput._state.walk import Walk

TOTAL = 0
TABLE = {"a": [1]}


class Slotted:
    __slots__ = ("left", "right", "value")


class Mode(enum.Enum):
    ONLY = [0]  # noqa: RUF012


@functools.singledispatch
def describe(value):
    return value


class Part:
    calls = 0

    def __init__(self):
        self.numbers = [1, 2]

    def apply(self):
        return TOTAL, TABLE, LATER  # noqa: F821 - A change defines it.


class Other:
    def apply(self):
        return 0


def _counter():
    count = 0

    def bump(step=1):
        nonlocal count
        count += step

    return bump


def _counting():
    seen = []
    for number in itertools.count():
        seen = [number]
        yield seen


def _holder():
    holder = Part()
    holder.place, holder.part, holder.slotted = 0, Part(), Slotted()
    holder.nested = {"lists": [[1], [2]], "empty": {}, "also": {}, "set": {1}}
    holder.queue, holder.ordered = collections.deque([1]), collections.OrderedDict(a=1, b=2)
    holder.space, holder.path = types.SimpleNamespace(a=[1]), pathlib.Path("a")
    holder.small, holder.large = np.zeros(4), np.zeros(1 << 18)
    holder.boxes, holder.long = np.array([[1], None], object), list(range(300))
    holder.python, holder.legacy = random.Random(1), np.random.RandomState(1)
    holder.modern, holder.file = np.random.default_rng(1), io.BytesIO(b"abc")
    holder.cycle, holder.generator = itertools.cycle(range(997)), _counting()
    holder.bump, holder.bound = _counter(), functools.partial(max, [1])
    holder.frame, holder.zero = pd.DataFrame({"a": [1, 2]}), [0.0]
    holder.record, holder.mode = np.zeros(2, [("count", int)])[0], Mode.ONLY
    holder.describe, holder.slotted.left = describe, 0
    holder.child = type("Child", (Other,), {})()
    return {"self": holder, "index": 0, "batch": [1]}


def _move_entry(s, n):
    source, target = sorted((s.nested["empty"], s.nested["also"]), key=len, reverse=True)
    target["key"] = source.pop("key", 0)


def _move_slot(s, n):
    old, new = ("left", "right") if hasattr(s.slotted, "left") else ("right", "left")
    delattr(s.slotted, old)
    setattr(s.slotted, new, 0)


def _set_global(name, value):
    globals()[name] = value


# Each is given the source and a number that no earlier change has had.
CHANGES = {
    "an attribute": lambda s, n: setattr(s, "place", n),
    "a new attribute": lambda s, n: setattr(s, f"new{n}", 1),
    "a part's attribute": lambda s, n: setattr(s.part, "numbers", [n]),
    "a part's class": lambda s, n: setattr(
        s.part, "__class__", Other if type(s.part) is Part else Part
    ),
    "a slot": lambda s, n: setattr(s.slotted, "value", n),
    "a value's slot": _move_slot,
    "a record": lambda s, n: s.record.__setitem__("count", n),
    "an enum's value": lambda s, n: s.mode.value.append(n),
    "a dispatcher": lambda s, n: s.describe.register(type(f"Kind{n}", (), {}), abs),
    "a parent": lambda s, n: setattr(
        type(s.child), "__bases__", (type("Base", (Other,), {f"limit{n}": n}),)
    ),
    "an inner list": lambda s, n: s.nested["lists"][0].append(n),
    "more objects": lambda s, n: s.nested["lists"].append([n]),
    "an alias": lambda s, n: s.nested["lists"].append(s.space.a),
    "an alias of an earlier object": lambda s, n: s.space.a.append(s.nested["lists"][1]),
    "an entry's owner": _move_entry,
    "a key": lambda s, n: s.ordered.update({n: s.ordered.popitem()[1]}),
    "an order": lambda s, n: s.ordered.move_to_end(next(iter(s.ordered))),
    "a set": lambda s, n: s.nested["set"].add(n),
    "a deque": lambda s, n: s.queue.append(n),
    "a namespace": lambda s, n: setattr(s.space, "b", n),
    "a path": lambda s, n: setattr(s, "path", pathlib.Path(str(n))),
    "a small array": lambda s, n: s.small.fill(n),
    "a shape": lambda s, n: s.small.resize((4,) if s.small.ndim == 2 else (2, 2), refcheck=False),
    "a large array": lambda s, n: s.large.__setitem__(777, n),
    "an array of objects": lambda s, n: s.boxes.__setitem__(1, str(n)),
    "an object in an array": lambda s, n: s.boxes[0].append(n),
    "a long list": lambda s, n: s.long.__setitem__(7, n),
    "Python's generator": lambda s, n: s.python.gauss(0, 1),
    "a RandomState": lambda s, n: s.legacy.normal(),
    "a Generator": lambda s, n: s.modern.random(),
    "a file in memory": lambda s, n: s.file.write(str(n).encode()),
    "a cycle": lambda s, n: next(s.cycle),
    "a generator": lambda s, n: next(s.generator),
    "a closure": lambda s, n: s.bump(),
    "a default": lambda s, n: setattr(s.bump, "__defaults__", (n,)),
    "a function's attribute": lambda s, n: setattr(s.bump, "calls", n),
    "a partial's argument": lambda s, n: s.bound.args[0].append(n),
    "a table's cell": lambda s, n: s.frame.iloc.__setitem__((0, 0), n),
    "a zero's sign": lambda s, n: s.zero.__setitem__(0, -s.zero[0]),
    "a class attribute": lambda s, n: setattr(Part, "calls", n),
    "a global": lambda s, n: _set_global("TOTAL", n),
    "a new global": lambda s, n: _set_global("LATER", [n]),
    "a global's item": lambda s, n: TABLE["a"].append(n),
}
ROOTS = [
    lambda s, n: {"index": n},
    lambda s, n: {"index": np.arange(n)},
    lambda s, n: {"batch": [{"boxes": [[n]] * (n % 3)}]},
    lambda s, n: {"batch": s.nested["lists"][n % 2], "index": str(n)},
    lambda s, n: {"batch": [Other(), s.large[n:], random.Random(n)]},
]


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    monkeypatch.setattr(large, "digests", large.Digests())
    yield
    globals().pop("LATER", None)


def _summary(walk):
    lists = walk.objects, walk.arrays, walk.large_arrays, walk.random_generators
    return walk.digests, list(map(len, lists)), walk.names, walk.libraries, len(walk.shared)


@pytest.mark.parametrize("name", CHANGES)
def test_each_kind_of_change_is_seen_and_nothing_else(name):
    roots, walks = _holder(), LiveWalks(names=["apply"])
    for number in range(1000, 1003):
        before = walks.walk(roots).digest
        assert walks.walk(roots).digest == before
        CHANGES[name](roots["self"], number)
        assert walks.walk(roots).digest != before


@pytest.mark.parametrize("seed", range(12))
def test_the_result_does_not_depend_on_earlier_walks(seed):
    draw, roots, walks = random.Random(seed), _holder(), LiveWalks(names=["apply"])
    source = roots["self"]
    for number in range(1000, 1040):
        for change in draw.sample(list(CHANGES.values()), draw.randrange(3)):
            change(source, number)
        roots = roots | draw.choice(ROOTS[: 1 + seed % len(ROOTS)])(source, number)
        walk, fresh = walks.walk(roots), LiveWalk(roots, names=["apply"])
        assert _summary(walk) == _summary(fresh)
        for value in (source.space.a, source.small, source.nested["lists"][-1], roots["batch"]):
            assert walk.objects[walk.numbers[id(value)]] is value
            assert walk.numbers[id(value)] == fresh.numbers[id(value)]


def test_a_moving_cursor_takes_no_new_walk():
    roots, walks = _holder() | {"index": np.arange(3)}, LiveWalks(names=["apply"])
    walks.walk(roots)  # This has Python cache what pickling needs, in the classes.
    first = walks.walk(roots)
    for number in range(5):
        roots["self"].place += 1
        roots["self"].legacy.normal()
        moved = {"index": np.arange(3) + number, "batch": [[number] for _ in range(number)]}
        assert walks.walk(roots | moved) is first


def test_a_long_memo_is_listed_and_not_looked_into():
    memo = watched.WatchedDict({number: [] for number in range(300)})
    walks = LiveWalks(memo_names=frozenset({"memo"}), opens_watched=False)
    before = walks.walk({"memo": memo}).digest
    memo[300] = []
    walk = walks.walk({"memo": memo})
    assert walk.digest == before and walk.memo_dicts[0] is memo


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda generator: generator.gauss(0, 1)),
        (np.random.RandomState, lambda generator: generator.normal()),
        (np.random.MT19937, lambda generator: generator.random_raw()),
        (np.random.PCG64, lambda generator: generator.random_raw()),
    ],
)
@pytest.mark.parametrize("earlier", [0, 1, 2, 701])
def test_a_stream_that_is_put_aside_goes_on_where_it_was(make, draw, earlier):
    plain, generator = make(5), make(5)
    expected = [draw(plain) for _ in range(earlier + 700)]
    found = [draw(generator) for _ in range(earlier)]
    state = seeding.quick_state(generator)
    seeding.reseed(generator, 9)
    draw(generator)
    seeding.set_random_state(generator, state)
    assert found + [draw(generator) for _ in range(700)] == expected


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState])
def test_each_payload_gets_a_twister_of_its_own_with_no_spare_draw(kind):
    plain, generator = kind(5), kind(5)
    normal = "gauss" if kind is random.Random else "normal"
    streams, draws = RandomStreams(), []
    streams.held = [generator]
    for number in range(4000):
        assert getattr(generator, normal)(0, 1) == getattr(plain, normal)(0, 1)
        streams.to_payload(number, in_iteration=True, watch=False)
        draws.append([getattr(generator, normal)(0, 1) for _ in range(3)])
        streams.to_cursor()
    draws = np.array(draws)
    assert len(np.unique(draws)) == draws.size
    assert all(scipy.stats.kstest(column, "norm").pvalue > 0.001 for column in draws.T)
    assert abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 0.06


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.PCG64DXSM, np.random.Philox])
def test_each_payload_draws_numbers_of_its_own_and_leaves_the_stream_alone(kind):
    plain, generator = (np.random.Generator(kind(5)) for _ in "pg")
    streams, draws = RandomStreams(), []
    streams.held = [generator.bit_generator]
    for number in range(4000):
        assert generator.random(dtype="f") == plain.random(dtype="f")  # It keeps half of a draw.
        streams.to_payload(number, in_iteration=True, watch=False)
        draws.append([generator.random(dtype="f"), generator.random()])
        streams.to_cursor()
    draws = np.array(draws)
    assert len(set(draws[:, 1])) == 4000
    assert all(scipy.stats.kstest(column, "uniform").pvalue > 0.001 for column in draws.T)
    assert abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 0.06


def test_finding_the_layout_of_a_stream_takes_no_entropy(monkeypatch):
    monkeypatch.setattr(np.random.bit_generator, "randbits", pytest.fail)
    assert twister.spare_offset.__wrapped__()


def test_a_look_at_a_partials_attributes_does_not_change_it():
    step = functools.partial(max, 3)
    before = Walk({"": step}).digest
    assert vars(step) == {} and Walk({"": step}).digest == before
    step.calls = 1
    assert Walk({"": step}).digest != before
