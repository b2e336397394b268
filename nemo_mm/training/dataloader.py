"""Prefetch this rank's batches, and tell all ranks about broken media files and lost workers."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from nemo_mm.data.batches.loader import BatchLoader, ReplicaPlace, StepBatch
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import Ids
from nemo_mm.data.verdict import list_problems
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import DataError
from nemo_mm.models.flops import batch_limits
from nemo_mm.training.feature_writer import FeatureWriter
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.state import TrainState
from nemo_mm.utils.workers import Prefetcher, WorkerError

log = logging.getLogger(__name__)
_CPU_ALIGNMENT = 8  # a CPU's products have no tiles to fill, so more padding is only more work
_WHOLE_BATCH = -1  # the item that `StepBatch.broken` names when a worker has been lost
_STOPPING_SECONDS = 5.0  # how long a run that has been told to stop waits for its next batch


class StepLoader:
    def __init__(
        self,
        setup: TrainSetup,
        runtime: Runtime,
        state: TrainState,
        tower: str | None = None,
    ) -> None:
        """Set up the loader. `tower` identifies a frozen tower whose output is to be cached."""
        self._setup, self._runtime, self.state = setup, runtime, state
        model, dims = setup.config.model, setup.dims
        limit = model.data.feature_cache_gib * 2**30
        self._features = FeatureCache(setup.cache, tower, limit) if tower else None
        self._feature_writer = FeatureWriter(self._features) if self._features else None
        alignment = ALIGNMENT if runtime.machine.on_gpu else _CPU_ALIGNMENT
        place = ReplicaPlace(
            frame_rank=runtime.frame_rank,
            frame_ranks=dims.frame_ranks,
            cp_rank=runtime.cp_rank,
            cp_size=dims.cp,
            stage=runtime.pp_rank,
            tower_stages=dims.pp if dims.spreads_tower else 1,
        )
        decodes = place.stage < place.tower_stages
        self._loader = BatchLoader(
            setup.data.corpus,
            batch_limits(model, dims, setup.flops),
            runtime.dp_rank,
            alignment=math.lcm(alignment, dims.token_multiple(model.fp8)),
            share_prefixes=model.data.share_starts and model.pair_limits.shared_prompts,
            features=self._features,
            place=place,
        )
        self._workers = min(model.data.num_workers, setup.ranks.own_cpus() if decodes else 1)
        self._prefetchers: list[Prefetcher[Ids, StepBatch]] = []

    def training(
        self, is_stopping: Callable[[], object] = lambda: False
    ) -> AbstractContextManager[Iterator[StepBatch]]:
        """Prefetch the training batches, from the run's present position to its last step.

        Once `is_stopping` is true, a worker that hangs no longer keeps the run from its save.
        """
        size, start = self._setup.config.model.global_batch_size, self.state.consumed_samples
        steps = range(self._setup.schedule.steps - self.state.step)
        items = (self._setup.order.take(start + step * size, size) for step in steps)
        return self._load(items, is_stopping)

    def validation(self) -> Iterator[StepBatch]:
        return self.once(self._setup.validation_items())

    def once(self, items: Ids) -> Iterator[StepBatch]:
        """Yield `items` in global batches, for a single pass. All ranks call this."""
        size = self._setup.config.model.global_batch_size
        with self._load(
            items[start : start + size] for start in range(0, len(items), size)
        ) as batches:
            yield from map(self.sync_failed_samples, batches)

    def items_ahead(self) -> Ids:
        """Return the items that the rest of the run will train or validate on, each once."""
        setup, state = self._setup, self.state
        count = (setup.schedule.steps - state.step) * setup.config.model.global_batch_size
        return np.union1d(setup.order.take(state.consumed_samples, count), setup.validation_items())

    def without_broken(self, items: Ids) -> Ids:
        known = set(self.state.broken_records)
        corpus = self._setup.data.corpus
        return (
            items[[_name(corpus.problem(item, "")) not in known for item in items]]
            if known
            else items
        )

    def on_device(self, step: StepBatch, keep_tower_output: bool = False) -> list[DeviceBatch]:
        """Wrap a step's micro-batches for the device.

        Set `keep_tower_output` to keep a frozen tower's output if the batches will go through the
        model a second time.
        """
        device, keeps = self._runtime.machine.device, keep_tower_output or self._features
        return [
            DeviceBatch(
                batch, device, tower_output={} if keeps else None, part=part, stage_frames=frames
            )
            for batch, part, frames in zip_longest(
                step.micro_batches, step.parts, step.stage_frames
            )
        ]

    def keep_features(self, batches: list[DeviceBatch]) -> None:
        """Have the tower's new output stored, without waiting for the device."""
        if self._feature_writer:
            self._feature_writer.add(batches)

    def finish_features(self) -> None:
        if self._feature_writer:
            self._feature_writer.finish()

    def sync_failed_samples(self, batch: StepBatch, any_broken: bool | None = None) -> StepBatch:
        """Give no weight, on any rank, to samples whose media are broken. All ranks call this.

        Only one rank sees a broken file, but the last stage computes the loss. `any_broken` spares
        an all-reduce, if the ranks have agreed on it already.
        """
        if any_broken is None:
            any_broken = bool(self._runtime.all_reduce_max([len(batch.broken)])[0])
        if not any_broken:
            return batch
        broken = {
            item: why
            for of_rank in self._runtime.gather(batch.broken)
            for item, why in of_rank.items()
        }
        if _WHOLE_BATCH in broken:
            raise DataError(broken[_WHOLE_BATCH])
        self._count(broken)
        return replace(
            batch, micro_batches=[micro.without(broken) for micro in batch.micro_batches]
        )

    @contextmanager
    def _load(
        self, steps: Iterable[Ids], is_stopping: Callable[[], object] = lambda: False
    ) -> Iterator[Iterator[StepBatch]]:
        def gives_up(seconds: float) -> bool:
            is_overdue = seconds >= self._setup.config.trainer.timeout_seconds
            return is_overdue or (seconds >= _STOPPING_SECONDS and bool(is_stopping()))

        with Prefetcher(self._loader, steps, self._workers, gives_up) as batches:
            self._prefetchers.append(batches)
            try:
                yield self._until_a_worker_is_lost(batches)
            finally:
                self._prefetchers.remove(batches)

    def _until_a_worker_is_lost(self, batches: Iterator[StepBatch]) -> Iterator[StepBatch]:
        """Pass a worker's loss on as a broken batch, so that all ranks raise it at one place."""
        try:
            for batch in batches:
                for prefetcher in self._prefetchers:  # those of training idle during validation
                    prefetcher.check()
                yield batch
        except WorkerError as error:
            ranks = self._setup.ranks
            where = f" It belonged to rank {ranks.rank}." if ranks.size > 1 else ""
            yield StepBatch(np.empty(0, np.int64), [], {_WHOLE_BATCH: f"{error}{where}"})

    def _count(self, broken: dict[int, str]) -> None:
        known, data = self.state.broken_records, self._setup.data
        problems = (data.corpus.problem(item, why) for item, why in sorted(broken.items()))
        new = {name: p for p in problems if (name := _name(p)) not in known}
        total = data.bad_records + len(known) + len(new)
        allowed = self._setup.config.model.data.skip_bad_records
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
