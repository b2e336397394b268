"""Open listed shards on demand, in any process, and give their samples lasting numbers."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.dataset import Corpus, Part
from nemo_mm.data.index.file_index import FileIndex
from nemo_mm.data.records import Readers, RecordReader
from nemo_mm.data.sample import Ids
from nemo_mm.data.sources.find import list_dataset, open_file
from nemo_mm.data.sources.listing import ListedFile
from nemo_mm.data.streaming.cache import BusyError, WindowCache
from nemo_mm.data.streaming.lists import empty_shard
from nemo_mm.utils.files import cache_folder

FIRST_ITEM = 1 << 32
"""Sample i of shard s is the item `(s + 1) * FIRST_ITEM + i`."""


class Shard(NamedTuple):
    file: ListedFile
    dataset: int
    """The number of its dataset, among those for training and then those for validation."""
    entry: DatasetConfig
    split: str


class Shards:
    """Knows shards by their number. Only one that is held is sure to stay readable."""

    def __init__(self, readers: Readers) -> None:
        self.listed: list[Shard] = []
        self._readers = readers
        self._cache = WindowCache(cache_folder(readers.data.cache_dir) / "windows")
        # Else each rank and each worker would index a shard again.
        self._settings = replace(readers.data, overwrite_cache=False)
        self._opened: dict[int, Corpus] = {}
        self._held = Counter[int]()
        weakref.finalize(self, _release_all, self._cache, self.listed, self._held).atexit = False
        if readers.data.overwrite_cache:
            self._cache.sweep()

    def add(
        self, files: Sequence[ListedFile], dataset: int, entry: DatasetConfig, split: str
    ) -> list[int]:
        """Take in a dataset's files, and return their numbers."""
        first = len(self.listed)
        self.listed += [Shard(file, dataset, entry, split) for file in files]
        return list(range(first, len(self.listed)))

    def add_dataset(self, dataset: int, entry: DatasetConfig, split: str) -> list[int] | None:
        """List a dataset and `add` its files. Return None if it has to be indexed whole."""
        files = None if entry.max_samples else list_dataset(entry, split)
        return None if files is None else self.add(files, dataset, entry, split)

    def training_files(self) -> list[list[ListedFile]]:
        training = (shard for shard in self.listed if shard.split == "train")
        datasets = groupby(training, lambda shard: shard.dataset)
        return [[shard.file for shard in shards] for _, shards in datasets]

    def hold(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if not self._held[number]:
                self._opened.pop(number, None)  # its files may have been swept since
            self._cache.hold(self._key(number))
            self._held[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        """Give up one hold on each shard, and clear the cache of all that nobody holds."""
        for number in numbers:
            self._cache.release(self._key(number))
            self._held[number] -= 1
            if not self._held[number]:
                del self._held[number]
                self._opened.pop(number, None)
        self._cache.sweep()

    @contextmanager
    def holding(self, numbers: Sequence[int]) -> Iterator[None]:
        self.hold(numbers)
        try:
            yield
        finally:
            self.release(numbers)

    def is_open(self, number: int) -> bool:
        return number in self._opened

    def open(self, number: int) -> Corpus:
        """Return a shard's samples. It is fetched and indexed, unless some process has done so."""
        if number not in self._opened:
            # A worker is not told of a release, so it drops what has left the cache.
            kept = [other for other in self._opened if self._cache.is_ready(self._key(other))]
            self._opened = {other: self._opened[other] for other in kept}
            self._opened[number] = Corpus({"": self._index(number)})
        return self._opened[number]

    def prepare(self, number: int) -> None:
        """Fetch and index a shard, unless another process is at it. So ranks divide a window."""
        with suppress(BusyError):
            self._index(number, waits=False)

    def _index(self, number: int, waits: bool = True) -> list[Part]:
        with self._cache.filling(self._key(number), waits) as folder:
            readers = self._read(number, folder)
            parts: list[Part] = [FileIndex.open(one, self._settings, folder) for one in readers]
            if not any(part.metadata["total"] for part in parts):
                raise empty_shard(self.listed[number].file)
        return parts

    def readers(self, number: int) -> list[RecordReader]:
        """Fetch a shard without indexing it."""
        with self._cache.filling(self._key(number)) as folder:
            return self._read(number, folder)

    def parts(self, numbers: Iterable[int]) -> list[Part]:
        return [part for number in numbers for part in self.open(number).parts]

    def items(self, numbers: Iterable[int]) -> Ids:
        spans = (
            (number + 1) * FIRST_ITEM + np.arange(len(self.open(number))) for number in numbers
        )
        return np.concatenate([np.empty(0, np.int64), *spans])

    def by_dataset(self, numbers: Iterable[int], names: Sequence[str]) -> dict[str, list[Part]]:
        """Return the shards' parts under the names of their datasets."""
        parts: dict[str, list[Part]] = {name: [] for name in names}
        for number in numbers:
            parts[names[self.listed[number].dataset]] += self.open(number).parts
        return parts

    def _read(self, number: int, folder: Path) -> list[RecordReader]:
        file, _, entry, split = self.listed[number]
        found = open_file(file, entry, split, cache=folder, copies=folder)
        return [RecordReader(one, entry, self._readers) for one in found]

    def _key(self, number: int) -> str:
        return self.listed[number].file.digest


def shards_of(items: Ids) -> Ids:
    """Return the number of each item's shard, which is -1 for an item that is not streamed."""
    return np.asarray(items, np.int64) // FIRST_ITEM - 1


def _release_all(cache: WindowCache, listed: list[Shard], held: Counter[int]) -> None:
    for number in held.elements():
        cache.release(listed[number].file.digest)
