"""Compute each target's divergence from a teacher, over a vocabulary that the tensor ranks split.

Shapes are named as in `head.py`. Both models' logits exist for one chunk of n targets at a time,
and the backward pass makes them again.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_mm.engine import head
from nemo_mm.engine.compiling import compiled_on_gpus
from nemo_mm.engine.fused_gradients import WeightGradient, add_weight_gradient
from nemo_mm.engine.head import VocabularyShard
from nemo_mm.engine.jsd import MASKED, TeacherTargets, divergence_gradients, divergence_terms


def target_divergences(
    hidden: Tensor,
    weight: Tensor,
    teacher: TeacherTargets,
    shard: VocabularyShard,
    extra: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each target's divergence [N] and, without a gradient, the student's entropy [N].

    The gradient of `hidden` is this rank's part of the sum.
    """
    return _Divergences.apply(hidden, weight, extra, teacher, shard)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    # There are two sets of logits. A CPU fuses nothing, so it also holds each step in between.
    size = max(head.CHUNK_LOGITS // (8 if hidden.is_cpu else 2) // len(weight), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _scaled(logits: Tensor, columns: int, temperature: float) -> Tensor:
    """Return a float32 copy, divided by the temperature, of which only `columns` count."""
    is_masked = torch.arange(logits.shape[1], device=logits.device) >= columns
    return (logits.float() / temperature).masked_fill_(is_masked, MASKED)


@compiled_on_gpus
def _local_normalisers(
    student: Tensor, teacher: Tensor, columns: int, temperature: float
) -> Tensor:
    """Return both models' log-sum-exp [n, 2] over this rank's vocab rows."""
    return torch.stack(
        [_scaled(logits, columns, temperature).logsumexp(1) for logits in (student, teacher)], 1
    )


@compiled_on_gpus
def _local_terms(
    student: Tensor,
    teacher: Tensor,
    normalisers: Tensor,
    columns: int,
    temperature: float,
    beta: float,
) -> Tensor:
    log_q = _scaled(student, columns, temperature).sub_(normalisers[:, :1])
    log_p = _scaled(teacher, columns, temperature).sub_(normalisers[:, 1:])
    return divergence_terms(log_q, log_p, beta)


@compiled_on_gpus
def _logit_gradients(
    student: Tensor,
    teacher: Tensor,
    per_target: Tensor,
    columns: int,
    temperature: float,
    beta: float,
) -> Tensor:
    """`per_target` [n, 4] holds both normalisers, the KL term under q and the upstream gradient."""
    log_q = _scaled(student, columns, temperature).sub_(per_target[:, 0:1])
    log_p = _scaled(teacher, columns, temperature).sub_(per_target[:, 1:2])
    gradients = divergence_gradients(log_q, log_p, per_target[:, 2], beta)
    return gradients.mul_(per_target[:, 3:] / temperature).to(student.dtype)


def _whole_normalisers(local: Tensor, shard: VocabularyShard) -> Tensor:
    peak = shard.reduce(local.clone(), dist.ReduceOp.MAX)
    return peak + shard.reduce((local - peak).exp()).log()


class _Divergences(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        extra: Tensor | None,
        teacher: TeacherTargets,
        shard: VocabularyShard,
    ) -> tuple[Tensor, Tensor]:
        # As a saved tensor, the weight may lose its `main_grad`.
        ctx.shard, ctx.weight, ctx.teacher = shard, weight, teacher
        rows, temperature = max(teacher.common_tokens - shard.first, 0), teacher.temperature
        ctx.rows = rows
        normalisers = hidden.new_empty((len(hidden), 2), dtype=torch.float32)
        terms = hidden.new_empty((len(hidden), 3), dtype=torch.float32)
        chunks, logits = _chunks(hidden, weight), list[Tensor]()
        for chunk in chunks:
            own, theirs = logits = _both_logits(ctx, hidden, extra, chunk)
            whole = _whole_normalisers(_local_normalisers(own, theirs, rows, temperature), shard)
            normalisers[chunk] = whole
            local = _local_terms(own, theirs, whole, rows, temperature, teacher.beta)
            terms[chunk] = shard.reduce(local)
        divergences, reverse, entropies = (column.clone() for column in terms.unbind(1))
        kept = logits if len(chunks) == 1 else []  # small enough, and it saves two products later
        ctx.save_for_backward(hidden, extra, normalisers, reverse, *kept)
        ctx.mark_non_differentiable(entropies)
        return divergences, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, extra, normalisers, reverse, *kept = ctx.saved_tensors
        shard, weight = ctx.shard, ctx.weight
        per_target = torch.column_stack([normalisers, reverse, gradients[0]])
        for_hidden = torch.empty_like(hidden)
        gradient = WeightGradient(weight, shard.fuses_gradient) if ctx.needs_input_grad[1] else None
        for_extra = None if extra is None else torch.empty_like(extra)
        for chunk in _chunks(hidden, weight):
            student, teacher = kept or _both_logits(ctx, hidden, extra, chunk)
            for_logits = _logit_gradients(
                student,
                teacher,
                per_target[chunk],
                ctx.rows,
                ctx.teacher.temperature,
                ctx.teacher.beta,
            )
            for_hidden[chunk] = for_logits @ weight
            if gradient is not None:
                add_weight_gradient(hidden[chunk], for_logits, gradient.total)
            if for_extra is not None:
                for_extra[chunk] = for_logits[:, shard.extra_columns]
        return for_hidden, gradient.for_autograd() if gradient else None, for_extra, None, None


def _both_logits(ctx: Any, hidden: Tensor, extra: Tensor | None, chunk: slice) -> list[Tensor]:
    student = ctx.shard.logits(hidden[chunk], ctx.weight, None if extra is None else extra[chunk])
    return [student, ctx.teacher.logits(chunk)]
