"""Decides, turn by turn, whether the leader takes a worker's result or does the turn itself.

The data is the same either way, because a turn's random streams do not depend on where it runs.
"""

import collections
import re
import sys
import time
from dataclasses import dataclass
from typing import Any

from tfthroughput._rewrite.emit import Site
from tfthroughput._rewrite.text import Refusal
from tfthroughput._state import snapshot
from tfthroughput._state.walk import Uncheckable, Walk
from tfthroughput._util.usercode import is_own_file
from tfthroughput.workers.inspection import Inspection, first_difference
from tfthroughput.workers.link import Link
from tfthroughput.workers.messages import Alone, Hire, Job, Result, Taken, Waiting
from tfthroughput.workers.outbox import Outbox
from tfthroughput.workers.parcels import aligned, unpack
from tfthroughput.workers.turns import CountedTurn, Turn, runtime

_REHEARSED_TURNS = 3
_LIGHT_TURNS, _LIGHT_BYTES = 32, 64 << 10
_HANDOVER_S = 0.0004  # What a turn costs the leader when a worker does it, apart from the checks.
_YIELD_IT = "Yield what is read from it, and move the costly work to `map_fn`."
_MOVE_IT = "Keep that state in the loop itself, or move the costly work to `map_fn`."


@dataclass
class Forwarded:
    """Stands for an element that stays in the segment where a worker put it."""

    number: int
    link: Link

    def drop(self) -> None:
        self.link.send(Taken(self.number))


class _Skipped(CountedTurn):
    """A turn whose element is not wanted."""

    def __enter__(self) -> Turn:
        self.results = dict.fromkeys(self.site.outputs)
        return super().__enter__()


class _LeaderTurn(CountedTurn):
    looks = True

    def __init__(self, director: "Director", number: int, site: Site) -> None:
        super().__init__(number, site)
        self.director = director
        self.inspection: Inspection | None = None
        self.result: Result | None = None
        self.started = 0.0, 0.0

    def open(self, variables: dict[str, Any], namespace: dict[str, Any]) -> bool:
        self.director.open(self, variables, namespace)
        return False

    def close(self, variables: dict[str, Any]) -> None:
        if self.result:
            self.director.take(self, variables)
        else:
            self.director.note_local(self, variables)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if self.result and isinstance(error, Exception):
            self.director.restart(self, "its cursor cannot run without the loaded data")
        self.director.cursor_since = time.perf_counter()


class Director:
    """Goes from rehearsing, to hired if workers would help, to alone if they cannot."""

    def __init__(self, link: Link, outbox: Outbox, job: Job, actions: list[str]) -> None:
        assert job.rewrite
        self._link, self._outbox, self._job, self._actions = link, outbox, job, actions
        self._rewrite = job.rewrite
        self._state = "rehearsing" if job.serial_from != 0 else "alone"
        self._count = self._local_count = 0
        self._payload_s = self._cpu_s = self._other_s = self._longest_cursor_s = 0.0
        self._check_s = float("inf")
        self._result_bytes = 0
        self._rejected: collections.deque[bool] = collections.deque(maxlen=96)
        self._has_rejected = self._has_run_unguarded = False
        self._waited_s = link.waited_s
        self.cursor_since = time.perf_counter()

    def next_turn(self, index: int) -> Turn:
        number, self._count = self._count, self._count + 1
        site, (host, hosts) = self._rewrite.sites[index], self._job.share
        if self._is_jumping and (number < self._job.skip or number % hosts != host):
            return _Skipped(number, site)
        return _LeaderTurn(self, number, site) if runtime.is_seeding else Turn()

    @property
    def _is_jumping(self) -> bool:
        return self._job.may_jump and runtime.is_top

    def note_element(self, position: int) -> None:
        if position == 2 and not self._count and self._state == "rehearsing":
            why = "the loop that was split is not the one that makes the batches"
            self._give_up(None, why, "Pass the generator that does the loading.")

    def open(self, turn: _LeaderTurn, variables: dict[str, Any], namespace: dict[str, Any]) -> None:
        now = time.perf_counter()
        cursor_s = now - self.cursor_since - (self._link.waited_s - self._waited_s)
        self._longest_cursor_s = max(self._longest_cursor_s, cursor_s)
        self._other_s += cursor_s if self._local_count else 0.0
        if self._state != "alone" and turn.number >= (self._job.serial_from or sys.maxsize):
            self._give_up(turn, None)
        if self._state == "rehearsing":
            self._consider_hiring(turn, variables)
        is_rehearsal = self._state == "rehearsing" and self._local_count < _REHEARSED_TURNS
        if self._state == "hired" and self._has_run_unguarded and snapshot.memo:
            snapshot.memo.distrust()
            self._has_run_unguarded = False
        for depth in ["all"] * (is_rehearsal or self._state == "hired") + ["outline"]:
            now = time.perf_counter()
            try:
                turn.inspection = Inspection(self._rewrite, turn.site, variables, namespace, depth)
            except Uncheckable as error:
                self._give_up(turn, f"{error}, which cannot be checked", _YIELD_IT)
            else:
                break
        if is_rehearsal:
            self._check_s = min(self._check_s, time.perf_counter() - now)
        runtime.lanes.held = turn.inspection.walk.random_generators if turn.inspection else []
        if self._state == "hired":
            turn.result = self._judge(turn, self._wait_for(turn.number))
        if turn.result is None:
            if turn.inspection:
                turn.inspection.seed(turn.number)
            runtime.full = self._has_run_unguarded = True
            runtime.is_watching = self._local_count < _LIGHT_TURNS and not runtime.lanes.has_drawn
        turn.started = time.perf_counter(), time.process_time()
        self._waited_s = self._link.waited_s

    def _consider_hiring(self, turn: _LeaderTurn, variables: dict[str, Any]) -> None:
        self._outbox.read_all()
        mean_s = self._payload_s / max(1, self._local_count - 1)
        if not self._job.is_proven:
            if self._local_count < 2 and self._payload_s < 0.1:
                return
            if mean_s < 5 * _HANDOVER_S and self._local_count < _LIGHT_TURNS // 2:
                return  # One cold turn can make a trivial source look worth handing out.
            if mean_s < 1.5 * self._check_s + _HANDOVER_S:
                return self._note_light(turn, mean_s)
            if not self._outbox.may_hire:
                return
            if self._payload_s < self._other_s / 2:
                if self._local_count >= _LIGHT_TURNS:
                    self._give_up(turn, "most of its time goes on lines that must run in order")
                return
        try:
            own = {name: variables[name] for name in turn.site.cursor_state if name in variables}
            Walk(own, depth="outline")
        except Uncheckable as error:
            return self._give_up(turn, f"{error}, which workers cannot share", _YIELD_IT)
        if self._actions:
            why = f"its cursor {self._actions[0]}, which every worker would do again"
            return self._give_up(turn, why, "Do that before the generator starts.")
        self._state = "hired"
        stride = self._job.share[1] if self._is_jumping else 1
        cpu_share = self._cpu_s / self._payload_s if self._payload_s else None
        self._link.send(Hire(turn.number, stride, self._result_bytes, cpu_share))

    def _note_light(self, turn: _LeaderTurn, mean_s: float) -> None:
        if self._local_count < _LIGHT_TURNS:
            return
        if mean_s > 10 * _HANDOVER_S:
            why = "checking the state that it holds takes about as long as a turn"
            self._give_up(turn, why, "Build large tables before the generator, and pass them in.")
        elif not runtime.lanes.has_drawn:  # With no draws to keep apart, seeding only costs time.
            self._go_light()

    def _go_light(self) -> None:
        if runtime.lanes.in_payload:
            runtime.lanes.to_cursor()
        runtime.is_seeding = False
        self._give_up(None, None)

    def note_local(self, turn: _LeaderTurn, variables: dict[str, Any]) -> None:
        """Learns from a turn that the leader did itself."""
        self._local_count += 1
        if self._local_count == 2:  # The first turn also warms caches.
            self._payload_s = self._cpu_s = 0.0
        self._payload_s += time.perf_counter() - turn.started[0]
        self._cpu_s += time.process_time() - turn.started[1]
        if self._local_count <= _REHEARSED_TURNS:
            size = _size_of([variables.get(name) for name in turn.site.outputs])
            self._result_bytes = max(self._result_bytes, size)
        inspection = turn.inspection
        if self._local_count == 1:  # It may also set up what is loaded on first use.
            is_whole = not self._job.may_jump and not self._job.is_proven
            # A payload that draws cannot be judged by the clock: the seed must decide the data.
            is_small = self._rewrite.is_light and self._result_bytes < _LIGHT_BYTES
            if runtime.lanes.in_payload:
                runtime.lanes.to_cursor()
            if is_whole and is_small and runtime.lanes.has_drawn:
                self._go_light()
        elif inspection and inspection.before and not turn.site.has_cursor:
            try:
                changed = first_difference(inspection.before, inspection.after(variables))
            except Uncheckable:
                changed = "what it holds"
            if changed:
                self._give_up(turn, f"loading changes `{changed}`, which later turns may use")

    def _wait_for(self, number: int) -> Result:
        patience_s = 2.0 + 4 * self._longest_cursor_s
        deadline = time.perf_counter() + 1.0
        if number not in self._outbox.results:
            self._outbox.flush()
        while number not in self._outbox.results:
            self._outbox.read(1.0)
            if time.perf_counter() > deadline:
                self._link.send(Waiting(number, patience_s))
                deadline = time.perf_counter() + 1.0
        return self._outbox.results.pop(number)

    def _judge(self, turn: _LeaderTurn, result: Result) -> Result | None:
        """The result, if it was made from the leader's own state and left that state alone."""
        evidence, inspection = result.evidence, turn.inspection
        assert inspection
        why, is_final = result.problem, result.problem is not None
        if evidence:
            differs = first_difference(evidence.before, inspection.before)
            changed = (
                None if turn.site.has_cursor else first_difference(evidence.before, evidence.after)
            )
            if differs or not inspection.has_same_items(evidence.reads):
                why = f"workers cannot foresee `{differs or 'its items'}`"
            elif changed or evidence.has_changed_items:
                why = f"loading changes `{changed or 'its items'}`, which later turns may use"
                is_final = not turn.site.has_cursor
            elif result.parcel and result.parcel.inline is None and not evidence.is_element:
                why = None if self._link.memory(result.address) else "shared memory is out of reach"
        self._rejected.append(why is not None)
        if evidence and why is None:
            self._outbox.is_clean = not self._has_rejected
            return result
        self._link.send(Taken(turn.number))
        self._has_rejected, self._outbox.is_clean = True, False
        if why and self._job.share[1] > 1 and self._is_jumping:
            self.restart(turn, why)
        # Each worker's first turn may differ, if something is set up on first use.
        if why and (
            is_final or sum(self._rejected) > 1 + result.workers + len(self._rejected) // 4
        ):
            self._give_up(turn, why)
        return None

    def take(self, turn: _LeaderTurn, variables: dict[str, Any]) -> None:
        result, inspection = turn.result, turn.inspection
        assert result and result.evidence and result.parcel and inspection
        if turn.site.has_cursor and (
            changed := first_difference(result.evidence.after, inspection.after(variables))
        ):
            self.restart(turn, f"loading changes `{changed}`, which later turns may use")
        turn.jump = result.evidence.jump
        if result.evidence.is_element and turn.site.yielded:
            turn.results = {turn.site.yielded: Forwarded(turn.number, self._link)}
            return
        memory = self._link.memory(result.address)
        turn.results = unpack(result.parcel, memory, resolve=inspection.resolve)
        self._link.send(Taken(turn.number))

    def _refusal(self, turn: CountedTurn | None, why: str, fix: str) -> Refusal:
        file, why = self._rewrite.host[0], re.sub(r"`_tft_\d+", "`source", why)
        if turn is None or is_own_file(file):
            return Refusal(why, fix)
        named, site = re.findall(r"\w+", "".join(why.split("`")[1:2])), turn.site
        line = next((site.names[n] for n in reversed(named) if n in site.names), site.line)
        return Refusal(why, fix, file, line)

    def _give_up(self, turn: CountedTurn | None, why: str | None, fix: str = _MOVE_IT) -> None:
        if self._state == "alone":
            return
        if why and turn and self._job.share[1] > 1 and self._is_jumping:
            self.restart(turn, why)  # The turns that were skipped may have mattered.
        self._state, self._outbox.is_clean = "alone", False
        self._link.send(Alone(self._refusal(turn, why, fix) if why else None))

    def restart(self, turn: CountedTurn, why: str) -> None:
        """Asks for a new leader, and waits to be stopped."""
        self._outbox.flush()
        self._link.send(Alone(self._refusal(turn, why, _MOVE_IT), restart_at=turn.number))
        while True:
            self._outbox.read()


def _size_of(values: list[Any]) -> int:
    """The room that the arrays among `values` take."""
    return sum(
        _size_of(list(value.values() if isinstance(value, dict) else value))
        if isinstance(value, list | tuple | dict)
        else aligned(getattr(value, "nbytes", 0))
        for value in values
    )
