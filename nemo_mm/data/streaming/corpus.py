"""Let the loader and the trainer look up streamed samples as they do any others."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nemo_mm.data.dataset import Corpus, Part
from nemo_mm.data.sample import Ids
from nemo_mm.data.streaming.shards import FIRST_ITEM, Shards, shards_of
from nemo_mm.utils.files import checksum, fingerprint


class StreamedCorpus(Corpus):
    """Its parts are the windows at which the job starts, and the validation data.

    They stand for all the data where a mean or an example is needed. The items of a step are
    numbered as in `Shards`.
    """

    def __init__(self, datasets: Mapping[str, Sequence[Part]], shards: Shards) -> None:
        super().__init__(datasets)
        self._shards = shards
        self._datasets = np.array([shard.dataset for shard in shards.listed])
        self._training = [shard for shard in shards.listed if shard.split == "train"]
        validation = list(datasets.values())[self._training[-1].dataset + 1 :]
        self._validation = [part for parts in validation for part in parts]

    def locate(self, item: int) -> tuple[Part, int]:
        shard, local = divmod(int(item), FIRST_ITEM)
        return self._shards.open(shard - 1).locate(local) if shard else super().locate(local)

    def sizes(self, items: Ids) -> tuple[Ids, Ids]:
        shards, (lengths, frames) = shards_of(items), np.empty((2, len(items)), np.int32)
        for shard in np.unique(shards).tolist():
            corpus, at = self if shard < 0 else self._shards.open(shard), shards == shard
            local = items[at].astype(np.int64) % FIRST_ITEM
            lengths[at], frames[at] = corpus.lengths[local], corpus.frames[local]
        return lengths, frames

    def dataset_of(self, items: Ids) -> Ids:
        shards = shards_of(items)
        return np.where(shards < 0, super().dataset_of(items), self._datasets[shards])

    def holding(self, items: Ids) -> AbstractContextManager[object]:
        shards = [shard for shard in np.unique(shards_of(items)).tolist() if shard >= 0]
        return self._shards.holding(shards) if shards else nullcontext()

    def digests(self) -> list[str]:
        """Hash the samples, since a local shard is known by a time that its copies may lack."""
        return [checksum(part.columns["checksum"].tobytes()) for part in self.parts]

    def files(self) -> list[list[Any]]:
        """Describe the training shards as they are listed, since most have not been read."""
        listed = (shard.file for shard in self._training)
        return [
            [one.address, fingerprint([one.address.rpartition("/")[2], one.size, one.version]), 0]
            for one in listed
        ] + [[part.name, part.digest, len(part)] for part in self._validation]
