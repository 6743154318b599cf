"""The leader's checks of a worker's result: against its own state, and against its own result."""

import collections
from typing import Any, NamedTuple

from tfthroughput._exec.channel import Channel
from tfthroughput._exec.sender import ElementSender
from tfthroughput._exec.serialization import unpack
from tfthroughput._rewrite.emit import Region
from tfthroughput._rewrite.text import Refusal
from tfthroughput._speculate.audit import FIRST_AUDITS, Fields, differences, fields_of
from tfthroughput._speculate.inspection import Inspection, iteration_fields
from tfthroughput._speculate.job import side_effects
from tfthroughput._speculate.messages import Audited, Cleared, Evidence, Proposal, Release
from tfthroughput._speculate.runtime import runtime
from tfthroughput._state import memo_log
from tfthroughput._state.walk import first_difference

CHANGES = "loading changes `{}`, which later batches may use"
_ITEM = "an entry of a memo or of a long container"
_FAILS = "its loop has met an error in every iteration that a worker has run"


class Objection(NamedTuple):
    """Why a result cannot be used.

    Attributes:
        why: In the user's words. None if the worker only gave no result.
        is_final: Whether later results would fail in the same way.
        differs: Whether the worker started from another state than the leader's.
        fix: The remedy, if it has one of its own.
    """

    why: str | None
    is_final: bool = False
    differs: bool = False
    fix: str | None = None


class Validation:
    """Checks the results of one epoch, in order."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._rejected: collections.deque[bool] = collections.deque(maxlen=96)
        self._has_had_result = False
        self._differing: set[str] = set()
        self._written: set[str] = set()

    @property
    def suggests_scratch(self) -> bool:
        """Whether all that has differed so far is written by payloads, and so may be scratch.

        If not, the cursor may go another way in each run, and could not be started again.
        """
        return bool(self._written) and self._differing <= self._written

    def note_written(self, before: dict[str, bytes], after: dict[str, bytes]) -> None:
        """Takes the fingerprints from either side of a payload."""
        self._written |= _differing(before, after)

    def has_rejected_too_many(self, workers: int) -> bool:
        """Each worker's first result may differ, if something is set up on first use."""
        return sum(self._rejected) > 1 + workers + len(self._rejected) // 4

    def forgive(self) -> None:
        """Starts that count again, for new workers."""
        self._rejected.clear()

    def objection(
        self, proposal: Proposal, inspection: Inspection, region: Region
    ) -> Objection | None:
        """None if the result was made from the leader's own state, and left that state alone."""
        evidence = proposal.result.details
        self._has_had_result |= evidence is not None
        is_hopeless = not self._has_had_result and len(self._rejected) == self._rejected.maxlen
        found: Objection | None = Objection(_FAILS if is_hopeless else evidence, is_final=True)
        if isinstance(evidence, Evidence):
            found = self._compared(proposal, inspection, region.has_cursor)
        elif isinstance(evidence, Refusal):
            found = Objection(evidence.why, is_final=True, fix=evidence.fix)
        self._rejected.append(bool(found and found.why))
        return found

    def _compared(
        self, proposal: Proposal, inspection: Inspection, has_cursor: bool
    ) -> Objection | None:
        evidence: Evidence = proposal.result.details
        differs = first_difference(evidence.before, inspection.before)
        changed = None if has_cursor else first_difference(evidence.before, evidence.after)
        if differs or changed:
            self._differing |= _differing(evidence.before, inspection.before)
            self.note_written(evidence.before, evidence.after)
        if differs or not inspection.has_same_items(evidence.reads):
            why = f"workers cannot foresee {f'`{differs}`' if differs else _ITEM}"
            return Objection(why, differs=bool(differs))
        if changed or evidence.has_changed_items:
            why = CHANGES.format(changed) if changed else CHANGES.replace("`{}`", _ITEM)
            return Objection(why, is_final=not has_cursor)
        if not memo_log.agrees(inspection.walk.memo_dicts, evidence.memo_entries):
            why = "a memo keeps a result that is random, or that depends on more than its key"
            return Objection(why, differs=True)
        accesses = inspection.identified(evidence.accesses)
        if runtime.tracker and (name := runtime.tracker.history.conflict(accesses)):
            return Objection(CHANGES.format(name))
        is_in_segment = not evidence.is_element and proposal.result.value.inline is None
        if is_in_segment and not self._channel.memory(proposal.address):
            return Objection("shared memory is out of reach")
        if runtime.tracker:
            runtime.tracker.history.add(accesses)
        return None


def _differing(one: dict[str, bytes], other: dict[str, bytes]) -> set[str]:
    return {name for name in one | other if one.get(name) != other.get(name)}


class Auditor:
    """The leader's part in the replay audit: it runs an iteration that a worker has, and compares.

    Attributes:
        cleared: The answer to a suspicion, once it has come.
    """

    def __init__(self, channel: Channel, sender: ElementSender) -> None:
        self._channel, self._sender = channel, sender
        self._done = -1
        self._current: tuple[Proposal, Fields] | None = None
        self.cleared: Cleared | None = None

    def begin(self, proposal: Proposal, inspection: Inspection) -> bool:
        """Keeps a valid result if an audit is due. Returns whether the leader is to repeat it."""
        if proposal.audit is None:
            return False
        # An iteration that ends in `continue` shows little, so the audit waits for another.
        is_first = max(proposal.audit, self._done + 1) < FIRST_AUDITS
        if not is_first and (proposal.audit <= self._done or proposal.result.details.jump):
            return False
        number, value, memory = proposal.result.number, proposal.result.value, proposal.address
        is_in_reach = value.inline is not None or self._channel.memory(memory)
        if proposal.result.details.has_acted or side_effects().has_acted or not is_in_reach:
            self._done = max(proposal.audit, self._done + 1)
            self._channel.send(Audited(number))
            return False
        theirs = unpack(value, self._channel.memory(memory), resolve=inspection.resolve)
        self._current, side_effects().is_muted = (proposal, fields_of(theirs)), True
        self._channel.send(Release(number))
        return True

    def end(self, region: Region, variables: dict[str, Any]) -> bool:
        """Compares the two results, if there are two. Returns whether there still are workers."""
        if self._current is None or self._current[0].result.details.jump:
            return True
        proposal, theirs = self._current
        own = iteration_fields(region, variables, proposal.result.details.is_element)
        suspects = frozenset(differences(own, theirs)) - proposal.noise
        self._done = max(proposal.audit or 0, self._done + 1)
        self.cleared = None if suspects else Cleared(True)
        self._sender.flush()
        self._channel.send(Audited(proposal.result.number, suspects))
        while self.cleared is None:
            self._sender.read()
        return self.cleared.has_workers

    def leave(self) -> None:
        """Comes at the end of every iteration, however it has ended."""
        self._current, side_effects().is_muted = None, False
