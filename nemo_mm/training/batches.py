"""This rank's batches, loaded ahead, and what all ranks do about a file that turns out broken."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from nemo_mm.data.batches.loader import BatchLoader, StepBatch
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.data.batches.plan import BatchLayout
from nemo_mm.data.dataset import list_problems
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import Ids
from nemo_mm.data.workers import Ahead
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import DataError
from nemo_mm.training.feature_writer import FeatureWriter
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import Objective
from nemo_mm.training.progress import Progress

log = logging.getLogger(__name__)
_CPU_ALIGNMENT = 8  # a CPU's products have no tiles to fill, so more padding is only more work


class Batches:
    def __init__(
        self, job: Job, runtime: Runtime, progress: Progress, tower: str | None = None
    ) -> None:
        """`tower` identifies a frozen tower whose output is to be cached."""
        self._job, self._runtime, self._progress = job, runtime, progress
        model, layout, decodes = job.config.model, job.layout, runtime.pipeline_rank == 0
        limit, writers = model.data.feature_cache_gib * 2**30, layout.data * layout.tensor
        self._features = FeatureCache(job.cache, tower, limit, writers) if tower else None
        self._feature_writer = FeatureWriter(self._features) if self._features else None
        alignment = ALIGNMENT if runtime.machine.on_gpu else _CPU_ALIGNMENT
        self._loader = BatchLoader(
            job.data.corpus,
            BatchLayout.of(model, layout, job.costs),
            runtime.data_rank,
            decodes,
            alignment=math.lcm(alignment, layout.row_multiple(model.fp8)),
            share_starts=model.data.share_starts and model.dpo.shared_prompts,
            features=self._features,
            tensor_rank=runtime.tensor_rank,
            tensor_ranks=layout.tensor,
        )
        self._workers = min(model.data.num_workers, job.ranks.own_cpus() if decodes else 1)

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
        """Have the tower's new output stored, without waiting for the device."""
        if self._feature_writer:
            self._feature_writer.add(batches)

    def finish_features(self) -> None:
        if self._feature_writer:
            self._feature_writer.finish()

    def settle(self, batch: StepBatch, any_broken: bool | None = None) -> StepBatch:
        """Only one rank sees a broken file, but the last stage must give its sample no weight.

        `any_broken` spares a collective, if the ranks have agreed on it already.
        """
        if any_broken is None:
            any_broken = bool(self._runtime.largest([len(batch.broken)])[0])
        if not any_broken:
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
