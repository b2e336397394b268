"""Keys of NeVA and of other tools that are not in our schema: ignored, refused or renamed."""

from fnmatch import fnmatchcase
from typing import Any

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

# Other tools' names for our settings, recognised in any section.
RENAMED = {
    "dataset": "model.data.data_path",
    "data_path_val": "model.data.val_dataset",
    "template": "model.data.conv_template",
    "cutoff_len": "model.encoder_seq_length",
    "dataset_dir": "model.data.image_folder or model.data.video_folder",
    "data_folder": "model.data.image_folder or model.data.video_folder",
    "do_pan_and_scan": "model.data.image_do_pan_and_scan",
    "fps": "model.data.video_fps",
    "sample_nframe": "model.data.num_frames",
    "learning_rate": "model.optim.lr",
    "max_new_tokens": "max_completion_length, under the objective's key",
    "teacher_model": "model.distill.teacher_model_name_or_path",
    "logging_steps": "trainer.log_every_n_steps",
    "router_aux_loss_coef": "model.moe_aux_loss_coeff",
}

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
    if ours := RENAMED.get(key.rpartition(".")[2]):
        raise ConfigError(f"{key} is another tool's name. Here it is {ours}.")
    return any(fnmatchcase(key, pattern) for pattern in WITHOUT_EFFECT)


def is_known(key: str) -> bool:
    """Return whether NeVA's files have this key, or a section of this name."""
    known = (*FIXED, *WITHOUT_EFFECT, *COPIES)
    return any(fnmatchcase(key, pattern) or pattern.startswith(f"{key}.") for pattern in known)
