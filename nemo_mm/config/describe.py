"""From the settings to an `Architecture`. It fetches configuration files, but no weights."""

import logging
from dataclasses import replace

from nemo_mm.config import assembled, nemo_files, pretrained_parts
from nemo_mm.config.architecture import (
    Architecture,
    LitaShape,
    LoraShape,
    MediaMarks,
    Origin,
    projector_shape,
)
from nemo_mm.config.audio_shape import settle_audio
from nemo_mm.config.checkpoint import Checkpoint
from nemo_mm.config.decoder_shape import settle_decoder
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.tower_shape import settle_tower
from nemo_mm.errors import ConfigError
from nemo_mm.hub import Source

log = logging.getLogger(__name__)


def describe_model(model: ModelConfig, resumed: Checkpoint | None = None) -> Architecture:
    """Settle every null key. A resumed run does not need the run that it once started from."""
    if resumed and any(starts := _starts(model)) and starts == _starts(resumed.config.model):
        tokenizer = Source(str(resumed.folder / "tokenizer"))
        found = replace(resumed.architecture, tokenizer=tokenizer)
        return _settle(model, found, str(resumed.folder))
    if not (location := model.restore_from_path):
        found = _from_parts(model)
    elif nemo_files.is_archive(location):
        found = assembled.describe_archive(location, model)
    else:
        found = assembled.describe_assembled(location)
        _note_replaced_parts(model, found)
    architecture = _settle(model, found, location or "the settings")
    extra = assembled.projector_origins(model) + assembled.adapter_origins(model, architecture)
    return replace(architecture, origins=extra + architecture.origins)


def _starts(model: ModelConfig) -> list[str | None]:
    projector = model.mm_cfg.pretrain_mm_mlp_adapter
    return [model.restore_from_path, model.peft.restore_from_path, projector]


def _from_parts(model: ModelConfig) -> Architecture:
    settings, llm = model.mm_cfg, model.mm_cfg.llm
    found, origins, tokenizer = pretrained_parts.language_model(llm.from_pretrained, model)
    return Architecture(
        decoder=settle_decoder(model, found, llm.from_pretrained or "the shape"),
        marks=MediaMarks.of_neva(llm.model_type, bool(settings.use_im_start_end)),
        origins=origins,
        tokenizer=tokenizer,
    )


def _note_replaced_parts(model: ModelConfig, found: Architecture) -> None:
    known = " ".join(origin.source.name for origin in found.origins)
    for name in (
        model.mm_cfg.llm.from_pretrained,
        found.tower and model.mm_cfg.vision_encoder.from_pretrained,
    ):
        if name and name.strip("./") not in known:
            log.warning("model.restore_from_path takes the place of %s.", name)


def _settle(model: ModelConfig, found: Architecture, origin: str) -> Architecture:
    """What was found must agree with the settings. They may add parts that it lacks."""
    decoder = settle_decoder(model, found.decoder, origin)
    is_lora = model.peft.peft_scheme
    architecture = replace(
        _with_audio(model, _with_tower(model, found, origin), origin),
        decoder=decoder,
        lita=found.lita if model.mm_cfg.use_lita is None else LitaShape.of(model),
        lora=LoraShape.of(model.peft.lora_tuning, decoder) if is_lora else found.lora,
        scores=model.reward.output_dim if model.objective == "reward" else 0,
    )
    if found.lora and found.lora != architecture.lora:
        raise ConfigError(
            f"{origin} has other adapters than model.peft.lora_tuning asks for: {found.lora}."
        )
    if model.mm_cfg.use_im_start_end not in (None, found.marks.keeps_ends):
        raise _conflict("use_im_start_end", origin)
    _check_projector(architecture)
    _check_lita(architecture, model)
    return architecture


def _conflict(name: str, origin: str) -> ConfigError:
    return ConfigError(
        f"model.mm_cfg.{name} conflicts with {origin}. Set the key to null: it follows from there."
    )


def _with_tower(model: ModelConfig, found: Architecture, origin: str) -> Architecture:
    settings, name = model.mm_cfg.vision_encoder, model.mm_cfg.mm_mlp_adapter_type
    projector = projector_shape(name) if name else found.projector
    if found.tower:
        tower = settle_tower(settings, found.tower, origin)
        origins = list[Origin]()
        if projector != found.projector:
            raise _conflict("mm_mlp_adapter_type", origin)
        if tower != found.tower:
            raise _conflict("vision_encoder.vision_select_layer or vision_select_feature", origin)
    else:
        pretrained, origins = pretrained_parts.vision_encoder(settings.from_pretrained)
        tower = settle_tower(settings, pretrained, settings.from_pretrained or "a square tower")
    if tower and model.data.image_aspect_ratio:
        tower = replace(tower, aspect=model.data.image_aspect_ratio)
    return replace(found, tower=tower, projector=projector, origins=found.origins + origins)


def _with_audio(model: ModelConfig, found: Architecture, origin: str) -> Architecture:
    settings, projector = model.mm_cfg.audio_encoder, found.audio_projector
    if settings.adapter_type:
        projector = projector_shape(
            settings.adapter_type, "model.mm_cfg.audio_encoder.adapter_type"
        )
    if projector.merged_side > 1 or not projector.linear_layers:
        raise ConfigError("model.mm_cfg.audio_encoder.adapter_type is `linear` or `mlp{N}x_gelu`.")
    if found.audio:
        if (settle_audio(settings, found.audio, origin), projector) != (
            found.audio,
            found.audio_projector,
        ):
            raise _conflict("audio_encoder.adapter_type or stack", origin)
        return found
    pretrained, origins = pretrained_parts.audio_encoder(settings.from_pretrained)
    audio = settle_audio(settings, pretrained, str(settings.from_pretrained))
    return replace(found, audio=audio, audio_projector=projector, origins=found.origins + origins)


def _check_lita(architecture: Architecture, model: ModelConfig) -> None:
    lita, tower, frames = architecture.lita, architecture.tower, model.data.num_frames
    if lita is None:
        return
    if (
        not tower
        or tower.aspect == "keep"
        or (tower.keeps_class_token and tower.class_token_length)
    ):
        raise ConfigError(
            "LITA pools a square grid of patches. It needs a vision encoder, and rules out "
            "model.data.image_aspect_ratio=keep and a class token "
            "(vision_select_feature=cls_patch)."
        )
    side = -(-(tower.image_size // tower.patch_dim) // architecture.projector.merged_side)
    if lita.pooling == "temporal_spatial_pool" and side % 2:
        raise ConfigError(
            f"model.mm_cfg.lita.lita_video_arch={lita.pooling} halves the grid, which has an odd "
            f"side of {side}. Choose another pooling or tower."
        )
    if lita.marks_frames and frames not in (None, -1) and lita.kept_frames > (frames or 0):
        raise ConfigError(
            f"model.mm_cfg.lita.sample_frames={lita.kept_frames} is more than "
            f"model.data.num_frames={frames}."
        )
    if lita.time_tokens < 2:
        raise ConfigError("LITA needs model.data.num_time_tokens of 2 or more.")


def _check_projector(architecture: Architecture) -> None:
    tower, projector, decoder = architecture.tower, architecture.projector, architecture.decoder
    if tower is None:
        return
    if not projector.linear_layers and tower.hidden_size != decoder.hidden_size:
        raise ConfigError(
            "model.mm_cfg.mm_mlp_adapter_type=identity needs equal widths, but the tower has "
            f"{tower.hidden_size} and the language model {decoder.hidden_size}. Use `linear`."
        )
    if projector.merged_side > 1 and tower.keeps_class_token and tower.class_token_length:
        raise ConfigError(
            "This projector merges a grid of patches, which has no place for the class token. "
            "Set model.mm_cfg.vision_encoder.vision_select_feature=patch."
        )
