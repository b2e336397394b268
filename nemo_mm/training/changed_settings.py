"""Compare two whole configurations. A key counts unless a table here says why it does not."""

import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, get_args

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.evaluation_schema import EvaluationConfig
from nemo_mm.config.model_schema import PlannedKey
from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.config.schema import CheckpointConfig, Config, EarlyStoppingConfig
from nemo_mm.config.typed import all_keys, flatten
from nemo_mm.utils.console import shorten
from nemo_mm.utils.files import changed_fields

_LONGEST_VALUE = 200


def _keys(section: str, names: str) -> set[str]:
    return {f"{section}.{name}" for name in names.split()}


WITHOUT_EFFECT = {
    *_keys("trainer", "accelerator max_time log_every_n_steps val_check_interval"),
    *_keys("trainer", "max_skipped_steps timeout_seconds startup_timeout_seconds"),
    *_keys("trainer", "slurm_margin_seconds"),
    *_keys("exp_manager", "explicit_log_dir exp_dir name profile_steps create_checkpoint_callback"),
    *_keys("exp_manager", "resume_if_exists resume_ignore_no_checkpoint resume_from_checkpoint"),
    *_keys("exp_manager", "create_tensorboard_logger create_wandb_logger"),
    *_keys("exp_manager.wandb_logger_kwargs", "project name"),
    *all_keys(CheckpointConfig, "exp_manager.checkpoint_callback_params"),
    "exp_manager.create_early_stopping_callback",
    *all_keys(EarlyStoppingConfig, "exp_manager.early_stopping_callback_params"),
    *all_keys(EvaluationConfig, "model.evaluation"),
    *_keys("model", "parallel_layout transformer_engine use_flash_attention compile_kernels"),
    *_keys("model", "gradient_accumulation_fusion moe_grouped_gemm make_vocab_size_divisible_by"),
    *_keys("model", "activations_checkpoint_granularity activations_checkpoint_method"),
    *_keys("model", "activations_checkpoint_num_layers spread_tower"),
    *_keys("model.optim", "name overlap_grad_sync overlap_param_sync bucket_cap_mb"),
    *_keys("model.data", "num_workers preprocessing_num_workers preprocessing_batch_size"),
    *_keys("model.data", "cache_dir overwrite_cache feature_cache_gib max_dropped_share"),
    *_keys("model.dpo", "precompute_ref_log_probs generate_during_eval"),
    *_keys("model.kto", "precompute_ref_log_probs generate_during_eval"),
    *_keys("model", "orpo.generate_during_eval simpo.generate_during_eval"),
    *_keys("model.grpo", "reward_timeout_seconds vllm_server_base_url vllm_server_timeout"),
    *_keys("model.grpo", "vllm_weights_dir"),
}
"""These change the speed, the rounding, what is logged or kept, or when a job gives up."""

LAYOUT = {
    *_keys("trainer", "devices num_nodes"),
    *_keys("model", "micro_batch_size micro_batch_tokens micro_batch_frames sequence_parallel"),
    *_keys("model", "generation_cache_gib"),
    *_keys("model", "tensor_model_parallel_size expert_model_parallel_size pipeline_layers"),
    *_keys("model", "pipeline_model_parallel_size virtual_pipeline_model_parallel_size"),
    *_keys("model", "context_parallel_size"),
    *_keys("model.data", "packing share_starts"),
    *_keys(
        "model", "dpo.shared_prompts kto.shared_prompts orpo.shared_prompts simpo.shared_prompts"
    ),
}
"""These have an effect only where the result depends on the layout, as with dropout."""

COMPARED_AS_RESOLVED = {
    "trainer.precision",
    *_keys("model", "restore_from_path route peft.restore_from_path peft.peft_scheme"),
    *_keys("model", "data.conv_template dpo.ref_model dpo.ref_adapter_name"),
    *_keys("model.kto", "ref_model ref_adapter_name"),
    "model.distill.teacher_model_name_or_path",
    *_keys("model.tokenizer", "library type model"),
    "model.peft.quantization_bit",
    *_keys("model.peft.lora_tuning", "adapter_dim alpha target_modules layer_selection"),
    *({f"model.{field.name}" for field in fields(DecoderSpec)} & set(all_keys(Config))),
    *_keys("model.mm_cfg", "llm.from_pretrained pretrain_mm_mlp_adapter mm_mlp_adapter_type"),
    *_keys("model.mm_cfg", "use_im_start_end use_lita"),
    *_keys("model.mm_cfg.vision_encoder", "from_pretrained model_type patch_dim crop_size"),
    *_keys("model.mm_cfg.vision_encoder", "hidden_size num_layers num_attention_heads"),
    *_keys("model.mm_cfg.vision_encoder", "class_token_length vision_select_layer"),
    *_keys("model.mm_cfg.vision_encoder", "vision_select_feature"),
    *_keys("model.mm_cfg.audio_encoder", "from_pretrained adapter_type stack window_seconds"),
    *_keys("model.mm_cfg.audio_encoder", "hidden_size num_layers num_attention_heads"),
}
"""A resume compares the model, the weights, the template and the precision that these lead to."""

LENGTH = _keys("trainer", "max_steps max_epochs")
"""These have an effect only through the number of steps."""

_DATASETS = _keys("model.data", "data_path val_dataset")
_PATHS = ("path", "image_folder", "video_folder", "audio_folder", "plugins")


def setting_changes(
    before: Config, now: Config, skipped: Collection[str], data_is_same: bool
) -> Iterator[str]:
    """Describe each difference that can alter the result, apart from the keys in `skipped`.

    With `data_is_same`, a dataset that has only moved is no difference.
    """
    exempt = {*WITHOUT_EFFECT, *LAYOUT, *COMPARED_AS_RESOLVED, *skipped}
    return differences(_values(before, exempt, data_is_same), _values(now, exempt, data_is_same))


def changes_as_given(before: Config, now: Config) -> Iterator[str]:
    """Describe the differences where no checkpoint tells what the earlier settings led to."""
    exempt = WITHOUT_EFFECT | LAYOUT
    old, new = (_values(config, exempt, data_is_same=False) for config in (before, now))
    return differences(old, new)


def layout_changes(before: Config, now: Config) -> Iterator[str]:
    """Describe how the layout differs, as far as the user has chosen it and not the planner."""
    # The settings hold the planner's choices by now, so `auto` no longer tells which they are.
    layout = now.model.parallel_layout
    planned = get_args(PlannedKey) if layout == "auto" else now.model.planned_keys()
    keys = sorted(LAYOUT - {f"model.{name}" for name in planned})
    old, new = (dict(flatten(asdict(config))) for config in (before, now))
    return differences({key: old[key] for key in keys}, {key: new[key] for key in keys})


def differences(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Describe each value that differs between two trees. What one of them lacks is None there."""
    for name in now | before:
        old, new = before.get(name), now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{prefix}{name}.")
        elif _normal(name, old) != _normal(name, new):
            yield f"{prefix}{name} was {_short(old)} and is {_short(new)}"


def _values(config: Config, exempt: set[str], data_is_same: bool) -> dict[str, Any]:
    """Return the settings by their dotted keys. Each dataset is a group, however it was given."""
    left_out = exempt | _DATASETS
    values = {key: value for key, value in flatten(asdict(config)) if key not in left_out}
    for key in sorted(_DATASETS):
        entries = DataConfig(data_path=getattr(config.model.data, key.rpartition(".")[2]))
        for at, entry in enumerate(entries.training_sets()):
            own = changed_fields(entry) | ({"path": None} if data_is_same else {})
            values |= {f"{key}[{at}].{name}": value for name, value in own.items()}
    return values


def _normal(key: str, value: Any) -> Any:
    """Spell a path in one way."""
    if key.rpartition(".")[2] not in _PATHS or value is None:
        return value
    paths = value if isinstance(value, list) else [value]
    return [os.path.realpath(Path(str(path)).expanduser()) for path in paths]


def _short(value: Any) -> str:
    return shorten(str(value), _LONGEST_VALUE)
