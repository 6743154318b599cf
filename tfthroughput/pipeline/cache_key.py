"""Names a cache file after the code and the values that decide what is in it."""

import dis
import types

from xxhash import xxh3_128_hexdigest

from tfthroughput._rewrite.text import nested_code
from tfthroughput._state import snapshot
from tfthroughput._state.pickling import Uncopyable, refuse_if_live
from tfthroughput._state.source import Source
from tfthroughput._util.usercode import is_own_file
from tfthroughput.options import Options


def _constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        return None
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _code_text(code: types.CodeType) -> str:
    """What the code does, without its file and line numbers."""
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return repr([(step.opname, _constant(step.argval)) for step in steps])


def cache_key(source: Source, options: Options) -> str:
    try:
        walk = snapshot.survey(source)
        for value in walk.objects:
            refuse_if_live(value)
    except Uncopyable as error:
        raise ValueError(
            f"A cache on disk must be able to tell whether the source has changed ({error}). "
            "Pass `cache=True` to cache in memory."
        ) from None
    code = sorted(_code_text(code) for code in walk.codes if not is_own_file(code.co_filename))
    state = sorted(digest for name, digest in walk.digests.items() if name != "<loop>")
    share = (options.share, options.seed) if options.share[1] > 1 else None
    return xxh3_128_hexdigest(repr((code, state, share)).encode(errors="backslashreplace"))
