"""What the leader, the workers and the training process say about a split loop."""

from dataclasses import dataclass
from typing import Any

from tfthroughput._core.shared_memory import Address
from tfthroughput._exec.messages import Result
from tfthroughput._rewrite.text import Refusal
from tfthroughput._state.journal import Entry
from tfthroughput._state.memo_log import Used
from tfthroughput._state.scratch import Accesses


@dataclass(frozen=True)
class Limits:
    """Which elements a run of the source must deliver, and how it may go about it.

    Attributes:
        skip: Elements, of all hosts together, that come before the first to deliver.
        share: (host, hosts): deliver only this host's elements.
        batch_size: The elements that are delivered together.
        may_jump: Whether only the cursor need run for elements that are not delivered.
        may_start_jumping: Whether `may_jump` may be set, once workers have done well.
        serial_from: The first iteration that may not go to workers.
        is_proven: Whether workers have done well before, so that no warm-up is needed.
        is_retry: Whether the last leader died.
        scratch: Whether scratch attributes are "tracked", "unknown" so far, or there are "none".
    """

    skip: int = 0
    share: tuple[int, int] = (0, 1)
    batch_size: int = 1
    may_jump: bool = False
    may_start_jumping: bool = False
    serial_from: int | None = None
    is_proven: bool = False
    is_retry: bool = False
    scratch: str = "unknown"


@dataclass(frozen=True)
class Evidence:
    """The details of a worker's result: what it saw, for the leader to compare with its own state.

    A worker that cannot go on gives the reason instead, and one whose payload raised gives None.

    Attributes:
        before: The fingerprints of the lasting state as the iteration began, by name.
        after: The same, as it ended.
        reads: The items of long containers that it read, with their fingerprints.
        jump: Whether it ended in `break` or `continue`.
        is_element: Whether the value is the blocks of finished elements, rather than variables.
        accesses: The attributes that it read, and the scratch ones that it set, if tracked.
        seconds: The time that the payload took.
        has_acted: Whether its process has acted on the world, so that it may not be done again.
        memo_entries: The entries of hand-written memos that it used.
        memo_values: A pickle of the values of those that it added.
        count: The iterations that it stands for.
        streams_left: The random streams that the tail is to go on with.
    """

    before: dict[str, bytes]
    after: dict[str, bytes]
    reads: list[tuple[int, Any, bytes]]
    has_changed_items: bool
    jump: str | None
    is_element: bool
    accesses: Accesses
    seconds: float
    has_acted: bool
    memo_entries: list[Used]
    memo_values: bytes | None
    count: int
    streams_left: dict[int, Any]


@dataclass(frozen=True)
class Proposal:
    """To the leader: a worker's result.

    Attributes:
        address: Where its arrays are.
        workers: How many workers there are.
        audit: The number of the audit that is due, if one is.
        noise: The fields that the audit is to ignore.
        count: The iterations that the task was for.
    """

    result: Result
    address: Address | None = None
    workers: int = 0
    audit: int | None = None
    noise: frozenset[str] = frozenset()
    count: int = 1


@dataclass(frozen=True)
class Audited:
    """From the leader: it has repeated a worker's iteration. With suspects, it awaits `Cleared`."""

    number: int
    suspects: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Cleared:
    """To the leader: the audit has found no hidden state, and may have stopped the workers."""

    has_workers: bool


@dataclass(frozen=True)
class StartWorkers:
    """From the leader: submit a task for every `stride`-th iteration from `first` on.

    `modules` are those that it imported as it ran, which each worker would import too.
    """

    first: int
    stride: int
    result_bytes: int
    cpu_share: float | None
    modules: dict[str, str | None]


@dataclass(frozen=True)
class Release:
    """From the leader: it has no more use for this iteration's result."""

    number: int


@dataclass(frozen=True)
class InStep:
    """From the leader: it has come to this iteration, in the state that a worker has claimed."""

    number: int


@dataclass(frozen=True)
class Waiting:
    """From the leader: a worker that takes this long to reach the iteration never will."""

    number: int
    patience_s: float


@dataclass(frozen=True)
class Serial:
    """From the leader: it runs every iteration itself from here on."""

    refusal: Refusal | None


@dataclass(frozen=True)
class Restart:
    """From the leader: start another in its place, with these changes to its `Limits`."""

    changes: dict[str, Any]


@dataclass(frozen=True)
class Journaled:
    """From the leader: what the source has changed in itself. It comes before those elements."""

    entries: list[Entry]


@dataclass(frozen=True)
class Parallel:
    """From the leader: whether it has used workers' results, and has rejected none."""

    is_clean: bool


@dataclass(frozen=True)
class Hidden:
    """From the leader: it holds state that cannot be sent, so later epochs need the user's own."""

    refusal: Refusal


class HasDrawn:
    """From whatever runs the source: it draws random numbers."""


@dataclass(frozen=True)
class End:
    """The details of an epoch's last result.

    Attributes:
        lost: What the source changed in itself that cannot be sent, in words, if anything.
        has_replaced: Whether some of the rest could be sent only as new objects, at the end.
        rewinds: Whether it was found to give more after its end.
        imported: The user's modules that it has imported, and the training process has not.
        streams: Where each shared random stream stands, if the source itself seeded it.
    """

    total: int
    lost: str | None = None
    has_replaced: bool = False
    rewinds: bool = False
    streams: tuple[bytes | None, ...] = ()
    imported: tuple[str, ...] = ()
