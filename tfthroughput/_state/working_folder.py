"""The working folder as a variable, so that a change of it goes between a source and the script."""

import os

from tfthroughput._state.code import Slot
from tfthroughput._util.log import tolerating


class _Process:
    """Gives the folder that it was last given, entered or not, until the process has moved."""

    def __init__(self) -> None:
        self._folder = self._actual = ""

    def __reduce__(self) -> str:
        return "_PROCESS"

    def _look(self) -> str:
        with tolerating("read the working folder", OSError):  # It may have been deleted.
            return os.getcwd()
        return self._actual

    @property
    def working_folder(self) -> str:
        if (actual := self._look()) != self._actual:
            self._folder = self._actual = actual
        return self._folder

    @working_folder.setter
    def working_folder(self, folder: str) -> None:
        with tolerating("enter the working folder", OSError):  # Another machine may not have it.
            os.chdir(folder)
        self._folder, self._actual = folder, self._look()


_PROCESS = _Process()
WORKING_FOLDER = Slot(_PROCESS, "working_folder")


def is_of_process(slot: Slot) -> bool:
    """Tells whether a slot is the working folder or an environment variable."""
    return slot.owner is _PROCESS or slot.owner is os.environ


def label_of(slot: Slot) -> str:
    """Returns how the user would write one of those."""
    return "os.getcwd()" if slot.owner is _PROCESS else f"os.environ[{slot.name!r}]"
