"""Moves the Python of a `tf.data` pipeline into worker processes.

The pipeline stays one graph, so its options, seeds, cardinality and errors are TensorFlow's own.
Nothing is read, and no worker started, until an iterator asks for an element.
"""

import functools
import inspect
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from tfthroughput._core.dataset_graph import WAITING_CALLS, DatasetNode
from tfthroughput._core.traced_function import PYTHON_OPS, closure_of
from tfthroughput._data.loader import Loader
from tfthroughput._state import loops
from tfthroughput._tf import graph_parts
from tfthroughput._tf.call_workers import WorkerOptions
from tfthroughput._tf.calls_ahead import CallsAhead
from tfthroughput._tf.python_calls import GeneratorCall, pickled
from tfthroughput._tf.rebuild import Dataset, Immovable
from tfthroughput._tf.stateless import is_script_seeded, is_stateless
from tfthroughput._util import machine
from tfthroughput._util.log import tolerating

_MOST_BYTES_AHEAD = 256 << 20
_plain = tf.autograph.experimental.do_not_convert


def _is_plain(tensor: Any) -> bool:
    """Tells whether it is an array that NumPy has a type for."""
    dtype = tensor.dtype
    kinds = (dtype.is_bool, dtype.is_integer, dtype.is_complex, dtype == tf.string)
    return any(kinds) or dtype in (tf.float16, tf.float32, tf.float64)


def _most_ahead(tensors: Sequence[Any], calls: int) -> int:
    """Returns how many elements of these tensors to read ahead, for the user's parallel `calls`."""
    size = sum((tensor.shape.num_elements() or 1) * tensor.dtype.size for tensor in tensors)
    wanted = 2 * max(WAITING_CALLS, calls, machine.usable_cores())
    return max(2, min(wanted, _MOST_BYTES_AHEAD // max(1, size)))


def _position_mark() -> Any:
    """Returns a number that depends only on how often this iterator has run the operation.

    Each iterator has its own instance of a seeded random operation. `enumerate` or `scan` would
    count too, but would change how `tf.distribute` shards the pipeline.
    """
    limits = {"minval": np.int64(0), "maxval": np.int64(2**62)}
    return tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], tf.int32), seed=1, seed2=1, **limits)


def map_in_workers(
    node: DatasetNode, source: Dataset, label: str, options: WorkerOptions
) -> Dataset:
    """Returns the `map` of `node` over `source`, cut in two at its Python, which runs ahead."""
    assert node.function
    graph, wrapper = node.function.graph, node.function.wrapper
    calls = [op for op in graph.get_operations() if op.type in PYTHON_OPS]
    if len(calls) != 1 or len(node.function.python_functions) != 1:
        raise Immovable("it calls Python more than once, or inside a branch or a tf.function")
    [call], [function] = calls, node.function.python_functions
    if getattr(function, "__module__", None) == "tensorflow.python.ops.script_ops":
        raise Immovable("its Python takes or gives a ragged or sparse tensor")

    captures = {inner.name for _, inner in graph.captures}
    given = {tensor.op for tensor in graph.inputs}
    constants = {op for op in graph.get_operations() if op.type == "Const"}
    before = (graph_parts.ancestors(call) - given) | constants
    after = (set(graph.get_operations()) - before - given - {call}) | constants
    needed = [tensor for op in graph.get_operations() if op in after for tensor in op.inputs]
    crossing = {t.name: t for t in needed if t.op not in after and t.op is not call}
    carried = [tensor for name, tensor in crossing.items() if name not in captures]
    if not call.outputs or not all(map(_is_plain, [*call.inputs, *call.outputs, *carried])):
        raise Immovable("a value that is not a plain array passes through it")

    takes_tensors, count = call.type == "EagerPyFunc", len(call.inputs)
    asked = int(getattr(node.dataset, "_num_parallel_calls", 1))
    most_ahead = _most_ahead([*call.inputs, *carried], asked)
    server = CallsAhead(function, label, takes_tensors, most_ahead, options)
    is_listening = server.is_listening
    find_server = weakref.ref(server)  # Some versions of TensorFlow never drop these functions.

    def announce(mark: Any, *arguments: Any) -> np.int64:
        alive = find_server()
        return np.int64(alive.announce(int(mark), arguments) if alive else -1)

    def collect(ticket: Any, *arguments: Any) -> Any:
        alive = find_server()
        return alive.collect(int(ticket), arguments) if alive else function(*arguments)

    def first_part(*element: Any) -> tuple[Any, ...]:
        fed = graph_parts.arguments(graph, source.element_spec, element)
        values = graph_parts.run_part(graph, before, fed, [*call.inputs, *carried])
        with tf.control_dependencies(values):
            mark = _position_mark()
        ticket = tf.cond(
            is_listening.read_value(),
            lambda: tf.numpy_function(announce, [mark, *values[:count]], tf.int64),
            lambda: tf.constant(-1, tf.int64),
        )
        return (ticket, *values)

    def last_part(ticket: Any, *values: Any) -> Any:
        run = tf.py_function if takes_tensors else tf.numpy_function
        returned = run(collect, [ticket, *values[:count]], [t.dtype for t in call.outputs])
        names = (tensor.name for tensor in (*call.outputs, *carried))
        fed = dict(zip(names, (*returned, *values[count:]), strict=True))
        results = graph_parts.run_part(graph, after, fed, graph.outputs)
        for result, original in zip(results, graph.outputs, strict=True):
            result.set_shape(original.shape)
        return structure.from_compatible_tensor_list(wrapper.output_structure, results)

    announced = source.map(_plain(first_part)).prefetch(most_ahead)
    parallel = {"num_parallel_calls": asked} if node.is_parallel else {}
    order = {"true": True, "false": False}.get(getattr(node.dataset, "_deterministic", ""))
    result = announced.map(_plain(last_part), **parallel, deterministic=order)
    result._calls_ahead = server
    result._copied_from = node.dataset  # It holds the resources that the copied operations use.
    return result


class _GeneratorInWorkers:
    """Stands in for a generator function that keeps no state. Each call starts a pass."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: WorkerOptions
    ) -> None:
        self.__name__ = getattr(function, "__name__", "generator")
        self._source, self._options = GeneratorCall(function, arguments), options
        self._loader: Loader | None = None
        self._has_started = False
        self._lock = threading.Lock()

    def is_free(self) -> bool:
        """Tells whether the generator can be run ahead, or more than once, without a trace."""
        parts = (self._source.function, *self._source.arguments)
        return is_stateless(parts, may_reseed=self._options.seed is not None)

    def start(self) -> None:
        """Starts the workers, unless the generator fails at once or gives nothing."""
        if not self._has_started:
            self._has_started = True
            with tolerating("run a generator in workers", Exception):
                source = functools.partial(loops.by_mapping, pickled, self._source)
                self._loader = Loader(source, **self._options.arguments())

    def start_early(self) -> None:
        """Starts the workers, and drops what they have read, which may be old by the first pass."""
        self.start()
        if self._loader is not None and not self._loader._epochs.is_exclusive:
            next(iter(self._loader), None)

    def close(self) -> None:
        """Ends the workers. Any later pass is the generator's own."""
        with self._lock:
            loader, self._loader, self._has_started = self._loader, None, True
        if loader is not None:
            loader.close()

    def __call__(self) -> Iterable[Any]:
        own = self._source.function(*self._source.arguments)
        # Any other iterator goes on after an error, which `ignore_errors` would show.
        if not inspect.isgenerator(own) or not self.is_free():
            return own
        with self._lock:
            self.start()
            if (loader := self._loader) is None:
                return own
            if loader._epochs.is_exclusive:  # It has stayed in this process, and has begun a pass.
                self._loader = None
            return (pickle.loads(element.data) for element in loader)


def generator_in_workers(node: DatasetNode, options: WorkerOptions) -> Dataset:
    """Returns the dataset of `from_generator`, with its generator run by workers."""
    assert node.function
    [generator] = node.function.python_functions
    helpers = closure_of(node.function.wrapper._func)
    arguments = [tensor.numpy() for tensor in closure_of(helpers["get_iterator_id_fn"])["args"]]
    stand_in = _GeneratorInWorkers(generator, arguments, options)
    if not stand_in.is_free():
        raise Immovable(
            "its generator may keep state or draw from a seeded stream. To run it in workers, "
            "pass it to to_tf_dataset()"
        )
    if is_script_seeded():
        # Starting borrows the global random streams, which other threads could use later on.
        stand_in.start_early()
    result = tf.data.Dataset.from_generator(stand_in, output_signature=node.dataset.element_spec)
    result._generator_in_workers, result._users_line = stand_in, node.line
    return result


def steps_with_workers(dataset: Dataset) -> Iterator[CallsAhead | _GeneratorInWorkers]:
    """Yields what runs the Python of a tuned pipeline. Each has a `close`."""
    yield from (v for v in vars(dataset).values() if type(v) in (CallsAhead, _GeneratorInWorkers))
    for source in dataset._inputs():
        yield from steps_with_workers(source)
