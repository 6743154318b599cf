"""The working folder as a variable, so that a change of it reaches a source that is running."""

import os

from tfthroughput._state import large
from tfthroughput._state.code import Slot
from tfthroughput._util.log import tolerating


class _Process:
    """In a worker it keeps the folder that it was given, so none is written back to the script."""

    def __init__(self) -> None:
        self._folder = ""

    def __reduce__(self) -> str:
        return "_PROCESS"

    @property
    def working_folder(self) -> str:
        if not large.digests:  # Only workers have those.
            with tolerating("read the working folder", OSError):  # It may have been deleted.
                self._folder = os.getcwd()
        return self._folder

    @working_folder.setter
    def working_folder(self, folder: str) -> None:
        self._folder = folder
        with tolerating("enter the working folder", OSError):  # Another machine may not have it.
            os.chdir(folder)


_PROCESS = _Process()
WORKING_FOLDER = Slot(_PROCESS, "working_folder")
