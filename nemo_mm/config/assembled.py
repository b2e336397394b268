"""Whole models to start from: our runs and exports, NeVA's archives, LLaVA and SmolVLM."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_mm.config import nemo_files, pretrained_parts
from nemo_mm.config.architecture import (
    Architecture,
    LitaShape,
    LoraShape,
    MediaMarks,
    Origin,
    ProjectorShape,
    projector_shape,
)
from nemo_mm.config.checkpoint import find_checkpoint, is_run
from nemo_mm.config.decoder_shape import FAMILIES, DecoderShape, pretrained_shape
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.pretrained_parts import image_settings, model_config
from nemo_mm.config.tower_shape import pretrained_tower, settle_tower
from nemo_mm.config.typed import build
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.hub import Source, locate, locate_file

EXPORT_FORMAT = 1
EXPORT_MANIFEST = "nemo_mm.json"
LLAVA_MARKS = MediaMarks(patch="<image>", start=[], end=[], keeps_ends=False)
SMOLVLM_MARKS = MediaMarks(
    patch="<image>",
    start=["<fake_token_around_image>", "<global-img>"],
    end=["<fake_token_around_image>"],
    keeps_ends=True,
)
_KEY = "model.restore_from_path"


def describe_assembled(location: str) -> Architecture:
    """Adapters that the model has count as merged into it."""
    if is_run(location):
        return _from_run(location)
    source = locate(location, _KEY)
    if manifest := export_manifest(source):
        found = build(Architecture, manifest["architecture"])
        found = replace(found, template=_for_chats(manifest["template"]))
    else:
        found = _from_transformers(source)
    if found.lora:
        raise ConfigError(
            f"{location} holds only adapters. Give it as model.peft.restore_from_path, and the "
            f"model that they belong to as {_KEY}."
        )
    origin = Origin(kind="transformers", source=source, parts=found.parts())
    return replace(found, origins=[origin], tokenizer=source)


def describe_archive(location: str, model: ModelConfig) -> Architecture:
    """An archive lacks what was frozen. There, the user's `from_pretrained` wins over its own."""
    archive = nemo_files.Archive(location, _KEY, model)
    own, user = archive.settings.mm_cfg, model.mm_cfg
    decoder, origins = None, list[Origin]()
    if own.llm.freeze or archive.settings.peft.peft_scheme:
        name = user.llm.from_pretrained or own.llm.from_pretrained
        decoder, origins, _ = pretrained_parts.language_model(name, model)
    decoder = decoder or archive.decoder()
    tower, more = None, list[Origin]()
    if own.vision_encoder.from_pretrained is not None:
        name = user.vision_encoder.from_pretrained or own.vision_encoder.from_pretrained
        tower, more = pretrained_parts.vision_encoder(name)
    if tower := settle_tower(own.vision_encoder, tower, location):
        tower = replace(tower, aspect=archive.settings.data.image_aspect_ratio or "square")
    template = archive.settings.data.conv_template
    found = Architecture(
        decoder=decoder,
        tower=tower,
        projector=projector_shape(own.mm_mlp_adapter_type or "linear"),
        marks=MediaMarks.of_neva(own.llm.model_type, bool(own.use_im_start_end)),
        lita=LitaShape.of(archive.settings),
        lora=archive.lora(decoder),
        tokenizer=archive.tokenizer(),
        template=own.llm.model_type if template in (None, "plain") else template,
    )
    return replace(found, origins=[archive.origin(found.parts()), *origins, *more])


def export_manifest(source: Source) -> dict[str, Any] | None:
    manifest = source.read(EXPORT_MANIFEST)
    if manifest and manifest["format"] > EXPORT_FORMAT:
        raise WeightsError(
            f"{source.name} has export format {manifest['format']}, and this nemo_mm reads up to "
            f"{EXPORT_FORMAT}. Upgrade nemo_mm."
        )
    return manifest


def projector_origins(model: ModelConfig) -> list[Origin]:
    key, location = "model.mm_cfg.pretrain_mm_mlp_adapter", model.mm_cfg.pretrain_mm_mlp_adapter
    if not location:
        return []
    if is_run(location):
        kind, source = "run", _pinned(location)
    else:
        kind = "nemo" if nemo_files.is_archive(location) else "transformers"
        source = (locate_file if Path(location).expanduser().is_file() else locate)(location, key)
    return [Origin(kind=kind, source=source, parts=["projector"])]


def adapter_origins(model: ModelConfig, architecture: Architecture) -> list[Origin]:
    key, location = "model.peft.restore_from_path", model.peft.restore_from_path
    return [adapter_origin(location, key, model, architecture)] if location else []


def adapter_origin(
    location: str, key: str, model: ModelConfig, architecture: Architecture
) -> Origin:
    """Adapters, with the small parts that trained beside them."""
    found: LoraShape | None
    if is_run(location):
        kind, source = "run_adapter", _pinned(location)
        found = find_checkpoint(source.name).architecture.lora
    elif nemo_files.is_archive(location):
        archive = nemo_files.Archive(location, key, model)
        kind = "nemo"
        source = archive.source
        found = archive.lora(architecture.decoder)
    else:
        kind, source = "peft", locate(location, key)
        if not (manifest := export_manifest(source)):
            raise ConfigError(
                f"{key}={location} was not written by `nemo-mm export --adapter`. Our adapters "
                "share one down matrix for q, k and v, and others do not: merge those with PEFT, "
                f"and give the result as {_KEY}."
            )
        found = build(Architecture, manifest["architecture"]).lora
    if found is None or found != architecture.lora:
        raise ConfigError(
            f"{key}={location} has {found or 'no adapters'}, but model.peft asks for "
            f"{architecture.lora or 'none'}. Set peft_scheme=lora, and lora_tuning to match."
        )
    small = [part for part in architecture.parts() if part.endswith(("projector", "head"))]
    return Origin(kind=kind, source=source, parts=["adapter", "new_rows", *small])


def _pinned(run: str) -> Source:
    return Source(str(find_checkpoint(run).folder.resolve()))


def _from_run(location: str) -> Architecture:
    """What that run only referred to keeps its origin."""
    source = _pinned(location)
    saved = find_checkpoint(source.name)
    found = replace(saved.architecture, lora=None)
    lasting = [origin for origin in found.origins if origin.is_lasting]
    return replace(
        found,
        origins=[
            Origin(kind="run", source=source, parts=found.parts()),
            *(
                replace(o, parts=[part for part in o.parts if part in found.parts()])
                for o in lasting
            ),
        ],
        tokenizer=Source(str(saved.folder / "tokenizer")),
        template=_for_chats(saved.manifest["template"]),
    )


def _for_chats(template: dict[str, Any]) -> dict[str, Any] | None:
    """The `plain` of a first stage would drop the questions of the second."""
    return template if template["layout"] == "chat" else None


def _from_transformers(source: Source) -> Architecture:
    from transformers import AutoConfig

    values = model_config(source)
    if (name := values.get("model_type")) in FAMILIES:
        return Architecture(decoder=pretrained_shape(values, source.name))
    if name not in ASSEMBLIES:
        raise ConfigError(
            f"{source.name} has the architecture {name!r}, which is not supported. Supported: "
            f"{', '.join([*ASSEMBLIES, *FAMILIES])}."
        )
    if "quantization_config" in values:
        raise ConfigError(f"{source.name} is quantised. Use the model's 16- or 32-bit weights.")
    config = AutoConfig.for_model(**values)
    decoder = pretrained_shape(config.text_config.to_dict(), source.name)
    return ASSEMBLIES[name](config, decoder, image_settings(source), source.name)


def _llava(config: Any, decoder: DecoderShape, pictures: dict[str, Any], name: str) -> Architecture:
    tower = pretrained_tower(config.vision_config.to_dict(), pictures, name)
    layer = config.vision_feature_layer
    keeps_all = config.vision_feature_select_strategy == "full"
    if (
        not isinstance(layer, int)
        or config.projector_hidden_act != "gelu"
        or not (keeps_all or tower.class_token_length)
    ):
        raise ConfigError(
            f"{name} is a LLaVA model that is not supported: it takes features from several "
            "layers, drops a patch, or has another activation than GELU in its projector."
        )
    pads = pictures.get("do_pad") and pictures.get("image_processor_type", "").startswith("Llava")
    return Architecture(
        decoder=_tied_if(
            config.tie_word_embeddings or decoder.share_embeddings_and_output_weights, decoder
        ),
        tower=replace(
            tower,
            used_layers=layer % (tower.num_layers + 1),
            keeps_class_token=keeps_all and bool(tower.class_token_length),
            aspect="pad" if pads else "square",
        ),
        projector=ProjectorShape(linear_layers=2, bias=config.multimodal_projector_bias),
        marks=LLAVA_MARKS,
    )


def _smolvlm(
    config: Any, decoder: DecoderShape, pictures: dict[str, Any], name: str
) -> Architecture:
    """Each picture is taken whole, as with `do_image_splitting=False`."""
    vision = config.vision_config.to_dict() | {"model_type": "siglip"}
    tower = pretrained_tower(vision, {"resample": 1} | pictures, name)
    long_side = (
        pictures.get("size", {}).get("longest_edge") if pictures.get("do_resize", True) else None
    )
    return Architecture(
        decoder=_tied_if(config.tie_word_embeddings, decoder),
        tower=replace(tower, used_layers=tower.num_layers, final_norm=True, long_side=long_side),
        projector=projector_shape(f"pixel_shuffle{config.scale_factor}x"),
        marks=SMOLVLM_MARKS,
    )


def _tied_if(is_tied: bool, decoder: DecoderShape) -> DecoderShape:
    return replace(decoder, share_embeddings_and_output_weights=bool(is_tied))


# transformers' `model_type` -> its reader.
ASSEMBLIES: dict[str, Callable[[Any, DecoderShape, dict[str, Any], str], Architecture]] = {
    "llava": _llava,
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
}
