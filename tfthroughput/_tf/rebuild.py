"""Makes a step of a `tf.data` pipeline again, on another input or with parallel calls.

The public methods would trace each function anew, from Python variables that may have changed
since, and would draw new seeds. So those steps are made from ops, with the traced function and the
seeds that they already have. A `shuffle` or a `cache` shares its state with the step that it
copies, and so with every other dataset that the script has made from that step.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure

from tfthroughput._core.dataset_graph import FILE_READERS, DatasetNode
from tfthroughput._tf import graph_parts
from tfthroughput._util import machine

Dataset = Any
_MOST_SERIALIZED_BYTES = 256 << 20
_IGNORE_EXTERNAL_STATE = 1
_plain = tf.autograph.experimental.do_not_convert


class Immovable(Exception):
    """The step must stay as it is. The message completes "It stays, because ..."."""


def _from_op(
    old: Dataset, source: Dataset, op: Any, like: Dataset = None, **kwargs: Any
) -> Dataset:
    """A copy of `old` that `op` makes from `source`. It gets the class of `like`, if given."""
    new = copy.copy(old)
    if like is not None:
        new.__class__ = type(like)
    new._input_dataset = source
    new._copied_from = old  # It owns the state that the two share.
    variant = op(input_dataset=source._variant_tensor, **kwargs, **new._common_args)
    tf.data.Dataset.__init__(new, variant)
    return new


def _traced(wrapper: Any, name: str = "f") -> dict[str, Any]:
    return {name: wrapper.function, "other_arguments": wrapper.function.captured_inputs}


@functools.cache
def _parallel_map_example() -> Dataset:
    """Returns a dataset of TensorFlow's private class for a parallel `map`."""
    return tf.data.Dataset.range(0).map(_plain(lambda n: n), num_parallel_calls=1)


def parallel_map(old: Dataset, source: Dataset, calls: Any) -> Dataset:
    deterministic = getattr(old, "_deterministic", "true")
    pool = (
        {"use_unbounded_threadpool": True} if getattr(old, "_use_unbounded_threadpool", 0) else {}
    )
    new = _from_op(
        old,
        source,
        tf.raw_ops.ParallelMapDatasetV2,
        _parallel_map_example(),
        **_traced(old._map_func),
        **pool,
        num_parallel_calls=calls,
        deterministic=deterministic,
        use_inter_op_parallelism=old._use_inter_op_parallelism,
        preserve_cardinality=old._preserve_cardinality,
    )
    new._num_parallel_calls, new._deterministic = calls, deterministic
    return new


def detached(dataset: Dataset) -> Dataset:
    """Returns copies of the elements. A tensor may share a buffer that Python then reuses."""

    def copied(value: Any) -> Any:
        return tf.raw_ops.DeepCopy(x=value) if isinstance(value, tf.Tensor) else value

    def copy_all(*element: Any) -> Any:
        whole = element if type(dataset.element_spec) is tuple else element[0]
        return tf.nest.map_structure(copied, whole)

    return dataset.map(_plain(copy_all))


def cycle_length(old: Dataset) -> int:
    """Returns how many datasets a serial `interleave` reads from in turn."""
    return int(old._cycle_length) if old._cycle_length > 0 else machine.usable_cores()


def prefetching_interleave(node: DatasetNode, source: Dataset) -> Dataset:
    """Returns a serial `interleave` in whose cycle each dataset is read by a thread of its own.

    TensorFlow's parallel `interleave` takes another order after an error that is ignored.
    """
    assert node.function
    old, graph = node.dataset, node.function.graph
    operations = set(graph.get_operations()) - {tensor.op for tensor in graph.inputs}

    has_python = bool(node.function.python_functions)

    def opened(*element: Any) -> Dataset:
        fed = graph_parts.arguments(graph, source.element_spec, element)
        handles = graph_parts.run_part(graph, operations, fed, graph.outputs)
        inner = structure.from_compatible_tensor_list(old._map_func.output_structure, handles)
        return (detached(inner) if has_python else inner).prefetch(2 * old._block_length)

    new = source.interleave(_plain(opened), old._cycle_length, old._block_length)
    new._copied_from = old
    if has_python:  # Python that waits holds a thread, of one for each core.
        threads = cycle_length(old) + machine.usable_cores()
        pooled = tf.raw_ops.PrivateThreadPoolDataset(
            input_dataset=new._variant_tensor, num_threads=threads, **new._flat_structure
        )
        tf.data.Dataset.__init__(new, pooled)
    return new


def _bytes_in_memory(dataset: Dataset) -> int:
    tensors = [*getattr(dataset, "_tensors", ())]
    tensors += [tensor for one in dataset._functions() for tensor in one.function.captured_inputs]
    size = sum(map(_bytes_of, tensors))
    return size + sum(map(_bytes_in_memory, dataset._inputs()))


def _bytes_of(tensor: Any) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def _state_of(old: Dataset) -> Any:
    """Returns the handle of a shuffle's seed generator, or of a cache's memory.

    Only the dataset's serialized graph shows it, and that holds a copy of all data in memory.
    """
    if _bytes_in_memory(old) > _MOST_SERIALIZED_BYTES:
        raise Immovable("it has too much data in memory for its state to be found")
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=old._variant_tensor, external_state_policy=_IGNORE_EXTERNAL_STATE
        )
    except tf.errors.OpError:
        raise Immovable("its state cannot be shared with a copy") from None
    nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(serialized.numpy()).node}
    last = nodes[next(node for node in nodes.values() if node.op == "_Retval").input[0]]
    handle = nodes[last.input[-1]].attr["value"].tensor
    if handle.dtype != tf.resource.as_datatype_enum:
        raise Immovable("its state cannot be shared with a copy")
    return tf.io.parse_tensor(handle.SerializeToString(), tf.resource)


def _cache(old: Dataset, source: Dataset) -> Dataset:
    if old._filename.numpy():
        return source.cache(old._filename)
    return _from_op(old, source, tf.raw_ops.CacheDatasetV2, filename="", cache=_state_of(old))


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
        seed_generator=_state_of(old),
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
    "CacheDataset": _cache,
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
    """Returns the same step on these inputs: the very same dataset, if they are its own."""
    if all(new is old.dataset for new, old in zip(inputs, node.inputs, strict=True)):
        return node.dataset
    return _BUILDERS[type(node.dataset).__name__](node.dataset, *inputs)
