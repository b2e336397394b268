"""Rotary angles from explicit positions, with the scalings that transformers defines."""

from dataclasses import replace

import torch
from torch import Tensor

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.models.decoder_settings import check_length


class Rotary:
    def __init__(self, decoder: DecoderSpec, device: torch.device) -> None:
        width = int(decoder.kv_channels * decoder.rotary_percentage)
        frequencies = 1.0 / decoder.rotary_base ** (torch.arange(0, width, 2) / width)
        self._factor = 1.0  # YaRN lengthens the rotating part of queries and keys
        if decoder.rope_scaling:
            frequencies, self._factor = _scaled(decoder)
        self._decoder, self._frequencies = decoder, frequencies.to(device)
        self._axes = _axes(decoder, len(frequencies)).to(device) if decoder.mrope_section else None

    @classmethod
    def of_sliding_layers(cls, decoder: DecoderSpec, device: torch.device) -> "Rotary | None":
        if (base := decoder.sliding_rotary_base) is None:
            return None
        return cls(replace(decoder, rotary_base=base, rope_scaling={}), device)

    def of_batch(self, batch: DeviceBatch) -> Tensor:
        """Return the rotation of a micro-batch. Without grids, M-RoPE is the ordinary one."""
        grids = batch.host.grid_positions
        if self._decoder.rope_scaling:  # an answer may grow past the length of any sample
            positions = batch.host.positions if grids is None else grids
            check_length(self._decoder, int(positions.max()) + 1, "The prompt with its answer")
        if self._axes is None or grids is None:
            return self.rotation(batch.put(batch.host.positions))
        return self.rotation(batch.put(grids.T).index_select(1, self._axes))

    def rotation(self, positions: Tensor) -> Tensor:
        """Return float32 cosines and sines [2, tokens, 1, frequencies].

        The positions are [tokens], or [tokens, frequencies] if each frequency has its own.
        """
        angles = positions.reshape(len(positions), 1, -1).float() * self._frequencies
        return torch.stack([angles.cos(), angles.sin()]) * self._factor


def _axes(decoder: DecoderSpec, count: int) -> Tensor:
    """Return for each frequency the axis that it goes by: 0 for time, 1 for rows, 2 for columns."""
    if not decoder.mrope_interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(decoder.mrope_section))
    axes = torch.zeros(count, dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * decoder.mrope_section[axis] : 3] = axis
    return axes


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
