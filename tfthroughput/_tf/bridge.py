"""The Python functions that the `tf.data` graph calls.

TensorFlow keeps such functions for the life of the process, so they are plain functions that find
their loader, or their iterator, by number.
"""

import atexit
import itertools
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfthroughput._core.elements import Block, field_kinds
from tfthroughput._core.spec import ElementSpec
from tfthroughput._data.iterator import PAST_A_PEEK, LoaderIterator
from tfthroughput._data.loader import Loader
from tfthroughput._data.pipeline import FIRST_ELEMENTS
from tfthroughput._exec.errors import SourceTraceback, describe
from tfthroughput._tf import interrupt
from tfthroughput._tf.keras_epochs import Fit

DATA, NOTHING_YET, WELL_IN, LAST, ENDED = map(np.int64, range(5))
_HEARTBEAT_S = 0.1
_STACKED_BYTES = 160 << 10  # Smaller elements cross into TensorFlow many at a time.
_numbers = itertools.count()
loaders: dict[int, "GraphLoader"] = {}
_iterations: dict[int, "_Iteration"] = {}

# The error behind the one that TensorFlow is about to raise, by the mark in its message.
errors: dict[str, Exception] = {}


class GraphLoader(Loader):
    """A loader as the graph sees it: with a fixed spec, and a number.

    Attributes:
        ahead: How many blocks the graph itself may hold ready. What it holds is lost when its
            iterator is dropped, so a loader whose next iterator must go on from there allows none.
        is_stacked: Whether the graph takes whole blocks, rather than single elements.
        fit: The call of `fit` that asked for the latest iterator, if one did.
    """

    _FIRST_ELEMENTS = FIRST_ELEMENTS

    def _settle_spec(self, given: ElementSpec | None, first: list[Block]) -> ElementSpec:
        self.spec = spec = given or ElementSpec.infer(first)
        self.options = self._epochs.pipeline.options
        self.fit: Fit | None = None
        self.is_exact = self._epochs.continues
        self.ahead = 0 if self.is_exact else self.options.prefetch
        is_small = all(block.nbytes <= _STACKED_BYTES * block.count for block in first)
        is_ranked = all(field.shape is not None for field in spec.fields)
        is_dense = set(field_kinds(spec.structure)) == {"array"}
        self.is_stacked = is_small and is_ranked and is_dense and not self.is_exact
        self.number = next(_numbers)
        return spec

    @property
    def length(self) -> int | None:
        return self._epochs.pipeline.length

    @property
    def is_exclusive(self) -> bool:
        return self._epochs.is_exclusive

    @property
    def is_held_back(self) -> bool:
        """Whether the source or `map_fn` has been found unable to run in parallel."""
        status = self._epochs.pipeline.status()
        return status.strategy == "serial" or bool(status.map_fn and status.map_fn.reason)

    def notify(self, message: str | None) -> None:
        if message:
            self._epochs.pipeline.runner.notify_once(message)

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self._epochs, self, 1 + self.options.prefetch - self.ahead)


@dataclass
class _Iteration:
    loader: GraphLoader
    iterator: LoaderIterator
    fit: Fit | None
    ending: Exception | None = None

    def take(self) -> Block | None:
        iterator, loader = self.iterator, self.loader
        iterator.begin()
        # A marked element travels alone, so that the graph can tell when it is handed over.
        marks = [mark for mark in (PAST_A_PEEK, iterator.length or 0) if mark > iterator.taken]
        room = min(marks, default=sys.maxsize) - 1 - iterator.taken
        block = iterator.take(_HEARTBEAT_S, max(1, room) if loader.is_stacked else 1)
        if loader.is_exact:
            iterator.delivered = iterator.taken
        if self.fit:
            known = iterator.taken if iterator.length is None else iterator.length
            loader.notify(self.fit.passed(known))
        return block


def register(loader: GraphLoader) -> None:
    loaders[loader.number] = loader
    interrupt.watch(True)


def release(number: int) -> None:
    """No dataset or iterator refers to this loader any more."""
    if loader := loaders.pop(number, None):
        for token, iteration in list(_iterations.items()):
            if iteration.loader is loader:
                end(token)
        loader.close()
    interrupt.watch(bool(loaders))


def begin(number: int) -> np.int64:
    """Starts an iteration, at its first `next`. Returns the token that stands for it."""
    token = next(_numbers)
    if loader := loaders.get(int(number)):
        _iterations[token] = _Iteration(loader, iter(loader), loader.fit)
    return np.int64(token)


def pull(token: int, blanks: list[np.ndarray]) -> list[Any]:
    """A flag and the next arrays. It returns within a moment, with data or without."""
    iteration = _iterations.get(int(token))
    if iteration is None or iteration.ending:
        return [ENDED, *blanks]
    try:
        block, iterator = iteration.take(), iteration.iterator
    except Exception as error:  # `settle` raises it, after the elements that the graph holds.
        iteration.ending = error
        return [ENDED, *blanks]
    if block:
        flag = {PAST_A_PEEK: WELL_IN, iterator.length: LAST}.get(iterator.taken, DATA)
        is_stacked = iteration.loader.is_stacked
        return [flag, *(block.leaves if is_stacked else [leaf[0, ...] for leaf in block.leaves])]
    if interrupt.is_pending():
        iteration.ending = InterruptedError()
    return [ENDED if iteration.ending else NOTHING_YET, *blanks]


def settle(token: int, flag: int) -> bool:
    """Runs when the consumer itself, behind the prefetch buffer, reaches a mark or the end."""
    if iteration := _iterations.get(int(token)):
        iterator, ending = iteration.iterator, iteration.ending
        if flag == WELL_IN:
            iterator.delivered = max(iterator.delivered, PAST_A_PEEK)
        elif flag == LAST or isinstance(ending, StopIteration):
            try:
                iterator.finish()
            except Exception as error:  # From the user's `on_epoch_end`.
                end(token)
                _raise(error)
            if fit := iteration.fit:
                iteration.loader.notify(fit.ended(iterator.taken))
                iteration.fit = None
        elif ending:
            end(token)  # The error will refer to the iterator, which could then never be dropped.
            if not interrupt.is_pending():
                _raise(ending)
    return bool(flag != ENDED)


def end(token: int) -> np.int64:
    """Ends an iteration. TensorFlow calls this too, when it drops the iterator."""
    if iteration := _iterations.pop(int(token), None):
        iteration.iterator.close()
    return np.int64(token)


def _raise(error: Exception) -> None:
    """Raises in a form that keeps the type's name and the traceback when TensorFlow wraps it."""
    mark = f"[to_tf_dataset error {next(_numbers)}]"
    errors.clear()
    errors[mark] = error
    where = error.__cause__ if isinstance(error.__cause__, SourceTraceback) else describe(error)
    raise type(type(error).__name__, (Exception,), {})(f"{error}\n{where}\n{mark}") from None


@atexit.register
def _close_all() -> None:
    """Ends every wait, since TensorFlow's threads would otherwise hold up the exit."""
    was_reading = bool(_iterations)
    for number in list(loaders):
        release(number)
    if was_reading:
        time.sleep(2 * _HEARTBEAT_S)
