"""Supervised fine-tuning: the loss is the negative log-probability of every trained token."""

from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.objectives.base import Losses, Objective


class Sft(Objective):
    name = "sft"
    description = "supervised fine-tuning"

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        return output.sum_per_sequence(-output.log_probs), {}
