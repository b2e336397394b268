"""Llama and the language models built like it: Mistral, Mixtral, Qwen2, Qwen3 and Nemotron."""

import re
from collections.abc import Callable
from typing import Any

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import LanguageFamily
from nemo_mm.models.weight_map import RowMapping, whole_tensor

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "relu2": "squared-relu"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _llama(config: Any) -> dict[str, Any]:
    if config.attention_bias != config.mlp_bias:
        raise ConfigError("a bias in only one of attention and the MLP is not supported")
    return {"bias": config.mlp_bias}


def _qwen(config: Any, **traits: bool) -> dict[str, Any]:
    if config.use_sliding_window or getattr(config, "attention_bias", False):
        raise ConfigError("Qwen with use_sliding_window or attention_bias is not supported")
    return traits


# transformers' `model_type` -> how the family differs from the defaults.
_TRAITS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": lambda config: {"sliding_window": config.sliding_window},
    "mixtral": lambda config: {
        "sliding_window": config.sliding_window,
        "num_moe_experts": config.num_local_experts,
        "moe_router_topk": config.num_experts_per_tok,
    },
    "qwen2": lambda config: _qwen(config, qkv_bias=True),
    "qwen3": lambda config: _qwen(config, qk_norm=True),
    "nemotron": lambda config: _llama(config) | {"normalization": "layernorm1p"},
}


class LlamaFamily(LanguageFamily):
    model_types = tuple(_TRAITS)

    def decoder_from_hf(self, config: Any) -> DecoderSpec:
        return _from_hf(config)

    def decoder_to_hf(self, decoder: DecoderSpec) -> Any:
        return _to_hf(decoder)

    def decoder_rows(self, decoder: DecoderSpec, key: str, rows: int) -> list[RowMapping]:
        return _row_mappings(key, rows, decoder)


def _from_hf(config: Any) -> DecoderSpec:
    if getattr(config, "num_experts_per_tok", None) == 1:
        raise ConfigError("one expert per token is not supported")
    rope = dict(config.rope_parameters)
    base = rope.pop("rope_theta")
    rotating = rope.pop("partial_rotary_factor", 1.0)
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ConfigError(f"RoPE scaling {rope['rope_type']!r} is not among {_ROPE_TYPES}")
    if config.hidden_act not in _ACTIVATIONS:
        raise ConfigError(f"the activation {config.hidden_act!r} is not supported")
    heads = config.num_attention_heads
    return DecoderSpec(
        family=config.model_type,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=heads,
        num_query_groups=config.num_key_value_heads or heads,
        kv_channels=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocab_size=config.vocab_size,
        layernorm_epsilon=getattr(config, "rms_norm_eps", None) or config.norm_eps,
        activation=_ACTIVATIONS[config.hidden_act],
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        rotary_base=float(base),
        rotary_percentage=rotating,
        rope_scaling={} if rope["rope_type"] == "default" else rope,
        max_positions=config.max_position_embeddings,
        **_TRAITS[config.model_type](config),
    )


def _to_hf(decoder: DecoderSpec) -> Any:
    """Write the configuration, and read it back to see whether it computes the same."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(decoder.family)
    rotating = {"partial_rotary_factor": decoder.rotary_percentage}
    values = {
        "num_hidden_layers": decoder.num_layers,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.ffn_hidden_size,
        "num_attention_heads": decoder.num_attention_heads,
        "num_key_value_heads": decoder.num_query_groups,
        "vocab_size": decoder.vocab_size,
        "rms_norm_eps": decoder.layernorm_epsilon,
        "norm_eps": decoder.layernorm_epsilon,
        "attention_bias": decoder.bias,
        "mlp_bias": decoder.bias,
        "tie_word_embeddings": decoder.share_embeddings_and_output_weights,
        "max_position_embeddings": decoder.max_positions,
        "sliding_window": decoder.sliding_window,
        "num_local_experts": decoder.num_moe_experts,
        "num_experts_per_tok": decoder.moe_router_topk,
        **rotating,
    }
    rope = {"rope_type": "default", "rope_theta": decoder.rotary_base} | decoder.rope_scaling
    config = AutoConfig.for_model(
        decoder.family,
        head_dim=decoder.kv_channels,
        rope_parameters=rope | (rotating if decoder.family == "nemotron" else {}),
        **{name: value for name, value in values.items() if hasattr(config, name)},
    )
    return config if _from_hf(config) == decoder else None


# Our names of modules -> transformers' names. Several of theirs may be joined in one of ours.
_ENDS = {
    "embedding.word_embeddings.": "model.embed_tokens.",
    "decoder.final_layernorm.": "model.norm.",
    "output_layer.": "lm_head.",
}
_IN_A_LAYER = {
    "self_attention.linear_qkv.layer_norm_": ["input_layernorm."],
    "self_attention.linear_qkv.": ["self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."],
    "self_attention.q_layernorm.": ["self_attn.q_norm."],
    "self_attention.k_layernorm.": ["self_attn.k_norm."],
    "self_attention.linear_proj.": ["self_attn.o_proj."],
    "mlp.linear_fc1.layer_norm_": ["post_attention_layernorm."],
    "mlp.linear_fc1.": ["mlp.gate_proj.", "mlp.up_proj."],
    "mlp.linear_fc2.": ["mlp.down_proj."],
    "mlp.router.": ["block_sparse_moe.gate."],
    "mlp.experts.N.linear_fc1.": [
        "block_sparse_moe.experts.N.w1.",
        "block_sparse_moe.experts.N.w3.",
    ],
    "mlp.experts.N.linear_fc2.": ["block_sparse_moe.experts.N.w2."],
}
_KINDS = {
    "weight": "weight",
    "bias": "bias",
    "lora.down": "lora_A.weight",
    "lora.up": "lora_B.weight",
}


def _row_mappings(key: str, rows: int, decoder: DecoderSpec) -> list[RowMapping]:
    """Map the rows of one of our weights to transformers' tensors.

    Megatron joins q, k and v per query group, and puts the gate on top of the up matrix.
    """
    module, kind = re.findall(f"(.*?)({'|'.join(_KINDS)})$", key)[0]
    if module in _ENDS:
        return whole_tensor(_ENDS[module] + kind, rows)
    layer, inner = re.findall(r"decoder\.layers\.(\d+)\.(.*)", module)[0]
    expert = "".join(re.findall(r"\.\d+\.", inner)) or ".N."
    names = [
        f"model.layers.{layer}.{name.replace('.N.', expert)}{_KINDS[kind]}"
        for name in _IN_A_LAYER[inner.replace(expert, ".N.")]
    ]
    names = names[1:] if len(names) == 2 and not decoder.gated else names
    if kind == "lora.down" or len(names) == 1:  # joined layers share the down matrix
        return [RowMapping(name, 0, 0, rows) for name in names]
    if len(names) == 2:
        return _interleave(names, [rows // 2] * 2, groups=1)
    queries = decoder.num_attention_heads // decoder.num_query_groups * decoder.kv_channels
    return _interleave(
        names, [queries, decoder.kv_channels, decoder.kv_channels], decoder.num_query_groups
    )


def _interleave(names: list[str], sizes: list[int], groups: int) -> list[RowMapping]:
    return [
        RowMapping(name, group * sum(sizes) + sum(sizes[:at]), group * sizes[at], sizes[at])
        for group in range(groups)
        for at, name in enumerate(names)
    ]
