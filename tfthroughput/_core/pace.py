"""How fast batches are being taken, which decides how many may travel together."""

import sys
import time

_BLOCK_S = 0.008  # About ten times what it costs to bring a block into TensorFlow.
_FEWEST_TIMED, _BLOCKS_TIMED, _MOST_GROWTH = 16, 8, 4
_LONGEST_TIMED_S = 0.25  # So that a consumer which has slowed down is soon seen to have.
BLOCKS_ON_THEIR_WAY, _LARGEST_FIRST_BLOCK = 4, 16


class Pace:
    """Sizes an epoch's blocks by what the consumer takes in a moment.

    Every buffer on the way holds a few blocks, and what it holds cannot show a change that the user
    makes. Large blocks would put a slow consumer of small batches whole epochs behind.

    Args:
        rate: That of the last epoch, whose consumer may have been another.

    Attributes:
        rate: Batches a second; 0 until that is known.
        horizon: The position at which Keras next calls its callbacks for the end of an epoch. They
            may change the source, so from there on batches travel singly.
    """

    def __init__(self, rate: float = 0.0) -> None:
        self.rate, self.horizon = min(rate, _LARGEST_FIRST_BLOCK / _BLOCK_S), sys.maxsize
        self._taken, self._since = 0, 0.0

    def batches(self, position: int, blocks: int = 1) -> int:
        """Returns how many batches from a position on make that many blocks: at least one."""
        to_horizon = (self.horizon - position) // BLOCKS_ON_THEIR_WAY
        return max(1, min(int(self.rate * _BLOCK_S * blocks), to_horizon))

    def note_taken(self, count: int) -> None:
        now, size = time.perf_counter(), max(1.0, self.rate * _BLOCK_S)
        self._taken, self._since = self._taken + count, self._since or now
        is_enough = self._taken >= max(_FEWEST_TIMED, _BLOCKS_TIMED * size)
        if is_enough or now - self._since > _LONGEST_TIMED_S:
            # A buffer further on that fills up looks like a quick consumer.
            most = _MOST_GROWTH * size / _BLOCK_S
            self.rate = min(self._taken / max(now - self._since, 1e-9), most)
            self._taken, self._since = 0, now
