"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, and Qwen3 with experts."""

from typing import Any

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.models import text_config
from nemo_mm.models.decoder_rows import LLAMA_NAMES, row_mappings
from nemo_mm.models.family import LanguageFamily
from nemo_mm.models.weight_map import RowMapping

_TEXT_ONLY = "qwen3_moe"


class QwenTextFamily(LanguageFamily):
    model_types = (
        "qwen2_vl_text",
        "qwen2_5_vl_text",
        "qwen3_vl_text",
        "qwen3_vl_moe_text",
        _TEXT_ONLY,
    )

    def decoder_from_hf(self, config: Any) -> DecoderSpec:
        values, is_qwen3 = text_config.TextConfig(config), config.model_type.startswith("qwen3")
        values.require("hidden_act", "silu", "swish")
        values.require("use_sliding_window", False)
        values.skip("sliding_window", "max_window_layers")  # they count only with that switch
        fields: dict[str, Any] = values.sizes() | {"qk_norm": is_qwen3, "qkv_bias": not is_qwen3}
        values.layer_types(fields["num_layers"], "full_attention")
        if "moe" in config.model_type:
            fields |= values.experts()
        rope = values.take("rope_parameters")
        if config.model_type != _TEXT_ONLY:
            section = [24, 20, 20] if is_qwen3 else [16, 24, 24]
            fields |= text_config.mrope_fields(rope, section, is_interleaved=is_qwen3)
        if not is_qwen3 and 2 * sum(fields["mrope_section"]) != fields["kv_channels"]:
            raise text_config.unsupported("mrope_section", fields["mrope_section"])
        return values.finish(**fields, **text_config.rotary_fields(rope))

    def decoder_to_hf(self, decoder: DecoderSpec) -> Any:
        if decoder.family != _TEXT_ONLY:  # the others exist only within their vision models
            return None
        rope = text_config.rope_parameters(decoder)
        return text_config.written_config(
            decoder, self.decoder_from_hf, rope_parameters=rope, norm_topk_prob=True
        )

    def decoder_rows(self, decoder: DecoderSpec, key: str, rows: int) -> list[RowMapping]:
        return row_mappings(decoder, key, rows, LLAMA_NAMES)
