"""Sources whose batches carry their number, in a module that workers can import quickly."""

import numpy as np


def batch(number):
    return np.full((1, 1), number, "float32"), np.zeros((1, 1), "float32")


def numbered():
    number = 0
    while True:
        yield batch(number)
        number += 1


class Numbered:
    """Each epoch's numbers start at the next hundred."""

    first = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return batch(self.first + index)

    def on_epoch_end(self):
        self.first += 100
