"""Describe the language model by the settings, or check them against a pretrained one."""

from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.config.typed import check_agreement
from nemo_mm.errors import ConfigError

_REQUIRED = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")


def resolve_decoder(model: ModelConfig, pretrained: DecoderSpec | None, origin: str) -> DecoderSpec:
    """Return the pretrained spec, checked against the settings, or else the spec they describe."""
    names = (option.name for option in fields(DecoderSpec))
    given = {name: value for name in names if (value := getattr(model, name, None)) is not None}
    if given.get("activation") == "fast-swiglu":
        given["activation"] = "swiglu"
    decoder = pretrained or _from_settings(given, model.encoder_seq_length)
    check_agreement("model", SimpleNamespace(**given), decoder, given, origin)
    check_length(decoder, model.encoder_seq_length, "model.encoder_seq_length")
    if factor := model.seq_len_interpolation_factor:
        linear = {"rope_type": "linear", "factor": factor}
        if decoder.rope_scaling and not linear.items() <= decoder.rope_scaling.items():
            raise ConfigError(
                f"model.seq_len_interpolation_factor={factor} conflicts with {origin}, which "
                f"scales positions already ({decoder.rope_scaling}). Set the key to null."
            )
        return replace(decoder, rope_scaling=decoder.rope_scaling or linear)
    return decoder


def check_length(decoder: DecoderSpec, tokens: int, subject: str) -> None:
    """Refuse a length from which dynamic RoPE would scale, by the longest sample of a batch."""
    if decoder.rope_scaling.get("rope_type") == "dynamic" and tokens > decoder.max_positions:
        raise ConfigError(
            f"{subject} reaches {tokens:,} tokens, but Megatron's layers compute this model's "
            f"dynamic RoPE scaling only up to {decoder.max_positions:,}. Stay within that, or set "
            "model.route=transformers."
        )


def _from_settings(given: dict[str, Any], max_positions: int) -> DecoderSpec:
    if missing := [f"model.{name}" for name in _REQUIRED if name not in given]:
        raise ConfigError(
            "There is no language model. Choose a recipe with +conf=NAME, set "
            f"model.mm_cfg.llm.from_pretrained, or give {', '.join(missing)} for random weights."
        )
    heads = given["num_attention_heads"]
    derived = {"num_query_groups": heads, "kv_channels": given["hidden_size"] // heads}
    # An export becomes the model of transformers that can compute these layers.
    family = "nemotron" if given.get("normalization") == "layernorm1p" else "llama"
    family = "mixtral" if "num_moe_experts" in given else family
    decoder = DecoderSpec(family=family, max_positions=max_positions, **derived | given)
    if heads % decoder.num_query_groups or not decoder.kv_channels or decoder.kv_channels % 2:
        raise ConfigError(
            f"model.num_attention_heads={heads} must be a multiple of model.num_query_groups="
            f"{decoder.num_query_groups}, and leave an even width per head, not "
            f"{decoder.kv_channels}."
        )
    if decoder.num_moe_experts and (
        decoder.bias or decoder.moe_router_topk > decoder.num_moe_experts
    ):
        raise ConfigError("Experts need model.bias=false, and moe_router_topk up to their number.")
    return decoder
