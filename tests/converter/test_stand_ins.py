"""A worker's forms of containers pass for the plain ones."""

import builtins
import collections
import copy
import pickle

import pytest

from tests.converter.helpers import load
from tfthroughput import Loader

pytestmark = pytest.mark.filterwarnings("error::tfthroughput._util.notices.ConverterWarning")

CONTAINERS = {
    "list of lists": lambda: [[n] for n in range(300)],
    "dict of lists": lambda: {n: [n] for n in range(300)},
    "table": lambda: [{"id": n} for n in range(6000)],
    "defaultdict table": lambda: collections.defaultdict(list, {n: [n] for n in range(6000)}),
    "list of numbers": lambda: list(range(100_001)),
    "set": lambda: set(range(6000)),
}


def answers(value):
    kind = type(value)
    copies = [value.copy(), copy.copy(value), pickle.loads(pickle.dumps(value))]
    if isinstance(value, dict):
        copies += [value | {}, {} | value, value.fromkeys("ab")]
    else:
        alias = filled = []
        filled += value
        copies.append(alias)
    return (
        kind is list,
        kind in (dict, set),
        kind.__name__,
        value.__class__.__name__,
        repr(value)[:30],
        [(type(made), made == value, getattr(made, "default_factory", 0)) for made in copies],
    )


def assert_parallel_and_plain(make):
    with Loader(make(), workers=2) as loader:
        pids, found = zip(*loader, strict=True)
    assert list(found) == [answer for _, answer in make()]
    assert len(set(pids[-16:])) >= 2
    assert "type" not in globals()


def asking(values):
    for number, value in enumerate(values):
        yield int(load(number)[2]), answers(value)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_long_container_that_comes_after_the_first_batches(name):
    values = [CONTAINERS[name]() if number == 30 else [] for number in range(60)]
    assert_parallel_and_plain(lambda: asking(values))


def passing_on(values):
    for number, value in enumerate(values):
        yield load(number), value, [value]


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_long_container_that_is_yielded_arrives_as_a_plain_one(name):
    values = [CONTAINERS[name]() if number == 10 else [] for number in range(12)]
    with Loader(passing_on(values), workers=2) as loader:
        _, whole, (inner,) = list(loader)[10]
    assert type(whole) is type(inner) is type(values[10])
    assert whole == inner == values[10]


def importing_late(values):
    for number, value in enumerate(values):
        pid = int(load(number)[2])
        if value:
            import late_outer

            yield pid, late_outer.is_list(value)
        else:
            yield pid, None


def test_a_module_that_only_a_worker_imports(tmp_path, monkeypatch):
    (tmp_path / "late_outer.py").write_text("from late_inner import is_list\n")
    (tmp_path / "late_inner.py").write_text("def is_list(x):\n    return type(x) is list\n")
    monkeypatch.syspath_prepend(tmp_path)
    values = [CONTAINERS["list of lists"]() if number == 30 else [] for number in range(40)]
    with Loader(importing_late(values), workers=2) as loader:
        assert [answer for _, answer in loader] == [None] * 30 + [True] + [None] * 9


class Augmenter:
    def __init__(self, options):
        self.options = options

    def __call__(self, number):
        self.latest = load(number)
        return int(self.latest[2]), answers(self.options) if number > 20 else None


class Augmented:
    def __init__(self, options):
        self.augmenter = Augmenter(options)

    def __len__(self):
        return 60

    def __getitem__(self, number):
        return self.augmenter(range(60)[number])


@pytest.mark.parametrize("options", [{"angle": 3}, collections.defaultdict(int, angle=3)])
def test_a_dict_in_an_object_with_scratch_attributes(options):
    assert_parallel_and_plain(lambda: Augmented(options))


def other_uses(number):
    class Meta(type):
        def __call__(cls):
            return type.__call__(cls), 1

    def annotated(kind: type[int] | type | None):
        return kind

    made = Meta("Made", (), {})
    match made:
        case type():
            is_matched = True
        case _:
            is_matched = False
    return (
        is_matched,
        issubclass(type(float), collections.abc.Mapping),
        issubclass(type(float), collections.abc.Callable),
        type(type) is type,
        type(float).__name__,
        Meta.__mro__[1:] == type.__mro__,
        pickle.loads(pickle.dumps(type(float))) == type,  # noqa: E721
        type(made()[0]) is made,
        type(int) is type,
        type(number) is int,
        isinstance(made, type),
        isinstance(number, type | str),
        issubclass(Meta, type),
        repr(type("Box", (), {})),
        repr(type),
        annotated.__annotations__["kind"] == builtins.type[int] | builtins.type | None,
    )


def using_type():
    for number in range(60):
        yield int(load(number)[2]), other_uses(number)


def test_the_other_uses_of_type_are_as_they_were():
    assert_parallel_and_plain(using_type)
