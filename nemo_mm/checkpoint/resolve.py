"""Resolve the settings to a `ModelSpec`. This fetches configuration files, but no weights."""

import logging
from dataclasses import replace
from pathlib import Path

from nemo_mm.checkpoint import adapters, nemo, pretrained_parts, whole_models
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ImageTokens, ModelSpec, WeightSource
from nemo_mm.errors import ConfigError
from nemo_mm.models.decoder_settings import resolve_decoder
from nemo_mm.models.encoders.clip import resolve_tower
from nemo_mm.models.encoders.lita import check_lita, resolve_lita
from nemo_mm.models.encoders.projectors import check_projector, projector_spec
from nemo_mm.models.encoders.whisper import resolve_audio
from nemo_mm.models.family import ASSEMBLED, family_of
from nemo_mm.objectives.base import make_objective
from nemo_mm.utils.hub import ModelFiles
from nemo_mm.utils.plugins import load_plugins

log = logging.getLogger(__name__)


def resolve_model(model: ModelConfig, resumed: Checkpoint | None = None) -> ModelSpec:
    """Resolve every null key. A resumed run does not need the run that it once started from."""
    load_plugins(model.data.plugins)
    if resumed and _starts_as_before(model, resumed):
        tokenizer = ModelFiles(str(resumed.folder / "tokenizer"))
        base = replace(resumed.spec, tokenizer=tokenizer)
        spec = _apply_settings(model, base, str(resumed.folder))
        # Stored adapters may have given the run their shape, and they may be gone by now.
        if _adapter_shape(model) == _adapter_shape(resumed.config.model):
            return spec
        adapted = adapters.resolve_adapters(model, spec, str(resumed.folder))
        return replace(adapted, origins=spec.origins)
    if not (location := model.restore_from_path):
        base = _from_parts(model)
    elif nemo.is_archive(location):
        base = whole_models.resolve_archive(location, model)
    else:
        base = whole_models.resolve_whole_model(location, model)
        _note_replaced_parts(model, base)
    origin = location or "the settings"
    spec = adapters.resolve_adapters(model, _apply_settings(model, base, origin), origin)
    return replace(spec, origins=whole_models.projector_origins(model) + spec.origins)


def _starts_as_before(model: ModelConfig, resumed: Checkpoint) -> bool:
    """Return whether the settings restore a model, and from where the checkpoint's run did."""
    names = list(filter(None, _starts(model)))
    if not names or _sources(model) != _sources(resumed.config.model):
        return False
    # The same words lead elsewhere once a link or the working directory has changed.
    known = [Path(origin.source.name) for origin in resumed.spec.origins]
    paths = [Path(name).expanduser().resolve() for name in names if Path(name) not in known]
    strays = [path for path in paths if not any(one.is_relative_to(path) for one in known)]
    return not strays or not all(path.exists() for path in paths)


def _sources(model: ModelConfig) -> list[str | None]:
    parts = (model.mm_cfg.llm, model.mm_cfg.vision_encoder, model.mm_cfg.audio_encoder)
    return [*_starts(model), *(part.from_pretrained for part in parts)]


def _starts(model: ModelConfig) -> list[str | None]:
    projector = model.mm_cfg.pretrain_mm_mlp_adapter
    return [model.restore_from_path, model.peft.restore_from_path, projector]


def _adapter_shape(model: ModelConfig) -> list[object]:
    lora = model.peft.lora_tuning
    names = ("adapter_dim", "alpha", "target_modules", "layer_selection")
    return [
        model.peft.peft_scheme,
        model.peft.quantization_bit,
        *(getattr(lora, name) for name in names),
    ]


def _from_parts(model: ModelConfig) -> ModelSpec:
    settings, llm = model.mm_cfg, model.mm_cfg.llm
    pretrained, origins, tokenizer = pretrained_parts.language_model(llm.from_pretrained, model)
    return ModelSpec(
        decoder=resolve_decoder(model, pretrained, llm.from_pretrained or "the shape"),
        marks=ImageTokens.of_neva(llm.model_type, bool(settings.use_im_start_end)),
        origins=origins,
        tokenizer=tokenizer,
    )


def _note_replaced_parts(model: ModelConfig, base: ModelSpec) -> None:
    known = " ".join(origin.source.name for origin in base.origins)
    for name in (
        model.mm_cfg.llm.from_pretrained,
        base.tower and model.mm_cfg.vision_encoder.from_pretrained,
    ):
        if name and name.strip("./") not in known:
            log.warning("model.restore_from_path takes the place of %s.", name)


def _apply_settings(model: ModelConfig, base: ModelSpec, origin: str) -> ModelSpec:
    """Check the base model against the settings, and add the parts that only they describe."""
    decoder = resolve_decoder(model, base.decoder, origin)
    spec = replace(
        _with_audio(model, _with_tower(model, base, origin), origin),
        decoder=decoder,
        lita=base.lita if model.mm_cfg.use_lita is None else resolve_lita(model),
        scores=make_objective(model).num_scores,
    )
    if spec.tower or spec.audio:
        spec = replace(spec, family=spec.family or ASSEMBLED)
    spec = family_of(spec).configure(spec, model.data)
    if model.mm_cfg.use_im_start_end not in (None, base.marks.keeps_ends):
        raise _conflict("use_im_start_end", origin)
    if spec.published and (spec.decoder != base.decoder or spec.lita):
        raise _conflict("use_lita, or model.seq_len_interpolation_factor,", origin)
    check_projector(spec)
    check_lita(spec, model)
    return spec


def _conflict(name: str, origin: str) -> ConfigError:
    return ConfigError(
        f"model.mm_cfg.{name} conflicts with {origin}. Set the key to null: it follows from there."
    )


def _with_tower(model: ModelConfig, base: ModelSpec, origin: str) -> ModelSpec:
    settings, name = model.mm_cfg.vision_encoder, model.mm_cfg.mm_mlp_adapter_type
    projector = projector_spec(name) if name else base.projector
    if base.tower:
        tower = resolve_tower(settings, base.tower, origin)
        origins = list[WeightSource]()
        if projector != base.projector:
            raise _conflict("mm_mlp_adapter_type", origin)
        if tower != base.tower:
            raise _conflict("vision_encoder.vision_select_layer or vision_select_feature", origin)
    else:
        pretrained, origins = pretrained_parts.vision_encoder(settings.from_pretrained)
        tower = resolve_tower(settings, pretrained, settings.from_pretrained or "a square tower")
    if tower and model.data.image_aspect_ratio and not base.published:
        tower = replace(tower, aspect=model.data.image_aspect_ratio)
    return replace(base, tower=tower, projector=projector, origins=base.origins + origins)


def _with_audio(model: ModelConfig, base: ModelSpec, origin: str) -> ModelSpec:
    settings, projector = model.mm_cfg.audio_encoder, base.audio_projector
    if settings.adapter_type:
        projector = projector_spec(settings.adapter_type, "model.mm_cfg.audio_encoder.adapter_type")
    if projector.merged_side > 1 or not projector.linear_layers:
        raise ConfigError("model.mm_cfg.audio_encoder.adapter_type is `linear` or `mlp{N}x_gelu`.")
    if base.audio:
        if (resolve_audio(settings, base.audio, origin), projector) != (
            base.audio,
            base.audio_projector,
        ):
            raise _conflict("audio_encoder.adapter_type or stack", origin)
        return base
    pretrained, origins = pretrained_parts.audio_encoder(settings.from_pretrained)
    audio = resolve_audio(settings, pretrained, str(settings.from_pretrained))
    return replace(base, audio=audio, audio_projector=projector, origins=base.origins + origins)
