"""The state that an iteration starts from and leaves, as a worker and the leader both read it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._core.elements import Block
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.emit import Region
from tfthroughput._speculate import audit, caught_errors
from tfthroughput._speculate.runtime import runtime, unlogged
from tfthroughput._state import large
from tfthroughput._state.code_walk import CODE
from tfthroughput._state.item_log import ItemLog, item_digest
from tfthroughput._state.live_walk import LiveWalks
from tfthroughput._state.memo_log import MemoLog
from tfthroughput._state.pickling import view_of
from tfthroughput._state.process import text_of
from tfthroughput._state.scratch import Accesses
from tfthroughput._util import files

STREAMS = "the random state"


def walks_for(rewrite: Rewrite) -> list[LiveWalks]:
    """Returns what keeps the state of each region in view, for one run of a source."""
    shared: Any = {"lasting": rewrite.lasting, "memo_names": rewrite.memos, "opens_watched": False}
    return [LiveWalks(names=r.names, ignored=r.ignored, **shared) for r in rewrite.regions]


class Inspection:
    """One iteration's view of the lasting state. Raises `Uncheckable`."""

    def __init__(
        self,
        walks: LiveWalks,
        region: Region,
        variables: dict[str, Any],
        namespace: dict[str, Any],
        depth: str = "all",
    ) -> None:
        self._walks, self._region, self._namespace = walks, region, namespace
        self._inputs = self._values(region.inputs, variables)
        for name in region.opened & self._inputs.keys():  # To look into an image would decode it.
            self._inputs[name] = files.just_opened(self._inputs[name]) or self._inputs[name]
        self.walk = walks.walk(self._inputs, depth)
        if tracker := runtime.tracker:
            if tracker.track(self.walk.objects):  # All processes must see the classes alike.
                self.walk = walks.walk(self._inputs, depth)
            self._shared = self.walk.shared | _dicts_among(variables)
        self.before = self._digests() if depth == "all" else {}
        self._items = ItemLog()
        self._objects, self._numbers = self.walk.objects, self.walk.numbers  # At the start.

    def _values(self, names: tuple[str, ...], variables: dict[str, Any]) -> dict[str, Any]:
        scopes = (self._namespace, variables)
        return {name: scope[name] for name in names for scope in scopes if name in scope}

    def _digests(self) -> dict[str, Any]:
        # The walk does not read the loop's own statements, which may change the process's state.
        of_process = {label: text_of(slot) for label, slot in runtime.of_process.items()}
        return {**self.walk.digests, **of_process, STREAMS: seeding.shared_digest()}

    def seed(self, number: int) -> None:
        """Readies the streams for running the payload here."""
        runtime.streams.held = self.walk.random_generators
        runtime.seed_libraries(
            lambda: seeding.mix(self.before.get(STREAMS) or seeding.shared_digest(), number),
            self.walk.libraries,
        )

    def begin_payload(self) -> None:
        if runtime.tracker:
            runtime.tracker.begin(self._shared)

    def numbered(self, accesses: Accesses) -> Accesses:
        """With numbers that another process can look up, for the objects' ids."""
        return accesses.renumbered(self._numbers.get)

    def identified(self, accesses: Accesses) -> Accesses:
        return accesses.renumbered(lambda number: id(self._objects[number]))

    def after(self, variables: dict[str, Any]) -> dict[str, bytes]:
        runtime.streams.to_cursor()
        large.distrust_after(self.walk.names)
        cursors = self._values(self._region.cursors, variables)
        self.walk = self._walks.walk(self._inputs | {f"{name} ": v for name, v in cursors.items()})
        return self._digests()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Notes reads of watched containers, and makes a payload's write to a large array fail."""
        self._items.start()
        freezer = large.Freezer()
        self.memo_log = MemoLog(self.walk.memo_dicts, self.walk.random_generators, freezer.add)
        runtime.logged_memo = self.memo_log.logged
        if freezer.add(self.walk.large_arrays) or self.walk.memo_dicts:
            runtime.freeze = freezer
            if self.walk.has_handlers:
                caught_errors.watch()
        try:
            yield
        finally:
            self._items.stop()
            runtime.logged_memo = unlogged
            if runtime.freeze:
                caught_errors.stop()
                runtime.freeze(False)
                runtime.freeze = None

    def reads(self) -> list[tuple[int, Any, bytes]]:
        numbers, found = self._numbers, self._items.reads.values()
        return [(numbers[id(c)], key, digest) for c, key, digest in found if id(c) in numbers]

    def has_same_items(self, reads: list[tuple[int, Any, bytes]]) -> bool:
        objects = self._objects
        return all(item_digest(objects[number], key) == digest for number, key, digest in reads)

    def refer(self, value: Any) -> Any:
        """A reference to `value` if it is, or looks into, lasting state: aliases stay aliases."""
        number = self.walk.numbers.get(id(value))
        if number is not None or type(value) is not np.ndarray or value.dtype.hasobject:
            return number
        root = large.root_array(value)
        for other in self.walk.arrays:
            if large.root_array(other) is root and large.is_dense(root) and value.size:
                place = large.offset_in(other, value), value.strides
                return self.walk.numbers[id(other)], value.shape, value.dtype, *place
        return None

    def refer_past_memos(self) -> Callable[[Any], Any]:
        """Returns `refer` for outputs. A write to a copy of a memo's entry would miss the memo."""
        parts = {id(part): part for part in self.memo_log.parts()}

        def refer(value: Any) -> Any:
            reference = self.refer(value)
            is_array = isinstance(value, np.ndarray)
            if reference is None and id(large.root_array(value) if is_array else value) in parts:
                is_fixed = isinstance(value, CODE) or (is_array and not large.is_writable(value))
                if not is_fixed:
                    raise ValueError("it is also an entry of a memo")
            return reference

        return refer if parts else self.refer

    def resolve(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self.walk.objects[reference]
        number, shape, dtype, offset, strides = reference
        other = self.walk.objects[number]
        root = large.root_array(other)
        return view_of(root, shape, dtype, offset + large.offset_in(root, other), strides)


def iteration_fields(region: Region, variables: dict[str, Any], is_element: bool) -> audit.Fields:
    """Returns what an iteration has computed, for the audit to compare."""
    outputs = {name: variables[name] for name in region.outputs if name in variables}
    is_whole = is_element and region.yielded in outputs
    return audit.fields_of(Block.of(outputs[region.yielded or ""]) if is_whole else outputs)


def _dicts_among(variables: dict[str, Any]) -> set[int]:
    """The dicts that a variable holds, alone or in a short list. The tail may read them."""
    short = [v for v in variables.values() if type(v) in (list, tuple) and len(v) < large.LONG]
    values = [*variables.values(), *(part for parts in short for part in parts)]
    return {id(value) for value in values if issubclass(type(value), dict)}
