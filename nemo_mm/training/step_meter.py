"""Fetch the results of queued steps from the device, and turn them into metrics."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import Ids
from nemo_mm.engine.runtime import Runtime
from nemo_mm.training.divergence import DivergenceGuard, StepOutcome
from nemo_mm.training.sampled_step import SampledStep
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.speed import peak_flops
from nemo_mm.training.state import TrainState
from nemo_mm.training.totals import BATCH_STATS, StepTotals


class _QueuedStep(NamedTuple):
    number: int
    items: Ids
    tokens: int
    metrics: Mapping[str, float]
    """Those that the host has measured, such as of sampled completions."""
    result: Tensor
    """A device tensor of the three values of `Optimizer.step`, and then the step's totals."""


class StepMeter:
    """Times the steps between two readings, and tells the guard how each has gone."""

    def __init__(
        self,
        setup: TrainSetup,
        runtime: Runtime,
        totals: StepTotals,
        state: TrainState,
        guard: DivergenceGuard,
    ) -> None:
        self._setup, self._runtime, self._totals, self._state = setup, runtime, totals, state
        self._guard = guard
        self._unread: list[_QueuedStep] = []
        self.restart()

    def restart(self) -> None:
        self._began, self.waited = time.perf_counter(), 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += time.perf_counter() - began

    def add(self, step: int, batch: StepBatch, result: Tensor) -> None:
        metrics = batch.metrics if isinstance(batch, SampledStep) else {}
        self._unread.append(_QueuedStep(step, batch.items, batch.tokens, metrics, result))

    @property
    def has_unread_steps(self) -> bool:
        return bool(self._unread)

    def read(self, data_wait_seconds: float, peak_memory: float) -> dict[str, float]:
        """Wait for the device, and return the last step's metrics and the unread steps' speed."""
        setup, steps, self._unread = self._setup, self._unread, []
        results = torch.stack([step.result for step in steps]).cpu().numpy()
        seconds, flops = time.perf_counter() - self._began, 0.0
        for step, result in zip(steps, results, strict=True):
            grad_norm, applied, rescaled = result[:3].tolist()
            totals = self._totals.on_host([result[3:]])
            stats = BatchStats(*totals[BATCH_STATS].tolist())
            flops += setup.flops.total(stats)
            if stats.targets:
                loss = float(totals["loss"].sum() / max(totals["weight"].sum(), 1))
                self._guard.add(
                    StepOutcome(step.number, step.items, loss, bool(applied), bool(rescaled))
                )
        tokens = [step.tokens for step in steps]
        peak = peak_flops(self._runtime.machine.device)
        of_loss = self._totals.metrics(totals)
        return {"loss": of_loss["loss"], **steps[-1].metrics, **of_loss} | {
            "grad_norm": grad_norm,
            "lr": setup.schedule.learning_rate(steps[-1].number),
            "samples": len(steps[-1].items),
            "tokens": tokens[-1],
            "consumed_samples": self._state.consumed_samples,
            "skipped_steps": self._state.skipped_steps,
            "step_seconds": seconds / len(steps),
            "data_wait_seconds": data_wait_seconds / len(steps),
            "tokens_per_second": sum(tokens) / seconds,
            # These count the policy's arithmetic, without padding or recomputation.
            "model_flops_per_second": flops / seconds,
            **({"mfu": flops / seconds / (peak * setup.ranks.size)} if peak else {}),
            "peak_memory_gib": peak_memory / 2**30,
        }
