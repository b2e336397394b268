"""The root of the configuration, with the settings of the trainer and of the run's folder."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.typed import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Probability,
    Rule,
)

_CLOCK = re.compile(r"\d+(:\d+){2,3}|\d+(\.\d+)?")
Duration = Annotated[
    str, Rule("seconds or [DD:]HH:MM:SS", lambda text: _CLOCK.fullmatch(text) is not None)
]
Mode = Literal["auto", "min", "max"]


def seconds(duration: str) -> float:
    """Convert a duration, in seconds or as [DD:]HH:MM:SS, to seconds."""
    parts = reversed(duration.split(":"))
    return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


@dataclass(kw_only=True, slots=True)
class TrainerConfig:
    devices: PositiveInt | Literal[-1, "auto"] | None = None
    """The number of processes per node; -1 or `auto` starts one per GPU. Null takes the number from
    torchrun or srun, and without them is 1."""
    num_nodes: PositiveInt | None = None
    """The number of nodes. Null takes it from torchrun or srun."""
    accelerator: Literal["auto", "gpu", "cpu"] = "auto"
    """The kind of device. `auto` takes GPUs if there are any."""
    precision: Literal["bf16", "bf16-mixed", "16", "16-mixed", "32", "32-true"] | None = None
    """The compute precision. Null is bf16 on GPUs and 32 on CPUs. Master weights are always
    float32."""
    max_steps: PositiveInt | Literal[-1] | None = None
    """The number of optimizer steps. If `max_epochs` is set too, the lower limit counts. Without
    either, a run has one epoch."""
    max_epochs: PositiveFloat | Literal[-1] | None = None
    """Passes over the data; may be fractional."""
    max_time: Duration | None = None
    """Save and stop once a job has run this long. The same command resumes the run."""
    gradient_clip_val: NonNegativeFloat | None = 1.0
    """Largest gradient norm; 0 or null turns clipping off."""
    log_every_n_steps: PositiveInt = 1
    """Steps between logged metrics. The first and the last step are always logged."""
    val_check_interval: PositiveInt | Probability | None = 100
    """The steps between two validations, each of which also saves a checkpoint. A number with a
    decimal point is a share of an epoch. Null validates only at the end."""
    limit_val_batches: NonNegativeInt | Probability | None = 50
    """The maximum number of global batches in a validation. A number with a decimal point is a
    share of the validation data. Null takes all."""
    max_skipped_steps: PositiveInt = 5
    """Stop after this many steps in a row with a non-finite loss or gradient."""
    timeout_seconds: PositiveFloat = 600
    """How long a rank waits for the others before it ends the job."""
    startup_timeout_seconds: PositiveFloat = 3600
    """How long a rank waits for the others during rendezvous and loading, when some may still be
    indexing or downloading."""
    slurm_margin_seconds: NonNegativeFloat = 300
    """Save and stop this long before the end of the Slurm allocation."""


@dataclass(kw_only=True, slots=True)
class CheckpointConfig:
    monitor: str = "auto"
    """The metric of `metrics.jsonl` that says which checkpoint is best. `auto` is early stopping's
    if that names one, else `eval_reward` under GRPO, and else `val_loss`."""
    mode: Mode = "auto"
    """Whether a low or a high value of `monitor` is better. `auto` is `min` for `step` and for a
    name with `loss` in it, and else `max`."""
    save_top_k: NonNegativeInt | Literal[-1] = 10
    """How many of the best checkpoints to keep beside the latest; -1 keeps all."""
    every_n_train_steps: NonNegativeInt | None = None
    """Also save at multiples of this step."""
    train_time_interval: Duration | None = None
    """Also save this long after the previous save."""
    async_save: bool = True
    """Write checkpoints while training goes on, from a copy of each rank's shards in host
    memory."""


@dataclass(kw_only=True, slots=True)
class EarlyStoppingConfig:
    patience: PositiveInt | None = None
    """End the run after this many validations in a row without improvement. Setting it turns
    early stopping on. Null is 10."""
    monitor: str = "auto"
    """The metric of `metrics.jsonl` that must improve. `auto` is the checkpoints' `monitor`."""
    mode: Mode = "auto"
    """Whether a low or a high value of `monitor` is better, as for the checkpoints."""
    min_delta: NonNegativeFloat = 0.001
    """A gain counts as an improvement only if it is larger than this."""


@dataclass(kw_only=True, slots=True)
class WandbConfig:
    project: str | None = None
    """The Weights & Biases project."""
    name: str | None = None
    """The run's name in Weights & Biases."""


@dataclass(kw_only=True, slots=True)
class ExpManagerConfig:
    explicit_log_dir: str | None = None
    """The run's folder. Null is `{exp_dir}/{name}`."""
    exp_dir: str | None = None
    """The folder that holds the runs' folders. Null is `nemo_experiments`."""
    name: str = "nemo_neva"
    """The run's name."""
    resume_if_exists: bool = True
    """Continue from the folder's newest whole checkpoint. If false, a used folder is refused."""
    resume_ignore_no_checkpoint: bool = True
    """Start afresh if the run's folder has no checkpoint. If false, such a folder is refused."""
    resume_from_checkpoint: str | None = None
    """A checkpoint or another run to continue from, until this run has a later checkpoint."""
    create_checkpoint_callback: bool = True
    """Whether to save checkpoints at all."""
    checkpoint_callback_params: CheckpointConfig = field(default_factory=CheckpointConfig)
    create_early_stopping_callback: bool | None = None
    """End the run when a metric has stopped improving. Null: only if `patience` is set."""
    early_stopping_callback_params: EarlyStoppingConfig = field(default_factory=EarlyStoppingConfig)
    create_tensorboard_logger: bool = True
    """Write TensorBoard events to `RUN/tensorboard`."""
    create_wandb_logger: bool = False
    """Log to Weights & Biases; needs the `wandb` extra."""
    wandb_logger_kwargs: WandbConfig = field(default_factory=WandbConfig)
    profile_steps: list[PositiveInt] | None = None
    """Steps of which to write a profiler trace to `RUN/profile`."""

    @property
    def run_folder(self) -> Path:
        default = Path(self.exp_dir or "nemo_experiments") / self.name
        return Path(self.explicit_log_dir or default).expanduser()


@dataclass(kw_only=True, slots=True)
class Config:
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    exp_manager: ExpManagerConfig = field(default_factory=ExpManagerConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
