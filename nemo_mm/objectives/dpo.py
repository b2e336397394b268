"""Direct preference optimisation, for P pairs. Sequence 2p is chosen, and 2p + 1 rejected."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.preference_schema import DpoConfig, DpoLossConfig
from nemo_mm.config.typed import build
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import Losses, StepContext
from nemo_mm.objectives.preference import (
    PairObjective,
    logistic,
    reference_options,
    smoothed_logistic,
)

log = logging.getLogger(__name__)

_USES_SMOOTHING = {"sigmoid", "robust", "exo_pair", "aot", "aot_pair"}
_COUPLES_PAIRS = {"aot", "aot_pair", "bco_pair"}


class Dpo(PairObjective):
    name = "dpo"
    description = (
        "DPO (Rafailov and others, *Direct Preference Optimization: Your Language Model is "
        "Secretly a Reward Model*, 2023, [arXiv:2305.18290](https://arxiv.org/abs/2305.18290))"
    )
    Options = DpoConfig
    options_key = "dpo"
    outputs = ("log_probs", "mean_logits", "log_sum_squared_probs")
    options: DpoConfig

    def __init__(self, options: DpoConfig) -> None:
        super().__init__(options)
        self.nll_weight = options.rpo_alpha or options.terms.get("sft", 0.0)
        self.weighs_pairs = options.use_weighting
        if coupling := _COUPLES_PAIRS & {*options.terms}:
            self.layout_dependence = f"{min(coupling)}, which couples the pairs of a micro-batch"
        if not options.reference_free:
            reference = reference_options(options, "model.dpo")
            self.reference = replace(reference, reads_stored_scores=True)

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        options = self.options
        if options.label_smoothing and not _USES_SMOOTHING & {*options.terms}:
            log.warning("model.dpo.loss_type=%s has no use for label_smoothing.", options.loss_type)
        return super().check(model, spec)

    def setup(self, context: StepContext) -> None:
        super().setup(context)
        self._shift = torch.zeros(2, device=context.device)  # see `updated_shift`
        self._is_training = True
        if {"aot", "aot_pair"} & {*self.options.terms} and context.samples_per_micro_batch < 2:
            log.warning("With one pair in a micro-batch, the `aot` losses equal `sigmoid`.")

    def prepare(self, batches: Sequence[DeviceBatch], train: bool) -> None:
        super().prepare(batches, train)
        self._is_training = train

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        options, scores = self.options, batch.reference_log_probs
        policy = self.sequence_log_probs(output).view(-1, 2)
        reference = torch.zeros_like(policy) if scores is None else scores.view(-1, 2)
        implied = rewards(policy, reference, options)
        losses = pair_losses(policy, reference, options, self._current_shift(implied))
        return self.whole_losses(output, losses, implied, policy)

    def sequence_log_probs(self, output: HeadOutput) -> Tensor:
        log_probs, lengths, index = output.log_probs, output.num_targets, output.sequence_index
        if (alpha := self.options.ld_alpha) is not None:
            starts = lengths.cumsum(0) - lengths
            places = torch.arange(len(index), device=index.device) - starts[index]
            is_common = places < lengths.view(-1, 2).amin(1)[index // 2]
            log_probs = log_probs.where(is_common, alpha * log_probs)
        sums = output.sum_per_sequence(log_probs)
        return sums / lengths if "ipo" in self.options.terms else sums

    def reference_cache_key(self) -> object:
        return [self.options.ld_alpha, "ipo" in self.options.terms]

    def pair_weights(self, output: HeadOutput) -> Tensor:
        """Return each pair's weight [P]: under WPO how likely the policy is to write it, else 1."""
        if not self.options.use_weighting:
            return super().pair_weights(output)
        sums = output.sum_per_sequence(output.log_probs - output.log_sum_squared_probs)
        return (sums.detach() / output.num_targets).view(-1, 2).sum(1).exp().clamp(max=1)

    def state_dict(self) -> dict[str, Any]:
        return {"shift": self._shift.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._shift = self._shift.new_tensor(state["shift"])

    def _current_shift(self, implied: Tensor) -> Tensor:
        """Update and return the shift of `bco_pair`.

        The micro-batches that the data-parallel ranks run at the same time count as one.
        """
        if "bco_pair" in self.options.terms and self._is_training:
            local = torch.stack([implied.sum(), torch.ones_like(implied).sum()])
            total, count = self.context.dp_all_reduce(local)
            self._shift = updated_shift(self._shift, total / count)
        return self._shift[0]


class _Pairs(NamedTuple):
    """The terms that the losses are made of, each [P]."""

    a: Tensor
    """The chosen answer's log-probability, less the reference's."""
    b: Tensor
    """The rejected answer's log-probability, less the reference's."""
    margin: Tensor
    """The difference `a - b`, after the f-divergence is applied to each."""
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
        return smoothed_logistic(x, self.options.label_smoothing, sign)


def _exo(p: _Pairs) -> Tensor:
    wrong = p.options.label_smoothing or 1e-3
    terms = ((p.z, 1 - wrong), (-p.z, wrong))
    return torch.stack(
        [z.sigmoid() * (F.logsigmoid(z) - math.log(share)) for z, share in terms]
    ).sum(0)


def _discopop(p: _Pairs) -> Tensor:
    blend = (p.z / p.options.discopop_tau).sigmoid()
    return (1 - blend) * logistic(p.z) + blend * (-p.z).exp()


_LOSSES: dict[str, Callable[[_Pairs], Tensor]] = {
    "sigmoid": lambda p: p.smoothed(p.z),
    "robust": lambda p: p.smoothed(p.z, sign=-1) / (1 - 2 * p.options.label_smoothing),
    "exo_pair": _exo,
    "hinge": lambda p: (1 - p.z).relu(),
    "ipo": lambda p: (p.margin - 0.5 / p.beta) ** 2,
    "discopop": _discopop,
    "bco_pair": lambda p: logistic(p.beta * p.a - p.shift) + logistic(p.shift - p.beta * p.b),
    "sppo_hard": lambda p: (p.a - 0.5 / p.beta) ** 2 + (p.b + 0.5 / p.beta) ** 2,
    "nca_pair": lambda p: (
        logistic(p.beta * p.a) + (logistic(-p.beta * p.a) + logistic(-p.beta * p.b)) / 2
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
    nll: Tensor | float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return losses, chosen rewards and rejected rewards, from each pair's four log-probabilities.

    The options are `loss_type`, `loss_weights`, `beta`, `label_smoothing`, `f_divergence_type`,
    `f_alpha_divergence_coef`, `discopop_tau` and `reference_free`, as under `model.dpo`.
    For `ipo`, pass means per token. `shift` is that of `bco_pair`: by default the mean reward of
    these pairs. `nll` is that of `sft`: the mean negative log-probability of all chosen tokens.
    The `aot` losses come in sorted order.
    """
    settings = build(DpoLossConfig, options, "model.dpo")
    policy = torch.stack([chosen, rejected], 1)
    reference = torch.stack([ref_chosen, ref_rejected], 1)
    chosen_rewards, rejected_rewards = rewards(policy, reference, settings).unbind(1)
    losses = pair_losses(policy, reference, settings, shift)
    if "sft" in settings.terms:
        if nll is None:
            raise ConfigError("The loss_type `sft` needs `nll`, the chosen tokens' mean NLL.")
        losses = losses + settings.terms["sft"] * nll
    return losses, chosen_rewards, rejected_rewards


def rewards(policy: Tensor, reference: Tensor, options: DpoLossConfig) -> Tensor:
    """Return the detached implicit rewards [P, 2], from log-probabilities [P, 2]."""
    return options.beta * (policy if options.reference_free else policy - reference).detach()


def pair_losses(
    policy: Tensor, reference: Tensor, options: DpoLossConfig, shift: Tensor | float | None
) -> Tensor:
    """Return each pair's loss [P] without the term `sft`, from log-probabilities [P, 2]."""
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
    terms = (share * _LOSSES[name](pairs) for name, share in options.terms.items() if name != "sft")
    return sum(terms, torch.zeros_like(a))


def updated_shift(state: Tensor, mean_reward: Tensor) -> Tensor:
    """Fold `mean_reward` into the state of `bco_pair`, unless it is not finite.

    The state is the mean of all mean rewards so far, and their count.
    """
    shift, seen = state
    return torch.stack([shift + (mean_reward - shift) / (seen + 1), seen + 1]).where(
        mean_reward.isfinite(), state
    )
