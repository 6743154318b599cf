"""Sources in the forms that people write. Each takes `augment`, and has 22 samples a pass."""

import collections
import csv
import functools
import gzip
import itertools
import queue
import random
import threading

import numpy as np

from tests.converter.helpers import load, load_all

COUNT, BATCH = 22, 4


def shuffle(items, augment):
    if augment:
        np.random.shuffle(items)


def wrapping_cursor(augment):
    order, at = list(range(COUNT)), 0
    while True:
        rows = []
        for _ in range(BATCH):
            if at == 0 and augment:
                np.random.shuffle(order)
            rows.append(load(order[at], augment))
            at = (at + 1) % COUNT
        yield [np.array(rows)], np.zeros(BATCH)


def passes_of_slices(augment):
    while True:
        order = np.random.permutation(COUNT) if augment else np.arange(COUNT)
        for start in range(0, COUNT, BATCH):
            yield load_all(order[start : start + BATCH], augment)


def order_set_in_the_loop(augment):
    at = 0
    while True:
        if at == 0:
            order = list(range(COUNT))
            shuffle(order, augment)
        rows = load_all(order[at : at + BATCH], augment)
        yield rows
        at = at + BATCH if at + BATCH < COUNT else 0


def fill_and_skip(augment):
    order, at, filled, errors = np.arange(COUNT + 3), -1, 0, 0
    while True:
        try:
            at = (at + 1) % len(order)
            if augment and at == 0:
                np.random.shuffle(order)
            row = load(order[at], augment)
            if row[0] >= COUNT:
                continue
            if filled == 0:
                rows = np.zeros((BATCH, 3))
            rows[filled] = row
            filled += 1
            if filled == BATCH:
                yield rows, np.random.rand(BATCH) if augment else np.ones(BATCH)
                filled = 0
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException:
            errors += 1
            if errors > 5:
                raise


def until_full(augment):
    ring = itertools.cycle(range(COUNT + 3))
    while True:
        rows = []
        while len(rows) < BATCH:
            row = load(next(ring), augment)
            if row[0] < COUNT:
                rows.append(row)
        yield np.array(rows)


def two_yield_sites(augment):
    while True:
        order, rows = list(range(COUNT)), []
        if augment:
            random.shuffle(order)
        for sample in order:
            rows.append(load(sample, augment))
            if len(rows) == BATCH:
                yield np.array(rows)
                rows = []
        if rows:
            yield np.array(rows)


def two_reused_buffers(augment):
    images, masks = np.zeros((2, 3)), np.zeros((2, 3))
    while True:
        for start in range(0, COUNT, 2):
            for slot in range(2):
                images[slot] = load(start + slot, augment)
                masks[slot] = load(start + slot)
            yield images, masks


def refilled_deque(augment):
    waiting = collections.deque()
    while True:
        if not waiting:
            waiting.extend(range(COUNT))
        yield load_all([waiting.popleft() for _ in range(2)], augment)


def own_queue(augment):
    waiting = queue.Queue()
    for sample in range(COUNT):
        waiting.put(sample)
    while True:
        sample = waiting.get()
        waiting.put(sample)
        yield load_all([sample], augment)


def file_reader(augment, path):
    while True:
        with open(path) as file:
            for record in csv.reader(file):
                yield load_all(map(int, record), augment)


def compressed_file(augment, path):
    (packed := path.with_suffix(".gz")).write_bytes(gzip.compress(path.read_bytes()))
    return _unpacking(packed, augment)


def _unpacking(path, augment):
    while True:
        with gzip.open(path, "rt") as file:
            for line in file:
                yield load_all(map(int, line.split(",")), augment)


def file_in_the_batch(augment, path):
    while True:
        with open(path) as file:
            for _ in range(COUNT // 2):
                yield np.stack([load(int(word), augment) for word in next(file).split(",")])


def private_generators(augment):
    rng, order = np.random.default_rng(), np.arange(COUNT)
    while True:
        if augment:
            rng.shuffle(order)
        for start in range(0, COUNT, BATCH):
            rows = load_all(order[start : start + BATCH])
            rows[:, 1] = rng.random(len(rows)) * augment
            yield rows


def closure(augment):
    at = -1

    def advance():
        nonlocal at
        at = (at + 1) % COUNT
        return at

    def batches():
        while True:
            yield np.stack([load(advance(), augment) for _ in range(BATCH)])

    return batches()


def delegating(augment):
    def one_pass(order):
        for start in range(0, COUNT, BATCH):
            yield load_all(order[start : start + BATCH], augment)

    while True:
        order = list(range(COUNT))
        shuffle(order, augment)
        yield from one_pass(order)


def samples(augment):
    while True:
        for sample in range(COUNT):
            yield load(sample, augment)


def batcher(items):
    while True:
        yield np.stack([next(items) for _ in range(BATCH)])


def index_batches(augment):
    while True:
        order = np.random.permutation(COUNT) if augment else np.arange(COUNT)
        yield from np.array_split(order, 5)


def over_index_batches(augment):
    for indices in index_batches(augment):
        yield load_all(indices, augment)


def expression(augment):
    return (load_all([n % COUNT, (n + 1) % COUNT], augment) for n in range(0, 999, 2))


class Locked:
    def __init__(self, items):
        self.items, self.lock = items, threading.Lock()

    def __iter__(self):
        return self

    def __next__(self):
        with self.lock:
            return next(self.items)


class Corpus:
    def __init__(self, augment):
        self.augment, self.order, self.at = augment, list(range(COUNT)), 0
        self.lock, self.buffer = threading.Lock(), np.zeros((BATCH, 3))

    def __advance(this):
        if this.at == 0:
            shuffle(this.order, this.augment)
        sample = this.order[this.at]
        this.at = (this.at + 1) % COUNT
        return sample

    def read(self, sample):
        return load(sample, self.augment)

    def batches(self):
        while True:
            yield {"image": np.stack([self.read(self.__advance()) for _ in range(BATCH)])}

    def into_own_buffer(self):
        while True:
            for slot in range(BATCH):
                self.buffer[slot] = self.read(self.__advance())
            yield self.buffer

    def next_batch(self):
        while True:
            sample = self.__advance()
            if sample < 0:
                continue
            return self.read(sample)[None]

    def __iter__(self):
        return self

    def __next__(self):
        with self.lock:
            chosen = [self.__advance() for _ in range(BATCH)]
        return load_all(chosen, self.augment)


class Labelled(Corpus):
    def __next__(self):
        rows = super().__next__()
        return rows, rows[:, 0] % 2


class Slices:
    def __init__(self, augment=False):
        self.augment, self.order, self.epochs = augment, np.arange(COUNT), 0

    def __len__(self):
        return -(-COUNT // BATCH)

    def __getitem__(self, index):
        rows = load_all(self.order[index * BATCH : (index + 1) * BATCH], self.augment)
        return rows, np.full(len(rows), self.epochs)

    def on_epoch_end(self):
        self.epochs += 1
        shuffle(self.order, self.augment)


def over_a_sequence(slices):
    while True:
        for index in range(len(slices)):
            yield slices[index]


PARALLEL = {
    **{
        form.__name__: form
        for form in [
            *(wrapping_cursor, passes_of_slices, order_set_in_the_loop, fill_and_skip, until_full),
            *(two_yield_sites, two_reused_buffers, refilled_deque, own_queue, private_generators),
            *(file_reader, file_in_the_batch, closure, delegating, over_index_batches, expression),
        ]
    },
    "generator_function": lambda augment: functools.partial(wrapping_cursor, augment),
    "factory": lambda augment: lambda: wrapping_cursor(augment),
    "chained": lambda augment: batcher(samples(augment)),
    "locked": lambda augment: Locked(wrapping_cursor(augment)),
    "locked_fill": lambda augment: Locked(fill_and_skip(augment)),
    "map": lambda augment: map(lambda n: load_all([n % COUNT], augment), range(999)),  # noqa: C417
    "method": lambda augment: Corpus(augment).batches(),
    "buffer_on_self": lambda augment: Corpus(augment).into_own_buffer(),
    "next_batch": lambda augment: Corpus(augment).next_batch,
    "next_object": Corpus,
    "subclass": Labelled,
    "compressed_file": compressed_file,
    "over_a_sequence": lambda augment: over_a_sequence(Slices(augment)),
}
