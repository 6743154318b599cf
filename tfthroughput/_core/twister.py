"""Reads and writes a Mersenne Twister's state where it lies.

Each iteration puts the random streams aside and back, and NumPy's own methods take 0.1 ms for that.
"""

import ctypes
import functools
import hashlib
import random
import struct
import sys
from typing import Any

import numpy as np

from tfthroughput._util.log import logger

_BYTES = 4 * 625  # The words, and the place among them.
_ALL_USED = struct.pack("i", 624)
_NUMBER = struct.Struct("d")
_SPARE = struct.Struct("id")  # Whether a `RandomState` keeps a normal draw, and that draw.


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _words_of(generator: Any) -> int | None:
    """Returns the address of the words, if this is a plain Mersenne Twister."""
    if type(generator) is random.Random:
        return id(generator) + object.__basicsize__
    source = generator._bit_generator if type(generator) is np.random.RandomState else generator
    return source.ctypes.state_address if type(source) is np.random.MT19937 else None


@functools.cache
def spare_offset() -> int | None:
    """Returns where a `RandomState` keeps its spare draw; None if a layout is not as expected."""
    # `RandomState(1)` would take entropy, of which every process must take the same.
    ours, theirs = random.Random(1), np.random.RandomState(np.random.MT19937(1))
    theirs.normal()
    (*words, place), (_, key, position, *spare) = ours.getstate()[1], theirs.get_state()
    if sys.implementation.name == "cpython" and random.Random.__basicsize__ > _BYTES:
        found = [
            ctypes.string_at(_words_of(generator) or 0, _BYTES) for generator in (ours, theirs)
        ]
        expected = [np.array(all_, "u4").tobytes() for all_ in ([place, *words], [*key, position])]
        offset = ctypes.string_at(id(theirs), type(theirs).__basicsize__).find(_SPARE.pack(*spare))
        if found == expected and offset > 0:
            return offset
    logger.info("Random generators have an unknown layout, and are read the slow way")
    return None


@functools.lru_cache(maxsize=256)
def _views(generator: Any, _source: Any) -> tuple[memoryview, memoryview | None] | None:
    """Returns a generator's words and spare draw. The key keeps their owners alive."""
    if (offset := spare_offset()) is None or (address := _words_of(generator)) is None:
        return None
    has_spare = type(generator) is np.random.RandomState
    spare = _memory(id(generator) + offset, _SPARE.size) if has_spare else None
    return _memory(address, _BYTES), spare


def _views_of(generator: Any) -> tuple[memoryview, memoryview | None] | None:
    if (kind := type(generator)) is np.random.RandomState:
        return _views(generator, generator._bit_generator)  # That can be replaced.
    return _views(generator, None) if kind in (random.Random, np.random.MT19937) else None


def read(generator: Any) -> bytes | None:
    """Returns the whole state; None if this is another kind of generator."""
    if (views := _views_of(generator)) is None:
        return None
    if views[1] is not None:
        return b"".join(views)  # type: ignore[arg-type]
    spare = getattr(generator, "gauss_next", None)
    return bytes(views[0]) if spare is None else bytes(views[0]) + _NUMBER.pack(spare)


def fill(generator: Any, seed: bytes) -> None:
    """Seeds a generator that `read` knows, sooner than its own `seed` does."""
    words = hashlib.shake_128(seed).digest(_BYTES - len(_ALL_USED))
    if type(generator) is random.Random:
        write(generator, _ALL_USED + words)
    else:
        has_spare = type(generator) is np.random.RandomState
        write(generator, words + _ALL_USED + bytes(_SPARE.size * has_spare))


def write(generator: Any, state: bytes) -> None:
    """Sets a generator's state to what `read` gave for it."""
    if (views := _views_of(generator)) is None:
        raise ValueError("A random generator has been given another kind of bit generator.")
    views[0][:], spare = state[:_BYTES], state[_BYTES:]
    if views[1] is not None:
        views[1][:] = spare
    elif type(generator) is random.Random:
        vars(generator)["gauss_next"] = _NUMBER.unpack(spare)[0] if spare else None
