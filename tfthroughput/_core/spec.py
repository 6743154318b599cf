"""The shapes and types that a dataset promises, and the check of each block against them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfthroughput._core.elements import (
    Block,
    field_kinds,
    field_names,
    join,
    leaf_count,
    part_names,
)
from tfthroughput._core.flatten import as_array, tensor_key
from tfthroughput._core.forms import Form, Structure, parts_of
from tfthroughput._core.opaque import Opaque

Shape = tuple[int | None, ...] | None


@dataclass(frozen=True)
class Field:
    """One array. Text has the dtype `object`; a shape of None has any rank."""

    shape: Shape
    dtype: np.dtype

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(size in (None, found) for size, found in zip(self.shape, shape, strict=True))
        )

    def widened(self, leaf: np.ndarray) -> "Field":
        """The narrowest field that also takes the elements of `leaf`."""
        shape = None
        if self.shape is not None and len(self.shape) == leaf.ndim - 1:
            sizes = zip(self.shape, leaf.shape[1:], strict=True)
            shape = tuple(size if size == found else None for size, found in sizes)
        is_text = self.dtype.hasobject or leaf.dtype.hasobject
        return Field(shape, self.dtype if is_text else np.result_type(self.dtype, leaf.dtype))

    def code(self, kind: str = "TensorSpec") -> str:
        dtype = "string" if self.dtype.hasobject else self.dtype.name
        return f"tf.{kind}({self.shape}, tf.{dtype})"


def _is_empty(structure: Structure) -> bool:
    return not field_names(structure, "_")


def tidy(structure: Structure) -> Structure:
    """Turns targets and weights that hold no array into what Keras takes for "none"."""
    if structure[0] != "tuple" or len(structure) > 2:  # A named tuple needs all its fields.
        return structure
    parts = ["none" if _is_empty(part) else part for part in structure[1]]
    while parts and parts[-1] == "none":
        parts.pop()
    return "tuple", tuple(parts)


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _named(structure: Structure, form: Form | None) -> Structure:
    """Returns the structure with the classes of `form`'s named tuples, and no others."""
    if isinstance(structure, str):
        return structure
    parts = tuple(map(_named, structure[1], parts_of(structure, form)))
    if structure[0] != "tuple":
        return structure[0], parts, structure[2]
    is_named = form and form.kind and _is_named_tuple(form.kind.value)
    return (
        ("tuple", parts, form.kind.value) if form and form.kind and is_named else ("tuple", parts)
    )


def _check_containers(structure: Structure, form: Form | None, name: str = "") -> None:
    if isinstance(structure, str):
        return
    if structure[0] == "record":
        kind = form.kind.value.__name__ if form and form.kind else "dataclass"
        raise TypeError(
            f"Batch 0, field `{name or 'inputs'}`: a {kind} cannot be a tensor. Turn it into a "
            "dict or a named tuple, in the source or with `map_fn`."
        )
    parts = zip(structure[1], parts_of(structure, form), part_names(structure, name), strict=True)
    for part in parts:
        _check_containers(*part)


def _check_tensors(block: Block, number: int) -> None:
    for name, leaf in zip(field_names(block.structure), block.leaves, strict=True):
        first = leaf.flat[0] if leaf.dtype.hasobject and leaf.size else None
        is_numeric = leaf.dtype.kind in "fiubc" and leaf.dtype.name not in (
            "float128",
            "complex256",
        )
        if isinstance(first, Opaque) or not (
            is_numeric or leaf.dtype.name in ("object", "bfloat16")
        ):
            kind = first.kind if isinstance(first, Opaque) else f"{leaf.dtype} array"
            hint = (
                "Pad its rows to one length"
                if kind in ("list", "ndarray")
                else "Turn it into numbers"
            )
            raise TypeError(
                f"Batch {number}, field `{name}`: a {kind} like this cannot be a tensor. "
                f"{hint} or leave it out, in the source or with `map_fn`."
            )


@dataclass(frozen=True)
class ElementSpec:
    """The structure, dtypes and shapes of an element, without TensorFlow.

    A sparse matrix has three fields, and its shape in `dense_shapes`.
    """

    structure: Structure
    fields: tuple[Field, ...]
    dense_shapes: tuple[Shape, ...] = ()
    is_given: bool = False

    def tried_on(self, first: Block, is_batched: bool) -> "ElementSpec":
        """This spec, which may describe one sample of a batch. Raises if `first` does not fit."""
        ranks = [None if field.shape is None else len(field.shape) + 2 for field in self.fields]
        is_sample = is_batched and ranks == [leaf.ndim for leaf in first.leaves]
        spec = self.batched() if is_sample else self
        spec.conform(first, 0)
        return spec

    @classmethod
    def infer(cls, blocks: list[Block]) -> "ElementSpec":
        """Leaves open the first axis, and any other that varies among `blocks`."""
        first = blocks[0]
        if not first.leaves:
            raise ValueError(f"The source's first element holds no data: {first.element()!r}")
        _check_containers(first.structure, first.form)
        fields = [Field((None, *a.shape[2:]) if a.ndim > 1 else (), a.dtype) for a in first.leaves]
        for number, block in enumerate(blocks):
            _check_tensors(block, number)
            if tidy(block.structure) == tidy(first.structure):
                fields = [f.widened(leaf) for f, leaf in zip(fields, block.leaves, strict=True)]
        dense = tuple(
            _dense_shape(np.concatenate([block.leaves[index] for block in blocks]))
            for index in _sparse_shape_fields(first.structure)
        )
        return cls(tidy(_named(first.structure, first.form)), tuple(fields), dense)

    def batched(self) -> "ElementSpec":
        """The signature of batches of these samples."""
        return self._reshaped(lambda shape: None if shape is None else (None, *shape))

    def with_batch_size(self, size: int) -> "ElementSpec":
        """Returns this spec with the first axis fixed."""
        return self._reshaped(lambda shape: shape and (size, *shape[1:]))

    def loosened(self) -> "ElementSpec":
        """Returns a spec that takes any sizes, unless the user gave this one."""
        loose = self._reshaped(lambda shape: shape and (None,) * len(shape))
        return self if self.is_given else replace(loose, is_given=True)

    def _reshaped(self, change: Callable[[Shape], Shape]) -> "ElementSpec":
        return replace(self, fields=tuple(Field(change(f.shape), f.dtype) for f in self.fields))

    def code(self) -> str:
        """The `output_signature` that says this."""
        return _code(self.structure, iter(self.fields), iter(self.dense_shapes))

    @functools.cached_property
    def _block_structure(self) -> Structure:
        return tidy(_named(self.structure, None))

    def conform(self, block: Block, number: int) -> Block:
        """Returns `block` with the promised types; `number` is its first element's position."""
        expected = self._block_structure
        if block.structure == expected or tidy(block.structure) == expected:
            return self._cast(block, number)
        singles = enumerate(block.singles(), number)
        return join([self._cast(self._regrouped(one, at), at) for at, one in singles])

    def _regrouped(self, block: Block, number: int) -> Block:
        """Reads an element by the signature: a list may be one array, or several."""
        try:
            element = Block(block.structure, block.leaves, 1).element()
            leaves = [as_array(leaf)[None] for leaf in _leaves(self.structure, element)]
        except (TypeError, ValueError, KeyError):
            raise ValueError(
                f"Batch {number}: expected the fields {field_names(self.structure)}. Received: "
                f"{field_names(block.structure)}. Every batch must have the same structure."
            ) from None
        return Block(self.structure, leaves, 1)

    def _cast(self, block: Block, number: int) -> Block:
        leaves = list(block.leaves)
        for index, (field, leaf) in enumerate(zip(self.fields, leaves, strict=True)):
            if leaf.dtype.hasobject or leaf.dtype != field.dtype:
                _check_tensors(block, number)
            if not field.fits(leaf.shape[1:]):
                problem = f"expected shape {field.shape}. Received: {leaf.shape[1:]}"
                raise self._mismatch(block, number, index, problem, "If this size varies")
            if leaf.dtype != field.dtype:
                leaves[index], lossy_at = _exactly(leaf, field.dtype)
                # Asking for a narrower float is asking for rounding.
                is_asked = self.is_given and leaf.dtype.kind == field.dtype.kind == "f"
                if lossy_at is not None and not is_asked:
                    problem = (
                        f"expected {field.dtype}. Received: {leaf.dtype} values that it cannot hold"
                    )
                    raise self._mismatch(block, number + lossy_at, index, problem, "To keep them")
        return Block(self.structure, leaves, block.count)

    def _mismatch(
        self, block: Block, number: int, index: int, problem: str, lead: str
    ) -> ValueError:
        fields = tuple(f.widened(leaf) for f, leaf in zip(self.fields, block.leaves, strict=True))
        wider = replace(self, fields=fields)
        message = f"Batch {number}, field `{field_names(self.structure)[index]}`: {problem}."
        if wider == self:
            return ValueError(f"{message} A field cannot be both text and numbers.")
        return ValueError(f"{message}\n{lead}, pass output_signature={wider.code()}")


def _exactly(leaf: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, int | None]:
    """`leaf` as `dtype`, and the first element that this changes, if any."""
    if leaf.size and (leaf.dtype.hasobject or dtype.hasobject):
        return leaf, 0
    with np.errstate(all="ignore"):
        cast = leaf.astype(dtype)
        differs = (cast.astype(leaf.dtype) != leaf) & (leaf == leaf) | ((cast < 0) != (leaf < 0))
    rows: Any = np.flatnonzero(differs.reshape(len(leaf), -1).any(axis=1)) if leaf.size else []
    return cast, int(rows[0]) if len(rows) else None


def _sparse_shape_fields(structure: Structure) -> list[int]:
    kinds = field_kinds(structure)
    ends = itertools.accumulate(map(leaf_count, kinds))
    return [end - 1 for end, kind in zip(ends, kinds, strict=True) if kind == "sparse"]


def _dense_shape(shapes: np.ndarray) -> Shape:
    return None, *(int(sizes[0]) if len(set(sizes)) == 1 else None for sizes in shapes.T[1:])


def _leaves(structure: Structure, value: Any) -> Iterator[Any]:
    if structure == "array":
        yield value
    elif structure[0] == "dict":
        if set(value) != set(structure[2]):
            raise KeyError
        for part, key in zip(structure[1], structure[2], strict=True):
            yield from _leaves(part, value[key])
    elif structure[0] == "tuple":
        for part, item in zip(structure[1], value, strict=True):
            yield from _leaves(part, item)
    elif structure != "none" or value is not None:
        raise ValueError


def _code(structure: Structure, fields: Iterator[Field], dense: Iterator[Shape]) -> str:
    if structure == "none":
        return "None"
    if structure == "array":
        return next(fields).code()
    if structure == "sparse":
        _, values, _ = next(fields), next(fields), next(fields)
        return Field(next(dense), values.dtype).code("SparseTensorSpec")
    if isinstance(structure, str):
        values, *splits = itertools.islice(fields, leaf_count(structure))
        shape = (None,) * len(splits) + (values.shape or (None,))
        code = Field(shape, values.dtype).code("RaggedTensorSpec")
        return f"{code[:-1]}, ragged_rank={len(splits)})"
    parts = [_code(part, fields, dense) for part in structure[1]]
    if structure[0] == "dict":
        return (
            "{" + ", ".join(f"{k!r}: {p}" for k, p in zip(structure[2], parts, strict=True)) + "}"
        )
    if len(structure) > 2:
        return f"{structure[2].__name__}({', '.join(parts)})"
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def spec_of(specs: Any) -> ElementSpec:
    """Reads the user's `output_signature`. Anything with a `shape` and a `dtype` is a spec."""
    fields: list[Field] = []
    dense_shapes: list[Shape] = []

    def read(spec: Any) -> Structure:
        if spec is None or type(spec).__name__ == "NoneTensorSpec":
            return "none"
        if isinstance(spec, tuple | list):
            named = [type(spec)] if _is_named_tuple(type(spec)) else []
            return "tuple", tuple(map(read, spec)), *named
        if isinstance(spec, Mapping):
            keys = sorted(spec, key=lambda key: str(tensor_key(key)))
            return "dict", tuple(read(spec[key]) for key in keys), tuple(map(tensor_key, keys))
        kind = type(spec).__name__
        if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
            raise TypeError(
                "`output_signature` must be made of `tf.TensorSpec`s, in tuples and dicts like "
                f"those of a batch. Received: {spec!r}"
            )
        shape = None if getattr(spec.shape, "rank", 0) is None else tuple(spec.shape)
        dtype = np.dtype(getattr(spec.dtype, "as_numpy_dtype", spec.dtype))
        if kind == "RaggedTensorSpec":
            rank, splits = spec.ragged_rank, np.dtype(spec.row_splits_dtype.as_numpy_dtype)
            fields.append(Field(shape and (None, *shape[rank + 1 :]), dtype))
            fields.extend([Field((None,), splits)] * rank)
            return f"ragged {rank}"
        if kind != "SparseTensorSpec":
            fields.append(Field(shape, dtype))
            return "array"
        whole = np.dtype(np.int64)
        axes = None if shape is None else len(shape)
        fields.extend([Field((None, axes), whole), Field((None,), dtype), Field((axes,), whole)])
        dense_shapes.append(shape)
        return "sparse"

    return ElementSpec(tidy(read(specs)), tuple(fields), tuple(dense_shapes), is_given=True)
