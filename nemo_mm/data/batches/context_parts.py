"""Deal a micro-batch's tokens to the context-parallel ranks, which all-gather keys and values.

The packed sequence is cut into two or four blocks for each rank. A rank gets cheap blocks and
costly ones, since later tokens attend to more keys.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.batches.plan import BatchLimits
from nemo_mm.data.sample import Ids

_EVEN_ENOUGH = 1.04


@dataclass(frozen=True, kw_only=True)
class ContextPart:
    """One rank's tokens of a micro-batch. Targets and media stay with the whole micro-batch."""

    batch: MicroBatch
    """The rank's tokens, positions and segments. Its `kv_indices` index the gathered keys."""
    own_index: Ids
    """For each token of the whole micro-batch, its index on this rank, or -1."""
    run_tails: list[Ids]
    """For each of `batch.image_runs`, the gathered keys of the rest of the run, on other ranks."""
    real_tokens: int
    """The number of tokens on all ranks together, without padding."""


def deal_tokens(whole: MicroBatch, ranks: int, limits: BatchLimits) -> NDArray[np.int64]:
    """Return each rank's token indices [ranks, T / ranks], rising, so that padding stays last."""
    costs = token_costs(whole, limits)
    dealt = _deal_blocks(costs, ranks, 2)
    loads = costs[dealt].sum(1)
    # Each further block of a long sample has keys of its own in memory, so few blocks come first.
    if loads.max() > _EVEN_ENOUGH * loads.mean() and dealt.shape[1] % 4 == 0:
        return _deal_blocks(costs, ranks, 4)
    return dealt


def _deal_blocks(costs: NDArray[np.float64], ranks: int, rounds: int) -> NDArray[np.int64]:
    """Deal equal blocks, one to each rank in each round: the costliest to the least loaded."""
    blocks = np.arange(len(costs)).reshape(rounds * ranks, -1)
    block_costs, loads = costs[blocks].sum(1), np.zeros(ranks)
    held = np.empty((rounds, ranks), np.int64)
    for at, offered in enumerate(np.argsort(-block_costs, kind="stable").reshape(rounds, ranks)):
        held[at, np.argsort(loads, kind="stable")] = offered
        loads += block_costs[held[at]]
    return blocks[np.sort(held.T)].reshape(ranks, -1)


def token_costs(whole: MicroBatch, limits: BatchLimits) -> NDArray[np.float64]:
    """Return the work of each token [T], where that of a token without attention is 1."""
    queries, keys = np.diff(whole.cu_seqlens_q), np.diff(whole.cu_seqlens_kv)
    seen = np.arange(len(whole.tokens)) + 1 + np.repeat(keys - whole.cu_seqlens_q[1:], queries)
    targets = np.bincount(whole.target_indices, minlength=len(seen))
    return 1 + 2 * limits.attention_cost * seen + limits.target_cost * targets


def context_part(whole: MicroBatch, rank: int, ranks: int, limits: BatchLimits) -> ContextPart:
    dealt = deal_tokens(whole, ranks, limits)
    own, gathered_index = dealt[rank], np.argsort(dealt.ravel())
    own_index = np.full(len(whole.tokens), -1)
    own_index[own] = np.arange(len(own))
    real_tokens = len(whole.tokens) - whole.padding
    cu_seqlens_q, keys = _segments(whole, own)
    runs, tails = _image_runs(whole, own, own_index, cu_seqlens_q)
    is_own_feature = own_index[whole.media_indices] >= 0
    batch = replace(
        collate([]),
        tokens=whole.tokens[own],
        positions=whole.positions[own],
        grid_positions=None if whole.grid_positions is None else whole.grid_positions[:, own],
        cu_seqlens_q=cu_seqlens_q.astype(np.int32),
        cu_seqlens_kv=np.cumsum([0, *map(len, keys)], dtype=np.int32),
        kv_indices=gathered_index[np.concatenate(keys)],
        media_indices=own_index[whole.media_indices[is_own_feature]],
        feature_indices=whole.feature_indices[is_own_feature],
        image_runs=runs,
        padding=int(np.count_nonzero(own >= real_tokens)),
    )
    tails = [gathered_index[tail] for tail in tails]
    return ContextPart(batch=batch, own_index=own_index, run_tails=tails, real_tokens=real_tokens)


def _segments(whole: MicroBatch, own: Ids) -> tuple[Ids, list[Ids]]:
    """Make a segment of each unbroken stretch of own tokens within one of the whole's segments.

    Return their bounds, and the token indices that each attends to: those of the whole's segment,
    up to the stretch's last token. The mask, aligned bottom right, does the rest.
    """
    segment = whole.cu_seqlens_q.searchsorted(own, "right") - 1
    ends = np.flatnonzero(np.append((np.diff(own) > 1) | (np.diff(segment) > 0), True)) + 1
    segment, last_token = segment[ends - 1], own[ends - 1]
    cut_off = whole.cu_seqlens_q[segment + 1] - last_token - 1
    spans = zip(
        whole.cu_seqlens_kv[segment], whole.cu_seqlens_kv[segment + 1] - cut_off, strict=True
    )
    kv_indices = np.arange(len(whole.tokens)) if whole.kv_indices is None else whole.kv_indices
    return np.append(0, ends), [kv_indices[start:stop] for start, stop in spans]


def _image_runs(
    whole: MicroBatch, own: Ids, own_index: Ids, cu_seqlens_q: Ids
) -> tuple[Ids, list[Ids]]:
    """Return the pieces of runs of features in the own segments, and the rest of each one's run."""
    starts, ends = whole.image_runs[:, 0], whole.image_runs.sum(1)
    firsts = np.maximum(starts[:, None], own[cu_seqlens_q[:-1]])  # [runs, own segments]
    stops = np.minimum(ends[:, None], own[cu_seqlens_q[1:] - 1] + 1)
    pieces = np.nonzero(firsts < stops)
    firsts, stops = firsts[pieces], stops[pieces]
    tails = [np.arange(stop, end) for stop, end in zip(stops, ends[pieces[0]], strict=True)]
    return np.stack([own_index[firsts], stops - firsts], 1), tails
