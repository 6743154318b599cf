"""The package's one audit hook. Python calls each hook very often, as for every `id()`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]
_listeners: list[tuple[Callable[[str], bool], Listener]] = []


class _ByEvent(dict[str, list[Listener]]):
    def __missing__(self, event: str, listeners: Any = _listeners) -> list[Listener]:
        return self.setdefault(event, [listener for wants, listener in listeners if wants(event)])


_by_event = _ByEvent()


def _hook(event: str, args: tuple[Any, ...], by_event: _ByEvent = _by_event) -> None:
    """Python also calls this as it exits, when the module's names are gone."""
    for listener in by_event[event]:
        listener(event, args)


@functools.cache
def _install() -> None:
    sys.addaudithook(_hook)


def listen(wants: Callable[[str], bool], listener: Listener) -> None:
    """Has `listener` called with each audit event whose name it `wants`. It cannot be undone."""
    _listeners.append((wants, listener))
    _by_event.clear()
    _install()
