"""Rebuilds a `tf.data` pipeline to give the same elements, in the same order, sooner.

It goes up from the last step for as long as each can be made again. A step changes only if neither
the order of its calls nor reading ahead of it can show. Nothing is added at the end: TensorFlow
prefetches there by itself, and a step of ours would keep it from fusing the last step with one that
the script adds, which changes a shuffle's order and what `ignore_errors` drops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfthroughput._core.dataset_graph import FILE_READERS, UNREADABLE, DatasetNode, read_dataset
from tfthroughput._tf import python_steps, read_ahead, rebuild, timing
from tfthroughput._tf.call_workers import WorkerOptions
from tfthroughput._tf.rebuild import Dataset, Immovable
from tfthroughput._tf.stateless import may_share_state
from tfthroughput._util import machine, versions
from tfthroughput._util.log import logger
from tfthroughput._util.usercode import place


def _label(node: DatasetNode) -> str:
    return f"{node.name} at {place(*node.line)}" if node.line else node.name


def _is_worth_tuning(node: DatasetNode) -> bool:
    """Tells whether a step may gain. TensorFlow sees to a light `map`, unless it is random."""
    function = node.function
    if function is None or node.method not in ("map", "interleave", "from_generator"):
        return False
    return node.method != "map" or not function.is_light or function.is_random


def _has_enough_calls(node: DatasetNode) -> bool:
    calls = int(node.dataset._num_parallel_calls) if node.is_parallel else 0
    return calls == tf.data.AUTOTUNE or calls >= machine.usable_cores()


def _python_of(node: DatasetNode) -> list[Callable[..., Any]]:
    return node.function.python_functions if node.function else []


def _comes_from_python(node: DatasetNode) -> bool:
    """Tells whether a step may pass on the very arrays that Python has made."""
    is_stacked = node.method in ("batch", "padded_batch")
    return not is_stacked and (bool(_python_of(node)) or any(map(_comes_from_python, node.inputs)))


class _Tuner:
    """Tunes one pipeline.

    Attributes:
        notes: What has been changed, and what has stayed and why, in pipeline order.
    """

    def __init__(self, last: DatasetNode, options: WorkerOptions) -> None:
        self.notes: list[str] = []
        self._options, self._nodes = options, last.in_order()
        self._state_of = functools.cache(read_ahead.state_of)
        self._may_share_state = functools.cache(self._shares_state)
        self._has_writer = any(n.function and n.function.writes_state for n in self._nodes)

    def tuned(self, node: DatasetNode, is_read_ahead: bool = False) -> Dataset:
        """Returns `node` and its upstream, tuned.

        Args:
            is_read_ahead: Whether a later step reads ahead already, so that how much of `node` is
                read depends on timing in the plain pipeline too.
        """
        if node.method in FILE_READERS:
            return node.dataset
        if node.method != "from_generator" and not rebuild.can_rebuild(node):
            if any(not n.is_parallel and _is_worth_tuning(n) for n in node.upstream()):
                self._stays(node, "it cannot be rebuilt, and so does all that comes before it")
            return node.dataset
        is_read_ahead |= node.method == "prefetch" or node.is_parallel
        is_cut = node.method == "take" or len(node.inputs) > 1 or self._couples(node)
        said = len(self.notes)
        inputs = [self.tuned(one, is_read_ahead and not is_cut) for one in node.inputs]
        if _is_worth_tuning(node):
            try:
                return self._faster(node, inputs, is_read_ahead)
            except Immovable as reason:
                self._stays(node, str(reason))
        try:
            return rebuild.rebuild(node, inputs)
        except Immovable as reason:
            del self.notes[said:]
            self._stays(node, f"{reason}, and so does all that comes before it")
            return node.dataset

    def _stays(self, node: DatasetNode, why: str) -> None:
        self.notes.append(f"{_label(node)} stays as it is, because {why}.")

    def _changed(self, node: DatasetNode, how: str) -> None:
        is_random = node.function and node.function.is_random
        draws = " Its random draws keep their distribution." if is_random else ""
        self.notes.append(f"{_label(node)} {how}.{draws}")

    def _shares_state(self, node: DatasetNode) -> bool:
        others = [f for other in self._nodes if other is not node for f in _python_of(other)]
        return any(may_share_state(own, other) for own in _python_of(node) for other in others)

    def _couples(self, node: DatasetNode) -> bool:
        """Tells whether a step may see how far an earlier one has got."""
        function = node.function
        uses_state = function and (function.writes_state or function.reads_state)
        return bool(uses_state and self._has_writer) or self._may_share_state(node)

    def _faster(self, node: DatasetNode, inputs: list[Dataset], is_read_ahead: bool) -> Dataset:
        function = node.function
        assert function
        has_python = bool(function.python_functions)
        if not has_python and _has_enough_calls(node):
            return rebuild.rebuild(node, inputs)
        if why := read_ahead.state_of_ops(node):
            raise Immovable(f"it {why}")
        if self._couples(node):
            raise Immovable("it may share state with another step")
        if getattr(node.dataset, "_force_synchronous", False):
            raise Immovable("it has synchronous=True")
        if versions.is_op_determinism_enabled() and node.method != "from_generator":
            raise Immovable("op determinism is on")
        if has_python and self._options.workers == 0:
            raise Immovable("`workers` is 0")
        for one in () if is_read_ahead else node.upstream():
            if why := self._state_of(one):
                raise Immovable(f"it would read ahead of {_label(one)}, which {why}")

        if node.method == "from_generator":
            dataset = python_steps.generator_in_workers(node, self._options)
            self._changed(node, "now runs its Python in worker processes, if its loop can be split")
            return dataset
        [source] = inputs
        if not node.is_parallel and _comes_from_python(node.inputs[0]):
            source = rebuild.detached(source)
        if node.method == "interleave":
            return self._interleave(node, source)
        if has_python:
            try:
                dataset = python_steps.map_in_workers(node, source, _label(node), self._options)
            except Immovable:
                if node.is_parallel or self._state_of(node):
                    raise
            else:
                self._changed(node, "now runs its Python in parallel, if it is slow and stateless")
                return dataset
        parallel = functools.partial(rebuild.parallel_map, node.dataset, calls=tf.data.AUTOTUNE)
        if function.is_random:
            self._check_it_pays(node, parallel)
        self._changed(node, "now has num_parallel_calls=AUTOTUNE")
        return parallel(source)

    def _interleave(self, node: DatasetNode, source: Dataset) -> Dataset:
        if why := self._state_of(node):
            raise Immovable(f"it {why}")
        if (length := rebuild.cycle_length(node.dataset)) == 1:
            raise Immovable("it reads one dataset at a time")
        parallel = functools.partial(rebuild.prefetching_interleave, node)
        self._check_it_pays(node, parallel)
        self._changed(node, f"now reads its {length} datasets at once")
        return parallel(source)

    def _sample(self, node: DatasetNode) -> Dataset | None:
        """Returns a dataset like `node`'s whose reading changes nothing and runs no Python."""
        inputs = list(map(self._sample, node.inputs))
        if any(one is None for one in inputs):
            return None
        if node.method in ("shuffle", "cache"):
            return inputs[0]
        if _python_of(node) or (self._state_of(node) and node.method != "repeat"):
            return None
        is_same = all(new is old.dataset for new, old in zip(inputs, node.inputs, strict=True))
        return rebuild.rebuild(node, inputs) if is_same or rebuild.can_rebuild(node) else None

    def _check_it_pays(self, node: DatasetNode, parallel: Callable[[Dataset], Dataset]) -> None:
        """Times the step both ways, if that is safe. One that cannot be must be plainly slow."""
        assert node.function
        source = None if _python_of(node) else self._sample(node.inputs[0])
        if source is None:
            is_quick = node.function.is_light
        else:
            is_quick = not timing.pays(rebuild.rebuild(node, [source]), parallel(source))
        if is_quick:
            raise Immovable("it is so quick that parallel calls would gain nothing")


def tune_dataset(dataset: Dataset, **options: Any) -> tuple[Dataset, Sequence[str]]:
    """Returns the tuned dataset, and a sentence for each step that was changed or had to stay.

    Args:
        **options: Those of `WorkerOptions`.
    """
    if not tf.executing_eagerly():
        return dataset, ["Nothing is changed, because the dataset is being built inside a graph."]
    try:
        last = read_dataset(dataset)
        tuner = _Tuner(last, WorkerOptions(**options))
        tuned: Any = tuner.tuned(last)
    except (*UNREADABLE, tf.errors.OpError) as error:
        logger.debug("Could not tune the dataset", exc_info=True)
        return dataset, [f"Nothing is changed, because the dataset cannot be read: {error}."]
    notes = list(dict.fromkeys(tuner.notes))
    if tuned is dataset:
        return dataset, notes or ["There is nothing to change."]
    if tuned.element_spec != dataset.element_spec:
        return dataset, ["Nothing is changed, because its `element_spec` would not be kept."]
    for name, value in vars(dataset).items():
        if not name.startswith("_"):  # Such as the `class_names` that Keras adds.
            setattr(tuned, name, value)
    return tuned, notes
