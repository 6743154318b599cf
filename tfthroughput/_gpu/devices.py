"""Finds the card behind each CUDA device number, which need not be its `nvidia-smi` number."""

import ctypes
import sys
import uuid
from collections.abc import Mapping, Sequence

from tfthroughput._gpu.nvml import Card
from tfthroughput._util.log import logger

CUDA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def cuda_cards(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """The cards that CUDA shows this process, in CUDA's order.

    Once a framework has started CUDA, the match is by UUID and exact. Before that it follows
    `CUDA_VISIBLE_DEVICES`, whose indices are taken in PCI order; CUDA's default order differs
    from that only where the cards are of different models.
    """
    by_uuid = {card.uuid.partition("-")[2]: card for card in cards}
    started = _uuids_from_cuda()
    if started and all(key in by_uuid for key in started):
        return [by_uuid[key] for key in started]
    return selected_cards(cards, environ.get("CUDA_VISIBLE_DEVICES"))


def selected_cards(cards: Sequence[Card], variable: str | None) -> list[Card]:
    """The cards that this value of `CUDA_VISIBLE_DEVICES` selects."""
    physical = sorted(
        (card for card in cards if card.mig_parent_uuid is None),
        key=lambda card: (card.pci_bus_id or "", card.index),
    )
    chosen = physical if variable is None else []
    for entry in map(str.strip, [] if variable is None else variable.split(",")):
        if entry.isdecimal():
            matches = physical[int(entry) : int(entry) + 1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [card for card in cards if card.uuid.startswith(entry)]
        else:
            matches = []
        if len(matches) != 1:
            break
        if matches[0] in chosen:  # CUDA refuses a list that names a card twice.
            return []
        chosen.append(matches[0])
    # On a card in MIG mode, CUDA runs on the first instance.
    return [next((c for c in cards if c.mig_parent_uuid == card.uuid), card) for card in chosen]


def _uuids_from_cuda() -> list[str]:
    """The UUID of each CUDA device, or nothing if CUDA has not been started.

    This never calls `cuInit`, which would fix the visible devices and break CUDA in forks.
    """
    try:
        cuda = ctypes.CDLL(CUDA_LIBRARY)
        count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
        if cuda.cuDeviceGetCount(ctypes.byref(count)):
            return []
        found = []
        for ordinal in range(count.value):
            if cuda.cuDeviceGet(ctypes.byref(device), ordinal):
                return []
            if cuda.cuDeviceGetUuid_v2(raw, device):
                return []
            found.append(str(uuid.UUID(bytes=raw.raw)))
        return found
    except (OSError, AttributeError) as error:
        logger.debug("CUDA's library does not list its devices: %r", error)
        return []
