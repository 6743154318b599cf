"""Keeps the place of a generator that `--fix` has converted, whatever becomes of its workers."""

import gc
import inspect
import sys
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfthroughput.cli import rebinding

if TYPE_CHECKING:
    from tfthroughput.cli.redefinition import FilesRead, Reach

_ENDED = object()
_LOST = (
    "After an edit or a `%throughput` line, the generator `{0}` finds its place by starting again "
    "and skipping the batches that it gave. But `{1}` has changed, so it might skip the wrong "
    "ones. Run the cell that calls `{0}(...)` again, to make a new generator."
)
Reuse = bool | str | Path  # As `to_tf_dataset` takes it.
# Of every dataset that `--fix` has made. The traceback of an interrupt, for one, keeps them alive.
_loaders: weakref.WeakSet[Any] = weakref.WeakSet()


def _cell() -> int | None:
    """Returns the number of the notebook's cell that is running; None in a script."""
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "execution_count", None)


def converted(data: Any, **options: Any) -> Any:
    """Returns `to_tf_dataset(data)`, whose workers `close_all` will end."""
    from tfthroughput.cli.redefinition import NotebookLoader
    from tfthroughput.convert import dataset_from, to_tf_dataset

    if inspect.isgenerator(data) and _cell() is not None:
        dataset = dataset_from(NotebookLoader, data, options)
    else:
        dataset = to_tf_dataset(data, **options)
    _loaders.add(dataset._loader)
    return dataset


def tuned(data: Any) -> Any:
    """Returns `tune(data)`, whose workers `close_all` will end."""
    from tfthroughput._tf.python_steps import steps_with_workers
    from tfthroughput.convert import tune

    dataset = tune(data)
    _loaders.update(set(steps_with_workers(dataset)) - set(steps_with_workers(data)))
    return dataset


def _reach_of(generator: Any) -> "Reach | None":
    from tfthroughput.cli.redefinition import reach_of

    return reach_of(generator)


class Conversion:
    """Has a dataset take over from a generator, and gives the user a stand-in for the generator.

    The dataset can be closed at any time. The next one goes on from the same place.
    """

    def __init__(self, generator: Any, dataset: Any, reuse: Reuse, restart: bool | None) -> None:
        self._dataset, self._reuse, self._restart = dataset, reuse, restart
        self._reach = _reach_of(generator)
        self._changed: str | None = None  # What a replay from the start would meet too early.
        self._files: FilesRead | None = None  # Of the dataset that was closed last.
        self._state: dict[str, Any] = {}
        self._has_ended = False
        self._stand_in_for(generator)
        self._generator = generator

    def _stand_in_for(self, old: Any) -> None:
        stand_in: Any = self._rest()
        stand_in.__name__, stand_in.__qualname__ = old.__name__, old.__qualname__
        rebinding.rebind(old, stand_in)
        self._stand_in, _by_stand_in[stand_in] = weakref.ref(stand_in), self

    def dataset(self, reuse: Reuse) -> Any:
        """Returns the dataset that has the generator's next batch."""
        is_stale = self.close_if_stale()
        if reuse != self._reuse:
            self.close()
            self._reuse = reuse
        if self._dataset is None:
            changed = (is_stale and self._changed) or (self._files and self._files.changed())
            if changed and self._state["position"]:
                raise RuntimeError(_LOST.format(self._generator.__name__, changed))
            self._dataset = converted(self._generator, reuse=reuse, restart=self._restart)
            if is_stale:  # A copy with the new code has to make its own way to the place.
                self._reach, self._changed = _reach_of(self._generator), None
                self._dataset._loader.load_state_dict(self._state)
                # On the way it does all that the last one did to the user's objects.
                self._dataset._loader._epochs.pipeline.runner.mirrors.origin.restore()
        return self._dataset

    def close_if_stale(self) -> bool:
        """Closes the dataset if a function has been defined anew, which workers cannot take."""
        if not (then := self._reach) or not (now := _reach_of(self._generator)):
            return False
        self._changed = self._changed or now.changed_value(then)
        if is_stale := now.lacks_code_of(then):
            self._changed = self._changed or now.changed_cursor(then)
            self.close()
        return is_stale

    def close(self) -> None:
        dataset, self._dataset = self._dataset, None
        if dataset is not None:
            loader = dataset._loader
            loader.close()
            self._has_ended |= loader._epochs.shared_passes > 0
            self._state, self._files = loader.state_dict(), vars(loader).get("_files_read")
            self._state.pop("source", None)

    def _rest(self) -> Iterator[Any]:
        """Yields what the generator has left, as the script's own loops and `next` expect."""
        while not self._has_ended:
            try:
                loader = self.dataset(self._reuse)._loader
            except BaseException:  # That ends this stand-in, which would then pass for empty.
                self._stand_in_for(self._stand_in())
                raise
            epochs, cell = loader._epochs, _cell()
            iterator = loader._iterator(replace(epochs.reading(), peek_limit=0), None)
            while not epochs.is_closed:
                batch = _ENDED if epochs.shared_passes else next(iterator, _ENDED)
                if batch is _ENDED or epochs.shared_passes:
                    return
                yield batch
                if cell != (cell := _cell()):  # After `--off`, nothing else looks for edits.
                    self.close_if_stale()


# Not a `Fixer`'s own: in a notebook, a stand-in outlives each `%throughput`.
_by_stand_in: weakref.WeakKeyDictionary[Any, Conversion] = weakref.WeakKeyDictionary()


def conversion_of(data: Any) -> Conversion | None:
    return _by_stand_in.get(data) if inspect.isgenerator(data) else None


def close_stale() -> None:
    for conversion in list(_by_stand_in.values()):
        conversion.close_if_stale()


def close_all() -> None:
    """Ends the workers of every converted source, and the process that starts workers."""
    for conversion in list(_by_stand_in.values()):
        conversion.close()
    for loader in list(_loaders):
        loader.close()
    if process := sys.modules.get("tfthroughput._exec.process"):
        gc.collect()  # The workers of a dataset that was dropped end with it.
        process.end_idle_server()
