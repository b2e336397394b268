"""Draw each step's samples from windows of shards, while the next windows are being indexed."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from nemo_mm.data.order import Bookmark, Draw, drawn
from nemo_mm.data.sample import Ids
from nemo_mm.data.streaming.judge import WindowJudge
from nemo_mm.data.streaming.shards import Shards
from nemo_mm.data.streaming.windows import Place, Stream
from nemo_mm.data.verdict import Tally
from nemo_mm.errors import DataError, NetworkError, UserError
from nemo_mm.utils.workers import Prefetcher, reading


@dataclass
class _Window:
    shards: list[int]
    waits: dict[int, Callable[[], None]] = field(default_factory=dict)
    """For each shard that the indexing process has been given, what waits for it."""
    items: Ids | None = None


class StreamOrder:
    """Takes each stream's windows back to back, and blends the streams as `SampleOrder` does.

    Every rank draws the same items by itself. It holds the windows from that of the step being
    trained to the one after the last that it has drawn from.
    """

    def __init__(
        self,
        shards: Shards,
        streams: Sequence[Stream],
        weights: Sequence[float] | None,
        judge: WindowJudge,
        rank: int,
    ) -> None:
        self.streams, self.epoch_size = streams, 0
        self.held_out: Ids = np.empty(0, np.int64)
        self.shards, self._judge, self._rank = shards, judge, rank
        self._shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._windows: dict[tuple[int, int, int], _Window] = {}

    def places(self, bookmark: Bookmark | None) -> list[Place]:
        """Return where each stream stands. One that is new to the run starts at its beginning."""
        stored = [Place(*place) for place in bookmark["places"]] if bookmark else []
        return [*stored, *[Place()] * len(self.streams)][: len(self.streams)]

    def open_windows(self, places: Sequence[Place]) -> list[int]:
        """Do this rank's share of indexing each stream's window, and return their shards."""
        windows = [self._window(*pair) for pair in zip(self.streams, places, strict=True)]
        shards = sorted(shard for window in windows for shard in window.shards)
        for shard in self._in_own_order(shards):
            self.shards.prepare(shard)
        return shards

    @contextmanager
    def draws(
        self,
        position: int,
        bookmark: Bookmark | None,
        size: int,
        workers: int = 0,
        gives_up: Callable[[float], bool] = lambda seconds: False,
    ) -> Iterator[Iterator[Draw]]:
        if bookmark:
            self._judge.tally = Tally(*bookmark["tally"])
        # The indexing process starts its own workers, so one is enough.
        with Prefetcher(self._index, (), min(workers, 1), gives_up) as indexer:
            try:
                yield self._draws(position, self.places(bookmark), size, indexer)
            finally:
                for window in self._windows.values():
                    window.waits.clear()

    def trained(self, bookmark: Bookmark | None) -> None:
        places = self.places(bookmark)
        if passed := [key for key in self._windows if key[1:] < places[key[0]][:2]]:
            self.shards.release([one for key in passed for one in self._windows.pop(key).shards])

    def _draws(
        self, position: int, places: list[Place], size: int, indexer: Prefetcher[int, None]
    ) -> Iterator[Draw]:
        try:
            for stream in self.streams:
                self._request(stream, places[stream.number], indexer)
            self.shards.release([])  # earlier jobs have left their last windows
            for start in count(position, size):
                counts = drawn(self._shares, start + size) - drawn(self._shares, start)
                parts = [
                    part
                    for stream, wanted in zip(self.streams, counts.tolist(), strict=True)
                    for part in self._take(stream, places, wanted, indexer)
                ]
                yield Draw(np.concatenate(parts), self._bookmark(places), self._judge.skipped)
        except UserError as error:
            yield Draw(np.empty(0, np.int64), error=error)

    def _bookmark(self, places: list[Place]) -> Bookmark:
        return {"places": [list(place) for place in places], "tally": list(self._judge.tally)}

    def _take(
        self, stream: Stream, places: list[Place], wanted: int, indexer: Prefetcher[int, None]
    ) -> Iterator[Ids]:
        """Yield a stream's next samples, a window's part at a time, and move its place on."""
        first_epoch = places[stream.number].epoch
        while wanted:
            place = places[stream.number]
            if place.epoch > first_epoch + 1:
                name = self.shards.listed[stream.shards[0]].entry.path
                raise DataError(f"{name} has no record to train on. See `nemo-mm data check`.")
            items = self._items(stream, place, indexer)
            part = items[place.offset : place.offset + wanted]
            wanted, end = wanted - len(part), place.offset + len(part)
            # A place is never at a window's end, so that a resume does not fetch that window.
            is_inside = end < len(items)
            places[stream.number] = place._replace(offset=end) if is_inside else stream.after(place)
            first_epoch = place.epoch if len(part) else first_epoch
            yield part

    def _items(self, stream: Stream, place: Place, indexer: Prefetcher[int, None]) -> Ids:
        window = self._window(stream, place)
        if window.items is None:
            self._request(stream, place, indexer)
            with suppress(NetworkError):  # it may be long past, and opening tries once more
                for wait in window.waits.values():
                    wait()
            items = np.setdiff1d(self.shards.items(window.shards), self.held_out, True)
            # The first windows are judged at the start, and a later epoch has the same records.
            if place.epoch == 0 and place.window > 0 and place.offset == 0:
                self._judge.admit(self.shards.parts(window.shards))
            window.items = stream.shuffled(items, place)
        return window.items

    def _request(self, stream: Stream, place: Place, indexer: Prefetcher[int, None]) -> None:
        """Have the window at this place indexed, and the one after it."""
        for window in (self._window(stream, place), self._window(stream, stream.after(place))):
            for shard in self._in_own_order(window.shards):
                if shard not in window.waits and not self.shards.is_open(shard):
                    window.waits[shard] = indexer.submit(shard)

    def _window(self, stream: Stream, place: Place) -> _Window:
        if (key := (stream.number, place.epoch, place.window)) not in self._windows:
            self._windows[key] = _Window(stream.shards_at(place))
            self.shards.hold(self._windows[key].shards)
        return self._windows[key]

    def _in_own_order(self, shards: list[int]) -> list[int]:
        """Start at another shard on each rank, so that those who share a cache seldom meet."""
        first = self._rank % max(len(shards), 1)
        return shards[first:] + shards[:first]

    def _index(self, shard: int) -> None:
        # A progress bar would write over the training's own display.
        stderr = io.StringIO() if sys.stderr.isatty() else sys.stderr
        with reading(self.shards.listed[shard].file.address), redirect_stderr(stderr):
            self.shards.prepare(shard)
