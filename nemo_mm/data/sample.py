"""Define the tokenised sample, which the index stores and the collator reads."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer[Any]]
Pixels = NDArray[Any] | dict[str, NDArray[Any]]
"""An item as its encoder takes it: one array, or a published processor's outputs by name."""
IGNORE_INDEX = -100
"""The label of a token that carries no loss."""


class FrameTimes(NamedTuple):
    """Says which frames of a video were taken, for models that are told their times."""

    indices: tuple[int, ...]
    total: int
    seconds: float


class MediaItem(NamedTuple):
    """Describes an image, a video or an audio clip.

    Its size is that in which its encoder takes it, or with `patches` that in the file.
    """

    kind: str
    source: Any
    """A name, bytes or an `Embedded`, a video's frames as a list of those or as the name of their
    folder, or the normalised pixels of a stored pack."""
    frames: int
    """How many inputs the encoder gets: one image, a video's frames, or windows of audio."""
    height: int = 0
    width: int = 0
    audio_samples: int = 0
    start: float = 0.0
    end: float | None = None
    """The part of a video or an audio clip that is used, in seconds. None is the clip's end."""
    patches: int = 0
    """If set, a published processor cuts the item up, and the tower gives this many rows for it."""
    tiles: float = 0.0
    """With `patches`: the tower's work, in units of one square frame of its usual size."""
    grid: tuple[int, ...] = ()
    """For M-RoPE: the times, rows and columns of each run of the item's features."""
    time_step: float = 1.0
    """For M-RoPE: how far the position moves from one of a run's times to the next."""
    times: FrameTimes | None = None
    is_alone: bool = True
    """False for one of a sample's several images, in a family that then tiles none of them."""
    is_soundtrack: bool = False
    """True for the sound of the video before it. It has no placeholder of its own."""

    @property
    def work(self) -> float:
        """Count the encoder's work in frames, by which batches are balanced and limited."""
        return self.tiles or self.frames

    @classmethod
    def from_json(cls, values: list[Any]) -> "MediaItem":
        item = cls(*values)
        times = item.times and FrameTimes(tuple(item.times[0]), item.times[1], item.times[2])
        return item._replace(grid=tuple(item.grid), times=times)


def by_placeholder(media: list[MediaItem]) -> list[list[int]]:
    """Group the items' indices by their placeholder: a video's soundtrack goes with the video."""
    starts = [at for at, item in enumerate(media) if not item.is_soundtrack]
    return [list(range(start, stop)) for start, stop in pairwise([*starts, len(media)])]


class PlaceholderSpan(NamedTuple):
    """Marks the tokens whose embeddings are overwritten by the next features of a media item."""

    media_index: int
    start: int
    length: int


@dataclass(slots=True)
class Sample:
    tokens: Ids
    labels: Ids
    """The labels, aligned with `tokens`: label i is predicted from the tokens before i."""
    media: list[MediaItem] = field(default_factory=list)
    placeholders: list[PlaceholderSpan] = field(default_factory=list)
    answer_starts: tuple[int, ...] = ()
    """For several answers, stored one after the other behind their shared prompt: where each one's
    own tokens start. Of a pair, the chosen answer is the first."""
    was_cut: bool = False
    ratings: list[Any] = field(default_factory=list)
    """Numbers that came with a pair: labels and opinion scores, or the reference's scores. For
    KTO, whether the answer is desirable."""
    record: str = ""
    """For a prompt without an answer: its messages and its other columns, as JSON."""

    def sequences(self) -> list[Ids]:
        """Return the token indices of the one sequence, or of each answer with the prompt."""
        indices = np.arange(len(self.tokens))
        if not self.answer_starts:
            return [indices]
        prompt, *answers = np.split(indices, self.answer_starts)
        return [np.concatenate([prompt, answer]) for answer in answers]

    @property
    def length(self) -> int:
        """Count the positions that the model computes. An answer's last token is a target only."""
        return len(self.tokens) - max(len(self.answer_starts), 1)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORE_INDEX))

    @property
    def frames(self) -> int:
        return math.ceil(sum(item.work for item in self.media))
