"""Reward models. P pairs, D dimensions; a label is 1 (A wins), -1 (B), 0 (a tie) or invalid."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.preference_schema import DIMENSIONS, RewardConfig
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.errors import look_up
from nemo_mm.objectives.base import Losses, Objective, Totals

_TIE_WIDTH = 5.0  # Rao and Kupper's k
_MARGIN = 0.57


class Reward(Objective):
    name = "reward"
    description = "a preference loss, as a reward model"
    Options = RewardConfig
    options_key = "reward"
    sample_format = "pair"
    outputs = ("scores",)
    options: RewardConfig

    def __init__(self, options: RewardConfig) -> None:
        super().__init__(options)
        self.num_scores = options.output_dim
        # The best threshold for ties cannot be found from sums.
        per_dimension = dict.fromkeys(("a", "b", "labels"), (len(options.eval_dim),))
        self.listed = {"is_pair": (), **per_dimension}

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        rewards = torch.stack(list(self.named_scores(output, batch).values()), 1)
        a, b = rewards[::2], rewards[1::2]
        labels, scores_a, scores_b = batch.put(self._ratings(batch.host)).unbind(1)
        losses = reward_loss(a, b, labels, scores_a, scores_b, self.options.loss_type).mean(1)
        return losses, {"is_pair": torch.ones_like(losses), "a": a, "b": b, "labels": labels}

    def named_scores(self, output: HeadOutput, batch: DeviceBatch) -> dict[str, Tensor]:
        names = self.options.eval_dim
        if self.options.reward_token != "special":
            return dict(zip(names, super().named_scores(output, batch).values(), strict=True))
        # At each dimension's token, the target is the number of that dimension.
        dimensions = F.one_hot(batch.put(batch.host.targets), len(DIMENSIONS))
        at_tokens = output.sum_per_sequence(output.scores * dimensions)
        return {name: at_tokens[:, DIMENSIONS.index(name)] for name in names}

    def metrics(self, totals: Totals) -> dict[str, float]:
        names, metrics = self.options.eval_dim, {}
        is_named = len(names) > 1 or "rated videos" in self.context.record_formats
        columns = (totals[name][totals["is_pair"] > 0].T for name in ("labels", "a", "b"))
        for name, labels, a, b in zip(names, *columns, strict=True):
            suffix = f"_{name}" if is_named else ""
            if (is_won := np.abs(labels) == 1).any():
                metrics[f"accuracy{suffix}"] = accuracy(labels, a - b)
                for side, sign in (("chosen", 1), ("rejected", -1)):
                    rewards = np.where(labels == sign, a, b)[is_won]
                    metrics[f"rewards_{side}_avg{suffix}"] = rewards.mean()
            if (labels == 0).any():
                metrics[f"accuracy_with_ties{suffix}"] = accuracy_with_ties(labels, a - b)
        return metrics

    def is_headline(self, metric: str) -> bool:
        return metric.startswith("accuracy")

    def _ratings(self, batch: MicroBatch) -> NDArray[np.float32]:
        """Return [P, 3, D]: the labels, and the opinion scores of A and of B."""
        items = batch.scored_sequences()[0][::2].tolist()
        ratings = np.zeros((len(items), 3, len(self.options.eval_dim)), np.float32)
        ratings[:, 0] = 1  # unless it is rated, the first of a pair is the chosen one
        for at, item in enumerate(items):
            if np.ndim(batch.ratings.get(item, ())) == 2:
                ratings[at] = batch.ratings[item]
        return ratings


def reward_loss(
    rewards_a: Tensor,
    rewards_b: Tensor,
    labels: Tensor,
    scores_a: Tensor | None = None,
    scores_b: Tensor | None = None,
    loss_type: str = "btt",
) -> Tensor:
    """Return the losses [P, D] of P pairs in D dimensions. Take the mean of all entries.

    `scores_a` and `scores_b` are opinion scores from 1 to 5, or 0 for none.
    """
    scores_a, scores_b = (
        torch.zeros_like(rewards_a) if s is None else s for s in (scores_a, scores_b)
    )
    sign, is_won = torch.where(labels == 1, 1, -1), labels.abs() == 1
    gap = sign * (rewards_a - rewards_b)
    score_gap = sign * (scores_a - scores_b)

    def with_ties() -> Tensor:
        win, loss = (F.softplus(math.log(_TIE_WIDTH) - side) for side in (gap, -gap))
        return win * is_won + (win + loss - math.log(_TIE_WIDTH**2 - 1)) * (labels == 0)

    def squared(rewards: Tensor, scores: Tensor) -> Tensor:
        return (rewards - (scores - 3)) ** 2 * (scores != 0)

    losses = {
        "bt": lambda: -F.logsigmoid(gap) * is_won,
        "margin": lambda: -F.logsigmoid(gap - score_gap) * is_won,
        "constant_margin": lambda: -F.logsigmoid(gap - _MARGIN) * is_won,
        "scaled": lambda: -F.logsigmoid(gap) * score_gap * is_won,
        "reg": lambda: (squared(rewards_a, scores_a) + squared(rewards_b, scores_b)) / 2,
        "btt": with_ties,
    }
    return look_up(losses, loss_type, "model.reward.loss_type")()


def accuracy(labels: NDArray[Any], gaps: NDArray[Any]) -> float:
    """Return the accuracy over the pairs that have a winner. `gaps` are A's rewards less B's."""
    is_won = np.abs(labels) == 1
    return float((np.sign(gaps) == labels)[is_won].mean()) if is_won.any() else math.nan


def accuracy_with_ties(labels: NDArray[Any], gaps: NDArray[Any]) -> float:
    """Return the accuracy at the best threshold, where gaps up to the threshold count as ties."""
    ties = np.sort(np.abs(gaps[labels == 0]))
    wins = np.sort(np.abs(gaps[labels * gaps == np.abs(gaps)]))
    thresholds = np.append(0, ties)
    right = (
        ties.searchsorted(thresholds, "right") + len(wins) - wins.searchsorted(thresholds, "right")
    )
    valid = np.count_nonzero(np.abs(labels) <= 1)
    return float(right.max() / valid) if valid else math.nan
