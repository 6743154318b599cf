"""A source whose batches say which process made them, after that has tried to use the GPU."""

import ctypes
import os
import time

import numpy as np

from tfthroughput._gpu.devices import CUDA_LIBRARY
from tfthroughput._util.log import tolerating


def _open_context() -> None:
    """Does what a framework does at its first operation. A process that sees no GPU is refused."""
    with tolerating("open a CUDA context", OSError, AttributeError):
        cuda, device, context = ctypes.CDLL(CUDA_LIBRARY), ctypes.c_int(), ctypes.c_void_p()
        if not cuda.cuInit(0) and not cuda.cuDeviceGet(ctypes.byref(device), 0):
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)


class GreedySource:
    """Batch `n` is an array full of `n`, large enough for shared memory, and a process id."""

    def __init__(self) -> None:
        self._trainer = os.getpid()

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if os.getpid() != self._trainer:
            _open_context()
        time.sleep(0.02)
        return np.full(2**18, index, "uint8"), os.getpid()
