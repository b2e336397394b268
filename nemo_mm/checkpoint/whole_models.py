"""Describe a whole model to start from: a run, an export, a `.nemo` file or a family's own."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_mm.checkpoint import nemo, pretrained_parts
from nemo_mm.checkpoint.manifest import export_manifest, find_checkpoint, is_run, stored_spec
from nemo_mm.checkpoint.peft import is_adapter
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import (
    ImageTokens,
    ModelSpec,
    WeightSource,
)
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.clip import resolve_tower
from nemo_mm.models.encoders.lita import resolve_lita
from nemo_mm.models.encoders.projectors import projector_spec
from nemo_mm.models.family import FAMILIES, PLAIN, hf_config
from nemo_mm.models.plain.family import PlainFamily
from nemo_mm.utils.hub import ModelFiles, locate, locate_file

log = logging.getLogger(__name__)
_KEY = "model.restore_from_path"
_OTHER_ROUTE = "With model.route=transformers, transformers' own module computes it."


def resolve_whole_model(location: str, model: ModelConfig) -> ModelSpec:
    """Return the spec of a run, an export or a model of transformers.

    Adapters that the model has count as merged into it.
    """
    if is_run(location):
        return _from_run(location)
    source = locate(location, _KEY)
    spec: ModelSpec | None
    if manifest := export_manifest(source):
        spec = stored_spec(manifest)
        if not spec.lora and model.route not in ("auto", _route_of(spec)):
            spec = _from_transformers(source, model)
        spec = replace(spec, template=_for_chats(manifest["template"]))
    else:
        spec = None if is_adapter(source) else _from_transformers(source, model)
    if spec is None or spec.lora:
        raise ConfigError(
            f"{location} holds only adapters. Give it as model.peft.restore_from_path, and the "
            f"model that they belong to as {_KEY}."
        )
    kind = "module" if spec.family == PLAIN else "transformers"
    origin = WeightSource(kind=kind, source=source, parts=spec.parts())
    return replace(spec, origins=[origin], tokenizer=source)


def resolve_archive(location: str, model: ModelConfig) -> ModelSpec:
    """Return the spec of a `.nemo` archive's model.

    An archive lacks what was frozen. For those parts, the user's `from_pretrained` wins over the
    archive's.
    """
    archive = nemo.Archive(location, _KEY, model)
    archived, user = archive.settings.mm_cfg, model.mm_cfg
    decoder, origins = None, list[WeightSource]()
    if archived.llm.freeze or archive.settings.peft.peft_scheme:
        name = user.llm.from_pretrained or archived.llm.from_pretrained
        decoder, origins, _ = pretrained_parts.language_model(name, model)
    decoder = decoder or archive.decoder()
    tower, tower_origins = None, list[WeightSource]()
    if archived.vision_encoder.from_pretrained is not None:
        name = user.vision_encoder.from_pretrained or archived.vision_encoder.from_pretrained
        tower, tower_origins = pretrained_parts.vision_encoder(name)
    if tower := resolve_tower(archived.vision_encoder, tower, location):
        tower = replace(tower, aspect=archive.settings.data.image_aspect_ratio or "square")
    template = archive.settings.data.conv_template
    spec = ModelSpec(
        decoder=decoder,
        tower=tower,
        projector=projector_spec(archived.mm_mlp_adapter_type or "linear"),
        marks=ImageTokens.of_neva(archived.llm.model_type, bool(archived.use_im_start_end)),
        lita=resolve_lita(archive.settings),
        lora=archive.lora(decoder),
        tokenizer=archive.tokenizer(),
        template=archived.llm.model_type if template in (None, "plain") else template,
    )
    return replace(spec, origins=[archive.origin(spec.parts()), *origins, *tower_origins])


def projector_origins(model: ModelConfig) -> list[WeightSource]:
    """Return the weight source that `pretrain_mm_mlp_adapter` names, if any."""
    key, location = "model.mm_cfg.pretrain_mm_mlp_adapter", model.mm_cfg.pretrain_mm_mlp_adapter
    if not location:
        return []
    if is_run(location):
        kind, source = "run", pinned(location)
    else:
        kind = "nemo" if nemo.is_archive(location) else "transformers"
        source = (locate_file if Path(location).expanduser().is_file() else locate)(location, key)
    return [WeightSource(kind=kind, source=source, parts=["projector"])]


def pinned(run: str) -> ModelFiles:
    """Return the checkpoint that a run has now, so that a later one does not take its place."""
    return ModelFiles(str(find_checkpoint(run).folder.resolve()))


def _from_run(location: str) -> ModelSpec:
    """Return a run's spec. Frozen weights left out of its checkpoint keep their weight source."""
    source = pinned(location)
    saved = find_checkpoint(source.name)
    spec = replace(saved.spec, lora=None)
    persistent = [origin for origin in spec.origins if origin.is_persistent]
    return replace(
        spec,
        origins=[
            WeightSource(kind="run", source=source, parts=spec.parts()),
            *(
                replace(o, parts=[part for part in o.parts if part in spec.parts()])
                for o in persistent
            ),
        ],
        tokenizer=ModelFiles(str(saved.folder / "tokenizer")),
        template=_for_chats(saved.manifest["template"]),
    )


def _for_chats(template: dict[str, Any]) -> dict[str, Any] | None:
    """Keep only a chat template: a first stage's `plain` would drop the second's questions."""
    return template if template["layout"] == "chat" else None


def _route_of(spec: ModelSpec) -> str:
    return "transformers" if spec.family == PLAIN else "megatron"


def _from_transformers(files: ModelFiles, model: ModelConfig) -> ModelSpec:
    values = files.model_config()
    name = str(values.get("model_type"))
    if model.route == "transformers" or (model.route == "auto" and name not in FAMILIES):
        spec = PlainFamily().from_files(files)
        if model.route == "auto":
            log.info(
                "No family describes the architecture %r, so transformers' own module computes it, "
                "under data parallelism alone (model.route=transformers).",
                name,
            )
        return spec
    if name not in FAMILIES:
        raise ConfigError(
            f"{files.name} has the architecture {name!r}, which is not supported on Megatron's "
            f"layers. Supported: {', '.join(FAMILIES)}. A plugin can add a family. {_OTHER_ROUTE}"
        )
    config = hf_config(values, files.name)
    try:
        spec = FAMILIES[name]().from_hf(config, files)
    except ConfigError as error:
        if "model.route" in str(error):
            raise
        raise ConfigError(f"{error} {_OTHER_ROUTE}") from error
    return replace(spec, family=spec.family or name) if spec.tower else spec
