"""Deal a micro-batch's images and video frames to the tensor ranks, which encode one share each."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_mm.data.sample import Medium


class Frame(NamedTuple):
    medium: int
    """Its medium's place in the micro-batch."""
    number: int


def share_frames(media: Sequence[Medium], ranks: int) -> list[list[Frame]]:
    """Return each rank's frames: neighbours in the order of the media, with about equal pixels.

    The loader and the model both call this, so they agree without a message.
    """
    visual = [(at, medium) for at, medium in enumerate(media) if medium.kind != "audio"]
    total = sum(medium.frames * medium.height * medium.width for _, medium in visual)
    shares: list[list[Frame]] = [[] for _ in range(ranks)]
    dealt = 0
    for at, medium in visual:
        area = medium.height * medium.width
        for number in range(medium.frames):
            shares[(dealt + area // 2) * ranks // total].append(Frame(at, number))
            dealt += area
    return shares
