"""The sizes from which a batch's arithmetic and memory follow."""

from typing import NamedTuple


class BatchStats(NamedTuple):
    """Sums over some samples, or their means."""

    tokens: float
    squared_lengths: float
    frames: float
    targets: float
    windows: float = 0.0
    """The windows of audio that the audio encoder takes."""
