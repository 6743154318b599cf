"""Decides, for each loop iteration, whether the leader takes a worker's result or runs it itself.

The data is the same either way, because an iteration's random streams do not depend on where it
runs.
"""

import enum
import itertools
import operator
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tfthroughput._exec.channel import Channel
from tfthroughput._exec.messages import Claim, Result
from tfthroughput._exec.sender import ElementSender
from tfthroughput._exec.serialization import unpack
from tfthroughput._rewrite.build import Rewrite
from tfthroughput._rewrite.emit import Region
from tfthroughput._rewrite.text import USE_MAP_FN, Refusal
from tfthroughput._speculate.inspection import Inspection, walks_for
from tfthroughput._speculate.job import side_effects
from tfthroughput._speculate.messages import (
    Evidence,
    InStep,
    Limits,
    Parallel,
    Proposal,
    Release,
    Restart,
    Serial,
    StartWorkers,
    Waiting,
)
from tfthroughput._speculate.removals import REMOVE_LATER
from tfthroughput._speculate.runtime import CountedIteration, Iteration, runtime
from tfthroughput._speculate.steering import TimedEdit
from tfthroughput._speculate.validation import CHANGES, Auditor, Validation
from tfthroughput._speculate.warm_up import CHECKED_ITERATIONS, LIGHT_ITERATIONS, WarmUp, clocks
from tfthroughput._state import large, memo_log
from tfthroughput._state.process import PUT_IT_BACK, settings_among
from tfthroughput._state.scratch import Tracker
from tfthroughput._state.walk import Uncheckable, Walk, first_difference
from tfthroughput._util.usercode import is_library, is_own_file

_LIGHT_BYTES, _TOO_QUICK_TO_MATTER_S = 64 << 10, 0.001
_WORTH_A_JUMP, WORTH_TRACKING = 12, 64
_MOVE_IT = f"Remove that dependence, or {USE_MAP_FN}"
_PASS_IT = f"Pass the generator that does the loading, or {USE_MAP_FN}"
_YIELD_IT = "Yield what is read from it, and do the costly work in a function passed as `map_fn=`."
_NOT_WORTH_IT: dict[str, tuple[str, str]] = {
    "checks cost too much": (
        "checking the state that it holds takes about as long as the loading",
        "Build large tables before the generator, and pass them in.",
    ),
    "mostly in order": ("most of its time goes on lines that must run in order", _MOVE_IT),
}


class Mode(enum.Enum):
    """Who runs the iterations. `SERIAL` is never left."""

    WARMING_UP = enum.auto()
    PARALLEL = enum.auto()
    SERIAL = enum.auto()


@dataclass
class Forwarded:
    """Stands for an element that stays in the segment where a worker put it.

    Attributes:
        number: That of the worker's task.
        is_last: Whether it is the last of that task's elements.
    """

    number: int
    is_last: bool


class _Skipped(CountedIteration):
    """An iteration whose element is not wanted, or has come with an earlier one's."""

    def __init__(self, number: int, region: Region, element: Forwarded | None = None) -> None:
        super().__init__(number, region)
        self.results = dict.fromkeys(region.outputs, element)


class _LeaderIteration(CountedIteration):
    looks = True

    def __init__(self, controller: "Controller", number: int, index: int) -> None:
        super().__init__(number, controller.regions[index])
        self.controller, self.walks = controller, controller.walks[index]
        self.inspection: Inspection | None = None
        self.accepted: Proposal | None = None
        self.started, self.checks_s, self.opened_s = (0.0, 0.0), 0.0, 0.0

    def open(self, variables: dict[str, Any], namespace: dict[str, Any]) -> bool:
        start_s = time.thread_time()
        self.controller.open(self, variables, namespace)
        self.opened_s = time.thread_time()
        self.checks_s = self.opened_s - start_s
        return False

    def close(self, variables: dict[str, Any]) -> None:
        if self.accepted:
            self.controller.commit(self, variables)
        else:
            self.controller.note_local(self, variables)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.controller.end_payload()
        self.controller.auditor.leave()
        super().__exit__(kind, error, trace)
        if self.accepted and isinstance(error, Exception):
            self.controller.restart(self, "its cursor cannot run without the loaded data")
        self.controller.cursor_since = self.controller.now()


class Controller:
    """Times the first iterations, starts workers if that pays, and validates their results.

    Args:
        edits: The user's edits that are waiting.
        apply_edits: Makes the user's edits that are due at an iteration; says if there were any.

    Attributes:
        proposals: The workers' results that have come, by iteration.
        claims: Those of the workers that wait to remove a file, by iteration.
    """

    def __init__(
        self,
        channel: Channel,
        sender: ElementSender,
        rewrite: Rewrite,
        limits: Limits,
        edits: Collection[TimedEdit],
        apply_edits: Callable[[int], bool],
    ) -> None:
        self._channel, self._sender, self._rewrite, self._limits = channel, sender, rewrite, limits
        self._mode = Mode.WARMING_UP if limits.serial_from != 0 else Mode.SERIAL
        self._count, self._longest_cursor_s, self._warm_up = 0, 0.0, WarmUp()
        self.proposals: dict[int, Proposal] = {}
        self.claims: dict[int, Claim] = {}
        self._validation, self.auditor = Validation(channel), Auditor(channel, sender)
        self.regions, self.walks = rewrite.regions, walks_for(rewrite)
        self._is_clean: bool | None = None
        self._has_run_unguarded = False
        self._waited_s = channel.waited_s
        self.cursor_since = self.now()
        self._apply_edits, self._modules = apply_edits, set(sys.modules)
        self._edits, self._accepted_in_a_row = edits, 0
        self._may_go_light = False
        self._task = self._accepted = range(0)  # The latest task's iterations; those that it gave.

    def next_iteration(self, index: int) -> Iteration:
        number, self._count = self._count, self._count + 1
        if number in self._accepted:
            return _Skipped(number, self.regions[index], self._forwarded(number))
        if self._edits:
            self._apply_edits(number)
        if not runtime.is_seeding:
            return Iteration()
        host, hosts = self._limits.share
        is_unwanted = number < self._limits.skip or number % hosts != host
        if self._is_jumping and is_unwanted and not self._sets_up(number):
            return _Skipped(number, self.regions[index])
        return _LeaderIteration(self, number, index)

    def _forwarded(self, number: int) -> Forwarded:
        return Forwarded(self._accepted[0], is_last=number == self._accepted[-1])

    def _sets_up(self, number: int) -> bool:
        """Whether to run the first iteration on the way to a later one, for what it opens."""
        return number == 0 and self._limits.share[1] == 1 and self._limits.skip > 0

    @property
    def iterations(self) -> int:
        """How many have begun."""
        return self._count

    @property
    def is_guarded(self) -> bool:
        """Whether a write to a large array by any payload so far would have been seen."""
        return self._mode is Mode.PARALLEL and not self._has_run_unguarded

    def may_have_workers(self) -> bool:
        return self._mode is not Mode.SERIAL

    @property
    def _is_jumping(self) -> bool:
        return self._limits.may_jump and runtime.is_top

    @property
    def _has_jumped(self) -> bool:
        """Whether payloads have been skipped that no guard has seen."""
        return self._is_jumping and (self._limits.share[1] > 1 or self._limits.skip > 1)

    def watching(self, items: Iterator[Any]) -> Iterator[Any]:
        """The source's elements. Goes serial if they do not come from the loop that was split."""

        def parts() -> Iterator[Iterable[Any]]:
            before_s = 0.0
            for position, element in enumerate(items):
                if position == 1 and not self._count:
                    why = "the loop that was split is not the one that makes the batches"
                    is_quick = self._spent_s() - before_s < _TOO_QUICK_TO_MATTER_S
                    self._go_serial(None, None if is_quick else why, _PASS_IT)
                yield [element]
                before_s = self._spent_s()
                if position == 1:
                    del element
                    yield items  # The rest pass through no frame of ours.
                    return

        return itertools.chain.from_iterable(parts())

    def now(self) -> float:
        """The time. While it is weighed against the payload's, queueing for a core is left out."""
        is_weighed = self._mode is Mode.WARMING_UP
        return clocks(self._warm_up.count)[0] if is_weighed else time.perf_counter()

    def _spent_s(self) -> float:
        return clocks(0)[0] - self._channel.waited_s

    def open(
        self, iteration: _LeaderIteration, variables: dict[str, Any], namespace: dict[str, Any]
    ) -> None:
        cursor_s = self.now() - self.cursor_since - (self._channel.waited_s - self._waited_s)
        self._longest_cursor_s = max(self._longest_cursor_s, cursor_s)
        self._warm_up.other_s += cursor_s if self._warm_up.count else 0.0
        if iteration.number >= (self._limits.serial_from or sys.maxsize):
            self._go_serial(iteration, None)
        if self._mode is Mode.WARMING_UP and not (
            self._is_jumping and self._sets_up(iteration.number)
        ):
            self._consider_workers(iteration, variables)
        if self._may_go_light and self._warm_up.count == LIGHT_ITERATIONS:
            self._may_go_light = False
            if not runtime.streams.has_drawn:
                self._go_light()
        is_timed = self._mode is Mode.WARMING_UP and self._warm_up.count < CHECKED_ITERATIONS
        if self._mode is Mode.PARALLEL and self._has_run_unguarded and large.digests:
            large.digests.distrust()
            self._has_run_unguarded = False
        inspection, depths = None, ["outline"]
        if is_timed or self._mode is Mode.PARALLEL:
            depths.insert(0, "all")
        for depth in depths:
            now = clocks(0)[0] if is_timed else 0.0
            try:
                inspection = Inspection(
                    iteration.walks, iteration.region, variables, namespace, depth
                )
                break
            except Uncheckable as error:
                self._go_serial(iteration, f"{error}, which cannot be checked", _YIELD_IT)
        if is_timed:
            self._warm_up.check_s = min(self._warm_up.check_s, clocks(0)[0] - now)
        iteration.inspection = inspection
        runtime.streams.held = inspection.walk.random_generators if inspection else []
        is_audited = False
        if self._mode is Mode.PARALLEL and iteration.number not in self._task:
            proposal = self._wait_for(iteration)
            if self._apply_edits(iteration.number):  # They came while it waited.
                self.proposals[iteration.number] = proposal
                return self.open(iteration, variables, namespace)
            self._task = range(iteration.number, iteration.number + proposal.count)
            iteration.accepted = self._validated(iteration, proposal)
            self._consider_jumping(iteration)
            if iteration.accepted and inspection and self.auditor.begin(proposal, inspection):
                iteration.accepted, is_audited = None, True
        runtime.is_watching &= iteration.accepted is None
        if iteration.accepted is None:
            if inspection:
                inspection.seed(iteration.number)
                inspection.begin_payload()
            runtime.full = True
            self._has_run_unguarded |= not is_audited  # A worker has run that one, guarded.
            is_early = self._warm_up.count < LIGHT_ITERATIONS
            runtime.is_watching = is_early and not runtime.streams.has_drawn
            iteration.started = clocks(self._warm_up.count)
        self._waited_s = self._channel.waited_s

    def _consider_workers(self, iteration: _LeaderIteration, variables: dict[str, Any]) -> None:
        at_once = self._limits.batch_size if self._rewrite.allows_chunks else 1
        verdict = "workers" if self._limits.is_proven else self._warm_up.verdict(at_once)
        if verdict == "light" and not runtime.streams.has_drawn:
            return self._go_light()  # With no draws to keep apart, seeding only costs time.
        if verdict in _NOT_WORTH_IT:
            return self._go_serial(iteration, *_NOT_WORTH_IT[verdict])
        if verdict != "workers":
            return
        if any(edit.iteration is None and edit.element is not None for edit in self._edits):
            return  # Workers must be told the iteration, which is known only when it comes.
        try:
            names = iteration.region.cursor_state
            Walk({name: variables[name] for name in names if name in variables}, depth="outline")
        except Uncheckable as error:
            return self._go_serial(iteration, f"{error}, which workers cannot share", _YIELD_IT)
        if actions := side_effects().actions:
            why = f"its cursor {actions[0]}, which every worker would do again"
            return self._go_serial(iteration, why, "Do that before the generator starts.")
        self._mode = Mode.PARALLEL
        stride = self._limits.share[1] if self._is_jumping else 1
        new = [name for name in list(sys.modules) if name not in self._modules and is_library(name)]
        modules = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in new}
        request = StartWorkers(
            iteration.number, stride, self._warm_up.result_bytes, self._warm_up.cpu_share, modules
        )
        self._channel.send(request)

    def _consider_jumping(self, iteration: _LeaderIteration) -> None:
        """Has the cursor alone run to a distant start, once a few results have been valid."""
        self._accepted_in_a_row = self._accepted_in_a_row + 1 if iteration.accepted else 0
        limits, can_jump = self._limits, self._rewrite.one_per_iteration and runtime.is_top
        is_far = limits.skip > iteration.number + _WORTH_A_JUMP
        if self._accepted_in_a_row >= 3 and is_far and can_jump and limits.may_start_jumping:
            self._ask_for_restart(may_jump=True, is_proven=True)

    def _go_light(self) -> None:
        runtime.streams.to_cursor()
        runtime.is_seeding = False
        self._go_serial(None, None)

    def track_scratch(self) -> None:
        def on_dirty_read(name: str) -> None:
            self._set_clean(False)
            refusal = self._refusal(runtime.current, CHANGES.format(name), _MOVE_IT)
            self._channel.send(Serial(refusal))
            self._ask_for_restart(serial_from=0, may_jump=False, scratch="none")

        lasting = self._rewrite.lasting_attributes
        runtime.tracker = Tracker(lasting, runtime.is_in_payload, on_dirty_read)

    def end_payload(self) -> None:
        if tracker := runtime.tracker:
            tracker.history.add(tracker.end())

    def _try_tracking(self, iteration: CountedIteration) -> None:
        """What was changed may be scratch. To see, the loop must start again with tracking on."""
        if iteration.number < WORTH_TRACKING and self._limits.scratch == "unknown":
            self._ask_for_restart(scratch="tracked", is_proven=self._limits.share[1] > 1)

    def note_local(self, iteration: _LeaderIteration, variables: dict[str, Any]) -> None:
        """Learns from an iteration that the leader ran itself."""
        self.end_payload()
        spent = map(operator.sub, clocks(self._warm_up.count), iteration.started)
        self._warm_up.add(
            next(spent), next(spent), [variables.get(name) for name in iteration.region.outputs]
        )
        inspection, iteration.streams_left = iteration.inspection, runtime.streams.left_for_tail()
        if not self.auditor.end(iteration.region, variables):
            self.proposals.clear()
            self._validation.forgive()
            self._mode, self._limits = Mode.WARMING_UP, replace(self._limits, is_proven=True)
        if self._warm_up.count == 1:  # It may also set up what is loaded on first use.
            is_whole = not self._limits.may_jump and not self._limits.is_proven
            # A payload that draws cannot be judged by the clock: the seed must decide the data.
            is_small = self._rewrite.is_light and self._warm_up.result_bytes < _LIGHT_BYTES
            if is_whole and is_small and runtime.streams.has_drawn:
                self._go_light()
        if inspection and inspection.before and not iteration.region.has_cursor:
            try:
                after = inspection.after(variables)
            except Uncheckable:
                after = inspection.before | {"what it holds": b""}
            self._validation.note_written(inspection.before, after)
            changed = self._warm_up.count > 1 and first_difference(inspection.before, after)
            if changed and self._limits.scratch != "unknown":  # Or else workers will tell more.
                self._go_serial(iteration, CHANGES.format(changed))

    def _wait_for(self, iteration: _LeaderIteration) -> Proposal:
        number, patience_s = iteration.number, 2.0 + 4 * self._longest_cursor_s
        deadline = time.perf_counter() + 1.0
        if number not in self.proposals:
            self._sender.flush()
        while number not in self.proposals:
            if (claim := self.claims.pop(number, None)) and iteration.inspection:
                if name := first_difference(claim.state, iteration.inspection.before):
                    why = f"workers cannot foresee `{name}`, and loading removes files"
                    return Proposal(Result(number, details=Refusal(why, REMOVE_LATER)))
                self._channel.send(InStep(number))
            self._sender.read(1.0)
            if time.perf_counter() > deadline:
                self._channel.send(Waiting(number, patience_s))
                deadline = time.perf_counter() + 1.0
        if failure := self.proposals[number].result.failure:
            self._sender.end(failure=failure)
        return self.proposals.pop(number)

    def _validated(self, iteration: _LeaderIteration, proposal: Proposal) -> Proposal | None:
        """The proposal, if it was made from the leader's own state and left that state alone."""
        assert iteration.inspection
        objection = self._validation.objection(proposal, iteration.inspection, iteration.region)
        self._set_clean(objection is None)
        if objection is None:
            return proposal
        self._channel.send(Release(iteration.number))
        why, is_final, differs, fix = objection
        is_final |= self._has_jumped and (self._limits.share[1] > 1 or not differs)
        if why and (is_final or self._validation.has_rejected_too_many(proposal.workers)):
            if self._validation.suggests_scratch:
                self._try_tracking(iteration)
            self._go_serial(iteration, why, fix or _MOVE_IT)
        return None

    def _set_clean(self, is_clean: bool) -> None:
        if self._is_clean not in (False, is_clean):
            self._is_clean = is_clean
            self._channel.send(Parallel(is_clean))

    def commit(self, iteration: _LeaderIteration, variables: dict[str, Any]) -> None:
        """Puts a worker's result in the place of the payload, once the cursor has run."""
        proposal, inspection, region = iteration.accepted, iteration.inspection, iteration.region
        assert proposal and inspection
        evidence: Evidence = proposal.result.details
        start_s = time.thread_time()
        if region.has_cursor and (
            changed := first_difference(evidence.after, inspection.after(variables))
        ):
            self._try_tracking(iteration)
            self.restart(iteration, CHANGES.format(changed))
        if evidence.memo_values:
            values = memo_log.unpickled(evidence.memo_values, inspection.resolve)
            memo_log.add(inspection.walk.memo_dicts, evidence.memo_entries, values)
        iteration.jump, iteration.streams_left = evidence.jump, evidence.streams_left
        checks_s = iteration.checks_s + time.thread_time() - start_s
        times = evidence.seconds, checks_s, start_s - iteration.opened_s
        if (verdict := self._warm_up.review(*times, proposal.workers)) == "light":
            self._go_serial(None, None)
            self._warm_up, self._may_go_light = WarmUp(count=2), True
        elif verdict != "workers" and not self._has_jumped:
            self._go_serial(iteration, *_NOT_WORTH_IT[verdict])
        if evidence.is_element and region.yielded:
            self._accepted = self._task[: evidence.count]
            iteration.results = {region.yielded: self._forwarded(iteration.number)}
            return
        memory = self._channel.memory(proposal.address)
        iteration.results = unpack(proposal.result.value, memory, resolve=inspection.resolve)
        self._channel.send(Release(iteration.number))

    def _refusal(self, iteration: CountedIteration | None, why: str, fix: str) -> Refusal:
        file, why = self._rewrite.host[0], re.sub(r"`_tft_\d+", "`source", why)
        name = "".join(why.split("`")[1:2])
        if name in settings_among(runtime.of_process.values()):
            why, fix = CHANGES.replace("`{}`", f"the setting `{name}`"), PUT_IT_BACK
        if iteration is None or is_own_file(file):
            return Refusal(why, fix)
        named, region = re.findall(r"\w+", name), iteration.region
        line = next((region.names[n] for n in reversed(named) if n in region.names), region.line)
        return Refusal(why, fix, file, line)

    def _go_serial(
        self, iteration: CountedIteration | None, why: str | None, fix: str = _MOVE_IT
    ) -> None:
        if self._mode is Mode.SERIAL:
            return
        if why and iteration and self._has_jumped:
            self.restart(iteration, why)  # The iterations that were skipped may have mattered.
        self._mode = Mode.SERIAL
        self._set_clean(False)
        self._channel.send(Serial(self._refusal(iteration, why, fix) if why else None))

    def restart(self, iteration: CountedIteration, why: str) -> NoReturn:
        """This leader's state is wrong from this iteration on: another must run it in one piece."""
        self._set_clean(False)
        self._channel.send(Serial(self._refusal(iteration, why, _MOVE_IT)))
        self._ask_for_restart(serial_from=iteration.number, may_jump=False)

    def _ask_for_restart(self, **changes: Any) -> NoReturn:
        self._sender.flush()
        self._channel.send(Restart(changes))
        while True:
            self._sender.read()
