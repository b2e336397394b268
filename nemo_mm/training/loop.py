"""The training loop. It knows steps; objectives, layouts and files are others' business."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.dataset import list_problems
from nemo_mm.data.sample import Ids
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.progress import Progress
from nemo_mm.training.reports.profiler import profiling
from nemo_mm.training.reports.reporter import Reporter
from nemo_mm.training.reports.speed import Stopwatch, peak_memory, speed_metrics
from nemo_mm.training.saver import Saver
from nemo_mm.training.stepper import Outcome, Stepper
from nemo_mm.training.stopping import REASONS, StopRequests
from nemo_mm.training.watchdog import Watchdog

log = logging.getLogger(__name__)


class _Signals(NamedTuple):
    """What the hosts tell each other once a step. Each value is the largest of any rank."""

    stop: float
    """A position in `REASONS`."""
    wants_save: float
    broken_in_next_batch: float
    data_wait_seconds: float
    peak_memory: float


class _QueuedStep(NamedTuple):
    number: int
    items: Ids
    result: Tensor
    """Still on the device."""


@dataclass(frozen=True)
class Loop:
    """The host runs ahead of the device, and waits for it only to log, validate, save or stop."""

    job: Job
    runtime: Runtime
    progress: Progress
    batches: Batches
    stepper: Stepper
    saver: Saver
    reporter: Reporter
    stops: StopRequests
    watchdog: Watchdog
    _unread: list[_QueuedStep] = field(default_factory=list)
    _stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def run(self, stream: Iterator[StepBatch]) -> str | None:
        """Train to the last step, or return the reason for stopping before it."""
        batch, reason, any_broken = self._load(stream), None, None
        while batch is not None and not reason:
            began = time.perf_counter()
            with profiling(self.job, self.progress.step + 1):
                self._queue(batch, any_broken)
                # The device is still at work while the next batch comes and the hosts agree.
                batch = self._load(stream)
                signals = self._agree(batch, time.perf_counter() - began)
            any_broken = bool(signals.broken_in_next_batch)
            reason = REASONS[int(signals.stop)] if batch else None
            self._after_step(signals, reason)
        self.batches.finish_features()
        self.saver.wait()
        return reason

    def _load(self, stream: Iterator[StepBatch]) -> StepBatch | None:
        self.watchdog.now(f"loading the data of step {self.progress.step + 1}")
        with self._stopwatch.waiting_for_data():
            return next(stream, None)

    def _queue(self, batch: StepBatch, any_broken: bool | None) -> None:
        step = self.progress.step + 1
        self.watchdog.now(f"computing step {step}")
        batch = self.batches.settle(batch, any_broken)
        result = self.stepper.train(batch, step, self.job.schedule.learning_rate(step))
        self._unread.append(_QueuedStep(step, batch.items, result))
        self.progress.step = step
        self.progress.consumed_samples += len(batch.items)

    def _agree(self, upcoming: StepBatch | None, step_seconds: float) -> _Signals:
        """Run the step's one collective between the hosts."""
        self.watchdog.now(f"computing step {self.progress.step}")
        own = _Signals(
            stop=self.stops.reason(step_seconds),
            wants_save=self.saver.is_due(self.progress.step) or self.saver.has_failed(),
            broken_in_next_batch=len(upcoming.broken) if upcoming else 0,
            data_wait_seconds=self._stopwatch.waited,
            peak_memory=peak_memory(self.runtime.machine.device),
        )
        return _Signals(*self.runtime.largest(own))

    def _after_step(self, signals: _Signals, reason: str | None) -> None:
        step = self.progress.step
        validates = self.job.schedule.validates_after(step) and not reason
        saves = validates or signals.wants_save or reason
        if not (saves or self.reporter.is_due(step)):
            return
        metrics = self._read_metrics(signals)
        self.reporter.step(step, metrics, always=bool(reason))
        if validates and len(self.job.validation_items()):
            self.watchdog.now(f"validating step {step}")
            scores = self.stepper.validate(step)
            self.reporter.validation(step, scores)
            metrics |= scores
        if saves:
            self.watchdog.now(f"saving step {step}", is_slow=True)
            self.saver.save(self.progress, metrics)  # raises if the one before has failed
        self._stopwatch.restart()

    def _read_metrics(self, signals: _Signals) -> dict[str, float]:
        """Wait for the queued steps. Return the last one's metrics, and the speed of them all."""
        job, steps = self.job, self._unread.copy()
        self._unread.clear()
        outcomes = self.stepper.read([step.result for step in steps])
        for step, outcome in zip(steps, outcomes, strict=True):
            if outcome.work.targets:
                self._count_skipped(step, outcome)
        tokens = [int(job.data.corpus.lengths[step.items].sum()) for step in steps]
        return self.stepper.metrics(outcomes[-1].totals) | {
            "grad_norm": outcomes[-1].grad_norm,
            "lr": job.schedule.learning_rate(steps[-1].number),
            "samples": len(steps[-1].items),
            "tokens": tokens[-1],
            "consumed_samples": self.progress.consumed_samples,
            "skipped_steps": self.progress.skipped_steps,
            **speed_metrics(
                self.runtime,
                steps=len(steps),
                seconds=self._stopwatch.elapsed(),
                waited=signals.data_wait_seconds,
                tokens=sum(tokens),
                operations=sum(job.costs.total(outcome.work) for outcome in outcomes),
            ),
            "peak_memory_gib": signals.peak_memory / 2**30,
        }

    def _count_skipped(self, step: _QueuedStep, outcome: Outcome) -> None:
        progress, corpus = self.progress, self.job.data.corpus
        progress.skipped_steps += not outcome.applied
        progress.skipped_in_a_row = (
            0 if outcome.applied or outcome.rescaled else progress.skipped_in_a_row + 1
        )
        if not progress.skipped_in_a_row:
            return
        log.warning(
            "Step %d has a non-finite loss or gradient; its update is skipped.", step.number
        )
        if progress.skipped_in_a_row >= self.job.config.trainer.max_skipped_steps:
            samples = [corpus.problem(item, f"in step {step.number}") for item in step.items]
            raise JobError(
                f"{progress.skipped_in_a_row} steps in a row had a non-finite loss or gradient. "
                f"The last held these samples:\n{list_problems(samples, limit=256)}\n"
                "Lower model.optim.lr, or look at the samples with `nemo-mm data show`; then "
                "start again, from the last checkpoint."
            )
