"""The model's one input type: a flat row of tokens, and all that is needed to read it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.costs import Work
from nemo_mm.data.sample import IGNORED, Ids, Medium, Sample

ALIGNMENT = 64


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """T tokens, S attention segments, N targets, A answers, M overwritten positions."""

    tokens: Ids  # [T]
    positions: Ids  # [T]
    query_bounds: Ids  # [S + 1]
    key_bounds: Ids  # [S + 1], into `key_rows`
    key_rows: Ids | None
    """The rows that each segment attends to, back to back. None if those are its own."""
    target_rows: Ids  # [N]; the last row of a shared prompt occurs twice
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
    """For each medium [frames, height, width, 3]; only on the first pipeline stage."""
    padding: int = 0
    """The last rows, which form a segment of their own."""

    def work(self) -> Work:
        """What the real tokens cost."""
        real = len(self.query_bounds) - bool(self.padding)
        queries, keys = (
            np.diff(bounds[:real]).astype(float) for bounds in (self.query_bounds, self.key_bounds)
        )
        frames = sum(medium.frames for medium in self.media)
        return Work(
            queries.sum(), (queries * (2 * keys - queries)).sum(), frames, len(self.targets)
        )

    def without(self, items: Collection[int]) -> "MicroBatch":
        """These items keep their rows, but have no targets and so no weight."""
        kept = ~np.isin(self.answer_items[self.target_answers], list(items))
        return replace(
            self,
            target_rows=self.target_rows[kept],
            targets=self.targets[kept],
            target_answers=self.target_answers[kept],
        )


def collate(
    samples: Sequence[tuple[int, Sample]],
    alignment: int = ALIGNMENT,
    scope: Callable[[int], object] = lambda item: None,
) -> MicroBatch:
    """Join (item, sample) pairs. Equal names are the same medium within an item's `scope`."""
    row = _Row()
    for item, sample in samples:
        row.add_media(item, sample, scope(item))
        row.add_text(item, sample)
    if padding := -row.length % alignment if row.length else alignment:
        row.add_segment(np.zeros(padding, np.int64), first_position=0)
    return replace(row.finish(), padding=padding)


class _Row:
    def __init__(self) -> None:
        self.length = 0
        self._arrays: dict[str, list[Ids]] = {name: [np.empty(0, np.int64)] for name in _JOINED}
        self._query_bounds, self._key_bounds, self._answer_items = [0], [0], list[int]()
        self._media: list[Medium] = []
        self._first_feature: dict[object, int] = {}
        self._media_items: dict[object, list[int]] = {}
        self._features = 0

    def add_text(self, item: int, sample: Sample) -> None:
        """A pair is [prompt + chosen], then [rejected], which also attends to the prompt."""
        start, (tokens, labels) = self.length, (sample.tokens, sample.labels)
        prompt, rejected = sample.answer_starts or (0, len(tokens))
        self._add_targets(item, start + np.arange(rejected - 1), labels[1:rejected])
        self.add_segment(tokens[: rejected - 1], first_position=0)
        if sample.answer_starts:
            rows = np.append(
                start + prompt - 1, self.length + np.arange(len(tokens) - rejected - 1)
            )
            self._add_targets(item, rows, labels[rejected:])
            self.add_segment(tokens[rejected:-1], prompt, shared=start + np.arange(prompt))

    def add_segment(self, tokens: Ids, first_position: int, shared: Ids | None = None) -> None:
        if not len(tokens):
            return
        own = self.length + np.arange(len(tokens))
        keys = own if shared is None else np.concatenate([shared, own])
        self._append(
            tokens=tokens, positions=first_position + np.arange(len(tokens)), key_rows=keys
        )
        self.length += len(tokens)
        self._query_bounds.append(self.length)
        self._key_bounds.append(self._key_bounds[-1] + len(keys))

    def add_media(self, item: int, sample: Sample, scope: object) -> None:
        for number, medium in enumerate(sample.media):
            slots = [slot for slot in sample.slots if slot.medium == number]
            rows = np.concatenate([slot.start + np.arange(slot.length) for slot in slots])
            key = (scope, medium) if isinstance(medium.source, str | bytes) else object()
            if key not in self._first_feature:
                self._first_feature[key] = self._features
                self._features += len(rows)
                self._media.append(medium)
            self._media_items.setdefault(key, []).append(item)
            inputs = np.flatnonzero(rows < sample.length)  # a text may end with a picture
            self._append(
                media_rows=self.length + rows[inputs],
                feature_rows=self._first_feature[key] + inputs,
            )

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
