"""Tells whether a warning or a floating-point error can change what the running code does.

Work that is skipped or replaced gives neither.
"""

import operator
import warnings

import numpy as np

from tfthroughput._util.library_settings import raising_filters

_LENIENT = frozenset({"ignore", "warn"})


def _recorder() -> object:
    """Returns what gets the warnings. Each `catch_warnings(record=True)` has one of its own."""
    return getattr(warnings, "_showwarnmsg_impl", None)


_usual = _recorder()


def begin() -> None:
    """Takes what gets the warnings now to be none of the source's."""
    global _usual
    _usual = _recorder()


def is_recorded() -> bool:
    """Tells whether the code that has run since `begin` is recording its warnings."""
    return _recorder() is not _usual


def _is_lenient() -> bool:
    """Answers the usual case quickly: a script may have dozens of filters."""
    has_filter = "error" in map(operator.itemgetter(0), warnings.filters)
    return not has_filter and _LENIENT.issuperset(np.geterr().values())


def rules() -> tuple[object, ...]:
    """Returns the warning filters and NumPy's error modes, or nothing if none of them raises."""
    return () if _is_lenient() else (raising_filters(warnings), np.geterr())


def may_raise(*kinds: type[Warning]) -> bool:
    """Tells whether a floating-point error, or a warning of one of these kinds, may be raised."""
    if _is_lenient():
        return False
    strict = (entry[2] for entry in warnings.filters if entry[0] == "error")
    has_filter = any(issubclass(kind, category) for category in strict for kind in kinds)
    return has_filter or not _LENIENT.issuperset(np.geterr().values())
