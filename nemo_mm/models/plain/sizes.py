"""Read rough sizes from any configuration. They serve display, balancing and the planner."""

import re
from typing import Any

from nemo_mm.config.model_spec import DecoderSpec, VisionSpec
from nemo_mm.models.family import PLAIN
from nemo_mm.models.published.family import sizes_of_tower

_LAYERS = ("num_hidden_layers", "num_layers", "depth")
_HEADS = ("num_attention_heads", "num_heads")
_INNER = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "d_ff", "n_inner", "decoder_ffn_dim")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_GATES = ("gate_proj", "gate_up_proj", "wi_0")
_POSITIONS = re.compile(r"wpe|pos(ition|_)")


def decoder_sizes(model: Any) -> DecoderSpec:
    """Describe the language model. Of experts, those that a token visits count as one wide MLP.

    Only `vocab_size` and `max_positions` are exact. The latter is 0 if any length can be computed.
    """
    text = _text_config(model.config)
    rows, width = model.get_input_embeddings().weight.shape
    width = _size(text, "hidden_size", default=width)
    heads, inner = _size(text, *_HEADS, default=1), _size(text, *_INNER, default=4 * width)
    if has_experts(model.config):
        visited = _size(text, "num_experts_per_tok", "top_k_experts", default=1)
        inner = visited * _size(text, "moe_intermediate_size", default=inner)
    is_gated = any(mark in name for name, _ in model.named_parameters() for mark in _GATES)
    return DecoderSpec(
        family=PLAIN,
        num_layers=_size(text, *_LAYERS, default=1),
        hidden_size=width,
        ffn_hidden_size=inner,
        num_attention_heads=heads,
        num_query_groups=_size(text, "num_key_value_heads", default=heads),
        kv_channels=_size(text, "head_dim", default=width // heads),
        vocab_size=rows,
        activation="swiglu" if is_gated else "gelu",
        max_positions=_position_limit(model),
    )


def tower_sizes(config: Any) -> VisionSpec:
    """Describe the tower. One that takes any size counts as taking 32 patches a side."""
    vision = getattr(config, "vision_config", None) or config
    width, patch = (
        _size(vision, "hidden_size", default=1024),
        _size(vision, "patch_size", default=16),
    )
    return sizes_of_tower(
        str(vision.model_type).removesuffix("_vision_model"),
        hidden_size=width,
        ffn_hidden_size=_size(vision, *_INNER, default=4 * width),
        num_layers=_size(vision, *_LAYERS, default=1),
        num_attention_heads=_size(vision, *_HEADS, default=1),
        patch_dim=patch,
        image_size=_size(vision, "image_size", default=32 * patch),
    )


def has_experts(config: Any) -> bool:
    return _size(_text_config(config), *_EXPERTS, default=0) > 1


def _position_limit(model: Any) -> int:
    """Return how many positions the model has if it looks them up in a table, or else 0."""
    limit = _size(_text_config(model.config), "max_position_embeddings", default=0)
    decoder = model.get_decoder()
    tables = (
        tensor
        for name, tensor in (*decoder.named_parameters(), *decoder.named_buffers())
        if tensor.ndim == 2 and _POSITIONS.search(name)
    )
    # Some tables start with two unused rows.
    return limit if any(0 <= len(table) - limit <= 2 for table in tables) else 0


def _text_config(config: Any) -> Any:
    is_flat = config.is_encoder_decoder and not config.sub_configs
    return config if is_flat else config.get_text_config(decoder=True)


def _size(config: Any, *names: str, default: int) -> int:
    """Return the first of these values that is set. Of one for each layer or side, the largest."""
    # Asked by attribute, a configuration refuses a value that differs between its layers.
    values, aliases = config.to_dict(), config.attribute_map
    for value in (values.get(aliases.get(name, name)) for name in names):
        value = max(value, default=0) if isinstance(value, list | tuple) else value
        if isinstance(value, int) and value > 0:
            return value
    return default
