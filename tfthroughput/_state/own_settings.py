"""The library settings that a source's own code may change, as it has them in this process."""

import re
import sys
from collections.abc import Set

from tfthroughput._util import libraries
from tfthroughput._util.log import tolerating

# Arithmetic sets a decimal context's flags, and each process has its own addresses.
_INCIDENTAL = re.compile(r"flags=\[.*?\]| at 0x\w+")


class OwnSettings:
    """Those that code with these names can set."""

    def __init__(self, names: Set[str] = frozenset()) -> None:
        self._settings = [
            (f"{setting.module.partition('.')[0]}.{min(setters)}", setting)
            for setting in libraries.all_settings()
            if (setters := names & set(setting.setters.split()))
        ]

    def read(self) -> dict[str, str]:
        """Returns each as text, by the call that sets it, if its library is loaded."""
        found: dict[str, str] = {}
        for label, setting in self._settings:
            if module := sys.modules.get(setting.module):
                with tolerating(f"read the setting of {label}", Exception):  # Versions differ.
                    text = _INCIDENTAL.sub("", repr(setting.get(module)))
                    found[label] = found.get(label, "") + text  # One call may set several.
        return found

    def differing_from(self, others: dict[str, str]) -> str | None:
        """Returns the first that is not as another process has read it."""
        return next((n for n, own in self.read().items() if others.get(n, own) != own), None)
