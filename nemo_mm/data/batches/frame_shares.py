"""Split a micro-batch's images and video frames over the ranks that encode them."""

from collections.abc import Iterator, Sequence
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
    frames = [
        Frame(at, number)
        for at, item in enumerate(media)
        if item.kind != "audio"
        for number in range(count_frames(item))
    ]
    shares: list[list[Frame]] = [[] for _ in range(ranks)]
    for frame, rank in zip(
        frames, _even_parts([media[at] for at, _ in frames], ranks), strict=True
    ):
        shares[rank].append(frame)
    return shares


def deal_to_stages(
    media: Sequence[Sequence[MediaItem]], shares: Sequence[list[Frame]], stages: int
) -> list[list[list[Frame]]]:
    """Deal one rank's share of each of a step's micro-batches over the pipeline stages.

    Return the frames of each micro-batch and stage. Neighbours stay together, so that few clips
    are decoded on two stages.
    """
    frames = [(batch, frame) for batch, share in enumerate(shares) for frame in share]
    items = [media[batch][frame.media_index] for batch, frame in frames]
    dealt: list[list[list[Frame]]] = [[[] for _ in range(stages)] for _ in shares]
    for (batch, frame), stage in zip(frames, _even_parts(items, stages), strict=True):
        dealt[batch][stage].append(frame)
    return dealt


def _even_parts(items: Sequence[MediaItem], parts: int) -> Iterator[int]:
    """Yield in which of `parts` equal stretches each frame lies. `items` has each frame's item."""
    sizes = [item.patches or item.height * item.width for item in items]
    total, assigned = sum(sizes), 0
    for size in sizes:
        yield (assigned + size // 2) * parts // total
        assigned += size


def count_frames(item: MediaItem) -> int:
    """Count the pieces in which an item is shared. One that a processor cuts up goes whole."""
    return 1 if item.patches else item.frames
