"""Stand-ins for librosa's `mel` and `get_window`, with which each spectrogram builds its tables."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tfthroughput._kernels.kernel import StandIn, replace_function


def install(module: ModuleType) -> None:
    replace_function(module, "mel", remembering, compiles=False)
    replace_function(module, "get_window", remembering, compiles=False)


def remembering(build: Callable[..., np.ndarray]) -> StandIn:
    """Returns a function that gives copies of the last few tables that `build` has made."""
    table = functools.lru_cache(maxsize=8, typed=True)(build)

    def copy(*args: Any, **options: Any) -> np.ndarray | None:
        plain = int | float | str | type | np.number | np.dtype | None
        is_plain = all(isinstance(value, plain) for value in (*args, *options.values()))
        return table(*args, **options).copy() if is_plain else None

    return copy
