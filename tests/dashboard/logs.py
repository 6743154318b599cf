"""Event files with known contents."""

import dataclasses

from tfthroughput._diagnosis import Report
from tfthroughput._events import SLOWEST_TAG
from tfthroughput._events.status import Status
from tfthroughput._events.writer import EventWriter

LONG_LINE = "image = cv2.warpAffine(cv2.imread(os.path.join(root, name)), matrix, (w, h))  # end"
HOT_LINES = [{"file": "/project/data/loading.py", "line": 95, "share": 0.9, "source": LONG_LINE}]


def report(steps, step_ms=20, **changes):
    shares = {"data_wait": 0.75, "compute": 0.25, "callback": 0, "overhead": 0}
    return {
        "schema": 1,
        "verdict": "input-bound",
        "mode": "fit",
        "steps": steps,
        "step_ms": step_ms,
        "samples_per_second": 32_000 / step_ms,
        **{f"{part}_fraction": share for part, share in shares.items()},
        **changes,
    }


def stage(name, share, **changes):
    unknown = dict.fromkeys(("file", "line", "ms_per_element", "parallelism", "is_limiting"))
    return {"name": name, "share": share, **unknown, **changes}


def write_steps(writer, steps, step_ms=20, *, stalls=None, every=10, gpus=0):
    """Logs intervals of `every` steps. `stalls` gives the time of some steps by their numbers."""
    for end in steps[every - 1 :: every]:
        times = {n: (stalls or {}).get(n, step_ms) for n in range(end - every + 1, end + 1)}
        slowest, mean = max(times, key=times.get), sum(times.values()) / every
        values = {
            "throughput/step_ms": mean,
            "throughput/compute_ms": step_ms / 4,
            "throughput/data_wait_ms": mean - step_ms / 4,
            "throughput/samples_per_second": 32_000 / mean,
        }
        for n in range(gpus):
            values[f"gpu/{n}/utilization_percent"] = 10 + 10 * n
            values[f"gpu/{n}/memory_used_bytes"] = (n + 10) * 1e9
            values[f"gpu/{n}/memory_in_use_bytes"] = (n + 1) * 1e9
        writer.scalars(slowest, {SLOWEST_TAG: times[slowest]})
        writer.scalars(end, values)


def write_fit(folder, steps=100, step_ms=20, *, stalls=None, gpus=0, status=None, **changes):
    """One finished fit, as an event file and a `report.json`."""
    data = report(steps, step_ms, **changes)
    with EventWriter(folder) as writer:
        write_steps(writer, range(1, steps + 1), step_ms, stalls=stalls, gpus=gpus)
        writer.report(steps, data)
        writer.status(dataclasses.replace(status or Status("finished"), step=steps))
    if data["schema"] == 1:
        Report(data).save(folder)
