"""A worker: runs the cursor for every turn, and the payload for the turns on its tickets."""

import contextlib
import time
from typing import Any

from tfthroughput._rewrite.emit import Site
from tfthroughput._state import snapshot
from tfthroughput._state.walk import Uncheckable
from tfthroughput.pipeline.elements import Block
from tfthroughput.workers import start
from tfthroughput.workers.inspection import Inspection
from tfthroughput.workers.link import Link, Stopped
from tfthroughput.workers.messages import Began, Evidence, Job, Result, Ticket
from tfthroughput.workers.parcels import pack
from tfthroughput.workers.turns import CountedTurn, Turn, is_refused_write, runtime


class _OwnTurn(CountedTurn):
    looks = True

    def __init__(self, worker: "Worker", ticket: Ticket, site: Site) -> None:
        super().__init__(ticket.number, site)
        self._worker, self._ticket = worker, ticket
        self._guards = contextlib.ExitStack()
        self._result = Result(ticket.number)

    def open(self, variables: dict[str, Any], namespace: dict[str, Any]) -> bool:
        if self._ticket.is_retry:
            self._worker.link.send(Began())
        assert snapshot.memo
        try:
            snapshot.memo.is_hasty = True
            self._inspection = Inspection(self._worker.rewrite, self.site, variables, namespace)
        except Uncheckable as error:
            self._result, self.looks = Result(self.number, problem=str(error)), False
            return False
        finally:
            snapshot.memo.is_hasty = False
        self._inspection.seed(self.number)
        self._guards.enter_context(self._inspection.guarding())
        self._worker.link.work()
        runtime.full = True
        return True

    def close(self, variables: dict[str, Any]) -> None:
        self._guards.close()
        inspection, site = self._inspection, self.site
        if self.has_swallowed_error:
            return
        try:
            after, reads = inspection.after(variables), inspection.reads()
            memory = self._worker.link.memory(self._ticket.address)
            is_element = runtime.is_top and site.yielded in variables and self.jump is None
            if is_element and site.yielded:
                parcel = pack(Block.of(variables[site.yielded]), memory)
            else:
                outputs = {name: variables[name] for name in site.outputs if name in variables}
                parcel = pack(outputs, memory, inspection.refer)
            has_changed = not inspection.has_same_items(reads)
        except Exception as error:
            self._result = Result(self.number, problem=f"a turn's result cannot be sent ({error})")
        else:
            evidence = Evidence(inspection.before, after, reads, has_changed, self.jump, is_element)
            self._result = Result(self.number, parcel, evidence)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._guards.close()
        super().__exit__(kind, error, trace)
        self._worker.answer(self._result)


class Worker:
    def __init__(self, link: Link, job: Job) -> None:
        assert job.rewrite
        self.link, self.rewrite, self._job = link, job.rewrite, job
        self._ticket: Ticket | None = None
        self._count = 0

    def run(self) -> None:
        """Answers every ticket, with an empty result if it cannot do the turn."""
        problem = None
        try:
            loaded, _ = start.load(self._job)
            runtime.reset(self._next_turn, full=False)
            self.link.seeking_since = time.perf_counter()
            for _ in start.open_pass(self._job, loaded):
                pass
        except Stopped:
            raise
        except BaseException as error:
            problem = f"a worker could not follow the loop ({type(error).__name__}: {error})"
            if is_refused_write(error):
                problem = "loading writes to a large array, which later turns may use"
        while True:
            self.link.seeking_since = None
            self.answer(Result((self._ticket or self.link.receive()).number, problem=problem))

    def answer(self, result: Result) -> None:
        self.link.rest()
        self._ticket = None
        self.link.send(result)
        self.link.seeking_since = time.perf_counter()

    def _next_turn(self, site: int) -> Turn:
        number, self._count = self._count, self._count + 1
        self.link.seeking_since = None
        if self._ticket is None:
            self._ticket = self.link.receive()
        if number == self._ticket.number:
            return _OwnTurn(self, self._ticket, self.rewrite.sites[site])
        if self.link.is_stopped:
            raise Stopped
        self.link.seeking_since = time.perf_counter()
        return CountedTurn(number, self.rewrite.sites[site])
