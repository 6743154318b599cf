"""The `tf.data.Dataset` on top of a loader."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfthroughput._core.elements import Block, leaf_count
from tfthroughput._core.forms import Structure
from tfthroughput._core.rebuild import assemble
from tfthroughput._core.spec import ElementSpec, Shape
from tfthroughput._data.forwarding import ForwardsToSource
from tfthroughput._data.iterator import LoaderIterator
from tfthroughput._tf import bridge, interrupt, ops
from tfthroughput._tf.keras_call import KerasCall, is_evaluating
from tfthroughput._util import versions

_plain = tf.autograph.experimental.do_not_convert


def _nested(structure: Structure, tensors: Iterator[Any], dense_shapes: Iterator[Shape]) -> Any:
    if structure == "none":
        return None
    if structure == "array":
        return next(tensors)
    if structure == "sparse":
        sparse = tf.SparseTensor(next(tensors), next(tensors), next(tensors))
        return versions.with_static_shape(tf, sparse, next(dense_shapes))
    if isinstance(structure, str):
        values, *splits = itertools.islice(tensors, leaf_count(structure))
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
    parts = [_nested(part, tensors, dense_shapes) for part in structure[1]]
    return assemble(structure, parts)


def tensors_of(element: Any, spec: ElementSpec) -> Any:
    """Returns an element that fits `spec`, as the graph would give it."""
    fields = zip(Block.of(element).leaves, spec.fields, strict=True)
    with tf.device("CPU"):
        tensors = [
            tf.convert_to_tensor(leaf[0, ...], ops.dtype_of(field.dtype)) for leaf, field in fields
        ]
    return _nested(spec.structure, iter(tensors), iter(spec.dense_shapes))


def build(
    loader: bridge.GraphLoader,
    spec: ElementSpec,
    call: KerasCall | None = None,
    adapt: Callable[[Any], Any] | None = None,
) -> "ConvertedDataset":
    """Returns a dataset of the loader's elements.

    Args:
        call: The call of Keras's that is to read it, if it is for one alone.
        adapt: Is applied to each element, as tensors.
    """

    def start() -> LoaderIterator:
        if call:
            return call.iterator(spec.conform, ahead=1)
        return loader._iterator(loader._epochs.reading(is_evaluating()), spec.conform, ahead=1)

    def shaped(*pulled: Any) -> Any:
        leaves = pulled[-len(spec.fields) :]
        for leaf, field in zip(leaves, spec.fields, strict=True):
            leaf.set_shape(field.shape)
        element = _nested(spec.structure, iter(leaves), iter(spec.dense_shapes))
        return adapt(element) if adapt else element

    feed = bridge.Feed(loader, spec, start, ops.exchange_stamp)
    dataset = ops.elements_of(feed).map(_plain(shaped))
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.autotune.enabled = False
    policy = tf.data.experimental.AutoShardPolicy
    is_shared = loader._epochs.pipeline.options.share[1] > 1
    options.experimental_distribute.auto_shard_policy = policy.OFF if is_shared else policy.DATA
    return ConvertedDataset(dataset.with_options(options), loader, spec, is_whole=not call)


class ConvertedDataset(ForwardsToSource, tf.data.Dataset):
    """A dataset that raises the source's own exceptions, and whose length may change.

    Args:
        is_whole: Whether datasets that are made from it may count on its first length.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        loader: bridge.GraphLoader,
        spec: ElementSpec,
        is_whole: bool,
    ) -> None:
        self._unsized, self._loader, self._spec = dataset, loader, spec
        self._pipeline = pipeline = loader._epochs.pipeline
        is_whole &= pipeline.options.restart is not False and pipeline.options.start is None
        if is_whole and (length := pipeline.length) is not None:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
        self._input_dataset = dataset
        super().__init__(dataset._variant_tensor)

    def cardinality(self) -> Any:
        length = self._pipeline.length
        return super().cardinality() if length is None else tf.constant(length, tf.int64)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._input_dataset]

    @property
    def element_spec(self) -> Any:
        return self._input_dataset.element_spec

    def _source_now(self) -> Any:
        bridge.catch_up(self._loader)
        return self._loader._source_now()

    def __getitem__(self, index: Any) -> Any:
        return self._loader[index]

    def __iter__(self) -> Any:
        self._loader._make_way()
        iterator = iter(self._unsized)
        iterator.__class__, iterator._loader = _unwrapping(iterator.__class__), self._loader
        return iterator

    def __getattribute__(self, name: str) -> Any:
        # Keras 2 refuses a dataset that also looks like a generator. `next()` asks only the type.
        if name == "__next__":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __next__(self) -> Any:
        """Returns the next batch, as a generator does. After `StopIteration`, an epoch begins."""
        return tensors_of(next(self._loader), self._spec)


def _unwrapped(method: Any) -> Any:
    def call(self: Any) -> Any:
        loader = getattr(self, "_loader", None) if tf.executing_eagerly() else None
        if loader is not None:
            bridge.look_for_edits(loader)
        try:
            element = method(self)
        except tf.errors.OpError as wrapped:
            marks = [mark for mark in bridge.errors if mark in wrapped.message]
            if not marks:
                raise
        except RuntimeError:
            if interrupt.take_lost():  # TensorFlow could not raise it on top of the end of data.
                raise KeyboardInterrupt from None
            raise
        else:
            if loader is not None:
                bridge.catch_up(loader)
            return element
        raise bridge.errors.pop(marks[0])

    return _plain(call)


@functools.cache
def _unwrapping(kind: type) -> type:
    names = ("__next__", "get_next", "get_next_as_optional")
    return type(kind.__name__, (kind,), {name: _unwrapped(getattr(kind, name)) for name in names})
