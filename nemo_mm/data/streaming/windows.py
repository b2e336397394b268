"""Divide a stream's shards into windows, as a pure function of the seed and the epoch."""

from dataclasses import dataclass
from typing import NamedTuple

from nemo_mm.data.order import permutation
from nemo_mm.data.sample import Ids


class Place(NamedTuple):
    """Where a stream's next sample is."""

    epoch: int = 0
    window: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Stream:
    """Holds the shards of one dataset of a blend, or of all datasets if they have no weights.

    With only one window, its samples come in the order that `SampleOrder` gives them.
    """

    number: int
    shards: list[int]
    window_size: int
    seed: int
    shuffle: bool

    @property
    def windows(self) -> int:
        return -(-len(self.shards) // self.window_size)

    def shards_at(self, place: Place) -> list[int]:
        span = slice(place.window * self.window_size, (place.window + 1) * self.window_size)
        if not self.shuffle:
            return self.shards[span]
        # The last two numbers set this permutation apart from those within the windows.
        order = permutation(len(self.shards), self.seed, self.number, place.epoch, 0, 1)
        return [self.shards[at] for at in sorted(order[span].tolist())]

    def shuffled(self, items: Ids, place: Place) -> Ids:
        if not self.shuffle:
            return items
        return items[permutation(len(items), self.seed, self.number, place.epoch, place.window)]

    def after(self, place: Place) -> Place:
        """Return the start of the next window."""
        is_last = place.window + 1 >= self.windows
        return Place(place.epoch + 1) if is_last else Place(place.epoch, place.window + 1)
