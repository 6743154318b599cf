"""Makes a script's references to one object refer to another.

A generator cannot be told to skip what workers have loaded for it, nor be watched. So under `--fix`
the script's variables, attributes and containers get a stand-in that goes on from the right place.
"""

import ctypes
import gc
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tfthroughput._state.code import is_heap_type, slots_of
from tfthroughput._util.usercode import is_own_file


def _holders(value: Any) -> list[Any]:
    """Returns what refers to a value, apart from frames that run or that an error has ended."""
    gc.unfreeze()  # The collector does not list frozen objects.
    # A notebook keeps the last error, such as an interrupt of `fit`, for its debugger.
    ended = (frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)))
    frames = {*map(id, _frames()), *map(id, ended)}
    return [holder for holder in gc.get_referrers(value) if id(holder) not in frames]


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _can_change(holder: Any) -> bool:
    is_instance = all(map(is_heap_type, type(holder).__mro__[:-1])) and not isinstance(holder, type)
    return is_instance or isinstance(holder, list | dict | types.CellType | types.SimpleNamespace)


def obstacle_to(value: Any, seen: set[int] | None = None) -> str | None:
    """Returns the type's name of something that refers to a value and cannot be changed, if any."""
    seen = set() if seen is None else seen
    for holder in _holders(value):
        if type(holder) is tuple and id(holder) not in seen:  # It is replaced as a whole.
            seen.add(id(holder))
            if found := obstacle_to(holder, seen):
                return found
        elif not (type(holder) is tuple or _can_change(holder)):
            return type(holder).__name__
    return None


def _swapped(items: Iterable[Any], old: Any, new: Any) -> list[Any]:
    return [new if item is old else item for item in items]


def rebind(old: Any, new: Any) -> None:
    """Puts `new` wherever `old` is referred to. `obstacle_to` says whether that can be done."""
    # No closure here may name `old`: its cell would be among the holders.
    for frame in _frames():
        if not is_own_file(frame.f_code.co_filename):
            _rebind_variables(frame, old, new)
    holders = _holders(old)
    for number in range(len(holders)):
        holder, holders[number] = holders[number], None
        if type(holder) is tuple:
            rebind(holder, tuple(_swapped(holder, old, new)))
        elif isinstance(holder, list):
            holder[:] = _swapped(holder, old, new)
        elif isinstance(holder, dict):
            _rebind_items(holder, old, new)
        elif isinstance(holder, types.CellType):
            holder.cell_contents = new
        else:
            for slot in slots_of(holder).values():
                if slot.get() is old:
                    slot.set(new)


def _rebind_items(items: dict[Any, Any], old: Any, new: Any) -> None:
    # A class notices a new attribute only if it is set through the class.
    classes = (
        [c for c in gc.get_referrers(items) if isinstance(c, type)] if "__module__" in items else []
    )
    for key in [key for key, value in items.items() if value is old]:
        if classes:
            setattr(classes[0], key, new)
        else:
            items[key] = new


def _rebind_variables(frame: types.FrameType, old: Any, new: Any) -> None:
    variables = frame.f_locals
    names = [name for name, value in variables.items() if value is old]
    for name in names:
        variables[name] = new
    if names and sys.version_info < (3, 13):  # Before that, `f_locals` is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
