"""Group relative policy optimisation, with DAPO, Dr. GRPO, GSPO and CISPO.

In shapes, P counts prompts, G the completions of each and F the reward functions. A micro-batch
holds S completions with N tokens in all.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.grpo_schema import GrpoConfig
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.typed import build
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch, SampledTokens
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import (
    Losses,
    Objective,
    ReferenceOptions,
    RolloutOptions,
    Totals,
)

log = logging.getLogger(__name__)

_STD_FLOOR = 1e-4
_ROUNDING = 1e-8  # an advantage below this is what rounding has left of equal rewards
_CISPO_CAP = 5.0
_BY_TOKENS = ("dapo", "cispo")


class Grpo(Objective):
    name = "grpo"
    description = (
        "GRPO (Shao and others, *DeepSeekMath: Pushing the Limits of Mathematical Reasoning in "
        "Open Language Models*, 2024, [arXiv:2402.03300](https://arxiv.org/abs/2402.03300))"
    )
    Options = GrpoConfig
    options_key = "grpo"
    options: GrpoConfig

    def __init__(self, options: GrpoConfig) -> None:
        super().__init__(options)
        self.summed = dict.fromkeys(("tokens", "kl", "low", "high", "drift"), ())
        self.rollout = RolloutOptions(
            sampling=options,
            completions=options.num_generations,
            judge=self,
            updates=options.num_iterations,
            resamples=options.max_resample_times if options.dynamic_sample else 0,
            masks_truncated=options.mask_truncated_completions,
            server=options if options.use_vllm else None,
        )
        if options.beta:
            self.reference = ReferenceOptions(
                precompute=False,
                sync_every=options.ref_model_sync_steps if options.sync_ref_model else None,
                sync_share=options.ref_model_mixup_alpha,
                key="model.grpo",
            )

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        options = self.options
        if options.sync_ref_model and (spec.lora or not options.beta):
            raise ConfigError(
                "In model.grpo, sync_ref_model needs a reference that is a copy of the whole "
                "policy. Set beta above 0 and train without LoRA, or remove it."
            )
        if options.top_k or options.top_p < 1 or options.repetition_penalty != 1:
            log.warning(
                "With top_k, top_p or repetition_penalty, completions do not come from the policy "
                "itself, and the loss does not correct for that."
            )
        return model.without_dropout()  # else the ratio to the sampling policy would be noise

    def loss_weights(self, batch: MicroBatch) -> NDArray[Any]:
        return self._weights(np.bincount(batch.scored_sequences()[1]))

    def _weights(self, lengths: Ids) -> Ids:
        return lengths if self.options.loss_type in _BY_TOKENS else np.ones_like(lengths)

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        sampled = batch.sampled
        assert sampled is not None
        if sampled.old_log_probs is None:  # in a step's first update, the policy is the old one
            sampled.old_log_probs = output.log_probs.detach()
        return completion_losses(output, sampled, batch.reference_log_probs, self.options)

    def sequence_log_probs(self, output: HeadOutput) -> Tensor:
        """Keep the reference's log-probabilities by token [N], as the KL term needs them."""
        return output.log_probs

    def metrics(self, totals: Totals) -> dict[str, float]:
        options, tokens = self.options, max(float(totals["tokens"]), 1)
        low, high = totals["low"] / tokens, totals["high"] / tokens
        clipped = {"low_mean": low, "high_mean": high, "region_mean": low + high}
        metrics = {f"clip_ratio/{name}": float(share) for name, share in clipped.items()}
        if options.beta:
            metrics["kl"] = float(totals["kl"] / tokens)
        if options.use_vllm:
            metrics["sampling/sampling_logp_difference/mean"] = float(totals["drift"] / tokens)
        return metrics

    def is_headline(self, metric: str) -> bool:
        return metric == "reward"

    def advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        return _advantages(torch.from_numpy(rewards), self.options)[0].numpy()

    def reward_metrics(
        self, rewards: NDArray[np.float64], names: Sequence[str]
    ) -> dict[str, float]:
        values = torch.from_numpy(rewards)
        total, spread = _weighted_sum(values, self.options), _advantages(values, self.options)[1]
        metrics = {
            "reward": total.nanmean(),
            "reward_std": _std(total.flatten(), 0),
            "frac_reward_zero_std": (spread < _ROUNDING).double().mean(),
        }
        for name, own in zip(names, values.flatten(0, 1).T, strict=True):
            metrics |= {f"rewards/{name}/mean": own.nanmean(), f"rewards/{name}/std": _std(own, 0)}
        return {name: value.item() for name, value in metrics.items()}

    def has_gradient(self, advantages: NDArray[np.float64]) -> NDArray[np.bool_]:
        # A server's completions all run, since their distance from the policy is measured.
        return (advantages != 0) | bool(self.options.beta or self.options.use_vllm)

    def idle_terms(self, lengths: Ids) -> tuple[Ids, dict[str, Ids]]:
        return self._weights(lengths), {"tokens": lengths}


def _std(values: Tensor, dim: int) -> Tensor:
    """Return the sample standard deviation without NaNs. It is NaN for fewer than two values."""
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0)).sqrt()


def _weighted_sum(rewards: Tensor, options: GrpoConfig) -> Tensor:
    """Reduce [P, G, F] to [P, G]. A completion that no function has scored stays NaN."""
    weights = rewards.new_tensor(options.reward_weights or [1.0])
    return (rewards * weights).nansum(2).masked_fill(rewards.isnan().all(2), torch.nan)


def _advantages(rewards: Tensor, options: GrpoConfig) -> tuple[Tensor, Tensor]:
    """Return the advantages [P, G], and the standard deviations that belong to them."""
    if options.multi_objective_aggregation == "normalize_then_sum":
        scaled = (rewards - rewards.nanmean(1, keepdim=True)) / (_std(rewards, 1) + _STD_FLOOR)
        total = _weighted_sum(scaled.where(rewards.isnan(), scaled.nan_to_num()), options)
        spread = _std(total.flatten(), 0)
        advantages = (total - total.nanmean()) / (spread + _STD_FLOOR)
    else:
        total = _weighted_sum(rewards, options)
        spread = _std(total.flatten(), 0) if options.scale_rewards == "batch" else _std(total, 1)
        advantages = total - total.nanmean(1, keepdim=True)
        if options.scale_rewards != "none":
            advantages = advantages / (spread + _STD_FLOOR)
    return advantages.where(advantages.abs() > _ROUNDING, 0), spread


def completion_losses(
    output: HeadOutput, sampled: SampledTokens, reference: Tensor | None, options: GrpoConfig
) -> Losses:
    """Return each completion's loss [S], and the sums over its tokens that are logged."""
    log_probs, owner, lengths = output.log_probs, output.sequence_index, output.num_targets
    old = log_probs.detach() if sampled.old_log_probs is None else sampled.old_log_probs
    log_ratio = log_probs - old
    ratio = log_ratio.exp()
    if options.importance_sampling_level == "sequence":
        ratio = (output.sum_per_sequence(log_ratio) / lengths.clamp(min=1)).exp()[owner]
    losses, low, high = _policy_losses(log_probs, ratio, sampled.advantages[owner], options)
    drift = kl = torch.zeros_like(old)
    if options.use_vllm:
        drift = old - sampled.log_probs
        if options.vllm_importance_sampling_correction:
            losses = losses * _server_correction(drift, output, options)
    if options.beta:
        assert reference is not None
        gap = reference - log_probs
        kl = (gap.expm1() - gap) * (log_ratio.exp() if options.use_bias_correction_kl else 1)
        losses = losses + options.beta * kl
    divisor: dict[str, Tensor | int] = {
        "grpo": lengths.clamp(min=1),
        "dr_grpo": options.max_completion_length,
    }
    logged = {"kl": kl, "low": low, "high": high, "drift": drift.abs()}
    sums = {name: output.sum_per_sequence(values.float()) for name, values in logged.items()}
    total = output.sum_per_sequence(losses)
    return total / divisor.get(options.loss_type, 1), sums | {"tokens": lengths}


def _policy_losses(
    log_probs: Tensor, ratio: Tensor, advantages: Tensor, options: GrpoConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss [N], and whether it is clipped from below or from above."""
    if options.loss_type == "cispo":
        cap = _CISPO_CAP if options.epsilon_high is None else options.epsilon_high
        is_high = (ratio > cap) & (advantages > 0)
        return -ratio.detach().clamp(max=cap) * advantages * log_probs, is_high & False, is_high
    lowest = 1 - options.epsilon
    highest = 1 + (options.epsilon if options.epsilon_high is None else options.epsilon_high)
    capped = ratio.clamp(max=options.delta) if options.delta else ratio
    losses = -torch.minimum(capped * advantages, ratio.clamp(lowest, highest) * advantages)
    return losses, (capped < lowest) & (advantages < 0), (capped > highest) & (advantages > 0)


def _server_correction(drift: Tensor, output: HeadOutput, options: GrpoConfig) -> Tensor:
    """Return each token's weight [N], from its log-probability here less that on the server."""
    level, _, treatment = options.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        drift = output.sum_per_sequence(drift)[output.sequence_index]
    ratio = drift.exp()
    bounded = ratio.clamp(
        options.vllm_importance_sampling_clip_min or 0, options.vllm_importance_sampling_clip_max
    )
    return bounded if treatment == "truncate" else ratio.where(ratio == bounded, 0)


def grpo_advantages(rewards: Tensor, **options: Any) -> Tensor:
    """Return each completion's advantage, from rewards [completions] or [completions, functions].

    A prompt's completions are adjacent, and NaN stands for a function's None. The options are
    `num_generations`, `reward_weights`, `scale_rewards` and `multi_objective_aggregation`, as under
    `model.grpo`.
    """
    settings = build(GrpoConfig, options, "model.grpo")
    grouped = (
        rewards.double().reshape(len(rewards), -1).unflatten(0, (-1, settings.num_generations))
    )
    return _advantages(grouped, settings)[0].flatten().to(torch.result_type(rewards, 1.0))


def grpo_loss(
    log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    old_log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    sampling_log_probs: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Return the loss of one step, from log-probabilities [completions, tokens].

    `advantages` has one value for each completion, and `mask` marks the tokens that are trained.
    Without `old_log_probs`, the completions are the policy's own. `sampling_log_probs` are those of
    a server, which are corrected for. The options are those under `model.grpo`.
    """
    settings = build(GrpoConfig, options, "model.grpo")
    settings.use_vllm = sampling_log_probs is not None
    if settings.beta and ref_log_probs is None:
        raise ConfigError("With beta above 0, grpo_loss needs ref_log_probs.")
    kept = torch.ones_like(log_probs, dtype=torch.bool) if mask is None else mask.bool()
    old, reference, served = (
        None if values is None else values.detach()[kept]
        for values in (old_log_probs, ref_log_probs, sampling_log_probs)
    )
    output = HeadOutput(kept.nonzero()[:, 0], len(log_probs), {"log_probs": log_probs[kept]})
    sampled = SampledTokens(advantages, output.log_probs if served is None else served, old)
    losses, _ = completion_losses(output, sampled, reference, settings)
    return losses.sum() / (
        kept.sum().clamp(min=1) if settings.loss_type in _BY_TOKENS else len(kept)
    )
