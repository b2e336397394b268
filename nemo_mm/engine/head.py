"""Log-probabilities of the targets, from a vocabulary that is split over the tensor ranks.

N targets, D wide, V vocabulary rows on this rank. The logits exist one chunk at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_LOGITS = 1 << 26
"""Most logits at once: 256 MiB in float32."""


@dataclass(frozen=True, kw_only=True)
class VocabularyShard:
    first: int
    """The id of this rank's first row."""
    real_rows: int
    """The rows after these are padding, and enter no softmax."""
    size: int
    """Of the whole vocabulary."""
    group: Any
    extra_columns: Tensor | None = None
    """The columns to which `extra` logits are added."""

    def logits(self, hidden: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        logits = (hidden @ weight.T).float()  # [n, V]
        if extra is not None and self.extra_columns is not None:
            logits.index_add_(1, self.extra_columns, extra.float())
        logits[:, self.real_rows :] = -torch.inf
        return logits

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(values, operation, group=self.group)
        return values


def target_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shard: VocabularyShard,
    extra: Tensor | None = None,
    with_statistics: bool = False,
) -> Tensor:
    """[N], in float32. The gradient of `hidden` is this rank's part of the sum.

    With statistics [3, N]: also the mean logit and the log of the sum of squared probabilities,
    which have no gradient.
    """
    statistics = (
        hidden.new_empty((2, len(hidden)), dtype=torch.float32) if with_statistics else None
    )
    log_probs = _TargetLogProbs.apply(hidden, weight, extra, targets, shard, statistics)
    return log_probs if statistics is None else torch.cat([log_probs[None], statistics])


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = max(CHUNK_LOGITS // len(weight), 1)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _part(extra: Tensor | None, rows: slice) -> Tensor | None:
    return None if extra is None else extra[rows]


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        extra: Tensor | None,
        targets: Tensor,
        shard: VocabularyShard,
        statistics: Tensor | None,
    ) -> Tensor:
        local = targets - shard.first
        is_here = (local >= 0) & (local < len(weight))
        columns = local.clamp(0, len(weight) - 1)[:, None]  # [N, 1]
        chosen, normalisers = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        probabilities, chunks = None, _chunks(hidden, weight)
        for rows in chunks:
            logits = shard.logits(hidden[rows], weight, _part(extra, rows))
            own = logits.gather(1, columns[rows])[:, 0].where(is_here[rows], 0)
            peak = shard.reduce(logits.amax(1), dist.ReduceOp.MAX)
            sums = None if statistics is None else logits[:, : shard.real_rows].sum(1)
            exponentials = logits.sub_(peak[:, None]).exp_()
            total, chosen[rows] = shard.reduce(torch.stack([exponentials.sum(1), own]))
            normalisers[rows] = peak + total.log()
            if statistics is not None and sums is not None:
                sums, squares = shard.reduce(torch.stack([sums, exponentials.norm(dim=1).square()]))
                statistics[:, rows] = torch.stack(
                    [sums / shard.size, squares.log() - 2 * total.log()]
                )
            if len(chunks) == 1:  # small enough to keep, which saves the backward pass a product
                probabilities = exponentials.div_(total[:, None])
        ctx.shard = shard
        ctx.save_for_backward(hidden, weight, extra, columns, is_here, normalisers, probabilities)
        return chosen - normalisers

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, extra, columns, is_here, normalisers, kept = ctx.saved_tensors
        shard, upstream = ctx.shard, gradients[0][:, None]
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for_extra = None if extra is None else torch.empty_like(extra)
        for rows in _chunks(hidden, weight):
            if kept is None:
                logits = shard.logits(hidden[rows], weight, _part(extra, rows))
                for_logits = logits.sub_(normalisers[rows, None]).exp_().mul_(-upstream[rows])
            else:
                for_logits = kept * -upstream
            for_logits.scatter_add_(1, columns[rows], upstream[rows] * is_here[rows, None])
            for_logits = for_logits.to(weight.dtype)
            for_hidden[rows] = for_logits @ weight
            if for_weight is not None:
                for_weight.addmm_(for_logits.T, hidden[rows])
            if for_extra is not None:
                for_extra[rows] = for_logits[:, shard.extra_columns]
        return for_hidden, for_weight, for_extra, None, None, None
