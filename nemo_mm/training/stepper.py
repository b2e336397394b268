"""One optimizer step, or one pass over the validation data, for whatever objective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_mm.config.architecture import part_of
from nemo_mm.config.checkpoint import Checkpoint
from nemo_mm.config.costs import Work
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.engine.optimizer import Optimizer
from nemo_mm.engine.pipeline import run_schedule, wrap_for_training
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.models.assembly import Model
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import Objective, Table
from nemo_mm.training.totals import Totals


class Outcome(NamedTuple):
    """What one step did, over all ranks."""

    totals: Table
    grad_norm: float
    applied: bool
    rescaled: bool
    """Skipped only because the fp16 loss scale is still finding its level."""

    @property
    def work(self) -> Work:
        return Work(*self.totals["work"].tolist())


class Stepper:
    def __init__(
        self, job: Job, runtime: Runtime, model: Model, batches: Batches, objective: Objective
    ) -> None:
        self._job, self._runtime, self._batches, self.objective = job, runtime, batches, objective
        self._totals = Totals(job, runtime, objective)
        self._models = wrap_for_training(model.chunks, job.config.model.optim)
        rates = {
            parameter: _relative_rate(job, placement.key)
            for parameter, placement in model.placements.items()
        }
        self.optimizer = Optimizer(
            self._models, job.config, runtime.machine, model.placements, rates
        )
        model.chunks[0].config.grad_scale_func = self.optimizer.scale_loss

    def restore(self, saved: Checkpoint) -> None:
        StoredTensors(saved.folder).fill(self.optimizer.shards(with_copies=True))
        self.optimizer.restore_counters(saved.manifest["optimizer"])

    def train(self, batch: StepBatch, step: int, lr: float) -> Tensor:
        """Queue one step on the device, and return its result there, for `read`."""
        self._runtime.seed(self._job.config.model.seed, step)
        self.optimizer.zero_grad()
        totals = self._run(batch, train=True)
        fields = self._totals.fields(totals)
        fields["squared_grad_norm"] += self.optimizer.squared_grad_norm()
        self._runtime.add_up(totals)
        divisor = fields["weight"].sum()
        loss = fields["loss"].sum() / divisor
        update = self.optimizer.step(lr, fields["squared_grad_norm"], divisor, loss)
        self.objective.after_step(self._models, step)
        return torch.cat([update, totals])

    def read(self, results: Sequence[Tensor]) -> list[Outcome]:
        """Wait for the device, and fetch what `train` has returned for these steps."""
        return [
            Outcome(self._totals.on_host([row[3:]]), float(row[0]), bool(row[1]), bool(row[2]))
            for row in torch.stack(list(results)).cpu().numpy()
        ]

    def validate(self, step: int) -> dict[str, float]:
        vectors = [self._run(batch, train=False) for batch in self._batches.validation()]
        summed = self._runtime.add_up(torch.stack(vectors)).cpu().numpy()
        metrics = self.metrics(self._totals.on_host(list(summed)))
        self.objective.after_validation(self._models, step)
        return {
            ("val_" if name.startswith("loss") else "eval_") + name: value
            for name, value in metrics.items()
        }

    def metrics(self, totals: Table) -> dict[str, float]:
        data, decoder = self._job.data, self._job.architecture.decoder
        losses, weights = totals["loss"], totals["weight"]
        if not (divisor := weights.sum()):
            return {"loss": math.nan}
        metrics = {"loss": losses.sum() / divisor}
        if len(data.training) > 1 or np.count_nonzero(weights) > 1:
            named = zip(data.corpus.names, losses, weights, strict=True)
            metrics |= {f"loss/{name}": loss / weight for name, loss, weight in named if weight}
        if decoder.num_moe_experts:
            metrics["aux_loss"] = totals["balance"] / divisor / decoder.num_layers
        metrics |= self.objective.metrics(totals)
        return {name: float(value) for name, value in metrics.items()}

    def _run(self, step: StepBatch, train: bool) -> Tensor:
        """Run this rank's micro-batches, and return its terms of the totals."""
        batches = self._batches.on_device(step, self.objective)
        self.objective.prepare(self._models, batches, train)
        reports = run_schedule(self._models, batches, self.objective.loss, train)
        self._batches.keep_features(batches)
        return self._totals.own_terms(step, batches, reports)


def _relative_rate(job: Job, key: str) -> float:
    optim, part = job.config.model.optim, part_of(key).removeprefix("audio_")
    own = {
        "projector": optim.projector_lr or (optim.lr / 10 if job.architecture.lora else None),
        "tower": optim.encoder_lr,
        "new_rows": optim.special_token_lr,
    }
    return (own.get(part) or optim.lr) / optim.lr
