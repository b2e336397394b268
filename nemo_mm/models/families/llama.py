"""Llama and the language models built like it: Mistral, Mixtral, Qwen2, Qwen3 and Nemotron."""

from collections.abc import Callable
from typing import Any

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.errors import ConfigError
from nemo_mm.models.decoder_rows import LLAMA_NAMES, row_mappings
from nemo_mm.models.family import LanguageFamily
from nemo_mm.models.text_config import ROPE_TYPES
from nemo_mm.models.weight_map import RowMapping

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "relu2": "squared-relu"}
_NAMES = {
    **LLAMA_NAMES,
    "mlp.router.": ["block_sparse_moe.gate."],
    "mlp.experts.N.linear_fc1.": [
        "block_sparse_moe.experts.N.w1.",
        "block_sparse_moe.experts.N.w3.",
    ],
    "mlp.experts.N.linear_fc2.": ["block_sparse_moe.experts.N.w2."],
}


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
        return row_mappings(decoder, key, rows, _NAMES)


def _from_hf(config: Any) -> DecoderSpec:
    if getattr(config, "num_experts_per_tok", None) == 1:
        raise ConfigError("one expert per token is not supported")
    rope = dict(config.rope_parameters)
    base = rope.pop("rope_theta")
    rotating = rope.pop("partial_rotary_factor", 1.0)
    if rope["rope_type"] not in ROPE_TYPES:
        raise ConfigError(f"RoPE scaling {rope['rope_type']!r} is not among {ROPE_TYPES}")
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
