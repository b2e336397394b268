"""What is trained for: pure functions of log-probabilities and scores."""

from nemo_mm.objectives.dpo import dpo_loss
from nemo_mm.objectives.reward import reward_loss

__all__ = ["dpo_loss", "reward_loss"]
