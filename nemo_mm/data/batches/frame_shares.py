"""Split a micro-batch's images and video frames over the tensor-parallel ranks for encoding."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_mm.data.sample import MediaItem


class Frame(NamedTuple):
    media_index: int
    """The index of the frame's media item in the micro-batch."""
    number: int


def share_frames(media: Sequence[MediaItem], ranks: int) -> list[list[Frame]]:
    """Return each rank's frames: neighbours in the order of the media, with about equal pixels.

    The loader and the model both call this, so they agree without communication.
    """
    visual = [(at, item) for at, item in enumerate(media) if item.kind != "audio"]
    frames = [
        (Frame(at, number), item.patches or item.height * item.width)
        for at, item in visual
        for number in range(count_frames(item))
    ]
    total, assigned = sum(size for _, size in frames), 0
    shares: list[list[Frame]] = [[] for _ in range(ranks)]
    for frame, size in frames:
        shares[(assigned + size // 2) * ranks // total].append(frame)
        assigned += size
    return shares


def count_frames(item: MediaItem) -> int:
    """Count the pieces in which an item is shared. One that a processor cuts up goes whole."""
    return 1 if item.patches else item.frames
