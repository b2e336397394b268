"""Keys of NeVA and of other tools that are not in our schema: ignored, refused or renamed."""

from fnmatch import fnmatchcase
from typing import Any

from nemo_mm.config.schema import Config
from nemo_mm.config.typed import all_keys, namesakes
from nemo_mm.errors import ConfigError


def _under(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


# They tune NeMo's, Lightning's or Apex's machinery, or ask for what always happens here.
WITHOUT_EFFECT = [
    *_under("", "name cluster_type"),
    *_under(
        "trainer.",
        """logger enable_checkpointing use_distributed_sampler limit_test_batches benchmark
        enable_model_summary enable_progress_bar num_sanity_val_steps""",
    ),
    *_under(
        "exp_manager.checkpoint_callback_params.",
        "always_save_nemo save_nemo_on_train_end filename model_parallel_size",
    ),
    *_under("exp_manager.ema.", "decay validate_original_weights every_n_steps cpu_offload"),
    *_under(
        "model.",
        """mcore_gpt max_position_embeddings use_scaled_init_method apply_query_key_layer_scaling
        pre_process post_process persist_layer_norm overlap_p2p_comm batch_p2p_comm
        num_micro_batches_with_partial_activation_checkpoints
        activations_checkpoint_layers_per_pipeline fp16_lm_cross_entropy masked_softmax_fusion
        bias_dropout_add_fusion use_cpu_initialization onnx_safe bias_activation_fusion
        megatron_legacy fp8_hybrid fp8_interval use_emha megatron_amp_O2 async_grad_allreduce
        grad_allreduce_chunk_size_mb grad_div_ar_fusion apex_transformer_log_level
        gradient_as_bucket_view no_seqlen_plus_one_input_tokens posistion_embedding_type
        moe_token_dispatcher_type""",
    ),
    *_under("model.tokenizer.", "delimiter sentencepiece_legacy"),
    *_under(
        "model.data.",
        """lazy_preprocess is_multimodal media_type image_token_len sep_token_between_frames
        crop_size preprocess_on_fly neat_packing use_fast_tokenizer""",
    ),
    *_under("model.nsys_profile.", "start_step end_step ranks gen_shape"),
    *_under(
        "model.dpo.",
        """padding_free use_logits_to_keep use_liger_loss precompute_ref_batch_size padding_value
        label_pad_token_id dataset_num_proc model_adapter_name output_router_logits""",
    ),
    "model.mm_cfg.vision_encoder.from_hf",
    "model.energon.data.*",
]

# Key -> the one value that asks for nothing we lack, and what is lacking otherwise.
FIXED: dict[str, tuple[object, str]] = {
    "restore_from_path": (None, "NeVA itself never reads it"),
    "trainer.accumulate_grad_batches": (1, "accumulation follows from model.global_batch_size"),
    "trainer.check_val_every_n_epoch": (None, "use trainer.val_check_interval=1.0"),
    "exp_manager.ema.enable": (False, "averaged weights are not supported"),
    "model.peft.lora_tuning.weight_tying": (False, "adapters do not share weights"),
    "model.peft.lora_tuning.position_embedding_strategy": (None, "adapters do not share weights"),
    "model.distill.seq_kd": (False, "write the teacher's answers with `nemo-mm generate`"),
    "model.dpo.tools": (None, "give each record its `tools`"),
    "model.position_embedding_type": ("rope", "only rotary positions are supported"),
    "model.transformer_block_type": ("pre_ln", "only pre-norm layers are supported"),
    "model.attention_type": ("multihead", "use model.num_query_groups"),
    "model.normalize_attention_scores": (True, "attention scores are always scaled"),
    "model.headscale": (False, "learned head scales are not supported"),
    "model.openai_gelu": (False, "only the exact GELU is supported"),
    "model.ffn_dropout": (0, "use model.hidden_dropout"),
    "model.do_layer_norm_weight_decay": (False, "norms never decay"),
    "model.fp32_residual_connection": (False, "residuals have the precision of the run"),
    "model.nsys_profile.enabled": (False, "use exp_manager.profile_steps"),
    "model.energon.use_energon": (
        False,
        "with `true`, model.energon.data or data_path must name data",
    ),
    "model.tokenizer.vocab_file": (None, "give a tokenizer's folder in model.tokenizer.type"),
    "model.tokenizer.merge_file": (None, "give a tokenizer's folder in model.tokenizer.type"),
    "model.data.audio_sampling_rate": (16000, "Whisper takes 16,000 samples a second"),
    "model.data.split_special_tokens": (False, "typed turn and media tokens always stay text"),
}

# NeVA's files repeat these keys by interpolation. Copy -> original.
COPIES = {
    "model.precision": "trainer.precision",
    "model.resume_from_checkpoint": "exp_manager.resume_from_checkpoint",
    "model.data.global_batch_size": "model.global_batch_size",
    "model.data.micro_batch_size": "model.micro_batch_size",
}

_LORA = "model.peft.lora_tuning"
_SAVING = "exp_manager.checkpoint_callback_params"

# Our setting -> other tools' names for it, which are recognised in any section. docs/switching.md
# shows the same to users. A name that we share needs no entry, since the nearest key is offered.
_THEIR_NAMES = {
    "model.restore_from_path": "model model_name_or_path",
    "model.data.conv_template": "template chat_template_path",
    "trainer.precision": "torch_dtype dtype bf16 fp16",
    "model.mm_cfg.llm.freeze": "freeze_llm freeze_language_model",
    "model.mm_cfg.vision_encoder.freeze": "freeze_vit freeze_vision_tower",
    "model.mm_cfg.freeze_mm_mlp_adapter": "freeze_aligner freeze_multi_modal_projector",
    "model.tokenizer.additional_special_tokens": "new_special_tokens add_special_tokens",
    "model.moe_aux_loss_coeff": "router_aux_loss_coef moe_aux_loss_coef",
    # Data
    "model.data.data_path": "dataset dataset_name",
    "model.data.data_path for the records, and model.data.image_folder or "
    "model.data.video_folder for their media": "dataset_dir",
    "model.data.image_folder or model.data.video_folder": "media_dir data_folder",
    "model.data.val_dataset": "eval_dataset dataset_test_split data_path_val",
    "model.data.val_rate": "split_dataset_ratio val_size",
    "model.data.concat_sampling_probabilities": "interleave_prob interleave_probs",
    "model.data.default_system (model.data.system names a column)": "system",
    "model.encoder_seq_length": "max_length cutoff_len",
    "model.data.train_on_prompt or model.data.mask_history; by default, all answers train": (
        "loss_scale assistant_only_loss completion_only_loss"
    ),
    "model.data.skip_bad_records": "strict",
    "model.data.streaming": "dataset_streaming",
    "model.data.num_workers": "dataloader_num_workers",
    "model.data.preprocessing_num_workers": "dataset_num_proc",
    # LoRA
    "model.peft.peft_scheme": "tuner_type train_type finetuning_type use_peft",
    f"{_LORA}.adapter_dim": "lora_rank lora_r",
    f"{_LORA}.alpha": "lora_alpha",
    f"{_LORA}.adapter_dropout": "lora_dropout",
    f"{_LORA}.target_modules": "lora_target lora_target_modules",
    "model.peft.restore_from_path": "adapters adapter_name_or_path",
    # Batch and schedule
    "model.global_batch_size, which counts a step's samples on all devices together": (
        "per_device_train_batch_size gradient_accumulation_steps"
    ),
    "model.data.packing, which is on by default": "padding_free",
    "trainer.max_epochs": "num_train_epochs",
    "model.optim.lr": "learning_rate",
    "model.optim.encoder_lr": "vit_lr",
    "model.optim.projector_lr": "aligner_lr",
    "model.optim.sched.name": "lr_scheduler_type",
    "model.optim.betas": "adam_beta1 adam_beta2",
    "model.optim.eps": "adam_epsilon",
    "trainer.gradient_clip_val": "max_grad_norm",
    # Pixels and frames
    "model.data.image_max_pixels": "max_pixels image_max_token_num",
    "model.data.image_do_pan_and_scan": "do_pan_and_scan",
    "model.data.max_patches": "max_num",
    "model.data.video_fps": "fps",
    "model.data.video_maxlen": "fps_max_frames",
    "model.data.num_frames": "sample_nframe",
    # Parallelism and memory
    "trainer.devices": "nproc_per_node num_processes",
    "model.parallel_layout=auto, which splits the model as far as memory demands": "deepspeed fsdp",
    "model.context_parallel_size": "sequence_parallel_size",
    "model.activations_checkpoint_granularity": """gradient_checkpointing recompute_granularity
        disable_gradient_checkpointing activation_checkpointing""",
    "model.use_flash_attention": "attn_impl flash_attn attn_implementation",
    # Saving and evaluation
    "exp_manager.explicit_log_dir": "output_dir",
    "trainer.log_every_n_steps": "logging_steps",
    "exp_manager.create_wandb_logger or exp_manager.create_tensorboard_logger": "report_to",
    "trainer.val_check_interval": "eval_steps eval_strategy",
    f"{_SAVING}.every_n_train_steps": "save_steps save_strategy",
    f"{_SAVING}.save_top_k": "save_total_limit",
    f"{_SAVING}.monitor": "metric_for_best_model",
    f"{_SAVING}.mode": "greater_is_better",
    "the option --checkpoint best of evaluate, generate and export": "load_best_model_at_end",
    "exp_manager.early_stopping_callback_params.patience": (
        "early_stop_interval early_stopping_steps early_stopping_patience"
    ),
    "model.evaluation.metrics": "predict_with_generate compute_metrics",
    # Objectives
    "model.objective": "rlhf_type stage",
    "beta under the objective's key, such as model.dpo.beta": "pref_beta",
    "model.dpo.loss_type, or model.objective for ORPO and SimPO": "pref_loss",
    "model.dpo.rpo_alpha": "pref_ftx",
    "model.dpo.label_smoothing": "dpo_label_smoothing",
    "model.kto.desirable_weight": "kto_chosen_weight",
    "model.kto.undesirable_weight": "kto_rejected_weight",
    "model.distill.teacher_model_name_or_path": "teacher_model",
    "max_completion_length, under the objective's key": "max_new_tokens",
    "model.global_batch_size, which counts prompts and not completions": (
        "generation_batch_size steps_per_generation"
    ),
    "model.grpo.reward_funcs": "reward_model",
    "model.data.plugins": "external_plugins",
    "model.grpo.mask_truncated_completions": "overlong_filter",
    "model.grpo.soft_punish_cache": "soft_cache_length",
    "model.grpo.use_vllm, which always means a server": "vllm_mode",
    "model.grpo.vllm_server_base_url": "vllm_server_host vllm_server_port",
}
RENAMED = {name: ours for ours, names in _THEIR_NAMES.items() for name in names.split()}

# One of these is part of each key by which other tools quantise a model.
_QUANTIZATION = (
    *("load_in_4bit", "load_in_8bit", "bnb_4bit", "llm_int8", "quantization", "quantisation"),
    *("quant_bits", "quant_method", "quant_type", "double_quant", "qlora", "q_lora"),
)


def is_ignored(key: str, value: Any) -> bool:
    """Return whether a key outside the schema can be ignored. Raise if it asks for what we lack."""
    if key in FIXED:
        neutral, reason = FIXED[key]
        if value not in (neutral, None, ""):
            raise ConfigError(f"{key}={value} is refused: {reason}. Remove the key.")
        return True
    if any(word in key for word in _QUANTIZATION):
        raise ConfigError(
            f"{key} is no key here. 4- and 8-bit bases have one: model.peft.quantization_bit=4 "
            "or 8, with model.peft.peft_scheme=lora."
        )
    if any(fnmatchcase(key, pattern) for pattern in WITHOUT_EFFECT):
        return True
    if ours := RENAMED.get(key.rpartition(".")[2].lower()):
        raise ConfigError(f"{key} is another tool's name. Here it is {ours}.")
    return False


def setting_for_option(name: str) -> str | None:
    """Return our setting for what another tool's command line takes as `--name`, if we have one."""
    if any(word in name for word in _QUANTIZATION):
        return "model.peft.quantization_bit"
    return RENAMED.get(name.lower()) or " or ".join(namesakes(name, all_keys(Config))) or None


def is_known(key: str) -> bool:
    """Return whether NeVA's files have this key, or a section of this name."""
    known = (*FIXED, *WITHOUT_EFFECT, *COPIES)
    return any(fnmatchcase(key, pattern) or pattern.startswith(f"{key}.") for pattern in known)
