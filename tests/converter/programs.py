"""Composes random generator programs, hostile ones among them, and runs each two ways.

    python -m tests.converter.programs FIRST_SEED COUNT

The reference is plain Python. Each program runs for several epochs through `Loader` or
`to_tf_dataset`, and half are defined in `__main__`. The last column of a row holds its random
draws: there, the same values must be equal as in plain iteration. All else must match exactly.
One program in five hides its state. If that is beyond a copy, later epochs go on from the first, as
plain code does, where the others start afresh. Only its first epoch is then compared.
"""

# ruff: noqa: E501 - one fragment a line

import collections
import contextlib
import csv
import itertools
import linecache
import random
import sys
import tempfile
import textwrap
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

from tfthroughput import Loader, to_tf_dataset

LIMIT = 14

PRELUDE = """
import collections, itertools, operator, random, threading, time
import numpy as np

COUNT, LATE, PATH, PAUSE_S = {count}, {late}, {path!r}, 0.0025
OWN = np.random.default_rng(5)
calls = 0
TABLE = np.arange(64.0)
WINDOW = TABLE[8:]
RECORDS = [dict(id=i, seen=[0]) for i in range(256)]
BIG = np.zeros({big})
TABLE_OF_NOTES = [dict(id=i) for i in range({notes})]

def load(i):
    time.sleep(PAUSE_S)  # Makes workers worth starting.
    return np.array([i, (i * 7) % 5, {draw}])

def load_or_fail(i):
    if i % 5 == 3:
        raise OSError(i)
    return load(i)

def load_counted(i):
    global calls
    calls += 1
    return load(i) + (calls > LATE)

def load_with_default(i, seen=[]):
    seen.append(i)
    return load(i) + (len(seen) > LATE)

def make_loader():
    total = 0
    def bump():
        nonlocal total
        total += 1
    def load_closed(i):
        bump()
        return load(i) + total // LATE
    return load_closed
load_closed = make_loader()

class Tally:
    total = 0
    def load(self, i):
        type(self).total += i
        return load(i) + Tally.total // 20

def load_aliased(i):
    if i == LATE % COUNT:
        view = WINDOW
        view[0] += 1
    return load(i) + TABLE[8]

def load_big(i):
    with_view = BIG[5:]
    try:
        if i == LATE % COUNT:
            with_view[0] += 1
    except ValueError:
        pass
    return load(i) + BIG[5]

def load_record(i):
    seen = RECORDS[i]['seen']
    if i == LATE % COUNT:
        operator.iadd(seen, [1])
    return load(i) + len(seen)

def load_view(i):
    load(i)
    return TABLE[i : i + 3]

def load_sly(i, holder):
    vars(holder)['hidden'] = vars(holder).get('hidden', 0) + (i == LATE % COUNT)
    return load(i) + holder.hidden

def load_offset(i, file):
    read = file.read
    return load(i) + (len(read(1)) and file.tell() if i % 4 == 1 else 0)

def scale(row, factor):
    row *= factor
    return row

class Scratch:
    def __init__(self):
        self.notes = dict(last=0)
    def load(self, i):
        self.row = load(i)
        self.notes['i'] = i
        return self.row + self.notes['i']
    def load_late(self, i):
        late = self.notes['last'] if i == LATE % COUNT else 0
        self.notes['last'] = self.row = i
        return load(i) + late

class Files:
    def __init__(self):
        self.decoded = dict()
    def get(self, i):
        if i in self.decoded:
            return self.decoded[i]
        row = load(i)
        self.decoded[i] = row
        return row

class Box:
    pass

class Locked:
    def __init__(self, items):
        self.items, self.lock = items, threading.Lock()
    def __iter__(self):
        return self
    def __next__(self):
        with self.lock:
            return next(self.items)
"""

HIDING = """
import csv, ctypes, functools, sys, uuid
import kit.counts, kit.tools

kit.counts.calls, KEY = 0, uuid.uuid4().hex
csv.field_size_limit(40)
csv.OF_A_PROGRAM = 0
np.seterr(under='ignore')
unnamed = [0]

@functools.cache
def remembered(i):
    return load(i)

@functools.lru_cache(3)
def recent(i):
    return load(i)

@functools.cache
def counter():
    return [0]

@functools.cache
def generator():
    return np.random.default_rng(2 if PAUSE_S else None)  # Plain iteration starts afresh.

def bumped(counts):
    counts[0] += 1
    return counts[0]

class Lazy:
    @functools.cached_property
    def counts(self):
        return [0]

class Registry(type):
    made = [0]
    def __call__(cls):
        return bumped(Registry.made)

class Counted(metaclass=Registry):
    pass

class Steps:
    def step_0(self):
        return 0
    def step_1(self):
        return bumped(unnamed)

def c_library():
    return ctypes.CDLL('msvcrt' if sys.platform == 'win32' else None)

def late_limit(i):
    return csv.field_size_limit(41) if i == LATE % COUNT else csv.field_size_limit()

def late_mode(i):
    if i == LATE % COUNT:
        np.seterr(under='warn')
    return len(np.geterr()['under'])

def late_attribute(i):
    if i == LATE % COUNT:
        csv.OF_A_PROGRAM += 1
    return csv.OF_A_PROGRAM

def fields(i):
    try:
        return len(next(csv.reader(['x' * (50 if i == LATE % COUNT else 5)])))
    except csv.Error:
        return 7
"""
KIT = {
    "__init__": "",
    "counts": "calls = 0\n",
    "tools": "def count():\n from . import counts\n counts.calls += 1\n return counts.calls\n",
}
# Loads whose state hides. The last column must keep its draws, so only the first is added to.
HIDDEN_LOADS = [
    (setup, f"row = {value}" if "(i)" in value else f"row = load(i) + [{value}, 0, 0]")
    for setup, value in [
        ("", "remembered(i) + 0"),
        ("", "remembered(i)"),
        ("", "recent(i) + 0"),
        ("", "bumped(counter())"),
        ("counter()", "bumped(counter())"),
        ("", "bumped(counter()) if i == LATE % COUNT else 0"),
        ("", "load(i) * [1, 1, 0] + [0, 0, generator().random()]"),
        ("lazy = Lazy()", "bumped(lazy.counts)"),
        ("", "Counted()"),
        ("", "kit.tools.count()"),
        ("steps = Steps()", "operator.methodcaller('step_%d' % (i == LATE % COUNT))(steps)"),
        ("", "bumped(vars(kit.counts).setdefault('by' + KEY, [0]))"),
        ("c_library().srand(3)", "c_library().rand() % 1000"),
        ("", "next(vars(np.lib).setdefault(KEY, itertools.count()))"),
        ("", "load(i) + [fields(i), 0, 0]"),
    ]
]
# One in five of those programs changes a library's setting.
SETTING_LOADS = [
    ("", f"row = load(i) + [late_{name}(i), 0, 0]") for name in ("limit", "mode", "attribute")
]

# Each cursor: its set-up, its loop header, and the lines that set `i`. S. marks lasting state.
CURSORS = [
    ("S.at = 0", "while True:", "i = ids[S.at]\nS.at = (S.at + 1) % len(ids)"),
    ("S.at = -1", "while True:", "S.at = (S.at + 1) % len(ids)\nif S.at == 0:\n ids.reverse()\ni = ids[S.at]"),
    ("S.at = 0\nrng = np.random.default_rng(3)", "while True:", "if S.at == 0:\n rng.shuffle(ids)\ni = ids[S.at]\nS.at = (S.at + 1) % len(ids)"),
    ("S.at = 0\nrandom.seed(3)", "while True:", "if S.at == 0:\n random.shuffle(ids)\ni = ids[S.at]\nS.at = (S.at + 1) % len(ids)"),
    ("S.ring = itertools.cycle(ids)", "while True:", "i = next(S.ring)"),
    ("S.todo = collections.deque(ids)", "while True:", "i = S.todo.popleft()\nS.todo.append(i)"),
    ("S.todo = list(ids) * 3", "while S.todo:", "i = S.todo.pop()"),
    ("", "for i in ids * 3:", ""),
    ("", "for number, i in enumerate(itertools.cycle(ids)):", ""),
    ("lines = open(PATH)", "for line in lines:", "i = int(line)"),
    ("lines = open(PATH)", "while True:", "line = lines.readline()\nif not line:\n break\ni = int(line)"),
    ("S.it = iter(ids)", "while True:", "try:\n i = next(S.it)\nexcept StopIteration:\n S.it = iter(ids)\n i = next(S.it)"),
]  # fmt: skip
# Each load: its set-up, and the lines that set `row`.
LOADS = [("", "row = load(i)")] * 5 + [
    ("", "row = load(i)\nrow = scale(row, 2)"),
    ("", "if i % 2:\n row = load(i)\nelse:\n row = load(i + 1) * 2"),
    ("", "row = sum(load(i + k) for k in range(2))"),
    ("", "with open(PATH) as file:\n row = load(i + len(file.read()))"),
    ("", "try:\n row = load_or_fail(i)\nexcept OSError:\n continue"),
    ("row = np.zeros(3)", "try:\n row = load_or_fail(i)\nexcept OSError:\n pass"),
    ("", "try:\n row = load_or_fail(i + 1)\nexcept OSError:\n row = row + 1"),
    ("", "row = load_or_fail(i) if i > 6 else load(i)"),
    ("", "row = load_counted(i)"),
    ("", "row = load_with_default(i)"),
    ("", "row = load_closed(i)"),
    ("tally = Tally()", "row = tally.load(i)"),
    ("", "row = load_aliased(i)"),
    ("", "row = load_big(i)"),
    ("", "row = load_record(i)"),
    ("", "row = load_view(i)"),
    ("scratch = Scratch()", "row = scratch.load(i)"),
    ("scratch = Scratch()", "row = scratch.load_late(i)"),
    ("scratch = Scratch()", "row = scratch.load(i)\nif row[1] > 9:\n row = row + scratch.row"),
    ("data = open(PATH, 'rb')", "data.seek(i)\nrow = load(i) + data.read(1)[0]"),
    ("", "row = load(TABLE_OF_NOTES[i]['id'])"),
    ("box = Box()", "row = load_sly(i, box)"),
    ("data = open(PATH, 'rb')", "row = load_offset(i, data)"),
    ("memo = {}", "if i not in memo:\n memo[i] = load(i) + len(memo)\nrow = memo[i]"),
    ("late = lambda: load(i)", "row = late()"),
    ("extra = None", "if extra is None or i % 4 == 0:\n extra = load(i)\nrow = load(i) + extra"),
]  # fmt: skip
# One program in ten loads through a memo that workers may fill.
MEMO_LOADS = [
    ("memo = {}", "if i not in memo:\n memo[i] = load(i)\nrow = memo[i]"),
    ("memo = {}", "if i % 4 not in memo:\n memo[i % 4] = load(i)\nrow = memo[i % 4] + load(i)"),
    ("memo = {}", "row = memo.get(i)\nif row is None:\n row = memo[i] = load(i)"),
    ("files = Files()", "row = files.get(i) + load(i)"),
    ("files = Files()", "row = files.get(i)"),
]  # fmt: skip
# Each twist: its set-up, and lines that follow the load.
TWISTS = [
    ("", "if row[0] % 4 == 0:\n continue"),
    ("", "if i % 6 == 5:\n continue"),
    ("S.seen = 0", "S.seen += 1\nif row[0] == 2 and S.seen > LATE:\n break"),
    ("", "if row[0] > 9 and row[1] == 0:\n return"),
    ("previous = np.zeros(3)", "row, previous = row - previous, row"),
    ("S.total = 0", "S.total += row[1]\nrow = row + S.total"),
    ("", "row += 1"),
    ("", "row = row + load(i + 1)"),
    ("", "row = row + load(int(row[1]))"),
    ("", "if row[1] == 4:\n ids.reverse()"),
    ("", "if row[1] == 3:\n TABLE[8] += 1"),
    ("alias = BIG[5:]", "if row[1] == 1:\n alias[0] += 1"),
    ("other = ids", "if i == 1:\n other[0], other[-1] = other[-1], other[0]"),
    ("S.number = 0", "S.number += 1\nrow = row + S.number"),
    ("history = []", "history.append(row)\nrow = row + history[len(history) // 2]"),
    ("", "for k in range(3):\n if row[1] == k:\n  break\nelse:\n k = 9\nrow = row + k"),
    ("", "try:\n if row[1] == 2:\n  continue\nfinally:\n row = row * 2"),
    ("", "assert row[0] < 12 or i < 11, 'too large'"),
]  # fmt: skip
# Each sink: its set-up, the end of the loop's body, and what follows the loop.
SINKS = [
    ("", "yield row, i", ""),
    ("", "yield row, i", ""),
    ("", "yield row, 0\nif row[1] > 2:\n yield row * 2, 1", ""),
    ("S.rows = []", "S.rows.append(row)\nif len(S.rows) == 3:\n yield np.array(S.rows), 3\n S.rows = []", "if S.rows:\n yield np.array(S.rows), 0"),
    ("b = 0", "if b == 0:\n out = np.zeros((2, 3))\nout[b] = row\nb += 1\nif b == 2:\n yield out, b\n b = 0", ""),
    ("S.out = np.zeros((2, 3))\nb = 0", "S.out[b % 2] = row\nb += 1\nif b % 3 == 0:\n yield S.out, b", ""),
    ("", "for part in range(2):\n yield row[part:], part", ""),
]  # fmt: skip
WRAPPERS = [
    "{}",
    "{}",
    "{}",
    "Locked({})",
    "delegate({})",
    "((x * 2, y) for x, y in {})",
    "pairs({})",
    "(lambda: {})",
    "Locked({}).__next__",
]
DRAWS = [
    "1.0",
    "np.random.rand()",
    "np.random.rand(1 + i % 3).sum()",
    "np.random.rand() if i % 7 == 6 else 1.0",
    "OWN.random()",
    "np.random.default_rng().random()",
]
WRAPPING = """
def delegate(inner):
    yield from inner

def pairs(inner):
    held = []
    for x, y in inner:
        held.append(np.append(x[..., :-1].sum(), x[..., -1].sum()))
        if len(held) == 2:
            yield np.array(held), y
            held = []
"""


def _block(*parts, depth=1):
    return textwrap.indent("\n".join(filter(None, parts)), " " * depth)


def _loop(rng, loads):
    """The set-up and the loop of a generator."""
    cursor, load = rng.choice(CURSORS), rng.choice(loads)
    twists = rng.sample(TWISTS, rng.choice([0, 0, 1, 1, 2]))
    setup = [cursor[0], load[0], *(twist[0] for twist in twists)]
    turn = [cursor[2], load[1], *(twist[1] for twist in twists)]
    if cursor[1] == "while True:" and "break" not in cursor[2] and rng.random() < 0.5:
        header = rng.choice(["for _ in range(3):", "while len(rows) < 3:"])
        inner = _block(*turn, "rows.append(row)")
        body, after = ["rows = []", header, inner, "yield np.array(rows).reshape(-1, 3), 1"], ""
        outer = rng.choice(["while True:", "for step in range(9):"])
    else:
        sink = rng.choice(SINKS)
        setup.append(sink[0])
        body, after, outer = [*turn, sink[1]], sink[2], cursor[1]
    if rng.random() < 0.2:
        setup.append("errors = 0")
        handler = "except OSError:\n errors += 1\n if errors > 3:\n  raise"
        body = ["try:", _block(*body), handler]
    return [*setup, outer, _block(*body), after]


def program(seed, path):
    rng = random.Random(seed)
    hides = seed % 5 == 4
    hidden = SETTING_LOADS if seed % 25 == 9 else HIDDEN_LOADS
    lines = _loop(rng, hidden if hides else MEMO_LOADS if seed % 10 == 7 else LOADS)
    if rng.random() < 0.35:
        method = _block("def batches(self, ids):", _block(*lines).replace("S.", "self."))
        definition, call = f"class Data:\n{method}", "Data().batches(list(range(COUNT)))"
    else:
        definition = "def batches(ids):\n" + _block(*lines).replace("S.", "")
        call = "batches(list(range(COUNT)))"
    big = 200_000 if "BIG" in definition or "load_big" in definition else 8
    sizes = {"count": rng.randint(7, 13), "late": rng.randint(3, 20), "big": big}
    sizes["notes"] = 5000 if "TABLE_OF" in definition else 0
    prelude = PRELUDE.format(path=path, draw=rng.choice(DRAWS), **sizes)
    make = f"def make():\n return {rng.choice(WRAPPERS).format(call)}\n"
    return f"{prelude}{HIDING * hides}{WRAPPING}\n{definition}\n\n{make}"


def _module(text, seed):
    name = f"<program {seed}>"
    linecache.cache[name] = (0, None, text.splitlines(True), name)
    module = types.ModuleType("__main__" if seed % 2 else "program")
    exec(compile(text, name, "exec"), vars(module))
    return module


def _outcome(elements):
    """The first elements, and what followed: more, the end, or the type of an error."""
    seen = []
    try:
        seen.extend((np.array(x, float), int(y)) for x, y in itertools.islice(elements, LIMIT))
    except Exception as error:
        return seen, type(error).__name__
    return seen, "more" if len(seen) == LIMIT else "end"


def _iterate(source):
    if isinstance(source, types.MethodType):
        return iter(source, None)
    return source() if callable(source) else source


def _plain(text, seed):
    """The outcome of each epoch in plain Python; None for a program that would spin for ever."""
    steps, outcomes, source = itertools.count(), [], None

    def limit(frame, event, arg):
        if next(steps) > 60_000:
            raise SystemExit

    def fresh():
        module = _module(text, seed)
        module.PAUSE_S, module.OWN = 0, np.random.default_rng()
        return module.make()

    sys.setprofile(limit)
    try:
        while len(outcomes) < 2 or (len(outcomes) < 3 and outcomes[-1][1] == "end"):
            # Only a factory's epoch leaves state for the next. Any other starts afresh.
            source = source if isinstance(source, types.FunctionType) else fresh()
            outcomes.append(_outcome(_iterate(source)))
        if outcomes[0][1] == "more":  # Finds a spin that the converter's read-ahead would meet.
            _outcome(itertools.islice(_iterate(fresh()), LIMIT, None))
        return outcomes
    except SystemExit:
        return None
    finally:
        sys.setprofile(None)


def _converted(text, seed, epochs, workers):
    """The outcome of each epoch, and the notices."""
    module, options = _module(text, seed), {"workers": workers, "seed": seed, "restart": True}
    with (
        _as_main(module),
        warnings.catch_warnings(record=True) as notices,
    ):
        warnings.simplefilter("always")
        if seed % 16 < 2:
            import tensorflow as tf

            specs = tf.TensorSpec(None, tf.float64), tf.TensorSpec((), tf.int64)
            data = to_tf_dataset(module.make(), output_signature=specs, **options)
        else:
            data = Loader(module.make(), **options)
        outcomes = []
        while len(outcomes) < epochs and not (outcomes and _is_beyond_a_copy(notices)):
            outcomes.append(_outcome(data))
        return outcomes, notices


def _is_beyond_a_copy(notices):
    return any(
        "cannot be seen" in str(n.message) or "the memo of" in str(n.message) for n in notices
    )


@contextlib.contextmanager
def _as_main(module):
    real = sys.modules["__main__"]
    sys.modules["__main__"] = module if module.__name__ == "__main__" else real
    try:
        yield
    finally:
        sys.modules["__main__"] = real


def _summary(outcomes, has_draws):
    """What must be equal: all values, but of the draws only which equal which."""
    first_seen, summary = {}, []
    for elements, ending in outcomes:
        for x, y in elements:
            draws = x[..., -1].ravel().tolist()
            if has_draws:
                draws = [first_seen.setdefault(round(d, 11), len(first_seen)) for d in draws]
            summary.append((x[..., :-1].tolist(), draws, y))
        summary.append(ending)
        if ending not in ("more", "end"):  # An error after a few elements may count as a peek.
            first_seen = {}
    return summary


def _bytes(outcomes):
    return [x.tobytes() for elements, _ in outcomes for x, _ in elements]


def run(seed, path):
    """Returns (whether the data matched, what became of the program)."""
    text = program(seed, path)
    expected = _plain(text, seed)
    if expected is None or not all(elements for elements, _ in expected):
        return True, "never yields"
    has_draws = "% 5, 1.0])" not in text or "generator().random" in text
    found, notices = _converted(text, seed, len(expected), 2)
    is_beyond_a_copy, notices = _is_beyond_a_copy(notices), [str(n.message) for n in notices]
    if is_beyond_a_copy:
        expected, found = expected[:1], found[:1]
    pairs = itertools.zip_longest(_summary(expected, has_draws), _summary(found, has_draws))
    wrong = [(place, *pair) for place, pair in enumerate(pairs) if pair[0] != pair[1]]
    if wrong:  # A mismatch may depend on timing, and not come again.
        print(f"program {seed} (place, expected, found):", *wrong[:4], *notices, sep="\n  ")
    is_right = not wrong
    if has_draws and seed % 5 == 0:
        is_right &= _bytes(found[:1]) == _bytes(_converted(text, seed, 1, 3)[0])
    if any("other data than your own code" in notice for notice in notices):
        return False, "copy differed"
    if is_beyond_a_copy:
        return is_right, "hidden"
    return is_right, "serial" if any("in one piece" in n for n in notices) else "split"


@contextlib.contextmanager
def _surroundings():
    """Gives the path of a file of numbers, and makes `kit` importable."""
    with tempfile.TemporaryDirectory() as folder, mock.patch("sys.path", [*sys.path, folder]):
        Path(folder, "kit").mkdir()
        for name, text in KIT.items():
            Path(folder, "kit", f"{name}.py").write_text(text)
        Path(folder, "lines.txt").write_text("".join(f"{i % 11}\n" for i in range(25)))
        limit = csv.field_size_limit()
        try:
            # A loader that stays open keeps the fork server from one program to the next.
            with Loader(range(3)), np.errstate():
                yield str(Path(folder, "lines.txt"))
        finally:
            csv.field_size_limit(limit)
            vars(csv).pop("OF_A_PROGRAM", None)
            for name in ("kit", "kit.counts", "kit.tools"):
                sys.modules.pop(name, None)


def main(first, count, step=1):
    fates, wrong = collections.Counter(), []
    with _surroundings() as path:
        for seed in range(first, first + count, step):
            is_right, fate = run(seed, path)
            fates[fate] += 1
            if not is_right:
                wrong.append(seed)
                print(f"mismatch in program {seed}: {fate}", flush=True)
            if (done := seed + 1 - first) % 100 == 0:
                print(f"{done} done: {dict(fates)}", flush=True)
    return fates, wrong


if __name__ == "__main__":
    fates, wrong = main(*map(int, sys.argv[1:]))
    print(dict(fates), "mismatches:", wrong)
    sys.exit(bool(wrong))
