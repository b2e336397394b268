"""Odds ratio preference optimisation: fine-tune on the chosen answers, and raise their odds."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_mm.config.preference_schema import OrpoConfig, OrpoLossConfig
from nemo_mm.config.typed import build
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.objectives.base import Losses, Totals
from nemo_mm.objectives.preference import PairObjective, logistic

_ODDS = ("log_odds_chosen", "log_odds_ratio")
# A memorised answer has a log-probability of 0 in float32, and so infinite odds.
_MOST_LIKELY = -torch.finfo(torch.float32).eps


class Orpo(PairObjective):
    name = "orpo"
    description = (
        "ORPO (Hong and others, *ORPO: Monolithic Preference Optimization without Reference "
        "Model*, 2024, [arXiv:2403.07691](https://arxiv.org/abs/2403.07691))"
    )
    Options = OrpoConfig
    options_key = "orpo"
    nll_weight = 1.0
    options: OrpoConfig

    def __init__(self, options: OrpoConfig) -> None:
        super().__init__(options)
        self.summed = {**self.summed, **dict.fromkeys(_ODDS, ())}

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        means = (output.sum_per_sequence(output.log_probs) / output.num_targets).view(-1, 2)
        beta, gap = self.options.beta, _log_odds(means[:, 0]) - _log_odds(means[:, 1])
        odds = {"log_odds_chosen": gap, "log_odds_ratio": F.logsigmoid(gap)}
        return self.whole_losses(output, beta * logistic(gap), beta * means, means, **odds)

    def metrics(self, totals: Totals) -> dict[str, float]:
        odds = {name: float(totals[name] / totals["samples"]) for name in _ODDS}
        return super().metrics(totals) | odds


def orpo_loss(
    chosen: Tensor, rejected: Tensor, *, nll: Tensor | float = 0.0, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return losses, chosen rewards and rejected rewards, from mean log-probabilities per token.

    `nll` is the mean negative log-probability of all chosen tokens, which is added to each loss.
    The only option is `beta`, as under `model.orpo`.
    """
    beta = build(OrpoLossConfig, options, "model.orpo").beta
    losses = nll + beta * logistic(_log_odds(chosen) - _log_odds(rejected))
    return losses, beta * chosen.detach(), beta * rejected.detach()


def _log_odds(log_probs: Tensor) -> Tensor:
    capped = log_probs.clamp(max=_MOST_LIKELY)
    return capped - (-capped.expm1()).log()
