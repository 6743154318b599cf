"""The Python functions that the `tf.data` graph calls.

TensorFlow keeps such functions for the life of the process, so they are plain functions that find
their dataset by number.
"""

import atexit
import gc
import itertools
import time
from typing import Any

import numpy as np

from tfthroughput.pipeline import interrupt
from tfthroughput.pipeline.feed import Feed
from tfthroughput.pipeline.reading import PAST_A_PEEK, Reading
from tfthroughput.pipeline.signature import Signature
from tfthroughput.workers.failures import SourceTraceback, describe

DATA, NOTHING_YET, WELL_IN, LAST, ENDED = map(np.int64, range(5))
_HEARTBEAT_S, _ABANDONED_S = 0.1, 1.0
_numbers = itertools.count()
_outlets: dict[int, "Outlet"] = {}
_readings: dict[int, tuple["Outlet", Reading]] = {}
_is_exiting = False

# The error behind the one that TensorFlow is about to raise, by the mark in its message.
errors: dict[str, Exception] = {}


class Outlet:
    """A feed with its signature. `is_stacked` says whether the graph takes whole blocks."""

    def __init__(self, feed: Feed, signature: Signature, is_stacked: bool) -> None:
        self.feed, self.signature, self.is_stacked = feed, signature, is_stacked
        self.length = feed.length
        self.number = next(_numbers)
        self.blanks = [np.empty(0, field.dtype) for field in signature.fields]
        _outlets[self.number] = self
        interrupt.watch(True)

    def _others(self) -> list[Reading]:
        return [r for outlet, r in list(_readings.values()) if outlet is self and not r.is_over]

    def begin(self) -> Reading:
        reading = Reading(self.feed, self.signature, self.length, singly=not self.is_stacked)
        supply = self.feed.supply
        if supply.resident and supply.source.kind != "indexed" and self._others():
            gc.collect()
            for other in self._others():
                if time.monotonic() - other.taken_at < _ABANDONED_S and not other.ending:
                    reading.ending = _two_iterators()
                    return reading
                other.ending = _two_iterators()
                other.close()
        reading.start()
        return reading


def _two_iterators() -> Exception:
    return RuntimeError(
        "This dataset's source runs in this process, and can serve one iterator at a time. "
        "Drop the other iterator, or convert a second source."
    )


def release(number: int) -> None:
    """No dataset or iterator refers to this outlet any more."""
    if outlet := _outlets.pop(number, None):
        for token, (owner, _) in list(_readings.items()):
            if owner is outlet:
                end(token)
        outlet.feed.close()
    interrupt.watch(bool(_outlets))


def begin(number: int) -> np.int64:
    """Starts an iteration, at its first `next`. Returns the token that stands for it."""
    token, outlet = next(_numbers), _outlets[int(number)]
    _readings[token] = outlet, outlet.begin()
    return np.int64(token)


def pull(token: int, blanks: list[np.ndarray]) -> list[Any]:
    outlet, reading = _readings.get(int(token), (None, None))
    if outlet is None or reading is None or _is_exiting:
        return [ENDED, *blanks]
    if block := reading.take(_HEARTBEAT_S):
        flag = {PAST_A_PEEK: WELL_IN, outlet.length: LAST}.get(reading.taken, DATA)
        return [flag, *(block.leaves if outlet.is_stacked else [a[0, ...] for a in block.leaves])]
    if interrupt.is_pending():
        reading.ending = reading.ending or InterruptedError()
    return [ENDED if reading.ending else NOTHING_YET, *blanks]


def settle(token: int, flag: int) -> bool:
    """Runs when the consumer itself, behind the prefetch buffer, reaches a mark or the end."""
    outlet, reading = _readings.get(int(token), (None, None))
    if outlet and reading:
        if flag == WELL_IN:
            reading.is_well_in = True
        elif flag == LAST or isinstance(reading.ending, StopIteration):
            _finish(token)
        elif reading.ending:
            end(token)  # The error will refer to the iterator, which could then never be dropped.
            if not interrupt.is_pending():
                _raise(reading.ending)
    return bool(flag != ENDED)


def _finish(token: int) -> None:
    try:
        _readings[int(token)][1].finish()
    except Exception as error:  # From the user's `on_epoch_end`.
        _raise(error)
    finally:
        end(token)


def end(token: int) -> np.int64:
    """Ends an iteration. TensorFlow calls this too, when it drops the iterator."""
    if entry := _readings.pop(int(token), None):
        entry[1].close()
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
    global _is_exiting
    _is_exiting, was_reading = True, bool(_readings)
    for number in list(_outlets):
        release(number)
    if was_reading:
        time.sleep(2 * _HEARTBEAT_S)
