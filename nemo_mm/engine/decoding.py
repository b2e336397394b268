"""Run a block's layers on one token of each completion, without Megatron's code between them.

For so few rows, that code takes longer than the products. In shapes, T counts the tokens and G this
rank's key heads, each of which serves R query heads of the width D.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.engine import few_rows
from nemo_mm.engine.attention import Segments
from nemo_mm.engine.delta_net import GatedDeltaNet
from nemo_mm.engine.layers import ACTIVATIONS

Step = Callable[[Tensor], Tensor]


class Decoding:
    """It serves blocks of torch's layers without experts, and holds no weight of its own."""

    def __init__(self, block: Any, decoder: DecoderSpec) -> None:
        self._block, self._decoder = block, decoder

    @cached_property
    def _layers(self) -> list["_Layer"]:
        return [_Layer(layer, self._decoder) for layer in self._block.layers]

    def __call__(self, embedded: Tensor | None, segments: Segments) -> Tensor:
        """Return what the block would [tokens, 1, hidden size]."""
        hidden = self._block.input_tensor if embedded is None else embedded
        assert segments.rotation is not None
        turn = sliding_turn = _Turn(segments.rotation, self._decoder.kv_channels)
        if segments.sliding_rotation is not None:
            sliding_turn = _Turn(segments.sliding_rotation, self._decoder.kv_channels)
        for layer in self._layers:
            hidden = layer(hidden, segments, sliding_turn if layer.window else turn)
        return hidden if (norm := self._block.final_layernorm) is None else norm(hidden)


class _Turn:
    """Rotates heads [T, G, heads, D] in three operations, by tables that all layers share."""

    def __init__(self, rotation: Tensor, width: int) -> None:
        cos, sin = rotation[:, :, None]
        half = cos.shape[-1]
        self._cos = F.pad(torch.cat([cos, cos], -1), (0, width - 2 * half), value=1)
        self._sin = F.pad(torch.cat([-sin, sin], -1), (0, width - 2 * half))
        places = torch.arange(width, device=rotation.device)
        self._partners = (places + half) % (2 * half)

    def __call__(self, heads: Tensor) -> Tensor:
        partners = heads.gather(3, self._partners.expand_as(heads))
        return (heads * self._cos).addcmul_(partners, self._sin).to(heads.dtype)


class _Layer:
    """It looks up a layer's modules once, since `nn.Module` is slow at that."""

    def __init__(self, layer: Any, decoder: DecoderSpec) -> None:
        attention, mlp = layer.self_attention, layer.mlp
        self._decoder, self._number = decoder, layer.layer_number
        self._norms = layer.input_layernorm.forward, layer.pre_mlp_layernorm.forward
        self._post_norms = [getattr(part, "post_layernorm", None) for part in (attention, mlp)]
        self._up, self._down = _linear(mlp.linear_fc1), _linear(mlp.linear_fc2)
        self._activation: Any = ACTIVATIONS[decoder.activation]
        self._delta_net = attention if isinstance(attention, GatedDeltaNet) else None
        self.window = decoder.window_of(self._number - 1)
        if self._delta_net is None:
            self._scale = attention.core_attention.settings.scale
            self._qkv, self._out = _linear(attention.linear_qkv), _linear(attention.linear_proj)
            self._head_norms = attention.q_layernorm, attention.k_layernorm

    def __call__(self, hidden: Tensor, segments: Segments, turn: _Turn) -> Tensor:
        normed = self._norms[0](hidden)
        if self._delta_net is None:
            hidden = hidden + _normed(self._attend(normed, segments, turn), self._post_norms[0])
        else:
            hidden = hidden + self._delta_net(normed, packed_seq_params=segments)[0]
        return hidden + _normed(self._mlp(self._norms[1](hidden)), self._post_norms[1])

    def _attend(self, hidden: Tensor, segments: Segments, turn: _Turn) -> Tensor:
        decoder, cache = self._decoder, segments.cache
        assert cache is not None
        queries = decoder.num_attention_heads // decoder.num_query_groups
        sizes = [queries, queries if decoder.attention_gate else 0, 1, 1]
        mixed = self._qkv(hidden).contiguous()
        mixed = mixed.view(mixed.shape[0], -1, sum(sizes), decoder.kv_channels)
        query, gate, key, value = mixed.split_with_sizes(sizes, 2)
        if decoder.qk_norm:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        query, key = turn(torch.cat([query, key], 2)).split_with_sizes([queries, 1], 2)
        output = cache.attend(self._number, query, key, value, self._scale, self.window)
        if decoder.attention_gate:
            output = (output * gate.float().sigmoid()).to(output.dtype)
        return self._out(output.reshape(output.shape[0], 1, -1))

    def _mlp(self, hidden: Tensor) -> Tensor:
        if not self._decoder.gated:
            return self._down(self._activation(self._up(hidden)))
        gate, values = self._up(hidden).chunk(2, 2)
        return self._down(self._activation(gate).mul_(values))


def _normed(hidden: Tensor, norm: Step | None) -> Tensor:
    return hidden if norm is None else norm(hidden)


def _linear(module: Any) -> Step:
    """Return the layer as a function. If it is nothing but a product, the product is called."""
    weight = module.weight
    is_product = (
        module.config.tensor_model_parallel_size == 1
        and not hasattr(module, "lora")
        and (weight.is_cuda or weight.dtype == torch.float32)  # see `cpu_stand_in`
    )
    if is_product:
        return partial(_product, weight, module.bias)
    return lambda hidden: _with_bias(*module(hidden))


def _product(weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
    return _with_bias(few_rows.linear(hidden, weight), bias)


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output + bias
