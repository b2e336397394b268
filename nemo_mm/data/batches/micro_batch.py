"""The model's one input type: a flat row of tokens, and all that is needed to read it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.batches.frame_shares import share_frames
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, Sample

ALIGNMENT = 64
_MIN_SHARED_PREFIX = 16  # a shorter common start is not worth gathering keys for


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """T tokens, S attention segments, N targets, A answers, M overwritten positions."""

    tokens: Ids  # [T]
    positions: Ids  # [T]
    cu_seqlens_q: Ids  # [S + 1]
    cu_seqlens_kv: Ids  # [S + 1], into `kv_indices`
    kv_indices: Ids | None
    """The rows that each segment attends to, back to back. None if those are its own."""
    target_indices: Ids  # [N]; a shared row may occur several times
    targets: Ids  # [N]
    target_sequences: Ids  # [N], which answer each target belongs to
    sequence_items: Ids  # [A], the corpus item of each answer; a pair gives chosen, then rejected
    media: list[MediaItem]
    """Each occurs once, however many samples show it."""
    media_features: list[int]
    """How many features each of them gives."""
    media_items: list[list[int]]
    """The items that show each medium."""
    media_indices: Ids  # [M]
    feature_indices: Ids  # [M], into the features of `media`, back to back
    pixels: list[NDArray[Any]] = field(default_factory=list)
    """For each medium what `MediaLibrary.load` gives; only on the ranks that encode it."""
    cached: dict[int, NDArray[Any]] = field(default_factory=dict)
    """For some media the frozen tower's output, in the place of pixels."""
    cache_names: dict[int, str] = field(default_factory=dict)
    """For the others, the name to store that output under."""
    ratings: dict[int, list[Any]] = field(default_factory=dict)
    """Of the items that have any."""
    padding: int = 0
    """The last rows, which form a segment of their own."""

    def stats(self, tp_rank: int = 0, tp_size: int = 1) -> BatchStats:
        """Count what is computed, padding aside. The counts of all tensor ranks add up to it."""
        # Only the rank that encodes a frame knows whether it is in the cache.
        share = share_frames(self.media, tp_size)[tp_rank]
        frames = sum(frame.media_index not in self.cached for frame in share)
        if tp_rank:
            return BatchStats(0, 0, frames, 0)
        real = len(self.cu_seqlens_q) - bool(self.padding)
        queries, keys = (
            np.diff(bounds[:real]).astype(float)
            for bounds in (self.cu_seqlens_q, self.cu_seqlens_kv)
        )
        windows = sum(media_item.frames for media_item in self.media if media_item.kind == "audio")
        return BatchStats(
            queries.sum(),
            (queries * (2 * keys - queries)).sum(),
            frames,
            len(self.targets),
            windows,
        )

    def scored_sequences(self) -> tuple[Ids, Ids]:
        """Return the item of each sequence that has targets, and each target's index among those."""
        scored, target_sequences = np.unique(self.target_sequences, return_inverse=True)
        return self.sequence_items[scored], target_sequences

    def without(self, items: Collection[int]) -> "MicroBatch":
        """These items keep their rows, but have no targets and so no weight."""
        kept = ~np.isin(self.sequence_items[self.target_sequences], list(items))
        return replace(
            self,
            target_indices=self.target_indices[kept],
            targets=self.targets[kept],
            target_sequences=self.target_sequences[kept],
            # Another tensor rank may have put blank frames in the place of its share.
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
    """Join (item, sample) pairs. Equal names are the same medium within an item's `scope`.

    A pair's prompt is computed once. With `share_prefixes`, so is any start that sequences have in
    common, such as a system text and an image.
    """
    row = _PackedSequence(share_prefixes)
    for item, sample in samples:
        row.add_sample(item, sample, scope(item))
    if padding := -row.length % alignment if row.length else alignment:
        row.add_segment(np.zeros(padding, np.int64), shared=np.arange(0))
    ratings = {item: sample.ratings for item, sample in samples if sample.ratings}
    return replace(row.finish(), padding=padding, ratings=ratings)


class _Sequence(NamedTuple):
    inputs: Ids
    """Its tokens, with -1 - n in the place of feature n."""
    rows: Ids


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

    def add_sample(self, item: int, sample: Sample, scope: object) -> None:
        inputs = self._with_features(item, sample, scope)
        prompt: Ids = np.arange(0)
        for places in sample.sequences():
            own = places[:-1]  # the last token is a target only
            shared = max(prompt, self._shared_prefix(inputs[own]), key=len)
            fresh = own[len(shared) :]
            rows = self.add_segment(sample.tokens[fresh], shared)
            is_feature = inputs[fresh] < 0
            self._append(
                media_indices=rows[len(shared) :][is_feature],
                feature_indices=-1 - inputs[fresh][is_feature],
            )
            self._add_targets(item, rows, sample.labels[places[1:]])
            self._by_prefix.setdefault(inputs[own][:_MIN_SHARED_PREFIX].tobytes(), []).append(
                _Sequence(inputs[own], rows)
            )
            prompt = rows[: sample.answer_starts[0]] if sample.answer_starts else prompt

    def add_segment(self, tokens: Ids, shared: Ids) -> Ids:
        """The tokens go on from the `shared` rows, and attend to them. Returns all their rows."""
        rows = np.concatenate([shared, self.length + np.arange(len(tokens))])
        if len(tokens):
            self._append(
                tokens=tokens, positions=np.arange(len(shared), len(rows)), kv_indices=rows
            )
            self.length += len(tokens)
            self._cu_seqlens_q.append(self.length)
            self._cu_seqlens_kv.append(self._cu_seqlens_kv[-1] + len(rows))
        return rows

    def _shared_prefix(self, inputs: Ids) -> Ids:
        """The rows that hold the longest start of these inputs already."""
        best: Ids = np.arange(0)
        for other in (
            self._by_prefix.get(inputs[:_MIN_SHARED_PREFIX].tobytes(), ())
            if self._share_prefixes
            else ()
        ):
            length = min(len(inputs), len(other.inputs))
            common = np.append(inputs[:length] != other.inputs[:length], True).argmax()
            best = max(best, other.rows[:common], key=len)
        return best if len(best) >= max(_MIN_SHARED_PREFIX, len(inputs) // 32) else best[:0]

    def _with_features(self, item: int, sample: Sample, scope: object) -> Ids:
        inputs = sample.tokens.astype(np.int64)
        for number, media_item in enumerate(sample.media):
            placeholders = [span for span in sample.placeholders if span.media_index == number]
            places = np.concatenate([span.start + np.arange(span.length) for span in placeholders])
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
                self._features += len(places)
                self._media_features.append(len(places))
                self._media.append(media_item)
            self._media_items.setdefault(key, []).append(item)
            inputs[places] = -1 - self._first_feature[key] - np.arange(len(places))
        return inputs

    def _add_targets(self, item: int, rows: Ids, labels: Ids) -> None:
        trained = labels != IGNORE_INDEX
        answers = np.full(trained.sum(), len(self._sequence_items))
        self._append(
            target_indices=rows[trained], targets=labels[trained], target_sequences=answers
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
        return MicroBatch(
            cu_seqlens_q=np.array(self._cu_seqlens_q, np.int32),
            cu_seqlens_kv=np.array(self._cu_seqlens_kv, np.int32),
            sequence_items=np.array(self._sequence_items, np.int64),
            media=self._media,
            media_features=self._media_features,
            media_items=list(self._media_items.values()),
            **joined,
        )


_JOINED = (
    *("tokens", "positions", "kv_indices"),
    *("target_indices", "targets", "target_sequences"),
    *("media_indices", "feature_indices"),
)
