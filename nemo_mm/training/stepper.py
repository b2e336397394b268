"""One optimizer step, or one pass over the validation data, for whatever objective."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nemo_mm.config.costs import Work
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.optimizer import Optimizer, Update
from nemo_mm.engine.pipeline import run_schedule, wrap_for_training
from nemo_mm.engine.runtime import Runtime
from nemo_mm.models.assembly import Model
from nemo_mm.objectives.sft import answer_losses
from nemo_mm.training.job import Job


class _Losses(NamedTuple):
    """Of one micro-batch, for each answer."""

    items: Ids
    losses: Tensor
    weights: Ids


class Measured(NamedTuple):
    """Over all ranks."""

    metrics: dict[str, float]
    work: Work


class Stepper:
    def __init__(self, job: Job, runtime: Runtime, model: Model) -> None:
        self._job, self._runtime = job, runtime
        self._models = wrap_for_training(model.chunks, job.config.model.optim)
        self.optimizer = Optimizer(self._models, job.config, runtime.machine)
        model.chunks[0].config.grad_scale_func = self.optimizer.scale_loss

    def train(self, batch: StepBatch, step: int, lr: float) -> tuple[Measured, Update]:
        self._runtime.seed(self._job.config.model.seed, step)
        self.optimizer.zero_grad()
        measured = self._run([batch], train=True)
        return measured, self.optimizer.step(lr, skip=not math.isfinite(measured.metrics["loss"]))

    def validate(self, batches: Iterable[StepBatch]) -> dict[str, float]:
        return {
            f"val_{name}": value for name, value in self._run(batches, train=False).metrics.items()
        }

    def _run(self, batches: Iterable[StepBatch], train: bool) -> Measured:
        corpus, device = self._job.data.corpus, self._runtime.machine.device
        sums, work = np.zeros((2, len(corpus.names))), np.zeros(4)  # loss and weight, per dataset
        for batch in batches:
            reports = run_schedule(self._models, batch.micro_batches, device, _loss, train)
            for report in reports if self._runtime.tensor_rank == 0 else ():
                datasets = corpus.dataset_of(report.items)
                np.add.at(sums[0], datasets, report.losses.cpu().numpy())
                np.add.at(sums[1], datasets, report.weights)
            if reports and self._runtime.tensor_rank == 0:
                work += np.sum([micro.work() for micro in batch.micro_batches], axis=0)
        totals = np.array(self._runtime.add_up([*work, *sums.flat]))
        return Measured(self._means(*totals[4:].reshape(2, -1)), Work(*totals[:4].tolist()))

    def _means(self, losses: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        data, metrics = (
            self._job.data,
            {"loss": float(losses.sum() / weights.sum()) if weights.any() else math.nan},
        )
        if len(data.training) > 1 or np.count_nonzero(weights) > 1:
            named = zip(data.corpus.names, losses, weights, strict=True)
            metrics |= {
                f"loss/{name}": float(loss / weight) for name, loss, weight in named if weight
            }
        return metrics


def _loss(log_probs: Tensor, batch: DeviceBatch) -> tuple[Tensor, int, _Losses]:
    host, answers = batch.host, len(batch.host.answer_items)
    losses = answer_losses(log_probs, batch.put(host.target_answers), answers)
    weights = np.bincount(host.target_answers, minlength=answers)
    return losses.sum(), len(host.targets), _Losses(host.answer_items, losses.detach(), weights)
