"""The sizes of the recipes' models, so that a plan needs no network and no accepted licence."""

from dataclasses import replace
from typing import Any

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.text.tokenizer_files import load_tokenizer

_LLM_KEYS = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "override_vocab_size",
    "num_moe_experts",
)
_LLMS = {
    "lmsys/vicuna-7b-v1.5": (32, 4096, 11008, 32, 32, 32000),
    "lmsys/vicuna-13b-v1.5": (40, 5120, 13824, 40, 40, 32000),
    "meta-llama/Llama-2-7b-chat-hf": (32, 4096, 11008, 32, 32, 32000),
    "meta-llama/Meta-Llama-3-8B-Instruct": (32, 4096, 14336, 32, 8, 128256),
    "mistralai/Mistral-7B-Instruct-v0.2": (32, 4096, 14336, 32, 8, 32000),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": (32, 4096, 14336, 32, 8, 32000, 8),
    "NousResearch/Nous-Hermes-2-Yi-34B": (60, 7168, 20480, 56, 8, 64000),
}
_TOWER_KEYS = (
    "model_type",
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "patch_dim",
    "crop_size",
)
_TOWERS = {"openai/clip-vit-large-patch14-336": ("clip", 24, 1024, 16, 14, [336, 336])}


def resolve_for_planning(model: ModelConfig) -> ModelSpec:
    """Resolve the model's spec, from the built-in sizes where possible, with `vocab_size` set."""
    llm, tower = model.mm_cfg.llm, model.mm_cfg.vision_encoder
    if not model.restore_from_path and (decoder := _LLMS.get(llm.from_pretrained or "")):
        llm_sizes: dict[str, Any] = dict(zip(_LLM_KEYS, decoder, strict=False))
        model = replace(model, **llm_sizes)
        llm = replace(llm, from_pretrained=None)
    if not model.restore_from_path and (sizes := _TOWERS.get(tower.from_pretrained or "")):
        tower_sizes: dict[str, Any] = dict(zip(_TOWER_KEYS, sizes, strict=True))
        tower = replace(tower, from_pretrained=None, **tower_sizes)
    spec = resolve_model(
        replace(model, mm_cfg=replace(model.mm_cfg, llm=llm, vision_encoder=tower))
    )
    size = max(spec.decoder.vocab_size, model.override_vocab_size or 0)
    size = size or len(load_tokenizer(model.tokenizer, spec.tokenizer))
    return replace(spec, decoder=replace(spec.decoder, vocab_size=size))
