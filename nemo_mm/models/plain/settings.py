"""Refuse by name the settings that need Megatron's layers, and resolve those that are `auto`."""

from dataclasses import replace
from functools import reduce

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.errors import ConfigError

_LAYOUT = "runs under data parallelism alone"
_OWN_LAYERS = "computes its layers itself"
_ANY_ORDER = "may leave weights unused on one rank, which would hang an overlapped reduction"
# A key under `model` -> the values that the route serves, and why it serves no other.
_SERVED: dict[str, tuple[tuple[object, ...], str]] = {
    "route": (("auto", "transformers"), "is what this run was trained as"),
    "tensor_model_parallel_size": ((1,), _LAYOUT),
    "context_parallel_size": ((1, None), _LAYOUT),
    "pipeline_model_parallel_size": ((1,), _LAYOUT),
    "virtual_pipeline_model_parallel_size": ((None, 1), _LAYOUT),
    "expert_model_parallel_size": ((1,), _LAYOUT),
    "pipeline_layers": ((None,), _LAYOUT),
    "fp8": ((False,), _OWN_LAYERS),
    "transformer_engine": (("auto", False), _OWN_LAYERS),
    "gradient_accumulation_fusion": (("auto", False), _OWN_LAYERS),
    "seq_len_interpolation_factor": ((None,), _OWN_LAYERS),
    "activations_checkpoint_granularity": ((None, "full"), "recomputes only whole layers"),
    "activations_checkpoint_method": ((None, "uniform"), "recomputes all layers or none"),
    "activations_checkpoint_num_layers": ((None, 1), "recomputes each layer by itself"),
    "hidden_dropout": ((0,), "trains without dropout, but for LoRA's"),
    "attention_dropout": ((0,), "trains without dropout, but for LoRA's"),
    "override_vocab_size": ((None,), "keeps its vocabulary"),
    "optim.overlap_param_sync": ((False,), _ANY_ORDER),
    "optim.overlap_grad_sync": (("auto", False), _ANY_ORDER),
    "data.feature_cache_gib": ((0,), "runs its tower inside its own forward pass"),
    "data.packed_sequence": ((False,), "takes whole samples, with its processor's pixels"),
    "data.use_audio_in_video": ((False, None), "is given no sound"),
}
_FOR_SEQ2SEQ = dict.fromkeys(
    ("data.train_on_prompt", "data.eod_mask_loss"),
    ((False,), "is an encoder-decoder, which learns each whole answer and never the prompt"),
)


def fit_settings(model: ModelConfig, title: str, is_seq2seq: bool) -> ModelConfig:
    """Return the settings that a run uses. `title` is the name of transformers' class."""
    for key, (served, reason) in (_SERVED | (_FOR_SEQ2SEQ if is_seq2seq else {})).items():
        if (value := reduce(getattr, key.split("."), model)) not in served:
            raise refusal(f"model.{key}={value}", title, reason, "Remove the key")
    return replace(
        model,
        transformer_engine=False,
        use_flash_attention=False,  # torch's SDPA chooses the kernel
        gradient_accumulation_fusion=False,
        optim=replace(model.optim, overlap_grad_sync=False),
        data=replace(model.data, share_starts=False),
    )


def refusal(subject: str, title: str, reason: str, way_out: str) -> ConfigError:
    return ConfigError(
        f"{subject} cannot be used with this model. It is computed by transformers' own {title} "
        f"(model.route=transformers), which {reason}. {way_out}."
    )
