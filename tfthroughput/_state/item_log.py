"""Checks a long container by the items that are read from it, rather than by all of them."""

from typing import Any

from tfthroughput._state import large, snapshot, tables
from tfthroughput._state.walk import Walk


def item_digest(container: Any, key: Any) -> bytes:
    listener, large.Watched.on_read = large.Watched.on_read, None
    try:
        items = container.peek(key)
        quick = tables.fingerprint(items) if container.is_table else None
        return quick or Walk({"": items}, memo=snapshot.memo, follows_code=False).digest
    finally:
        large.Watched.on_read = listener


class ItemLog:
    """Notes how each item stood when it was first read from a watched container.

    Attributes:
        reads: (container, key, digest) for each.
    """

    def __init__(self, only_tables: bool = False) -> None:
        self._only_tables = only_tables
        self.reads: dict[tuple[int, str], tuple[Any, Any, bytes]] = {}

    def start(self) -> "ItemLog":
        large.Watched.on_read = self._note
        return self

    def stop(self) -> None:
        large.Watched.on_read = None

    def _note(self, container: Any, key: Any) -> None:
        place = id(container), repr(key)
        if place not in self.reads and (container.is_table or not self._only_tables):
            self.reads[place] = container, key, item_digest(container, key)

    def changed(self) -> list[Any]:
        """Stops, and returns the containers in which an item that was read has changed."""
        self.stop()
        return [c for c, key, digest in self.reads.values() if item_digest(c, key) != digest]
