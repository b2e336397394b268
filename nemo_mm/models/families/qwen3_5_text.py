"""The language models of Qwen3.5 and 3.6: gated delta nets, with gated attention between them."""

import re
from typing import Any

from nemo_mm.config.model_spec import DecoderSpec, DeltaNetSpec
from nemo_mm.models import text_config
from nemo_mm.models.decoder_rows import LLAMA_NAMES, interleave, row_mappings
from nemo_mm.models.family import LanguageFamily
from nemo_mm.models.weight_map import RowMapping, whole_tensor

_DELTA_NET = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_width": "linear_key_head_dim",
    "value_width": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}
_NAMES = {
    **LLAMA_NAMES,
    "self_attention.out_norm.": ["linear_attn.norm."],
    "self_attention.out_proj.": ["linear_attn.out_proj."],
    "mlp.shared_experts.linear_fc1.": [
        "mlp.shared_expert.gate_proj.",
        "mlp.shared_expert.up_proj.",
    ],
    "mlp.shared_experts.linear_fc2.": ["mlp.shared_expert.down_proj."],
    "mlp.shared_experts.gate_": ["mlp.shared_expert_gate."],
}
_BY_HEADS = re.compile(r"decoder\.layers\.(\d+)\.self_attention\.(in_proj|conv1d|A_log|dt_bias)\b")


class Qwen35TextFamily(LanguageFamily):
    model_types = ("qwen3_5_text", "qwen3_5_moe_text")

    def decoder_from_hf(self, config: Any) -> DecoderSpec:
        values = text_config.TextConfig(config)
        values.require("hidden_act", "silu", "swish")
        values.require("output_gate_type", "silu", "swish")
        values.require("attn_output_gate", True)
        values.require("mamba_ssm_dtype", "float32")
        values.require("mlp_only_layers", [])
        # transformers has turned these into `layer_types` and `rope_parameters`.
        values.skip("full_attention_interval", "partial_rotary_factor")
        # Multi-token prediction is a further head, which training does not use.
        values.skip("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
        fields, rope = values.sizes(), values.take("rope_parameters")
        if "moe" in config.model_type:
            fields |= values.experts()
            fields["shared_expert_size"] = values.take("shared_expert_intermediate_size")
        fields["rotary_percentage"] = rope.pop("partial_rotary_factor", 1.0)
        fields |= text_config.mrope_fields(rope, [11, 11, 10], is_interleaved=True)
        sizes = DeltaNetSpec(**{ours: values.take(theirs) for ours, theirs in _DELTA_NET.items()})
        if sizes.value_heads % sizes.key_heads:
            raise text_config.unsupported("linear_num_value_heads", sizes.value_heads)
        return values.finish(
            **fields,
            **text_config.rotary_fields(rope),
            layer_types=values.layer_types(
                fields["num_layers"], "linear_attention", "full_attention"
            ),
            delta_net=sizes,
            normalization="rmsnorm1p",
            qk_norm=True,
            attention_gate=True,
        )

    def decoder_to_hf(self, decoder: DecoderSpec) -> Any:
        values = {theirs: getattr(decoder.delta_net, ours) for ours, theirs in _DELTA_NET.items()}
        if decoder.num_moe_experts:
            values["shared_expert_intermediate_size"] = decoder.shared_expert_size
        rope = text_config.rope_parameters(decoder) | {
            "partial_rotary_factor": decoder.rotary_percentage,
            "mrope_section": decoder.mrope_section,
            "mrope_interleaved": True,
        }
        return text_config.written_config(
            decoder,
            self.decoder_from_hf,
            rope_parameters=rope,
            layer_types=decoder.layer_types,
            **values,
        )

    def decoder_rows(self, decoder: DecoderSpec, key: str, rows: int) -> list[RowMapping]:
        if not (match := _BY_HEADS.match(key)):
            return row_mappings(decoder, key, rows, _NAMES)
        sizes, prefix = decoder.delta_net, f"model.layers.{match[1]}.linear_attn."
        assert sizes is not None
        if match[2] == "conv1d":
            names, parts = ["conv1d"] * 3, sizes.convolved_parts
        elif match[2] == "in_proj":
            names = [f"in_proj_{part}" for part in ("qkv", "qkv", "qkv", "z", "b", "a")]
            parts = sizes.convolved_parts + sizes.other_parts
        else:
            return whole_tensor(prefix + match[2], rows)
        return interleave([f"{prefix}{name}.weight" for name in names], parts, sizes.key_heads)
