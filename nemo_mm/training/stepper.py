"""One optimizer step, or one pass over the validation data, for whatever objective."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nemo_mm.config.architecture import part_of
from nemo_mm.config.checkpoint import Checkpoint
from nemo_mm.config.costs import Work
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.optimizer import Optimizer, Update
from nemo_mm.engine.pipeline import run_schedule, wrap_for_training
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.models.assembly import Model
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import Objective, Rows, Table


class Measured(NamedTuple):
    """Over all ranks."""

    metrics: dict[str, float]
    work: Work


class Stepper:
    def __init__(
        self, job: Job, runtime: Runtime, model: Model, batches: Batches, objective: Objective
    ) -> None:
        self._job, self._runtime, self._batches, self.objective = job, runtime, batches, objective
        self._placements = model.placements
        self._models = wrap_for_training(model.chunks, job.config.model.optim)
        rates = {
            parameter: _relative_rate(job, placement.key)
            for parameter, placement in model.placements.items()
        }
        self.optimizer = Optimizer(self._models, job.config, runtime.machine, rates)
        model.chunks[0].config.grad_scale_func = self.optimizer.scale_loss

    def restore(self, saved: Checkpoint) -> None:
        StoredTensors(saved.folder).fill(self.optimizer.shards(self._placements, with_copies=True))
        self.optimizer.restore_counters(saved.manifest["optimizer"])

    def train(self, batch: StepBatch, step: int, lr: float) -> tuple[Measured, Update]:
        self._runtime.seed(self._job.config.model.seed, step)
        self.optimizer.zero_grad()
        measured = self._run([batch], train=True)
        update = self.optimizer.step(lr, skip=not math.isfinite(measured.metrics["loss"]))
        self.objective.after_step(self._models, step)
        return measured, update

    def validate(self, step: int) -> dict[str, float]:
        metrics = self._run(self._batches.validation(), train=False).metrics
        self.objective.after_validation(self._models, step)
        return {
            ("val_" if name.startswith("loss") else "eval_") + name: value
            for name, value in metrics.items()
        }

    def _run(self, steps: Iterable[StepBatch], train: bool) -> Measured:
        objective, runtime = self.objective, self._runtime
        tables, work, balance = list[Table](), np.zeros(len(Work._fields)), 0.0
        for step in steps:
            batches = self._batches.on_device(step, objective)
            objective.prepare(self._models, batches, train)
            reports = run_schedule(self._models, batches, objective.loss, train)
            self._batches.keep_features(batches)
            if runtime.tensor_rank == 0:
                tables += map(_on_host, reports)
                balance += _balance_loss(batches)
                if runtime.pipeline_rank == 0:
                    work += np.sum([batch.host.work() for batch in batches], axis=0)
        of_ranks, works, balances = zip(
            *runtime.gather((_joined(tables), work, balance)), strict=True
        )
        return Measured(
            self._metrics(_joined(of_ranks), sum(balances)), Work(*np.sum(works, axis=0).tolist())
        )

    def _metrics(self, table: Table, balance: float) -> dict[str, float]:
        data, decoder = self._job.data, self._job.architecture.decoder
        if not (divisor := table["weight"].sum()):
            return {"loss": math.nan}
        metrics = {"loss": table["loss"].sum(dtype=np.float64) / divisor}
        datasets = data.corpus.dataset_of(table["item"])
        losses, weights = (np.bincount(datasets, table[name]) for name in ("loss", "weight"))
        if len(data.training) > 1 or np.count_nonzero(weights) > 1:
            named = zip(data.corpus.names, losses, weights, strict=False)
            metrics |= {f"loss/{name}": loss / weight for name, loss, weight in named if weight}
        if decoder.num_moe_experts:
            metrics["aux_loss"] = balance / divisor / decoder.num_layers
        return {name: float(value) for name, value in metrics.items()} | self.objective.metrics(
            table
        )


def _relative_rate(job: Job, key: str) -> float:
    optim, part = job.config.model.optim, part_of(key).removeprefix("audio_")
    own = {
        "projector": optim.projector_lr or (optim.lr / 10 if job.architecture.lora else None),
        "tower": optim.encoder_lr,
        "new_rows": optim.special_token_lr,
    }
    return (own.get(part) or optim.lr) / optim.lr


def _balance_loss(batches: Sequence[DeviceBatch]) -> float:
    return float(
        sum(batch.weight * loss for batch in batches for loss in batch.balance_losses.values())
    )


def _on_host(rows: Rows) -> Table:
    return {
        name: values.cpu().numpy() if isinstance(values, Tensor) else values
        for name, values in rows.items()
    }


def _joined(tables: Sequence[Table]) -> Table:
    filled = [table for table in tables if table]
    return (
        {name: np.concatenate([table[name] for table in filled]) for name in filled[0]}
        if filled
        else {}
    )
