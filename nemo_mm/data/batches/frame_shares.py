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
    total = sum(item.frames * item.height * item.width for _, item in visual)
    shares: list[list[Frame]] = [[] for _ in range(ranks)]
    assigned_pixels = 0
    for at, item in visual:
        area = item.height * item.width
        for number in range(item.frames):
            shares[(assigned_pixels + area // 2) * ranks // total].append(Frame(at, number))
            assigned_pixels += area
    return shares
