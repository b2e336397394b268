"""All that a step measures, in one vector whose size no layout changes. One all-reduce sums it."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.costs import Work
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.runtime import Runtime
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import Objective, Rows, Table

Vector = TypeVar("Vector", Tensor, NDArray[Any])


class Totals:
    def __init__(self, job: Job, runtime: Runtime, objective: Objective) -> None:
        self._job, self._runtime, self._objective = job, runtime, objective
        datasets, samples = len(job.data.corpus.names), job.config.model.global_batch_size
        self._shapes = {
            "squared_grad_norm": (),
            "loss": (datasets,),
            "weight": (datasets,),
            "balance": (),
            "work": (len(Work._fields),),
            **objective.summed,
            **{name: (samples, *shape) for name, shape in objective.listed.items()},
        }

    def fields(self, vector: Vector) -> dict[str, Vector]:
        """Return a view of each named part of the vector."""
        views, start = {}, 0
        for name, shape in self._shapes.items():
            views[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return views

    def own_terms(
        self, step: StepBatch, batches: Sequence[DeviceBatch], reports: Sequence[Rows]
    ) -> Tensor:
        """Return what this rank adds to the vector. Nothing here waits for the device."""
        runtime, size = self._runtime, sum(map(math.prod, self._shapes.values()))
        vector = torch.zeros(size, dtype=torch.float64, device=runtime.machine.device)
        fields = self.fields(vector)
        if runtime.pipeline_rank == 0:
            works = [b.host.work(runtime.tensor_rank, runtime.layout.tensor) for b in batches]
            fields["work"] += batches[0].put(np.sum(works, axis=0))
        if runtime.tensor_rank == 0:  # the other tensor ranks hold the same values
            for batch in batches:
                if batch.balance_losses:
                    losses = torch.stack(list(batch.balance_losses.values()))
                    fields["balance"] += batch.weight * losses.sum()
            if reports:
                self._add_rows(fields, reports, step.first, batches[0])
        return vector

    def on_host(self, vectors: Sequence[NDArray[Any]]) -> Table:
        """Join the all-reduced vectors of one step, or of all the batches of a validation."""
        table = self.fields(np.sum(vectors, axis=0))
        for name in self._objective.listed:
            table[name] = np.concatenate([self.fields(vector)[name] for vector in vectors])
        return table

    def _add_rows(
        self, fields: dict[str, Tensor], reports: Sequence[Rows], first: int, batch: DeviceBatch
    ) -> None:
        def column(name: str) -> Tensor:
            parts: list[Any] = [rows[name] for rows in reports]
            is_on_device = isinstance(parts[0], Tensor)
            return (torch.cat(parts) if is_on_device else batch.put(np.concatenate(parts))).double()

        items = np.concatenate([rows["item"] for rows in reports])
        datasets = batch.put(self._job.data.corpus.dataset_of(items))
        for name in ("loss", "weight"):
            fields[name].index_add_(0, datasets, column(name))
        for name in self._objective.summed:
            fields[name] += column(name).sum(0)
        for name in self._objective.listed:
            fields[name][first : first + len(items)] = column(name)
