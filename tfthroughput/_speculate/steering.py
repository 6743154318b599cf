"""Has every copy of a running source take the user's edits at the same point."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass

from tfthroughput._state import edits
from tfthroughput._state.snapshot import Loaded


@dataclass(frozen=True)
class TimedEdit:
    """To a leader or a worker: an edit, and when to make it. With no time, the leader picks one.

    Attributes:
        iteration: The loop iteration at whose start it is made.
        element: For a source that runs in one piece, the elements that come before it.
    """

    edit: edits.Edit
    iteration: int | None = None
    element: int | None = None


@dataclass(frozen=True)
class Edited:
    """From the leader: it has made an edit, after `position` elements."""

    timed: TimedEdit
    position: int
    was_untimed: bool


class PendingEdits:
    """The edits that a copy has yet to make, in order."""

    def __init__(self, loaded: Loaded, known: Iterable[TimedEdit]) -> None:
        self._loaded = loaded
        self.waiting = collections.deque(known)

    def apply(self, iteration: int | None = None, element: int | None = None) -> list[TimedEdit]:
        """Makes those that are due at this iteration, or after this element, and returns them."""
        made = []
        while self.waiting:
            timed = self.waiting[0]
            due, now = (timed.iteration, iteration)
            if timed.element is not None or (timed.iteration is None and iteration is None):
                due, now = timed.element, element
            if now is None or (due or 0) > now:
                break
            edits.apply(timed.edit, self._loaded)
            made.append(self.waiting.popleft())
        return made
