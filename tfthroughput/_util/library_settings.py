"""Gets and sets the settings in `libraries` that take more than one call. Each gets its module."""

import functools
import importlib
import itertools
import sys
from typing import Any

_CSV_OPTIONS = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace"
YAML_LOADERS = ("SafeLoader", "FullLoader", "Loader", "UnsafeLoader")
_LOCALE_CATEGORIES = ("LC_COLLATE", "LC_CTYPE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")


def csv_dialects(csv: Any) -> dict[str, dict[str, Any]]:
    names = (*_CSV_OPTIONS.split(), "strict")
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {name: {n: getattr(dialect, n) for n in names} for name, dialect in dialects.items()}


def register_csv_dialects(csv: Any, dialects: dict[str, dict[str, Any]]) -> None:
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


def decimal_context(decimal: Any) -> Any:
    """Returns the context without its flags, which arithmetic sets."""
    context = decimal.getcontext().copy()
    context.clear_flags()
    return context


def set_decimal_context(decimal: Any, context: Any) -> None:
    """Changes the present context, which the script may hold."""
    for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps"):
        setattr(decimal.getcontext(), name, getattr(context, name))


def locale_names(locale: Any) -> dict[str, str]:
    return {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}


def set_locale_names(locale: Any, names: dict[str, str]) -> None:
    for category, name in names.items():
        locale.setlocale(getattr(locale, category), name)


def log_levels(logging: Any) -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return dict(sorted((one.name, one.level) for one in loggers if getattr(one, "level", 0)))


def set_log_levels(logging: Any, levels: dict[str, int]) -> None:
    for name in log_levels(logging) | levels:
        logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))


def logs_warnings(logging: Any) -> bool:
    return bool(sys.modules["warnings"].showwarning.__module__ == logging.__name__)


def log_warnings(logging: Any, is_on: bool) -> None:
    logging.captureWarnings(is_on)


def latest_mime_types(mimetypes: Any) -> dict[str, str]:
    """Returns the types that were added last. The thousands before them are the system's."""
    return dict(itertools.islice(reversed(mimetypes.types_map.items()), 32))


def add_mime_types(mimetypes: Any, types: dict[str, str]) -> None:
    for suffix, kind in reversed(types.items()):
        if mimetypes.types_map.get(suffix) != kind:
            mimetypes.add_type(kind, suffix)


def set_error_modes(numpy: Any, modes: dict[str, str]) -> None:
    """An error that goes to a handler warns instead, if that handler could not be sent."""
    lost = ("call", "log") if numpy.geterrcall() is None else ()
    numpy.seterr(**{kind: "warn" if how in lost else how for kind, how in modes.items()})


def yaml_resolvers(yaml: Any) -> dict[str, Any]:
    own = (
        (name, vars(getattr(yaml, name)).get("yaml_implicit_resolvers")) for name in YAML_LOADERS
    )
    return {name: resolvers for name, resolvers in own if resolvers}


def set_resolvers(yaml: Any, resolvers: dict[str, Any]) -> None:
    for name, table in resolvers.items():
        getattr(yaml, name).yaml_implicit_resolvers = table


def allow_recursion(sys_module: Any, depth: int) -> None:
    """Raises the limit, and never lowers it: a worker has frames of its own below the source's."""
    sys_module.setrecursionlimit(max(depth, sys_module.getrecursionlimit()))


def named_filters(warnings: Any, count: int | None = None) -> list[tuple[Any, ...]]:
    """Returns the warning filters, or the first of them, with each category by its name."""
    return [
        (action, _pattern(message), (kind.__module__, kind.__qualname__), _pattern(module), line)
        for action, message, kind, module, line in warnings.filters[:count]
    ]


def raising_filters(warnings: Any) -> list[tuple[Any, ...]]:
    """Returns those up to the last that raises."""
    last = max((n for n, entry in enumerate(warnings.filters) if entry[0] == "error"), default=-1)
    return named_filters(warnings, last + 1)


def _pattern(expression: Any) -> str:
    return getattr(expression, "pattern", expression) or ""


class _ByName(type):
    """The class of a warning category that stands for another, which need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == name for base in other.__mro__)


@functools.cache
def _category(module: str, name: str) -> type:
    return _ByName(name, (Warning,), {"__module__": module})


def set_filters(warnings: Any, filters: list[tuple[Any, ...]]) -> None:
    """Puts these filters first, in place of those that it was given before."""
    warnings.filters[:] = [entry for entry in warnings.filters if type(entry[2]) is not _ByName]
    for action, message, category, module, line in reversed(filters):
        warnings.filterwarnings(action, message, _category(*category), module, line)


def hdf5_plugins(h5py: Any) -> list[str]:
    """Returns the loaded packages that give HDF5 more kinds of compression."""
    return [name for name in ("hdf5plugin", "bitshuffle.h5") if name in sys.modules]


def import_all(library: Any, modules: list[str]) -> None:
    for name in modules:
        importlib.import_module(name)


def plot_style(matplotlib: Any) -> dict[str, Any]:
    """Returns the `rcParams` that have been changed, but for those about windows."""
    now, original = (dict(dict.items(p)) for p in (matplotlib.rcParams, matplotlib.rcParamsOrig))
    names = (name for name in now if not name.startswith(("backend", "interactive")))
    return {name: now[name] for name in names if now[name] != original[name]}


def set_plot_style(matplotlib: Any, style: dict[str, Any]) -> None:
    originals = {name: matplotlib.rcParamsOrig[name] for name in plot_style(matplotlib)}
    matplotlib.rcParams.update(originals | style)


def pandas_options(pandas: Any) -> dict[str, Any]:
    """Returns the options that bear on values or text. `get_option` warns of deprecated ones."""
    groups = vars(pandas.options)["d"]
    chosen = ((name, groups.get(name, {})) for name in ("compute", "display", "future", "mode"))
    options = {f"{name}.{key}": value for name, group in chosen for key, value in group.items()}
    del options["display.float_format"]  # It is sent by itself, since it may not pickle.
    return {name: value for name, value in options.items() if not isinstance(value, dict)}


def set_options(pandas: Any, options: dict[str, Any]) -> None:
    for name, value in options.items() - pandas_options(pandas).items():
        pandas.set_option(name, value)


def image_plugins(image: Any) -> dict[str, Any]:
    """Returns the formats that other packages have taught Pillow to open."""
    return {name: pair for name, pair in image.OPEN.items() if pair[0].__module__[:4] != "PIL."}


def add_plugins(image: Any, plugins: dict[str, Any]) -> None:
    for name, (factory, accept) in plugins.items():
        image.register_open(name, factory, accept)
