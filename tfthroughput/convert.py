"""`to_tf_dataset`, `tune` and `explain`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tfthroughput._core import seeding
from tfthroughput._core.dataset_graph import tuned_datasets
from tfthroughput._data.options import checked
from tfthroughput._data.plan import Plan
from tfthroughput._data.trial import dry_run
from tfthroughput._state.source import source_of
from tfthroughput._tf.bridge import GraphLoader
from tfthroughput._util.notices import printable
from tfthroughput._util.requirements import needed_by

if TYPE_CHECKING:
    import tensorflow as tf


def to_tf_dataset(
    source: Any,
    *,
    workers: int | str = "auto",
    seed: int | None = None,
    output_signature: Any = None,
    shards: Iterable[Any] | None = None,
    cache: bool | str | os.PathLike[str] | None = None,
    reuse: bool | int | str | os.PathLike[str] | None = None,
    shuffle: bool | None = None,
    shuffle_buffer: int | None = None,
    map_fn: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    prefetch: int | None = None,
    input_context: Any = None,
    executor: str | None = None,
    restart: bool | None = None,
    start: Any = None,
) -> "tf.data.Dataset":
    """Runs a Python data source in worker processes, as a `tf.data.Dataset`.

    The source needs no edit. If it cannot run in parallel without changing its data, it runs in
    one piece, and a warning says why. The stages are: source, `cache`, `shuffle_buffer`, `map_fn`,
    `batch_size`, `prefetch`.

    Example:

    ```python
    model.fit(to_tf_dataset(my_generator(files, 32)), steps_per_epoch=500)
    ```

    Args:
        source: A generator, a generator function, an object with `__len__` and `__getitem__`
            (such as a `PyDataset`), any iterable, or a callable that returns one batch a call.
            A `tf.data.Dataset` is tuned as by `tune`, and takes `workers`, `seed` and `executor`.
        workers: How many worker processes to use, up to 1,024. `"auto"` adapts to the load, the
            cores and the free memory. `0` runs the source untouched in this process. From 1 up,
            the number never changes the data.
        seed: Fixes the source's random draws. By default, one draw from NumPy's global state.
        output_signature: `tf.TensorSpec`s for one element. By default they are inferred from the
            first few, with the first axis left open.
        shards: Arguments to call `source` with, one each. The calls run side by side, and their
            elements are interleaved.
        cache: `True` to keep the first epoch in memory, or a folder to keep it in.
        reuse: Keeps each sample's fixed work, such as decoding and resizing, for later epochs.
            Shuffling and augmentation stay live, and the batches are the same. `True` uses a share
            of free memory, a size such as `"4GiB"` sets the budget, and a `Path` keeps the results
            in that folder for later runs.
        shuffle: Whether an indexed source is read in a new order in each epoch. By default that
            follows `fit`'s own `shuffle` for a `PyDataset` or a `Sequence`, and is off elsewhere.
        shuffle_buffer: Shuffles elements within a buffer of this many.
        map_fn: Gets each element as NumPy arrays, unpacked if it is a tuple, and returns a new
            one. It runs in workers, after the cache.
        batch_size: Treats elements as samples, and stacks this many.
        drop_remainder: Whether to drop the last of those batches if it is short.
        prefetch: How many elements `tf.data` holds ready. The default is 2.
        input_context: A `tf.distribute.InputContext`. Each host then gets its own share.
        executor: `"ray"` runs the workers as Ray actors. The default is `"local"`.
        restart: Whether an iteration starts from the beginning. By default a generator or another
            iterator goes on where it stopped, as it does in plain Python, and any other source
            starts again. So do Keras's `evaluate`, `predict` and validation.
        start: How many batches to skip, over all epochs, to resume a run that had this `seed`. A
            variable, such as `model.optimizer.iterations`, is read when iteration begins.

    Returns:
        A `tf.data.Dataset`. Each iteration over it is one epoch of the source, or the rest of one.
        It also has the source's own attributes, such as `classes` and `reset()`.
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    if _is_dataset(source):
        _check_options_for_a_dataset(options)
        return _tuned(source, workers=workers, seed=seed, executor=executor)
    return dataset_from(GraphLoader, source, options)


def dataset_from(kind: type[GraphLoader], source: Any, options: dict[str, Any]) -> Any:
    """Returns the dataset that reads a new loader of this kind."""
    with needed_by("to_tf_dataset"):
        from tfthroughput._tf import graph, keras_adapters

    keras_adapters.install()
    loader = kind(source, **options)
    try:
        return graph.build(loader, loader._shared.spec)
    except BaseException:
        loader.close()
        raise


def tune(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """Makes a `tf.data` pipeline faster, and prints each change.

    A `map` or an `interleave` gets parallel calls, and slow Python in `numpy_function`,
    `py_function` and `from_generator` moves to worker processes. A step stays as it is if:

    - It uses a variable, as Keras's random layers do, changes a table, reads a dataset made outside
      it, or may share state with another step.
    - It draws seeded random numbers, or op determinism is on.
    - Its Python keeps changing state, writes a file, reads a pipe or cannot be copied. A
      `from_generator` or an `interleave` stays if it even might keep state; pass such a generator
      to `to_tf_dataset`.
    - It would read ahead of a step with state, and no later `prefetch` does so already.
    - It comes before a step that cannot be rebuilt. These can: `map`, `filter`, `flat_map`, a
      serial `interleave`, `shuffle`, `batch`, `padded_batch`, `unbatch`, `cache`, `repeat`, `take`,
      `skip`, `shard`, `prefetch`, `zip`, `concatenate`, `with_options` and `assert_cardinality`. A
      `shuffle` or a memory `cache` cannot if it follows a converted source, or over 256 MB of data
      in memory.

    Example:

    ```python
    model.fit(tune(dataset), epochs=10)
    ```

    Args:
        dataset: The pipeline. It is not changed.

    Returns:
        A dataset that differs only in speed, and in which unseeded random numbers are drawn.
    """
    if not _is_dataset(dataset):
        raise TypeError(
            "`tune` needs a `tf.data.Dataset`. For a Python source, use `to_tf_dataset`. "
            f"Received: an object of type {type(dataset).__name__}"
        )
    return _tuned(dataset)


def _is_dataset(source: Any) -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(source, tensorflow.data.Dataset)


def _check_options_for_a_dataset(options: dict[str, Any]) -> None:
    defaults = to_tf_dataset.__kwdefaults__ or {}
    given = {name for name, value in options.items() if value is not defaults[name]}
    if others := sorted(given - {"workers", "seed", "executor"}):
        raise TypeError(
            f"`{others[0]}` is for Python sources. Build a tf.data.Dataset with its own methods, "
            "such as `.cache()` and `.batch()`, and then pass it with no such option."
        )
    with seeding.borrowed(0):  # A wrong value must raise, and not only keep a step from moving.
        checked(**{name: value for name, value in options.items() if name != "output_signature"})


def _tuned(dataset: "tf.data.Dataset", **options: Any) -> "tf.data.Dataset":
    from tfthroughput._tf.tune import tune_dataset

    tuned, notes = tune_dataset(dataset, **options)
    tuned_datasets.add(tuned)
    for note in notes:
        print(printable(f"tune: {note}"))
    return tuned


def explain(source: Any, **options: Any) -> Plan:
    """Says how `to_tf_dataset` would run a source, and why.

    It tries the first few batches on copies of the source. One that cannot be copied is not run.

    Example:

    ```python
    print(explain(my_generator(files, 32)))
    ```

    Args:
        source: As for `to_tf_dataset`.
        **options: As for `to_tf_dataset`.

    Returns:
        The `Plan`.
    """
    arguments = inspect.signature(to_tf_dataset).bind(source, **options)
    arguments.apply_defaults()
    given = {name: value for name, value in arguments.kwargs.items() if name != "output_signature"}
    with seeding.borrowed(0):  # Explaining takes no draw from the user's random state.
        checked_options = checked(**given)
    return dry_run(source_of(source, checked_options.shards), checked_options)
