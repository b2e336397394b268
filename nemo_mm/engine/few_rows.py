"""Multiply a few rows by a large weight, as each step of generation does."""

import torch
from torch import Tensor

_ROWS = range(4, 17)
_LEAST_WEIGHTS = 1 << 18
_HAS_KERNEL = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability().startswith("AVX")
)


def suits(hidden: Tensor, weight: Tensor) -> bool:
    """Return whether `linear` is the quicker way to `hidden @ weight.T`."""
    return (
        _HAS_KERNEL
        and hidden.is_cpu
        and not torch.is_grad_enabled()
        and hidden.dtype == weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and weight.is_contiguous()
        and hidden.shape[:-1].numel() in _ROWS
    )


def linear(hidden: Tensor, weight: Tensor) -> Tensor:
    """Return [..., outputs] for [..., inputs] and the weight [outputs, inputs].

    A BLAS first copies its right operand into a layout of its own, which for a few rows takes as
    long as the product. So the operands change places, and oneDNN reads the weight where it lies.
    """
    rows = hidden.reshape(-1, hidden.shape[-1])
    swapped = torch.ops.mkldnn._linear_pointwise.default(weight, rows, None, "none", [], "")
    return swapped.T.contiguous().view(*hidden.shape[:-1], -1)
