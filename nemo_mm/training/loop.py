"""The training loop. It knows steps; objectives, layouts and files are others' business."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.dataset import list_problems
from nemo_mm.engine.optimizer import Update
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.progress import Progress
from nemo_mm.training.reports.profiler import profiling
from nemo_mm.training.reports.reporter import Reporter
from nemo_mm.training.reports.speed import speed_metrics
from nemo_mm.training.saver import Saver
from nemo_mm.training.stepper import Stepper
from nemo_mm.training.stopping import REASONS, StopRequests
from nemo_mm.training.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    job: Job
    runtime: Runtime
    progress: Progress
    batches: Batches
    stepper: Stepper
    saver: Saver
    reporter: Reporter
    stops: StopRequests
    watchdog: Watchdog

    def run(self, stream: Iterator[StepBatch]) -> str | None:
        """Train to the last step, or return the reason for stopping before it."""
        schedule, progress, reason = self.job.schedule, self.progress, None
        while progress.step < schedule.steps and not reason:
            with profiling(self.job, progress.step + 1):
                metrics = self._step(stream)
            views = [
                self.stops.reason(metrics["step_seconds"]),
                self.saver.is_due(progress.step),
                self.saver.has_failed(),
            ]
            stop, save_is_due, save_failed = self.runtime.largest(views)
            reason = REASONS[int(stop)] if progress.step < schedule.steps else None
            validates = schedule.validates_after(progress.step) and not reason
            self.reporter.step(progress.step, metrics, always=bool(reason))
            if validates and len(self.job.validation_items()):
                metrics |= self._validate()
            if save_failed or validates or save_is_due or reason:
                self.watchdog.now(f"saving step {progress.step}", is_slow=True)
                self.saver.save(progress, metrics)  # raises if the one before has failed
        self.saver.wait()
        return reason

    def _validate(self) -> dict[str, float]:
        self.watchdog.now(f"validating step {self.progress.step}")
        scores = self.stepper.validate(self.progress.step)
        self.reporter.validation(self.progress.step, scores)
        return scores

    def _step(self, stream: Iterator[StepBatch]) -> dict[str, float]:
        progress, began = self.progress, time.perf_counter()
        self.watchdog.now(f"loading the data of step {progress.step + 1}")
        batch = next(stream)
        self.watchdog.now(f"computing step {progress.step + 1}")
        waited = time.perf_counter() - began
        batch = self.batches.settle(batch)
        lr = self.job.schedule.learning_rate(progress.step + 1)
        measured, update = self.stepper.train(batch, progress.step + 1, lr)
        progress.step += 1
        progress.consumed_samples += len(batch.items)
        if measured.work.targets:
            self._count_skipped(update, batch)
        tokens = int(self.job.data.corpus.lengths[batch.items].sum())
        return measured.metrics | {
            "grad_norm": update.grad_norm,
            "lr": lr,
            "samples": len(batch.items),
            "tokens": tokens,
            "consumed_samples": progress.consumed_samples,
            "skipped_steps": progress.skipped_steps,
            **speed_metrics(
                self.runtime, self.job.costs.total(measured.work), tokens, began, waited
            ),
        }

    def _count_skipped(self, update: Update, batch: StepBatch) -> None:
        progress, corpus = self.progress, self.job.data.corpus
        progress.skipped_steps += not update.applied
        progress.skipped_in_a_row = (
            0 if update.applied or update.rescaled else progress.skipped_in_a_row + 1
        )
        if not progress.skipped_in_a_row:
            return
        log.warning(
            "Step %d has a non-finite loss or gradient; its update is skipped.", progress.step
        )
        if progress.skipped_in_a_row >= self.job.config.trainer.max_skipped_steps:
            samples = [corpus.problem(item, f"in step {progress.step}") for item in batch.items]
            raise JobError(
                f"{progress.skipped_in_a_row} steps in a row had a non-finite loss or gradient. "
                f"The last held these samples:\n{list_problems(samples, limit=256)}\n"
                "Lower model.optim.lr, or look at the samples with `nemo-mm data show`; then "
                "start again, from the last checkpoint."
            )
