"""Add a weight's gradient to its float32 sum inside the matrix product, without Apex.

That saves writing each gradient in 16 bits and reading it back, in every micro-batch.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import layers
from torch import Tensor

from nemo_mm.utils.patching import Patches


def add_weight_gradient(inputs: Tensor, upstream: Tensor, total: Tensor) -> None:
    """Add the product of `upstream` [..., out] and `inputs` [..., in] to `total` [out, in]."""
    if not inputs.numel():  # an expert may get no tokens
        return
    if total.is_cpu:  # which has no product from 16 bits into 32
        inputs, upstream = inputs.to(total.dtype), upstream.to(total.dtype)
    wider: dict[str, Any] = {} if inputs.dtype == total.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, upstream.flatten(0, -2).T, inputs.flatten(0, -2), **wider, out=total)


def _adds_in_place(weight: Tensor, is_fused: bool) -> bool:
    """Return whether the weight's gradient is added straight into its `main_grad`.

    `is_fused` is Megatron's `gradient_accumulation_fusion`, which a CPU can do without.
    """
    return hasattr(weight, "main_grad") and (is_fused or weight.is_cpu)


class WeightGradient:
    """A custom backward pass accumulates one weight's gradient in this object's `total`."""

    def __init__(self, weight: Tensor, is_fused: bool) -> None:
        self._weight, self._is_in_place = weight, _adds_in_place(weight, is_fused)
        self.total: Tensor = (
            vars(weight)["main_grad"] if self._is_in_place else torch.zeros_like(weight)
        )

    def for_autograd(self) -> Tensor:
        """Return the gradient to hand to autograd, once everything has been added to `total`."""
        if not self._is_in_place:
            return self.total
        # Megatron's hook must still get a gradient, to start the reduction. This one has no memory.
        weight = self._weight
        vars(weight)["grad_added_to_main_grad"] = True
        return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def look_up(weight: Tensor, rows: Tensor, is_fused: bool) -> Tensor:
    """Return these vocab rows of an embedding. If fused, the backward pass touches only them.

    A weight that is tied to the head must be fused in both places or in neither: once one of them
    has added in place, Megatron drops whatever gradient autograd brings.
    """
    if _adds_in_place(weight, is_fused):
        return _LookUp.apply(weight, rows)
    return F.embedding(rows, weight)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(rows)
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (rows,), gradient = ctx.saved_tensors, WeightGradient(ctx.weight, is_fused=True)
        gradient.total.index_add_(0, rows, gradients[0].float())
        return gradient.for_autograd(), None


def install(patches: Patches) -> None:
    """Register our kernel under the name of Apex's, the only one that Megatron's layers call."""
    if not layers._grad_accum_fusion_available:
        kernels = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
        patches.set(layers, "_grad_accum_fusion_available", True)
        patches.set(layers, "fused_weight_gradient_mlp_cuda", kernels)
