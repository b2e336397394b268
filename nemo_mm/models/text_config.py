"""Read a language model's configuration so that no value in it is passed over."""

import re
from collections.abc import Callable
from typing import Any

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.errors import ConfigError

ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_WAY_OUT = "so set model.route=transformers"
# These say nothing about what the layers compute. Dropout and the router's loss are our settings.
_IRRELEVANT = re.compile(
    r"_.*|.*_token_id|.*_version|output_(attentions|hidden_states|router_logits)|unsloth_.*"
    r"|model_type|architectures|dtype|id2label|label2id|problem_type|return_dict|use_cache"
    r"|cache_implementation|chunk_size_feed_forward|initializer_range|attention_dropout"
    r"|router_aux_loss_coef|is_decoder|torchscript|use_bfloat16|tf_legacy_loss|tokenizer_class"
    r"|debug|ep_size|micro_forward|skip_checkpoint|use_deepep"  # switches of InternVL 3.5's trainer
)
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "layernorm_epsilon": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}


class TextConfig:
    """A family takes each value out of this. What is left at the end is an error."""

    def __init__(self, config: Any) -> None:
        self._left: dict[str, Any] = config.to_dict()
        self.model_type: str = config.model_type

    def take(self, name: str, default: Any = None) -> Any:
        value = self._left.pop(name, None)
        return default if value is None else value

    def require(self, name: str, *served: Any) -> None:
        """Refuse a value that is given and is none of those that our layers compute."""
        if (value := self.take(name)) is not None and value not in served:
            raise unsupported(name, value)

    def skip(self, *names: str) -> None:
        for name in names:
            self.take(name)

    def layer_types(self, count: int, *served: str) -> list[str]:
        kinds = list(self.take("layer_types", ["full_attention"] * count))
        if len(kinds) != count or not set(kinds) <= set(served):
            raise unsupported("layer_types", kinds)
        return kinds

    def sizes(self) -> dict[str, Any]:
        """Take what all families name alike, as fields of `DecoderSpec`."""
        self.require("attention_bias", False)
        sizes = {ours: self.take(theirs) for ours, theirs in _SIZES.items()}
        return sizes | {
            "family": self.model_type,
            "kv_channels": self.take(
                "head_dim", sizes["hidden_size"] // sizes["num_attention_heads"]
            ),
            "ffn_hidden_size": self.take("intermediate_size"),
            "share_embeddings_and_output_weights": self.take("tie_word_embeddings", False),
        }

    def experts(self) -> dict[str, Any]:
        """Take the sizes of Qwen's experts, which every layer must have."""
        self.require("mlp_only_layers", [])
        self.require("decoder_sparse_step", 1)
        self.require("norm_topk_prob", True)
        if (chosen := self.take("num_experts_per_tok")) == 1:
            raise unsupported("num_experts_per_tok", chosen)
        return {
            "num_moe_experts": self.take("num_local_experts", self.take("num_experts")),
            "moe_router_topk": chosen,
            "ffn_hidden_size": self.take("moe_intermediate_size"),
        }

    def finish(self, **fields: Any) -> DecoderSpec:
        """Return the spec with these fields, if every value has been accounted for."""
        for name in ("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"):
            self.require(name, False)
        for name, value in self._left.items():
            if value not in (None, {}) and not _IRRELEVANT.fullmatch(name):
                raise ConfigError(
                    f"the family {self.model_type} does not know the value {name}={value!r} in "
                    f"config.json. Remove it there if it has no effect; else it is not computed, "
                    f"{_WAY_OUT}"
                )
        return DecoderSpec(**fields)


def unsupported(name: str, value: Any) -> ConfigError:
    return ConfigError(f"Megatron's layers do not compute {name}={value!r}, {_WAY_OUT}")


def rotary_fields(parameters: dict[str, Any]) -> dict[str, Any]:
    """Turn `rope_parameters`, without what the family has taken out, into a spec's fields."""
    rope = {name: value for name, value in parameters.items() if name != "type"}  # an older name
    base = float(rope.pop("rope_theta"))
    if rope.pop("partial_rotary_factor", 1.0) != 1 or rope["rope_type"] not in ROPE_TYPES:
        raise unsupported("rope_parameters", parameters)
    if rope["rope_type"] == "default" and len(rope) > 1:
        raise unsupported("rope_parameters", parameters)
    return {"rotary_base": base, "rope_scaling": {} if rope["rope_type"] == "default" else rope}


def mrope_fields(rope: dict[str, Any], section: list[int], is_interleaved: bool) -> dict[str, Any]:
    """Take M-RoPE's values out of `rope`, given the default and the order of the model's class."""
    if (given := rope.pop("mrope_interleaved", is_interleaved)) != is_interleaved:
        raise unsupported("mrope_interleaved", given)
    if len(section := list(rope.pop("mrope_section", section))) != 3:
        raise unsupported("mrope_section", section)
    return {"mrope_section": section, "mrope_interleaved": is_interleaved}


def rope_parameters(decoder: DecoderSpec) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": decoder.rotary_base} | decoder.rope_scaling


def written_config(decoder: DecoderSpec, read: Callable[[Any], DecoderSpec], **values: Any) -> Any:
    """Return transformers' configuration with these values too, if it reads back as `decoder`."""
    from transformers import AutoConfig

    values |= {theirs: getattr(decoder, ours) for ours, theirs in _SIZES.items()}
    if decoder.num_moe_experts:
        values |= {
            "num_experts": decoder.num_moe_experts,
            "num_experts_per_tok": decoder.moe_router_topk,
            "moe_intermediate_size": decoder.ffn_hidden_size,
        }
    else:
        values["intermediate_size"] = decoder.ffn_hidden_size
    config = AutoConfig.for_model(
        decoder.family,
        head_dim=decoder.kv_channels,
        tie_word_embeddings=decoder.share_embeddings_and_output_weights,
        **values,
    )
    return config if read(config) == decoder else None
