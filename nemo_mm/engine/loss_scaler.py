"""The dynamic loss scale of fp16. It follows Megatron's rule, but never leaves the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig


class LossScaler:
    """The scaler multiplies a summed loss, so that fp16 gradients do not underflow.

    The initial scale in the settings and Megatron's floor of 1 are meant for a mean loss. So both
    are divided by the tokens of a full micro-batch, rounded up to a power of two.
    """

    scale: Tensor
    _growth: Tensor
    """The number of steps since the last overflow or doubling."""
    _allowance: Tensor
    """The number of overflows left before the scale halves."""

    def __init__(self, model: ModelConfig, device: torch.device) -> None:
        tokens = max(model.micro_batch_tokens or 0, model.encoder_seq_length)
        self._floor = 2.0 ** -(tokens - 1).bit_length()
        self._interval, self._hysteresis = model.native_amp_growth_interval, model.hysteresis
        self._device = device
        self.load_state_dict(
            {
                "scale": model.native_amp_init_scale * self._floor,
                "growth_tracker": 0,
                "hysteresis_tracker": model.hysteresis,
            }
        )

    def update(self, overflowed: Tensor) -> Tensor:
        """Adapt the scale. Return whether this was an overflow that a lower scale may yet cure."""
        self._growth = (self._growth + 1) * ~overflowed
        self._allowance = self._allowance - overflowed.float()
        shrinks, grows = overflowed & (self._allowance <= 0), self._growth == self._interval
        self.scale = self.scale.where(~shrinks, (self.scale / 2).clamp(min=self._floor))
        self.scale = self.scale.where(~grows, self.scale * 2)
        self._growth = self._growth.masked_fill(grows, 0)
        self._allowance = self._allowance.masked_fill(grows, self._hysteresis)
        return overflowed & (self.scale > self._floor)

    def state_dict(self) -> dict[str, float]:
        return {
            "scale": self.scale.item(),
            "growth_tracker": self._growth.item(),
            "hysteresis_tracker": self._allowance.item(),
        }

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        values = [float(state[name]) for name in ("scale", "growth_tracker", "hysteresis_tracker")]
        self.scale, self._growth, self._allowance = torch.tensor(values, device=self._device)
