"""Saves all that training changes, and puts it back."""

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfthroughput._core import seeding
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_library, is_users_function

_DEPTH, _MOST_ITEMS = 6, 5000


def layers_of(model: Any) -> list[Any]:
    """Returns the model and every layer inside it."""
    return list(model._flatten_layers())


def is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "apply_gradients") and hasattr(type(value), "get_config")


def _named_outside(method: Any) -> dict[str, Any]:
    """Returns the globals and the enclosing functions' variables that a method names."""
    with tolerating("read a method's names", TypeError, ValueError):  # No function, or a free name.
        outside = inspect.getclosurevars(inspect.unwrap(method))
        return {**outside.globals, **outside.nonlocals}
    return {}


def _parts(value: Any) -> Iterable[Any]:
    """Returns what a container, or a function or an object of the user's, leads to."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return itertools.islice(parts, _MOST_ITEMS)
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if hasattr(type(value), "python_function"):  # A `tf.function`.
        return [value.python_function]
    if inspect.isfunction(value):
        return _named_outside(value).values() if is_users_function(inspect.unwrap(value)) else ()
    if isinstance(value, type | types.ModuleType) or is_optimizer(value):
        return ()
    own = [vars(kind) for kind in type(value).__mro__ if not is_library(kind.__module__)]
    is_layer = hasattr(type(value), "_flatten_layers")
    methods = (member for members in own for name, member in members.items() if name != "__init__")
    attributes = getattr(value, "__dict__", {}).values() if own or is_layer else ()
    return [*filter(callable, methods), *attributes, *(value.variables if is_layer else ())]


def _reached_from(model: Any) -> list[Any]:
    """Returns all that the model's layers, loss and own code can reach, as far as `_parts` goes."""
    found = {id(layer): layer for layer in layers_of(model)}
    newest = list(found.values())
    for _ in range(_DEPTH):
        parts = {id(part): part for value in newest for part in _parts(value)}
        newest = [part for key, part in parts.items() if key not in found]
        found |= parts
    return list(found.values())


def check_optimizers(model: Any) -> None:
    """Raises if training may use an optimizer that a trial cannot swap for a copy."""
    for name, value in _named_outside(model.train_step).items():
        if is_optimizer(value):
            raise ValueError(
                f"The model's `train_step` uses the optimizer `{name}`, which the trials would "
                f"change. Keep it on the model, and use it there as `self.{name}`."
            )
    swapped = {id(value) for layer in layers_of(model) for value in vars(layer).values()}
    is_custom = is_users_function(inspect.unwrap(type(model).train_step))
    for value in _reached_from(model) if is_custom else ():
        if is_optimizer(value) and id(value) not in swapped:
            raise ValueError(
                f"The model keeps an optimizer ({type(value).__name__}) in a list, a dict or a "
                "helper, where the trials would change it. Give each an attribute of the model, "
                "such as `self.g_optimizer`, and use it from there."
            )


@contextlib.contextmanager
def variables_kept(variables: Iterable[Any]) -> Iterator[None]:
    """Gives the variables their values back. The copies are kept in the host's memory."""
    unique = {id(variable): variable for variable in variables}.values()
    saved = [(variable, np.array(variable.numpy())) for variable in unique]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


@contextlib.contextmanager
def _buffers_kept(model: Any) -> Iterator[None]:
    """Keras does not track the buffers of PyTorch's own layers, such as a batch norm's means."""
    buffers = model.buffers() if hasattr(type(model), "register_buffer") else ()
    saved = [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)


@contextlib.contextmanager
def attributes_kept(owners: Iterable[Any]) -> Iterator[None]:
    """Gives the objects their own attributes back, behind the back of Keras's tracking."""
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for attributes, old in saved:
            attributes.clear()
            attributes.update(old)


def _python_streams() -> list[Any]:
    """Returns the global generators of Python and NumPy, and TensorFlow's seeders."""
    streams = list(seeding.SHARED)
    if context := sys.modules.get("tensorflow.python.eager.context"):
        streams.append(getattr(context.context(), "_rng", None))
    for name in ("tf_keras.src.backend", "keras.src.backend", "keras.backend"):
        seeds = getattr(sys.modules.get(name), "_SEED_GENERATOR", None)
        streams.append(getattr(seeds, "generator", None))
    return [stream for stream in streams if stream is not None]


def _variable_streams() -> list[Any]:
    """Returns the variables of Keras's and TensorFlow's global generators, if they exist."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    stateful = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    generators = (
        state and state.get_global_attribute("global_seed_generator"),
        stateful and stateful.global_generator,
    )
    return [generator.state for generator in generators if generator is not None]


def _torch_streams_kept() -> contextlib.AbstractContextManager[None]:
    """Covers the CPU's generator and, if CUDA has started, each card's."""
    if not (torch := sys.modules.get("torch")):
        return contextlib.nullcontext()
    return torch.random.fork_rng(range(len(torch.cuda.default_generators)))


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    saved = [(stream, seeding.random_state(stream)) for stream in _python_streams()]
    try:
        with variables_kept(_variable_streams()), _torch_streams_kept():
            yield
    finally:
        for stream, state in saved:
            seeding.set_random_state(stream, state)


def _variables_of(model: Any) -> list[Any]:
    """Returns weights, seeds and metrics, with the variables that Keras does not track."""
    variables = [variable for metric in model.metrics for variable in metric.variables]
    for value in _reached_from(model):
        if type(value).__name__ == "Generator" and hasattr(value, "state"):
            value = value.state
        if hasattr(type(value), "assign") and hasattr(type(value), "numpy"):
            variables.append(value)
    return variables


@contextlib.contextmanager
def values_kept(model: Any) -> Iterator[None]:
    """Gives all the variables that the model has now their values back."""
    with variables_kept(_variables_of(model)), _buffers_kept(model):
        yield


def _refuse_to_build(name: str, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        f"The layer `{name}` is not built until training calls it, so there are no weights to put "
        "back after the trials. Train for one step first, or call that layer on a batch."
    )


@contextlib.contextmanager
def model_kept(model: Any) -> Iterator[None]:
    """Lets the model be trained and its settings changed, and then undoes it.

    Its optimizers are not saved. A trial puts copies in their place.
    """
    with values_kept(model), attributes_kept(layers := layers_of(model)):
        for layer in layers:
            is_container = hasattr(layer, "fit") or hasattr(layer.build, "_is_default")
            if not layer.built and not is_container:
                vars(layer)["build"] = functools.partial(_refuse_to_build, layer.name)
        try:
            yield
        finally:
            model.reset_metrics()  # Some have only now made their variables.
            if hasattr(model, "zero_grad"):
                model.zero_grad()
