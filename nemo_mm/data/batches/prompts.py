"""Load a step's prompts, and pack them with their answers once those have been sampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nemo_mm.data.batches.loader import BatchLoader, StepBatch, digest_of
from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.batches.plan import plan_step
from nemo_mm.data.media.store import label
from nemo_mm.data.sample import Ids, Pixels, Sample
from nemo_mm.errors import DataError
from nemo_mm.utils.workers import reading


class Packed(NamedTuple):
    batch: MicroBatch
    samples: list[int]
    """The indices of its samples, in their order within it."""
    media: list[tuple[int, int]]
    """For each of its media items, the index of a sample that has it, and its index there."""


@dataclass(frozen=True)
class PromptLoader(BatchLoader):
    """Decodes whole samples and packs none, since the lengths of their answers are not known yet.

    So no rank can tell which frames it will encode, and each of the first stage decodes them all.
    """

    def __call__(self, items: Ids) -> StepBatch:
        lengths, frames = self.corpus.sizes(items)
        # Sampling takes far longer than a prompt, so the replicas get equally many prompts.
        by_cost = np.argsort(-self.limits.cost(lengths.astype(np.int64), frames), kind="stable")
        own, broken = np.sort(by_cost[self.rank :: self.limits.ranks]).tolist(), dict[int, str]()
        pixels = {at: self._pixels(int(items[at]), broken) for at in own}
        digest = digest_of(items, lengths, frames)
        return StepBatch(
            items, [], broken, tokens=int(lengths.sum()), digest=digest, prompts=pixels
        )

    def _pixels(self, item: int, broken: dict[int, str]) -> list[Pixels]:
        library, loaded = self.corpus.locate(item)[0].library, []
        for sample in self._samples(item, broken):
            for media_item in () if self.place.stage else sample.media:
                try:
                    with reading(str(self.corpus.problem(item, label(media_item.source)))):
                        loaded.append(library.load(media_item))
                except DataError as error:
                    broken[item] = str(error)
        return loaded

    def within_limit(self, prompt: Sample, answers: Sequence[Ids]) -> Iterator[slice]:
        """Split a prompt's answers into runs that each fit one micro-batch together with it."""
        start, used = 0, len(prompt.tokens)
        for at, answer in enumerate(answers):
            if at > start and used + len(answer) - 1 > self.limits.tokens:
                yield slice(start, at)
                start, used = at, len(prompt.tokens)
            used += len(answer) - 1  # its last token is a target only
        if answers:
            yield slice(start, len(answers))

    def plan(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Assign this replica's samples to micro-batches."""
        lengths = np.array([sample.length for sample in samples], np.int64)
        frames = np.array([sample.frames for sample in samples], np.int64)
        return plan_step(lengths, frames, replace(self.limits, ranks=1))[0]

    def pack(self, chosen: list[int], samples: Sequence[Sample], items: Sequence[int]) -> Packed:
        """Collate the chosen samples. `items` has each sample's item, which may occur twice."""
        batch = collate(
            [(at, samples[at]) for at in chosen],
            self.alignment * self.place.cp_size,
            lambda at: self.corpus.locate(items[at])[0],
            self.share_prefixes,
        )
        media = [
            (at, next(n for n, own in enumerate(samples[at].media) if own is media_item))
            for media_item, (at, *_) in zip(batch.media, batch.media_items, strict=True)
        ]
        sequence_items = np.array(items, np.int64)[batch.sequence_items]
        media_items = [[items[at] for at in owners] for owners in batch.media_items]
        batch = replace(batch, sequence_items=sequence_items, media_items=media_items)
        return Packed(batch, chosen, media)
