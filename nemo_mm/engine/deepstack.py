"""DeepStack: add further features of the tower to the residual stream, after the first layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def add_deepstack(block: Any, depth: int) -> None:
    """Let each of the model's first `depth` layers add its entry of `Segments.deepstack`."""
    for number, layer in enumerate(block.layers[:depth]):
        layer.register_forward_hook(partial(_add, number), with_kwargs=True)


def _add(number: int, layer: Any, arguments: Any, named: dict[str, Any], output: Any) -> Any:
    addends = named["packed_seq_params"].deepstack
    return (output[0] + addends[number], *output[1:]) if addends else output


def for_recomputed_layers(hidden: Tensor, addends: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the layers' input, and copies of the addends whose gradients go back through it.

    A recomputed layer runs a backward pass of its own. With the real addends, each such pass
    would go on through the tower, which allows only one.
    """
    copies = [addend.detach().requires_grad_() for addend in addends]
    return _HandBack.apply(copies, hidden, *addends), copies


class _HandBack(torch.autograd.Function):
    """Its backward pass comes after those of all layers, when the copies have their gradients."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], hidden: Tensor, *addends: Tensor) -> Tensor:
        ctx.copies = copies
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = [copy.grad for copy in ctx.copies]
        assert all(gradient is not None for gradient in found)
        return None, gradients[0], *found
