"""The gated delta net, which takes the place of a layer's attention.

Megatron's own needs flash-linear-attention, and knows neither shared prompts nor generation.
In shapes, T counts the tokens and G this rank's key heads. Each key head has R value heads.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_mm.config.model_spec import DeltaNetSpec
from nemo_mm.engine.attention import Segments
from nemo_mm.engine.delta_rule import DeltaInputs, delta_step, fused_delta_rule, plain_delta_rule


class GatedDeltaNet(nn.Module):
    """Every weight's rows go key head by key head, so that the tensor ranks split them evenly."""

    def __init__(
        self, config: Any, layer_number: int, sizes: DeltaNetSpec, is_fused: bool, **_: Any
    ) -> None:
        super().__init__()
        self.sizes, self.is_fused, self.layer_number = sizes, is_fused, layer_number
        self.groups: int = sizes.key_heads // config.tensor_model_parallel_size
        shared = {"config": config, "init_method": config.init_method, "bias": False}
        self.A_log = nn.Parameter(torch.empty(self.groups * sizes.heads_per_key))
        self.dt_bias = nn.Parameter(torch.empty(self.groups * sizes.heads_per_key))
        self.in_proj = tensor_parallel.ColumnParallelLinear(
            config.hidden_size, sizes.projected_width, **shared
        )
        self.conv1d = _Convolution(self.groups * sum(sizes.convolved_parts), sizes.taps)
        self.out_norm = _GatedNorm(sizes.value_width, config.layernorm_epsilon)
        self.out_proj = tensor_parallel.RowParallelLinear(
            sizes.value_heads * sizes.value_width,
            config.hidden_size,
            input_is_parallel=True,
            skip_bias_add=True,
            **shared,
        )

    def forward(self, hidden: Tensor, *, packed_seq_params: Segments, **_: Any) -> Any:
        """Return the output [tokens, 1, hidden size] and no bias, as Megatron's attention does."""
        sizes, segments = self.sizes, packed_seq_params
        projected = self.in_proj(hidden)[0][:, 0].unflatten(1, (self.groups, -1))  # [T, G, ...]
        mixed, gate, beta, decay = projected.split(
            [sum(sizes.convolved_parts), *sizes.other_parts], 2
        )
        log_decay = -self.A_log.float().exp() * F.softplus(decay.flatten(1).float() + self.dt_bias)
        scan = self._scan
        if segments.cache is not None:
            scan = self._scan_prompts if segments.cache.entering else self._step
        output = scan(mixed.flatten(1), log_decay, beta.flatten(1).sigmoid(), segments)
        return self.out_proj(self.out_norm(output, gate).flatten(1)[:, None])

    def _scan(self, mixed: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments) -> Tensor:
        """Run over whole sequences. A shared prompt is scanned again, but projected only once."""
        if (rows := segments.kv_indices) is not None:
            mixed, log_decay, beta = (x.index_select(0, rows) for x in (mixed, log_decay, beta))
        mixed = self.conv1d(mixed, segments.key_places)
        if self.is_fused:
            output = fused_delta_rule(self._inputs(mixed, log_decay, beta), segments.cu_seqlens_kv)
        else:
            output = _recomputed(
                lambda *given: plain_delta_rule(self._inputs(*given), segments.key_lengths)[0],
                *(mixed, log_decay, beta),
            )
        return output if rows is None else output.index_select(0, segments.own_keys)

    def _scan_prompts(
        self, mixed: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments
    ) -> Tensor:
        """Run over prompts, and store each one's state and its last inputs."""
        assert segments.cache is not None
        lengths, history = segments.query_lengths, self.sizes.taps - 1
        inputs = self._inputs(self.conv1d(mixed, segments.key_places), log_decay, beta)
        output, states = plain_delta_rule(inputs, lengths)
        # A negative padding cuts.
        tails = [F.pad(part, (0, 0, history - len(part), 0)) for part in mixed.split(lengths)]
        segments.cache.fork_states(self.layer_number, list(zip(tails, states, strict=True)))
        return output

    def _step(self, mixed: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments) -> Tensor:
        """Take one token of each completion. Any further rows are padding."""
        assert segments.cache is not None
        output = mixed.new_zeros(len(mixed), beta.shape[1], self.sizes.value_width)
        if count := len(segments.cache):
            tails, states = (part[:count] for part in segments.cache.states[self.layer_number])
            seen = torch.cat([tails, mixed[:count, None]], 1)  # [completions, taps, channels]
            tails.copy_(seen[:, 1:])
            inputs = self._inputs(self.conv1d.at_last(seen), log_decay[:count], beta[:count])
            output[:count] = delta_step(inputs, states)
        return output

    def _inputs(self, mixed: Tensor, log_decay: Tensor, beta: Tensor) -> DeltaInputs:
        sizes = self.sizes
        query, key, value = mixed.unflatten(1, (self.groups, -1)).split(sizes.convolved_parts, 2)
        query, key = (x.repeat_interleave(sizes.heads_per_key, 1) for x in (query, key))
        value = value.reshape(len(value), -1, sizes.value_width)  # [T, G x R, width]
        return DeltaInputs(query, key, value, log_decay, beta)


class _Convolution(nn.Module):
    """A causal convolution of each channel by itself, followed by SiLU."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))

    def forward(self, values: Tensor, places: Tensor) -> Tensor:
        """Convolve [T, channels]. By its place in its segment, no token sees an earlier segment."""
        return _recomputed(_convolve, values, self.weight, places)

    def at_last(self, values: Tensor) -> Tensor:
        """Return the output at the last token of each of [sequences, taps, channels]."""
        return F.silu((values * self.weight[:, 0].T.float()).sum(1)).to(values.dtype)


def _convolve(values: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    present, *past = weight[:, 0].float().unbind(1)[::-1]
    padded, total = F.pad(values, (0, 0, len(past), 0)), values * present
    for distance, tap in enumerate(past, 1):
        earlier = padded.narrow(0, len(past) - distance, len(values))
        earlier = earlier.where(places[:, None] >= distance, 0)
        total = torch.addcmul(total, earlier, tap)
    return F.silu(total).to(values.dtype)


class _GatedNorm(nn.Module):
    """This RMSNorm multiplies by its weight, even where all the model's others use 1 + weight."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self._epsilon = nn.Parameter(torch.empty(width)), epsilon

    def forward(self, heads: Tensor, gate: Tensor) -> Tensor:
        # Each tensor rank has some of the heads. Megatron 0.16.1 would sum such a gradient only
        # under sequence parallelism.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight)
        normed = F.rms_norm(heads, weight.shape, weight, self._epsilon)
        return normed * F.silu(gate).reshape(heads.shape)


def _recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Keep only the inputs for the backward pass: the float32 steps are many times as large."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
