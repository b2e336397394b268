"""Spread one step's samples over the data-parallel ranks, and pack them into micro-batches."""

import heapq
from dataclasses import dataclass

from nemo_mm.data.sample import Ids

StepPlan = list[list[list[int]]]
"""For each rank, for each micro-batch, positions in the step's list of samples."""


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

    def cost(self, length: int, frames: int) -> float:
        return length + self.attention_cost * length**2 + self.frame_cost * frames


def plan_step(lengths: Ids, frames: Ids, limits: BatchLimits) -> StepPlan:
    """Assign a step's samples to micro-batches. Every rank gets equally many; some may be empty."""
    sizes = list(zip(lengths.tolist(), frames.tolist(), strict=True))
    costs = [limits.cost(*size) for size in sizes]
    shares = _spread(list(range(len(sizes))), costs, limits.ranks)
    packed = [_pack(share, sizes, limits) for share in shares]
    count = -(-max(1, *map(len, packed)) // limits.count_multiple) * limits.count_multiple
    plan = []
    for share, batches in zip(shares, packed, strict=True):
        # Micro-batches of equal cost keep a pipeline full.
        even = _spread(share, costs, count)
        fits = limits.samples is None and all(_fits(batch, sizes, limits) for batch in even)
        plan.append(even if fits else batches + [[] for _ in range(count - len(batches))])
    return plan


def _spread(items: list[int], costs: list[float], count: int) -> list[list[int]]:
    """Split items into `count` groups: the costliest first, each to the least loaded group."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, at) for at in range(count)]
    for item in sorted(items, key=lambda item: -costs[item]):
        load, at = loads[0]
        groups[at].append(item)
        heapq.heapreplace(loads, (load + costs[item], at))
    return groups


def _fits(batch: list[int], sizes: list[tuple[int, int]], limits: BatchLimits) -> bool:
    tokens, frames = (sum(sizes[item][at] for item in batch) for at in (0, 1))
    return len(batch) <= 1 or (tokens <= limits.tokens and frames <= limits.frames)


def _pack(items: list[int], sizes: list[tuple[int, int]], limits: BatchLimits) -> list[list[int]]:
    if limits.samples is not None:
        return [
            sorted(items)[at : at + limits.samples] for at in range(0, len(items), limits.samples)
        ]
    batches: list[list[int]] = []
    for item in items:
        batch = next((batch for batch in batches if _fits([*batch, item], sizes, limits)), None)
        if batch is None:
            batches.append([item])
        else:
            batch.append(item)
    return batches
