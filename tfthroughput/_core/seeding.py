"""Reads, sets and seeds random generators of any kind, and the entropy that new ones get."""

import contextlib
import copy
import importlib
import itertools
import marshal
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_intdigest

from tfthroughput._core import twister
from tfthroughput._util.libraries import LIBRARIES
from tfthroughput._util.log import tolerating

SHARED: tuple[Any, ...] = (np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
PCG = np.random.PCG64, np.random.PCG64DXSM  # Any 128 bits are a state of theirs.
_STREAMS = {package: row.stream for package, row in LIBRARIES.items() if row.stream}
SELF_SEEDING = frozenset(_STREAMS)
_library_seeds: dict[str, int] = {}  # What each of those was last seeded with.


def _foreign_kind(value: Any) -> str | None:
    if (name := type(value).__name__) not in ("Generator", "SeedGenerator"):
        return None
    kind = (type(value).__module__ or "").partition(".")[0], name
    if kind == ("torch", "Generator") and value.device.type == "cpu":
        return "torch"
    return "keras" if kind == ("keras", "SeedGenerator") else None


def is_generator(value: Any) -> bool:
    """Whether this is a random generator whose state can be read and set."""
    is_known = isinstance(value, random.Random | np.random.RandomState | np.random.BitGenerator)
    return is_known or _foreign_kind(value) is not None


def is_unseeded(generator: Any) -> bool:
    """Whether this is one of NumPy's that took its seed from the system, which gives 128 bits."""
    source = getattr(generator, "_bit_generator", generator)
    entropy = getattr(getattr(source, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= 1 << 96


def children_of(generator: Any) -> int | None:
    """How many generators one of NumPy's has spawned. That is no part of its `state`."""
    return getattr(getattr(generator, "seed_seq", None), "n_children_spawned", None)


def reduce_carried(generator: Any) -> tuple[Any, ...] | None:
    """How to pickle one of NumPy's that has been through an epoch, to give one `is_unseeded`.

    With NumPy's own pickle, that depends on its version, and on who last reseeded the generator.
    """
    if type(generator) is np.random.Generator:
        return np.random.Generator, (generator.bit_generator,)
    if type(generator) is np.random.RandomState:
        state = random_state(generator)
        return _with_state, (np.random.RandomState, type(generator._bit_generator)(0), state)
    if isinstance(generator, np.random.BitGenerator):
        seeds = getattr(generator, "seed_seq", None) or 0
        return _with_state, (type(generator), seeds, generator.state)
    return None


def _with_state(kind: Any, seed: Any, state: Any) -> Any:
    set_random_state(generator := kind(seed), state)
    return generator


def reduce_foreign(generator: Any) -> tuple[Any, ...] | None:
    """How to pickle a generator of PyTorch's or Keras's."""
    kind = _foreign_kind(generator)
    return (_foreign, (type(generator), random_state(generator))) if kind else None


def _foreign(kind: type, state: Any) -> Any:
    set_random_state(generator := kind(), state)
    return generator


def random_state(generator: Any) -> Any:
    if kind := _foreign_kind(generator):
        return np.array((generator.get_state() if kind == "torch" else generator.state).numpy())
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.state


def quick_state(generator: Any) -> Any:
    """Returns a state for `set_random_state` in this process, sooner than `random_state` does."""
    if type(generator) in PCG:
        return generator.state
    return twister.read(generator) or random_state(generator)


def set_random_state(generator: Any, state: Any) -> None:
    if type(state) is bytes:
        twister.write(generator, state)
    elif (kind := _foreign_kind(generator)) == "torch":
        generator.set_state(sys.modules["torch"].from_numpy(state))
    elif kind == "keras":
        generator.state.assign(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.state = state


def state_digest(state: Any) -> bytes:
    if type(state) is bytes:
        return xxh3_128_digest(state)
    if isinstance(state, dict):
        return xxh3_128_digest(b"".join(map(state_digest, state.values())))
    if isinstance(state, tuple):
        return xxh3_128_digest(marshal.dumps(state, 2))
    return state.tobytes() if isinstance(state, np.ndarray) else repr(state).encode()


def digest_of(generator: Any) -> bytes:
    return state_digest(random_state(generator))


def quick_digest(generator: Any) -> bytes:
    """Like `digest_of`, but only for comparing with its own results."""
    return quick_digest_of(generator, quick_state(generator))


def quick_digest_of(generator: Any, state: Any) -> bytes:
    return repr(state).encode() if type(generator) in PCG else state_digest(state)


def mix(*parts: object) -> int:
    return xxh3_128_intdigest(repr(parts).encode())


def reseed(generator: Any, key: int) -> None:
    if (kind := _foreign_kind(generator)) == "torch":
        generator.manual_seed(key % 2**63)
    elif kind == "keras":
        generator.state.assign([key % 2**31, 0])
    elif isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed([key >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)])
        except TypeError:  # Only the default bit generator can be reseeded this way.
            reseed(generator._bit_generator, key)
    else:
        generator.state = type(generator)(key).state


def seed_all(
    key: int, held: Iterable[Any] = (), libraries: Iterable[str] = (), held_key: int = 0
) -> None:
    """Seeds the shared streams, the `held` ones, and those that `libraries` keep to themselves."""
    for number, generator in enumerate(SHARED):
        reseed(generator, mix(key, number))
    move_on(held, held_key)
    entropy.restart(key)
    seed_libraries(lambda: key, libraries)


def move_on(generators: Iterable[Any], key: object) -> None:
    """Gives generators new draws, which still follow from the seeds that they were given."""
    for generator in generators:
        reseed(generator, mix(digest_of(generator), key))


def import_self_seeding(used: Iterable[str]) -> frozenset[str]:
    """Those of `used` with streams of their own. One imported later would start unseeded."""
    wanted = SELF_SEEDING.intersection(used)
    for name in sorted(wanted):
        with tolerating(f"import {name}", Exception):  # The source will meet the same error.
            importlib.import_module(name)
    return wanted


def seed_libraries(key: Callable[[], int], used: Iterable[str]) -> None:
    """Seeds the streams that these libraries keep to themselves."""
    keras_state = sys.modules.get("keras.src.backend.common.global_state")
    if keras_state and {"keras", "tensorflow"}.intersection(used):
        # Keras then makes a new one when it needs it, seeded from Python's stream.
        keras_state.set_global_attribute("global_seed_generator", None)
    for name in sorted(SELF_SEEDING.intersection(used) & sys.modules.keys()):
        # A process's first call of imgaug's draws from NumPy's stream.
        state = quick_state(SHARED[0]) if name == "imgaug" else None
        seed = _library_seeds[name] = key() % (2**31 - 1)
        _STREAMS[name].seed(sys.modules[name], seed)
        if state:
            set_random_state(SHARED[0], state)


def have_libraries_drawn(used: Iterable[str]) -> bool:
    """Whether any of their streams has moved since `seed_libraries`, which must be called next."""
    with tolerating("try a library's random stream", Exception):
        for stream, name in {_STREAMS[n]: n for n in _library_seeds.keys() & used}.items():
            found = stream.draw(library := sys.modules[name])
            stream.seed(library, _library_seeds[name])
            if found != stream.draw(library):
                return True
        return False
    return True


class _Entropy:
    """Stands in for the system's randomness, so that an unseeded generator is seeded by us."""

    def __init__(self) -> None:
        self.place: tuple[object, int] = (0, 0)

    def restart(self, key: object) -> None:
        self.place = key, 0

    def bits(self, count: int = 128) -> int:
        self.place = self.place[0], self.place[1] + 1
        return mix(self.place) % (1 << count)


entropy = _Entropy()


@contextlib.contextmanager
def borrowed(key: int, own_keys: Iterable[int | None] = ()) -> Iterator[None]:
    """Seeds the shared streams of the user's own process for a moment, and puts them back.

    Args:
        own_keys: For each stream, a key to use in place of `key`, if any.
    """
    states = [random_state(generator) for generator in SHARED]
    for number, (generator, own) in enumerate(itertools.zip_longest(SHARED, own_keys)):
        twin = copy.deepcopy(generator)  # `seed` would mark the stream as seeded for good.
        reseed(twin, mix(key, number) if own is None else own)
        set_random_state(generator, random_state(twin))
    entropy.restart(key)
    try:
        yield
    finally:
        for generator, state in zip(SHARED, states, strict=True):
            set_random_state(generator, state)


def shared_digest(with_entropy: bool = True) -> bytes:
    """Returns where the shared streams stand."""
    place = repr(entropy.place if with_entropy else None).encode()
    return xxh3_128_digest(quick_digest(SHARED[0]) + quick_digest(SHARED[1]) + place)


def control_entropy(on_seed: Callable[[Any], None], on_restore: Callable[[Any], None]) -> None:
    """Routes this process's entropy through `entropy`, and reports what sets a shared stream."""
    np.random.bit_generator.randbits = entropy.bits  # type: ignore[attr-defined]
    seed_instance = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed_instance(self, entropy.bits() if a is None else a, version)

    def seed_numpy(seed: Any = None) -> None:
        SHARED[0].seed(seed)
        on_seed(SHARED[0])

    def seed_python(a: Any = None, version: int = 2) -> None:
        SHARED[1].seed(a, version)
        on_seed(SHARED[1])

    def restore_numpy(state: Any) -> None:
        SHARED[0].set_state(state)
        on_restore(SHARED[0])

    def restore_python(state: Any) -> None:
        SHARED[1].setstate(state)
        on_restore(SHARED[1])

    np.random.set_state, random.setstate = restore_numpy, restore_python
    random.Random.seed = seed  # type: ignore[method-assign]
    np.random.seed, random.seed = seed_numpy, seed_python
