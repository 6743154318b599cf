"""Sources of large batches. A batch's last value says which process made it."""

import os
import time

import numpy as np

COUNT, WIDTH, LATE = 120, 600_000, 90
SCALE = 1
SEEN = []


def batch(value):
    time.sleep(0.003)  # Makes workers worth starting.
    array = np.full(WIDTH, value * SCALE, np.int32)
    array[-1] = os.getpid()
    return array


class Plain:
    def __init__(self):
        self.order = list(range(COUNT))
        self.table = np.zeros(WIDTH, np.int32)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return batch(self.order[index])

    def on_epoch_end(self):
        self.order = self.order[::-1]


class GivesItsOwnArray(Plain):
    def __getitem__(self, index):
        return batch(index), self.table


class ChangesItsListLate(Plain):
    def __getitem__(self, index):
        order = self.order
        order[-1] += index == LATE
        return batch(order[index] + order[-1])


class ChangesItsArrayLate(Plain):
    def __getitem__(self, index):
        table = np.add(self.table, 1, self.table) if index == LATE else self.table
        return batch(index + table[7])


class ReversesAtTheStart(Plain):
    def __getitem__(self, index):
        if index == 0:
            self.order.reverse()
        return batch(self.order[index])


class ChangesAGlobalLate(Plain):
    def __getitem__(self, index):
        seen = SEEN
        seen += [1] * (index == LATE)
        return batch(index + len(seen))


class DrawsLate(Plain):
    def __getitem__(self, index):
        return batch(np.random.randint(1 << 30) if index > LATE else index)


class FailsLate(Plain):
    def __getitem__(self, index):
        return batch(index + 0 // (index - LATE))


def doubled_in_place(array):
    array *= 2
    array[-1] = os.getpid()
    return array


def batches():
    for index in range(COUNT):
        yield batch(index)
