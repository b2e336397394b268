"""Decide which linear layers get LoRA adapters."""

from nemo_mm.config.model_schema import LoraConfig
from nemo_mm.config.model_spec import DecoderSpec, LoraSpec
from nemo_mm.errors import ConfigError

_LINEAR_LAYERS = {
    "attention_qkv": "self_attention.linear_qkv",
    "attention_dense": "self_attention.linear_proj",
    "mlp_fc1": "mlp.linear_fc1",
    "mlp_fc2": "mlp.linear_fc2",
}


def resolve_lora(settings: LoraConfig, decoder: DecoderSpec) -> LoraSpec:
    wanted, rank = tuple(settings.target_modules), settings.adapter_dim
    names = [name for name in _LINEAR_LAYERS if "all" in wanted or name.startswith(wanted)]
    layers = sorted(set(settings.layer_selection or range(1, decoder.num_layers + 1)))
    if not names or layers[-1] > decoder.num_layers:
        raise ConfigError(
            "model.peft.lora_tuning needs at least one of target_modules, and a "
            f"layer_selection within the model's {decoder.num_layers} layers."
        )
    if decoder.num_moe_experts and names[-1].startswith("mlp"):
        raise ConfigError(
            "Experts take no adapters. Set model.peft.lora_tuning.target_modules=[attention]."
        )
    return LoraSpec(
        rank=rank,
        scale=(settings.alpha or rank) / rank,
        targets=[_LINEAR_LAYERS[name] for name in names],
        layers=[number - 1 for number in layers],
    )
