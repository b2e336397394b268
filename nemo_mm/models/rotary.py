"""Rotary angles from explicit positions, with the scalings that transformers defines."""

import torch
from torch import Tensor

from nemo_mm.config.model_spec import DecoderSpec


class Rotary:
    def __init__(self, decoder: DecoderSpec, device: torch.device) -> None:
        width = int(decoder.kv_channels * decoder.rotary_percentage)
        frequencies = 1.0 / decoder.rotary_base ** (torch.arange(0, width, 2) / width)
        factor = 1.0
        if decoder.rope_scaling:
            frequencies, factor = _scaled(decoder)
        self._frequencies = frequencies.to(device)
        # YaRN scales queries and keys alike, which comes to scaling their product.
        self.softmax_scale: float = factor**2 * decoder.kv_channels**-0.5

    def rotation(self, positions: Tensor) -> Tensor:
        """Map positions [tokens] to float32 cosines and sines [2, tokens, 1, rotary width / 2]."""
        angles = positions[:, None, None].float() * self._frequencies
        return torch.stack([angles.cos(), angles.sin()])


def _scaled(decoder: DecoderSpec) -> tuple[Tensor, float]:
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    base = {"rope_theta": decoder.rotary_base, "partial_rotary_factor": decoder.rotary_percentage}
    config = LlamaConfig(
        head_dim=decoder.kv_channels,
        max_position_embeddings=decoder.max_positions,
        rope_parameters=decoder.rope_scaling | base,
    )
    return ROPE_INIT_FUNCTIONS[decoder.rope_scaling["rope_type"]](config)
