"""Fetch the results of queued steps from the device, and turn them into metrics."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import Ids
from nemo_mm.data.verdict import list_problems
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.speed import peak_flops
from nemo_mm.training.state import TrainState
from nemo_mm.training.totals import BATCH_STATS, StepTotals

log = logging.getLogger(__name__)


class _QueuedStep(NamedTuple):
    number: int
    items: Ids
    result: Tensor
    """A device tensor of the three values of `Optimizer.step`, and then the step's totals."""


class StepMeter:
    """Times the steps between two readings, and ends a run whose updates keep being skipped."""

    def __init__(
        self, setup: TrainSetup, runtime: Runtime, totals: StepTotals, state: TrainState
    ) -> None:
        self._setup, self._runtime, self._totals, self._state = setup, runtime, totals, state
        self._unread: list[_QueuedStep] = []
        self.restart()

    def restart(self) -> None:
        self._began, self.waited = time.perf_counter(), 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += time.perf_counter() - began

    def add(self, step: int, items: Ids, result: Tensor) -> None:
        self._unread.append(_QueuedStep(step, items, result))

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
                self._count_skipped(step, bool(applied), bool(rescaled))
        tokens = [int(setup.data.corpus.lengths[step.items].sum()) for step in steps]
        peak = peak_flops(self._runtime.machine.device)
        return self._totals.metrics(totals) | {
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

    def _count_skipped(self, step: _QueuedStep, applied: bool, rescaled: bool) -> None:
        """Count a skipped update, and raise after too many in a row.

        A step that was skipped only to lower the fp16 loss scale is no sign of divergence.
        """
        state, corpus = self._state, self._setup.data.corpus
        state.skipped_steps += not applied
        state.skipped_in_a_row = 0 if applied or rescaled else state.skipped_in_a_row + 1
        if not state.skipped_in_a_row:
            return
        log.warning(
            "Step %d has a non-finite loss or gradient; its update is skipped.", step.number
        )
        if state.skipped_in_a_row >= self._setup.config.trainer.max_skipped_steps:
            samples = [corpus.problem(item, f"in step {step.number}") for item in step.items]
            raise JobError(
                f"{state.skipped_in_a_row} steps in a row had a non-finite loss or gradient. "
                f"The last held these samples:\n{list_problems(samples, limit=256)}\n"
                "Lower model.optim.lr, or look at the samples with `nemo-mm data show`; then "
                "start again, from the last checkpoint."
            )
