"""A wave is a number of prompts whose completions share one cache, and grow together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.sample import IGNORE_INDEX, Pixels
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.inference.generation import Continuation
from nemo_mm.inference.rollout import Prompt

T = TypeVar("T")
_NOTHING = collate([])
_OUTPUTS = frozenset({"own_logits"})


@dataclass(eq=False)
class Group:
    """A prompt with its completions."""

    prompt: Prompt
    completions: list[Continuation]
    tower_output: dict[int, Tensor] = field(default_factory=dict)
    """On the first stage, the tower's output by the index in the sample's media."""

    @property
    def length(self) -> int:
        return len(self.prompt.sample.tokens)


class Pass(NamedTuple):
    batch: DeviceBatch
    completions: list[Continuation]
    """Each gets a token. The batch has one target for each, or for each prompt."""
    repeats: NDArray[np.int64] | None = None
    """In a pass over prompts: the target that each completion starts from."""


def in_runs(items: Sequence[T], fits: Callable[[Sequence[T]], bool]) -> Iterator[list[T]]:
    """Cut the items into the longest runs that fit. An item that does not fit goes alone."""
    run: list[T] = []
    for item in items:
        if run and not fits([*run, item]):
            yield run
            run = []
        run.append(item)
    if run:
        yield run


def pack(groups: Sequence[Group], alignment: int = 1) -> tuple[MicroBatch, list[list[int]]]:
    """Pack the prompts with their pixels. Also return where each one's media lie in the batch."""
    samples = []
    for sample in (group.prompt.sample for group in groups):
        # The collator takes a sample's last token for a target, so each gets one more.
        labels = np.append(np.full(len(sample.tokens), IGNORE_INDEX), 0)
        samples.append(replace(sample, tokens=np.append(sample.tokens, 0), labels=labels))
    batch = collate(list(enumerate(samples)), alignment, lambda at: id(groups[at].prompt.library))
    media_at = np.zeros(len(batch.tokens), np.int64)
    ends = np.cumsum(batch.media_features)
    media_at[batch.media_indices] = ends.searchsorted(batch.feature_indices, "right")
    places, pixels = [], dict[int, Pixels]()
    for group, sample, start in zip(groups, samples, batch.cu_seqlens_q, strict=False):
        starts = {span.media_index: span.start for span in sample.placeholders if span.length}
        places.append([int(media_at[start + starts[at]]) for at in range(len(sample.media))])
        pixels.update(zip(places[-1], group.prompt.pixels, strict=False))  # later stages have none
    return replace(batch, pixels=[pixels[at] for at in sorted(pixels)]), places


@dataclass(frozen=True, kw_only=True)
class Waves:
    """Makes the passes of waves. Before the next pass is asked for, its tokens must be drawn."""

    device: torch.device
    alignment: int
    most_tokens: int
    fits_one_pass: Callable[[Sequence[Group]], bool]

    def passes(self, groups: Sequence[Group]) -> Iterator[Pass]:
        counts = [len(group.completions) for group in groups]
        cache = KeyValueCache([one.length for one in groups], counts, self.most_tokens, self.device)
        shifts: list[int] = []
        for run in in_runs(groups, self.fits_one_pass):
            cache.entering = range(len(shifts), len(shifts) + len(run))
            yield (prefill := self._prefill(run, cache))
            shifts += _grid_shifts(prefill.batch.host, len(run))
        running = [one for group in groups for one in group.completions]
        starts = np.repeat([[group.length for group in groups], shifts], counts, 1)
        while not all(one.has_ended for one in running):
            rows = cache.advance([not one.has_ended for one in running])
            running, starts = [running[row] for row in rows], starts[:, rows]
            yield self._next_tokens(running, starts[0] + len(running[0].ids) - 1, starts[1], cache)

    def idle(self) -> Pass:
        """Return a pass of padding alone, for ranks that others need to go along."""
        none = np.zeros(0, np.int64)
        return self._next_tokens([], none, none, KeyValueCache([], [], 1, self.device))

    def _prefill(self, groups: Sequence[Group], cache: KeyValueCache) -> Pass:
        host, places = pack(groups, self.alignment)
        encoded = {
            own_places[at]: output
            for group, own_places in zip(groups, places, strict=True)
            for at, output in group.tower_output.items()
        }
        return Pass(
            DeviceBatch(host, self.device, cache, _OUTPUTS, tower_output=encoded),
            [one for group in groups for one in group.completions],
            np.repeat(np.arange(len(groups)), [len(group.completions) for group in groups]),
        )

    def _next_tokens(
        self,
        running: list[Continuation],
        positions: NDArray[np.int64],
        shifts: NDArray[np.int64],
        cache: KeyValueCache,
    ) -> Pass:
        padding = -len(running) % self.alignment if running else self.alignment
        columns = np.zeros((3, len(running) + padding), np.int64)
        columns[:, : len(running)] = [one.ids[-1] for one in running], positions, positions + shifts
        bounds = np.array([0, columns.shape[1]], np.int32)
        host = replace(
            _NOTHING,
            tokens=columns[0],
            positions=columns[1],
            grid_positions=columns[[2, 2, 2]] if shifts.any() else None,
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            target_indices=np.arange(len(running)),
            padding=padding,
        )
        return Pass(DeviceBatch(host, self.device, cache, _OUTPUTS), running)


def _grid_shifts(batch: MicroBatch, prompts: int) -> list[int]:
    """For M-RoPE: return how far each prompt's positions end ahead of the number of its tokens."""
    if batch.grid_positions is None:
        return [0] * prompts
    grids = np.split(batch.grid_positions, batch.cu_seqlens_q[1:], 1)[:prompts]
    return [int(grid.max()) + 1 - grid.shape[1] for grid in grids]
