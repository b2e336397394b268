"""Run a rank's experts as grouped matrix products, without Transformer Engine.

In shapes, E counts this rank's experts and T the tokens, which are sorted by expert.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from torch import Tensor, nn

from nemo_mm.engine.device_batch import to_device
from nemo_mm.engine.fused_gradients import WeightGradient, add_weight_gradient


class GroupedExperts(nn.Module):
    """This replaces Megatron's `SequentialMLP`. Megatron's dispatcher does all communication."""

    def __init__(self, experts: int, config: Any, **_: Any) -> None:
        super().__init__()
        self.config = config
        inner = config.moe_ffn_hidden_size // config.tensor_model_parallel_size
        outputs = 2 * inner if config.gated_linear_unit else inner
        self.linear_fc1 = _GroupedLinear(experts, config.hidden_size, outputs, config)
        self.linear_fc2 = _GroupedLinear(experts, inner, config.hidden_size, config)

    def forward(
        self, hidden: Tensor, tokens_per_expert: Tensor, probabilities: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        """Apply the experts to `hidden` [T, width], weighted by `probabilities` [T].

        `tokens_per_expert` [E] is on the host.
        """
        counts = tokens_per_expert.tolist()
        ends = to_device(torch.tensor(counts).cumsum(0, dtype=torch.int32), hidden.device)
        inner = self._activate(self.linear_fc1(hidden, counts, ends), probabilities[:, None])
        return self.linear_fc2(inner, counts, ends), None

    def _activate(self, inner: Tensor, probabilities: Tensor) -> Tensor:
        if self.config.bias_activation_fusion:
            return weighted_bias_swiglu_impl(inner, None, probabilities)
        if self.config.gated_linear_unit:
            gate, up = inner.chunk(2, 1)
            return (F.silu(gate) * up * probabilities).to(inner.dtype)
        return (self.config.activation_func(inner) * probabilities).to(inner.dtype)


class _GroupedLinear(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int, config: Any) -> None:
        super().__init__()
        self.stacked_weight = nn.Parameter(torch.empty(experts * outputs, inputs))
        # Megatron reduces a parameter without this mark among the ranks with the same experts only.
        vars(self.stacked_weight)["allreduce"] = config.expert_model_parallel_size == 1
        self._is_fused = config.gradient_accumulation_fusion

    def forward(self, hidden: Tensor, counts: list[int], ends: Tensor) -> Tensor:
        return grouped_linear(hidden, self.stacked_weight, counts, ends, self._is_fused)


def grouped_linear(
    hidden: Tensor, weight: Tensor, counts: list[int], ends: Tensor, is_fused: bool
) -> Tensor:
    """Multiply `hidden` [T, in] by the matrices that `weight` [E * out, in] stacks.

    `counts` has each expert's tokens, and `ends` their running sum on the device.
    """
    return _GroupedProduct.apply(hidden, weight, counts, ends, is_fused)


def _product(tokens: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not len(tokens):
        return tokens.new_empty(0, matrices.shape[2])
    return F.grouped_mm(tokens.contiguous(), matrices, offs=ends)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, counts: list[int], ends: Tensor, is_fused: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, ends)
        ctx.weight, ctx.counts, ctx.is_fused = weight, counts, is_fused
        return _product(hidden, weight.unflatten(0, (len(counts), -1)).mT, ends)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, ends), (upstream,), counts = ctx.saved_tensors, gradients, ctx.counts
        for_hidden = _product(upstream, ctx.weight.unflatten(0, (len(counts), -1)), ends)
        if not ctx.needs_input_grad[1]:
            return for_hidden, None, None, None, None
        # The grouped kernel cannot add into float32. Writing every expert's gradient and adding
        # it afterwards would move more bytes than these calls cost.
        gradient = WeightGradient(ctx.weight, ctx.is_fused)
        sums = gradient.total.chunk(len(counts))
        for parts in zip(hidden.split(counts), upstream.split(counts), sums, strict=True):
            add_weight_gradient(*parts)
        return for_hidden, gradient.for_autograd(), None, None, None
