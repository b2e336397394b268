"""Our names of weights, and the names and row orders of transformers."""

import re
from typing import NamedTuple

from nemo_mm.config.decoder_shape import DecoderShape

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
}


class Stripe(NamedTuple):
    """Rows of one of our tensors that are neighbouring rows of one of theirs."""

    name: str
    ours: int
    theirs: int
    rows: int


def whole(name: str, rows: int) -> list[Stripe]:
    return [Stripe(name, 0, 0, rows)]


def decoder_stripes(key: str, rows: int, shape: DecoderShape) -> list[Stripe]:
    """Megatron joins q, k and v per query group, and puts the gate on top of the up matrix."""
    module, kind = re.findall(r"(.*?)(weight|bias)$", key)[0]
    if module in _ENDS:
        return whole(_ENDS[module] + kind, rows)
    layer, inner = re.findall(r"decoder\.layers\.(\d+)\.(.*)", module)[0]
    names = [f"model.layers.{layer}.{name}{kind}" for name in _IN_A_LAYER[inner]]
    if len(names) == 3:
        queries = shape.num_attention_heads // shape.num_query_groups * shape.kv_channels
        return _interleave(
            names, [queries, shape.kv_channels, shape.kv_channels], shape.num_query_groups
        )
    if len(names) == 2 and shape.gated:
        return _interleave(names, [rows // 2] * 2, groups=1)
    return whole(names[-1], rows)


def _interleave(names: list[str], sizes: list[int], groups: int) -> list[Stripe]:
    return [
        Stripe(name, group * sum(sizes) + sum(sizes[:at]), group * sizes[at], sizes[at])
        for group in range(groups)
        for at, name in enumerate(names)
    ]
