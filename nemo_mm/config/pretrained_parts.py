"""What a `from_pretrained` names: the part's shape, and the origin of its weights."""

import importlib.util
from pathlib import Path
from typing import Any

from nemo_mm.config import nemo_files
from nemo_mm.config.architecture import Origin
from nemo_mm.config.audio_shape import AudioShape, pretrained_audio
from nemo_mm.config.decoder_shape import DecoderShape, pretrained_shape
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.tower_shape import TowerShape, open_clip_tower, pretrained_tower
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.hub import Source, locate, locate_file

_OPEN_CLIP = "open_clip:"
_TOWER_KEY = "model.mm_cfg.vision_encoder.from_pretrained"


def language_model(
    name: str | None, model: ModelConfig
) -> tuple[DecoderShape | None, list[Origin], Source | None]:
    """With its tokenizer."""
    if not name:
        return None, [], None
    if nemo_files.is_archive(name):
        archive = nemo_files.Archive(name, "model.mm_cfg.llm.from_pretrained", model)
        return archive.decoder(), [archive.origin(["llm"])], archive.tokenizer()
    source = locate(name, "model.mm_cfg.llm.from_pretrained")
    origin = Origin(kind="transformers", source=source, parts=["llm"])
    return pretrained_shape(model_config(source), name), [origin], source


def vision_encoder(name: str | None) -> tuple[TowerShape | None, list[Origin]]:
    if not name:
        return None, []
    if nemo_files.is_archive(name):
        raise ConfigError(
            f"{_TOWER_KEY}={name}: NeMo's own CLIP is not supported. Name the transformers or "
            "OpenCLIP model that it was converted from."
        )
    if name.startswith(_OPEN_CLIP):
        source, values = _open_clip_model(*name.removeprefix(_OPEN_CLIP).partition("/")[::2])
    else:
        source = locate(name.removeprefix("hf-hub:"), _TOWER_KEY)
        is_transformers = "model_type" in (source.read("config.json") or {})
        values = None if is_transformers else source.read("open_clip_config.json")
    if values:
        shape, kind = open_clip_tower(values, name), "open_clip"
    else:
        shape = pretrained_tower(model_config(source), image_settings(source), name)
        kind = "transformers"
    return shape, [Origin(kind=kind, source=source, parts=["tower"])]


def audio_encoder(name: str | None) -> tuple[AudioShape | None, list[Origin]]:
    if not name:
        return None, []
    source = locate(name, "model.mm_cfg.audio_encoder.from_pretrained")
    origin = Origin(kind="transformers", source=source, parts=["audio_tower"])
    return pretrained_audio(model_config(source), name), [origin]


def model_config(source: Source) -> dict[str, Any]:
    values = source.read("config.json")
    if not isinstance(values, dict):
        raise WeightsError(f"{source.name} has no config.json. Give a transformers model.")
    return values


def image_settings(source: Source) -> dict[str, Any]:
    nested = (source.read("processor_config.json") or {}).get("image_processor")
    return nested or source.read("preprocessor_config.json") or {}


def _open_clip_model(architecture: str, tag: str) -> tuple[Source, dict[str, Any] | None]:
    """The tag is one of OpenCLIP's, or a file of weights."""
    if importlib.util.find_spec("open_clip") is None:
        raise ConfigError(
            f"{_TOWER_KEY} has one of OpenCLIP's own names, which needs `pip install "
            "open-clip-torch`. The model's name on the hub needs nothing."
        )
    import open_clip

    values = open_clip.get_model_config(architecture)
    listed = open_clip.get_pretrained_cfg(architecture, tag)
    if values and Path(tag).expanduser().is_file():
        return locate_file(tag, _TOWER_KEY), values
    if not values or not listed.get("hf_hub"):
        raise ConfigError(
            f"{_TOWER_KEY}: OpenCLIP has no model {architecture!r} with the tag or file {tag!r}. "
            "See open_clip.list_pretrained()."
        )
    source = locate("/".join(listed["hf_hub"].split("/")[:2]), _TOWER_KEY)
    quick = {"quick_gelu": True} if listed.get("quick_gelu") else {}
    return source, {"model_cfg": values | quick, "preprocess_cfg": listed}
