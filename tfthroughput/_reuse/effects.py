"""Notices, while steps run, what they do beyond computing: draws, effects and reads of files.

The user's code reports each call through `checked`. What libraries do inside shows in Python's
audit events.
"""

import functools
import itertools
import os
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

from tfthroughput._reuse import counters, purity
from tfthroughput._reuse.keys import GENERATORS, is_users, mark_of
from tfthroughput._reuse.program import Program
from tfthroughput._state.large import ATOMS
from tfthroughput._util import audit_events, files
from tfthroughput._util.files import Stamp
from tfthroughput._util.usercode import is_called_from, is_library

# A pickle that names the user's classes brings in code that no key has read.
_EFFECT_EVENTS = ("os.", "socket.", "subprocess.", "shutil.", "sqlite3.", "_thread.", "pickle.")
_INCIDENTAL = ("importlib.", "_frozen_importlib", "zipimport", counters.__name__, files.__name__)
_SHORT, _MOST_IN_A_FOLDER, _LONGEST_PATH = 16, 1000, 4096


class Trace:
    """What has happened in one thread since some steps began.

    Attributes:
        outer: The trace of the steps that called these, if any.
        obstacle: What happened that a hit would leave out, if anything.
        files: The files read, as they were just before.
        filters: The list of warning filters that they began with.
    """

    def __init__(self) -> None:
        self.outer: Any = current.trace
        self.obstacle: object = None
        self.files: dict[str, Stamp] = {}
        self.filters = warnings.filters


class _Current(threading.local):
    trace: Any = None


current = _Current()


def refuse(why: object) -> None:
    """Rules out storing what is being computed now."""
    trace = current.trace
    while trace:
        trace.obstacle, trace = why, trace.outer


def _note_filter() -> None:
    """A new warning filter is an effect, unless the steps' own `catch_warnings` takes it back."""
    trace = current.trace
    while trace and trace.filters is warnings.filters:
        trace.obstacle, trace = "a warning filter", trace.outer


def note_file(path: str, stamp: Stamp | None = None) -> None:
    try:
        stamp = files.stamp_of(path) if stamp is None else stamp
    except files.Unstampable:
        refuse(path)
        return
    trace = current.trace
    while trace:
        trace.files.setdefault(path, stamp)
        trace = trace.outer


def _is_effect(event: str, starts: tuple[str, ...] = _EFFECT_EVENTS) -> bool:
    return event == "open" or event.startswith(starts)


def _audit(event: str, args: tuple[Any, ...], current: _Current = current) -> None:
    """Python also calls this as it exits, when the module's names are gone."""
    if current.trace is None:
        return
    if is_called_from(_INCIDENTAL) or (event == "pickle.find_class" and is_library(args[0])):
        return
    is_read = event in files.READ_EVENTS and not files.is_write(event, args)
    if is_read and isinstance(args[0], str | bytes | os.PathLike):
        note_file(os.fsdecode(args[0]))
    else:
        refuse(event)


@functools.cache
def listen() -> None:
    """Starts to follow audit events. It cannot be undone."""
    audit_events.listen(_is_effect, _audit)


def checked(function: Any, program: Program) -> Any:
    """What to call in place of `function` while there is a trace."""
    target, given = function, []
    while type(target) is functools.partial:
        given += [*target.args, *target.keywords.values()]
        target = target.func
    if (own := _users_function(target)) is not None:
        if program.functions.get(mark_of(own)) is None:
            refuse(own)
        return function
    kind = purity.kind_of(target)
    if kind is purity.Kind.UNKNOWN:
        refuse(("a call of", target))
        return function
    is_unseen = purity.may_open_unseen((purity.name_of(target) or ("builtins",))[0])

    def call(*args: Any, **kwargs: Any) -> Any:
        values = [*given, *args, *kwargs.values()]
        if not all(_is_harmless(value, program) for value in values):
            refuse(("an argument of", target))
        if target is warnings.simplefilter or target is warnings.filterwarnings:
            _note_filter()
        elif target is warnings.catch_warnings and (given or "record" in kwargs):
            refuse("a record of warnings, some of which come only once")
        if kind is purity.Kind.PURE:
            if is_unseen:
                for path in filter(os.path.isfile, _paths_among(values)):
                    note_file(path)
            return function(*args, **kwargs)
        _note_paths(target, [purity.receiver_of(target), *values])
        result = function(*args, **kwargs)
        if result is None and target.__name__.startswith("imread"):
            refuse("a failed read, which may succeed next time")
        return result

    return call


def _users_function(target: Any) -> Callable[..., Any] | None:
    if isinstance(target, types.MethodType):
        target = target.__func__
    elif not isinstance(target, types.FunctionType | type):
        target = getattr(type(target), "__call__", None)  # noqa: B004
    return target if is_users(target) else None


def _is_harmless(value: Any, program: Program, depth: int = 0) -> bool:
    """Whether a library can be given this value, which it may call or draw from."""
    if type(value) in ATOMS:
        return True
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        is_followed = depth < 2 and len(value) <= _SHORT
        return not is_followed or all(_is_harmless(item, program, depth + 1) for item in items)
    if isinstance(value, GENERATORS):
        return False
    if type(value) is functools.partial:
        return _is_harmless((value.func, value.args, value.keywords), program)
    if not callable(value):
        return True
    if (own := _users_function(value)) is not None:
        return program.functions.get(mark_of(own)) is not None
    return purity.kind_of(value) is purity.Kind.PURE


def _paths_among(values: list[Any], may_be_bytes: bool = False) -> list[str]:
    """Returns the texts among a call's arguments. Bytes count if they name a file."""
    flat = (item for v in values for item in (v if type(v) in (list, tuple) else [v]))
    return [
        os.fsdecode(value)
        for value in flat
        if isinstance(value, str | os.PathLike)
        or (
            type(value) is bytes
            and len(value) < _LONGEST_PATH
            and (may_be_bytes or os.path.exists(value))
        )
    ]


def _note_folder(top: str) -> None:
    """Notes all that is in a folder which a library reads as one table or array."""
    paths = [top]
    for path in itertools.islice(paths, _MOST_IN_A_FOLDER):
        paths += (
            [os.path.join(path, name) for name in os.listdir(path)] if os.path.isdir(path) else []
        )
        note_file(path)
    if len(paths) > _MOST_IN_A_FOLDER:
        refuse("a folder with too many files to check")


def _note_paths(reader: Any, values: list[Any]) -> None:
    """Notes the first text that a reader is given, and any other that names a file."""
    module, name = purity.name_of(reader) or ("", "")
    paths = _paths_among(values, name in ("imread", "open", "read_file", "exists", "isfile"))
    for path in paths[:1] + list(filter(os.path.isfile, paths[1:])):
        note_file(path)
    if paths and purity.may_open_unseen(module) and os.path.isdir(paths[0]):
        _note_folder(paths[0])
    needs_file = name == "VideoCapture" or module.startswith("tensorflow")
    if needs_file and not (paths and os.path.isfile(paths[0])):
        refuse("a camera, a stream or a file that is not named by a string")
