"""The training loop and its step. Losses are the objective's, and side jobs the callbacks'."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.optimizer import Optimizer
from nemo_mm.engine.pipeline import run_schedule, wrap_for_training
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import UserError
from nemo_mm.models.build import LocalModel
from nemo_mm.training import early_stopping
from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.context import ObjectiveContext
from nemo_mm.training.dataloader import BatchSignals, StepLoader
from nemo_mm.training.divergence import DivergenceGuard
from nemo_mm.training.reference_scorer import ReferenceScorer
from nemo_mm.training.rollout_stats import RolloutStats
from nemo_mm.training.rollouts import Rollouts
from nemo_mm.training.sampled_step import SampledStep
from nemo_mm.training.setup import TrainSetup, relative_rate
from nemo_mm.training.speed import peak_memory
from nemo_mm.training.step_meter import StepMeter
from nemo_mm.training.stopping import STOP_REASONS, StopRequests
from nemo_mm.training.task_metrics import TaskMetrics
from nemo_mm.training.teacher import Teacher
from nemo_mm.training.totals import SQUARED_GRAD_NORM, LossReport, StepTotals
from nemo_mm.training.watchdog import Watchdog

log = logging.getLogger(__name__)


class _HostSignals(NamedTuple):
    """What the hosts all-reduce once a step. Each value becomes the largest of any rank."""

    stop: float
    """An index into `STOP_REASONS`, whose first entry is None."""
    checkpoint: float
    data_wait_seconds: float
    peak_memory: float
    next_batch: BatchSignals


class Trainer:
    """The host runs ahead of the device, and waits for it only to log, validate, save or stop."""

    def __init__(
        self,
        setup: TrainSetup,
        runtime: Runtime,
        model: LocalModel,
        loader: StepLoader,
        stops: StopRequests,
        watchdog: Watchdog,
        reference: ReferenceScorer | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self.setup, self.runtime, self.model, self.loader = setup, runtime, model, loader
        self.state, self.objective, self.reference = loader.state, setup.objective, reference
        self._stops, self._watchdog, self._teacher = stops, watchdog, teacher
        self.chunks = wrap_for_training(model.chunks, setup.config.model.optim)
        rates = {
            weight: relative_rate(setup, place.key) for weight, place in model.placements.items()
        }
        self.optimizer = Optimizer(
            self.chunks, setup.config, runtime.machine, model.placements, rates
        )
        model.chunks[0].config.grad_scale_func = self.optimizer.scale_loss
        self.objective.setup(ObjectiveContext(setup, runtime, self.chunks))
        self.rollouts = (
            Rollouts(setup, runtime, model, self.chunks, loader) if self.objective.rollout else None
        )
        self._task_metrics = (
            TaskMetrics(setup, runtime, self.chunks)
            if setup.config.model.evaluation.metrics
            else None
        )
        self.totals = StepTotals(setup, runtime)
        self.guard = DivergenceGuard(setup, runtime, self.state, self.optimizer, self._loss_of)
        self.meter = StepMeter(setup, runtime, self.totals, self.state, self.guard)
        self._context = TrainerContext(setup.config, setup.ranks.rank, setup.schedule.steps, 0)
        self._callbacks: Sequence[Callback] = ()
        self._has_user_callbacks = False
        self._saved_step = self.state.step

    def train(
        self,
        batches: Iterator[StepBatch],
        built_in: Sequence[Callback],
        users: Sequence[Callback] = (),
    ) -> str | None:
        """Train to the last step, or return the reason for stopping before it."""
        self._callbacks = [*built_in, *users]
        # A script may give its callbacks to one rank only.
        self._has_user_callbacks = bool(self.runtime.all_reduce_max([len(users)])[0])
        self._context.step = self.state.step
        self._notify("on_train_start")
        self.guard.start()
        self.meter.restart()
        try:
            stop_reason = self._run_steps(batches)
        except UserError as error:
            if error is self.loader.failure:
                self._save_for_lack_of_data()
            raise
        self._end()
        return stop_reason

    def _run_steps(self, batches: Iterator[StepBatch]) -> str | None:
        batch, stop_reason, is_sound = self._next(batches), None, None
        while batch is not None and not stop_reason:
            began = time.perf_counter()
            self._context.step = step = self.state.step + 1
            self._watchdog.now(f"computing step {step}")
            self._notify("on_step_start")
            batch = self.loader.sync_failed_samples(batch, is_sound)
            if self.rollouts:
                batch = self.rollouts.for_training(batch, step, batches)
            self.meter.add(step, batch, self.train_step(batch, step))
            self.state.step = step
            self.loader.trained(batch)
            # The device is still at work while the next batch comes and the hosts agree.
            batch = self._next(batches)
            self._notify("on_step_end")
            signals = self._all_reduce_signals(batch, time.perf_counter() - began)
            is_sound = signals.next_batch.is_sound
            stop_reason = self._after_step(signals, batch)
        return stop_reason

    def _end(self) -> None:
        self.loader.finish_features()
        self._notify("on_train_end")

    def _save_for_lack_of_data(self) -> None:
        """Log and save the last step that was trained, since the next batch cannot be loaded."""
        self._context.step = step = self.state.step
        metrics = {}
        if self.meter.has_unread_steps:
            signals = self._all_reduce_signals(None, step_seconds=0)
            metrics = self.meter.read(signals.data_wait_seconds, signals.peak_memory)
            self._notify("on_log", metrics)
        if self._saved_step != step:
            self._save(metrics)
        self._end()
        if step and self.setup.config.exp_manager.create_checkpoint_callback:
            log.info("The run is saved after step %d. The same command goes on from there.", step)

    def train_step(self, batch: StepBatch, step: int) -> Tensor:
        """Queue a step on the device, and return its last update's results, for `StepMeter`."""
        self.runtime.seed(self.setup.config.model.seed, step)
        self.optimizer.zero_grad()
        batches = self._prepared(batch, train=True)
        results = self._update(batch, batches, step)
        for _ in range(1, self.objective.rollout.updates if self.objective.rollout else 1):
            self.optimizer.zero_grad()
            results = self._update(batch, batches, step)
        if self.reference:
            self.reference.after_step(self.chunks, step)
        self.objective.after_step(step)
        return results

    def _update(self, batch: StepBatch, batches: list[DeviceBatch], step: int) -> Tensor:
        totals = self._forward_backward(batch, batches, train=True)
        fields = self.totals.fields(totals)
        fields[SQUARED_GRAD_NORM] += self.optimizer.squared_grad_norm()
        self.runtime.all_reduce_sum(totals)
        # The gradients are still sums. The optimizer divides them by the whole step's weight.
        divisor = fields["weight"].sum()
        lr, loss = self.setup.schedule.learning_rate(step), fields["loss"].sum() / divisor
        update = self.optimizer.step(lr, fields[SQUARED_GRAD_NORM], divisor, loss)
        return torch.cat([update, totals])

    def validate(self) -> dict[str, float]:
        metrics = self._evaluate(self.loader.validation())
        if self._task_metrics and math.isfinite(metrics["loss"]):  # else nothing can be sampled
            metrics |= self._task_metrics.measure(taken=metrics)
        return {
            ("val_" if name.startswith("loss") else "eval_") + name: value
            for name, value in metrics.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint's manifest holds of the run. All ranks call this."""
        last_rank = self.setup.ranks.size - 1  # it is of the last stage, which computes the loss
        objective = self.runtime.broadcast(self.objective.state_dict(), source=last_rank)
        reference = {"reference": self.reference.identity} if self.reference else {}
        return {
            "progress": asdict(self.state),
            "optimizer": self.optimizer.counters(),
            "objective": objective | reference,
        }

    def shards(self) -> list[Shard]:
        """Return this rank's share of the trained weights, the optimizer and the reference."""
        reference = self.reference.shards() if self.reference else []
        return self.optimizer.shards(with_copies=False) + reference

    def restore(self, saved: Checkpoint) -> None:
        StoredTensors(saved.folder).fill(self.optimizer.shards(with_copies=True))
        self.optimizer.restore_counters(saved.manifest["optimizer"])
        self.objective.load_state_dict(saved.manifest["objective"])
        self.guard.had_finite_validation = "val_loss" in saved.manifest["metrics"]

    def _evaluate(self, batches: Iterator[StepBatch]) -> dict[str, float]:
        sampled = list[RolloutStats]()
        vectors = [
            self._forward_backward(batch, self._prepared(batch, train=False), train=False)
            for batch in (
                self.rollouts.for_validation(batches, sampled) if self.rollouts else batches
            )
        ]
        summed = self.runtime.all_reduce_sum(torch.stack(vectors)).cpu().numpy()
        metrics = self.totals.metrics(self.totals.on_host(list(summed)))
        return (self.rollouts.metrics(sampled) if self.rollouts else {}) | metrics

    def _loss_of(self, items: Ids) -> float:
        return self._evaluate(self.loader.once(items))["loss"]

    def _prepared(self, step: StepBatch, train: bool) -> list[DeviceBatch]:
        """Return this rank's micro-batches, with all that the loss needs beside the policy."""
        runs_twice = bool(self._teacher) or bool(self.reference and self.reference.is_live)
        if isinstance(step, SampledStep):
            batches = step.on_device
        else:
            batches = self.loader.on_device(step, keep_tower_output=runs_twice)
        self.model.encode_ahead(batches)
        for batch in batches:
            batch.outputs = frozenset(self.objective.outputs)
            batch.num_loss_items = int(self.objective.loss_weights(batch.host).sum())
        if self.reference:
            self.reference.attach_scores(self.chunks, batches)
        if self._teacher:
            self._teacher.attach_targets(batches)
        self.objective.prepare(batches, train)
        return batches

    def _forward_backward(self, step: StepBatch, batches: list[DeviceBatch], train: bool) -> Tensor:
        """Run the micro-batches, and return this rank's terms of the step's totals."""
        reports = run_schedule(self.chunks, batches, self._loss, train)
        self.loader.keep_features(batches)
        if reports and isinstance(step, SampledStep):  # only the last stage has reports
            reports += step.idle
        return self.totals.local_terms(step, batches, reports)

    def _loss(self, output: HeadOutput, batch: DeviceBatch) -> tuple[Tensor, LossReport]:
        losses, values = self.objective.loss(output, batch)
        report = self.totals.report(losses, values, batch)
        return losses.sum(), report

    def _after_step(self, signals: _HostSignals, upcoming: StepBatch | None) -> str | None:
        """Log, validate and save as far as they are due. Return the reason to stop, if any."""
        step, schedule = self.state.step, self.setup.schedule
        stop_reason = STOP_REASONS[int(signals.stop)]
        logs = schedule.logs_after(step) or stop_reason
        validates = schedule.validates_after(step) and not stop_reason
        if not (logs or validates or signals.checkpoint):
            return None
        metrics = self.meter.read(signals.data_wait_seconds, signals.peak_memory)
        if logs:
            metrics |= self.reference.take_metrics() if self.reference else {}
            self._notify("on_log", metrics)
        if validates:
            metrics = self._validate_and_report(metrics)
            stop_reason = early_stopping.EARLY_STOPPING if self._stops_early else None
        if self._has_user_callbacks:  # they may have answered the metrics with a request
            signals = self._all_reduce_signals(upcoming, step_seconds=0)
            stop_reason = stop_reason or STOP_REASONS[int(signals.stop)]
        if validates or signals.checkpoint or stop_reason:
            self._save(metrics)
        if validates:  # this comes after the save, so that a wrong name costs no training
            early_stopping.check_logged(self.setup.config.exp_manager, metrics)
        self.meter.restart()
        return stop_reason

    def _validate_and_report(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the step's metrics with those of a validation, if there is data for one."""
        scores = {}
        if len(self.setup.validation_items()):
            self._watchdog.now(f"validating step {self.state.step}")
            scores = self.validate()
        early_stopping.follow(self.setup.config.exp_manager, self.state, metrics | scores)
        # A callback could not sample from diverged weights.
        self.guard.check(scores, is_last=self._stops_early)
        if scores:
            self._notify("on_validation", scores)
        return metrics | scores

    @property
    def _stops_early(self) -> bool:
        is_stalled = early_stopping.has_stalled(self.setup.config.exp_manager, self.state)
        return is_stalled and self.state.step < self.setup.schedule.steps

    def _save(self, metrics: dict[str, float]) -> None:
        self._watchdog.now(f"saving step {self.state.step}", is_slow=True)
        self.guard.check(metrics)
        self._notify("on_checkpoint", metrics)
        self._context.checkpoint_requested, self._saved_step = False, self.state.step

    def _all_reduce_signals(self, upcoming: StepBatch | None, step_seconds: float) -> _HostSignals:
        self._watchdog.now(f"computing step {self.state.step}")
        is_finished = upcoming is None
        local = _HostSignals(
            stop=0
            if is_finished
            else self._stops.reason(step_seconds, self._context.stop_requested),
            checkpoint=self._context.checkpoint_requested,
            data_wait_seconds=self.meter.waited,
            peak_memory=peak_memory(self.runtime.machine.device),
            next_batch=BatchSignals.of(upcoming),
        )
        stop, save, wait, memory, *batch = self.runtime.all_reduce_max([*local[:4], *local[4]])
        return _HostSignals(stop, save, wait, memory, BatchSignals(*batch))

    def _next(self, batches: Iterator[StepBatch]) -> StepBatch | None:
        self._watchdog.now(f"loading the data of step {self.state.step + 1}")
        with self.meter.waiting_for_data():
            batch = next(batches, None)
        # Dynamic sampling leaves batches over.
        return batch if self.state.step < self.setup.schedule.steps else None

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self._context, *arguments)
            self._watchdog.tick()
