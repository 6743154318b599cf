"""Calls the user's Python as `tf.data` would. Workers import this, so it loads no TensorFlow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


def _as_argument(value: Any) -> Any:
    """`numpy_function` passes a value with no axes as a NumPy scalar, or as `bytes`."""
    if isinstance(value, bytes):
        return value
    array = np.asarray(value)
    return array[()] if array.ndim == 0 else array


def _as_result(value: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind in "SUO" and np.dtype(dtype).hasobject:
        texts = np.asarray(value, object)
        encoded = [text.encode() if isinstance(text, str) else text for text in texts.flat]
        return np.array(encoded, object).reshape(texts.shape)
    if array.dtype != dtype:
        raise TypeError(
            f"The function given to numpy_function must return {np.dtype(dtype)}, as its `Tout` "
            f"says. Received: {array.dtype}"
        )
    return array


class PythonCall:
    """A `map_fn` for elements of (a dummy, the function's arguments, values to carry past it)."""

    def __init__(self, function: Callable[..., Any], count: int, dtypes: Sequence[Any]) -> None:
        self.function, self.count, self.dtypes = function, count, tuple(dtypes)

    def _call(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __call__(self, _: Any, *values: Any) -> tuple[Any, ...]:
        arguments = [_as_argument(value) for value in values[: self.count]]
        returned = self._call(*arguments)
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(self.dtypes):
            raise ValueError(
                f"The function given to numpy_function must return {len(self.dtypes)} values, as "
                f"its `Tout` says. Received: {len(results)}"
            )
        return (*map(_as_result, results, self.dtypes), *values[self.count :])


class TensorCall(PythonCall):
    """The same for `py_function`, which passes tensors and converts what is returned."""

    def _call(self, *arguments: Any) -> Any:
        import tensorflow as tf

        returned = self.function(*map(tf.convert_to_tensor, arguments))
        results = returned if isinstance(returned, tuple | list) else [returned]
        return [
            tf.convert_to_tensor(result, tf.as_dtype(dtype)).numpy()
            for result, dtype in zip(results, self.dtypes, strict=False)
        ]


class GeneratorCall:
    """An iterable whose every pass calls `function`, as `from_generator` does."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.function, self.arguments = function, tuple(arguments)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.function(*self.arguments))
