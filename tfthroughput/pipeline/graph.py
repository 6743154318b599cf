"""The `tf.data` graph on top of a feed.

    one token per iteration -> pull blocks -> prefetch -> end or error -> shapes -> unbatch

The end of a pass is noticed behind the prefetch buffer, so that reading ahead never counts as
finishing. A pull that has nothing returns within a moment, so TensorFlow can always cancel it.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.from_generator_op import _GeneratorDataset

from tfthroughput.pipeline import bridge
from tfthroughput.pipeline.elements import Structure
from tfthroughput.pipeline.feed import Feed
from tfthroughput.pipeline.signature import Field, Shape, Signature, tidy
from tfthroughput.workers.parcels import aligned_copy

_STACKED_BYTES = 160 << 10  # Smaller elements cross into TensorFlow many at a time.
_plain = tf.autograph.experimental.do_not_convert


def signature_of(specs: Any) -> Signature:
    """Reads the user's `output_signature`."""
    fields: list[Field] = []
    dense_shapes: list[Shape] = []

    def read(spec: Any) -> Structure:
        if spec is None:
            return "none"
        if isinstance(spec, tuple | list):
            return "tuple", tuple(map(read, spec))
        if isinstance(spec, Mapping):
            keys = tuple(sorted(spec, key=str))
            return "dict", tuple(read(spec[key]) for key in keys), keys
        if not isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec):
            raise TypeError(
                "`output_signature` must be made of `tf.TensorSpec`s, in tuples and dicts like "
                f"those of a batch. Received: {spec!r}"
            )
        shape = None if spec.shape.rank is None else tuple(spec.shape)
        dtype = np.dtype(spec.dtype.as_numpy_dtype)
        if isinstance(spec, tf.TensorSpec):
            fields.append(Field(shape, dtype))
            return "array"
        whole = np.dtype(np.int64)
        fields.extend([Field((None, 2), whole), Field((None,), dtype), Field((2,), whole)])
        dense_shapes.append(shape)
        return "sparse"

    return Signature(tidy(read(specs)), tuple(fields), tuple(dense_shapes), is_given=True)


def _nested(structure: Structure, tensors: Iterator[Any], dense_shapes: Iterator[Shape]) -> Any:
    if structure == "none":
        return None
    if structure == "array":
        return next(tensors)
    if structure == "sparse":
        sparse = tf.SparseTensor(next(tensors), next(tensors), next(tensors))
        sparse.set_shape(next(dense_shapes))
        return sparse
    parts = [_nested(part, tensors, dense_shapes) for part in structure[1]]
    return tuple(parts) if structure[0] == "tuple" else dict(zip(structure[2], parts, strict=True))


def _anchor(number: int) -> Any:
    """A tensor that releases the outlet when the last dataset or iterator holding it is gone."""
    array = aligned_copy(np.array([number], np.int64))
    weakref.finalize(array, bridge.release, number).atexit = False
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _begun(anchor: Any) -> Any:
    return tf.ensure_shape(tf.numpy_function(bridge.begin, [tf.reduce_sum(anchor)], tf.int64), ())


def _dropped(token: Any) -> Any:
    return tf.numpy_function(bridge.end, [token], tf.int64)


def build(feed: Feed, signature: Signature) -> tf.data.Dataset:
    is_small = all(b.nbytes <= _STACKED_BYTES * b.count for b in feed.first_blocks)
    is_ranked = all(field.shape is not None for field in signature.fields)
    has_gaps = "'none'" in repr(signature.structure)  # `unbatch` cannot take None.
    is_stacked = is_small and is_ranked and not signature.dense_shapes and not has_gaps
    outlet = bridge.Outlet(feed, signature, is_stacked)
    length, pull = outlet.length, functools.partial(bridge.pull, blanks=outlet.blanks)
    dtypes = [tf.string if f.dtype.hasobject else tf.as_dtype(f.dtype) for f in signature.fields]

    def pulled(token: Any) -> Any:
        flag, *leaves = tf.numpy_function(pull, [token], [tf.int64, *dtypes])
        flag.set_shape(())
        return token, flag, *leaves

    def goes_on(token: Any, flag: Any, *_: Any) -> Any:
        def settled() -> Any:
            return tf.ensure_shape(tf.numpy_function(bridge.settle, [token, flag], tf.bool), ())

        return tf.cond(flag >= bridge.MARKED, settled, lambda: True)

    def is_data(token: Any, flag: Any, *_: Any) -> Any:
        return flag != bridge.NOTHING_YET

    def shaped(token: Any, flag: Any, *leaves: Any) -> Any:
        for leaf, field in zip(leaves, signature.fields, strict=True):
            leaf.set_shape((None, *(field.shape or ())) if is_stacked else field.shape)
        return _nested(signature.structure, iter(leaves), iter(signature.dense_shapes))

    with tf.device("CPU"):
        anchor = _anchor(outlet.number)
    # This is what `from_generator` is built on. Going through that would double the time between
    # passes, and the time of each pull.
    specs = [tf.TensorSpec((), tf.int64)] * 2 + [tf.TensorSpec(None, dtype) for dtype in dtypes]
    dataset = _GeneratorDataset(anchor, *map(_plain, (_begun, pulled, _dropped)), tuple(specs))
    if feed.options.prefetch:
        dataset = dataset.prefetch(feed.options.prefetch)
    dataset = dataset.take_while(_plain(goes_on)).filter(_plain(is_data)).map(_plain(shaped))
    if is_stacked:
        dataset = dataset.unbatch()
    if length is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.autotune.enabled = False
    policy = tf.data.experimental.AutoShardPolicy
    is_shared = feed.options.share[1] > 1
    options.experimental_distribute.auto_shard_policy = policy.OFF if is_shared else policy.DATA
    return _Converted(dataset.with_options(options))


class _Converted(tf.data.Dataset):
    """A dataset whose iterators raise the source's own exceptions."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._input_dataset = dataset
        super().__init__(dataset._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._input_dataset]

    @property
    def element_spec(self) -> Any:
        return self._input_dataset.element_spec

    def __iter__(self) -> Any:
        iterator = super().__iter__()
        iterator.__class__ = _unwrapping(iterator.__class__)
        return iterator


def _unwrapped(method: Any) -> Any:
    def call(self: Any) -> Any:
        try:
            return method(self)
        except tf.errors.OpError as wrapped:
            marks = [mark for mark in bridge.errors if mark in wrapped.message]
            if not marks:
                raise
        raise bridge.errors.pop(marks[0])

    return _plain(call)


@functools.cache
def _unwrapping(kind: type) -> type:
    names = ("__next__", "get_next", "get_next_as_optional")
    return type(kind.__name__, (kind,), {name: _unwrapped(getattr(kind, name)) for name in names})
