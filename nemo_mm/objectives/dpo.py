"""Direct preference optimisation. N targets, P pairs; answer 2p is chosen, and 2p + 1 rejected."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_mm.config.preference_schema import DpoConfig, DpoLossConfig
from nemo_mm.config.typed import build
from nemo_mm.objectives.sft import sum_by_answer


class _Pairs(NamedTuple):
    """What the losses are made of, each [P]."""

    a: Tensor
    """The chosen answer's log-probability, less the reference's."""
    b: Tensor
    """The same for the rejected one."""
    margin: Tensor
    """`a - b`, under the divergence."""
    policy_gap: Tensor
    reference_gap: Tensor
    shift: Tensor | float
    options: DpoLossConfig

    @property
    def beta(self) -> float:
        return self.options.beta

    @property
    def z(self) -> Tensor:
        return self.beta * self.margin

    def smoothed(self, x: Tensor, sign: int = 1) -> Tensor:
        wrong = self.options.label_smoothing
        return (1 - wrong) * _logistic(x) + sign * wrong * _logistic(-x)


def _logistic(x: Tensor) -> Tensor:
    return -F.logsigmoid(x)


def _exo(p: _Pairs) -> Tensor:
    wrong = p.options.label_smoothing or 1e-3
    terms = ((p.z, 1 - wrong), (-p.z, wrong))
    return torch.stack(
        [z.sigmoid() * (F.logsigmoid(z) - math.log(share)) for z, share in terms]
    ).sum(0)


def _discopop(p: _Pairs) -> Tensor:
    blend = (p.z / p.options.discopop_tau).sigmoid()
    return (1 - blend) * _logistic(p.z) + blend * (-p.z).exp()


_LOSSES: dict[str, Callable[[_Pairs], Tensor]] = {
    "sigmoid": lambda p: p.smoothed(p.z),
    "robust": lambda p: p.smoothed(p.z, sign=-1) / (1 - 2 * p.options.label_smoothing),
    "exo_pair": _exo,
    "hinge": lambda p: (1 - p.z).relu(),
    "ipo": lambda p: (p.margin - 0.5 / p.beta) ** 2,
    "discopop": _discopop,
    "bco_pair": lambda p: _logistic(p.beta * p.a - p.shift) + _logistic(p.shift - p.beta * p.b),
    "sppo_hard": lambda p: (p.a - 0.5 / p.beta) ** 2 + (p.b + 0.5 / p.beta) ** 2,
    "nca_pair": lambda p: (
        _logistic(p.beta * p.a) + (_logistic(-p.beta * p.a) + _logistic(-p.beta * p.b)) / 2
    ),
    "aot": lambda p: p.smoothed(p.beta * (p.policy_gap.msort() - p.reference_gap.msort())),
    "aot_pair": lambda p: p.smoothed(p.beta * (p.a.msort() - p.b.msort())),
    "apo_zero": lambda p: 1 - (p.beta * p.a).sigmoid() + (p.beta * p.b).sigmoid(),
    "apo_down": lambda p: (p.beta * p.a).sigmoid() + 1 - (p.beta * (p.a - p.b)).sigmoid(),
}


def _divergence(x: Tensor, options: DpoLossConfig) -> Tensor:
    if options.f_divergence_type == "reverse_kl":
        return x
    if options.f_divergence_type == "js_divergence":
        return math.log(2) + F.logsigmoid(x)
    alpha = options.f_alpha_divergence_coef
    cap = math.floor(1e4 * math.log(torch.finfo(x.dtype).max)) / 1e4
    return (1 - (-alpha * x).clamp(max=cap).exp()) / alpha


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    shift: Tensor | float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Losses, chosen rewards and rejected rewards, from each pair's four log-probabilities.

    The options are `loss_type`, `beta`, `label_smoothing`, `f_divergence_type`,
    `f_alpha_divergence_coef`, `discopop_tau` and `reference_free`, as under `model.dpo`.
    For `ipo`, pass means per token. `shift` is that of `bco_pair`: by default the mean reward of
    these pairs. The `aot` losses come in sorted order.
    """
    settings = build(DpoLossConfig, options, "model.dpo")
    policy = torch.stack([chosen, rejected], 1)
    reference = torch.stack([ref_chosen, ref_rejected], 1)
    chosen_rewards, rejected_rewards = rewards(policy, reference, settings).unbind(1)
    return pair_losses(policy, reference, settings, shift), chosen_rewards, rejected_rewards


def rewards(policy: Tensor, reference: Tensor, options: DpoLossConfig) -> Tensor:
    """[P, 2], from log-probabilities [P, 2]."""
    return options.beta * (policy if options.reference_free else policy - reference).detach()


def pair_losses(
    policy: Tensor, reference: Tensor, options: DpoLossConfig, shift: Tensor | float | None
) -> Tensor:
    reference = torch.zeros_like(policy) if options.reference_free else reference.detach()
    a, b = (policy - reference).unbind(1)
    pairs = _Pairs(
        a=a,
        b=b,
        margin=_divergence(a, options) - _divergence(b, options),
        policy_gap=policy[:, 0] - policy[:, 1],
        reference_gap=reference[:, 0] - reference[:, 1],
        shift=rewards(policy, reference, options).mean() if shift is None else shift,
        options=options,
    )
    return _LOSSES[options.loss_type](pairs)


def updated_shift(state: Tensor, mean_reward: Tensor) -> Tensor:
    """The state of `bco_pair` is the mean of all mean rewards so far, and their count."""
    shift, seen = state
    return torch.stack([shift + (mean_reward - shift) / (seen + 1), seen + 1]).where(
        mean_reward.isfinite(), state
    )


def sum_by_side(values: Tensor, answers: Tensor, pairs: int) -> Tensor:
    """[N] to [P, 2]. `answers` says which answer each target belongs to, in order."""
    return sum_by_answer(values, answers, 2 * pairs).view(pairs, 2)


def answer_log_probs(log_probs: Tensor, answers: Tensor, pairs: int, options: DpoConfig) -> Tensor:
    """[P, 2], as the loss sees them."""
    lengths = sum_by_side(torch.ones_like(log_probs), answers, pairs)
    if options.ld_alpha is not None:
        starts = lengths.flatten().cumsum(0) - lengths.flatten()
        places = torch.arange(len(answers), device=answers.device) - starts[answers]
        is_common = places < lengths.amin(1)[answers // 2]
        log_probs = log_probs.where(is_common, options.ld_alpha * log_probs)
    sums = sum_by_side(log_probs, answers, pairs)
    return sums / lengths if options.loss_type == "ipo" else sums


def wpo_weights(log_probs: Tensor, log_squares: Tensor, answers: Tensor, pairs: int) -> Tensor:
    """[P]. `log_squares` is the log of the sum of squared probabilities at each target."""
    lengths = sum_by_side(torch.ones_like(log_probs), answers, pairs)
    means = sum_by_side(log_probs - log_squares, answers, pairs).detach() / lengths
    return means.sum(1).exp().clamp(max=1)


def total_losses(
    losses: Tensor,
    weights: Tensor,
    chosen_nll: Tensor,
    nll_scale: Tensor | float,
    options: DpoConfig,
) -> Tensor:
    """[P], whose mean over a step is that of `weight * (loss + rpo_alpha * nll)`.

    `nll` is a mean over all chosen tokens of the step. `chosen_nll` has each pair's sum, and
    `nll_scale` is the step's summed weights over its count of chosen tokens.
    """
    return weights * losses + (options.rpo_alpha or 0) * nll_scale * chosen_nll
