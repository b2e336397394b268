"""Log metrics to Weights & Biases."""

import importlib.util
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from nemo_mm.checkpoint.model_card import TRACKER_LINK
from nemo_mm.config.schema import Config
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.training.callbacks.logger import MetricsLogger
from nemo_mm.utils.files import fingerprint, write_text


class Wandb(MetricsLogger):
    def __init__(self, config: Config) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise ConfigError("exp_manager.create_wandb_logger=true needs `pip install wandb`.")
        import wandb

        self._starts_service = wandb.run is None
        manager = config.exp_manager
        try:
            self._run = wandb.init(
                project=manager.wandb_logger_kwargs.project,
                name=manager.wandb_logger_kwargs.name or manager.name,
                dir=manager.run_folder,
                config=asdict(config),
                id=fingerprint(manager.run_folder.resolve())[:16],  # a requeued job joins its run
                resume="allow",
                # A run that the user's script has opened must go on beside ours.
                reinit=None if self._starts_service else "create_new",
            )
        except wandb.Error as error:
            raise ConfigError(
                f"Weights & Biases did not start ({first_line(error)}). Log in, set "
                "WANDB_MODE=offline, or set exp_manager.create_wandb_logger=false."
            ) from error
        if self._run.url:  # the model card links to it
            write_text(manager.run_folder / TRACKER_LINK, self._run.url)
        # Its own step may never go back, which ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._run.finish()
        if self._starts_service:  # its process would outlive the run
            sys.modules["wandb"].teardown()
