"""The reference's one pass, before step 1, over the pairs that the cache lacks."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.progress import counting
from nemo_mm.engine.runtime import Runtime
from nemo_mm.files import fingerprint
from nemo_mm.models.assembly import Model
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.base import PairObjective
from nemo_mm.training.objectives.reference import Reference
from nemo_mm.training.objectives.score_cache import ScoreCache

log = logging.getLogger(__name__)

_PIECE_SECONDS = 30.0


@dataclass(frozen=True)
class Scorer:
    job: Job
    runtime: Runtime
    policy: Model
    batches: Batches

    def run(
        self, identity: str, load: Callable[[], Reference], reason_to_stop: Callable[[], str | None]
    ) -> tuple[NDArray[np.float32], str | None]:
        """A collective. The scores [items of the corpus, 2], and why it gave up, if it did."""
        runtime = self.runtime
        items = self.batches.items_ahead()
        cache = self._cache(identity)
        with runtime.together():
            known = cache.read(items) if runtime.is_leader else None
        scores = runtime.broadcast(known, source=0)
        missing = self.batches.without_broken(items[np.isnan(scores[items, 0])])
        log.info(
            "Reference  %s pairs are in the cache, %s to score",
            f"{len(items) - len(missing):,}",
            f"{len(missing):,}",
        )
        if not len(missing):
            return scores, None
        reference = load()
        piece = list[int]()
        written = time.monotonic()
        reason = None
        with counting("Scoring the reference", "pairs", is_shown=runtime.is_leader) as advance:
            for step in self.batches.once(missing):
                piece += self._score(step, reference, scores)
                advance(len(step.items))
                if reason := reason_to_stop():
                    break
                if runtime.is_leader and time.monotonic() - written > _PIECE_SECONDS:
                    cache.write(piece, scores)
                    piece, written = [], time.monotonic()
        if runtime.is_leader:
            cache.write(piece, scores)
        return scores, reason

    def _cache(self, identity: str) -> ScoreCache:
        """In the run's folder for its resumes, and in the cache for other runs."""
        job, options = self.job, self.job.config.model.dpo
        shapes = replace(job.architecture, origins=[], tokenizer=None, template=None)
        sums = [options.ld_alpha, options.loss_type == "ipo"]
        inputs = [identity, shapes, job.vocabulary.size, self.runtime.machine.dtype, sums]
        fp8 = job.config.model.fp8_options()
        key = fingerprint([*inputs, fp8])
        # Runs of format 1 keyed their scores without FP8. They keep their own, so that they resume
        # without the reference's weights; but the shared ones may have come from an FP8 run.
        own = (
            job.config.exp_manager.run_folder / "reference" / (key if fp8 else fingerprint(inputs))
        )
        return ScoreCache(job.data.corpus, [own, job.cache / "reference" / key])

    def _score(
        self, step: StepBatch, reference: Reference, scores: NDArray[np.float32]
    ) -> list[int]:
        micro = self.batches.on_device(step, PairObjective())
        found = zip(micro, reference.score(self.policy.chunks, micro), strict=False)
        own = [(batch.host.answers()[0][::2], values.cpu().numpy()) for batch, values in found]
        self.batches.keep_features(micro)
        scored = []
        for of_rank in self.runtime.gather(own if self.runtime.tensor_rank == 0 else []):
            for pairs, values in of_rank:
                scores[pairs] = values
                scored += pairs.tolist()
        return scored
