"""Attention for a tower that takes all its images as one packed sequence.

In shapes, T counts the patches and H the heads. D is a head's width.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from nemo_mm.engine.machine import Machine


class Spans(NamedTuple):
    """Cuts a packed sequence into frames or windows, whose patches see only each other."""

    lengths: list[int]
    cu_seqlens: Tensor

    @classmethod
    def of(cls, lengths: list[int], put: Callable[[NDArray[Any]], Tensor]) -> "Spans":
        return cls(lengths, put(np.cumsum([0, *lengths], dtype=np.int32)))


class TowerAttention(nn.Module):
    """Unlike transformers' attention, this reads no length from the device, and so never waits."""

    def __init__(self, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, head_width
        self.uses_flash = False

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        """Attend in both directions within each span. All tensors are [T, H, D]."""
        kernel = flash_attention if self.uses_flash else plain_attention
        return kernel(query, key, value, spans)


def choose_tower_kernels(model: nn.Module, machine: Machine) -> None:
    """Give the model's towers the variable-length kernel, if its decoder has a fused one."""
    for module in model.modules():
        if isinstance(module, TowerAttention):
            fits = module.head_width <= 256 and module.head_width % 8 == 0
            module.uses_flash = fits and machine.attention != "sdpa"


def plain_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
    """Run SDPA, with neighbouring spans of one length as a batch."""
    batches = [(len(list(run)), length) for length, run in groupby(spans.lengths)]
    parts = (x.split([count * length for count, length in batches]) for x in (query, key, value))
    outputs = []
    for shape, *tensors in zip(batches, *parts, strict=True):
        heads = (x.unflatten(0, shape).transpose(1, 2) for x in tensors)  # [spans, H, length, D]
        outputs.append(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if outputs[1:] else outputs[0]


def flash_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
    from torch.nn.attention import varlen

    bounds, longest = spans.cu_seqlens, max(spans.lengths)
    output = varlen.varlen_attn(query, key, value, bounds, bounds, longest, longest)
    assert isinstance(output, Tensor)
    return output
