"""Runs of like elements, stacked into blocks of flat arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfthroughput._core.flatten import Flattener
from tfthroughput._core.forms import LIST, NUMBER, Form, Rule, Structure, batch_form, masks_in
from tfthroughput._core.opaque import size_of
from tfthroughput._core.rebuild import Rebuilder, View
from tfthroughput._core.shared_memory import aligned_copy

_BY_TOLIST = {None, NUMBER, LIST}


@dataclass(slots=True)  # Never changed, but a frozen one takes longer to make.
class Block:
    """`count` elements of one structure and shape; each leaf and extra has them on its first axis.

    `forms` explains the fields. A block that is made without its form gives tuples, dicts and
    arrays, so use `map` to make one block from another.
    """

    structure: Structure
    leaves: list[np.ndarray]
    count: int
    form: Form | None = None
    extras: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, element: object) -> "Block":
        """Returns one element, whose arrays are not copied unless they have gaps."""
        flat = Flattener()
        structure, form = flat.add(element)
        leaves, extras = map(with_first_axis, flat.leaves), map(with_first_axis, flat.extras)
        return cls(structure, [*leaves], 1, form, [*extras])

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.structure, self.leaves, self.count, self.form, self.extras)

    @property
    def arrays(self) -> list[np.ndarray]:
        """The leaves, and then the extras."""
        return [*self.leaves, *self.extras]

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.structure, self.form, *[(a.shape[1:], a.dtype) for a in self.arrays]

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.arrays))

    def with_arrays(self, arrays: list[np.ndarray], count: int) -> "Block":
        """Returns a block of the same types, whose `arrays` are these."""
        split = len(self.leaves)
        return Block(self.structure, arrays[:split], count, self.form, arrays[split:])

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Block":
        """Returns the same elements, with `change` applied to each array."""
        leaves, extras = [*map(change, self.leaves)], self.extras and [*map(change, self.extras)]
        return Block(self.structure, leaves, self.count, self.form, extras)

    def part(self, which: slice) -> "Block":
        count, extras = (
            len(range(self.count)[which]),
            self.extras and [a[which] for a in self.extras],
        )
        return Block(self.structure, [a[which] for a in self.leaves], count, self.form, extras)

    def copy(self) -> "Block":
        return self.map(aligned_copy)

    def singles(self) -> Iterator["Block"]:
        return (self.part(slice(at, at + 1)) for at in range(self.count))

    def batches(self, size: int) -> "Block":
        """Returns these samples in batches of `size`, which must divide their count."""
        samples, count = _as_samples([self])[0], self.count // size
        arrays = [a.reshape(count, size, *a.shape[1:]) for a in samples.arrays]
        return samples.with_arrays(arrays, count)

    def rows(self, which: slice) -> "Block":
        """Returns these rows of each element, which must be a batch."""
        has_copies = len(self.extras) > len(masks_in(self.form))
        block = _as_samples([self])[0] if has_copies else self
        return block.map(lambda array: np.ascontiguousarray(array[:, which]))

    def element(self, index: int = 0, view: View = View.EXACT) -> Any:
        return Rebuilder(self.leaves, self.extras, index, view).value(self.structure, self.form)

    def elements(self) -> Iterator[Any]:
        form, columns = self.form, self.leaves
        if self.structure == "array" and form in (None, NUMBER) and columns[0].dtype != object:
            return iter(columns[0].tolist() if form else columns[0])
        is_flat = columns and self.structure == ("tuple", ("array",) * len(columns))
        if is_flat and not any(column.dtype.hasobject for column in columns):
            if form is None:
                return zip(*columns, strict=True)
            if form.rule is Rule.SEQUENCE and not form.kind and {*form.parts} <= _BY_TOLIST:
                pairs = zip(form.parts, columns, strict=True)
                return zip(*(a.tolist() if part else a for part, a in pairs), strict=True)
        return map(self.element, range(self.count))


def with_first_axis(leaf: np.ndarray) -> np.ndarray:
    """Returns one element's array as a block holds it."""
    return np.ascontiguousarray(leaf[None])


def _received(*fields: Any) -> Block:
    """Pickle keeps an array read-only, although it now lies in memory that is the receiver's."""

    def writable(leaf: np.ndarray) -> np.ndarray:
        if leaf.flags.writeable:
            return leaf
        base: Any = leaf
        while isinstance(base, np.ndarray) and base.base is not None:
            base = base.base
        memory = base.obj if isinstance(base, memoryview) else None
        if isinstance(memory, np.ndarray) and memory.flags.writeable and leaf.flags.c_contiguous:
            return memory.view(leaf.dtype).reshape(leaf.shape)
        return leaf.copy()

    return Block(*fields).map(writable)


def _concatenated(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Keeps the byte order, and a structure's padding, which NumPy would change."""
    dtype = parts[0].dtype
    return np.concatenate(parts, dtype=dtype if all(a.dtype == dtype for a in parts) else None)


def join(blocks: Sequence[Block]) -> Block:
    """Returns blocks of one layout as one."""
    if len(blocks) == 1:
        return blocks[0]
    arrays = list(map(_concatenated, zip(*(block.arrays for block in blocks), strict=True)))
    return blocks[0].with_arrays(arrays, sum(block.count for block in blocks))


def _as_samples(blocks: Sequence[Block]) -> Sequence[Block]:
    """Gives blocks of one structure the form and the masks that their batch will have."""
    forms = list(dict.fromkeys(block.form for block in blocks))
    if forms == [None]:
        return blocks
    form = batch_form(blocks[0].structure, forms)
    masked = masks_in(form)

    def masks_of(block: Block) -> list[np.ndarray]:
        own = masks_in(block.form) if masked else {}
        return [
            block.extras[own[at]] if at in own else np.ma.getmaskarray(block.leaves[at])
            for at in masked
        ]

    return [Block(b.structure, b.leaves, b.count, form, masks_of(b)) for b in blocks]


def batch_of(samples: Sequence[Block]) -> Block:
    """Returns one batch of all these samples, which have one structure and the same shapes."""
    whole = join(_as_samples(samples))
    return whole.with_arrays([array[None] for array in whole.arrays], 1)


def leaf_count(kind: str) -> int:
    """The arrays that make up one field."""
    name, _, rank = kind.partition(" ")
    return 1 + int(rank) if rank else {"none": 0, "array": 1, "sparse": 3}[name]


def field_kinds(structure: Structure) -> list[str]:
    """What each field is, in order: "array", "sparse" and so on."""
    if isinstance(structure, str):
        return [structure]
    return [kind for part in structure[1] for kind in field_kinds(part)]


def is_dense(structure: Structure) -> bool:
    return {"array", "none"}.issuperset(field_kinds(structure))


def part_names(structure: Structure, name: str) -> list[str]:
    """Names the parts of the container called `name`, which is empty for a whole element."""
    keys = range(len(structure[1])) if structure[0] == "tuple" else structure[2]
    if not name and structure[0] == "tuple" and len(keys) <= 3:
        return ["inputs", "targets", "sample_weight"][: len(keys)]
    return [f"{name or 'inputs'}[{key!r}]" for key in keys]


def field_names(structure: Structure, name: str = "") -> list[str]:
    """Names each leaf as Keras users think of it: `inputs[1]`, `targets['mask']`."""
    if isinstance(structure, str):
        return [name or "inputs"] * leaf_count(structure)
    parts = zip(structure[1], part_names(structure, name), strict=True)
    return [leaf for part, label in parts for leaf in field_names(part, label)]
