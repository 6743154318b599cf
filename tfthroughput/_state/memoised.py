"""Keeps the memo of a script's `functools.lru_cache` in a worker from one epoch to the next.

Each epoch loads a new copy of the script's functions. The memo stays, for as long as all that its
function can reach is unchanged, and calls the newest copy when it misses.
"""

import functools
import itertools
import weakref
from typing import Any

from tfthroughput._state.walk import Walk

_numbers: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_counter = itertools.count()
_kept: dict[int, tuple[Any, Any]] = {}  # In a worker: each memo, and what it is valid for.


def reduce(memoised: Any, walk: Walk | None) -> tuple[Any, ...]:
    function, version = memoised.__wrapped__, None
    # A method's memo is keyed on its object, which is a new one in each epoch.
    is_method = getattr(getattr(function, "__code__", None), "co_varnames", ())[:1] == ("self",)
    if walk and "cache_clear" not in walk.names and not is_method:
        reach = Walk({"": function}, depth="sample", reads_random=False)
        version = reach.digest, hash(frozenset(reach.codes))
    arguments = _numbers.setdefault(memoised, next(_counter)), version, memoised.cache_parameters()
    return _memo, arguments, {"function": function}, None, None, _fill


def _memo(number: int, version: Any, parameters: dict[str, Any]) -> Any:
    if version is not None and number in _kept and _kept[number][1] == version:
        return _kept[number][0]

    @functools.lru_cache(**parameters)
    def memo(*args: Any, **kwargs: Any) -> Any:
        return memo.__wrapped__(*args, **kwargs)

    _kept[number] = memo, version
    return memo


def _fill(memo: Any, state: dict[str, Any]) -> None:
    functools.update_wrapper(memo, state["function"])
