"""Direct preference optimisation, for P pairs. Sequence 2p is chosen, and 2p + 1 rejected."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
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
from nemo_mm.objectives.base import Losses, Objective, ReferenceOptions, StepContext, Totals

log = logging.getLogger(__name__)

_USES_SMOOTHING = ("sigmoid", "robust", "exo_pair", "aot", "aot_pair")
_COUPLES_PAIRS = ("aot", "aot_pair", "bco_pair")


class Dpo(Objective):
    name = "dpo"
    description = (
        "DPO (Rafailov and others, *Direct Preference Optimization: Your Language Model is "
        "Secretly a Reward Model*, 2023, [arXiv:2305.18290](https://arxiv.org/abs/2305.18290))"
    )
    Options = DpoConfig
    options_key = "dpo"
    sample_format = "pair"
    outputs = ("log_probs", "mean_logits", "log_sum_squared_probs")
    options: DpoConfig

    def __init__(self, options: DpoConfig) -> None:
        super().__init__(options)
        by_side = ("logps", "rewards", "logits", "lengths")
        self.summed = {"wpo": (), "nll": (), "wins": (), **dict.fromkeys(by_side, (2,))}
        self.logs_generations = options.generate_during_eval
        if options.loss_type in _COUPLES_PAIRS:
            self.layout_dependence = (
                f"{options.loss_type}, which couples the pairs of a micro-batch"
            )
        if not options.reference_free:
            self.reference = ReferenceOptions(
                model=options.ref_model,
                adapter=options.ref_adapter_name,
                precompute=options.precompute_ref_log_probs,
                sync_every=options.ref_model_sync_steps if options.sync_ref_model else None,
                sync_share=options.ref_model_mixup_alpha,
                generates=options.generate_during_eval,
                reads_stored_scores=True,
                key="model.dpo",
            )

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        options = self.options
        if spec.lora and options.ref_model and not options.force_use_ref_model:
            raise ConfigError(
                "In model.dpo, ref_model with LoRA needs force_use_ref_model=true; without "
                "ref_model, the reference is the model with its adapters off."
            )
        if spec.lora and options.sync_ref_model:
            raise ConfigError(
                "In model.dpo, sync_ref_model needs a copy of the whole policy, so it rules out "
                "LoRA."
            )
        if options.ref_adapter_name and not spec.lora:
            raise ConfigError("In model.dpo, ref_adapter_name needs model.peft.peft_scheme=lora.")
        if options.label_smoothing and options.loss_type not in _USES_SMOOTHING:
            log.warning("model.dpo.loss_type=%s has no use for label_smoothing.", options.loss_type)
        if spec.decoder.num_moe_experts and not model.moe_aux_loss_coeff:
            log.warning("With model.moe_aux_loss_coeff=0, nothing keeps the experts balanced.")
        if not options.disable_dropout:
            return model
        peft = replace(model.peft, lora_tuning=replace(model.peft.lora_tuning, adapter_dropout=0.0))
        return replace(model, hidden_dropout=0.0, attention_dropout=0.0, peft=peft)

    def setup(self, context: StepContext) -> None:
        super().setup(context)
        self._shift = torch.zeros(2, device=context.device)  # see `updated_shift`
        self._nll_scale = torch.zeros((), device=context.device)
        self._is_training = True
        if self.options.loss_type.startswith("aot") and context.samples_per_micro_batch < 2:
            log.warning("With one pair in a micro-batch, the `aot` losses equal `sigmoid`.")

    def prepare(self, batches: Sequence[DeviceBatch], train: bool) -> None:
        self._is_training = train
        if self.options.rpo_alpha and train:
            self._nll_scale = self._weight_per_chosen_token(batches)

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        options, scores = self.options, batch.reference_log_probs
        policy = self.sequence_log_probs(output).view(-1, 2)
        reference = torch.zeros_like(policy) if scores is None else scores.view(-1, 2)
        implied = rewards(policy, reference, options)
        weights = self.pair_weights(output)
        losses = pair_losses(policy, reference, options, self._current_shift(implied))
        nll = -output.sum_per_sequence(output.log_probs)[::2]
        return total_losses(losses, weights, nll, self._nll_scale, options), {
            "loss": weights * losses,
            "wpo": weights,
            "nll": nll,
            "wins": implied[:, 0] > implied[:, 1],
            "logps": policy,
            "rewards": implied,
            "logits": output.sum_per_sequence(output.mean_logits).view(-1, 2),
            "lengths": output.num_targets.view(-1, 2),
        }

    def sequence_log_probs(self, output: HeadOutput) -> Tensor:
        log_probs, lengths, index = output.log_probs, output.num_targets, output.sequence_index
        if (alpha := self.options.ld_alpha) is not None:
            starts = lengths.cumsum(0) - lengths
            places = torch.arange(len(index), device=index.device) - starts[index]
            is_common = places < lengths.view(-1, 2).amin(1)[index // 2]
            log_probs = log_probs.where(is_common, alpha * log_probs)
        sums = output.sum_per_sequence(log_probs)
        return sums / lengths if self.options.loss_type == "ipo" else sums

    def reference_cache_key(self) -> object:
        return [self.options.ld_alpha, self.options.loss_type == "ipo"]

    def pair_weights(self, output: HeadOutput) -> Tensor:
        """Return each pair's weight [P]: under WPO how likely the policy is to write it, else 1."""
        if not self.options.use_weighting:
            return output.log_probs.new_ones(output.num_sequences // 2)
        sums = output.sum_per_sequence(output.log_probs - output.log_sum_squared_probs)
        return (sums.detach() / output.num_targets).view(-1, 2).sum(1).exp().clamp(max=1)

    def metrics(self, totals: Totals) -> dict[str, float]:
        pairs, lengths = totals["weight"].sum(), totals["lengths"]
        metrics = {
            "rewards/margins": (totals["rewards"][0] - totals["rewards"][1]) / pairs,
            "rewards/accuracies": totals["wins"] / pairs,
        }
        for at, side in enumerate(("chosen", "rejected")):
            metrics |= {f"{name}/{side}": totals[name][at] / pairs for name in ("rewards", "logps")}
            metrics[f"logits/{side}"] = totals["logits"][at] / lengths[at]
        if self.options.rpo_alpha:
            metrics["nll_loss"] = nll = totals["nll"] / lengths[0]
            weighted_nll = self.options.rpo_alpha * totals["wpo"] * nll
            metrics["loss"] = (totals["loss"].sum() + weighted_nll) / pairs
        return metrics

    def is_headline(self, metric: str) -> bool:
        return metric in ("rewards/margins", "rewards/accuracies")

    def state_dict(self) -> dict[str, Any]:
        return {"shift": self._shift.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._shift = self._shift.new_tensor(state["shift"])

    def _weight_per_chosen_token(self, batches: Sequence[DeviceBatch]) -> Tensor:
        """Divide the step's summed pair weights by its number of chosen tokens.

        WPO's weights take a forward pass of their own.
        """
        pairs = sum(batch.num_loss_items for batch in batches)
        tokens = sum(np.count_nonzero(batch.host.target_sequences % 2 == 0) for batch in batches)
        local = batches[0].put(np.array([pairs, tokens], np.float32))
        if self.options.use_weighting:
            weights = self.context.forward(batches, lambda output, _: self.pair_weights(output))
            if weights:
                local[0] = torch.cat(weights).sum()
        total = self.context.dp_all_reduce(local)
        return total[0] / total[1].clamp(min=1)

    def _current_shift(self, implied: Tensor) -> Tensor:
        """Update and return the shift of `bco_pair`.

        The micro-batches that the data-parallel ranks run at the same time count as one.
        """
        if self.options.loss_type == "bco_pair" and self._is_training:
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
    """Return losses, chosen rewards and rejected rewards, from each pair's four log-probabilities.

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
    """Return the detached implicit rewards [P, 2], from log-probabilities [P, 2]."""
    return options.beta * (policy if options.reference_free else policy - reference).detach()


def pair_losses(
    policy: Tensor, reference: Tensor, options: DpoLossConfig, shift: Tensor | float | None
) -> Tensor:
    """Return each pair's loss [P], from log-probabilities [P, 2]."""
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
    """Fold `mean_reward` into the state of `bco_pair`, unless it is not finite.

    The state is the mean of all mean rewards so far, and their count.
    """
    shift, seen = state
    return torch.stack([shift + (mean_reward - shift) / (seen + 1), seen + 1]).where(
        mean_reward.isfinite(), state
    )


def total_losses(
    losses: Tensor,
    weights: Tensor,
    chosen_nll: Tensor,
    nll_scale: Tensor | float,
    options: DpoConfig,
) -> Tensor:
    """Return losses [P] whose mean over a step is that of `weight * (loss + rpo_alpha * nll)`.

    `nll` is a mean over all chosen tokens of the step. `chosen_nll` has each pair's sum, and
    `nll_scale` is the step's summed weights over its count of chosen tokens.
    """
    return weights * losses + (options.rpo_alpha or 0) * nll_scale * chosen_nll
