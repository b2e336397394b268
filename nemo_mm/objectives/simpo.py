"""SimPO, AlphaPO and CPO, in which an answer's own log-probability is its reward."""

import logging
from typing import Any

import torch
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.preference_schema import SimpoConfig, SimpoLossConfig
from nemo_mm.config.typed import build
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.objectives.base import Losses
from nemo_mm.objectives.preference import PairObjective, smoothed_logistic

log = logging.getLogger(__name__)


class Simpo(PairObjective):
    name = "simpo"
    description = (
        "a preference loss without a reference model, as in SimPO (Meng and others, 2024, "
        "[arXiv:2405.14734](https://arxiv.org/abs/2405.14734)) and CPO (Xu and others, 2024, "
        "[arXiv:2401.08417](https://arxiv.org/abs/2401.08417))"
    )
    Options = SimpoConfig
    options_key = "simpo"
    options: SimpoConfig

    def __init__(self, options: SimpoConfig) -> None:
        super().__init__(options)
        self.nll_weight = options.nll_weight

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        options = self.options
        is_idle = {
            "label_smoothing": options.label_smoothing and options.loss_type in ("hinge", "ipo"),
            "simpo_gamma": options.is_cpo and options.simpo_gamma != SimpoConfig.simpo_gamma,
        }
        for name in filter(is_idle.get, is_idle):
            log.warning("model.simpo.loss_type=%s has no use for %s.", options.loss_type, name)
        return super().check(model, spec)

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        logps = output.sum_per_sequence(output.log_probs)
        if self.options.loss_type not in ("sigmoid", "hinge"):
            logps = logps / output.num_targets
        rewards = _rewards(logps.view(-1, 2), self.options)
        losses = _pair_losses(rewards, self.options)
        return self.whole_losses(output, losses, rewards, logps.view(-1, 2))


def simpo_loss(
    chosen: Tensor, rejected: Tensor, *, nll: Tensor | float = 0.0, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return losses, chosen rewards and rejected rewards, from each pair's log-probabilities.

    Pass means per token, or for `sigmoid` and `hinge` sums. `nll` is the mean negative
    log-probability of all chosen tokens, of which each loss gets `cpo_alpha` times. The options are
    `loss_type`, `beta`, `simpo_gamma`, `cpo_alpha`, `label_smoothing` and `alpha`, as under
    `model.simpo`.
    """
    settings = build(SimpoLossConfig, options, "model.simpo")
    rewards = _rewards(torch.stack([chosen, rejected], 1), settings)
    losses = _pair_losses(rewards, settings) + settings.nll_weight * nll
    return losses, rewards[:, 0].detach(), rewards[:, 1].detach()


def _rewards(logps: Tensor, options: SimpoLossConfig) -> Tensor:
    alpha = options.alpha
    return options.reward_scale * (-(-alpha * logps).expm1() / alpha if alpha else logps)


def _pair_losses(rewards: Tensor, options: SimpoLossConfig) -> Tensor:
    """Return each pair's loss [P], from rewards [P, 2]."""
    margin = rewards[:, 0] - rewards[:, 1]
    if options.loss_type == "hinge":
        return (1 - margin).relu()
    if options.loss_type == "ipo":
        return ((margin - 0.5) / options.reward_scale) ** 2
    target = 0.0 if options.is_cpo else options.simpo_gamma
    return smoothed_logistic(margin - target, options.label_smoothing)
