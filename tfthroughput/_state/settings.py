"""Carries what the script has set in Python and in libraries to the workers.

Most settings are public attributes of a module, such as `Image.MAX_IMAGE_PIXELS`. All those that
hold a plain value are sent, and a worker takes the ones that differ from its own. The others are
rows of `libraries`. A worker sets them when it imports their module, if it ever does.
"""

import dis
import functools
import marshal
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tfthroughput._state import large
from tfthroughput._state.code import MISSING, names_in
from tfthroughput._state.setting_values import put, value_of
from tfthroughput._util import imports, libraries
from tfthroughput._util.usercode import is_library, is_users_function

# By module: its attributes, marshalled, and the pickle of each setting that has a row.
Settings = dict[str, tuple[bytes, dict[str, bytes]]]

# Their attributes describe the process, and are no settings.
_OF_THE_PROCESS = ("sys", "builtins", "site", "time", "multiprocessing", "threading", "signal")
_ALIASES = {kind: [kind.__name__] for kind in (bool, complex, float, int, object, str)}  # `np.int`
_NO_ATTRIBUTES = marshal.dumps({}, 2)
_LONGEST = 1000

_attributes: dict[str, tuple[object, bytes]] = {}  # By module: its dict's version, and those.
_wanted: Settings = {}  # In a worker.
_applied: Settings = {}
_changed: dict[tuple[str, str], tuple[Any, Any]] = {}  # What each was at import, and is now.


def _public_values(namespace: dict[str, Any]) -> dict[str, Any]:
    """Returns the public attributes that are plain values. A list stands for a built-in type."""
    found = {}
    for name, value in list(namespace.items()):
        kind = type(value)
        if kind in large.ATOMS or (kind is tuple and large.all_atoms(value)):
            if name[:1] != "_" and not (kind in (str, bytes, tuple) and len(value) > _LONGEST):
                found[name] = value
        elif kind is type and value in _ALIASES and name == value.__name__:
            found[name] = _ALIASES[value]
    return found


@functools.lru_cache(maxsize=None)  # noqa: UP033 - There is an entry for each module.
def _may_have_settings(name: str) -> bool:
    row, package = libraries.row_of(name), name.partition(".")[0]
    is_public = package not in _OF_THE_PROCESS and "._" not in f".{name}"
    return bool(row and row.has_public_settings and is_public)


def is_attribute_setting(namespace: dict[str, Any], name: str, value: Any) -> bool:
    """Tells whether a module's global is one of the libraries' settings that workers are sent."""
    module = namespace.get("__name__", "")
    return _may_have_settings(module) and is_library(module) and bool(_public_values({name: value}))


def _attributes_of(name: str, module: Any) -> bytes:
    version = large.dict_version(namespace := vars(module))
    if version is None or _attributes.get(name, (None,))[0] != version:
        values = _public_values(namespace) if is_library(name) else {}
        _attributes[name] = version, marshal.dumps(values, 2)
    return _attributes[name][1]


def current() -> Settings:
    """Returns the settings of every library that this process has loaded."""
    found: Settings = {}
    for name in filter(_may_have_settings, list(sys.modules)):
        is_plain = type(module := sys.modules.get(name)) is types.ModuleType
        if is_plain and (attributes := _attributes_of(name, module)) != _NO_ATTRIBUTES:
            found[name] = attributes, {}
    for setting in libraries.all_settings():
        if value := value_of(setting):
            found.setdefault(setting.module, (_NO_ATTRIBUTES, {}))[1][setting.name] = value
    return found


def _without_minor(settings: Settings) -> Settings:
    found = dict(settings)
    for setting in libraries.all_settings():
        if setting.is_minor and setting.module in found:
            attributes, rows = found[setting.module]
            found[setting.module] = attributes, rows | {setting.name: b""}
    return found


def have_changed(old: Settings, new: Settings) -> bool:
    """Tells whether two readings differ by more than minor ones, and new modules of Python's."""
    old, new = _without_minor(old), _without_minor(new)
    return any(
        name in old or entry[1] or name.partition(".")[0] not in sys.stdlib_module_names
        for name, entry in new.items()
        if old.get(name) != entry
    )


def apply(settings: Settings) -> None:
    """Gives this worker's libraries these settings, now or as they are imported."""
    global _wanted
    _wanted = settings
    for name, entry in settings.items():
        if entry[1] or _applied.get(name) != entry:
            imports.when_imported(name, _hook_for(name))


@functools.cache
def _hook_for(name: str) -> Any:
    return functools.partial(_apply_to, name)


def _apply_to(name: str, module: types.ModuleType) -> None:
    attributes, rows = _applied[name] = _wanted.get(name, (_NO_ATTRIBUTES, {}))
    namespace = vars(module)
    for key, value in marshal.loads(attributes).items():
        value = getattr(sys.modules["builtins"], value[0]) if type(value) is list else value
        own = namespace.get(key, MISSING)
        if (type(own) is not type(value) or own != value) and not _sets_itself(module, key):
            namespace[key] = value
            if key.isupper():  # Anything else is more likely a time or a name that has leaked.
                _note_change(name, key, own, value)
    for setting in libraries.all_settings() if rows else ():
        if (
            setting.module == name
            and setting.name in rows
            and rows[setting.name] != (own := value_of(setting))
        ):
            _note_change(name, setting.name, own, rows[setting.name])
            put(setting, rows[setting.name])
    if name == "warnings":
        large.ignore_own_warnings()
        module.simplefilter("ignore", ResourceWarning)  # A copy's files are never closed.


def _note_change(module: str, name: str, old: Any, new: Any) -> None:
    _changed[module, name] = _changed.get((module, name), (old,))[0], new


def changed(packages: Iterable[str]) -> list[tuple[str, str, Any]]:
    """Returns the settings of these libraries, and of Pillow, that are not as after an import."""
    wanted = {*packages, "PIL"} - {"logging", "sys", "warnings"}
    has_own = (name for name, entry in _wanted.items() if entry[1] or name.startswith("PIL."))
    imports.import_again(name for name in has_own if name.partition(".")[0] in wanted)
    found = ((*place, new) for place, (old, new) in sorted(_changed.items()) if old != new)
    return [entry for entry in found if entry[0].partition(".")[0] in wanted]


def _sets_itself(module: types.ModuleType, name: str) -> bool:
    """Tells whether a module keeps its own state in a global, such as having been set up."""
    members = [m for v in vars(module).values() if type(v) is type for m in vars(v).values()]
    return any(
        name in names_in(function.__code__).stored
        for function in (*vars(module).values(), *members)
        if type(function) is types.FunctionType and function.__globals__ is vars(module)
        if name in function.__code__.co_names
        and dis.opmap["STORE_GLOBAL"] in function.__code__.co_code[::2]
        if not function.__name__.startswith(("set", "enable", "disable", "use"))
    )


def registered(packages: Iterable[str]) -> Iterator[tuple[str, str, Any, Any]]:
    """Yields the script's entries in these libraries' registries: module, dict, key and value."""
    for row in libraries.LIBRARIES.values():
        for module, path in row.registries:
            if module in packages and module in sys.modules:
                entries = _registry(module, path).items()
                yield from ((module, path, k, v) for k, v in entries if _is_added(module, v))


def _is_added(module: str, function: Any) -> bool:
    home = getattr(function, "__module__", None) or ""
    return is_users_function(function) or home.partition(".")[0] != module


def _registry(module: str, path: str) -> dict[Any, Any]:
    return functools.reduce(getattr, path.split("."), __import__(module))  # type: ignore[arg-type]


def register(entries: Iterable[tuple[str, str, Any, Any]]) -> None:
    """Makes in this worker the entries that `registered` has found."""
    for module, path, key, value in entries:
        owner, _, name = path.rpartition(".")
        if owner and name not in vars(holder := _registry(module, owner)):  # It is inherited.
            setattr(holder, name, dict(getattr(holder, name)))
        _registry(module, path)[key] = value
