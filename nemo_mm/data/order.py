"""Order samples into an endless stream that is a pure function of the seed and the position."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.sample import Ids
from nemo_mm.errors import UserError

Bookmark = dict[str, Any]
"""What an order needs beside the position to go on from there. A checkpoint stores it as JSON."""


class Draw(NamedTuple):
    """The samples of one step, or the reason why there are none."""

    items: Ids
    bookmark: Bookmark | None = None
    """Where the order stands after these samples."""
    bad_records: int | None = None
    """How much of `skip_bad_records` the data is known to use by now, if it is read bit by bit."""
    error: UserError | None = None


class Order(Protocol):
    """Decides which samples each step trains on, whatever the layout."""

    epoch_size: int
    """The number of samples in an epoch, or 0 if it is not known."""

    def draws(
        self,
        position: int,
        bookmark: Bookmark | None,
        size: int,
        workers: int = 0,
        gives_up: Callable[[float], bool] = ...,
    ) -> AbstractContextManager[Iterator[Draw]]:
        """Yield steps of `size` samples without end. The last arguments are a `Prefetcher`'s."""

    def trained(self, bookmark: Bookmark | None) -> None:
        """Note that no sample before this bookmark is needed any more."""


@lru_cache(maxsize=4)
def permutation(size: int, seed: int, stream: int, epoch: int = 0, *within: int) -> Ids:
    # NumPy promises the same raw bits in every release, but not the same shuffles.
    bits = np.random.PCG64([seed, stream + 1, epoch, *within]).random_raw(size)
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
        self._latest: dict[int, tuple[int, Ids]] = {}  # each stream's epoch, and its permutation

    def draws(
        self, position: int, bookmark: Bookmark | None, size: int, *_: Any, **__: Any
    ) -> AbstractContextManager[Iterator[Draw]]:
        return nullcontext(Draw(self.take(at, size)) for at in itertools.count(position, size))

    def trained(self, bookmark: Bookmark | None) -> None:
        """Do nothing, since all samples stay at hand."""

    def take(self, position: int, count: int) -> Ids:
        """Return `count` samples from `position` on, continuing across the end of an epoch."""
        starts, stops = (drawn(self._shares, at).tolist() for at in (position, position + count))
        parts = [
            part
            for stream, (start, stop) in enumerate(zip(starts, stops, strict=True))
            for part in self._from_stream(stream, start, stop)
        ]
        return np.concatenate(parts) if parts else self._streams[0][:0]

    def _from_stream(self, stream: int, start: int, stop: int) -> Iterator[Ids]:
        """Yield a stream's draws from `start` to `stop`, an epoch's part at a time."""
        items = self._streams[stream]
        while start < stop:
            epoch, offset = divmod(start, len(items))
            span = slice(offset, offset + stop - start)
            part = items[self._permutation(stream, epoch)[span] if self._shuffle else span]
            start += len(part)
            yield part

    def _permutation(self, stream: int, epoch: int) -> Ids:
        if stream not in self._latest or self._latest[stream][0] != epoch:
            size = len(self._streams[stream])
            self._latest[stream] = epoch, permutation(size, self._seed, stream, epoch)
        return self._latest[stream][1]


def drawn(shares: NDArray[np.float64], total: int) -> Ids:
    """Count how many of the first `total` draws each stream gives.

    A stream's draw n is due at (n + ½) / share. Of draws that are due together, the earlier
    stream's comes first.
    """
    # Rounding moves each count by less than one, so the last draw is due within len(shares) of
    # `total`. Only the draws that are due about then have to be sorted.
    certain = np.maximum(((total - len(shares)) * shares).astype(np.int64) - 1, 0)
    possible = np.where(shares, ((total + len(shares)) * shares).astype(np.int64) + 2, 0)
    streams = np.repeat(np.arange(len(shares)), possible - certain)
    numbers = certain[streams] + np.arange(len(streams)) - streams.searchsorted(streams)
    earliest = np.argsort((numbers + 0.5) / shares[streams], kind="stable")[: total - certain.sum()]
    return certain + np.bincount(streams[earliest], minlength=len(shares))
