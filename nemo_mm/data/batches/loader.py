"""One rank's micro-batches for a step, with their media decoded."""

from dataclasses import dataclass, replace

import numpy as np

from nemo_mm.data.batches.micro_batch import ALIGNMENT, MicroBatch, collate
from nemo_mm.data.batches.plan import BatchLayout, plan_step
from nemo_mm.data.dataset import Corpus
from nemo_mm.data.sample import Ids, Sample
from nemo_mm.errors import DataError


@dataclass(frozen=True)
class StepBatch:
    items: Ids
    """Of the whole step, on all ranks."""
    micro_batches: list[MicroBatch]
    broken: dict[int, str]
    """Items whose media this rank could not decode, and why. They must be given no weight."""


@dataclass(frozen=True)
class BatchLoader:
    corpus: Corpus
    layout: BatchLayout
    rank: int = 0
    """Among the data-parallel ranks."""
    decodes_media: bool = True
    alignment: int = ALIGNMENT

    def __call__(self, items: Ids) -> StepBatch:
        corpus, broken = self.corpus, dict[int, str]()
        plan = plan_step(corpus.lengths[items], corpus.frames[items], self.layout)[self.rank]
        batches = [self._micro_batch(items[places].tolist(), broken) for places in plan]
        return StepBatch(items, batches, broken)

    def _micro_batch(self, items: list[int], broken: dict[int, str]) -> MicroBatch:
        samples = [(item, sample) for item in items for sample in self._samples(item, broken)]
        batch = collate(samples, self.alignment, scope=lambda item: self.corpus.locate(item)[0])
        pixels = []
        for medium, owners in (
            zip(batch.media, batch.media_items, strict=True) if self.decodes_media else ()
        ):
            try:
                pixels.append(self.corpus.locate(owners[0])[0].library.load(medium))
            except DataError as error:
                broken.update(dict.fromkeys(owners, str(error)))
                pixels.append(np.zeros((medium.frames, medium.height, medium.width, 3), np.uint8))
        # Embedded files and stored pixels need not travel back from a worker.
        media = [medium._replace(source=None) for medium in batch.media]
        return replace(batch, media=media, pixels=pixels)

    def _samples(self, item: int, broken: dict[int, str]) -> list[Sample]:
        part, local = self.corpus.locate(item)
        try:
            return part.samples(local)
        except DataError as error:
            broken[item] = str(error)
            return []
