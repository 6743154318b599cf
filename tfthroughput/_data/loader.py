"""`Loader`: the converter, for any training loop."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._core.spec import ElementSpec, spec_of
from tfthroughput._data.epochs import Epochs
from tfthroughput._data.iterator import LoaderIterator
from tfthroughput._data.options import checked
from tfthroughput._data.pipeline import Pipeline
from tfthroughput._state.source import source_of


class Loader:
    """Runs a Python data source in worker processes, and gives its batches as NumPy arrays.

    The source needs no edit. If it cannot run in parallel without changing its data, it runs in
    one piece, and a warning says why. The stages are: source, `cache`, `shuffle_buffer`, `map_fn`,
    `batch_size`, `prefetch`. Each `for` loop over the loader is one epoch. TensorFlow is not
    imported.

    Example:

    ```python
    with Loader(my_generator(files, 32), seed=1) as loader:
        for images, labels in loader:
            train_step(images, labels)
    ```

    Args:
        source: A generator, a generator function, an object with `__len__` and `__getitem__`
            (such as a `PyDataset`), any iterable, or a callable that returns one batch a call.
        workers: How many worker processes to use, up to 1,024. `"auto"` adapts to the load, the
            cores and the free memory. `0` runs the source untouched in this process. From 1 up,
            the number never changes the data.
        seed: Fixes the source's random draws. By default, one draw from NumPy's global state.
        output_signature: The `shape` and `dtype` of each field of one element, as `tf.TensorSpec`s
            or the like. Every element is checked against them, and cast.
        shards: Arguments to call `source` with, one each. The calls run side by side, and their
            elements are interleaved.
        cache: `True` to keep the first epoch in memory, or a folder to keep it in.
        reuse: Keeps each sample's fixed work, such as decoding and resizing, for later epochs.
            Shuffling and augmentation stay live, and the batches are the same. `True` uses a share
            of free memory, a size such as `"4GiB"` sets the budget, and a `Path` keeps the results
            in that folder for later runs.
        shuffle_buffer: Shuffles elements within a buffer of this many.
        map_fn: Gets each element as NumPy arrays, unpacked if it is a tuple, and returns a new
            one. It runs in workers, after the cache.
        batch_size: Treats elements as samples, and stacks this many. The remainder is kept.
        prefetch: How many batches to hold ready. The default is 2.
        input_context: A `tf.distribute.InputContext`, or any object with `input_pipeline_id` and
            `num_input_pipelines`. Each host then gets its own share.
        executor: `"ray"` runs the workers as Ray actors. The default is `"local"`.
        restart: Whether an iteration starts from the beginning. With `False`, it goes on exactly
            where the last one stopped.
        start: How many batches to skip, over all epochs, to resume a run that had this `seed`. A
            variable, such as `model.optimizer.iterations`, is read when iteration begins.
    """

    _FIRST_ELEMENTS = 1  # How many are read by the call itself.

    def __init__(
        self,
        source: Any,
        *,
        workers: int | str = "auto",
        seed: int | None = None,
        output_signature: Any = None,
        shards: Iterable[Any] | None = None,
        cache: bool | str | os.PathLike[str] | None = None,
        reuse: bool | int | str | os.PathLike[str] | None = None,
        shuffle_buffer: int | None = None,
        map_fn: Callable[..., Any] | None = None,
        batch_size: int | None = None,
        prefetch: int | None = None,
        input_context: Any = None,
        executor: str | None = None,
        restart: bool = True,
        start: Any = None,
    ) -> None:
        options = checked(
            workers=workers,
            seed=seed,
            shards=shards,
            cache=cache,
            reuse=reuse,
            shuffle_buffer=shuffle_buffer,
            map_fn=map_fn,
            batch_size=batch_size,
            prefetch=prefetch,
            input_context=input_context,
            executor=executor,
            restart=restart,
            start=start,
        )
        given = None if output_signature is None else spec_of(output_signature)
        pipeline = Pipeline(source_of(source, options.shards), options)
        try:
            first = pipeline.first_epoch(self._FIRST_ELEMENTS)
        except BaseException:
            pipeline.close()
            raise
        self._epochs = Epochs(pipeline, first)
        self._stream: LoaderIterator | None = None
        self._finalizer = weakref.finalize(self, self._epochs.close)
        try:
            blocks = first.output.first(self._FIRST_ELEMENTS)
            given = given and given.tried_on(blocks[0], is_batched=bool(batch_size))
            self._epochs.spec = self._settle_spec(given, blocks)
        except BaseException:
            self.close()
            raise

    def _settle_spec(self, given: ElementSpec | None, first: list[Block]) -> ElementSpec | None:
        """What to check elements against, once the first have been read."""
        return given

    def __iter__(self) -> LoaderIterator:
        if self._epochs.is_exclusive:
            self._stream = None
        return LoaderIterator(self._epochs, self, max(1, self._epochs.pipeline.options.prefetch))

    def __next__(self) -> Any:
        """The next batch, as from a generator. After `StopIteration`, the next epoch begins."""
        if self._stream is None:
            self._stream = LoaderIterator(
                self._epochs, None, self._epochs.pipeline.options.prefetch or 1
            )
        try:
            return next(self._stream)
        except Exception:
            self._stream = None
            raise

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, as plain JSON data."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from a `state_dict()`, whose seed this loader takes."""
        self._epochs.load_state_dict(state)
        self._stream = None

    def __len__(self) -> int:
        if (length := self._epochs.pipeline.length) is None:
            raise TypeError("This loader's length is not known: its source has no `__len__`.")
        return length

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Ends the workers and frees their memory. Dropping the loader does the same."""
        self._finalizer()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
