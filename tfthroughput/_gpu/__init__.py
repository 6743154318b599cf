"""GPU figures from NVIDIA's driver, and the reasons why a framework may not use a card.

Nothing here imports a framework or initialises a device. A figure that the driver won't give is
`None`, never 0.
"""

from tfthroughput._gpu.causes import Cause, why_not_used
from tfthroughput._gpu.sampler import CardSummary, GpuSampler, Reading

__all__ = ["CardSummary", "Cause", "GpuSampler", "Reading", "why_not_used"]
