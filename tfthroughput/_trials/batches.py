"""A batch of any framework's arrays, and the feed that repeats it."""

import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

GIVE_A_BATCH = "Pass one batch of it instead: try_settings(model, (x, y), batch_size=len(x))."


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Returns the batch with `function` applied to all in its tuples, lists and dicts but None."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, part) for key, part in batch.items()}
    if not isinstance(batch, tuple | list):
        return None if batch is None else function(batch)
    parts = [map_leaves(function, part) for part in batch]
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)


def leaves_of(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, batch)
    return leaves


def is_arrays(data: Any) -> bool:
    leaves = leaves_of(data)
    return bool(leaves) and all(len(getattr(leaf, "shape", ())) for leaf in leaves)


def size_of(batch: Any) -> int:
    """Returns how many samples a batch has, and raises if it is not a batch."""
    if not is_arrays(batch):
        raise ValueError(
            "`data` must give batches of arrays, as `fit` takes them. Is a call of batch() "
            f"missing? Received: a first element of {batch!r:.200}"
        )
    return int(leaves_of(batch)[0].shape[0])


def _joined(copies: list[Any]) -> Any:
    """Joins arrays in their own framework, so that those on a GPU stay there."""
    first, (tf, torch, jax) = copies[0], map(sys.modules.get, ("tensorflow", "torch", "jax"))
    if tf and tf.is_tensor(first):
        is_sparse = isinstance(first, tf.SparseTensor)
        return tf.sparse.concat(0, copies) if is_sparse else tf.concat(copies, 0)
    if torch and torch.is_tensor(first):
        return torch.cat(copies)
    return (jax.numpy if jax and isinstance(first, jax.Array) else np).concatenate(copies)


def tiled(batch: Any, times: int) -> Any:
    return batch if times == 1 else map_leaves(lambda leaf: _joined([leaf] * times), batch)


@dataclass(frozen=True)
class Feed:
    """Gives `fit` one batch over and over, in the way that the user's own data would come.

    Attributes:
        batch_size: The user's own.
        length: How many such batches an epoch has, if that is known.
    """

    batch: Any
    batch_size: int
    length: int | None

    def arguments(self, steps: int, scale: int) -> dict[str, Any]:
        """Returns `fit`'s arguments for an epoch of `steps` batches, `scale` times the size."""
        batch = tiled(self.batch, scale)
        return {"x": (batch for _ in itertools.repeat(None)), "steps_per_epoch": steps}
