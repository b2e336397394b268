"""Say where the rows of Megatron's weights lie in transformers' causal language models."""

import re
from collections.abc import Mapping, Sequence

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.models.weight_map import RowMapping, whole_tensor

LayerNames = Mapping[str, Sequence[str]]
"""Our names within a layer -> transformers' names. Several of theirs may be joined in one of ours.
`N` stands for an expert's number."""

_ENDS = {
    "embedding.word_embeddings.": "model.embed_tokens.",
    "decoder.final_layernorm.": "model.norm.",
    "output_layer.": "lm_head.",
}
LLAMA_NAMES: LayerNames = {
    "self_attention.linear_qkv.layer_norm_": ["input_layernorm."],
    "self_attention.linear_qkv.": ["self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."],
    "self_attention.q_layernorm.": ["self_attn.q_norm."],
    "self_attention.k_layernorm.": ["self_attn.k_norm."],
    "self_attention.linear_proj.": ["self_attn.o_proj."],
    "mlp.linear_fc1.layer_norm_": ["post_attention_layernorm."],
    "mlp.linear_fc1.": ["mlp.gate_proj.", "mlp.up_proj."],
    "mlp.linear_fc2.": ["mlp.down_proj."],
    "mlp.router.": ["mlp.gate."],
    "mlp.experts.N.linear_fc1.": ["mlp.experts.N.gate_proj.", "mlp.experts.N.up_proj."],
    "mlp.experts.N.linear_fc2.": ["mlp.experts.N.down_proj."],
}


def row_mappings(decoder: DecoderSpec, key: str, rows: int, table: LayerNames) -> list[RowMapping]:
    """Map the rows of one of our weights to transformers' tensors.

    Megatron joins q, k and v per query group, and puts the gate on top of the up matrix.
    """
    module, kind = re.findall("(.*?)(weight|bias)$", key)[0]
    if module in _ENDS:
        return whole_tensor(_ENDS[module] + kind, rows)
    layer, inner = re.findall(r"decoder\.layers\.(\d+)\.(.*)", module)[0]
    expert = "".join(re.findall(r"\.\d+\.", inner)) or ".N."
    names = [
        f"model.layers.{layer}.{name.replace('.N.', expert)}{kind}"
        for name in table[inner.replace(expert, ".N.")]
    ]
    names = names[1:] if len(names) == 2 and not decoder.gated else names
    if len(names) == 1:
        return whole_tensor(names[0], rows)
    if len(names) == 2:
        return interleave(names, [rows // 2] * 2, groups=1)
    width, heads = decoder.kv_channels, decoder.num_attention_heads // decoder.num_query_groups
    queries = heads * width * (2 if decoder.attention_gate else 1)
    mappings = interleave(names, [queries, width, width], decoder.num_query_groups)
    if not decoder.attention_gate:
        return mappings
    return [
        part
        for mapping in mappings
        for part in (_with_gates(mapping, heads, width) if mapping.name == names[0] else [mapping])
    ]


def interleave(names: Sequence[str], sizes: Sequence[int], groups: int) -> list[RowMapping]:
    """Map a tensor of ours in which each group has its `sizes` rows of each of these tensors.

    A name that occurs again stands for that tensor's next rows, after those of all groups.
    """
    firsts = [
        groups * sum(size for other, size in zip(names[:at], sizes, strict=False) if other == name)
        for at, name in enumerate(names)
    ]
    return [
        RowMapping(name, group * sum(sizes) + sum(sizes[:at]), first + group * sizes[at], sizes[at])
        for at, (name, first) in enumerate(zip(names, firsts, strict=True))
        for group in range(groups)
    ]


def _with_gates(group: RowMapping, heads: int, width: int) -> list[RowMapping]:
    """Megatron has a group's queries and then its gates; transformers has them head by head."""
    return [
        RowMapping(
            group.name,
            group.our_start + (is_gate * heads + head) * width,
            group.their_start + (2 * head + is_gate) * width,
            width,
        )
        for head in range(heads)
        for is_gate in (0, 1)
    ]
