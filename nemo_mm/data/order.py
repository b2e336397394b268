"""Order samples into an endless stream that is a pure function of the seed and the position."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nemo_mm.data.sample import Ids


@lru_cache(maxsize=64)
def permutation(size: int, seed: int, stream: int, epoch: int = 0) -> Ids:
    # NumPy promises the same raw bits in every release, but not the same shuffles.
    bits = np.random.PCG64([seed, stream + 1, epoch]).random_raw(size)
    return np.argsort(bits, kind="stable").astype(np.int32)


class SampleOrder:
    """Draws samples from datasets by weight.

    Without weights the datasets form one, of which each epoch holds every sample once.
    """

    def __init__(
        self, datasets: Sequence[Ids], weights: Sequence[float] | None, seed: int, shuffle: bool
    ) -> None:
        self.epoch_size = sum(map(len, datasets))
        self._streams = list(datasets) if weights else [np.concatenate(datasets)]
        self._shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._seed, self._shuffle = seed, shuffle

    def take(self, position: int, count: int) -> Ids:
        """Return `count` samples from `position` on, continuing across the end of an epoch."""
        spans = zip(self._drawn(position), self._drawn(position + count), strict=True)
        return np.concatenate([self._from_stream(at, *span) for at, span in enumerate(spans)])

    def _drawn(self, position: int) -> list[int]:
        """Count the samples each stream has given. Its draw n is due at (n + ½) / share."""
        counts = np.maximum((position * self._shares).astype(np.int64) - len(self._shares), 0)
        with np.errstate(divide="ignore"):
            for _ in range(position - counts.sum()):
                counts[np.argmin((counts + 0.5) / self._shares)] += 1
        return counts.tolist()

    def _from_stream(self, stream: int, start: int, stop: int) -> Ids:
        items = self._streams[stream]
        epochs, indices = np.divmod(np.arange(start, stop), len(items))
        if self._shuffle:
            for epoch in np.unique(epochs).tolist():
                order = permutation(len(items), self._seed, stream, epoch)
                indices[epochs == epoch] = order[indices[epochs == epoch]]
        return items[indices]
