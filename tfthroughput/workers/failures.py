"""Carries an exception from the user's code to the parent, with its type and traceback."""

import traceback
from typing import Any

from tfthroughput._util.usercode import is_own_file
from tfthroughput.workers.messages import Failure
from tfthroughput.workers.parcels import pack, unpack


class SourceTraceback(Exception):
    """The cause given to an exception that was raised in another process."""

    def __str__(self) -> str:
        return f"\n{self.args[0]}"


class WorkerError(RuntimeError):
    """A worker process died, and doing its work again did not help."""


def describe(error: BaseException) -> str:
    """The traceback of an error without this package's frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not is_own_file(frame.filename)]
    return "".join(report.format()).rstrip()


def failure_of(error: BaseException, definitions: list[Any]) -> Failure:
    numbers = {id(definition): number for number, definition in enumerate(definitions)}
    try:
        parcel = pack(error, None, lambda value: numbers.get(id(value)))
    except Exception:
        parcel = None
    return Failure(parcel, f"{type(error).__name__}: {error}", describe(error))


def error_of(failure: Failure, definitions: list[Any]) -> Exception:
    try:
        error = failure.parcel and unpack(failure.parcel, None, resolve=definitions.__getitem__)
    except Exception:
        error = None
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        error = RuntimeError(failure.summary)
    error.__cause__ = SourceTraceback(failure.traceback)
    return error
