"""Makes a step of a `tf.data` pipeline again, on another input or with parallel calls.

The public methods would trace each function anew, from Python variables that may have changed
since, and would draw new seeds. So those steps are made from ops, with the traced function and the
seeds that they already have.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfthroughput._core.dataset_graph import FILE_READERS, DatasetNode

Dataset = Any


def _from_op(
    old: Dataset, source: Dataset, op: Any, like: Dataset = None, **kwargs: Any
) -> Dataset:
    """A copy of `old` that `op` makes from `source`. It gets the class of `like`, if given."""
    new = copy.copy(old)
    if like is not None:
        new.__class__ = type(like)
    new._input_dataset = source
    variant = op(input_dataset=source._variant_tensor, **kwargs, **new._common_args)
    tf.data.Dataset.__init__(new, variant)
    return new


def _traced(wrapper: Any, name: str = "f") -> dict[str, Any]:
    return {name: wrapper.function, "other_arguments": wrapper.function.captured_inputs}


@functools.cache
def _parallel_example(method: str) -> Dataset:
    """A dataset of TensorFlow's private class for parallel calls."""
    function = tf.autograph.experimental.do_not_convert(lambda n: tf.data.Dataset.range(n))
    return getattr(tf.data.Dataset.range(0), method)(function, num_parallel_calls=1)


@functools.cache
def _default_cycle_length() -> int:
    """That of a serial `interleave`. A parallel one would choose another, and so another order."""
    twice = tf.autograph.experimental.do_not_convert(
        lambda n: tf.data.Dataset.from_tensors(n).repeat(2)
    )
    numbers = tf.data.Dataset.range(10**6).interleave(twice).as_numpy_iterator()
    return next(position for position, n in enumerate(numbers) if n != position)


def parallel_map(old: Dataset, source: Dataset, calls: Any) -> Dataset:
    deterministic = getattr(old, "_deterministic", "true")
    pool = (
        {"use_unbounded_threadpool": True} if getattr(old, "_use_unbounded_threadpool", 0) else {}
    )
    new = _from_op(
        old,
        source,
        tf.raw_ops.ParallelMapDatasetV2,
        _parallel_example("map"),
        **_traced(old._map_func),
        **pool,
        num_parallel_calls=calls,
        deterministic=deterministic,
        use_inter_op_parallelism=old._use_inter_op_parallelism,
        preserve_cardinality=old._preserve_cardinality,
    )
    new._num_parallel_calls, new._deterministic = calls, deterministic
    return new


def cycle_length(old: Dataset) -> int:
    """How many datasets a serial `interleave` reads from in turn."""
    return int(old._cycle_length) if old._cycle_length > 0 else _default_cycle_length()


def parallel_interleave(old: Dataset, source: Dataset) -> Dataset:
    """A serial `interleave` with a thread for each dataset in its cycle, in the same order."""
    length = cycle_length(old)
    new = _from_op(
        old,
        source,
        tf.raw_ops.ParallelInterleaveDatasetV4,
        _parallel_example("interleave"),
        **_traced(old._map_func),
        cycle_length=length,
        block_length=old._block_length,
        buffer_output_elements=tf.data.AUTOTUNE,
        prefetch_input_elements=tf.data.AUTOTUNE,
        num_parallel_calls=length,
        deterministic="true",
    )
    new._num_parallel_calls = new._cycle_length = length
    return new


def _map(old: Dataset, source: Dataset) -> Dataset:
    synchronous = {"force_synchronous": True} if getattr(old, "_force_synchronous", False) else {}
    return _from_op(
        old,
        source,
        tf.raw_ops.MapDataset,
        **_traced(old._map_func),
        **synchronous,
        use_inter_op_parallelism=old._use_inter_op_parallelism,
        preserve_cardinality=old._preserve_cardinality,
    )


def _interleave(old: Dataset, source: Dataset) -> Dataset:
    sizes = {"cycle_length": old._cycle_length, "block_length": old._block_length}
    return _from_op(old, source, tf.raw_ops.InterleaveDataset, **_traced(old._map_func), **sizes)


def _shuffle(old: Dataset, source: Dataset) -> Dataset:
    return _from_op(
        old,
        source,
        tf.raw_ops.ShuffleDatasetV3,
        buffer_size=old._buffer_size,
        seed=old._seed,
        seed2=old._seed2,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=old._reshuffle_each_iteration,
    )


def _padded_batch(old: Dataset, source: Dataset) -> Dataset:
    return source.padded_batch(
        old._batch_size, old._padded_shapes, old._padding_values, old._drop_remainder
    )


def _parallel_batch(old: Dataset, source: Dataset) -> Dataset:
    deterministic = {"true": True, "false": False}.get(old._deterministic)
    return source.batch(
        old._batch_size, old._drop_remainder, old._num_parallel_calls, deterministic
    )


def _zip(old: Dataset, *sources: Dataset) -> Dataset:
    return tf.data.Dataset.zip(tf.nest.pack_sequence_as(old._datasets, list(sources)))


# By TensorFlow's class. A parallel `interleave` is not here: it forgets its `deterministic`.
_BUILDERS: dict[str, Callable[..., Dataset]] = {
    "_MapDataset": _map,
    "_ParallelMapDataset": lambda old, new: parallel_map(old, new, old._num_parallel_calls),
    "_InterleaveDataset": _interleave,
    "_FlatMapDataset": lambda old, new: _from_op(
        old, new, tf.raw_ops.FlatMapDataset, **_traced(old._map_func)
    ),
    "_FilterDataset": lambda old, new: _from_op(
        old, new, tf.raw_ops.FilterDataset, **_traced(old._predicate, "predicate")
    ),
    "_ShuffleDataset": _shuffle,
    "_BatchDataset": lambda old, new: new.batch(old._batch_size, old._drop_remainder),
    "_ParallelBatchDataset": _parallel_batch,
    "_PaddedBatchDataset": _padded_batch,
    "_UnbatchDataset": lambda old, new: _from_op(old, new, tf.raw_ops.UnbatchDataset),
    "_PrefetchDataset": lambda old, new: new.prefetch(old._buffer_size),
    "CacheDataset": lambda old, new: new.cache(old._filename),
    "_RepeatDataset": lambda old, new: new.repeat(old._count),
    "_TakeDataset": lambda old, new: new.take(old._count),
    "_SkipDataset": lambda old, new: new.skip(old._count),
    "_ShardDataset": lambda old, new: new.shard(old._num_shards, old._index),
    "_OptionsDataset": lambda old, new: new.with_options(old.options()),
    "_AssertCardinalityDataset": lambda old, new: new.apply(
        tf.data.experimental.assert_cardinality(old._expected_cardinality)
    ),
    "_ZipDataset": _zip,
    "_ConcatenateDataset": lambda old, first, second: first.concatenate(second),
}


def can_rebuild(node: DatasetNode) -> bool:
    return node.method not in FILE_READERS and type(node.dataset).__name__ in _BUILDERS


def rebuild(node: DatasetNode, inputs: Sequence[Dataset]) -> Dataset:
    """The same step on these inputs: the very same dataset, if they are its own."""
    if all(new is old.dataset for new, old in zip(inputs, node.inputs, strict=True)):
        return node.dataset
    return _BUILDERS[type(node.dataset).__name__](node.dataset, *inputs)
