"""Give each batch its reference's log-probabilities, from a pass of its own or from a cache."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.pairs import PAIRED
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.pipeline import finish_gathering
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import UserError, WeightsError
from nemo_mm.models.build import LocalModel
from nemo_mm.objectives.base import ReferenceOptions
from nemo_mm.training.dataloader import StepLoader
from nemo_mm.training.reference import (
    OtherModel,
    Reference,
    reference_identities,
    reference_weights,
)
from nemo_mm.training.reference_cache import ScoreCache
from nemo_mm.training.reference_migration import adopt_format_2_scores
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.console import counted
from nemo_mm.utils.progress import counting

log = logging.getLogger(__name__)

_WRITE_SECONDS = 30.0
_NAMED_AT_ONCE = 256  # by each rank, between two looks at whether to stop


class ReferenceScorer:
    """All ranks call its methods together."""

    def __init__(
        self,
        setup: TrainSetup,
        options: ReferenceOptions,
        runtime: Runtime,
        policy: LocalModel,
        saved: Checkpoint | None,
    ) -> None:
        self._setup, self._options, self._runtime = setup, options, runtime
        self._policy, self._saved = policy, saved
        # The cache has a place for each item's one or two sequences, and a pack has more.
        self.is_live = (
            not options.is_precomputed(setup.spec) or setup.config.model.data.packed_sequence
        )
        self.identity: str | None = saved.manifest["objective"].get("reference") if saved else None
        self.model: Reference | None = None
        self._scores = np.empty((0, 0), np.float32)  # [items of the corpus, their sequences]
        self._unreported: dict[str, float] = {}

    def start(self, loader: StepLoader, stop_reason: Callable[[], str | None]) -> str | None:
        """Score or load, while the optimizer takes no memory yet. Return why it gave up, if so."""
        reason = None
        if not self.is_live:
            began = time.perf_counter()
            reason = self._precompute(loader, stop_reason)
            self._unreported = {"reference_seconds": time.perf_counter() - began}
        if self.is_live or self._options.generates:
            self.model = self._load()
        return reason

    def attach_scores(self, chunks: Sequence[Any], batches: Sequence[DeviceBatch]) -> None:
        if self.is_live and self.model:
            scored = self.model.score(chunks, list(map(_as_scored, batches)))
            for batch, scores in zip(batches, scored, strict=False):
                batch.reference_log_probs = scores
        elif self._runtime.pp_rank == self._runtime.dims.pp - 1:
            for batch in batches:
                batch.reference_log_probs = batch.put(self._scores[self._items(batch)].ravel())

    def after_step(self, chunks: Sequence[Any], step: int) -> None:
        every = self._options.sync_every
        if self.model and every and step % every == 0:
            finish_gathering(chunks)
            self.model.move_towards_policy(self._options.sync_share)

    def shards(self) -> list[Shard]:
        return self.model.shards() if self.model else []

    def take_metrics(self) -> dict[str, float]:
        """Return the time that scoring took, the first time that this is called."""
        metrics, self._unreported = self._unreported, {}
        return metrics

    def _load(self) -> Reference:
        kind = OtherModel if self._options.model else Reference
        with self._runtime.raise_on_all_ranks():
            reference = kind(self._setup, self._options, self._runtime, self._policy)
            if not (self._saved and reference.restore(StoredTensors(self._saved.folder))):
                self._check_identity()
                reference.load(reference_weights(self._setup, self._options))
        return reference

    def _check_identity(self) -> str:
        identity, *former = reference_identities(self._setup, self._options)
        if self.identity not in (None, identity, *former):
            raise WeightsError(
                "The reference model is not the one that this run began with. Put back the weights "
                "that it started from, and keep model.seed and the reference's settings."
            )
        self.identity = self.identity or identity
        return self.identity

    def _needs_old_scores(self, saved: Checkpoint) -> bool:
        """Return whether an earlier version stored the run, and its reference cannot be loaded."""
        if saved.manifest["format"] > 2:
            return False
        try:
            self._check_identity()
        except UserError:
            return True
        return False

    def _name_samples(
        self, cache: ScoreCache, items: Ids, stop_reason: Callable[[], str | None]
    ) -> str | None:
        """Hash the items, of which each rank reads a share. Return why it gave up, if so."""
        runtime = self._runtime
        rank, size = runtime.ranks.rank, runtime.ranks.size
        for start in range(0, len(items), _NAMED_AT_ONCE * size):
            with runtime.raise_on_all_ranks():
                names = cache.names_of(items[start + rank :: size][:_NAMED_AT_ONCE].tolist())
            for of_rank in runtime.gather(names):
                cache.names |= of_rank
            if reason := stop_reason():
                return reason
        return None

    def _precompute(self, loader: StepLoader, stop_reason: Callable[[], str | None]) -> str | None:
        """Score the samples that the rest of the run needs and the cache lacks."""
        runtime, items, known = self._runtime, loader.items_ahead(), None
        with runtime.raise_on_all_ranks():
            identity, dtype = self.identity or self._check_identity(), runtime.machine.dtype
            cache = ScoreCache(self._setup, identity, dtype)
        if reason := self._name_samples(cache, items, stop_reason):
            return reason
        with runtime.raise_on_all_ranks():
            if runtime.is_rank_zero:
                if self._saved and self._needs_old_scores(self._saved):
                    adopt_format_2_scores(self._setup, self._saved, dtype, cache)
                known = cache.read(items, self._options.reads_stored_scores)
        self._scores = runtime.broadcast(known, source=0)
        missing = loader.without_broken(items[np.isnan(self._scores[items, 0])])
        unit = self._setup.sample_unit
        cached = len(items) - len(missing)
        found = counted(cached, f"{unit.removesuffix('s')} is", f"{unit} are")
        log.info("Reference  %s in the cache, %s to score", found, f"{len(missing):,}")
        if not len(missing):
            return None
        reference, unwritten, written, reason = self._load(), list[int](), time.monotonic(), None
        with counting("Scoring the reference", unit, is_shown=runtime.is_rank_zero) as advance:
            for step in loader.once(missing):
                unwritten += self._score(loader, step, reference, cache)
                advance(len(step.items))
                if reason := stop_reason():
                    break
                if runtime.is_rank_zero and time.monotonic() - written > _WRITE_SECONDS:
                    cache.write(unwritten, self._scores)
                    unwritten, written = [], time.monotonic()
        if runtime.is_rank_zero:
            cache.write(unwritten, self._scores)
        return reason

    def _score(
        self, loader: StepLoader, step: StepBatch, reference: Reference, cache: ScoreCache
    ) -> list[int]:
        """Score one step's samples, tell all ranks, and return the items that were scored."""
        batches = loader.on_device(step)
        self._policy.encode_ahead(batches)
        results = reference.score(self._policy.chunks, list(map(_as_scored, batches)))
        outputs = zip(batches, results, strict=False)
        local = [(self._items(batch), scores.cpu().numpy()) for batch, scores in outputs]
        loader.keep_features(batches)
        with self._runtime.raise_on_all_ranks():
            for items, _ in local if self._runtime.reports_metrics else []:
                cache.check_unchanged(items.tolist())
        scored = []
        for of_rank in self._runtime.gather(local if self._runtime.reports_metrics else []):
            for items, scores in of_rank:
                self._scores[items] = scores.reshape(-1, self._scores.shape[1])
                scored += items.tolist()
        return scored

    def _items(self, batch: DeviceBatch) -> Ids:
        return _as_scored(batch).host.scored_sequences()[0][:: self._scores.shape[1]]


def _as_scored(batch: DeviceBatch) -> DeviceBatch:
    """Return the sequences that the reference scores: with partners, two for each sample."""
    return batch.variants.get(PAIRED, batch)
