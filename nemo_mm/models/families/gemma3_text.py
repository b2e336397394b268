"""Gemma 3's language model: sliding and full layers, with a norm before and after each half."""

from typing import Any

from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.models import text_config
from nemo_mm.models.decoder_rows import LLAMA_NAMES, row_mappings
from nemo_mm.models.family import LanguageFamily
from nemo_mm.models.weight_map import RowMapping

# `post_attention_layernorm` is the MLP's input norm in Llama, but not here.
_NAMES = {
    **LLAMA_NAMES,
    "self_attention.post_layernorm.": ["post_attention_layernorm."],
    "mlp.linear_fc1.layer_norm_": ["pre_feedforward_layernorm."],
    "mlp.post_layernorm.": ["post_feedforward_layernorm."],
}


class Gemma3TextFamily(LanguageFamily):
    model_types = ("gemma3_text",)

    def decoder_from_hf(self, config: Any) -> DecoderSpec:
        values = text_config.TextConfig(config)
        values.require("hidden_activation", "gelu_pytorch_tanh")
        values.require("use_bidirectional_attention", False)
        values.require("attn_logit_softcapping")
        values.require("final_logit_softcapping")
        values.skip("sliding_window_pattern")  # transformers has turned it into `layer_types`
        sizes, rope = values.sizes(), values.take("rope_parameters")
        sliding = text_config.rotary_fields(rope["sliding_attention"])
        if sliding["rope_scaling"]:
            raise text_config.unsupported("rope_parameters", rope)
        return values.finish(
            **sizes,
            **text_config.rotary_fields(rope["full_attention"]),
            layer_types=values.layer_types(
                sizes["num_layers"], "sliding_attention", "full_attention"
            ),
            sliding_window=values.take("sliding_window"),
            sliding_rotary_base=sliding["rotary_base"],
            query_pre_attn_scalar=values.take("query_pre_attn_scalar"),
            normalization="rmsnorm1p",
            activation="geglu",
            qk_norm=True,
            post_norms=True,
            scales_embedding=True,
        )

    def decoder_to_hf(self, decoder: DecoderSpec) -> Any:
        sliding = {"rope_type": "default", "rope_theta": decoder.sliding_rotary_base}
        return text_config.written_config(
            decoder,
            self.decoder_from_hf,
            rope_parameters={
                "sliding_attention": sliding,
                "full_attention": text_config.rope_parameters(decoder),
            },
            layer_types=decoder.layer_types,
            sliding_window=decoder.sliding_window,
            query_pre_attn_scalar=decoder.query_pre_attn_scalar,
        )

    def decoder_rows(self, decoder: DecoderSpec, key: str, rows: int) -> list[RowMapping]:
        return row_mappings(decoder, key, rows, _NAMES)
