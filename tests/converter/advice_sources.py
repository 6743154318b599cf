"""Sources that run serially, each beside the same source with the advised edit made."""

import os
import queue

import numpy as np

from tests.converter.helpers import load_all

COUNT = 14


def chases():
    sample = 0
    while sample < COUNT:
        rows = load_all([sample])
        sample = int(rows[0, 0]) + 1
        yield rows


def independent():
    sample = 0
    while sample < COUNT:
        rows = load_all([sample])
        sample += 1
        yield rows


def names():
    yield from range(COUNT)


def load_named(sample):
    return load_all([sample])


class Memo:
    def __init__(self):
        self.seen = {}

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        rows = load_all([len(self.seen)])
        vars(self)["seen"].update({index: rows})
        return rows


class NoMemo(Memo):
    def __getitem__(self, index):
        return load_all([index])


def filled():
    waiting = queue.Queue()
    for sample in range(COUNT):
        waiting.put(sample)
    return waiting


def given_a_queue(waiting):
    for _ in range(COUNT):
        yield load_all([waiting.get()])


def makes_its_queue():
    waiting = filled()
    for _ in range(COUNT):
        sample = waiting.get()
        yield load_all([sample])


def writes_a_log(path):
    with open(path, "w") as log:
        log.write("started")
    for sample in range(COUNT):
        yield load_all([sample])


def uses_yield():
    for sample in range(COUNT):
        _ = yield load_all([sample])


def uses_locals():
    for sample in range(COUNT):  # noqa: B007
        yield load_all([int("{sample}".format(**locals()))])


def matches():
    for sample in range(COUNT):
        match sample:
            case _:
                rows = load_all([sample])
        yield rows


def matched(sample):
    match sample:
        case _:
            return load_all([sample])


def matches_in_a_helper():
    for sample in range(COUNT):
        yield matched(sample)


def piped():
    reader, writer = os.pipe()
    with open(writer, "wb") as file:
        file.write(bytes(range(COUNT)))
    return reader


def reads_a_pipe():
    with open(piped(), "rb") as pipe:
        for _ in range(COUNT):
            yield load_all(pipe.read(1))


def yields_what_it_reads():
    with open(piped(), "rb") as pipe:
        for _ in range(COUNT):
            yield pipe.read(1)[0]


SEEN = []


def shares_a_count(shard):
    for _ in range(COUNT // 2):
        SEEN.append(shard)
        yield load_all([len(SEEN) - 1])


def counts_for_itself(shard):
    for seen in np.arange(shard, COUNT, 2):
        yield load_all([seen])
