"""Load one rank's micro-batches for a step, and decode their media."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from nemo_mm.data.batches.context_parts import ContextPart, context_part
from nemo_mm.data.batches.frame_shares import Frame, deal_to_stages, share_frames
from nemo_mm.data.batches.micro_batch import ALIGNMENT, MicroBatch, collate
from nemo_mm.data.batches.plan import BatchLimits, plan_step
from nemo_mm.data.dataset import Corpus
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.store import label
from nemo_mm.data.order import Bookmark
from nemo_mm.data.pairs import MISMATCHED, PAIRED
from nemo_mm.data.partners import Partners
from nemo_mm.data.sample import Ids, Pixels, Sample
from nemo_mm.errors import DataError, UserError
from nemo_mm.utils.files import check_stamp, new_checksum
from nemo_mm.utils.workers import reading

_Numbered = list[tuple[int, Sample]]
"""The samples of a micro-batch, each with its item."""


@dataclass(frozen=True)
class StepBatch:
    items: Ids
    """The corpus items of the whole step, on all ranks."""
    micro_batches: list[MicroBatch]
    broken: dict[int, str]
    """Items whose media this rank could not decode, and why. They must be given no weight."""
    first: int = 0
    """How many of the step's items the earlier data-parallel ranks have."""
    parts: list[ContextPart] = field(default_factory=list)
    """Under context parallelism, this rank's tokens of each micro-batch."""
    stage_frames: list[list[list[Frame]]] = field(default_factory=list)
    """With a spread tower, the frames of each micro-batch that each pipeline stage encodes."""
    tokens: int = 0
    """The length of all the step's items together."""
    digest: int = 0
    """A hash of the step's items and their sizes, in which all ranks must agree."""
    bookmark: Bookmark | None = None
    bad_records: int | None = None
    """These two are those of the step's `Draw`."""
    error: UserError | None = None
    """Why this rank has no batch, as when the network fails. The run then saves and stops."""
    prompts: dict[int, list[Pixels]] = field(default_factory=dict)
    """In a run that samples, this replica's places in `items`, each with its decoded media. There
    are no micro-batches then."""
    variants: dict[str, "StepBatch"] = field(default_factory=dict)
    """The same prompts and media in the same micro-batches, but with other answers, by name."""

    def without(self, items: Collection[int]) -> "StepBatch":
        """Return a copy in which `items` have no weight."""
        return replace(
            self,
            micro_batches=[micro.without(items) for micro in self.micro_batches],
            prompts={at: one for at, one in self.prompts.items() if self.items[at] not in items},
            variants={name: variant.without(items) for name, variant in self.variants.items()},
        )


@dataclass(frozen=True, kw_only=True)
class ReplicaPlace:
    """Where a rank stands among those that work on the same samples."""

    frame_rank: int = 0
    frame_ranks: int = 1
    """The tensor and context ranks together, which divide each micro-batch's frames."""
    cp_rank: int = 0
    cp_size: int = 1
    stage: int = 0
    tower_stages: int = 1
    """How many pipeline stages run the tower, counted from the first."""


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
    place: ReplicaPlace = ReplicaPlace()
    partners: Partners | None = None

    def __call__(self, items: Ids) -> StepBatch:
        place, broken = self.place, dict[int, str]()
        lengths, frame_counts = self.corpus.sizes(items)
        plan = plan_step(lengths, frame_counts, self.limits)
        samples = [self._read(items[indices].tolist(), broken) for indices in plan[self.rank]]
        batches = list(map(self._collate, samples))
        media = [batch.media for batch in batches]
        shares = [share_frames(one, place.frame_ranks)[place.frame_rank] for one in media]
        stage_frames = deal_to_stages(media, shares, place.tower_stages)
        if self.decodes_media and place.stage < place.tower_stages:
            for batch, frames in zip(batches, stage_frames, strict=True):
                self._decode(batch, frames[place.stage], broken)
        return StepBatch(
            items,
            [_without_sources(batch) for batch in batches],
            broken,
            first=sum(len(indices) for of_rank in plan[: self.rank] for indices in of_rank),
            parts=self._parts(batches),
            variants=self._with_partners(items, samples),
            stage_frames=stage_frames if place.tower_stages > 1 else [],
            tokens=int(lengths.sum()),
            digest=digest_of(items, lengths, frame_counts),
        )

    def _with_partners(self, items: Ids, samples: list[_Numbered]) -> dict[str, StepBatch]:
        """Collate each micro-batch's prompts with their partners' answers. They get no pixels."""
        if not self.partners:
            return {}
        partner_of, mismatched, paired = self.partners.of(items), [], []
        for own in samples:
            others = [(at, self.partners.mismatched(one, partner_of[at])) for at, one in own]
            both = zip(own, others, strict=True)
            mismatched.append(others)
            paired.append([(at, self.partners.paired(a, b)) for (at, a), (_, b) in both])
        alone = [item for item, partner in partner_of.items() if item == partner]
        return {
            MISMATCHED: self._variant(items, mismatched).without(alone),
            PAIRED: self._variant(items, paired),
        }

    def _variant(self, items: Ids, samples: list[_Numbered]) -> StepBatch:
        batches = [_without_sources(self._collate(one)) for one in samples]
        return StepBatch(items, batches, {}, parts=self._parts(batches))

    def _parts(self, batches: list[MicroBatch]) -> list[ContextPart]:
        rank, size = self.place.cp_rank, self.place.cp_size
        return [context_part(one, rank, size, self.limits) for one in batches] if size > 1 else []

    def _read(self, items: list[int], broken: dict[int, str]) -> _Numbered:
        return [(item, sample) for item in items for sample in self._samples(item, broken)]

    def _collate(self, samples: _Numbered) -> MicroBatch:
        alignment = self.alignment * self.place.cp_size
        return collate(
            samples, alignment, lambda item: self.corpus.locate(item)[0], self.share_prefixes
        )

    def _decode(self, batch: MicroBatch, frames: list[Frame], broken: dict[int, str]) -> None:
        """Decode the images and videos of these frames and, on the first stage, all sounds."""
        needed = {frame.media_index for frame in frames}
        for at, owners in enumerate(batch.media_items):
            if at not in needed and (batch.media[at].kind != "audio" or self.place.stage):
                batch.pixels.append(np.empty(0))
                continue
            library = self.corpus.locate(owners[0])[0].library
            try:
                with reading(str(self.corpus.problem(owners[0], label(batch.media[at].source)))):
                    batch.pixels.append(self._load(batch, at, library))
            except DataError as error:
                broken.update(dict.fromkeys(owners, str(error)))
                batch.pixels.append(library.blank(batch.media[at]))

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


def digest_of(items: Ids, lengths: Ids, frames: Ids) -> int:
    described = np.concatenate([items, lengths, frames], dtype=np.int64).tobytes()
    return new_checksum(described).intdigest() % 2**52  # a float64 carries it exactly


def _without_sources(batch: MicroBatch) -> MicroBatch:
    """Drop embedded files and stored pixels, which need not travel back from a worker."""
    return replace(batch, media=[media_item._replace(source=None) for media_item in batch.media])
