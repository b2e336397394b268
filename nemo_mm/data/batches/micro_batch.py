"""Collate samples into the model's one input type: a packed sequence and its index arrays."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.batches.frame_shares import share_frames
from nemo_mm.data.batches.grid_positions import grid_positions
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, Pixels, PlaceholderSpan, Sample

ALIGNMENT = 64
_MIN_SHARED_PREFIX = 16  # a shorter shared prefix is not worth gathering keys for


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """Holds one packed sequence, with all that the model needs to read it.

    Shapes: T tokens, S attention segments, N targets, A answers, M overwritten positions.
    """

    tokens: Ids  # [T]
    positions: Ids  # [T]
    cu_seqlens_q: Ids  # [S + 1]
    cu_seqlens_kv: Ids  # [S + 1], into `kv_indices`
    kv_indices: Ids | None
    """The token indices that each segment attends to, back to back. None if those are its own."""
    target_indices: Ids  # [N]; the index of a shared token may occur several times
    targets: Ids  # [N]
    target_sequences: Ids  # [N], which answer each target belongs to
    sequence_items: Ids  # [A], the corpus item of each answer; a pair gives chosen, then rejected
    media: list[MediaItem]
    """The media items. Each occurs once, however many samples show it."""
    media_features: list[int]
    """The number of features that each media item gives."""
    media_items: list[list[int]]
    """For each media item, the corpus items that show it."""
    media_indices: Ids  # [M]
    feature_indices: Ids  # [M], into the features of `media`, back to back
    grid_positions: Ids | None = None
    """For M-RoPE, the positions [3, T] in time, rows and columns. None if no item has a grid."""
    image_runs: Ids = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """The first token index and the length of each run of an image's or a video's features."""
    pixels: list[Pixels] = field(default_factory=list)
    """For each media item, what `MediaLibrary.load` gives; only on the ranks that encode it."""
    cached: dict[int, NDArray[Any]] = field(default_factory=dict)
    """The frozen tower's cached output, by media index. It takes the place of pixels."""
    cache_names: dict[int, str] = field(default_factory=dict)
    """For media items that are not cached yet, the name to store the tower's output under."""
    ratings: dict[int, list[Any]] = field(default_factory=dict)
    """The ratings of the corpus items that have any."""
    padding: int = 0
    """The number of padding tokens at the end, which form a segment of their own."""

    def stats(self, frame_rank: int = 0, frame_ranks: int = 1) -> BatchStats:
        """Count what is computed, without padding. The counts of the frames' ranks sum to it."""
        # Only the rank that encodes a frame knows whether it is in the cache.
        share = share_frames(self.media, frame_ranks)[frame_rank]
        frames = sum(self.media[at].tiles or 1 for at, _ in share if at not in self.cached)
        if frame_rank:
            return BatchStats(0, 0, frames, 0)
        real = len(self.cu_seqlens_q) - bool(self.padding)
        queries, keys = (
            np.diff(bounds[:real]).astype(float)
            for bounds in (self.cu_seqlens_q, self.cu_seqlens_kv)
        )
        windows = sum(item.frames for item in self.media if item.kind == "audio")
        return BatchStats(
            queries.sum(),
            (queries * (2 * keys - queries)).sum(),
            frames,
            len(self.targets),
            windows,
        )

    def scored_sequences(self) -> tuple[Ids, Ids]:
        """Return the item of each sequence with targets, and each target's index among those."""
        scored, target_sequences = np.unique(self.target_sequences, return_inverse=True)
        return self.sequence_items[scored], target_sequences

    def without(self, items: Collection[int]) -> "MicroBatch":
        """Return a copy in which `items` keep their tokens, but have no targets, so no weight."""
        kept = ~np.isin(self.sequence_items[self.target_sequences], list(items))
        return replace(
            self,
            target_indices=self.target_indices[kept],
            targets=self.targets[kept],
            target_sequences=self.target_sequences[kept],
            # Another rank may have put blank frames in the place of its share.
            cache_names={
                at: name
                for at, name in self.cache_names.items()
                if not any(item in items for item in self.media_items[at])
            },
        )


def collate(
    samples: Sequence[tuple[int, Sample]],
    alignment: int = ALIGNMENT,
    scope: Callable[[int], object] = lambda item: None,
    share_prefixes: bool = False,
) -> MicroBatch:
    """Pack (item, sample) pairs into one micro-batch.

    Equal names are the same media item within an item's `scope`. A pair's prompt is computed once.
    With `share_prefixes`, so is any shared prefix, such as a system text and an image.
    """
    packed = _PackedSequence(share_prefixes)
    for item, sample in samples:
        packed.add_sample(item, sample, scope(item))
    if padding := -packed.length % alignment if packed.length else alignment:
        packed.add_segment(np.zeros(padding, np.int64), shared=np.arange(0))
    ratings = {item: sample.ratings for item, sample in samples if sample.ratings}
    return replace(packed.finish(), padding=padding, ratings=ratings)


class _Sequence(NamedTuple):
    inputs: Ids
    """The sequence's tokens, with -1 - n in the place of feature n."""
    token_indices: Ids


class _PackedSequence:
    def __init__(self, share_prefixes: bool) -> None:
        self.length, self._share_prefixes = 0, share_prefixes
        self._arrays: dict[str, list[Ids]] = {name: [np.empty(0, np.int64)] for name in _JOINED}
        self._cu_seqlens_q = [0]
        self._cu_seqlens_kv = [0]
        self._sequence_items = list[int]()
        self._media: list[MediaItem] = []
        self._first_feature: dict[object, int] = {}
        self._media_items: dict[object, list[int]] = {}
        self._features = 0
        self._media_features: list[int] = []
        self._by_prefix: dict[bytes, list[_Sequence]] = {}
        self._on_grids: list[tuple[Ids, Ids]] = []
        self._image_runs: list[tuple[int, int]] = []

    def add_sample(self, item: int, sample: Sample, scope: object) -> None:
        inputs = self._with_features(item, sample, scope)
        prompt: Ids = np.arange(0)
        for indices in sample.sequences():
            input_indices = indices[:-1]  # the last token is a target only
            shared = max(prompt, self._shared_prefix(inputs[input_indices]), key=len)
            spans = _spans_within(sample, indices)
            for span in spans:  # where a run's tokens see each other, a part of it is not the same
                if span.start < len(shared) < span.start + span.length:
                    shared = shared[: span.start]
            fresh = input_indices[len(shared) :]
            token_indices = self.add_segment(sample.tokens[fresh], shared)
            self._add_runs(sample.media, spans, token_indices, len(shared))
            is_feature = inputs[fresh] < 0
            self._append(
                media_indices=token_indices[len(shared) :][is_feature],
                feature_indices=-1 - inputs[fresh][is_feature],
            )
            self._add_targets(item, token_indices, sample.labels[indices[1:]])
            self._by_prefix.setdefault(
                inputs[input_indices][:_MIN_SHARED_PREFIX].tobytes(), []
            ).append(_Sequence(inputs[input_indices], token_indices))
            prompt = token_indices[: sample.answer_starts[0]] if sample.answer_starts else prompt

    def add_segment(self, tokens: Ids, shared: Ids) -> Ids:
        """Append tokens that continue, and attend to, the tokens at the indices `shared`.

        Return the token indices of the whole sequence, including the shared ones.
        """
        token_indices = np.concatenate([shared, self.length + np.arange(len(tokens))])
        if len(tokens):
            self._append(
                tokens=tokens,
                positions=np.arange(len(shared), len(token_indices)),
                kv_indices=token_indices,
            )
            self.length += len(tokens)
            self._cu_seqlens_q.append(self.length)
            self._cu_seqlens_kv.append(self._cu_seqlens_kv[-1] + len(token_indices))
        return token_indices

    def _add_runs(
        self, media: list[MediaItem], spans: list[PlaceholderSpan], token_indices: Ids, shared: int
    ) -> None:
        """Note the runs of features in a sequence's own tokens, and the positions they lead to."""
        length = len(token_indices)
        self._image_runs += [
            (token_indices[span.start], min(span.length, length - span.start))
            for span in spans
            if shared <= span.start < length and media[span.media_index].kind != "audio"
        ]
        if any(item.grid for item in media):
            positions = grid_positions(length + 1, spans, media)  # a run may hold the last target
            self._on_grids.append((token_indices[shared:], positions[:, shared:length]))

    def _shared_prefix(self, inputs: Ids) -> Ids:
        """Return the token indices of the longest prefix of `inputs` that is already packed."""
        best: Ids = np.arange(0)
        if not self._share_prefixes:
            return best
        for other in self._by_prefix.get(inputs[:_MIN_SHARED_PREFIX].tobytes(), ()):
            length = min(len(inputs), len(other.inputs))
            common = np.append(inputs[:length] != other.inputs[:length], True).argmax()
            best = max(best, other.token_indices[:common], key=len)
        return best if len(best) >= max(_MIN_SHARED_PREFIX, len(inputs) // 32) else best[:0]

    def _with_features(self, item: int, sample: Sample, scope: object) -> Ids:
        inputs = sample.tokens.astype(np.int64)
        for number, media_item in enumerate(sample.media):
            placeholders = [span for span in sample.placeholders if span.media_index == number]
            indices = np.concatenate([span.start + np.arange(span.length) for span in placeholders])
            source = (
                tuple(media_item.source)
                if isinstance(media_item.source, list)
                else media_item.source
            )
            key = (
                object()
                if isinstance(source, np.ndarray)
                else (scope, media_item._replace(source=source))
            )
            if key not in self._first_feature:
                self._first_feature[key] = self._features
                self._features += len(indices)
                self._media_features.append(len(indices))
                self._media.append(media_item)
            self._media_items.setdefault(key, []).append(item)
            inputs[indices] = -1 - self._first_feature[key] - np.arange(len(indices))
        return inputs

    def _add_targets(self, item: int, token_indices: Ids, labels: Ids) -> None:
        trained = labels != IGNORE_INDEX
        answers = np.full(trained.sum(), len(self._sequence_items))
        self._append(
            target_indices=token_indices[trained], targets=labels[trained], target_sequences=answers
        )
        self._sequence_items.append(item)

    def _append(self, **arrays: Ids) -> None:
        for name, array in arrays.items():
            self._arrays[name].append(array)

    def finish(self) -> MicroBatch:
        joined: dict[str, Any] = {
            name: np.concatenate(parts) for name, parts in self._arrays.items()
        }
        if self._cu_seqlens_kv == self._cu_seqlens_q:
            joined["kv_indices"] = None
        if self._on_grids:
            joined["grid_positions"] = np.tile(joined["positions"], (3, 1))
            for token_indices, positions in self._on_grids:
                joined["grid_positions"][:, token_indices] = positions
        return MicroBatch(
            image_runs=np.array(self._image_runs, np.int64).reshape(-1, 2),
            cu_seqlens_q=np.array(self._cu_seqlens_q, np.int32),
            cu_seqlens_kv=np.array(self._cu_seqlens_kv, np.int32),
            sequence_items=np.array(self._sequence_items, np.int64),
            media=self._media,
            media_features=self._media_features,
            media_items=list(self._media_items.values()),
            **joined,
        )


def _spans_within(sample: Sample, indices: Ids) -> list[PlaceholderSpan]:
    """Return the placeholders of one of a sample's sequences, at their places in that sequence."""
    places = indices.searchsorted([span.start for span in sample.placeholders]).tolist()
    return [
        span._replace(start=place)
        for span, place in zip(sample.placeholders, places, strict=True)
        if span.length and place < len(indices) and indices[place] == span.start
    ]


_JOINED = (
    *("tokens", "positions", "kv_indices"),
    *("target_indices", "targets", "target_sequences"),
    *("media_indices", "feature_indices"),
)
