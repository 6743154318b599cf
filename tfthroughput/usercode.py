"""Tells the user's code from libraries, so that messages name a line the user can edit."""

import functools
import os
import site
import sysconfig
from types import FrameType

_OURS = os.path.dirname(os.path.abspath(__file__)) + os.sep
# The demo's generator stands in for a user's script.
_EXAMPLES = os.path.join(_OURS, "demo") + os.sep


@functools.cache
def _library_roots() -> tuple[str, ...]:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    roots += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.realpath(root) + os.sep for root in roots)


def is_own_file(path: str) -> bool:
    """Whether `path` is part of this package's machinery."""
    return path.startswith(_OURS) and not path.startswith(_EXAMPLES)


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether `path` is neither the standard library, an installed package nor this one."""
    if path.startswith(_OURS):
        return path.startswith(_EXAMPLES)
    if path.startswith("<frozen") or "__autograph_generated_file" in path:
        return False
    if "site-packages" in path or "dist-packages" in path:
        return False
    return path.startswith("<") or not os.path.realpath(path).startswith(_library_roots())


def user_line(frame: FrameType | None) -> tuple[str, int] | None:
    """The file and line of the innermost frame that runs the user's code."""
    while frame is not None:
        if is_user_file(frame.f_code.co_filename) and frame.f_lineno:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
