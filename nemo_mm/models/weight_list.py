"""List every weight's name and whole shape, in the order of the model's parameters."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from nemo_mm.config.model_spec import (
    DecoderSpec,
    ModelSpec,
    Vocabulary,
    part_of,
)
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.adapters import build_encoder
from nemo_mm.models.encoders.whisper import AudioEncoder
from nemo_mm.models.family import family_of

NamedShapes = Iterator[tuple[str, Shape]]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# The end of a name -> the axis that is split over the tensor ranks.
_AXES = {
    EMBEDDING: 0,
    OUTPUT: 0,
    **{f"self_attention.{name}": 0 for name in ("conv1d.weight", "A_log", "dt_bias")},
    **{
        f"{name}.{kind}": 0
        for name in ("linear_qkv", "linear_fc1", "self_attention.in_proj")
        for kind in ("weight", "bias", "lora.up")
    },
    **{
        f"{name}.{kind}": 1
        for name in ("linear_proj", "linear_fc2", "self_attention.out_proj")
        for kind in ("weight", "lora.down")
    },
}


class ListedWeights(NamedTuple):
    first: dict[str, Shape]
    """What the first pipeline stage holds before its layers."""
    layers: list[dict[str, Shape]]
    last: dict[str, Shape]

    def all(self) -> dict[str, Shape]:
        return {k: v for group in (self.first, *self.layers, self.last) for k, v in group.items()}


def split_axis(key: str) -> int | None:
    """Return the axis along which the tensor ranks split this weight, or None if they do not."""
    if part_of(key.replace(".lora.", ".")) != "llm":  # a tower may have the same names
        return None
    return next((axis for end, axis in _AXES.items() if key.endswith(end)), None)


def list_weights(spec: ModelSpec, vocabulary: Vocabulary) -> ListedWeights:
    """List the model's weights. A tied output layer is listed under the embedding's name."""
    decoder, width = spec.decoder, spec.decoder.hidden_size
    if own := family_of(spec).own_weights(spec, vocabulary.size):  # no pipeline divides it
        return ListedWeights(own, [{} for _ in range(decoder.num_layers)], {})
    first: dict[str, Shape] = {"embedding.row_changes": (len(vocabulary.trained_ids), width)}
    first = {k: shape for k, shape in first.items() if shape[0]} | {
        EMBEDDING: (vocabulary.size, width)
    }
    last = dict(_norm("decoder.final_layernorm.", width, decoder.has_norm_bias))
    if spec.scores:
        last["head.weight"] = (spec.scores, width)
    elif decoder.share_embeddings_and_output_weights:
        last |= reversed(first.items())
    else:
        names = {EMBEDDING: OUTPUT, "embedding.row_changes": "output_layer.row_changes"}
        last |= {names[key]: shape for key, shape in reversed(first.items())}
    first |= _encoder_weights(spec)
    layers = [dict(_layer(spec, number)) for number in range(decoder.num_layers)]
    return ListedWeights(first, layers, last)


def _encoder_weights(spec: ModelSpec) -> dict[str, Shape]:
    """Build the encoders without memory. Megatron's layers would need process groups for that."""
    encoders: list[nn.Module] = []
    with torch.device("meta"):
        if spec.tower:
            encoders.append(build_encoder(spec, recompute=False))
        if spec.audio:
            encoders.append(AudioEncoder(spec, recompute=False))
    weights = {
        name: tuple(weight.shape)
        for encoder in encoders
        for name, weight in encoder.named_parameters()
    }
    if strays := [name for name in weights if part_of(name) == "llm"]:
        raise ConfigError(
            f"The encoder of the family {spec.family!r} has the weight {strays[0]}. Put each "
            "weight into its `tower` or its `projector`, by which it is frozen, loaded and saved."
        )
    return weights


def _linear(name: str, outputs: int, inputs: int, bias: bool = True) -> NamedShapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _norm(prefix: str, width: int, bias: bool = True) -> NamedShapes:
    yield f"{prefix}weight", (width,)
    if bias:
        yield f"{prefix}bias", (width,)


def _layer(spec: ModelSpec, number: int) -> NamedShapes:
    decoder, lora, prefix = spec.decoder, spec.lora, f"decoder.layers.{number}."
    width, has_norm_bias = decoder.hidden_size, decoder.has_norm_bias
    queries, keys = (
        n * decoder.kv_channels for n in (decoder.num_attention_heads, decoder.num_query_groups)
    )

    def linear(name: str, outputs: int, inputs: int, bias: bool = decoder.bias) -> NamedShapes:
        yield from _linear(prefix + name, outputs, inputs, bias)
        if lora and (rank := lora.rank_of(prefix + name)):
            yield f"{prefix}{name}.lora.down", (rank, inputs)
            yield f"{prefix}{name}.lora.up", (outputs, lora.rank)

    yield from _norm(f"{prefix}self_attention.linear_qkv.layer_norm_", width, has_norm_bias)
    if sizes := decoder.delta_net_of(number):
        for name in ("A_log", "dt_bias"):
            yield f"{prefix}self_attention.{name}", (sizes.value_heads,)
        yield from linear("self_attention.in_proj", sizes.projected_width, width)
        channels = sizes.key_heads * sum(sizes.convolved_parts)
        yield f"{prefix}self_attention.conv1d.weight", (channels, 1, sizes.taps)
        yield f"{prefix}self_attention.out_norm.weight", (sizes.value_width,)
        yield from linear("self_attention.out_proj", width, sizes.value_heads * sizes.value_width)
    else:
        joined = queries * (2 if decoder.attention_gate else 1) + 2 * keys
        yield from linear("self_attention.linear_proj", width, queries)
        yield from linear(
            "self_attention.linear_qkv", joined, width, decoder.bias or decoder.qkv_bias
        )
        for name in ("q_layernorm", "k_layernorm") if decoder.qk_norm else ():
            yield from _norm(f"{prefix}self_attention.{name}.", decoder.kv_channels, has_norm_bias)
    if decoder.post_norms:
        yield from _norm(f"{prefix}self_attention.post_layernorm.", width, has_norm_bias)
    yield from _norm(f"{prefix}mlp.linear_fc1.layer_norm_", width, has_norm_bias)
    if decoder.num_moe_experts:
        yield from linear("mlp.router", decoder.num_moe_experts, width)
    fc1_outputs = decoder.ffn_hidden_size * (2 if decoder.gated else 1)
    for mlp in _mlps(decoder):
        yield from linear(f"{mlp}.linear_fc1", fc1_outputs, width)
        yield from linear(f"{mlp}.linear_fc2", width, decoder.ffn_hidden_size)
    if shared := decoder.shared_expert_size:
        yield f"{prefix}mlp.shared_experts.gate_weight", (1, width)
        yield from linear("mlp.shared_experts.linear_fc1", 2 * shared, width)
        yield from linear("mlp.shared_experts.linear_fc2", width, shared)
    if decoder.post_norms:
        yield from _norm(f"{prefix}mlp.post_layernorm.", width, has_norm_bias)


def _mlps(decoder: DecoderSpec) -> list[str]:
    return [f"mlp.experts.{number}" for number in range(decoder.num_moe_experts or 0)] or ["mlp"]
