"""Keep diverged weights out of checkpoints, and end their run with a way back.

A step's loss judges the weights of the step before. So a checkpoint is *trusted* only once a later
step has gone well, and until then it pushes out no other. What can be seen earlier, without a pass
of the model, is checked before the checkpoint is written.
"""

import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from nemo_mm.checkpoint import manifest
from nemo_mm.data.sample import Ids
from nemo_mm.data.verdict import list_problems
from nemo_mm.engine.optimizer import Optimizer
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.state import TrainState

log = logging.getLogger(__name__)

# These are factors over a weight's peak at the job's start, which counts as 1 if it is smaller.
_DIVERGED_WEIGHTS = 1000
_DOUBTFUL_WEIGHTS = 10
# This is a factor over the job's first loss, or over that of a blind guess if that is higher.
_DOUBTFUL_LOSS = 2


class StepOutcome(NamedTuple):
    number: int
    items: Ids
    loss: float
    applied: bool
    rescaled: bool
    """Whether the update was skipped only to lower the fp16 loss scale, which is no bad sign."""


class DivergenceGuard:
    """All ranks call its methods together, with the same arguments."""

    def __init__(
        self,
        setup: TrainSetup,
        runtime: Runtime,
        state: TrainState,
        optimizer: Optimizer,
        loss_of: Callable[[Ids], float],
    ) -> None:
        self._setup, self._runtime, self._state = setup, runtime, state
        self._optimizer, self._loss_of = optimizer, loss_of
        self.trusted_step = state.step - 1
        """The checkpoints up to this step are trusted."""
        self.wait_for_saves: Callable[[], None] = lambda: None
        self.had_finite_validation = False
        self._latest: StepOutcome | None = None
        self._last_update: StepOutcome | None = None
        self._loss_limit: float | None = None
        self._first_peaks = torch.empty(0, 3)
        self._first_step = self._checked_step = state.step

    def start(self) -> None:
        """Note the weights' sizes. A model may come with large values, or NaN in unused rows."""
        self._first_peaks = self._optimizer.peaks()

    def add(self, step: StepOutcome) -> None:
        """Take note of a step, and raise after too many skipped updates in a row."""
        state, self._latest = self._state, step
        state.skipped_steps += not step.applied
        state.skipped_in_a_row = 0 if step.applied or step.rescaled else state.skipped_in_a_row + 1
        if step.applied:
            self._last_update = step
            guess = math.log(self._setup.vocabulary.size)
            self._loss_limit = self._loss_limit or _DOUBTFUL_LOSS * max(abs(step.loss), guess)
            if step.loss <= self._loss_limit:
                self.trusted_step = step.number - 1
        if not state.skipped_in_a_row:
            return
        log.warning(
            "Step %d has a non-finite loss or gradient; its update is skipped.", step.number
        )
        if state.skipped_in_a_row >= self._setup.config.trainer.max_skipped_steps:
            self._fail(self._skips(), self._growth() > _DIVERGED_WEIGHTS or self._has_broken())

    def check(self, validation: Mapping[str, float], is_last: bool = False) -> None:
        """Raise if the present weights must not be saved. This waits for the device."""
        state = self._state
        if self._checked_step == state.step:
            return
        self._checked_step = state.step
        is_last |= state.step == self._setup.schedule.steps
        growth = self._growth()
        if growth == math.inf:
            self._fail("The weights or the optimizer's state are no longer finite.")
        if growth > _DIVERGED_WEIGHTS:
            self._fail(f"Weights have grown by a factor of {growth:.2g}.")
        is_doubtful = self._check_validation(validation) or state.skipped_in_a_row > 0
        if is_last:  # no later step will judge these weights
            is_doubtful |= growth > _DOUBTFUL_WEIGHTS or self._runtime.machine.dtype == torch.half
        if is_doubtful and self._has_broken():
            self._fail("The loss is no longer finite, even for samples that have just trained.")
        if is_last and state.skipped_in_a_row and not self._last_update:
            self._fail(self._skips(), blames_weights=False)
        if is_last:
            self._trust_last_step()

    def _check_validation(self, validation: Mapping[str, float]) -> bool:
        """Return whether its loss is not finite. That may be a sample's fault, if it never was."""
        if "val_loss" not in validation:
            return False
        if math.isfinite(validation["val_loss"]):
            self.had_finite_validation = True
            return False
        if self.had_finite_validation:
            self._fail("The validation loss is no longer finite.")
        log.warning("The validation loss of step %d is not finite.", self._state.step)
        return True

    def _trust_last_step(self) -> None:
        if not self._last_update or self.trusted_step == self._last_update.number - 1:
            self.trusted_step = self._state.step
        else:
            log.warning(
                "The loss has risen to %.3g, so no checkpoint after step %d has pushed out an "
                "earlier one. Is model.optim.lr too high?",
                self._last_update.loss,
                self.trusted_step,
            )

    def _growth(self) -> float:
        """Return the most that a weight's peak has grown, or inf for newly non-finite state."""
        first, now = self._first_peaks, self._optimizer.peaks()
        growth: Tensor = now.where(now.isfinite(), math.inf) / first.clamp(min=1)
        growth[:, 1:] = growth[:, 1:].where(growth[:, 1:].isinf(), 0)  # moments may grow freely
        return self._runtime.all_reduce_max([max(growth[first.isfinite()].tolist(), default=0)])[0]

    def _has_broken(self) -> bool:
        """Tell bad weights from bad samples, by samples whose loss is known to have been finite."""
        known = self._last_update
        return known is not None and not math.isfinite(self._loss_of(known.items))

    def _skips(self) -> str:
        count = self._state.skipped_in_a_row
        steps = "1 step" if count == 1 else f"{count} steps in a row"
        return f"{steps} had a non-finite loss or gradient."

    def _fail(self, cause: str, blames_weights: bool = True) -> NoReturn:
        step = self._latest.number if self._latest else self._state.step
        items, corpus = self._latest.items if self._latest else (), self._setup.data.corpus
        samples = [corpus.problem(item, f"in step {step}") for item in items]
        self.wait_for_saves()
        with self._runtime.raise_on_all_ranks():
            if self._runtime.is_rank_zero:
                if blames_weights:
                    self._set_aside_untrusted()
                raise JobError(
                    f"Training has diverged at step {step}. {cause} That step held these samples:\n"
                    f"{list_problems(samples, limit=256)}\n{self._way_back(blames_weights)}"
                )
        raise AssertionError("rank 0 has raised on all ranks")

    def _set_aside_untrusted(self) -> None:
        """Set aside this job's checkpoints that no step has vouched for."""
        for folder in manifest.checkpoint_folders(self._setup.config.exp_manager.run_folder):
            if manifest.step_of(folder) > max(self.trusted_step, self._first_step):
                new_name = manifest.set_aside(folder, "diverged").name
                log.warning("No step went well after %s. It is set aside as %s.", folder, new_name)

    def _way_back(self, blames_weights: bool) -> str:
        manager = self._setup.config.exp_manager
        folders = manifest.checkpoint_folders(manager.run_folder)
        start = folders[0] if folders else manager.resume_from_checkpoint or "the beginning"
        way = "Lower model.optim.lr, or mend the samples (`nemo-mm data show` prints them)."
        if not blames_weights and self._last_update:
            way += " The weights still give a finite loss for other samples."
        way += f" Then start the job again: it goes on from {start}."
        if folders and not self._last_update:
            way += " If the samples are sound, that checkpoint is not: move it away first."
        return way
