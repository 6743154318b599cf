"""What a scheduler and its workers send each other. Each message travels with its job's number."""

from dataclasses import dataclass, field
from typing import Any

from tfthroughput._core.shared_memory import Address
from tfthroughput._exec.logs import Record
from tfthroughput._exec.reads import Read, Watch


@dataclass(frozen=True)
class Start:
    """To a worker: set these environment variables, and run this job (or this pickle of one).

    Attributes:
        is_whole: Whether every other variable is to be deleted.
        is_trial: Whether the job is a short one, which is to show what a long one would do.
        wrapped_at: The time from which a file is taken for one of the source's own.
    """

    job: Any
    variables: dict[str, str]
    watch: Watch = Watch.NOTHING
    is_whole: bool = False
    is_trial: bool = False
    wrapped_at: float = 0.0


class Stop:
    """To a worker: drop the job. It answers `Idle`."""


class Idle:
    """From a worker: it has left the job, and will write to none of its segments again."""


@dataclass(frozen=True)
class Task:
    """To a worker: do `work`, and put the result's arrays at `address`."""

    number: int
    address: Address | None
    work: Any = None
    is_retry: bool = False


class Ready:
    """From a worker: it has imported what the job needs."""


class Progress:
    """From a worker: it is getting on, although it has no result yet."""


class Acts:
    """From a worker: the user's code may write or delete something from now on."""


@dataclass(frozen=True)
class Claim:
    """The task that a worker has begun on a guess: its number, when, and from what state."""

    number: int
    began_at: float
    state: dict[str, Any] = field(compare=False)


@dataclass(frozen=True)
class MayRemove:
    """From a worker: the user's code would delete or move this file. It waits for `GoAhead`.

    Attributes:
        is_input: Whether the file is older than the loader.
        claim: If there is one, the scheduler leaves the answer to its listener.
    """

    name: str = field(compare=False)
    is_input: bool
    claim: Claim | None


@dataclass(frozen=True)
class GoAhead:
    """To a worker: the answer, which holds for any equal question in this job."""

    question: MayRemove


class Began:
    """From a worker: it has reached the work during which the last worker died."""


@dataclass(frozen=True)
class Replace:
    """From a worker: it cannot go on, but a fresh start of the job may."""

    why: str


@dataclass(frozen=True)
class Logged:
    """From a worker: what the source has logged since its last message."""

    records: list[Record]


@dataclass(frozen=True)
class Failure:
    """An exception, or its serialized form with the text of its traceback."""

    error: Any
    summary: str = ""
    traceback: str | None = None


@dataclass(frozen=True)
class Result:
    """From a worker: the answer to a task.

    Attributes:
        value: The data, from `Channel.pack`.
        details: Whatever else the job reports. It is small, and can be read without the segment.
        failure: The error that ended the task. `value` may hold what came before it.
        reads: The files that the job has used since its last result, if they are watched.
    """

    number: int
    value: Any = None
    details: Any = None
    failure: Failure | None = None
    reads: tuple[Read, ...] = ()


@dataclass(frozen=True)
class Activity:
    """From a worker, a few times a second: what it has done since its last report.

    Attributes:
        stack: Where it is, if it has been there for over a second.
        seeking_s: How long it has been running the cursor without reaching a loop iteration.
    """

    busy_s: float
    cpu_s: float
    memory_bytes: int
    line_seconds: dict[tuple[str, int], float]
    line: tuple[str, int] | None
    stack: str | None
    seeking_s: float


@dataclass(frozen=True)
class Quickened:
    """From a worker: it serves this library call with a quicker one that gives the same bytes."""

    name: str


@dataclass(frozen=True)
class Died:
    """Stands for a message from a worker that has gone."""

    how: str
    may_be_memory: bool
