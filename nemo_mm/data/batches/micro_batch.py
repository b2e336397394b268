"""The model's one input type: a flat row of tokens, and all that is needed to read it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.costs import Work
from nemo_mm.data.batches.frame_shares import share_frames
from nemo_mm.data.sample import IGNORED, Ids, Medium, Sample

ALIGNMENT = 64
_LEAST_SHARED = 16  # a shorter common start is not worth gathering keys for


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """T tokens, S attention segments, N targets, A answers, M overwritten positions."""

    tokens: Ids  # [T]
    positions: Ids  # [T]
    query_bounds: Ids  # [S + 1]
    key_bounds: Ids  # [S + 1], into `key_rows`
    key_rows: Ids | None
    """The rows that each segment attends to, back to back. None if those are its own."""
    target_rows: Ids  # [N]; a shared row may occur several times
    targets: Ids  # [N]
    target_answers: Ids  # [N], which answer each target belongs to
    answer_items: Ids  # [A], the corpus item of each answer; a pair gives chosen, then rejected
    media: list[Medium]
    """Each occurs once, however many samples show it."""
    media_items: list[list[int]]
    """The items that show each medium."""
    media_rows: Ids  # [M]
    feature_rows: Ids  # [M], into the features of `media`, back to back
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

    def work(self, tensor_rank: int = 0, tensor_ranks: int = 1) -> Work:
        """Count what is computed, padding aside. The counts of all tensor ranks add up to it."""
        # Only the rank that encodes a frame knows whether it is in the cache.
        share = share_frames(self.media, tensor_ranks)[tensor_rank]
        frames = sum(frame.medium not in self.cached for frame in share)
        if tensor_rank:
            return Work(0, 0, frames, 0)
        real = len(self.query_bounds) - bool(self.padding)
        queries, keys = (
            np.diff(bounds[:real]).astype(float) for bounds in (self.query_bounds, self.key_bounds)
        )
        windows = sum(medium.frames for medium in self.media if medium.kind == "audio")
        return Work(
            queries.sum(),
            (queries * (2 * keys - queries)).sum(),
            frames,
            len(self.targets),
            windows,
        )

    def answers(self) -> tuple[Ids, Ids]:
        """The item of each answer that has targets, and each target's answer among those."""
        scored, target_answers = np.unique(self.target_answers, return_inverse=True)
        return self.answer_items[scored], target_answers

    def without(self, items: Collection[int]) -> "MicroBatch":
        """These items keep their rows, but have no targets and so no weight."""
        kept = ~np.isin(self.answer_items[self.target_answers], list(items))
        return replace(
            self,
            target_rows=self.target_rows[kept],
            targets=self.targets[kept],
            target_answers=self.target_answers[kept],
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
    share_starts: bool = False,
) -> MicroBatch:
    """Join (item, sample) pairs. Equal names are the same medium within an item's `scope`.

    A pair's prompt is computed once. With `share_starts`, so is any start that sequences have in
    common, such as a system text and a picture.
    """
    row = _Row(share_starts)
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


class _Row:
    def __init__(self, share_starts: bool) -> None:
        self.length, self._share_starts = 0, share_starts
        self._arrays: dict[str, list[Ids]] = {name: [np.empty(0, np.int64)] for name in _JOINED}
        self._query_bounds = [0]
        self._key_bounds = [0]
        self._answer_items = list[int]()
        self._media: list[Medium] = []
        self._first_feature: dict[object, int] = {}
        self._media_items: dict[object, list[int]] = {}
        self._features = 0
        self._by_start: dict[bytes, list[_Sequence]] = {}

    def add_sample(self, item: int, sample: Sample, scope: object) -> None:
        inputs = self._with_features(item, sample, scope)
        prompt: Ids = np.arange(0)
        for places in sample.sequences():
            own = places[:-1]  # the last token is a target only
            shared = max(prompt, self._common_start(inputs[own]), key=len)
            fresh = own[len(shared) :]
            rows = self.add_segment(sample.tokens[fresh], shared)
            is_feature = inputs[fresh] < 0
            self._append(
                media_rows=rows[len(shared) :][is_feature],
                feature_rows=-1 - inputs[fresh][is_feature],
            )
            self._add_targets(item, rows, sample.labels[places[1:]])
            self._by_start.setdefault(inputs[own][:_LEAST_SHARED].tobytes(), []).append(
                _Sequence(inputs[own], rows)
            )
            prompt = rows[: sample.answer_starts[0]] if sample.answer_starts else prompt

    def add_segment(self, tokens: Ids, shared: Ids) -> Ids:
        """The tokens go on from the `shared` rows, and attend to them. Returns all their rows."""
        rows = np.concatenate([shared, self.length + np.arange(len(tokens))])
        if len(tokens):
            self._append(tokens=tokens, positions=np.arange(len(shared), len(rows)), key_rows=rows)
            self.length += len(tokens)
            self._query_bounds.append(self.length)
            self._key_bounds.append(self._key_bounds[-1] + len(rows))
        return rows

    def _common_start(self, inputs: Ids) -> Ids:
        """The rows that hold the longest start of these inputs already."""
        best: Ids = np.arange(0)
        for other in (
            self._by_start.get(inputs[:_LEAST_SHARED].tobytes(), ()) if self._share_starts else ()
        ):
            length = min(len(inputs), len(other.inputs))
            common = np.append(inputs[:length] != other.inputs[:length], True).argmax()
            best = max(best, other.rows[:common], key=len)
        return best if len(best) >= max(_LEAST_SHARED, len(inputs) // 32) else best[:0]

    def _with_features(self, item: int, sample: Sample, scope: object) -> Ids:
        inputs = sample.tokens.astype(np.int64)
        for number, medium in enumerate(sample.media):
            slots = [slot for slot in sample.slots if slot.medium == number]
            places = np.concatenate([slot.start + np.arange(slot.length) for slot in slots])
            source = tuple(medium.source) if isinstance(medium.source, list) else medium.source
            key = (
                object()
                if isinstance(source, np.ndarray)
                else (scope, medium._replace(source=source))
            )
            if key not in self._first_feature:
                self._first_feature[key] = self._features
                self._features += len(places)
                self._media.append(medium)
            self._media_items.setdefault(key, []).append(item)
            inputs[places] = -1 - self._first_feature[key] - np.arange(len(places))
        return inputs

    def _add_targets(self, item: int, rows: Ids, labels: Ids) -> None:
        trained = labels != IGNORED
        answers = np.full(trained.sum(), len(self._answer_items))
        self._append(target_rows=rows[trained], targets=labels[trained], target_answers=answers)
        self._answer_items.append(item)

    def _append(self, **arrays: Ids) -> None:
        for name, array in arrays.items():
            self._arrays[name].append(array)

    def finish(self) -> MicroBatch:
        joined: dict[str, Any] = {
            name: np.concatenate(parts) for name, parts in self._arrays.items()
        }
        if self._key_bounds == self._query_bounds:
            joined["key_rows"] = None
        return MicroBatch(
            query_bounds=np.array(self._query_bounds, np.int32),
            key_bounds=np.array(self._key_bounds, np.int32),
            answer_items=np.array(self._answer_items, np.int64),
            media=self._media,
            media_items=list(self._media_items.values()),
            **joined,
        )


_JOINED = (
    *("tokens", "positions", "key_rows"),
    *("target_rows", "targets", "target_answers"),
    *("media_rows", "feature_rows"),
)
