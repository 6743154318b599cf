"""Names a cache file after the code and the values that decide what is in it."""

import collections
import dis
import types
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_hexdigest

from tfthroughput._data.options import Options
from tfthroughput._rewrite.text import nested_code
from tfthroughput._state import snapshot
from tfthroughput._state.pickling import Uncopyable, refuse_if_live
from tfthroughput._state.source import Source
from tfthroughput._state.walk import Walk
from tfthroughput._util.usercode import is_library, is_own_file


@dataclass(frozen=True)
class CacheKeys:
    """The names under which a source's cache may be found.

    Attributes:
        key: The name for new files.
        unordered: The name that the first release gave. It is the same for two sources whose
            values or functions are only swapped.
        is_ambiguous: Whether this source has two that could be swapped.
    """

    key: str
    unordered: str
    is_ambiguous: bool


def _constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        return None
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _code_text(code: types.CodeType) -> str:
    """What the code does, without its file and line numbers."""
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return repr([(step.opname, _constant(step.argval)) for step in steps])


def _callable_text(value: Any) -> object:
    """What tells a function or class from any other. The fingerprints show only its type."""
    if isinstance(value, types.FunctionType) and not is_library(value.__module__):
        parts = list(nested_code(value.__code__))
        keywords = [c for part in parts for c in part.co_consts if isinstance(c, tuple)]
        return _code_text(value.__code__), keywords
    if isinstance(value, types.ModuleType) or not callable(value):
        return None
    module = getattr(value, "__module__", None)
    return is_library(module) and module, getattr(value, "__name__", None)


def _is_ambiguous(source: Source, walk: Walk) -> bool:
    values = [*source.roots.values(), *(slot.get() for slot in walk.slots.values())]
    values += [part for root in source.roots.values() for part in _attributes(root)]
    kinds = collections.Counter(
        "callable" if callable(value) else type(value)
        for value in {id(value): value for value in values}.values()
        if not isinstance(value, types.ModuleType) and value is not source.roots.get("")
    )
    return max(kinds.values(), default=0) > 1


def _attributes(value: Any) -> list[Any]:
    is_instance = not isinstance(value, type | types.ModuleType)
    return list(getattr(value, "__dict__", {}).values()) if is_instance else []


def _named(*parts: object) -> str:
    return xxh3_128_hexdigest(repr(parts).encode(errors="backslashreplace"))


def cache_keys(source: Source, options: Options) -> CacheKeys:
    try:
        # These options decide the names of files that exist already.
        walk = snapshot.survey(source, finds_tables=False, follows_overridden=True)
        for value in walk.objects:
            refuse_if_live(value)
    except Uncopyable as error:
        raise ValueError(
            f"A cache on disk must be able to tell whether the source has changed ({error}). "
            "Pass `cache=True` to cache in memory."
        ) from None
    code = sorted(_code_text(code) for code in walk.codes if not is_own_file(code.co_filename))
    state = {name: digest for name, digest in walk.digests.items() if name != "<loop>"}
    share = (options.share, options.seed) if options.share[1] > 1 else None
    callables = [_callable_text(v) for v in walk.objects if v is not source.loop]
    return CacheKeys(
        key=_named(code, list(filter(None, callables)), state, share),
        unordered=_named(code, sorted(state.values()), share),
        is_ambiguous=_is_ambiguous(source, walk),
    )
