"""The keys under which the results of a site's steps are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from tfthroughput._reuse.chains import Gap
from tfthroughput._reuse.keys import GENERATORS, UNKNOWN, Key, Scope, Unkeyable
from tfthroughput._reuse.program import Program
from tfthroughput._reuse.site import Site
from tfthroughput._reuse.store import Store
from tfthroughput._state.kinds import package_of
from tfthroughput._util import files, strictness
from tfthroughput._util.log import logger

_CONVERSIONS = (int, float, bool, round, min, max, len, abs)


@dataclass
class Context:
    """What the sites of one process share.

    Attributes:
        salt: A digest of the versions and settings that results may depend on.
        draws: Returns a value that changes whenever a shared random generator is used.
        mapped: The files that the training process may write to without a trace.
        own_settings: Returns the library settings that the source itself may change.
    """

    program: Program
    store: Store
    salt: bytes
    draws: Callable[[], object]
    mapped: files.WritableMaps
    own_settings: Callable[[], Mapping[str, str]] = dict

    def surroundings(self) -> bytes:
        """Returns what the source's code has set round the steps. Most often that is nothing."""
        found = (*strictness.rules(), *self.own_settings().items())
        return repr(found).encode() if found else b""


class StepKeys:
    """The key after each step, as far as there is one. `inputs` has each step's own digest."""

    def __init__(self, context: Context, site: Site, scope: Scope, end: int) -> None:
        self.context, self.site, self._scope = context, site, scope
        key, scope = Key(context.program), Scope(dict(scope.variables), scope.namespace)
        digest = context.salt + f"{site.chain.name} {site.first}".encode() + context.surroundings()
        self.at: dict[int, bytes] = {}
        self.inputs: list[bytes] = []
        self.objects = key.objects
        written: list[Any] = []
        for number in range(site.first, end):
            step = site.chain.steps[number]
            try:
                for gap in step.gaps if number > site.first else ():
                    written += _written_by(gap, Key(context.program), scope)
                    scope.variables.update(dict.fromkeys(gap.binds, UNKNOWN))
                inputs = key.read(step.term, scope)
                if any(_overlap(a, b) for a in written for b in (*key.objects, *key.tables)):
                    raise Unkeyable("an input that is written to between two steps")
                self.inputs.append(inputs)
            except Unkeyable as error:
                logger.debug("No key at %s:%d: %s", site.chain.file, step.lines[0], error)
                break
            digest = self.at[number] = xxh3_128_digest(digest + self.inputs[-1])
            scope.variables.update(dict.fromkeys(step.binds, UNKNOWN))

    def still_holds(self, step: int) -> bool:
        """Tells whether a step's inputs and surroundings give the same key now."""
        again = StepKeys(self.context, self.site, self._scope, step + 1)
        return again.at.get(step) == self.at[step]


def _written_by(gap: Gap, key: Key, scope: Scope) -> list[Any]:
    """What a statement between two steps changes. Anything unknown could change their inputs."""
    for term in gap.functions:
        function = key.peek(term, scope)
        is_draw = type(getattr(function, "__self__", None)) in GENERATORS
        if not is_draw and not any(function is known for known in _CONVERSIONS):
            raise Unkeyable("a call between two steps")
    written = key.peek(gap.written, scope) if gap.written else 0
    if isinstance(written, int | float | np.number):
        return []
    if type(written) not in (list, np.ndarray):
        raise Unkeyable("a write between two steps")
    return [written]


def _overlap(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.may_share_memory(one, other)
    is_opaque = package_of(other) in ("pandas", "PIL")  # These may look into an array.
    return one is other or (is_opaque and isinstance(one, np.ndarray))
