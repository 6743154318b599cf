"""Hands tickets to workers and takes in their results. A worker that dies is replaced."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfthroughput._util.machine import free_memory_bytes
from tfthroughput._util.notices import notify
from tfthroughput.workers.crew import Crew, Member
from tfthroughput.workers.failures import WorkerError, error_of
from tfthroughput.workers.messages import Began, Died, Failure, Job, Result, Ticket
from tfthroughput.workers.segments import Segment, address_of
from tfthroughput.workers.sizing import Sizing

BUDGET_BYTES = 2 << 30
STALL_S, STALL_FACTOR = 10.0, 5
_MOST_DEATHS = 12


@dataclass
class Order:
    """A ticket that has been issued. `work` makes what goes with it, given its segment's memory."""

    number: int
    work: Callable[[Any], Any] | None
    segment: Segment | None
    worker: Member
    deaths: int = 0
    result: Result | None = None


def death_error(what: str, died: Died, memory_bytes: int) -> WorkerError:
    advice = "Run with `workers=0` to see the failure in this process."
    if died.may_be_memory:
        advice = (
            f"The system most likely ran out of memory (a worker was seen using "
            f"{memory_bytes / 2**20:.0f} MB). Use fewer `workers` or smaller batches."
        )
    return WorkerError(f"A worker {died.how} while loading {what}, again after a restart. {advice}")


class StallWatch:
    """Warns, once a pass, when nothing has come for much longer than is usual."""

    def __init__(self) -> None:
        self._usual_s, self._has_warned = 0.0, False
        self.waited_s = 0.0

    def note_progress(self) -> None:
        self._usual_s, self.waited_s = max(self.waited_s, 0.9 * self._usual_s), 0.0

    def note_wait(self, seconds: float, stack: Callable[[], str | None]) -> None:
        self.waited_s += seconds
        if not self._has_warned and self.waited_s > max(STALL_S, STALL_FACTOR * self._usual_s):
            self._has_warned = True
            where = stack() or "  (no answer: it may be inside a C call that holds the GIL)"
            notify(f"The source has given nothing for {self.waited_s:.0f} s. It is here:\n{where}")


class Desk:
    """The workers of one job. `describe` names a ticket's work, for errors."""

    def __init__(
        self, crew: Crew, job: Job, sizing: Sizing, describe: Callable[[int], str]
    ) -> None:
        self._crew, self._job, self._sizing, self._describe = crew, job, sizing, describe
        self._data = job.pickled()
        self._budget = min(BUDGET_BYTES, free_memory_bytes() // 4)
        self.load: dict[Member, int] = {}
        self.orders: dict[int, Order] = {}

    def has_room(self) -> bool:
        """Whether one more ticket fits the workers and the byte budget. One always does."""
        size = self._crew.result_pool.size
        most = self._sizing.count * (2 if size > 1 << 20 else 4) + 1
        return len(self.orders) < max(1, min(most, self._budget // max(1, size)))

    def free_worker(self) -> Member:
        for worker in list(self.load)[self._sizing.count :]:
            if not self.load[worker] and self._job.role != "shards":
                del self.load[worker]
                self._crew.dismiss(worker)
        best = min(list(self.load)[: self._sizing.count], key=self.load.__getitem__, default=None)
        if best is None or (self.load[best] and len(self.load) < self._sizing.count):
            return self._hire()
        return best

    def _hire(self) -> Member:
        worker = self._crew.hire(self._job, self._data)
        self.load[worker] = 0
        self._crew.totals.workers[self._job.role] = len(self.load)
        return worker

    def issue(
        self, number: int, work: Callable[[Any], Any] | None = None, worker: Member | None = None
    ) -> Member:
        worker = worker if worker and worker in self.load else self.free_worker()
        segment = self._crew.result_pool.take() if self._crew.launcher.shares_memory else None
        self.orders[number] = Order(number, work, segment, worker)
        self._send(self.orders[number])
        return worker

    def _send(self, order: Order) -> None:
        segment = order.segment
        work = order.work(segment and segment.memory) if order.work else None
        self.load[order.worker] += 1
        order.worker.send(Ticket(order.number, address_of(segment), work, order.deaths > 0))

    def handle(self, worker: Member, message: Any) -> Order | None:
        """Takes in a worker's message; returns the order that it completes, if any."""
        if worker not in self.load:
            return None
        if isinstance(message, Result):
            order = self.orders[message.number]
            order.result, worker.has_begun = message, False
            self.load[worker] -= 1
            self._crew.result_pool.expect(message.parcel.size if message.parcel else 0)
            self._sizing.note_result()
            return order
        if isinstance(message, Began):
            worker.has_begun = True
        elif isinstance(message, Died):
            self._replace(worker, message)
        elif isinstance(message, Failure):
            raise error_of(message, [])
        return None

    def _replace(self, worker: Member, died: Died) -> None:
        del self.load[worker]
        orders = [o for o in self.orders.values() if o.worker is worker and o.result is None]
        if not orders:
            return
        orders[0].deaths += 1
        what = self._describe(orders[0].number)
        if worker.has_begun or orders[0].deaths > _MOST_DEATHS:
            raise death_error(what, died, self._crew.totals.memory_bytes)
        if died.may_be_memory:
            self._sizing.note_kill()
        self._crew.note_death(died)
        successor = self._hire()
        for order in orders:
            order.worker = successor
            self._send(order)

    def open(self, number: int) -> Any:
        """Closes an order, and returns the value in its result."""
        order = self.orders.pop(number)
        assert order.result and order.result.parcel
        return self._crew.open(order.result.parcel, order.segment, self._crew.result_pool)

    def discard(self, number: int) -> None:
        if order := self.orders.pop(number, None):
            self._crew.result_pool.give_back(order.segment)

    def stack(self) -> str | None:
        """Where the worker with the oldest unanswered ticket is."""
        waiting = (order.worker for order in self.orders.values() if order.result is None)
        return stack_of(next(waiting, None))

    def close(self) -> None:
        """Takes the segments back. The workers must have stopped."""
        for number in list(self.orders):
            self.discard(number)

    def poll(self, timeout_s: float, stall: StallWatch) -> list[Order]:
        """For a stage without a leader: waits for results, and returns the completed orders."""
        start = time.monotonic()
        events = self._crew.poll(timeout_s)
        self._sizing.waited_s += time.monotonic() - start
        stall.note_wait(time.monotonic() - start, self.stack)
        return [order for event in events if (order := self.handle(*event))]


def stack_of(member: Member | None) -> str | None:
    return member.activity.stack if member and member.activity else None
