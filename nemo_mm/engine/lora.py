"""LoRA on Megatron's parallel linear layers. Only the narrow middle crosses the tensor ranks.

Both products add into a tensor that the layer has made anyway: its output in the forward pass,
and its input's gradient in the backward pass. A separate addition would cost as much again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.model_spec import LoraSpec, ModelSpec
from nemo_mm.engine.split_adapters import spread_up


class LoraAdapter(nn.Module):
    """An adapter is split as its layer is: `up` beside a column-parallel layer, else `down`.

    `up` is split by rows, and `down` by columns. Where the layers that Megatron joins, such as q
    and v, each have an adapter of their own, `down` stacks theirs and `takes` keeps them apart.
    """

    def __init__(self, linear: Any, lora: LoraSpec, rank: int, dropout: float) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        self.down = nn.Parameter(torch.empty(rank, inputs))
        self.up = nn.Parameter(torch.empty(outputs, lora.rank))
        self.takes: Tensor | None
        self.register_buffer("takes", None, persistent=False)
        self._scale, self._dropout = lora.scale, dropout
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

    def forward(
        self, layer: Callable[[Tensor], tuple[Tensor, Any]], hidden: Tensor
    ) -> tuple[Tensor, Any]:
        """Run the layer on `hidden` [tokens, 1, inputs], and add the adapter's output."""
        if hidden.requires_grad and not (self._dropout and self.training):
            hidden, middle = _Down.apply(hidden, self.down)
        else:
            middle = F.linear(F.dropout(hidden, self._dropout, self.training), self.down)
        output, bias = layer(hidden)
        up = spread_up(self.up, self.takes)
        return _AddUp.apply(output, self._exchange(middle * self._scale), up), bias


def add_adapters(block: Any, spec: ModelSpec, dropout: float) -> None:
    """Attach adapters to the target layers, which keep their classes and their weights' names."""
    lora = spec.lora
    assert lora is not None
    for layer in block.layers:
        for name, linear in list(layer.named_modules()):
            if rank := lora.rank_of(f"decoder.layers.{layer.layer_number - 1}.{name}"):
                linear.lora = LoraAdapter(linear, lora, rank, dropout)
                linear.forward = partial(linear.lora, linear.forward)


class _Down(torch.autograd.Function):
    """This applies `down` and also passes the input on, so that both gradients come back here."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, down)
        return hidden, F.linear(hidden, down)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        hidden, down = ctx.saved_tensors
        for_hidden, for_middle = gradients[0], gradients[1][:, 0]
        for_hidden[:, 0].addmm_(for_middle, down)
        return for_hidden, for_middle.T @ hidden[:, 0]


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, middle: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(middle, up)
        # No backward pass reads the layer's output. Autograd cannot know that, and forbids
        # changing the views that Megatron's collectives return, so we go past it through `data`.
        total = output.data
        total[:, 0].addmm_(middle[:, 0], up.T)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (middle, up), (upstream,) = ctx.saved_tensors, gradients
        return upstream, (upstream[:, 0] @ up)[:, None], upstream[:, 0].T @ middle[:, 0]
