"""The sources of `operations`. Each gives the rows [0, draw] to [COUNT - 1, draw], in order."""

import time

import numpy as np

COUNT, SHARDS = 24, 3


def load(sample):
    time.sleep(0.0025)
    return np.array([sample, np.random.rand()])


def with_new_draw(row):
    return np.array([row[0], np.random.rand()])


class Indexed:
    epochs = 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return load(index)

    def on_epoch_end(self):
        self.epochs += 1


def generator(first=0, step=1):
    for sample in range(first, COUNT, step):
        yield load(sample)


def with_a_tail():
    rows = []
    for sample in range(COUNT):
        rows.append(load(sample))
        if len(rows) == 3:
            yield from rows
            rows = []


def read_shard(shard):
    return generator(shard, SHARDS)


def single_use():
    source = generator(-1)
    next(source)
    return source


def make(kind):
    makers = {"indexed": Indexed, "generator": generator, "with a tail": with_a_tail}
    return read_shard if kind == "sharded" else makers.get(kind, single_use)()
