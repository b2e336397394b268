"""All that a step measures, in one vector whose size no layout changes. One all-reduce sums it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import Totals
from nemo_mm.training.setup import TrainSetup

Vector = TypeVar("Vector", Tensor, NDArray[Any])

# These names have spaces, so that they cannot be an objective's.
SQUARED_GRAD_NORM, BATCH_STATS, _AUX_LOSS = "squared grad norm", "batch stats", "aux loss"


class LossReport(NamedTuple):
    """What one micro-batch's samples add to the totals."""

    items: Ids
    weights: NDArray[Any]
    values: dict[str, Tensor]


class StepTotals:
    def __init__(self, setup: TrainSetup, runtime: Runtime) -> None:
        self._setup, self._runtime, self._objective = setup, runtime, setup.objective
        datasets, samples = len(setup.data.corpus.names), setup.config.model.global_batch_size
        self._shapes = {
            SQUARED_GRAD_NORM: (),
            "loss": (datasets,),
            "weight": (datasets,),
            "samples": (),
            _AUX_LOSS: (),
            BATCH_STATS: (len(BatchStats._fields),),
            **self._objective.summed,
            **{name: (samples, *shape) for name, shape in self._objective.listed.items()},
        }

    def fields(self, vector: Vector) -> dict[str, Vector]:
        """Return a view of each named part of the vector."""
        views, start = {}, 0
        for name, shape in self._shapes.items():
            views[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return views

    def report(
        self, losses: Tensor, values: Mapping[str, Tensor], batch: DeviceBatch
    ) -> LossReport:
        """Check what an objective's `loss` has returned. A mean would depend on the layout."""
        objective, (items, _) = self._objective, batch.host.scored_sequences()
        items = items[::2] if objective.sample_format == "pair" else items
        declared = {"losses": (), "loss": (), **objective.summed, **objective.listed}
        returned = {"losses": losses, "loss": losses, **values}
        for name in {**declared, **returned}:
            expected = (len(items), *declared[name]) if name in declared else None
            shape = tuple(returned[name].shape) if name in returned else None
            if shape != expected:
                raise ConfigError(
                    f"The objective {self._setup.config.model.objective} returns `{name}` with the "
                    f"shape {shape}, where {expected} is expected. Return a loss for each sample, "
                    "and for each of them the values that `summed` and `listed` name."
                )
        detached = {name: value.detach() for name, value in returned.items()}
        return LossReport(items, objective.loss_weights(batch.host), detached)

    def local_terms(
        self, step: StepBatch, batches: Sequence[DeviceBatch], reports: Sequence[LossReport]
    ) -> Tensor:
        """Return what this rank adds to the vector. Nothing here waits for the device."""
        runtime, size = self._runtime, sum(map(math.prod, self._shapes.values()))
        vector = torch.zeros(size, dtype=torch.float64, device=runtime.machine.device)
        fields = self.fields(vector)
        if runtime.pp_rank == 0:
            share = runtime.frame_rank, runtime.dims.frame_ranks
            stats = [batch.host.stats(*share) for batch in batches]
            fields[BATCH_STATS] += batches[0].put(np.sum(stats, axis=0))
        if runtime.reports_metrics:
            for batch in batches:
                if batch.aux_losses:
                    losses = torch.stack(list(batch.aux_losses.values()))
                    fields[_AUX_LOSS] += batch.num_loss_items * losses.sum()
            if reports:
                self._add_reports(fields, reports, step.first, batches[0])
        return vector

    def on_host(self, vectors: Sequence[NDArray[Any]]) -> Totals:
        """Join the all-reduced vectors of one step, or of all the batches of a validation."""
        totals = self.fields(np.sum(vectors, axis=0))
        for name in self._objective.listed:
            totals[name] = np.concatenate([self.fields(vector)[name] for vector in vectors])
        return totals

    def metrics(self, totals: Totals) -> dict[str, float]:
        data, decoder = self._setup.data, self._setup.spec.decoder
        losses, weights = totals["loss"], totals["weight"]
        # Completions may all be masked, which is no failure to compute a loss.
        is_masked = self._objective.rollout and totals["samples"]
        if not (divisor := weights.sum() or int(bool(is_masked))):
            return {"loss": math.nan}
        metrics = {"loss": losses.sum() / divisor}
        if len(data.training) > 1 or np.count_nonzero(weights) > 1:
            named = zip(data.corpus.names, losses, weights, strict=True)
            metrics |= {f"loss/{name}": loss / weight for name, loss, weight in named if weight}
        if decoder.num_moe_experts:
            metrics["aux_loss"] = totals[_AUX_LOSS] / divisor / decoder.num_layers
        metrics |= self._objective.metrics(totals)
        return {name: float(value) for name, value in metrics.items()}

    def _add_reports(
        self,
        fields: dict[str, Tensor],
        reports: Sequence[LossReport],
        first: int,
        batch: DeviceBatch,
    ) -> None:
        def joined(name: str) -> Tensor:
            return torch.cat([report.values[name] for report in reports]).double()

        items = np.concatenate([report.items for report in reports])
        weights = np.concatenate([report.weights for report in reports])
        datasets = batch.put(self._setup.data.corpus.dataset_of(items))
        fields["loss"].index_add_(0, datasets, joined("loss"))
        fields["weight"].index_add_(0, datasets, batch.put(weights).double())
        fields["samples"] += len(items)
        for name in self._objective.summed:
            fields[name] += joined(name).sum(0)
        for name in self._objective.listed:
            fields[name][first : first + len(items)] = joined(name)
