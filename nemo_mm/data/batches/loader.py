"""Load one rank's micro-batches for a step, and decode their media."""

from dataclasses import dataclass, replace

import numpy as np

from nemo_mm.data.batches.frame_shares import share_frames
from nemo_mm.data.batches.micro_batch import ALIGNMENT, MicroBatch, collate
from nemo_mm.data.batches.plan import BatchLimits, plan_step
from nemo_mm.data.dataset import Corpus
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.store import label
from nemo_mm.data.sample import Ids, Pixels, Sample
from nemo_mm.errors import DataError
from nemo_mm.utils.files import check_stamp
from nemo_mm.utils.workers import reading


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
        if not self.features or item.kind == "audio":
            return library.load(item)
        stamps, name = library.stamps(item), library.fingerprint(item)
        if name and (features := self.features.get(name)) is not None:
            batch.cached[at] = features
            return np.empty(0)
        pixels = library.load(item)
        for stamp in stamps:  # else one picture's features could be stored under another's name
            check_stamp(*stamp)
        if name:
            batch.cache_names[at] = name
        return pixels

    def _samples(self, item: int, broken: dict[int, str]) -> list[Sample]:
        part, local = self.corpus.locate(item)
        try:
            return part.samples(local)
        except DataError as error:
            broken[item] = str(error)
            return []
