"""Names a cache file after the code and the values that decide what is in it."""

import dis
import os
import types
from typing import Any

from xxhash import xxh3_128_hexdigest

from tfthroughput._data.options import Options
from tfthroughput._state import snapshot
from tfthroughput._state.pickling import Uncopyable, refuse_if_live
from tfthroughput._state.source import Source
from tfthroughput._util.syntax import nested_code
from tfthroughput._util.usercode import is_library, is_own_file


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


def _named(*parts: object) -> str:
    return xxh3_128_hexdigest(repr(parts).encode(errors="backslashreplace"))


def cache_keys(source: Source, options: Options) -> tuple[str, str]:
    """Returns the name of the source's cache, and the name that the first release gave it."""
    try:
        # These options decide the names of files that exist already.
        walk = snapshot.survey(
            source, finds_tables=False, follows_overridden=True, reads_environment=False
        )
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
    is_read = not walk.names.isdisjoint(("environ", "getenv"))
    variables = [(name, os.environ[name]) for name in sorted(walk.strings) if name in os.environ]
    key = _named(code, list(filter(None, callables)), state, share, *(variables if is_read else ()))
    return key, _named(code, sorted(state.values()), share)
