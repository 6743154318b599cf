"""Carries an exception from the user's code to the training process, with its traceback."""

import traceback
from collections.abc import Sequence
from typing import Any

from tfthroughput._exec.messages import Failure
from tfthroughput._exec.serialization import Serialized, pack, unpack
from tfthroughput._util.log import tolerating
from tfthroughput._util.usercode import is_own_file


class SourceTraceback(Exception):
    """The cause given to an exception that was raised in another process."""

    def __str__(self) -> str:
        return f"\n{self.args[0]}"


class WorkerError(RuntimeError):
    """A worker died or could not be started, and trying again did not help."""


def describe(error: BaseException) -> str:
    """The traceback of an error without this package's frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not is_own_file(frame.filename)]
    return "".join(report.format()).rstrip()


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def serialized_failure(error: BaseException, definitions: Sequence[Any]) -> Failure:
    """`definitions` are the classes that both processes know by position, not by name."""
    numbers = {id(definition): number for number, definition in enumerate(definitions)}
    packed = None
    with tolerating("pickle an error", Exception):  # Pickling runs the user's code.
        packed = pack(error, None, lambda value: numbers.get(id(value)))
    return Failure(packed, summary_of(error), describe(error))


def error_of(failure: Failure, definitions: Sequence[Any]) -> Exception:
    """The exception to raise. One that would end a loop or a thread silently is wrapped."""
    error = failure.error
    if isinstance(error, Serialized):
        with tolerating("unpickle an error", Exception):
            error = unpack(error, None, resolve=definitions.__getitem__)
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        cause = error if isinstance(error, BaseException) else None
        error = RuntimeError(failure.summary)
        error.__cause__ = cause
    if failure.traceback:
        error.__cause__ = SourceTraceback(failure.traceback)
    return error
