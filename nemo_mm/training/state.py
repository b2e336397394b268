"""A run's progress. It is the same on every rank, and is saved with each checkpoint."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from nemo_mm.data.order import Bookmark


class Plateau(TypedDict):
    """What early stopping remembers: the last improvement, and the validations since."""

    monitor: list[str]
    """The metric's name and mode."""
    best: float | None
    validations_since: int


@dataclass(kw_only=True)
class TrainState:
    step: int = 0
    consumed_samples: int = 0
    """The position in the stream of samples."""
    bookmark: Bookmark | None = None
    """With streaming, where that position lies among the shards."""
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    broken_records: list[str] = field(default_factory=list)
    """The records whose media turned out broken during the run. Each counts once."""
    plateau: Plateau | None = None


class Ending(NamedTuple):
    """Where a run has ended, and why, if that was before its last step."""

    step: int
    stop_reason: str | None
