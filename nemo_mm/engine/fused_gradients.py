"""Add a weight's gradient to its float32 sum inside the matrix product, without Apex.

That saves writing each gradient in 16 bits and reading it back, in every micro-batch.
"""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def add_weight_gradient(inputs: Tensor, upstream: Tensor, total: Tensor) -> None:
    """`inputs` [..., in] and `upstream` [..., out] are added to `total` [out, in]."""
    if inputs.numel():  # an expert may get no tokens
        wider: dict[str, Any] = {} if inputs.dtype == total.dtype else {"out_dtype": total.dtype}
        torch.addmm(total, upstream.flatten(0, -2).T, inputs.flatten(0, -2), **wider, out=total)


def install() -> None:
    """Megatron's linear layers know Apex's kernel only, so ours takes its name."""
    if not layers._grad_accum_fusion_available:
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=add_weight_gradient
        )
