"""Reward models. P pairs, D dimensions; a label is 1 (A wins), -1 (B), 0 (a tie) or invalid."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.preference_schema import DIMENSIONS, RewardConfig
from nemo_mm.errors import look_up
from nemo_mm.objectives.sft import sum_by_answer

_TIE_WIDTH = 5.0  # Rao and Kupper's k
_MARGIN = 0.57


def pool_rewards(
    outputs: Tensor, answers: Tensor, marks: Tensor, count: int, options: RewardConfig
) -> Tensor:
    """The head's outputs [rows, output_dim] to [count, D]. `marks` has each row's dimension."""
    if options.reward_token != "special":
        return sum_by_answer(outputs, answers, count) / sum_by_answer(
            torch.ones_like(outputs), answers, count
        )
    at_tokens = sum_by_answer(outputs * F.one_hot(marks, len(DIMENSIONS)), answers, count)
    return torch.stack([at_tokens[:, DIMENSIONS.index(name)] for name in options.eval_dim], 1)


def reward_loss(
    rewards_a: Tensor,
    rewards_b: Tensor,
    labels: Tensor,
    scores_a: Tensor | None = None,
    scores_b: Tensor | None = None,
    loss_type: str = "btt",
) -> Tensor:
    """[P, D]. Take the mean of all entries. Scores are opinions from 1 to 5, or 0 for none."""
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
    """Over the pairs that have a winner. `gaps` are A's rewards less B's."""
    is_won = np.abs(labels) == 1
    return float((np.sign(gaps) == labels)[is_won].mean()) if is_won.any() else math.nan


def accuracy_with_ties(labels: NDArray[Any], gaps: NDArray[Any]) -> float:
    """The best share of right answers, when gaps up to some threshold count as ties."""
    ties = np.sort(np.abs(gaps[labels == 0]))
    wins = np.sort(np.abs(gaps[labels * gaps == np.abs(gaps)]))
    thresholds = np.append(0, ties)
    right = (
        ties.searchsorted(thresholds, "right") + len(wins) - wins.searchsorted(thresholds, "right")
    )
    valid = np.count_nonzero(np.abs(labels) <= 1)
    return float(right.max() / valid) if valid else math.nan
