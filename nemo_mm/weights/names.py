"""Our names of the language model's weights, and the names and row orders of transformers."""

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
    module, kind = re.findall(f"(.*?)({'|'.join(_KINDS)})$", key)[0]
    if module in _ENDS:
        return whole(_ENDS[module] + kind, rows)
    layer, inner = re.findall(r"decoder\.layers\.(\d+)\.(.*)", module)[0]
    expert = "".join(re.findall(r"\.\d+\.", inner)) or ".N."
    names = [
        f"model.layers.{layer}.{name.replace('.N.', expert)}{_KINDS[kind]}"
        for name in _IN_A_LAYER[inner.replace(expert, ".N.")]
    ]
    names = names[1:] if len(names) == 2 and not shape.gated else names
    if kind == "lora.down" or len(names) == 1:  # joined layers share the down matrix
        return [Stripe(name, 0, 0, rows) for name in names]
    if len(names) == 2:
        return _interleave(names, [rows // 2] * 2, groups=1)
    queries = shape.num_attention_heads // shape.num_query_groups * shape.kv_channels
    return _interleave(
        names, [queries, shape.kv_channels, shape.kv_channels], shape.num_query_groups
    )


def _interleave(names: list[str], sizes: list[int], groups: int) -> list[Stripe]:
    return [
        Stripe(name, group * sum(sizes) + sum(sizes[:at]), group * sizes[at], sizes[at])
        for group in range(groups)
        for at, name in enumerate(names)
    ]
