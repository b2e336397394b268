"""Load one rank's micro-batches for a step, and decode their media."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.batches.frame_shares import share_frames
from nemo_mm.data.batches.micro_batch import ALIGNMENT, MicroBatch, collate
from nemo_mm.data.batches.plan import BatchLimits, plan_step
from nemo_mm.data.dataset import Corpus
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.store import label
from nemo_mm.data.sample import Ids, MediaItem, Pixels, Sample
from nemo_mm.errors import DataError
from nemo_mm.utils.workers import reading

FormerFeatures = Callable[[MediaItem, MediaLibrary], NDArray[Any] | None]
"""Finds the features that an earlier version cached for an item, if they are still right."""


@dataclass(frozen=True)
class StepBatch:
    items: Ids
    """The corpus items of the whole step, on all ranks."""
    micro_batches: list[MicroBatch]
    broken: dict[int, str]
    """Items whose media this rank could not decode, and why. They must be given no weight."""
    first: int = 0
    """How many of the step's items the earlier data-parallel ranks have."""


@dataclass(frozen=True)
class BatchLoader:
    corpus: Corpus
    limits: BatchLimits
    rank: int = 0
    """The index of this rank among the data-parallel ranks."""
    decodes_media: bool = True
    alignment: int = ALIGNMENT
    share_prefixes: bool = False
    features: FeatureCache | None = None
    former_features: FormerFeatures | None = None
    tp_rank: int = 0
    tp_size: int = 1
    """A tensor-parallel rank decodes only the images and videos of which it encodes a frame."""

    def __call__(self, items: Ids) -> StepBatch:
        corpus, broken = self.corpus, dict[int, str]()
        plan = plan_step(corpus.lengths[items], corpus.frames[items], self.limits)
        batches = [
            self._micro_batch(items[indices].tolist(), broken) for indices in plan[self.rank]
        ]
        first = sum(len(indices) for of_rank in plan[: self.rank] for indices in of_rank)
        return StepBatch(items, batches, broken, first)

    def _micro_batch(self, items: list[int], broken: dict[int, str]) -> MicroBatch:
        samples = [(item, sample) for item in items for sample in self._samples(item, broken)]
        batch = collate(
            samples, self.alignment, lambda item: self.corpus.locate(item)[0], self.share_prefixes
        )
        share = share_frames(batch.media, self.tp_size)[self.tp_rank]
        needed = {frame.media_index for frame in share}
        owners_to_decode = batch.media_items if self.decodes_media else []
        for at, owners in enumerate(owners_to_decode):
            if at not in needed and batch.media[at].kind != "audio":
                batch.pixels.append(np.empty(0))
                continue
            library = self.corpus.locate(owners[0])[0].library
            try:
                with reading(str(self.corpus.problem(owners[0], label(batch.media[at].source)))):
                    batch.pixels.append(self._load(batch, at, library))
            except DataError as error:
                broken.update(dict.fromkeys(owners, str(error)))
                batch.pixels.append(library.blank(batch.media[at]))
        # Embedded files and stored pixels need not travel back from a worker.
        return replace(
            batch, media=[media_item._replace(source=None) for media_item in batch.media]
        )

    def _load(self, batch: MicroBatch, at: int, library: MediaLibrary) -> Pixels:
        item = batch.media[at]
        name = self.features and item.kind != "audio" and library.fingerprint(item)
        if name and (features := self._cached_features(name, item, library)) is not None:
            batch.cached[at] = features
            return np.empty(0)
        pixels = library.load(item)
        if name:
            batch.cache_names[at] = name
        return pixels

    def _cached_features(
        self, name: str, item: MediaItem, library: MediaLibrary
    ) -> NDArray[Any] | None:
        features = self.features.get(name) if self.features else None
        if features is None and self.former_features:
            return self.former_features(item, library)
        return features

    def _samples(self, item: int, broken: dict[int, str]) -> list[Sample]:
        part, local = self.corpus.locate(item)
        try:
            return part.samples(local)
        except DataError as error:
            broken[item] = str(error)
            return []
