"""The interface of a callback, through which side jobs follow a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nemo_mm.config.schema import Config
from nemo_mm.utils.registry import Registry, check_subclass


@dataclass
class TrainerContext:
    """What a callback knows about the run, and may ask of it."""

    config: Config
    rank: int
    max_steps: int
    step: int
    """The step at hand, counted from 1. At the start it is the step resumed from, or 0."""
    stop_requested: bool = False
    checkpoint_requested: bool = False

    @property
    def folder(self) -> Path:
        return self.config.exp_manager.run_folder

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def request_stop(self) -> None:
        """Save and stop after this step. It is enough that one rank asks."""
        self.stop_requested = True

    def request_checkpoint(self) -> None:
        """Save after this step. It is enough that one rank asks."""
        self.checkpoint_requested = True


class Callback:
    """Every rank calls these methods in the same order, with the same losses and metrics."""

    def on_train_start(self, run: TrainerContext) -> None:
        """The model is built, and resumed if there was a checkpoint."""

    def on_step_start(self, run: TrainerContext) -> None:
        """The step's batch is loaded."""

    def on_step_end(self, run: TrainerContext) -> None:
        """The step is queued. A GPU may still be at work on it, so there are no metrics yet."""

    def on_log(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        """A step's metrics are known. That is every `trainer.log_every_n_steps` steps."""

    def on_validation(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        """A validation has ended. Its metrics begin with `val_` or `eval_`."""

    def on_checkpoint(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        """A checkpoint is due. It is written in the background."""

    def on_train_end(self, run: TrainerContext) -> None:
        """The run has finished or stopped, and its last checkpoint is whole."""

    def close(self) -> None:
        """Release files and connections. This is called after an error too."""


CALLBACKS: Registry[type[Callback]] = Registry("callback", dict)


def register_callback(name: str, callback: type[Callback]) -> None:
    """Add an instance of this class to runs: to a plugin's own, or from a script to all."""
    check_subclass(callback, Callback, "register_callback")
    CALLBACKS.register(name, callback)
