"""Compute the targets' log-probabilities from a vocabulary that is split over the tensor ranks.

In shapes, N counts the targets, D is the hidden size and V counts this rank's vocab rows. The
logits exist for one chunk of n targets at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_mm.engine import few_rows
from nemo_mm.engine.compiling import compiled_on_gpus
from nemo_mm.engine.fused_gradients import WeightGradient, add_weight_gradient

CHUNK_LOGITS = 1 << 26
"""The largest number of logits that exist at once: 256 MiB in float32."""


@dataclass(frozen=True, kw_only=True)
class VocabularyShard:
    first: int
    """The token id of this rank's first vocab row."""
    real_rows: int
    """The number of vocab rows before the padding, which enters no softmax."""
    size: int
    """The size of the whole vocabulary."""
    group: Any
    extra_columns: Tensor | None = None
    """The columns to which `extra` logits are added."""
    fuses_gradient: bool = False
    """Whether a GPU adds the weight's gradient straight to its float32 sum."""

    def logits(self, hidden: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        logits = few_rows.linear(hidden, weight).contiguous()  # [n, V]
        if extra is not None and self.extra_columns is not None:
            logits.index_add_(1, self.extra_columns, extra)
        return logits

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduce the values over the tensor ranks, in place."""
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
    """Return each target's log-probability [N], in float32.

    The gradient of `hidden` is this rank's part of the sum.

    With statistics the result is [3, N]. It then also holds the mean logit and the log of the sum
    of squared probabilities, which have no gradient.
    """
    statistics = (
        hidden.new_empty((2, len(hidden)), dtype=torch.float32) if with_statistics else None
    )
    log_probs = _TargetLogProbs.apply(hidden, weight, extra, targets, shard, statistics)
    return log_probs if statistics is None else torch.cat([log_probs[None], statistics])


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(CHUNK_LOGITS // len(weight), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _part(extra: Tensor | None, chunk: slice) -> Tensor | None:
    return None if extra is None else extra[chunk]


@compiled_on_gpus
def summarise_logits(logits: Tensor, real_rows: int, with_statistics: bool) -> Tensor:
    """Reduce this rank's logits [n, V] to [2, n], or with statistics to [4, n].

    The entries are the maximum and the sum of exp(logit - maximum). The statistics are the sum of
    those exponentials' squares, and the sum of the logits.
    """
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= real_rows
    values = logits.to(torch.float32, copy=True).masked_fill_(is_padding, 0)
    sums = [values.sum(1)] if with_statistics else []
    # A rank may hold nothing but padding.
    peak = values.masked_fill_(is_padding, -torch.inf).amax(1).clamp(min=-1e30)
    exponentials = values.sub_(peak[:, None]).exp_()
    squares = [exponentials.norm(dim=1).square()] if with_statistics else []
    return torch.stack([peak, exponentials.sum(1), *squares, *sums])


@compiled_on_gpus
def logit_gradients(
    logits: Tensor, real_rows: int, normalisers: Tensor, targets: Tensor, upstream: Tensor
) -> Tensor:
    """Return the logits' gradient [n, V]. `targets` are columns, and may lie on another rank."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    probabilities = (logits - normalisers[:, None]).exp_().masked_fill_(columns >= real_rows, 0)
    is_target = columns == targets[:, None]
    return probabilities.neg_().add_(is_target).mul_(upstream[:, None]).to(logits.dtype)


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
        chunks = _chunks(hidden, weight)
        logits = None
        is_here = (local >= 0) & (local < len(weight))
        columns = local.clamp(0, len(weight) - 1)
        chosen, normalisers = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        for chunk in chunks:
            logits = shard.logits(hidden[chunk], weight, _part(extra, chunk))
            target_logits = (
                logits.gather(1, columns[chunk, None])[:, 0].float().where(is_here[chunk], 0)
            )
            local_peak, total, *more = summarise_logits(
                logits, shard.real_rows, statistics is not None
            )
            peak = shard.reduce(local_peak.clone(), dist.ReduceOp.MAX)
            scale = (local_peak - peak).exp()
            more = [more[0] * scale.square(), more[1]] if more else []
            chosen[chunk], total, *more = shard.reduce(
                torch.stack([target_logits, total * scale, *more])
            )
            normalisers[chunk] = peak + total.log()
            if statistics is not None:
                statistics[:, chunk] = torch.stack(
                    [more[1] / shard.size, more[0].log() - 2 * total.log()]
                )
        ctx.shard, ctx.weight = shard, weight  # as a saved tensor it may lose its `main_grad`
        kept = logits if len(chunks) == 1 else None  # small enough, and it saves a product later
        ctx.save_for_backward(hidden, extra, local, normalisers, kept)
        return chosen - normalisers

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, extra, local, normalisers, kept = ctx.saved_tensors
        shard, weight, upstream = ctx.shard, ctx.weight, gradients[0].contiguous()
        for_hidden = torch.empty_like(hidden)
        gradient = WeightGradient(weight, shard.fuses_gradient) if ctx.needs_input_grad[1] else None
        for_extra = None if extra is None else torch.empty_like(extra)
        for chunk in _chunks(hidden, weight):
            logits = (
                shard.logits(hidden[chunk], weight, _part(extra, chunk)) if kept is None else kept
            )
            for_logits = logit_gradients(
                logits, shard.real_rows, normalisers[chunk], local[chunk], upstream[chunk]
            )
            for_hidden[chunk] = for_logits @ weight
            if gradient is not None:
                add_weight_gradient(hidden[chunk], for_logits, gradient.total)
            if for_extra is not None:
                for_extra[chunk] = for_logits[:, shard.extra_columns]
        for_weight = gradient.for_autograd() if gradient else None
        return for_hidden, for_weight, for_extra, None, None, None


def all_logits(
    hidden: Tensor, weight: Tensor, shard: VocabularyShard, extra: Tensor | None
) -> Tensor:
    """Return this rank's logits [N, V] at once, with gradients."""
    logits = _Logits.apply(hidden, weight, shard.fuses_gradient)
    if extra is None or shard.extra_columns is None:
        return logits
    return logits.index_add(1, shard.extra_columns, extra)


class _Logits(torch.autograd.Function):
    """Once any use of the weight has added its gradient in place, Megatron drops autograd's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, is_fused: bool) -> Tensor:
        ctx.weight, ctx.is_fused = weight, is_fused
        ctx.save_for_backward(hidden)
        return hidden @ weight.T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), (upstream,), for_weight = ctx.saved_tensors, gradients, None
        if ctx.needs_input_grad[1]:
            gradient = WeightGradient(ctx.weight, ctx.is_fused)
            add_weight_gradient(hidden, upstream, gradient.total)
            for_weight = gradient.for_autograd()
        return upstream @ ctx.weight, for_weight, None
