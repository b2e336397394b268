"""The language model's shape, from a transformers configuration or from the settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace
from typing import Any

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.typed import check_agreement
from nemo_mm.errors import ConfigError, first_line

_REQUIRED = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")
_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "relu2": "squared-relu"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class DecoderShape:
    """Fields that are also settings have the settings' names."""

    family: str = "llama"
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int = 0
    """Rows of the pretrained embedding."""
    normalization: str = "rmsnorm"
    layernorm_epsilon: float = 1e-5
    activation: str = "swiglu"
    bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    share_embeddings_and_output_weights: bool = False
    sliding_window: int | None = None
    rotary_base: float = 10000.0
    rotary_percentage: float = 1.0
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    """In the terms of transformers' `rope_parameters`; empty for none."""
    max_positions: int = 4096
    num_moe_experts: int | None = None
    moe_router_topk: int = 2

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"


def _llama(config: Any) -> dict[str, Any]:
    if config.attention_bias != config.mlp_bias:
        raise ConfigError("a bias in only one of attention and the MLP is not supported")
    return {"bias": config.mlp_bias}


def _qwen(config: Any, **traits: bool) -> dict[str, Any]:
    if config.use_sliding_window or getattr(config, "attention_bias", False):
        raise ConfigError("Qwen with use_sliding_window or attention_bias is not supported")
    return traits


# transformers' `model_type` -> how the family differs from the defaults.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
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


def pretrained_shape(values: dict[str, Any], origin: str) -> DecoderShape:
    """Read the content of a `config.json`."""
    from transformers import AutoConfig

    if values.get("is_encoder_decoder"):
        raise ConfigError(f"{origin} is an encoder-decoder model. Only decoders are supported.")
    if values.get("model_type") not in FAMILIES:
        raise ConfigError(
            f"{origin} has the architecture {values.get('model_type')!r}, which is not supported "
            f"as a language model. Supported: {', '.join(FAMILIES)}."
        )
    if "quantization_config" in values:
        raise ConfigError(f"{origin} is quantised. Use the model's 16- or 32-bit weights.")
    try:
        return _read(AutoConfig.for_model(**values))
    except Exception as error:  # transformers validates with exceptions of several libraries
        raise ConfigError(f"Cannot use {origin}: {first_line(error)}.") from error


def _read(config: Any) -> DecoderShape:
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
    return DecoderShape(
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
        **FAMILIES[config.model_type](config),
    )


def transformers_config(shape: DecoderShape) -> Any:
    """The way back. None if no class of transformers computes this shape."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(shape.family)
    rotating = {"partial_rotary_factor": shape.rotary_percentage}
    values = {
        "num_hidden_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.ffn_hidden_size,
        "num_attention_heads": shape.num_attention_heads,
        "num_key_value_heads": shape.num_query_groups,
        "vocab_size": shape.vocab_size,
        "rms_norm_eps": shape.layernorm_epsilon,
        "norm_eps": shape.layernorm_epsilon,
        "attention_bias": shape.bias,
        "mlp_bias": shape.bias,
        "tie_word_embeddings": shape.share_embeddings_and_output_weights,
        "max_position_embeddings": shape.max_positions,
        "sliding_window": shape.sliding_window,
        "num_local_experts": shape.num_moe_experts,
        "num_experts_per_tok": shape.moe_router_topk,
        **rotating,
    }
    rope = {"rope_type": "default", "rope_theta": shape.rotary_base} | shape.rope_scaling
    config = AutoConfig.for_model(
        shape.family,
        head_dim=shape.kv_channels,
        rope_parameters=rope | (rotating if shape.family == "nemotron" else {}),
        **{name: value for name, value in values.items() if hasattr(config, name)},
    )
    return config if _read(config) == shape else None


def settle_decoder(model: ModelConfig, found: DecoderShape | None, origin: str) -> DecoderShape:
    """The pretrained shape if the settings agree with it, else the shape that they give."""
    names = (option.name for option in fields(DecoderShape))
    given = {name: value for name in names if (value := getattr(model, name, None)) is not None}
    if given.get("activation") == "fast-swiglu":
        given["activation"] = "swiglu"
    shape = found or _from_settings(given, model.encoder_seq_length)
    check_agreement("model", SimpleNamespace(**given), shape, given, origin)
    if factor := model.seq_len_interpolation_factor:
        linear = {"rope_type": "linear", "factor": factor}
        if shape.rope_scaling and not linear.items() <= shape.rope_scaling.items():
            raise ConfigError(
                f"model.seq_len_interpolation_factor={factor} conflicts with {origin}, which "
                f"scales positions already ({shape.rope_scaling}). Set the key to null."
            )
        return replace(shape, rope_scaling=shape.rope_scaling or linear)
    return shape


def _from_settings(given: dict[str, Any], max_positions: int) -> DecoderShape:
    if missing := [f"model.{name}" for name in _REQUIRED if name not in given]:
        raise ConfigError(
            "There is no language model. Choose a recipe with +conf=NAME, set "
            f"model.mm_cfg.llm.from_pretrained, or give {', '.join(missing)} for random weights."
        )
    heads = given["num_attention_heads"]
    derived = {"num_query_groups": heads, "kv_channels": given["hidden_size"] // heads}
    family = "nemotron" if given.get("normalization") == "layernorm1p" else "llama"
    family = "mixtral" if "num_moe_experts" in given else family
    shape = DecoderShape(family=family, max_positions=max_positions, **derived | given)
    if heads % shape.num_query_groups or not shape.kv_channels or shape.kv_channels % 2:
        raise ConfigError(
            f"model.num_attention_heads={heads} must be a multiple of model.num_query_groups="
            f"{shape.num_query_groups}, and leave an even width per head, not {shape.kv_channels}."
        )
    if shape.num_moe_experts and (shape.bias or shape.moe_router_topk > shape.num_moe_experts):
        raise ConfigError("Experts need model.bias=false, and moe_router_topk up to their number.")
    return shape
