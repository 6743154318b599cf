"""Tells whether a warning or a floating-point error can change what the running code does.

Work that is skipped or replaced gives neither.
"""

import warnings

import numpy as np

from tfthroughput._util.library_settings import raising_filters

_LENIENT = frozenset({"ignore", "warn"})


def recorder() -> object:
    """Returns what gets the warnings. Each `catch_warnings(record=True)` has one of its own."""
    return getattr(warnings, "_showwarnmsg_impl", None)


def rules() -> tuple[object, ...]:
    """Returns the warning filters and NumPy's error modes, or nothing if none of them raises."""
    filters, modes = raising_filters(warnings), np.geterr()
    return (filters, modes) if filters or not _LENIENT.issuperset(modes.values()) else ()


def may_raise(*kinds: type[Warning]) -> bool:
    """Tells whether a floating-point error, or a warning of one of these kinds, may be raised."""
    strict = (entry[2] for entry in warnings.filters if entry[0] == "error")
    has_filter = any(issubclass(kind, category) for category in strict for kind in kinds)
    return has_filter or not _LENIENT.issuperset(np.geterr().values())
