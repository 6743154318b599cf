"""What the parent, the leader and the workers say to each other."""

import io
import pickle
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.text import Refusal
from tfthroughput._state.changes import Changes
from tfthroughput._state.pickling import reduce_code
from tfthroughput._state.snapshot import Snapshot
from tfthroughput.workers.parcels import Parcel
from tfthroughput.workers.segments import Address


@dataclass(frozen=True)
class Job:
    """One pass over a source, in one role.

    Attributes:
        key: Seeds the shared random streams.
        stale: States of held random generators that an earlier pass started from.
        skip: Elements that were delivered before a restart.
        may_jump: Whether turns that are not wanted may be skipped rather than computed.
        share: (host, hosts): deliver only this host's elements.
        serial_from: The first turn that may not go to workers.
        is_proven: Whether workers did well in the last pass, so that no rehearsal is needed.
        is_retry: Whether the last leader died, so that every element must be sent at once.
    """

    role: Literal["leader", "worker", "shards", "map", "probe"]
    snapshot: Snapshot
    key: int
    rewrite: Rewrite | None = None
    stale: frozenset[bytes] = frozenset()
    skip: int = 0
    may_jump: bool = False
    share: tuple[int, int] = (0, 1)
    serial_from: int | None = None
    is_proven: bool = False
    is_retry: bool = False

    def pickled(self) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5)
        pickler.dispatch_table = {CodeType: reduce_code}
        pickler.dump(self)
        return file.getvalue()


class Stop:
    """To a child: drop the job. It answers `Idle`."""


class Idle:
    pass


class Go:
    """To the leader: workers may be hired."""


class Began:
    """From a child: it has reached the work that killed the process before it."""


@dataclass(frozen=True)
class Credit:
    """To the leader: room for one more `Chunk`."""

    address: Address | None


@dataclass(frozen=True)
class Ticket:
    """To a worker: do this turn, and put its arrays at `address`."""

    number: int
    address: Address | None
    work: Any = None
    is_retry: bool = False


@dataclass(frozen=True)
class Evidence:
    """What a turn's owner saw, for the leader to compare with its own state."""

    before: dict[str, bytes]
    after: dict[str, bytes]
    reads: list[tuple[int, Any, bytes]]
    has_changed_items: bool
    jump: str | None
    is_element: bool


@dataclass(frozen=True)
class Failure:
    """An exception from the user's code."""

    parcel: Parcel | None
    summary: str
    traceback: str


@dataclass(frozen=True)
class Result:
    """From a worker. Without a parcel, the turn could not be done there.

    Attributes:
        problem: Why workers cannot go on; for shards and `map_fn`, the state that changed.
        count: For shards and `map_fn`, the elements in the parcel.
        is_last: Whether the shard has ended, or failed.
        address: Added by the parent for the leader, as is the number of `workers`.
    """

    number: int
    parcel: Parcel | None = None
    evidence: Evidence | None = None
    failure: Failure | None = None
    problem: str | None = None
    address: Address | None = None
    workers: int = 0
    count: int = 0
    is_last: bool = False
    seconds: float = 0.0


@dataclass(frozen=True)
class Hire:
    """From the leader: issue tickets from this turn on, every `stride` turns."""

    first: int
    stride: int
    result_bytes: int
    cpu_share: float | None


@dataclass(frozen=True)
class Taken:
    """From the leader: it is done with this turn's segment."""

    number: int


@dataclass(frozen=True)
class Waiting:
    """From the leader: a worker that takes this long to reach the turn has lost its way."""

    number: int
    patience_s: float


@dataclass(frozen=True)
class Chunk:
    """From the leader: a block in `parcel`, or else the result of turn `forwarded`.

    Attributes:
        position: How many of the source's elements are accounted for, with this block.
        is_clean: Whether workers have done turns, and none has been rejected.
    """

    parcel: Parcel | None
    forwarded: int | None
    position: int
    is_clean: bool
    has_drawn: bool


@dataclass(frozen=True)
class Alone:
    """From the leader: it does every turn itself from here on.

    With `restart_at`, its state is spoilt from that turn, and it must be started again.
    """

    refusal: Refusal | None
    restart_at: int | None = None


@dataclass(frozen=True)
class End:
    """From the leader: the pass is over. `changes` is the state that it leaves for the next."""

    total: int
    changes: Changes


@dataclass(frozen=True)
class Activity:
    """From any child, a few times a second: what it has done since it last said."""

    busy_s: float
    cpu_s: float
    memory_bytes: int
    line_seconds: dict[tuple[str, int], float]
    line: tuple[str, int] | None
    stack: str | None
    lost_s: float


@dataclass(frozen=True)
class Died:
    """Made up by the parent when a child's pipe closes."""

    how: str
    may_be_memory: bool
