"""Spread one step's samples over the data-parallel ranks, and pack them into micro-batches."""

import heapq
from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate
from operator import or_
from typing import Any

import numpy as np

from nemo_mm.data.sample import Ids

StepPlan = list[list[list[int]]]
"""For each rank, for each micro-batch, positions in the step's list of samples."""
# Packing takes time by the square of the samples, so a rank packs more than these in equal parts.
_PACKED_TOGETHER = 4096


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    ranks: int = 1
    tokens: int
    """The maximum number of tokens per micro-batch."""
    frames: int = 256
    samples: int | None = None
    """The number of samples per micro-batch, when packing is off."""
    count_multiple: int = 1
    """The number of micro-batches is a multiple of this."""
    attention_cost: float = 0.0
    """Work per squared length, where a token's other work is 1."""
    frame_cost: float = 0.0
    target_cost: float = 0.0
    """The head's work for one target. Only the dealing of tokens to context ranks counts it."""

    def cost(self, length: Any, frames: Any) -> Any:
        """Return the work of a sample, or of each in arrays of lengths and frames."""
        return length + self.attention_cost * length**2 + self.frame_cost * frames


def plan_step(lengths: Ids, frames: Ids, limits: BatchLimits) -> StepPlan:
    """Assign a step's samples to micro-batches. Every rank gets equally many; some may be empty."""
    step = _Step(lengths, frames, limits)
    shares = step.spread(step.costliest_first, limits.ranks)
    packed = [step.pack(share) for share in shares]
    count = -(-max(1, *map(len, packed)) // limits.count_multiple) * limits.count_multiple
    plan = []
    for share, batches in zip(shares, packed, strict=True):
        if limits.samples is None and count > 1:
            # Micro-batches of equal cost keep a pipeline full.
            even = step.spread(share, count)
            batches = even if len(share) <= count or all(map(step.fits, even)) else batches
        plan.append(batches + [[] for _ in range(count - len(batches))])
    return plan


class _Step:
    """The sizes of a step's samples. Every list of samples here has the costliest first."""

    def __init__(self, lengths: Ids, frames: Ids, limits: BatchLimits) -> None:
        self._lengths: list[int] = lengths.tolist()
        self._frames: list[int] = frames.tolist()
        self._limits = limits
        costs = limits.cost(lengths.astype(np.int64), frames.astype(np.int64))
        self._costs: list[float] = costs.tolist()
        self.costliest_first: list[int] = np.argsort(-costs, kind="stable").tolist()

    def spread(self, items: list[int], count: int) -> list[list[int]]:
        """Split items into `count` groups, giving each to the least loaded group."""
        groups = [[item] for item in items[:count]]
        if len(items) <= count:
            return groups + [[] for _ in range(count - len(items))]
        loads = sorted((self._costs[item], at) for at, item in enumerate(items[:count]))
        for item in items[count:]:
            load, at = loads[0]
            groups[at].append(item)
            heapq.heapreplace(loads, (load + self._costs[item], at))
        return groups

    def fits(self, batch: list[int]) -> bool:
        return len(batch) <= 1 or (
            sum(map(self._lengths.__getitem__, batch)) <= self._limits.tokens
            and sum(map(self._frames.__getitem__, batch)) <= self._limits.frames
        )

    def pack(self, items: list[int]) -> list[list[int]]:
        if (size := self._limits.samples) is not None:
            items = sorted(items)
            return [items[at : at + size] for at in range(0, len(items), size)]
        if self.fits(items):
            return [items] if items else []
        parts = -(-len(items) // _PACKED_TOGETHER)
        return [batch for part in range(parts) for batch in self._first_fit(items[part::parts])]

    def _first_fit(self, items: list[int]) -> list[list[int]]:
        """Fill one micro-batch after another, each time with the first item that still fits.

        A set of items is the bits of an integer, with the first item as its highest bit. So two
        `&` find the items that are left and fit both limits.
        """
        items = items[::-1]
        lengths, as_short = _sets_by_size([self._lengths[item] for item in items])
        frames, as_few = _sets_by_size([self._frames[item] for item in items])
        left, batches = (1 << len(items)) - 1, []
        while left:
            batch, fitting = [], left
            spare_tokens, spare_frames = self._limits.tokens, self._limits.frames
            while fitting:
                bit = fitting.bit_length() - 1
                batch.append(item := items[bit])
                left ^= 1 << bit
                spare_tokens -= self._lengths[item]
                spare_frames -= self._frames[item]
                fitting = left & as_short[bisect(lengths, spare_tokens)]
                fitting &= as_few[bisect(frames, spare_frames)]
            batches.append(batch)
        return batches


def _sets_by_size(sizes: list[int]) -> tuple[list[int], list[int]]:
    """Return the sizes in rising order, and for each n the set of the n smallest, as bits."""
    bits = sorted(range(len(sizes)), key=sizes.__getitem__)
    return sorted(sizes), list(accumulate([1 << bit for bit in bits], or_, initial=0))
