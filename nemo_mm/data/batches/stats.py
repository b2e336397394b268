"""Define the sizes that determine a batch's FLOPs and memory."""

from typing import NamedTuple


class BatchStats(NamedTuple):
    """Holds sizes summed over some samples, or their means."""

    tokens: float
    squared_lengths: float
    frames: float
    targets: float
    windows: float = 0.0
    """The windows of audio that the audio encoder takes."""
