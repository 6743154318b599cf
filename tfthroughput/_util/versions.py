"""What differs between the supported versions of TensorFlow (2.10 on), Keras and NumPy.

"Keras 2" is the `keras` package of TensorFlow 2.10 to 2.15, and `tf_keras` after that. Each
function asks what an object has, where it can, and none imports a framework.
"""

import ctypes
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

# Where Keras 2 keeps its modules: `keras/` up to 2.12, then `keras/src/` and `tf_keras/src/`.
_KERAS_2 = r"(tf_)?keras(/src)?"

# Files, with forward slashes, whose threads run a user's generator or `Sequence`.
FEEDER_FILES = re.compile(
    rf"/(from_generator_op|data_adapters/\w+|{_KERAS_2}/(utils/data_utils|engine/data_adapter))\.py$"
)
# Up to TensorFlow 2.11, `from_generator` shares a file with all of `tf.data`.
FEEDER_FUNCTIONS = frozenset({"generator_py_func", "generator_next_fn"})
# Keras's own files, except for its image loaders, which are a source like any other.
KERAS_FILES = rf"{_KERAS_2}/(?!src/|(legacy/)?preprocessing)\w+"
# Functions that are on the stack while a graph is traced or compiled.
COMPILER_FUNCTIONS = frozenset(
    {
        "_create_graph_function",
        "_create_concrete_function",
        "backend_compile",
        "backend_compile_and_load",
    }
)


def is_keras_2(model: Any) -> bool:
    """Whether a model is built on Keras 2, which may be imported beside Keras 3."""
    return any(
        re.search(r"keras(\.src)?\.engine\.training$", cls.__module__)
        for cls in type(model).__mro__
    )


def keras_backend() -> str | None:
    """The backend of the `keras` package; `None` until its import has finished."""
    keras = sys.modules.get("keras")
    if not hasattr(keras, "__version__"):
        return None
    if hasattr(config := getattr(keras, "config", None), "backend"):
        return str(config.backend())  # type: ignore[union-attr]
    return "tensorflow"


def uses_xla(model: Any) -> bool:
    """The model's `jit_compile`, which is private up to Keras 2.10."""
    return getattr(model, "jit_compile", getattr(model, "_jit_compile", None)) is True


def steps_per_execution(model: Any) -> int:
    """A number in Keras 3. In Keras 2 it is a variable, and private up to 2.13."""
    steps = getattr(model, "steps_per_execution", None)
    if steps is None:
        steps = getattr(model, "_steps_per_execution", None)
    return 1 if steps is None else int(steps.numpy() if hasattr(steps, "numpy") else steps) or 1


def epoch_enumerator(epochs: Any) -> str | None:
    """The name of the method through which `fit` gets its data, from its iterator over epochs.

    In turn: Keras 3.7 and later, Keras 3.0 to 3.6, and Keras 2.
    """
    names = ("_enumerate_iterator", "enumerate_epoch", "enumerate_epochs")
    return next((name for name in names if hasattr(epochs, name)), None)


def enumerates_batches(epochs: Any, backend: str) -> bool:
    """Whether that method yields lists of batches, not iterators: Keras 3.0 to 3.6, off TF."""
    return backend != "tensorflow" and epoch_enumerator(epochs) == "enumerate_epoch"


def waits_for_each_step(callbacks: Any, hook: str) -> bool:
    """Whether this `CallbackList` reads each step's result, and so waits for the device.

    Args:
        hook: `train`, `test` or `predict`.
    """
    if not hasattr(callbacks, "_batch_hooks_support_tf_logs"):
        return not getattr(callbacks, f"_async_{hook}", False)
    draws_bar = getattr(getattr(callbacks, "_progbar", None), "verbose", 0) == 1
    return not callbacks._batch_hooks_support_tf_logs or (draws_bar and hook != "predict")


def sync_devices(tf: Any) -> None:
    """Waits for the GPUs. Before TensorFlow 2.12, that takes a copy from each of them."""
    if sync := getattr(getattr(tf.test, "experimental", None), "sync_devices", None):
        sync()
        return
    for device in tf.config.list_logical_devices("GPU"):
        with tf.device(device.name):
            (tf.zeros(()) + 1).numpy()


def function_with_attributes(
    tf: Any, function: Callable[..., Any], attributes: Mapping[str, Any]
) -> Any:
    """A `tf.function` without AutoGraph. Its attributes are private up to TensorFlow 2.12."""
    if "experimental_attributes" in inspect.signature(tf.function).parameters:
        return tf.function(function, autograph=False, experimental_attributes=attributes)
    define = tf.__internal__.function.defun_with_attributes
    return define(function, attributes=attributes, autograph=False)


def with_static_shape(tf: Any, sparse: Any, shape: Any) -> Any:
    """`sparse`, known to have this shape. The oldest TensorFlows have no method for that."""
    if hasattr(sparse, "set_shape"):
        sparse.set_shape(shape)
    else:
        sparse._dense_shape_default = tf.TensorShape(shape)
    return sparse


class _ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`, of which only the deleter is needed."""

    _fields_ = (
        ("tensor", ctypes.c_uint64 * 6),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


@functools.cache
def _holding_the_gil(deleter: int) -> int | None:
    """The address of a C function that takes the GIL, and calls the one at `deleter`."""
    with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter)
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(with_gil)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # A tensor can outlive this module.
    return ctypes.cast(callback, ctypes.c_void_p).value


def to_dlpack(array: Any) -> Any:
    """An array's DLPack capsule. Before 1.24, NumPy crashes if one is freed without the GIL."""
    capsule = array.__dlpack__()
    if tuple(map(int, sys.modules["numpy"].__version__.split(".")[:2])) < (1, 24):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        managed = _ManagedTensor.from_address(address)
        managed.deleter = _holding_the_gil(managed.deleter)
    return capsule


def is_op_determinism_enabled() -> bool:
    """TensorFlow has a public switch for this, and no public way to read it."""
    return bool(sys.modules["tensorflow.python.framework.config"].is_op_determinism_enabled())
