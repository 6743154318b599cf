"""Says what a run is doing just now, for the dashboard: warming up, running or stalled."""

import dataclasses

from tfthroughput._events.status import Status
from tfthroughput._monitor import sampler, stacks
from tfthroughput._monitor.clock import COMPUTE, OVERHEAD, WAIT
from tfthroughput._monitor.first_batch import calls_that_read
from tfthroughput._monitor.loop import Loop
from tfthroughput._monitor.source_profile import source_text

_USUAL_STEPS = 3
_COMPILE_S = 300.0


def current_status(
    loop: Loop, validating: bool, source_line: stacks.Line | None, trainer: int
) -> Status:
    """A step is a stall once it has taken `STALL_S`, and three times as long as usual.

    Args:
        loop: The loop that the training thread is in.
        validating: Whether that is the validation loop.
        source_line: Where the source was last seen at work.
        trainer: The training thread.
    """
    status = Status("validating" if validating else "running" if loop.calls else "warm-up")
    length_s = loop.clock.now() - loop.step_began
    if length_s < sampler.STALL_S:
        return status
    phase = loop.clock.phase
    waiting = phase == WAIT or bool(phase == COMPUTE and loop.graph_fetches and source_line)
    waiting |= phase == OVERHEAD and any(calls_that_read(trainer))  # To get validation ready.
    times = loop.statistics.read()["times"]
    if times.calls:
        limit_s = _USUAL_STEPS * times.total_s / times.calls
    else:  # Nothing says what is usual yet, and the model may be compiling.
        limit_s = 0.0 if waiting else _COMPILE_S
    if length_s < limit_s:
        return status
    status = dataclasses.replace(status, stalled_s=round(length_s, 1), waiting_for_data=waiting)
    if line := (source_line if waiting and phase != OVERHEAD else None) or stacks.current_line(
        trainer
    ):
        return dataclasses.replace(status, file=line[0], line=line[1], source=source_text(line))
    return status
