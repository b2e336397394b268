"""Deal a micro-batch's images and video frames to the tensor ranks, which encode one share each."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_mm.data.sample import MediaItem


class Frame(NamedTuple):
    media_index: int
    """Its medium's place in the micro-batch."""
    number: int


def share_frames(media: Sequence[MediaItem], ranks: int) -> list[list[Frame]]:
    """Return each rank's frames: neighbours in the order of the media, with about equal pixels.

    The loader and the model both call this, so they agree without a message.
    """
    visual = [(at, media_item) for at, media_item in enumerate(media) if media_item.kind != "audio"]
    total = sum(
        media_item.frames * media_item.height * media_item.width for _, media_item in visual
    )
    shares: list[list[Frame]] = [[] for _ in range(ranks)]
    dealt = 0
    for at, media_item in visual:
        area = media_item.height * media_item.width
        for number in range(media_item.frames):
            shares[(dealt + area // 2) * ranks // total].append(Frame(at, number))
            dealt += area
    return shares
