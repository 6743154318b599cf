"""A source that is meant to stay in this process, so that only `map_fn` goes to the workers."""

from collections.abc import Callable, Iterator
from typing import Any

from tfthroughput._data.plan import Plan

PLAN = Plan("mapped", "A tf.data pipeline is read in this process, and workers run its Python.")


class LocalSource:
    """Each epoch calls `open_iterator`. Any number of its iterators may be read at once."""

    def __init__(self, open_iterator: Callable[[], Iterator[Any]]) -> None:
        self._open_iterator = open_iterator

    def __iter__(self) -> Iterator[Any]:
        return self._open_iterator()
