"""DPO within a step: the reference's scores, the loss, its state and its metrics."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_mm.config.checkpoint import Checkpoint
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.pipeline import finish_gathering, run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shape, Shard
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import WeightsError
from nemo_mm.files import fingerprint
from nemo_mm.models.assembly import Model
from nemo_mm.objectives import dpo
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import PairObjective, Rows, Table
from nemo_mm.training.objectives.game_log import write_game_log
from nemo_mm.training.objectives.reference import OtherModel, Reference, reference_weights
from nemo_mm.training.objectives.scoring import Scorer

# Columns of the width 2 hold the chosen and the rejected answer.
_SUMMED: dict[str, Shape] = {
    "wpo": (),
    "nll": (),
    "wins": (),
    "logps": (2,),
    "rewards": (2,),
    "logits": (2,),
    "lengths": (2,),
}


class Dpo(PairObjective):
    wants = "statistics"
    summed = _SUMMED

    def __init__(self, job: Job, runtime: Runtime, policy: Model, saved: Checkpoint | None) -> None:
        self._job, self._runtime, self._policy, self._saved = job, runtime, policy, saved
        self._options = options = job.config.model.dpo
        state = saved.manifest["objective"] if saved else {}
        self._identity: str | None = state.get("reference")
        self._shift = torch.tensor(state.get("shift", [0.0, 0.0]), device=runtime.machine.device)
        self._reference: Reference | None = None
        self._scores = (
            np.zeros((len(job.data.corpus), 2), np.float32) if options.reference_free else None
        )
        self._live_scores: dict[DeviceBatch, Tensor] = {}
        self._nll_scale, self._is_training = torch.zeros_like(self._shift[0]), True
        self._unreported: dict[str, float] = {}

    def set_up(self, batches: Batches, reason_to_stop: Callable[[], str | None]) -> str | None:
        options, reason = self._options, None
        if options.reference_free:
            return None
        is_cached = options.precompute_ref_log_probs
        if is_cached is None:
            is_cached = not (self._job.architecture.lora or options.sync_ref_model)
        if is_cached:
            began = time.perf_counter()
            scorer = Scorer(self._job, self._runtime, self._policy, batches)
            with self._runtime.together():
                identity = self._identity or self._check_identity()
            self._scores, reason = scorer.run(identity, self._load_reference, reason_to_stop)
            self._unreported = {"reference_seconds": time.perf_counter() - began}
        if not is_cached or options.generate_during_eval:
            self._reference = self._load_reference()
        self.passes = 1 + (not is_cached)
        return reason

    def _check_identity(self) -> str:
        weights = reference_weights(self._job)
        found = fingerprint([weights.identity(), bool(self._options.ref_adapter_name)])
        if self._identity not in (None, found):
            raise WeightsError(
                "The reference model is not the one that this run began with. Put back the weights "
                "that it started from, and keep model.seed and the reference's settings."
            )
        self._identity = found
        return found

    def _load_reference(self) -> Reference:
        kind = OtherModel if self._options.ref_model else Reference
        with self._runtime.together():
            reference = kind(self._job, self._runtime, self._policy)
            if not (self._saved and reference.restore(StoredTensors(self._saved.folder))):
                self._check_identity()
                reference.load(reference_weights(self._job))
        return reference

    def prepare(self, models: Sequence[Any], batches: Sequence[DeviceBatch], train: bool) -> None:
        self._is_training = train
        if self._scores is None and self._reference:
            self._live_scores = dict(
                zip(batches, self._reference.score(models, batches), strict=False)
            )
        if self._options.rpo_alpha and train:
            self._nll_scale = self._weight_per_chosen_token(models, batches)

    def _weight_per_chosen_token(
        self, models: Sequence[Any], batches: Sequence[DeviceBatch]
    ) -> Tensor:
        """Of the whole step, on the last stage. With WPO, the weights take a pass of their own."""
        pairs = sum(batch.weight for batch in batches)
        tokens = sum(np.count_nonzero(batch.host.target_answers % 2 == 0) for batch in batches)
        own = batches[0].put(np.array([pairs, tokens], np.float32))
        if self._options.use_weighting and (weights := run_forward(models, batches, self._weights)):
            own[0] = torch.cat(weights).sum()
        total = self._runtime.add_up_side_by_side(own)
        return total[0] / total[1].clamp(min=1)

    def _weights(self, output: Tensor, batch: DeviceBatch) -> Tensor:
        if not self._options.use_weighting:
            return output.new_ones(batch.weight)
        return dpo.wpo_weights(
            output[0], output[2], batch.put(batch.host.answers()[1]), batch.weight
        )

    def loss(self, output: Tensor, batch: DeviceBatch) -> tuple[Tensor, Rows]:
        options, (items, answers), pairs = self._options, batch.host.answers(), batch.weight
        lengths, sides = np.bincount(answers).reshape(-1, 2), batch.put(answers)
        policy = dpo.answer_log_probs(output[0], sides, pairs, options)
        reference = (
            self._live_scores.pop(batch)
            if self._scores is None
            else batch.put(self._scores[items[::2]])
        )
        rewards = dpo.rewards(policy, reference, options)
        weights = self._weights(output, batch)
        losses = dpo.pair_losses(policy, reference, options, self._current_shift(rewards))
        nll = -dpo.sum_by_side(output[0], sides, pairs)[:, 0]
        columns = {
            "loss": weights * losses,
            "wpo": weights,
            "nll": nll,
            "wins": rewards[:, 0] > rewards[:, 1],
            "logps": policy,
            "rewards": rewards,
            "logits": dpo.sum_by_side(output[1], sides, pairs),
        }
        rows: Rows = {"item": items[::2], "weight": np.ones(pairs), "lengths": lengths}
        total = dpo.total_losses(losses, weights, nll, self._nll_scale, options).sum()
        return total, rows | {name: values.detach() for name, values in columns.items()}

    def _current_shift(self, rewards: Tensor) -> Tensor:
        """Micro-batches that run side by side count as one. Validation changes nothing."""
        if self._options.loss_type == "bco_pair" and self._is_training:
            own = torch.stack([rewards.sum(), torch.ones_like(rewards).sum()])
            total, count = self._runtime.add_up_side_by_side(own)
            self._shift = dpo.updated_shift(self._shift, total / count)
        return self._shift[0]

    def metrics(self, table: Table) -> dict[str, float]:
        pairs, rewards, lengths = table["weight"].sum(), table["rewards"], table["lengths"]
        metrics = {
            "rewards/margins": (rewards[0] - rewards[1]) / pairs,
            "rewards/accuracies": table["wins"] / pairs,
        }
        for at, side in enumerate(("chosen", "rejected")):
            metrics |= {f"{name}/{side}": table[name][at] / pairs for name in ("rewards", "logps")}
            metrics[f"logits/{side}"] = table["logits"][at] / lengths[at]
        if self._options.rpo_alpha:
            metrics["nll_loss"] = nll = table["nll"] / lengths[0]
            weighted_nll = self._options.rpo_alpha * table["wpo"] * nll
            metrics["loss"] = (table["loss"].sum() + weighted_nll) / pairs
        once, self._unreported = self._unreported, {}
        return {name: float(value) for name, value in metrics.items()} | once

    def after_step(self, models: Sequence[Any], step: int) -> None:
        options = self._options
        if self._reference and options.sync_ref_model and step % options.ref_model_sync_steps == 0:
            finish_gathering(models)
            self._reference.move_towards_policy(options.ref_model_mixup_alpha)

    def after_validation(self, models: Sequence[Any], step: int) -> None:
        if self._options.generate_during_eval:
            write_game_log(self._job, self._runtime, models, self._reference, step)

    def state(self) -> dict[str, Any]:
        shift = self._runtime.broadcast(self._shift.tolist(), source=self._job.ranks.size - 1)
        return {"reference": self._identity, "shift": shift}

    def shards(self) -> list[Shard]:
        return self._reference.shards() if self._reference else []
