"""Reads and sets the script's value of a row's setting, as a pickle, from any thread.

Of a setting that each thread has for itself, such as NumPy's error modes, the script's value is
the main thread's, unless a source has changed it since while another thread was reading it.
"""

import contextlib
import importlib
import pickle
import sys
import threading
from collections.abc import Iterator

import cloudpickle

from tfthroughput._util.libraries import Setting, all_settings
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_library

_PER_THREAD = [setting for setting in all_settings() if setting.is_per_thread]
_of_main_thread: dict[Setting, bytes | None] = {}  # As it was last read.
changed_elsewhere: dict[Setting, bytes] = {}
_lock = threading.RLock()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _of_this_thread(setting: Setting) -> bytes | None:
    if (module := sys.modules.get(setting.module)) and is_library(setting.module):
        with tolerating(f"read {setting.module}'s {setting.name}", Exception):  # Versions differ.
            return cloudpickle.dumps(setting.get(module))
    return None


def _set_on_this_thread(setting: Setting, value: bytes) -> None:
    with tolerating(f"set {setting.module}'s {setting.name}", Exception):
        setting.set(importlib.import_module(setting.module), pickle.loads(value))


def value_of(setting: Setting) -> bytes | None:
    """Returns None if its library is not loaded."""
    if not setting.is_per_thread:
        return _of_this_thread(setting)
    if _is_main_thread() and (now := _of_this_thread(setting)) != _of_main_thread.get(setting):
        _of_main_thread[setting] = now
        changed_elsewhere.pop(setting, None)
    return changed_elsewhere.get(setting) or _of_main_thread.get(setting)


def put(setting: Setting, value: bytes) -> None:
    """Makes a value the script's, and this thread's."""
    _set_on_this_thread(setting, value)
    with _lock:
        if setting.is_per_thread and _is_main_thread():
            _of_main_thread[setting] = _of_this_thread(setting)
            changed_elsewhere.pop(setting, None)
        elif setting.is_per_thread:
            changed_elsewhere[setting] = value


def per_thread() -> dict[Setting, bytes]:
    """Returns those that each thread has for itself. It notes the main one's for the others."""
    return {setting: value for setting in _PER_THREAD if (value := value_of(setting))}


def take_over() -> None:
    """Gives the main thread, if this is it, what a source has changed on another."""
    with _lock:
        for setting, value in list(changed_elsewhere.items()) if _is_main_thread() else ():
            put(setting, value)


@contextlib.contextmanager
def lent_to_thread() -> Iterator[None]:
    """Gives a thread of ours the script's values, and gives the script what is changed there."""
    before = {}
    for setting, value in per_thread().items():
        if (own := _of_this_thread(setting)) != value:
            _set_on_this_thread(setting, value)
            own = _of_this_thread(setting)
        before[setting] = own
    try:
        yield
    finally:
        for setting, old in before.items():
            if setting.setters and (new := _of_this_thread(setting)) and new != old:
                put(setting, new)
