"""Elements as flat lists of arrays, and runs of like elements stacked into blocks."""

import enum
import importlib.util
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from tfthroughput._core.shared_memory import aligned_copy
from tfthroughput._util.log import logger, tolerating

# "array"; "none"; "sparse" (indices, values, shape); "ragged N" (values, and N row splits);
# ("tuple", parts); or ("dict", parts, keys).
Structure = Any
MOST_DEPTH = 64
_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


@dataclass(frozen=True)
class Opaque:
    """A field that cannot be a tensor. `map_fn` gets it back; anything later refuses it."""

    kind: str
    data: bytes | None

    @classmethod
    def of(cls, value: object) -> "Opaque":
        try:
            return cls(type(value).__name__, cloudpickle.dumps(value))
        except Exception:  # Pickling runs the user's code.
            logger.debug("Could not pickle a field", exc_info=True)
            return cls(type(value).__name__, None)


@dataclass(frozen=True)
class Block:
    """`count` elements of one structure and shape; each leaf has them along its first axis."""

    structure: Structure
    leaves: list[np.ndarray]
    count: int

    @classmethod
    def of(cls, element: object) -> "Block":
        """One element, whose arrays are not copied unless they have gaps."""
        leaves: list[np.ndarray] = []
        structure = flatten(element, leaves)
        return cls(structure, [np.ascontiguousarray(leaf[None]) for leaf in leaves], 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.structure, self.leaves, self.count)

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.structure, *((leaf.shape[1:], leaf.dtype) for leaf in self.leaves)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    def part(self, which: slice) -> "Block":
        count = len(range(self.count)[which])
        return Block(self.structure, [leaf[which] for leaf in self.leaves], count)

    def copy(self) -> "Block":
        return Block(self.structure, [aligned_copy(leaf) for leaf in self.leaves], self.count)

    def singles(self) -> Iterator["Block"]:
        return (self.part(slice(at, at + 1)) for at in range(self.count))

    def element(self, index: int = 0) -> Any:
        return rebuild(self.structure, (leaf[index] for leaf in self.leaves))

    def elements(self) -> Iterator[Any]:
        if not any(leaf.dtype.hasobject for leaf in self.leaves):
            if self.structure == "array":
                return iter(self.leaves[0])
            if self.leaves and self.structure == ("tuple", ("array",) * len(self.leaves)):
                return zip(*self.leaves, strict=True)
        return map(self.element, range(self.count))


def _received(structure: Structure, leaves: list[np.ndarray], count: int) -> Block:
    """Pickle keeps an array read-only, although it now lies in memory that is the receiver's."""

    def writable(leaf: np.ndarray) -> np.ndarray:
        base: Any = leaf
        while isinstance(base, np.ndarray) and base.base is not None:
            base = base.base
        memory = base.obj if isinstance(base, memoryview) else None
        if isinstance(memory, np.ndarray) and memory.flags.writeable and leaf.flags.c_contiguous:
            return memory.view(leaf.dtype).reshape(leaf.shape)
        return leaf.copy()

    return Block(structure, [a if a.flags.writeable else writable(a) for a in leaves], count)


def join(blocks: Sequence[Block]) -> Block:
    """Blocks of one layout, as one."""
    if len(blocks) == 1:
        return blocks[0]
    leaves = [np.concatenate(parts) for parts in zip(*(b.leaves for b in blocks), strict=True)]
    return Block(blocks[0].structure, leaves, sum(block.count for block in blocks))


def _deeper(depth: int) -> int:
    if depth >= MOST_DEPTH:
        raise ValueError(
            f"An element may be nested at most {MOST_DEPTH} deep. Received: one that is deeper, or "
            "that contains itself. Yield arrays, in a tuple or a dict."
        )
    return depth + 1


def _is_plain_list(value: Any, depth: int) -> bool:
    return all(
        isinstance(item, _SCALARS)
        or (isinstance(item, list | tuple) and _is_plain_list(item, _deeper(depth)))
        for item in value
    )


def _key(key: Any) -> Any:
    if isinstance(key, enum.Enum):
        return key.value if isinstance(key.value, str) else key.name
    return key.item() if isinstance(key, np.generic) else key


def flatten(value: Any, leaves: list[np.ndarray], depth: int = 0) -> Structure:
    """Adds the arrays of `value` to `leaves`. A list of numbers is an array; any other, a tuple."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        leaves.append(value)
        return "array"
    if isinstance(value, tuple) or (
        isinstance(value, list) and not (depth and value and _is_plain_list(value, depth))
    ):
        return "tuple", tuple([flatten(part, leaves, _deeper(depth)) for part in value])
    if value is None:
        return "none"
    if isinstance(value, Mapping):
        items = sorted(((_key(key), part) for key, part in value.items()), key=lambda i: str(i[0]))
        return (
            "dict",
            tuple([flatten(part, leaves, _deeper(depth)) for _, part in items]),
            tuple(k for k, _ in items),
        )
    if hasattr(value, "nested_row_splits"):
        leaves += map(as_array, (value.flat_values, *value.nested_row_splits))
        return f"ragged {value.ragged_rank}"
    if type(value).__name__ == "SparseTensor" and hasattr(value, "dense_shape"):
        leaves += map(as_array, (value.indices, value.values, value.dense_shape))
        return "sparse"
    if hasattr(value, "tocoo"):
        matrix = value.tocsr().tocoo()
        order = np.lexsort((matrix.col, matrix.row))
        indices = np.stack([matrix.row, matrix.col], axis=1).astype(np.int64)
        leaves += [indices[order], matrix.data[order], np.array(matrix.shape, np.int64)]
        return "sparse"
    leaves.append(as_array(value))
    return "array"


def as_array(value: Any) -> np.ndarray:
    """Numbers as they are, text as an array of objects, and anything else as an `Opaque`."""
    with tolerating("make an array of a field", ValueError, TypeError, RuntimeError):
        array = np.asarray(value)
        if array.dtype.kind in "US":
            array = array.astype(object) if hasattr(value, "dtype") else np.array(value, object)
        if array.dtype != object or all(isinstance(item, str | bytes) for item in array.flat):
            return array
        array = np.array(array.tolist())  # Numbers that were held as objects.
        if array.dtype.kind in "fiubc":
            return array
    return np.array(Opaque.of(value), object)


def _sparse(indices: np.ndarray, values: np.ndarray, shape: np.ndarray) -> Any:
    if len(shape) != 2 or values.dtype.hasobject or not importlib.util.find_spec("scipy"):
        return importlib.import_module("tensorflow").SparseTensor(indices, values, shape)
    from scipy.sparse import csr_matrix

    return csr_matrix((values, tuple(indices.T)), shape=tuple(shape))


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


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure == "none":
        return None
    if structure == "array":
        leaf = next(leaves)
        return pickle.loads(leaf.data) if isinstance(leaf, Opaque) and leaf.data else leaf
    if structure == "sparse":
        return _sparse(next(leaves), next(leaves), next(leaves))
    if isinstance(structure, str):  # Only a source that uses TensorFlow gives these.
        values, *splits = itertools.islice(leaves, leaf_count(structure))
        ragged = importlib.import_module("tensorflow").RaggedTensor
        return ragged.from_nested_row_splits(values, splits)
    parts = [rebuild(part, leaves) for part in structure[1]]
    return tuple(parts) if structure[0] == "tuple" else dict(zip(structure[2], parts, strict=True))


def field_names(structure: Structure, name: str = "") -> list[str]:
    """A name for each leaf, as Keras users think of them: `inputs[1]`, `targets['mask']`."""
    if isinstance(structure, str):
        return [name or "inputs"] * leaf_count(structure)
    keys = structure[2] if structure[0] == "dict" else range(len(structure[1]))
    labels = [f"{name or 'inputs'}[{key!r}]" for key in keys]
    if not name and structure[0] == "tuple" and len(keys) <= 3:
        labels = ["inputs", "targets", "sample_weight"]
    return [
        n
        for part, label in zip(structure[1], labels, strict=False)
        for n in field_names(part, label)
    ]
