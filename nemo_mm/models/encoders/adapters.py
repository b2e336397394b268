"""LoRA on torch's own linear layers, which every rank holds whole, as those of a tower."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_mm.config.model_spec import LoraSpec, ModelSpec
from nemo_mm.models.family import VisionEncoder, family_of


class WholeAdapter(nn.Module):
    def __init__(self, inputs: int, outputs: int, lora: LoraSpec, dropout: float) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(lora.rank, inputs))
        self.up = nn.Parameter(torch.empty(outputs, lora.rank))
        self._scale, self._dropout = lora.scale, dropout

    def forward(self, hidden: Tensor) -> Tensor:
        middle = F.linear(F.dropout(hidden, self._dropout, self.training), self.down)
        return F.linear(middle * self._scale, self.up)


def attach_adapters(layers: Iterable[Any], lora: LoraSpec, dropout: float) -> None:
    """Give each linear layer an adapter named `lora`. It keeps its class and its weights' names."""
    for layer in layers:
        # The Conv1D of GPT-2 and its like is a linear layer whose weight is [inputs, outputs].
        outputs, inputs = layer.weight.shape[:: 1 if isinstance(layer, nn.Linear) else -1]
        layer.lora = WholeAdapter(inputs, outputs, lora, dropout)
        layer.register_forward_hook(_add_adapter)


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.lora(inputs[0])


def build_encoder(spec: ModelSpec, recompute: bool, dropout: float = 0.0) -> VisionEncoder:
    """Build the family's encoder, with any adapters on it."""
    encoder = family_of(spec).build_encoder(spec, recompute)
    if spec.lora:
        attach_adapters(map(encoder.get_submodule, spec.lora.others), spec.lora, dropout)
    return encoder
