"""Prefetch this rank's batches, and tell all ranks about broken media and failures to load."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from nemo_mm.data.batches.loader import BatchLoader, ReplicaPlace, StepBatch
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.data.batches.prompts import PromptLoader
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.order import Draw, SampleOrder
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import Ids
from nemo_mm.data.verdict import list_problems
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import DataError, JobError, UserError
from nemo_mm.models.flops import batch_limits
from nemo_mm.training.feature_writer import FeatureWriter
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.state import TrainState
from nemo_mm.utils.workers import Prefetcher, WorkerError

log = logging.getLogger(__name__)
_CPU_ALIGNMENT = 8  # a CPU's products have no tiles to fill, so more padding is only more work
_WHOLE_BATCH = -1  # the item that `StepBatch.broken` names when a worker has been lost
_STOPPING_SECONDS = 5.0  # how long a run that has been told to stop waits for its next batch


class BatchSignals(NamedTuple):
    """What the ranks all-reduce about a batch. Each value becomes the largest of any rank."""

    faults: float
    digest: float
    negated_digest: float

    @classmethod
    def of(cls, batch: StepBatch | None) -> "BatchSignals":
        if batch is None:
            return cls(0, 0, 0)
        return cls(len(batch.broken) + bool(batch.error), batch.digest, -batch.digest)

    @property
    def is_sound(self) -> bool:
        """Return whether every rank has loaded its share of one and the same step."""
        return not self.faults and self.digest == -self.negated_digest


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
        self.batch_loader = (PromptLoader if setup.objective.rollout else BatchLoader)(
            setup.data.corpus,
            batch_limits(model, dims, setup.flops),
            runtime.dp_rank,
            alignment=math.lcm(alignment, dims.token_multiple(model.fp8)),
            share_prefixes=model.data.share_starts and model.pair_limits.shared_prompts,
            features=self._features,
            place=place,
            partners=setup.partners,
        )
        self._workers = min(model.data.num_workers, setup.ranks.own_cpus() if decodes else 1)
        self._prefetchers: list[Prefetcher[Draw, StepBatch]] = []
        self._bad_records = setup.data.bad_records
        self.failure: UserError | None = None
        """What all ranks have raised together for want of a batch. The run's state is whole."""

    @contextmanager
    def training(
        self, is_stopping: Callable[[], object] = lambda: False
    ) -> Iterator[Iterator[StepBatch]]:
        """Prefetch the training batches, from the run's present position to its last step.

        Once `is_stopping` is true, a worker that hangs no longer keeps the run from its save.
        """
        setup, state, gives_up = self._setup, self.state, partial(self._gives_up, is_stopping)
        size, steps = setup.config.model.global_batch_size, setup.schedule.steps - state.step
        if setup.objective.rollout:
            steps *= 1 + setup.objective.rollout.resamples
        start = state.consumed_samples, state.bookmark
        with (
            setup.order.draws(*start, size, self._workers, gives_up) as draws,
            self._load(islice(draws, max(steps, 0)), gives_up) as batches,
        ):
            yield batches

    def trained(self, batch: StepBatch) -> None:
        """Move the run's position past this batch. What has been prefetched does not count."""
        self.state.consumed_samples += len(batch.items)
        self.state.bookmark = batch.bookmark
        self._setup.order.trained(batch.bookmark)

    def validation(self) -> Iterator[StepBatch]:
        return self.once(self._setup.validation_items())

    def once(self, items: Ids) -> Iterator[StepBatch]:
        """Yield `items` in global batches, for a single pass. All ranks call this."""
        size = self._setup.config.model.global_batch_size
        draws = (Draw(items[start : start + size]) for start in range(0, len(items), size))
        with (
            self._setup.data.corpus.holding(items),
            self._load(draws, partial(self._gives_up, lambda: False)) as batches,
        ):
            yield from map(self.sync_failed_samples, batches)

    def items_ahead(self) -> Ids:
        """Return the items that the rest of the run will train or validate on, each once."""
        setup, state = self._setup, self.state
        assert isinstance(setup.order, SampleOrder)  # a run that has to look ahead does not stream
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
        device = self._runtime.machine.device
        keeps = keep_tower_output or self._features or step.variants
        batches = [
            DeviceBatch(
                batch, device, tower_output={} if keeps else None, part=part, stage_frames=frames
            )
            for batch, part, frames in zip_longest(
                step.micro_batches, step.parts, step.stage_frames
            )
        ]
        for name, variant in step.variants.items():
            for batch, host, part in zip_longest(batches, variant.micro_batches, variant.parts):
                batch.add_variant(name, host, part)
        return batches

    def keep_features(self, batches: list[DeviceBatch]) -> None:
        """Have the tower's new output stored, without waiting for the device."""
        if self._feature_writer:
            self._feature_writer.add(batches)

    def finish_features(self) -> None:
        if self._feature_writer:
            self._feature_writer.finish()

    def sync_failed_samples(self, batch: StepBatch, is_sound: bool | None = None) -> StepBatch:
        """Give no weight, on any rank, to samples whose media are broken. All ranks call this.

        Only one rank sees a broken file, but the last stage computes the loss. `is_sound` spares
        an all-reduce, if the ranks have agreed on their `BatchSignals` already.
        """
        if is_sound is None:
            is_sound = BatchSignals(*self._runtime.all_reduce_max(BatchSignals.of(batch))).is_sound
        broken = {} if is_sound else self._broken_on_any_rank(batch)
        self._count(broken, batch.bad_records)
        if not broken:
            return batch
        return batch.without(broken)

    def _broken_on_any_rank(self, batch: StepBatch) -> dict[int, str]:
        """Return all ranks' broken items. Raise on all if one has no batch, or another batch."""
        of_ranks, errors, digests = zip(
            *self._runtime.gather((batch.broken, batch.error, batch.digest)), strict=True
        )
        broken = {item: why for of_rank in of_ranks for item, why in of_rank.items()}
        if _WHOLE_BATCH in broken:
            raise DataError(broken[_WHOLE_BATCH])
        self.failure = next(filter(None, errors), None) or _disagreement(digests)
        if self.failure:
            raise self.failure
        return broken

    def _gives_up(self, is_stopping: Callable[[], object], seconds: float) -> bool:
        is_overdue = seconds >= self._setup.config.trainer.timeout_seconds
        return is_overdue or (seconds >= _STOPPING_SECONDS and bool(is_stopping()))

    def _batch_of(self, draw: Draw) -> StepBatch:
        """Load a batch. A failure travels in its place, so that it shows at its own step."""
        if draw.error:
            return StepBatch(draw.items, [], {}, error=draw.error)
        try:
            batch = self.batch_loader(draw.items)
        except UserError as error:
            return StepBatch(draw.items, [], {}, error=error)
        return replace(batch, bookmark=draw.bookmark, bad_records=draw.bad_records)

    @contextmanager
    def _load(
        self, draws: Iterable[Draw], gives_up: Callable[[float], bool]
    ) -> Iterator[Iterator[StepBatch]]:
        with Prefetcher(self._batch_of, draws, self._workers, gives_up) as batches:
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

    def _count(self, broken: dict[int, str], bad_records: int | None) -> None:
        """Raise if the broken media and the bad records together are more than is allowed."""
        if not broken and bad_records in (None, self._bad_records):
            return
        self._bad_records = bad_records or self._bad_records
        known, corpus = self.state.broken_records, self._setup.data.corpus
        problems = (corpus.problem(item, why) for item, why in sorted(broken.items()))
        new = {name: p for p in problems if (name := _name(p)) not in known}
        total = self._bad_records + len(known) + len(new)
        allowed = self._setup.config.model.data.skip_bad_records
        if total > allowed:
            raise DataError(
                f"Broken media:\n{list_problems([*new.values()] or known)}\nMend the files, or "
                f"pass over them with model.data.skip_bad_records={total} or more (it is "
                f"{allowed}). `nemo-mm data check` finds all such files."
            )
        known += new
        for problem in new.values():
            log.warning("Passing over %s (%d of %d allowed).", problem, total, allowed)


def _disagreement(digests: Sequence[int]) -> JobError | None:
    if len(set(digests)) == 1:
        return None
    other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
    return JobError(
        f"Rank {other} and rank 0 differ in the samples of a step, as when media are missing on "
        "one node. Give every node the same files."
    )


def _name(problem: Problem) -> str:
    return f"{problem.file}:{problem.index}"
