"""The training objectives, one per file. The losses are also public, as pure functions."""

from nemo_mm.objectives.distill import distill_loss
from nemo_mm.objectives.dpo import dpo_loss
from nemo_mm.objectives.grpo import grpo_advantages, grpo_loss
from nemo_mm.objectives.kto import kto_loss
from nemo_mm.objectives.orpo import orpo_loss
from nemo_mm.objectives.reward import reward_loss
from nemo_mm.objectives.simpo import simpo_loss

__all__ = [
    "distill_loss",
    "dpo_loss",
    "grpo_advantages",
    "grpo_loss",
    "kto_loss",
    "orpo_loss",
    "reward_loss",
    "simpo_loss",
]
