"""The order in which Keras's `fit` reads a `PyDataset` when `shuffle=True`."""

from typing import Any

import numpy as np


class ShuffledBatches:
    """The batches of an indexed source, in a new order for each epoch."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self.order: list[int] = []
        self._shuffle()

    def _shuffle(self) -> None:
        self.order = np.random.permutation(len(self.batches)).tolist()

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Any:
        return self.batches[self.order[index]]

    def on_epoch_begin(self) -> None:
        if hook := getattr(self.batches, "on_epoch_begin", None):
            hook()
        if len(self.batches) != len(self.order):
            self._shuffle()

    def on_epoch_end(self) -> None:
        self.batches.on_epoch_end()
        self._shuffle()
