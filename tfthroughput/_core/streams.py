"""Gives the cursor and the payload separate random streams.

The cursor draws from the streams as they stand, so every process sees the same shuffles. On the way
into a payload each stream is put aside and reseeded from its own state and the number of the loop
iteration, and on the way out it is put back. An iteration's draws are then the same in any process,
and streams that the source seeded alike stay alike. A shared stream that the source seeds for an
iteration is not reseeded, and the tail goes on with it from where the payload left it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from xxhash import xxh3_128_digest

from tfthroughput._core import twister
from tfthroughput._core.seeding import (
    PCG,
    SHARED,
    entropy,
    mix,
    quick_digest,
    quick_digest_of,
    quick_state,
    reseed,
    set_random_state,
    state_digest,
)

# By `id`, for generators that the source held as a later epoch began: that epoch's key. Payloads
# leave them where they were, so without it each epoch would repeat the last one's draws.
epoch_keys: dict[int, tuple[int]] = {}


def _branch_off(generator: Any, state: Any, *key: object) -> None:
    """Gives a generator draws that follow from its state and the key, as quickly as it can."""
    if type(state) is bytes:
        twister.fill(generator, xxh3_128_digest(state) + repr(key).encode())
    elif type(generator) in PCG:
        place = state["state"] | {"state": mix(*state["state"].values(), *key)}
        generator.state = state | {"state": place, "has_uint32": 0}
    else:
        reseed(generator, mix(state_digest(state), *key))


class RandomStreams:
    """Switches the random generators between the cursor's streams and a payload's."""

    def __init__(self) -> None:
        self.held: list[Any] = []
        self.in_payload = False
        self.has_drawn = False
        self._just_seeded: set[int] = set()
        self._seeded_for_tail: set[int] = set()  # Apart, since workers skip the tail's draws.
        self._seeded_for_iteration: set[int] = set()
        self._aside: list[tuple[Any, Any, bytes]] = []
        self._entropy = entropy.place
        self._paused: dict[int, tuple[Any, Any]] = {}  # By `id`: the cursor's and payload's states.

    def note_seed(self, generator: Any, in_iteration: bool) -> None:
        self._seeded_for_iteration.add(id(generator))
        if not self.in_payload:
            self._just_seeded.add(id(generator))
            if not in_iteration:
                self._seeded_for_tail.add(id(generator))

    def note_restore(self, generator: Any) -> None:
        """A stream that is put back after a seed is where it was for the last payload."""
        if not self.in_payload:
            for seeded in (self._just_seeded, self._seeded_for_tail, self._seeded_for_iteration):
                seeded.discard(id(generator))

    def begin_iteration(self) -> None:
        self.to_cursor()
        self._paused, self._seeded_for_iteration = {}, self._just_seeded.copy()

    def left_for_tail(self) -> dict[int, Any]:
        """Returns the plain state of each shared stream that was seeded for this iteration."""
        self.to_cursor()
        drawn = {n: both[1] for n, both in self._paused.items() if n not in self._just_seeded}
        return {
            number: drawn.get(id(generator)) or quick_state(generator)
            for number, generator in enumerate(SHARED)
            if id(generator) in self._seeded_for_iteration
        }

    def end_iteration(self, left: Mapping[int, Any]) -> None:
        """Takes `left_for_tail` from the process that ran the payload."""
        self.to_cursor()
        self._paused = {id(SHARED[n]): (quick_state(SHARED[n]), state) for n, state in left.items()}
        self._just_seeded.clear()
        self._seeded_for_tail.clear()

    def to_payload(self, key: object, in_iteration: bool, watch: bool) -> None:
        self.in_payload, self._entropy = True, entropy.place
        entropy.restart((self._entropy, key))
        seeded = self._just_seeded if in_iteration else self._seeded_for_tail
        for generator in (*SHARED, *self.held):
            state = quick_state(generator)
            # What follows a call of `seed` gets the very draws that the source asked for.
            if (identity := id(generator)) not in seeded:
                paused = self._paused.get(identity)
                if paused and state_digest(paused[0]) == state_digest(state):
                    set_random_state(generator, paused[1])  # The cursor has not used it meanwhile.
                else:
                    _branch_off(generator, state, key, *epoch_keys.get(identity, ()))
            start = quick_digest(generator) if watch else b""
            self._aside.append((generator, state, start))
        self._seeded_for_tail.clear()
        if in_iteration:
            self._just_seeded.clear()

    def cursor_digests(self, generators: Iterable[Any]) -> list[bytes]:
        """Returns the `quick_digest` of each generator's state outside any payload."""
        aside = {id(one): quick_digest_of(one, state) for one, state, _ in self._aside}
        return [aside.get(id(generator)) or quick_digest(generator) for generator in generators]

    def to_cursor(self) -> None:
        if not self.in_payload:
            return
        self.has_drawn |= entropy.place[1] > 0
        self.in_payload, entropy.place = False, self._entropy
        while self._aside:
            generator, state, start = self._aside.pop()
            self.has_drawn |= bool(start) and start != quick_digest(generator)
            self._paused[id(generator)] = state, quick_state(generator)
            set_random_state(generator, state)
