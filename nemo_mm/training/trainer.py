"""The training loop and its step. Losses are the objective's, and side jobs the callbacks'."""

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
from nemo_mm.models.build import LocalModel
from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.context import ObjectiveContext
from nemo_mm.training.dataloader import StepLoader
from nemo_mm.training.divergence import DivergenceGuard
from nemo_mm.training.reference_scorer import ReferenceScorer
from nemo_mm.training.setup import TrainSetup, relative_rate
from nemo_mm.training.speed import peak_memory
from nemo_mm.training.step_meter import StepMeter
from nemo_mm.training.stopping import STOP_REASONS, StopRequests
from nemo_mm.training.totals import SQUARED_GRAD_NORM, LossReport, StepTotals
from nemo_mm.training.watchdog import Watchdog


class _HostSignals(NamedTuple):
    """What the hosts all-reduce once a step. Each value becomes the largest of any rank."""

    stop: float
    """An index into `STOP_REASONS`, whose first entry is None."""
    checkpoint: float
    broken_in_next_batch: float
    data_wait_seconds: float
    peak_memory: float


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
    ) -> None:
        self.setup, self.runtime, self.model, self.loader = setup, runtime, model, loader
        self.state, self.objective, self.reference = loader.state, setup.objective, reference
        self._stops, self._watchdog = stops, watchdog
        self.chunks = wrap_for_training(model.chunks, setup.config.model.optim)
        rates = {
            weight: relative_rate(setup, place.key) for weight, place in model.placements.items()
        }
        self.optimizer = Optimizer(
            self.chunks, setup.config, runtime.machine, model.placements, rates
        )
        model.chunks[0].config.grad_scale_func = self.optimizer.scale_loss
        self.objective.setup(ObjectiveContext(setup, runtime, self.chunks))
        self.totals = StepTotals(setup, runtime)
        self.guard = DivergenceGuard(setup, runtime, self.state, self.optimizer, self._loss_of)
        self.meter = StepMeter(setup, runtime, self.totals, self.state, self.guard)
        self._context = TrainerContext(setup.config, setup.ranks.rank, setup.schedule.steps, 0)
        self._callbacks: Sequence[Callback] = ()
        self._has_user_callbacks = False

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
        batch, stop_reason, any_broken = self._next(batches), None, None
        while batch is not None and not stop_reason:
            began = time.perf_counter()
            self._context.step = step = self.state.step + 1
            self._watchdog.now(f"computing step {step}")
            self._notify("on_step_start")
            batch = self.loader.sync_failed_samples(batch, any_broken)
            self.meter.add(step, batch.items, self.train_step(batch, step))
            self.state.step = step
            self.state.consumed_samples += len(batch.items)
            # The device is still at work while the next batch comes and the hosts agree.
            batch = self._next(batches)
            self._notify("on_step_end")
            signals = self._all_reduce_signals(batch, time.perf_counter() - began)
            any_broken = bool(signals.broken_in_next_batch)
            stop_reason = self._after_step(signals, batch)
        self.loader.finish_features()
        self._notify("on_train_end")
        return stop_reason

    def train_step(self, batch: StepBatch, step: int) -> Tensor:
        """Queue one update on the device, and return its results there, for `StepMeter`."""
        self.runtime.seed(self.setup.config.model.seed, step)
        self.optimizer.zero_grad()
        totals = self._forward_backward(batch, train=True)
        fields = self.totals.fields(totals)
        fields[SQUARED_GRAD_NORM] += self.optimizer.squared_grad_norm()
        self.runtime.all_reduce_sum(totals)
        # The gradients are still sums. The optimizer divides them by the whole step's weight.
        divisor = fields["weight"].sum()
        lr, loss = self.setup.schedule.learning_rate(step), fields["loss"].sum() / divisor
        update = self.optimizer.step(lr, fields[SQUARED_GRAD_NORM], divisor, loss)
        if self.reference:
            self.reference.after_step(self.chunks, step)
        self.objective.after_step(step)
        return torch.cat([update, totals])

    def validate(self) -> dict[str, float]:
        metrics = self._evaluate(self.loader.validation())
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
        vectors = [self._forward_backward(batch, train=False) for batch in batches]
        summed = self.runtime.all_reduce_sum(torch.stack(vectors)).cpu().numpy()
        return self.totals.metrics(self.totals.on_host(list(summed)))

    def _loss_of(self, items: Ids) -> float:
        return self._evaluate(self.loader.once(items))["loss"]

    def _forward_backward(self, step: StepBatch, train: bool) -> Tensor:
        """Run this rank's micro-batches, and return its terms of the step's totals."""
        runs_twice = bool(self.reference and self.reference.is_live)
        batches = self.loader.on_device(step, keep_tower_output=runs_twice)
        self.model.encode_ahead(batches)
        for batch in batches:
            batch.outputs = frozenset(self.objective.outputs)
            batch.num_loss_items = int(self.objective.loss_weights(batch.host).sum())
        if self.reference:
            self.reference.attach_scores(self.chunks, batches)
        self.objective.prepare(batches, train)
        reports = run_schedule(self.chunks, batches, self._loss, train)
        self.loader.keep_features(batches)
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
        if validates and len(self.setup.validation_items()):
            self._watchdog.now(f"validating step {step}")
            metrics = metrics | (scores := self.validate())
            self.guard.check(scores)  # a callback could not sample from diverged weights
            self._notify("on_validation", scores)
        if self._has_user_callbacks:  # they may have answered the metrics with a request
            signals = self._all_reduce_signals(upcoming, step_seconds=0)
            stop_reason = stop_reason or STOP_REASONS[int(signals.stop)]
        if validates or signals.checkpoint or stop_reason:
            self._watchdog.now(f"saving step {step}", is_slow=True)
            self.guard.check(metrics)
            self._notify("on_checkpoint", metrics)
            self._context.checkpoint_requested = False
        self.meter.restart()
        return stop_reason

    def _all_reduce_signals(self, upcoming: StepBatch | None, step_seconds: float) -> _HostSignals:
        self._watchdog.now(f"computing step {self.state.step}")
        is_finished = upcoming is None
        local = _HostSignals(
            stop=0
            if is_finished
            else self._stops.reason(step_seconds, self._context.stop_requested),
            checkpoint=self._context.checkpoint_requested,
            broken_in_next_batch=len(upcoming.broken) if upcoming else 0,
            data_wait_seconds=self.meter.waited,
            peak_memory=peak_memory(self.runtime.machine.device),
        )
        return _HostSignals(*self.runtime.all_reduce_max(local))

    def _next(self, batches: Iterator[StepBatch]) -> StepBatch | None:
        self._watchdog.now(f"loading the data of step {self.state.step + 1}")
        with self.meter.waiting_for_data():
            return next(batches, None)

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self._context, *arguments)
            self._watchdog.tick()
