"""`Loader`: the converter, for any training loop."""

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfthroughput._core.elements import Block
from tfthroughput._core.spec import ElementSpec, spec_of
from tfthroughput._data import resume
from tfthroughput._data.bookmarks import Bookmark, bookmark_of
from tfthroughput._data.epochs import Epochs
from tfthroughput._data.forwarding import ForwardsToSource
from tfthroughput._data.iterator import Conform, LoaderIterator
from tfthroughput._data.loans import private_iterators
from tfthroughput._data.options import Options, checked
from tfthroughput._data.outline import Outline, outline_of
from tfthroughput._data.pipeline import Epoch, Pipeline
from tfthroughput._data.reading import Reading
from tfthroughput._data.trial import first_epoch
from tfthroughput._state.kinds import is_image_iterator
from tfthroughput._state.source import Source, source_of
from tfthroughput._util.usercode import is_library


@dataclass
class _Shared:
    """What the loaders that are wrapped round one generator in the same way have in common.

    Attributes:
        arguments: Their class and their options.
        spec: What elements are checked against, if anything.
        is_small: Whether the first elements were small.
    """

    arguments: dict[str, Any]
    outline: Outline
    spec: Any = None
    is_small: bool = False
    users: int = 0


_shared_by: "weakref.WeakKeyDictionary[Epochs, _Shared]" = weakref.WeakKeyDictionary()


def _is_same(one: Any, other: Any) -> bool:
    is_comparable = isinstance(one, int | str | os.PathLike | tuple) or hasattr(one, "value_type")
    return one is other or (is_comparable and type(one) is type(other) and one == other)


def _leave(epochs: Epochs, shared: _Shared, may_linger: bool) -> None:
    shared.users -= 1
    if not shared.users and may_linger:
        epochs.drop()
    elif not shared.users:
        epochs.close()


class Loader(ForwardsToSource):
    """Runs a Python data source in worker processes, and gives its batches.

    The source needs no edit. If it cannot run in parallel without changing its data, it runs in
    one piece, and a warning says why. The stages are: source, `cache`, `shuffle_buffer`, `map_fn`,
    `batch_size`, `prefetch`. Each `for` loop over the loader is one epoch, or the rest of one.
    The loader has the source's own attributes too. TensorFlow is not imported.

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
        shuffle: Whether an indexed source is read in a new order in each epoch. By default that
            follows `fit`'s own `shuffle` for a `PyDataset` or a `Sequence`, and is off elsewhere.
        shuffle_buffer: Shuffles elements within a buffer of this many.
        map_fn: Gets each element as NumPy arrays, unpacked if it is a tuple, and returns a new
            one. It runs in workers, after the cache.
        batch_size: Treats elements as samples, and stacks this many.
        drop_remainder: Whether to drop the last of those batches if it is short.
        prefetch: How many batches to hold ready. The default is 2.
        input_context: A `tf.distribute.InputContext`, or any object with `input_pipeline_id` and
            `num_input_pipelines`. Each host then gets its own share.
        executor: `"ray"` runs the workers as Ray actors. The default is `"local"`.
        restart: Whether an iteration starts from the beginning. By default a generator or another
            iterator goes on where it stopped, as it does in plain Python, and any other source
            starts again. So do Keras's `evaluate`, `predict` and validation.
        start: How many batches to skip, over all epochs, to resume a run that had this `seed`. A
            variable, such as `model.optimizer.iterations`, is read when iteration begins.
    """

    _FIRST_ELEMENTS = 1  # How many are read by the call itself.
    _READS_AHEAD_HERE = False  # Whether a source that stays in this process always gets a thread.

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
    ) -> None:
        given = {name: v for name, v in locals().items() if name not in ("self", "source")}
        options = checked(**{name: v for name, v in given.items() if name != "output_signature"})
        if self._READS_AHEAD_HERE:
            options = replace(options, reads_ahead_here=True)
        signature = None if output_signature is None else spec_of(output_signature)
        private = private_iterators(source)  # Before any of our objects refers to them.
        is_loader = isinstance(source, Loader)
        kind = Source("iterable", source) if is_loader else source_of(source, options.shards)
        has_attributes = not (inspect.isgenerator(source) or inspect.isroutine(source))
        self._source = source if has_attributes else None
        self._stream: LoaderIterator | None = None
        bookmark = bookmark_of(source) if kind.is_iterator and not options.restart else None
        if bookmark:
            bookmark.private |= private
        arguments = {**given, "class": type(self)}
        if not (bookmark and kind.kind == "generator" and self._join(bookmark, arguments)):
            self._start(kind, options, bookmark, arguments, signature)

    def _use(self, epochs: Epochs, shared: _Shared) -> None:
        self._epochs, self._shared = epochs, shared
        shared.users += 1
        self._finalizer = weakref.finalize(self, _leave, epochs, shared, True)

    def _join(self, bookmark: Bookmark, arguments: dict[str, Any]) -> bool:
        """Shares the workers of the loader that is in mid-epoch, if that had the same options."""
        epochs = bookmark.holder
        if epochs is None or not epochs.has_stopped_early:
            return False
        shared = _shared_by[epochs]
        if not all(_is_same(value, shared.arguments[name]) for name, value in arguments.items()):
            return False
        bookmark.stop_lingering(closes=False)
        if not epochs.is_closed:
            self._use(epochs, shared)
        return not epochs.is_closed

    def _start(
        self,
        source: Source,
        options: Options,
        bookmark: Bookmark | None,
        arguments: dict[str, Any],
        signature: ElementSpec | None,
    ) -> None:
        shared, has_begun = _Shared(arguments, outline_of(source)), False
        try:
            pipeline, first = self._first_epoch(source, options, bookmark)
        except Exception:
            hook = getattr(type(source.value), "on_epoch_begin", None)
            if source.kind != "indexed" or not hook or is_library(hook.__module__):
                raise
            source.value.on_epoch_begin()  # It may make what the batches need.
            (pipeline, first), has_begun = self._first_epoch(source, options, bookmark), True
        self._use(Epochs(pipeline, first, bookmark, has_begun), shared)
        _shared_by[self._epochs] = shared
        try:
            blocks = first.output.first(self._FIRST_ELEMENTS)
            given = signature and signature.tried_on(blocks[0], is_batched=bool(options.batch_size))
            shared.spec = self._settle_spec(given, blocks)
        except BaseException:
            self.close()
            raise

    def _pipeline(self, source: Source, options: Options) -> Pipeline:
        return Pipeline(source, options)

    def _first_epoch(
        self, source: Source, options: Options, bookmark: Bookmark | None
    ) -> tuple[Pipeline, Epoch]:
        with contextlib.ExitStack() as cleanup:
            pipeline = cleanup.enter_context(contextlib.closing(self._pipeline(source, options)))
            first = first_epoch(pipeline, self._FIRST_ELEMENTS, bookmark)
            cleanup.pop_all()
        return pipeline, first

    def _settle_spec(self, given: ElementSpec | None, first: list[Block]) -> ElementSpec | None:
        """Returns what to check elements against, once the first have been read."""
        return given

    def _source_now(self) -> Any:
        return self._source

    def _iterator(
        self, reading: Reading, conform: Conform | None, ahead: int | None = None
    ) -> LoaderIterator:
        ahead = ahead or max(1, self._epochs.pipeline.options.prefetch)
        return LoaderIterator(self._epochs, self, reading, ahead, conform)

    def _make_way(self) -> None:
        """Ends the iterator behind `next`, if it cannot be read beside a new one."""
        if self._epochs.is_exclusive and not self._epochs.reading().continues:
            self._stream = None

    def __iter__(self) -> LoaderIterator:
        self._make_way()
        spec = self._shared.spec
        return self._iterator(self._epochs.reading(), spec and spec.conform)

    def __next__(self) -> Any:
        """Returns the next batch, as a generator does. After `StopIteration`, an epoch begins."""
        if is_image_iterator(type(self._source)):
            return self._next_of_flow(self._source)
        return self._step()

    def _step(self) -> Any:
        if self._stream is None:
            epochs, spec = self._epochs, self._shared.spec and self._shared.spec.loosened()
            reading, ahead = (
                replace(epochs.reading(), peek_limit=0),
                epochs.pipeline.options.prefetch,
            )
            self._stream = LoaderIterator(epochs, None, reading, ahead or 1, spec and spec.conform)
        try:
            return next(self._stream)
        except Exception:
            self._stream = None
            raise

    def _next_of_flow(self, flow: Any) -> Any:
        """An `ImageDataGenerator`'s flow never ends, and `reset` sets its `batch_index` to 0."""
        if self._stream and not flow.batch_index:
            if self._stream.place:
                self._stream.close()
                self._epochs.hooks.end()
            self._stream = None
        batch = self._step()
        place = self._stream and self._stream.place
        flow.batch_index = place[1] if place else 0
        return batch

    def __getitem__(self, index: Any) -> Any:
        """Returns the source's own item, loaded in this process."""
        options = self._epochs.pipeline.options
        if self._source is None or options.batch_size or options.map_fn:
            raise TypeError(
                "A loader has an index only if its source has, with no `batch_size` or `map_fn`. "
                "Use `next(iter(loader))` for a first batch."
            )
        return self._source[index]

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was delivered, as plain JSON data."""
        return self._epochs.state().to_dict(self._epochs.pipeline.options, self._shared.outline)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from a `state_dict()`, whose seed this loader takes."""
        options = self._epochs.pipeline.options
        self._epochs.load_state(resume.State.of(state, options, self._shared.outline))
        self._stream = None

    def __len__(self) -> int:
        if (length := self._epochs.pipeline.length) is None:
            raise TypeError("This loader's length is not known: its source has no `__len__`.")
        return length

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        raise TypeError("A Loader cannot be copied. Copy its source, or save its `state_dict()`.")

    def close(self) -> None:
        """Ends the workers and frees their memory. Dropping the loader does the same."""
        if self._finalizer.detach():
            _leave(self._epochs, self._shared, may_linger=False)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
