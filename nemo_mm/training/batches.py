"""This rank's batches, loaded ahead, and what all ranks do about a file that turns out broken."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from nemo_mm.data.batches.loader import BatchLoader, StepBatch
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.data.batches.plan import BatchLayout
from nemo_mm.data.dataset import list_problems
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import Ids
from nemo_mm.data.workers import Ahead, usable_cpus
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import DataError
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import Objective
from nemo_mm.training.progress import Progress

log = logging.getLogger(__name__)


class Batches:
    def __init__(
        self, job: Job, runtime: Runtime, progress: Progress, tower: str | None = None
    ) -> None:
        """`tower` identifies a frozen tower whose output is to be cached."""
        self._job, self._runtime, self._progress = job, runtime, progress
        model, layout, decodes = job.config.model, job.layout, runtime.pipeline_rank == 0
        limit = model.data.feature_cache_gib * 2**30
        self._features = FeatureCache(job.cache, tower, limit, layout.data) if tower else None
        self._loader = BatchLoader(
            job.data.corpus,
            BatchLayout.of(model, layout, job.costs),
            runtime.data_rank,
            decodes,
            alignment=math.lcm(ALIGNMENT, layout.tensor if layout.sequence_parallel else 1),
            share_starts=model.data.share_starts and model.dpo.shared_prompts,
            features=self._features,
        )
        own_cpus = max(usable_cpus() // job.ranks.local_size, 1)
        self._workers = min(job.config.model.data.num_workers, own_cpus if decodes else 1)

    def training(self) -> Ahead[Ids, StepBatch]:
        """From the run's present position to its last step."""
        size, start = self._job.config.model.global_batch_size, self._progress.consumed_samples
        steps = range(self._job.schedule.steps - self._progress.step)
        return self._load(self._job.order.take(start + step * size, size) for step in steps)

    def validation(self) -> Iterator[StepBatch]:
        return self.once(self._job.validation_items())

    def once(self, items: Ids) -> Iterator[StepBatch]:
        size = self._job.config.model.global_batch_size
        with self._load(
            items[start : start + size] for start in range(0, len(items), size)
        ) as batches:
            yield from map(self.settle, batches)

    def items_ahead(self) -> Ids:
        """Those that the rest of the run will see, each once."""
        job, progress = self._job, self._progress
        count = (job.schedule.steps - progress.step) * job.config.model.global_batch_size
        return np.union1d(job.order.take(progress.consumed_samples, count), job.validation_items())

    def without_broken(self, items: Ids) -> Ids:
        known = set(self._progress.broken_records)
        corpus = self._job.data.corpus
        return (
            items[[_name(corpus.problem(item, "")) not in known for item in items]]
            if known
            else items
        )

    def on_device(self, step: StepBatch, objective: Objective) -> list[DeviceBatch]:
        keeps_output = self._features or objective.passes > 1
        return [
            DeviceBatch(
                batch,
                self._runtime.machine.device,
                wants=objective.wants,
                weight=objective.weight(batch),
                tower_output={} if keeps_output else None,
            )
            for batch in step.micro_batches
        ]

    def keep_features(self, batches: list[DeviceBatch]) -> None:
        """After the step, since it waits for the device."""
        for batch in batches if self._runtime.tensor_rank == 0 else ():
            for at, name in batch.host.cache_names.items():
                if self._features and batch.tower_output:
                    self._features.put(name, batch.tower_output[at].cpu().view(torch.uint8).numpy())

    def settle(self, batch: StepBatch) -> StepBatch:
        """Only the first stage sees a broken file, but the last must give its sample no weight."""
        if not self._runtime.add_up([len(batch.broken)])[0]:
            return batch
        broken = {
            item: why for found in self._runtime.gather(batch.broken) for item, why in found.items()
        }
        self._count(broken)
        return replace(
            batch, micro_batches=[micro.without(broken) for micro in batch.micro_batches]
        )

    def _load(self, steps: Iterable[Ids]) -> Ahead[Ids, StepBatch]:
        return Ahead(self._loader, steps, self._workers)

    def _count(self, broken: dict[int, str]) -> None:
        known, data = self._progress.broken_records, self._job.data
        problems = (data.corpus.problem(item, why) for item, why in sorted(broken.items()))
        new = {name: p for p in problems if (name := _name(p)) not in known}
        total = data.bad_records + len(known) + len(new)
        allowed = self._job.config.model.data.skip_bad_records
        if total > allowed:
            raise DataError(
                f"Broken media:\n{list_problems(list(new.values()))}\nMend the files, or pass over "
                f"them with model.data.skip_bad_records={total} or more (it is {allowed}). "
                "`nemo-mm data check` finds all such files."
            )
        known += new
        for problem in new.values():
            log.warning("Passing over %s (%d of %d allowed).", problem, total, allowed)


def _name(problem: Problem) -> str:
    return f"{problem.file}:{problem.index}"
