"""TensorBoard, and Weights & Biases."""

import importlib.util
from dataclasses import asdict
from pathlib import Path

from nemo_mm.config.schema import Config
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.files import fingerprint, write_text
from nemo_mm.weights.model_card import TRACKER_LINK


class TensorBoard:
    def __init__(self, run: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(run / "tensorboard"), purge_step=resumed_step + 1, flush_secs=20
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, config: Config) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise ConfigError("exp_manager.create_wandb_logger=true needs `pip install wandb`.")
        import wandb

        manager = config.exp_manager
        try:
            self._run = wandb.init(
                project=manager.wandb_logger_kwargs.project,
                name=manager.wandb_logger_kwargs.name or manager.name,
                dir=manager.run_folder,
                config=asdict(config),
                id=fingerprint(manager.run_folder.resolve())[:16],  # a requeued job joins its run
                resume="allow",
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

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step} | metrics)

    def close(self) -> None:
        self._run.finish()
