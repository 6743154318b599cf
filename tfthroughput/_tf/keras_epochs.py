"""Says so when Keras's own idea of an epoch is about to cut one short, or leave one empty."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfthroughput._util.usercode import main_thread_frames

_CUT = (
    "This epoch has more than {} batches, but `fit` cuts it short, because it keeps the length "
    "that it first saw. To train on all of them, call it once for each epoch:\n"
    "  for epoch in range(epochs):\n"
    "      model.fit(dataset, initial_epoch=epoch, epochs=epoch + 1)"
)
_EMPTIED = (
    "The source ends after {} batches. With `steps_per_epoch={}`, Keras then ends an epoch early, "
    "or runs one with no data. Leave out `steps_per_epoch`, or pass `dataset.repeat()`."
)


@dataclass
class Fit:
    """A call of Keras's `fit` that is reading a converted dataset directly.

    Attributes:
        callbacks: A weak reference to its callback list, which tells it from a later call.
        steps: Its `steps_per_epoch`.
        length: The number of batches that it takes an epoch to have, once it has one.
    """

    callbacks: Callable[[], Any]
    steps: int | None
    length: int | None

    def ended(self, batches: int) -> str | None:
        """An epoch of the source has ended. Returns the notice that this calls for, if any."""
        is_even = self.steps and batches == self.length and batches % self.steps == 0
        is_known, self.length = self.length is not None, self.length or batches
        return (
            None
            if not self.steps or (is_even and is_known)
            else _EMPTIED.format(batches, self.steps)
        )

    def passed(self, batches: int) -> str | None:
        """This many batches of an epoch are there to be had."""
        return _CUT.format(self.length) if self.length and batches > self.length else None


def current_fit(previous: Fit | None, length: int | None) -> Fit | None:
    """The `fit` that is asking for an iterator now, if any, for training."""
    for frame in main_thread_frames():
        is_keras = frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
        if is_keras and frame.f_code.co_name in ("evaluate", "predict"):
            break
        if is_keras and frame.f_code.co_name == "fit":
            callbacks = frame.f_locals.get("callbacks")
            if not hasattr(callbacks, "on_epoch_begin"):
                break  # It is only looking at the data.
            if previous and previous.callbacks() is callbacks:
                return previous
            return Fit(weakref.ref(callbacks), frame.f_locals.get("steps_per_epoch"), length)
    return None
