"""Rotary angles from explicit positions, with the scalings that transformers defines."""

import torch
from torch import Tensor

from nemo_mm.config.decoder_shape import DecoderShape


class Rotary:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        width = int(shape.kv_channels * shape.rotary_percentage)
        frequencies = 1.0 / shape.rotary_base ** (torch.arange(0, width, 2) / width)
        factor = 1.0
        if shape.rope_scaling:
            frequencies, factor = _scaled(shape)
        self._frequencies = frequencies.to(device)
        # YaRN scales queries and keys alike, which comes to scaling their product.
        self.softmax_scale: float = factor**2 * shape.kv_channels**-0.5

    def rotation(self, positions: Tensor) -> Tensor:
        """[tokens] to cosines and sines [2, tokens, 1, half the rotating width], in float32."""
        angles = positions[:, None, None].float() * self._frequencies
        return torch.stack([angles.cos(), angles.sin()])


def _scaled(shape: DecoderShape) -> tuple[Tensor, float]:
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    base = {"rope_theta": shape.rotary_base, "partial_rotary_factor": shape.rotary_percentage}
    config = LlamaConfig(
        head_dim=shape.kv_channels,
        max_position_embeddings=shape.max_positions,
        rope_parameters=shape.rope_scaling | base,
    )
    return ROPE_INIT_FUNCTIONS[shape.rope_scaling["rope_type"]](config)
