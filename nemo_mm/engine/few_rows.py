"""Multiply a few rows by a large weight, as each step of generation does."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROWS = range(4, 65)
_LEAST_WEIGHTS = 1 << 18
_HAS_KERNEL = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability().startswith("AVX")
)


def has_quicker_way(hidden: Tensor, weight: Tensor) -> bool:
    return (
        _HAS_KERNEL
        and hidden.is_cpu
        and hidden.shape[:-1].numel() in _ROWS
        and not torch.is_grad_enabled()
        and type(weight) in (Tensor, nn.Parameter)
        and hidden.dtype == weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and weight.is_contiguous()
    )


def linear(hidden: Tensor, weight: Tensor) -> Tensor:
    """Return [..., outputs] for [..., inputs] and the weight [outputs, inputs].

    A CPU's BLAS first copies the weight into a layout of its own, which for a few rows takes as
    long as the product. So the operands change places, and oneDNN reads the weight where it lies.
    The result is then a transposed view.
    """
    if not has_quicker_way(hidden, weight):
        return F.linear(hidden, weight)
    *rows, width = hidden.shape
    kernel = torch.ops.mkldnn._linear_pointwise.default
    swapped = kernel(weight, hidden.reshape(-1, width), None, "none", [], "")
    return swapped.t().view(*rows, -1)
