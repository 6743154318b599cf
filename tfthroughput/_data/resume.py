"""Where a loader is to start: `start=`, and the JSON of `state_dict`."""

import collections
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfthroughput._data.options import Options

STATE_VERSION = 1
_ORDER_OPTIONS = ("batch_size", "shuffle_buffer", "share")


@dataclass
class Target:
    """A place in the stream that has yet to be reached.

    Attributes:
        batches: How many batches come before it, over all epochs; or a variable that says.
        epochs: The numbers of the epochs on the way, where they do not simply count up.
        state: The `state_dict` that it came from, if any.
    """

    batches: Any
    epochs: collections.deque[int] = field(default_factory=collections.deque)
    state: "State | None" = None

    @property
    def may_jump(self) -> bool:
        """Whether the cursor alone may be run on the way."""
        return not (self.state and self.state.is_serial)

    def read(self) -> int:
        value = self.batches.numpy() if hasattr(self.batches, "numpy") else self.batches
        number = np.asarray(value).item()
        if not isinstance(number, int | float) or number < 0 or number != int(number):
            raise ValueError(f"`start` must hold a whole number, 0 or more. Received: {number!r}")
        return int(number)


def _order_options(options: Options) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in _ORDER_OPTIONS}
    return {**values, "share": list(options.share)}


def state_of(
    options: Options, finished: list[tuple[int, int]], epoch: int, position: int, is_serial: bool
) -> dict[str, Any]:
    """`finished` has the number and the batches of each epoch that has ended."""
    return {
        "version": STATE_VERSION,
        "seed": options.seed,
        "finished": list(map(list, finished)),
        "epoch": epoch,
        "position": position,
        "serial": is_serial,
        "options": _order_options(options),
    }


@dataclass(frozen=True)
class State:
    """A `state_dict`, checked."""

    seed: int
    finished: list[tuple[int, int]]
    epoch: int
    position: int
    is_serial: bool

    @classmethod
    def of(cls, state: Any, options: Options) -> "State":
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError(f"Expected what `state_dict()` returned. Received: {state!r:.80}")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"This state has version {state['version']!r}, and this tfthroughput reads "
                f"version {STATE_VERSION}. Upgrade tfthroughput."
            )
        try:
            counts = [(_count(number), _count(steps)) for number, steps in state["finished"]]
            place = _count(state["epoch"]), _count(state["position"])
            found = cls(_count(state["seed"]), counts, *place, bool(state["serial"]))
            saved = {name: state["options"][name] for name in _ORDER_OPTIONS}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"This state is damaged ({error!r}). Pass what `state_dict()` returned, unchanged."
            ) from None
        for name, value in _order_options(options).items():
            if saved[name] != value:
                shown = "input_context" if name == "share" else name
                raise ValueError(
                    f"This state was saved with {shown}={saved[name]}, and this loader has "
                    f"{value}. Make the loader with the same options."
                )
        return found


def _count(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or value < 0:
        raise ValueError(f"not a count: {value!r}")
    return int(value)
