"""Watches the user's own objects while copies of them run, to pass changes on or warn of them."""

import time
from collections.abc import Callable

from tfthroughput._state import snapshot
from tfthroughput._state.edits import Edit, EditWatch
from tfthroughput._state.pickling import Uncopyable
from tfthroughput._state.snapshot import Capture
from tfthroughput._state.walk import first_difference
from tfthroughput._util.log import tolerating

_COST_RATIO = 200  # Each kind of look may take one part in this many of the time.
_UNSEEN = (
    "`{}` was changed while the source was running. Workers have copies, and see this change "
    "only from the next epoch, which an endless source never reaches. To have it seen at once, "
    "pass `workers=0`."
)


class SourceWatch:
    """Looks at the source of one epoch now and then.

    Args:
        steer: Sends an edit to the copies. Without it, every change only gets a warning.
    """

    def __init__(
        self, capture: Capture, notify: Callable[[str], None], steer: Callable[[Edit], None] | None
    ) -> None:
        self._source, self._notify, self._steer = capture.own.source, notify, steer
        self._edits = EditWatch(capture) if steer else None
        self._fingerprints: dict[str, bytes] | None = None
        self._due = {self._pass_edits_on: 0.0, self.compare: 0.0}

    def look(self) -> None:
        for step, due in self._due.items():
            if time.monotonic() >= due:
                start = time.thread_time()
                step()
                cost_s = time.thread_time() - start
                # A quick look for edits is worth more than its cost: it decides how late they are.
                wait_s = max(0.05, _COST_RATIO * cost_s) if step == self.compare else 30 * cost_s
                self._due[step] = time.monotonic() + wait_s

    def _pass_edits_on(self) -> bool:
        try:
            edit = self._edits.edit() if self._edits else None
        except Uncopyable as error:
            self._notify(_UNSEEN.format(error))
            edit = None
        if edit and self._steer:
            self._steer(edit)
            self._fingerprints = None
        return edit is not None

    def compare(self) -> None:
        """Finds the changes that no edit carries, such as those to a large array."""
        with tolerating("look at a source that is being changed", Uncopyable):
            now = snapshot.survey(self._source, "sample").digests
            name = self._fingerprints and first_difference(self._fingerprints, now)
            if name and not self._pass_edits_on():
                self._notify(_UNSEEN.format(name))
            self._fingerprints = now
