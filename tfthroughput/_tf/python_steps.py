"""Moves the Python of a `tf.data` pipeline into worker processes, through the converter.

A `map` is cut round its `numpy_function` or `py_function`:

    upstream -> map(the ops before) -> to_tf_dataset(map_fn=the function) -> map(the ops after)

The converter reads the upstream dataset on a thread of this process, and guards the function.
"""

import inspect
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.data.util import structure

from tfthroughput._core.dataset_graph import DatasetNode
from tfthroughput._core.traced_function import PYTHON_OPS, closure_of
from tfthroughput._data.local_source import LocalSource
from tfthroughput._tf.python_calls import GeneratorCall, PythonCall, TensorCall

Dataset = Any
Convert = Callable[..., Dataset]
_SMALL_VALUES, _FETCHED_TOGETHER = 4096, 64
_TIMED_CALLS, _WORTH_A_WORKER_S = 5, 0.0005
_plain = tf.autograph.experimental.do_not_convert


class Immovable(Exception):
    """The step must stay in this process. The message completes "It stays, because ..."."""


class TooQuick(Immovable):
    """The step takes less time than handing its elements to another thread would."""


class NeedsNoCore(TooQuick):
    """The function computes so little that handing its elements to workers would cost more.

    Attributes:
        waits: Whether it takes long all the same, so that threads would help.
    """

    def __init__(self, waits: bool) -> None:
        super().__init__("its Python is so quick that workers would cost more")
        self.waits = waits


class Moved(NamedTuple):
    """A step that has gone through the converter, which may have found that it cannot be split."""

    dataset: Dataset
    is_parallel: bool


def _check_it_computes(call: PythonCall, sample: Dataset) -> None:
    """Times a few calls in this process. The first may load something, and does not count."""
    costs = []
    for element in sample.take(_TIMED_CALLS).as_numpy_iterator():
        cpu_s, wall_s = time.thread_time(), time.perf_counter()
        call(*element)
        costs.append((time.thread_time() - cpu_s, time.perf_counter() - wall_s))
        if len(costs) > 1 and costs[-1][0] >= _WORTH_A_WORKER_S:
            return
    if len(costs) > 1:
        raise NeedsNoCore(min(wall_s for _, wall_s in costs) >= 2 * _WORTH_A_WORKER_S)


def _ancestors(operation: Any) -> set[Any]:
    found: set[Any] = set()
    pending = [operation]
    while pending:
        one = pending.pop()
        new = {*(tensor.op for tensor in one.inputs), *one.control_inputs} - found
        found |= new
        pending += new
    return found


def _run_part(graph: Any, operations: Collection[Any], fed: dict[str, Any], results: Any) -> Any:
    """Copies some operations of `graph` into the function that is being traced.

    Args:
        fed: Tensors to stand for those, by name, that come from the other operations.
        results: The tensors of `graph` whose copies are wanted.
    """
    whole, part = graph.as_graph_def(add_shapes=True), tf.compat.v1.GraphDef()
    part.library.CopyFrom(whole.library)
    part.versions.CopyFrom(whole.versions)
    names, stand_ins = {op.name for op in operations}, {}
    for number, name in enumerate(fed):
        stand_ins[name] = f"tfthroughput_fed_{number}"
        part.node.add(name=stand_ins[name], op="Placeholder").attr["dtype"].type = fed[
            name
        ].dtype.as_datatype_enum
    for node in whole.node:
        if node.name in names:
            kept = part.node.add()
            kept.CopyFrom(node)
            kept.attr.pop("_class", None)
            inputs = [name for name in node.input if name[0] != "^" or name[1:] in names]
            kept.input[:] = [stand_ins.get(n if ":" in n else f"{n}:0", n) for n in inputs]
    made = [tensor.name for tensor in results if tensor.name not in fed]
    effects = [op.name for op in graph.control_outputs if op.name in names]
    copies = tf.graph_util.import_graph_def(
        part,
        input_map={f"{stand_ins[name]}:0": tensor for name, tensor in fed.items()},
        return_elements=made + effects,
    )
    found = fed | dict(zip(made, copies or (), strict=False))
    with tf.control_dependencies((copies or [])[len(made) :]):
        return [tf.identity(found[tensor.name]) for tensor in results]


def _is_plain(tensor: Any) -> bool:
    """Whether it is an array that NumPy has a type for."""
    dtype = tensor.dtype
    kinds = (dtype.is_bool, dtype.is_integer, dtype.is_complex, dtype == tf.string)
    return any(kinds) or dtype in (tf.float16, tf.float32, tf.float64)


def _specs(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)


def _as_source(dataset: Dataset) -> LocalSource:
    """Small elements are fetched many at a time, since a fetch costs more than a quick function."""
    sizes = [spec.shape.num_elements() for spec in dataset.element_spec]
    if None in sizes or sum(sizes) > _SMALL_VALUES:
        return LocalSource(dataset.as_numpy_iterator)
    stacks = dataset.batch(_FETCHED_TOGETHER)

    def elements() -> Iterator[tuple[Any, ...]]:
        for stack in stacks.as_numpy_iterator():
            yield from zip(*stack, strict=True)

    return LocalSource(elements)


def map_in_workers(
    node: DatasetNode, source: Dataset, convert: Convert, sample: Dataset | None
) -> Moved:
    """The `map` of `node` over `source`, with its Python function run by workers.

    Args:
        sample: Elements like those of `source` to time the function on, if that is safe.
    """
    assert node.function
    graph, wrapper = node.function.graph, node.function.wrapper
    calls = [op for op in graph.get_operations() if op.type in PYTHON_OPS]
    if len(calls) != 1 or len(node.function.python_functions) != 1:
        raise Immovable("it calls Python more than once, or inside a branch or a tf.function")
    [call] = calls
    [function] = node.function.python_functions
    if getattr(function, "__module__", None) == "tensorflow.python.ops.script_ops":
        raise Immovable("its Python takes or gives a ragged or sparse tensor")

    # The graph holds this wrapper too. On the function, it would make workers import TensorFlow.
    getattr(function, "__dict__", {}).pop("ag_dnc_wrapper__", None)

    captures = {inner.name: outer for outer, inner in graph.captures}
    arguments = [tensor for tensor in graph.inputs if tensor.name not in captures]
    given = {tensor.op for tensor in graph.inputs}
    constants = {op for op in graph.get_operations() if op.type == "Const"}
    before = (_ancestors(call) - given) | constants
    after = (set(graph.get_operations()) - before - given - {call}) | constants
    needed = [tensor for op in graph.get_operations() if op in after for tensor in op.inputs]
    crossing = {t.name: t for t in needed if t.op not in after and t.op is not call}
    carried = [tensor for name, tensor in crossing.items() if name not in captures]
    if not call.outputs or not all(map(_is_plain, [*call.inputs, *call.outputs, *carried])):
        raise Immovable("a value that is not a plain array passes through it")

    def first_part(*element: Any) -> tuple[Any, ...]:
        whole = element if type(source.element_spec) is tuple else element[0]
        values = structure.to_tensor_list(source.element_spec, whole)
        fed = dict(zip((tensor.name for tensor in arguments), values, strict=True))
        results = _run_part(graph, before, fed | _captured(captures), [*call.inputs, *carried])
        return (tf.constant(0), *results)  # The converter needs a field, even if the call has none.

    def last_part(*values: Any) -> Any:
        fed = dict(zip((t.name for t in (*call.outputs, *carried)), values, strict=True))
        results = _run_part(graph, after, fed | _captured(captures), graph.outputs)
        for result, original in zip(results, graph.outputs, strict=True):
            result.set_shape(original.shape)
        return structure.from_compatible_tensor_list(wrapper.output_structure, results)

    dtypes = [tensor.dtype.as_numpy_dtype for tensor in call.outputs]
    signature = (*(tf.TensorSpec(None, t.dtype) for t in call.outputs), *_specs(carried))
    kind = TensorCall if call.type == "EagerPyFunc" else PythonCall
    map_fn = kind(function, len(call.inputs), dtypes)
    if sample is not None:
        _check_it_computes(map_fn, sample.map(_plain(first_part)))
    mapped = convert(
        _as_source(source.map(_plain(first_part))),
        map_fn=map_fn,
        output_signature=signature,
    )
    is_parallel = not mapped._loader.is_held_back
    if (length := source.cardinality()) != tf.data.UNKNOWN_CARDINALITY:
        mapped = mapped.apply(tf.data.experimental.assert_cardinality(length))
    is_light = all(op.type in ("Const", "Identity", "EnsureShape", "NoOp", "Cast") for op in after)
    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": True}
    result = mapped.map(_plain(last_part), **({} if is_light else parallel))
    result._copied_from = node.dataset  # It holds the resources that the copied operations use.
    return Moved(result, is_parallel)


def _captured(captures: dict[str, Any]) -> dict[str, Any]:
    graph = tf.compat.v1.get_default_graph()
    return {name: graph.capture(tensor) for name, tensor in captures.items()}


def generator_in_workers(node: DatasetNode, convert: Convert) -> Moved:
    """The dataset of `from_generator`, with its generator run by workers."""
    assert node.function
    specs = node.dataset.element_spec
    flat = tf.nest.flatten(specs)
    if not all(isinstance(spec, tf.TensorSpec) and _is_plain(spec) for spec in flat):
        raise Immovable("it yields a value that is not a plain array")
    [generator] = node.function.python_functions
    helpers = closure_of(node.function.wrapper._func)
    arguments = [a.numpy() for a in closure_of(helpers["get_iterator_id_fn"])["args"]]
    is_direct = inspect.isgeneratorfunction(generator) and not arguments
    converted = convert(
        generator if is_direct else GeneratorCall(generator, arguments), output_signature=specs
    )
    packed = converted.map(
        _plain(lambda *element: tf.nest.pack_sequence_as(specs, tf.nest.flatten(element)))
    )
    return Moved(packed, not converted._loader.is_held_back)
