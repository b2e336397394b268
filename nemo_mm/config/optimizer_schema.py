"""The settings of the optimizer and its schedule, under `model.optim`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from nemo_mm.config.typed import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    Probability,
    ProbabilityBelowOne,
    Rule,
)
from nemo_mm.errors import ConfigError

Betas = Annotated[
    list[ProbabilityBelowOne], Rule("two numbers below 1", lambda pair: len(pair) == 2)
]


@dataclass(kw_only=True, slots=True)
class ScheduleConfig:
    name: Literal["CosineAnnealing", "WarmupAnnealing", "Constant"] = "CosineAnnealing"
    """The decay after the warm-up: `CosineAnnealing` is a half cosine to `min_lr`,
    `WarmupAnnealing` a straight line to `min_lr`, and `Constant` no decay."""
    warmup_steps: NonNegativeInt | None = None
    """The number of warm-up steps, in which step s has the learning rate `lr * s / (warmup_steps +
    1)`. It counts only while `warmup_ratio` is null."""
    warmup_ratio: Probability | None = None
    """The warm-up as a share of all steps. If set, it wins over `warmup_steps`."""
    constant_steps: NonNegativeInt = 0
    """The number of steps at the end of the run that stay at `min_lr`."""
    min_lr: NonNegativeFloat = 0.0
    """The final learning rate."""


@dataclass(kw_only=True, slots=True)
class OptimizerConfig:
    name: Literal["fused_adam", "distributed_fused_adam", "adamw"] = "fused_adam"
    """The optimizer. All names mean AdamW, with its state sharded over the data-parallel ranks."""
    lr: PositiveFloat = 2e-3
    """The peak learning rate."""
    projector_lr: PositiveFloat | None = None
    """The projectors' peak learning rate. Null is `lr`, or a tenth of it with LoRA."""
    encoder_lr: PositiveFloat | None = None
    """The peak learning rate of the vision and audio encoders. Null is `lr`."""
    special_token_lr: PositiveFloat | None = None
    """The peak learning rate of added tokens' embeddings, which train even in a frozen language
    model. Null is `lr`."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It is not applied to biases and norms."""
    betas: Betas = field(default_factory=lambda: [0.9, 0.95])
    """Adam's decay rates."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    overlap_grad_sync: bool | Literal["auto"] = "auto"
    """Reduce gradients across ranks during the backward pass. `auto` does so if there are several
    data-parallel ranks."""
    overlap_param_sync: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_sync`."""
    bucket_cap_mb: PositiveFloat | None = None
    """The size of one bucket of float32 gradients under `overlap_grad_sync`, in MiB. Null leaves it
    to Megatron."""
    sched: ScheduleConfig = field(default_factory=ScheduleConfig)

    def __post_init__(self) -> None:
        if self.overlap_param_sync and not self.overlap_grad_sync:
            raise ConfigError(
                "model.optim.overlap_param_sync needs model.optim.overlap_grad_sync=true."
            )

    def overlaps_reduction(self, dp_size: int) -> bool:
        if self.overlap_grad_sync == "auto":
            return dp_size > 1 or self.overlap_param_sync
        return self.overlap_grad_sync
