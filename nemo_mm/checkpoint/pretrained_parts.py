"""Resolve a `from_pretrained` setting to the part's spec and its weight source."""

from nemo_mm.checkpoint import nemo
from nemo_mm.checkpoint.open_clip import find_open_clip_model, open_clip_tower
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import AudioSpec, DecoderSpec, VisionSpec, WeightSource
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.clip import read_tower
from nemo_mm.models.encoders.whisper import read_audio
from nemo_mm.models.family import read_decoder
from nemo_mm.utils.hub import ModelFiles, locate

_OPEN_CLIP = "open_clip:"
_TOWER_KEY = "model.mm_cfg.vision_encoder.from_pretrained"


def language_model(
    name: str | None, model: ModelConfig
) -> tuple[DecoderSpec | None, list[WeightSource], ModelFiles | None]:
    """Return the named language model's spec, weight sources and tokenizer files."""
    if not name:
        return None, [], None
    if nemo.is_archive(name):
        archive = nemo.Archive(name, "model.mm_cfg.llm.from_pretrained", model)
        return archive.decoder(), [archive.origin(["llm"])], archive.tokenizer()
    source = locate(name, "model.mm_cfg.llm.from_pretrained")
    origin = WeightSource(kind="transformers", source=source, parts=["llm"])
    return read_decoder(source.model_config(), name), [origin], source


def vision_encoder(name: str | None) -> tuple[VisionSpec | None, list[WeightSource]]:
    """Return the named vision encoder's spec and weight sources."""
    if not name:
        return None, []
    if nemo.is_archive(name):
        raise ConfigError(
            f"{_TOWER_KEY}={name}: NeMo's own CLIP is not supported. Name the transformers or "
            "OpenCLIP model that it was converted from."
        )
    if name.startswith(_OPEN_CLIP):
        source, values = find_open_clip_model(name.removeprefix(_OPEN_CLIP), _TOWER_KEY)
    else:
        source = locate(name.removeprefix("hf-hub:"), _TOWER_KEY)
        is_transformers = "model_type" in (source.read("config.json") or {})
        values = None if is_transformers else source.read("open_clip_config.json")
    if values:
        tower, kind = open_clip_tower(values, name), "open_clip"
    else:
        tower = read_tower(source.model_config(), source.image_settings(), name)
        kind = "transformers"
    return tower, [WeightSource(kind=kind, source=source, parts=["tower"])]


def audio_encoder(name: str | None) -> tuple[AudioSpec | None, list[WeightSource]]:
    """Return the named audio encoder's spec and weight sources."""
    if not name:
        return None, []
    source = locate(name, "model.mm_cfg.audio_encoder.from_pretrained")
    origin = WeightSource(kind="transformers", source=source, parts=["audio_tower"])
    return read_audio(source.model_config(), name), [origin]
