"""The generalised Jensen-Shannon divergence between a teacher's tokens and a student's.

With p the teacher's distribution, q the student's and M = beta p + (1 - beta) q, it is
beta KL(p, M) + (1 - beta) KL(q, M). That tends to 0 at both ends, so they are defined apart: 0 is
KL(p, q), and 1 is KL(q, p).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MASKED = -1e30
"""The logit of a token that enters no softmax. It is finite, and its probability is 0."""


@dataclass(frozen=True, kw_only=True)
class TeacherTargets:
    """What the student's head is compared with, for one micro-batch."""

    logits: Callable[[slice], Tensor]
    """Compute the teacher's logits for some of this rank's targets, and for its vocab rows."""
    common_tokens: int
    """Both softmaxes cover the token ids below this."""
    beta: float
    temperature: float


def divergence_terms(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """Return [n, 3]: the divergence, its KL term under q, and q's entropy.

    The log-probabilities [n, V] must be finite. Each result is a sum over the columns, so the
    results for the parts of a vocabulary add up.
    """
    q = log_q.exp()
    entropy = -torch.linalg.vecdot(q, log_q)
    if beta == 0:
        forward = torch.linalg.vecdot(log_p.exp(), log_p - log_q)
        return torch.stack([forward, torch.zeros_like(forward), entropy], 1)
    log_m = _log_mixture(log_q, log_p, beta)
    total = reverse = torch.linalg.vecdot(q, log_q - log_m)
    if beta < 1:
        total = beta * torch.linalg.vecdot(log_p.exp(), log_p - log_m) + (1 - beta) * reverse
    return torch.stack([total, reverse, entropy], 1)


def divergence_gradients(log_q: Tensor, log_p: Tensor, reverse: Tensor, beta: float) -> Tensor:
    """Return the gradient [n, V] by the student's scaled logits, given the KL term under q [n]."""
    if beta == 0:
        return log_q.exp().sub_(log_p.exp())
    centred = (log_q - _log_mixture(log_q, log_p, beta)).sub_(reverse[:, None]).mul_(log_q.exp())
    return centred if beta == 1 else centred.mul_(1 - beta)


def terms_of_logits(student: Tensor, teacher: Tensor, beta: float, temperature: float) -> Tensor:
    """Return `divergence_terms` from whole logits [n, vocabulary], in float32 at least."""
    dtype = torch.promote_types(student.dtype, torch.float32)
    # A logit of minus infinity would give 0 times infinity.
    log_q, log_p = (
        (logits.to(dtype) / temperature).log_softmax(1).clamp(min=MASKED)
        for logits in (student, teacher.detach())
    )
    return divergence_terms(log_q, log_p, beta)


def _log_mixture(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    if beta == 1:
        return log_p
    return torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
