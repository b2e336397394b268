"""Apply rotary positions to heads. T counts tokens, H heads and G key heads; D is their width."""

from typing import Any

import torch
from torch import Tensor

from nemo_mm.engine.compiling import compiled_on_gpus


@compiled_on_gpus
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, ...]:
    """Turn the heads [T, H or G, D] by the angles, or back if `sign` is -1."""
    half, sin, rotated = cos.shape[-1], sign * sin, []
    for heads in (query, key):
        first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
        halves = (first * cos - second * sin, second * cos + first * sin)
        rotated.append(torch.cat([*(part.to(heads.dtype) for part in halves), rest], -1))
    return tuple(rotated)


class Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back, so only the angles are kept."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(rotation)
        return rotate(query, key, rotation[0], rotation[1], 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ((cos, sin),), (for_query, for_key) = ctx.saved_tensors, gradients
        return *rotate(for_query.contiguous(), for_key.contiguous(), cos, sin, -1), None
