"""A tokenised sample: what the index stores and the collator reads."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer[Any]]
IGNORED = -100
"""The label of a token that carries no loss."""


class Medium(NamedTuple):
    kind: str
    source: Any
    """A name, bytes, a list of those (a video's frames), or normalised pixels of a stored pack."""
    frames: int
    """For a sound: the encoder's windows."""
    height: int
    """Of the tower's input. For a sound: its samples."""
    width: int


class Slot(NamedTuple):
    """Positions whose embeddings are overwritten by the next features of a medium."""

    medium: int
    start: int
    length: int


@dataclass(slots=True)
class Sample:
    tokens: Ids
    labels: Ids
    """In line with `tokens`: label i is predicted from the tokens before i."""
    media: list[Medium] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    answer_starts: tuple[int, ...] = ()
    """For a pair, stored as shared prompt, chosen, rejected: where each side's own tokens start."""
    was_cut: bool = False
    ratings: list[Any] = field(default_factory=list)
    """Numbers that came with a pair: labels and opinion scores, or the reference's scores."""

    def sequences(self) -> list[Ids]:
        """The places in `tokens` of the one sequence, or of the chosen and the rejected one."""
        places = np.arange(len(self.tokens))
        if not self.answer_starts:
            return [places]
        prompt, rejected = self.answer_starts
        return [places[:rejected], np.delete(places, slice(prompt, rejected))]

    @property
    def length(self) -> int:
        """Positions that the model computes. An answer's last token is a target only."""
        return len(self.tokens) - max(len(self.answer_starts), 1)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    @property
    def frames(self) -> int:
        return sum(medium.frames for medium in self.media)
