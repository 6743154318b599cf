"""Measurements to plant faults in."""

from dataclasses import replace

from tfthroughput._diagnosis import diagnose
from tfthroughput._diagnosis.measurements import (
    HotLine,
    Measurements,
    Setup,
    Source,
    Stretch,
    Times,
)
from tfthroughput._gpu import CardSummary

GB = 10**9
CARD = CardSummary(
    index=0,
    name="Card",
    uuid="GPU-0",
    samples=20,
    in_use=True,
    utilization_percent=95.0,
    memory_total_bytes=24 * GB,
    memory_used_bytes=23 * GB,
    process_memory_bytes=23 * GB,
    memory_in_use_bytes=2 * GB,
    clock_mhz=1700.0,
    max_clock_mhz=2000.0,
    power_w=340.0,
    temperature_c=70.0,
    throttle_fractions={"power-cap": 0.9},
    other_processes=1,
    other_memory_bytes=GB // 4,
)
ON_GPU = Setup(backend="tensorflow", on_accelerator=True)
SLOW_SOURCE = Source(
    kind="generator",
    hot_lines=(
        HotLine("/project/utils.py", 95, 0.57, "x = rgb_to_hsv(np.array(image) / 255.)"),
        HotLine("/project/utils.py", 103, 0.23, "image_data = hsv_to_rgb(x)"),
    ),
    busy_s=1.2,
    cpu_fraction=0.98,
    memory_bytes=400 * 10**6,
    batch_bytes=167 * 10**6,
)


def times(steps=100, wait=0.0, compute=0.035, callback=0.0, overhead=0.001):
    return Times(
        steps, steps, 32 * steps, *(steps * s for s in (wait, compute, callback, overhead))
    )


def timeline(step_s=lambda n: 0.035, memory=lambda n: GB):
    return tuple(Stretch(times(2, compute=step_s(n)), int(memory(n))) for n in range(50))


def run(card=None, **changes):
    """A healthy run on a busy card, but for the changes."""
    healthy = Measurements(
        steps=101,
        epochs=3,
        times=times(),
        warmup_s=4.0,
        timeline=timeline(),
        source=Source(kind="generator"),
        setup=ON_GPU,
        gpus=(replace(CARD, **(card or {})),),
        cores=8,
        free_memory_bytes=16 * GB,
    )
    return replace(healthy, **changes)


def starved(**changes):
    usual = {"times": times(wait=1.178), "source": SLOW_SOURCE, "card": {"utilization_percent": 3}}
    return run(**usual | changes)


def report(**changes):
    return diagnose(run(**changes))
