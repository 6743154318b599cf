"""Copies operations of a function that `tf.data` has traced into a new one.

Tracing the user's function again would run its Python again, on variables that may have changed.
"""

from collections.abc import Collection
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure


def ancestors(operation: Any) -> set[Any]:
    """Returns the operations that must run before `operation`."""
    found: set[Any] = set()
    pending = [operation]
    while pending:
        one = pending.pop()
        new = {*(tensor.op for tensor in one.inputs), *one.control_inputs} - found
        found |= new
        pending += new
    return found


def arguments(graph: Any, spec: Any, element: tuple[Any, ...]) -> dict[str, Any]:
    """Returns the tensors of an element, by the names of the arguments of `graph`."""
    values = structure.to_tensor_list(spec, element if type(spec) is tuple else element[0])
    return dict(zip((tensor.name for tensor in graph.inputs), values, strict=False))


def run_part(graph: Any, operations: Collection[Any], fed: dict[str, Any], results: Any) -> Any:
    """Copies some operations of `graph` into the function that is being traced.

    Args:
        fed: Tensors to stand for those, by name, that come from the other operations. Those
            that `graph` captures are added here.
        results: The tensors of `graph` whose copies are wanted.
    """
    current = tf.compat.v1.get_default_graph()
    fed = fed | {inner.name: current.capture(outer) for outer, inner in graph.captures}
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
