"""Train a reward model on pairs of answers, or of videos."""

import numpy as np
from torch import Tensor

from nemo_mm.config.preference_schema import RewardConfig
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.objectives.reward import accuracy, accuracy_with_ties, pool_rewards, reward_loss
from nemo_mm.training.objectives.base import PairObjective, Rows, Table


class Reward(PairObjective):
    def __init__(self, options: RewardConfig, has_ratings: bool) -> None:
        self._options = options
        # The best threshold for ties cannot be found from sums.
        self.listed = dict.fromkeys(("a", "b", "labels"), (len(options.eval_dim),)) | {
            "is_pair": ()
        }
        self._suffixes = [
            f"_{name}" * (has_ratings or len(options.eval_dim) > 1) for name in options.eval_dim
        ]

    def loss(self, output: Tensor, batch: DeviceBatch) -> tuple[Tensor, Rows]:
        host, (items, answers) = batch.host, batch.host.answers()
        rewards = pool_rewards(
            output, batch.put(answers), batch.put(host.targets), len(items), self._options
        )
        ratings = np.zeros((len(items) // 2, 3, rewards.shape[1]), np.float32)
        ratings[:, 0] = 1  # unless it is rated, the first of a pair is the chosen one
        for at, item in enumerate(items[::2].tolist()):
            if np.ndim(host.ratings.get(item, ())) == 2:
                ratings[at] = host.ratings[item]
        a, b = rewards[::2], rewards[1::2]
        labels, scores_a, scores_b = batch.put(ratings).unbind(1)
        losses = reward_loss(a, b, labels, scores_a, scores_b, self._options.loss_type).mean(1)
        rows: Rows = {"item": items[::2], "loss": losses.detach(), "weight": np.ones(len(losses))}
        rows["is_pair"] = rows["weight"]
        return losses.sum(), rows | {"a": a.detach(), "b": b.detach(), "labels": ratings[:, 0]}

    def metrics(self, table: Table) -> dict[str, float]:
        metrics = {}
        columns = (table[name][table["is_pair"] > 0].T for name in ("labels", "a", "b"))
        for suffix, labels, a, b in zip(self._suffixes, *columns, strict=True):
            if (is_won := np.abs(labels) == 1).any():
                metrics[f"accuracy{suffix}"] = accuracy(labels, a - b)
                for side, sign in (("chosen", 1), ("rejected", -1)):
                    metrics[f"rewards_{side}_avg{suffix}"] = float(
                        np.where(labels == sign, a, b)[is_won].mean()
                    )
            if (labels == 0).any():
                metrics[f"accuracy_with_ties{suffix}"] = accuracy_with_ties(labels, a - b)
        return metrics
