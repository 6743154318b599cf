"""Feeds the trials from a `tf.data.Dataset`, without moving it on."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfthroughput._core.dataset_graph import CONVERTED, DatasetNode, read_dataset
from tfthroughput._tf import read_ahead, rebuild
from tfthroughput._trials.batches import GIVE_A_BATCH, Feed, size_of, tiled
from tfthroughput._trials.state import variables_kept


class DatasetFeed(Feed):
    def arguments(self, steps: int, scale: int) -> dict[str, Any]:
        return {"x": tf.data.Dataset.from_tensors(tiled(self.batch, scale)).repeat(steps)}


@dataclass(frozen=True)
class PipelineFeed(Feed):
    """Feeds the user's own pipeline, which may limit what a setting gains."""

    last: DatasetNode

    def arguments(self, steps: int, scale: int) -> dict[str, Any]:
        return {"x": _unshuffled(self.last, scale).repeat().take(steps)}


def _unshuffled(node: DatasetNode, scale: int = 1) -> Any:
    """Returns the pipeline without its shuffles and caches, which remember being read."""
    if node.method == CONVERTED and node.dataset._loader._epochs.has_stopped_early:
        raise ValueError(
            f"`data` is in mid-epoch, and reading it would lose a batch. {GIVE_A_BATCH}"
        )
    inputs = [_unshuffled(one, scale) for one in node.inputs]
    if node.method in ("shuffle", "cache"):
        return inputs[0]
    if node.method == "batch" and scale > 1:
        return inputs[0].batch(scale * node.dataset._batch_size, node.dataset._drop_remainder)
    return rebuild.rebuild(node, inputs) if rebuild.can_rebuild(node) else node.dataset


def _may_be_read(last: DatasetNode) -> bool:
    """Tells whether a pipeline can be rebatched and read at its usual speed, and change nothing."""
    nodes = last.in_order()
    batches = [node.dataset for node in nodes if node.method == "batch"]
    if len(batches) != 1 or any(node.method in ("cache", CONVERTED) for node in nodes):
        return False
    return not any(
        (node.inputs and not rebuild.can_rebuild(node))
        or read_ahead.state_of_ops(node)
        or (node.function and node.function.python_functions)
        # A function that was traced for one batch size takes no other.
        or (
            node.function
            and batches[0]._drop_remainder
            and "batch" in (one.method for one in node.upstream())
        )
        for node in nodes
    )


def _first_of_dataset(last: DatasetNode) -> Any:
    graphs = [node.function.graph for node in last.in_order() if node.function]
    with variables_kept(variable for graph in graphs for variable in graph.variables):
        return next(iter(_unshuffled(last)))


def read_feed(dataset: Any) -> Feed:
    """Returns the pipeline itself where it may be read, and else its first batch."""
    last = read_dataset(dataset)
    batch, length = _first_of_dataset(last), max(0, int(dataset.cardinality())) or None
    if _may_be_read(last):
        return PipelineFeed(batch, size_of(batch), length, last)
    return DatasetFeed(batch, size_of(batch), length)
