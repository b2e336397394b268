"""LoRA on Megatron's parallel linear layers. Only the narrow middle crosses the tensor ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.architecture import LoraShape


class Adapter(nn.Module):
    """It is split as its layer is: `up` by rows beside a column-parallel one, else `down`."""

    def __init__(self, linear: Any, shape: LoraShape, dropout: float) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        self.down = nn.Parameter(torch.empty(shape.rank, inputs))
        self.up = nn.Parameter(torch.empty(outputs, shape.rank))
        self._scale, self._dropout = shape.scale, dropout
        is_column = isinstance(linear, tensor_parallel.ColumnParallelLinear)
        is_scattered = linear.config.sequence_parallel
        self._exchange = {
            (True, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (True, True): tensor_parallel.gather_from_sequence_parallel_region,
            (False, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            (False, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[is_column, is_scattered]
        # Each rank's copy of the whole matrix sees a part of the tokens.
        vars(self.down if is_column else self.up)["sequence_parallel"] = is_scattered

    def forward(self, hidden: Tensor) -> Tensor:
        middle = F.linear(F.dropout(hidden, self._dropout, self.training), self.down)
        return F.linear(self._exchange(middle * self._scale), self.up)


def add_adapters(block: Any, shape: LoraShape, dropout: float) -> None:
    """Through hooks, so that the layers keep their classes and their weights' names."""
    for layer in (layer for layer in block.layers if layer.layer_number - 1 in shape.layers):
        for linear in map(layer.get_submodule, shape.targets):
            linear.lora = Adapter(linear, shape, dropout)
            linear.register_forward_hook(_add_output)


def _add_output(
    linear: Any, inputs: tuple[Tensor], result: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    output, bias = result
    return output + linear.lora(inputs[0]), bias
