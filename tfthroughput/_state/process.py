"""The working folder and the libraries' settings as variables.

Like any other variable, they are then checked by the guards, and a change to one goes between a
source and the script.
"""

import collections
import functools
import marshal
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Set
from typing import Any

from tfthroughput._state import large, setting_values, settings
from tfthroughput._state.code import Slot
from tfthroughput._util import libraries
from tfthroughput._util.log import tolerating

PUT_IT_BACK = "Make the setting in each batch that needs it, and then put the old one back."
# A decimal context's flags are no setting, and each process has its own addresses.
_INCIDENTAL = re.compile(r"flags=\[.*?\]| at 0x\w+")


class _Folder:
    """Gives the folder that it was last given, entered or not, until the process has moved."""

    label = "os.getcwd()"

    def __init__(self) -> None:
        self._folder = self._actual = ""

    def __reduce__(self) -> str:
        return "_FOLDER"

    def _look(self) -> str:
        with tolerating("read the working folder", OSError):  # It may have been deleted.
            return os.getcwd()
        return self._actual

    @property
    def value(self) -> str:
        if (actual := self._look()) != self._actual:
            self._folder = self._actual = actual
        return self._folder

    @value.setter
    def value(self, folder: str) -> None:
        with tolerating("enter the working folder", OSError):  # Another machine may not have it.
            os.chdir(folder)
        self._folder, self._actual = folder, self._look()


class SetByCall:
    """The settings that one call makes, such as `numpy.seterr`.

    Equal settings may have other pickles. So a worker gives the value that it was last given for as
    long as they read the same.

    Attributes:
        text: How they read, as of the last use of `value`.
    """

    def __init__(self, label: str) -> None:
        self.label, self._rows = label, _ROWS[label]
        self._pickles: list[bytes | None] = []
        self.text, self._value = "", b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_by, (self.label,)

    @property
    def value(self) -> bytes:
        if (pickles := list(map(setting_values.value_of, self._rows))) != self._pickles:
            text = _INCIDENTAL.sub("", "".join(repr(pickle.loads(p)) for p in pickles if p))
            if not (large.digests and self._value and text == self.text):
                self._value = marshal.dumps(pickles, 2)
            self._pickles, self.text = pickles, text
        return self._value

    @value.setter
    def value(self, value: bytes) -> None:
        for row, data in zip(self._rows, marshal.loads(value), strict=True):
            if data and data != setting_values.value_of(row):
                setting_values.put(row, data)
        if self.value != value:  # Reading it has noted how they read now.
            self._value = value


@functools.cache
def _set_by(label: str) -> SetByCall:
    return SetByCall(label)


_FOLDER = _Folder()
WORKING_FOLDER = Slot(_FOLDER, "value")
_ROWS: dict[str, list[libraries.Setting]] = collections.defaultdict(list)  # By label.
for _row in libraries.all_settings():
    if _row.setters:
        _ROWS[f"{_row.module.partition('.')[0]}.{min(_row.setters.split())}"].append(_row)
_SETTERS = {label: {n for r in rows for n in r.setters.split()} for label, rows in _ROWS.items()}


def settings_set_by(names: Set[str], packages: Set[str], called: Set[str]) -> Iterator[Slot]:
    """Yields the settings that some code may change.

    Args:
        names: Those that it mentions.
        packages: The libraries that it uses.
        called: The own names of the functions that it has in globals.
    """
    for label, setters in _SETTERS.items():
        is_named = label.partition(".")[0] in packages and not names.isdisjoint(setters)
        if is_named or not called.isdisjoint(setters):
            yield Slot(_set_by(label), "value")


def is_of_process(slot: Slot) -> bool:
    """Tells whether a slot is one of these, or an environment variable."""
    return isinstance(slot.owner, _Folder | SetByCall) or slot.owner is os.environ


def is_setting(slot: Slot) -> bool:
    """Tells whether a slot is a library's setting, which a call makes or an attribute holds."""
    if type(slot.owner) is dict:
        return settings.is_attribute_setting(*slot, slot.get())
    return isinstance(slot.owner, SetByCall)


def label_of(slot: Slot) -> str:
    """Returns how the user would write one of the process's slots, or a module's global."""
    if type(slot.owner) is dict:
        return f"{slot.owner['__name__']}.{slot.name}"
    return f"os.environ[{slot.name!r}]" if slot.owner is os.environ else slot.owner.label


def settings_among(slots: Iterable[Slot]) -> dict[str, Slot]:
    """Returns the libraries' settings, by their labels."""
    return {label_of(slot): slot for slot in slots if is_setting(slot)}


def text_of(slot: Slot) -> str:
    """Returns what one of these slots holds, in a form that is the same in every process."""
    value = slot.get()
    return slot.owner.text if isinstance(slot.owner, SetByCall) else repr(value)
