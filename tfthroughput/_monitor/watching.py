"""The monitor for a hand-written loop."""

import functools
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from tfthroughput._diagnosis import Report
from tfthroughput._monitor import frameworks
from tfthroughput._monitor.loop import Loop, TimedIterator
from tfthroughput._monitor.outputs import Console, LogDir, check_log_dir
from tfthroughput._monitor.session import Session

T = TypeVar("T")

_PYTHON_FLOOR_S = 0.0001
_DATASET_FLOOR_S = 0.001
_START_FLOOR_S = 0.05


class _Calls(Iterator[T]):
    def __init__(self, next_batch: Callable[[], T]) -> None:
        self._next_batch = next_batch

    def __next__(self) -> T:
        batch = self._next_batch()
        if isinstance(batch, Iterator):
            raise TypeError(
                "`watch` was given a function that returns an iterator, where it expected one that "
                "returns a batch. Call the function: watch(make_batches(...))."
            )
        return batch


def _start(session: Session) -> None:
    session.close()  # A pass that was left unfinished.
    session.open_logs()
    session.open()
    session.loop.epoch_begins()


def _step_ends(session: Session) -> None:
    loop = session.loop
    if not loop.calls:
        backend = frameworks.running_backend()
        loop.blocking = backend != "jax" and not frameworks.on_accelerator(backend)
        if not loop.blocking:
            loop.wait_for_device = lambda _: frameworks.wait_for_devices(backend)
    loop.call_returned(None)
    loop.step_ends()
    session.step_ended()


def _fetcher(iterator: Iterator[T], loop: Loop) -> Callable[[], T]:
    if not type(iterator).__module__.startswith("tensorflow.python.distribute"):
        return iterator.__next__
    from tfthroughput._monitor.tensorflow_probe import fetch_locally

    return functools.partial(fetch_locally, iterator, iterator.__next__, loop)


def _one_pass(source: Any, session: Session) -> Generator[Any, None, None]:
    """Not a method: a `Watch` that is dropped must be freed at once, which ends its pass."""
    if (tf := sys.modules.get("tensorflow")) and tf.inside_function():
        raise RuntimeError(
            "`watch` cannot time a loop inside a tf.function, which runs as a graph. Keep the loop "
            "in Python, and put `@tf.function` on the step that it calls."
        )
    loop = session.loop
    session.guard(_start, session)
    epoch = loop.epochs
    try:
        if loop.source.kind == "tf.data":
            session.guard(loop.stages.follow, source)
        start = functools.partial(iter if _is_iterable(source) else _Calls, source)
        is_dataset = loop.source.kind == "tf.data"  # Making its iterator loads nothing.
        floor_s = _DATASET_FLOOR_S if is_dataset else _PYTHON_FLOOR_S
        iterator: Any = loop.wait_for(start, math.inf if is_dataset else _START_FLOOR_S)
        session.guard(loop.stages.iterator_begins, iterator)
        for batch in TimedIterator(_fetcher(iterator, loop), loop, floor_s):
            session.guard(loop.call_begins)
            yield batch
            if loop.epochs != epoch:
                yield from iterator  # A newer pass is being measured.
                return
            session.guard(_step_ends, session)
        session.guard(loop.pause)
    except (Exception, KeyboardInterrupt):  # From the source. The body's errors do not come here.
        session.completed = loop.epochs != epoch
        raise
    finally:
        if loop.epochs == epoch:
            session.close()
            session.sign_off(mid_line=False, again=epoch == 1)


def _is_iterable(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


class Watch(Generic[T]):
    """What `watch` returns. Each `for` over it is one pass, and the figures add up over passes."""

    def __init__(self, source: Any, session: Session) -> None:
        self._source, self._session = source, session
        self._pass: Iterator[T] | None = None

    @property
    def report(self) -> Report | None:
        """The report on the steps so far; `None` before the loop has begun."""
        return self._session.report()

    def __iter__(self) -> Iterator[T]:
        started, self._pass = self._pass, None
        return started or _one_pass(self._source, self._session)

    def __next__(self) -> T:
        self._pass = self._pass or _one_pass(self._source, self._session)
        return next(self._pass)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True


def watch(
    iterable: Iterable[T] | Callable[[], T], *, log_dir: LogDir = None, verbose: int = 1
) -> Watch[T]:
    """Times a hand-written loop: the fetch of each batch against the loop's body.

    ```python
    for x, y in (w := watch(dataset)):
        train_step(x, y)
    w.report.to_dict()["data_wait_fraction"]
    ```

    The whole body counts as compute. A GPU may still be working when the body returns; `watch`
    waits for it once in some tens of steps to time it, and counts as data wait only the part of a
    fetch in which it was idle.

    Args:
        iterable: The batches, or a function that returns the next one, such as `data.next_batch`.
        log_dir: A folder for `report.json` and TensorBoard's events. By default nothing is
            written.
        verbose: 0 prints nothing.

    Returns:
        An iterable over the same batches, whose `.report` is the latest `Report`.
    """
    if not _is_iterable(iterable) and not callable(iterable):
        raise TypeError(
            "`watch` needs an iterable of batches, or a function that returns the next batch. "
            f"Received: an object of type {type(iterable).__name__}"
        )
    session = Session("watch")
    session.console = Console() if verbose else None
    session.loop.source = frameworks.describe_source(iterable)
    if folder := check_log_dir(log_dir):
        session.log_to(folder)
    return Watch(iterable, session)
