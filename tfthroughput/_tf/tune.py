"""Rebuilds a `tf.data` pipeline to give the same elements, in the same order, sooner.

It goes up from the last step for as long as each can be made again. A step gets parallel calls, or
worker processes, only if the order of its calls cannot change its results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config

from tfthroughput._core.dataset_graph import (
    CONVERTED,
    FILE_READERS,
    UNREADABLE,
    WAITING_CALLS,
    DatasetNode,
    read_dataset,
)
from tfthroughput._tf import python_steps, rebuild, timing
from tfthroughput._tf.python_steps import Convert, Dataset, Immovable, NeedsNoCore, TooQuick
from tfthroughput._tf.stateless import is_stateless, may_share_state
from tfthroughput._util import machine
from tfthroughput._util.log import logger
from tfthroughput._util.usercode import place

# These may stop before their input has ended.
_CUTS = ("take", "zip")


def _label(node: DatasetNode) -> str:
    return f"{node.name} at {place(*node.line)}" if node.line else node.name


def _may_hold_state(node: DatasetNode) -> bool:
    function = node.function
    if function is None:
        return False
    return function.writes_state or not all(map(is_stateless, function.python_functions))


def _is_worth_tuning(node: DatasetNode) -> bool:
    """TensorFlow itself makes a light `map` parallel, unless it is random."""
    function = node.function
    return bool(function and (node.method != "map" or not function.is_light or function.is_random))


def _sample(node: DatasetNode) -> Dataset | None:
    """A dataset like `node`'s whose reading changes nothing: no seed, no cache and no state."""
    if _may_hold_state(node) or node.method in (CONVERTED, "from_generator", "variant"):
        return None
    inputs = list(map(_sample, node.inputs))
    if any(one is None for one in inputs):
        return None
    if node.method in ("shuffle", "cache"):
        return inputs[0]
    is_same = all(new is old.dataset for new, old in zip(inputs, node.inputs, strict=True))
    return rebuild.rebuild(node, inputs) if is_same or rebuild.can_rebuild(node) else None


def _check_it_pays(node: DatasetNode, parallel: Callable[[Dataset], Dataset]) -> None:
    """Times the step both ways, if that is safe. One that cannot be timed must be plainly slow."""
    assert node.function
    source = None if _may_hold_state(node) else _sample(node.inputs[0])
    if source is None:
        is_quick = node.function.is_light
    else:
        is_quick = not timing.pays(rebuild.rebuild(node, [source]), parallel(source))
    if is_quick:
        raise TooQuick("it is so quick that parallel calls would gain nothing")


class _Tuner:
    """Tunes one pipeline.

    Attributes:
        notes: What has been changed, and what has stayed and why, in pipeline order.
    """

    def __init__(self, last: DatasetNode, convert: Convert) -> None:
        self.notes: list[str] = []
        self._quick: list[DatasetNode] = []
        self._convert, self._waiting_calls = convert, 0
        self._functions = [node.function for node in last.in_order() if node.function]
        self._has_writer = any(function.writes_state for function in self._functions)

    def tuned(self, node: DatasetNode, is_cut_short: bool = False) -> Dataset:
        """`node` and its upstream. `is_cut_short` means that a later step may not read it all."""
        if node.method == "from_generator":
            return self._generator(node, is_cut_short)
        if node.method in FILE_READERS:
            return node.dataset
        if not rebuild.can_rebuild(node):
            if any(not n.is_parallel and _is_worth_tuning(n) for n in node.upstream()):
                self._stays(node, "it cannot be rebuilt, and so does all that comes before it")
            return node.dataset
        inputs = [self.tuned(one, is_cut_short or node.method in _CUTS) for one in node.inputs]
        if node.method in ("map", "interleave") and _is_worth_tuning(node):
            try:
                self._check_order_is_free(node, is_cut_short)
                return (self._map if node.method == "map" else self._interleave)(node, *inputs)
            except Immovable as reason:
                self._quick += [node] * isinstance(reason, TooQuick)
                self._stays(node, str(reason))
        return rebuild.rebuild(node, inputs)

    def _stays(self, node: DatasetNode, why: str) -> None:
        self.notes.append(f"{_label(node)} stays as it is, because {why}.")

    def _check_order_is_free(self, node: DatasetNode, is_cut_short: bool) -> None:
        function = node.function
        assert function
        if node.is_parallel and not function.python_functions:
            return
        if function.writes_state or (function.reads_state and self._has_writer):
            raise Immovable("it holds state in a variable or a table")
        if getattr(node.dataset, "_force_synchronous", False):
            raise Immovable("it has synchronous=True")
        if function.is_random and config.is_op_determinism_enabled():
            raise Immovable("it is random, and op determinism is on")
        others = [p for f in self._functions if f is not function for p in f.python_functions]
        if any(
            may_share_state(own, other) for own in function.python_functions for other in others
        ):
            raise Immovable("its Python may share state with that of another step")
        if is_cut_short and any(map(_may_hold_state, node.in_order())):
            raise Immovable(
                "reading ahead of a later take() or zip() could change what a step holds"
            )

    def _changed(self, node: DatasetNode, how: str) -> None:
        is_random = node.function and node.function.is_random
        draws = " Its random draws keep their distribution." if is_random else ""
        self.notes.append(f"{_label(node)} {how}.{draws}")

    def _in_workers(self, node: DatasetNode, move: Callable[[], python_steps.Moved]) -> Dataset:
        try:
            moved = move()
        except Immovable:
            raise
        except Exception as error:  # The user's own code has run, and may raise anything.
            logger.debug("Could not move %s to workers", node.name, exc_info=True)
            gist = str(error).strip().partition("\n")[0][:200]
            raise Immovable(f"trying it in workers raised {type(error).__name__}: {gist}") from None
        if moved.is_parallel:
            self._changed(node, "now runs its Python in worker processes")
        else:
            self.notes.append(f"{_label(node)} still runs serially.")
        return moved.dataset

    def _generator(self, node: DatasetNode, is_cut_short: bool) -> Dataset:
        try:
            self._check_order_is_free(node, is_cut_short)
            return self._in_workers(
                node, lambda: python_steps.generator_in_workers(node, self._convert)
            )
        except Immovable as reason:
            self._stays(node, str(reason))
            return node.dataset

    def _map(self, node: DatasetNode, source: Dataset) -> Dataset:
        assert node.function
        if node.function.python_functions:
            sample = None if _may_hold_state(node) else _sample(node.inputs[0])
            try:
                return self._in_workers(
                    node, lambda: python_steps.map_in_workers(node, source, self._convert, sample)
                )
            except NeedsNoCore as reason:
                calls = max(WAITING_CALLS, int(getattr(node.dataset, "_num_parallel_calls", 1)))
                if not reason.waits:
                    raise
                self._waiting_calls += calls
                self._changed(node, f"mostly waits, and now has num_parallel_calls={calls}")
                return rebuild.parallel_map(node.dataset, source, calls)
            except Immovable as reason:
                if node.is_parallel or _may_hold_state(node):
                    raise
                self.notes.append(f"{_label(node)} keeps its Python in this process: {reason}.")
        if node.is_parallel:
            calls = int(node.dataset._num_parallel_calls)
            is_safe = not (self._has_writer or config.is_op_determinism_enabled())
            if not (0 < calls < machine.usable_cores() and is_safe):
                return rebuild.rebuild(node, [source])
        parallel = functools.partial(rebuild.parallel_map, node.dataset, calls=tf.data.AUTOTUNE)
        if node.function.is_random:
            _check_it_pays(node, parallel)
        self._changed(node, "now has num_parallel_calls=AUTOTUNE")
        return parallel(source)

    def _interleave(self, node: DatasetNode, source: Dataset) -> Dataset:
        if _may_hold_state(node):
            raise Immovable("its Python may hold state, which cannot be checked there")
        if (length := rebuild.cycle_length(node.dataset)) == 1:
            return rebuild.rebuild(node, [source])
        parallel = functools.partial(rebuild.parallel_interleave, node.dataset)
        _check_it_pays(node, parallel)
        if node.function and node.function.python_functions:
            self._waiting_calls += length
        self._changed(node, f"now reads its {length} datasets at once")
        return parallel(source)

    def prefetched(self, last: DatasetNode, dataset: Dataset) -> Dataset:
        """`dataset`, ending in a prefetch if that can help and cannot change what it reads."""
        while last.method == "with_options":
            [last] = last.inputs
        slow = [node for node in last.in_order() if all(node is not one for one in self._quick)]
        if last.method in ("prefetch", CONVERTED) or not any(map(_is_worth_tuning, slow)):
            return dataset
        if self._has_writer or any(function.reads_state for function in self._functions):
            return dataset
        self.notes.append("The pipeline now ends with prefetch(AUTOTUNE).")
        return dataset.prefetch(tf.data.AUTOTUNE)

    def with_threads(self, dataset: Dataset) -> Dataset:
        """`dataset`, with a thread for each call that waits. TensorFlow has only one a core."""
        if not self._waiting_calls or dataset.options().threading.private_threadpool_size:
            return dataset
        options = tf.data.Options()
        options.threading.private_threadpool_size = self._waiting_calls + machine.usable_cores()
        return dataset.with_options(options)


def tune_dataset(dataset: Dataset, convert: Convert) -> tuple[Dataset, Sequence[str]]:
    """The tuned dataset, and a sentence for each step that was changed or had to stay.

    Args:
        convert: `to_tf_dataset`, with any options that the workers should have.
    """
    if not tf.executing_eagerly():
        return dataset, ["Nothing is changed, because the dataset is being built inside a graph."]
    try:
        last = read_dataset(dataset)
        tuner = _Tuner(last, convert)
        tuned: Any = tuner.with_threads(tuner.prefetched(last, tuner.tuned(last)))
    except (*UNREADABLE, tf.errors.OpError) as error:
        logger.debug("Could not tune the dataset", exc_info=True)
        return dataset, [f"Nothing is changed, because the dataset cannot be read: {error}."]
    if tuned is dataset:
        return dataset, tuner.notes or ["There is nothing to change."]
    for name, value in vars(dataset).items():
        if not name.startswith("_"):  # Such as the `class_names` that Keras adds.
            setattr(tuned, name, value)
    return tuned, tuner.notes
