"""The whole model described without its weights: each part's shape and where it comes from."""

import re
from dataclasses import dataclass
from typing import Any

from nemo_mm.config.decoder_shape import DecoderShape, pretrained_shape, settle_decoder
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.tower_shape import TowerShape, pretrained_tower, settle_tower
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.hub import Source, locate


@dataclass(frozen=True, kw_only=True)
class ProjectorShape:
    linear_layers: int
    """With a GELU between each two. 0 passes the features through."""
    bias: bool = True
    merged_side: int = 1
    """Each square of this many patches a side becomes one feature."""
    norm: bool = False
    """A LayerNorm before the first linear layer."""


PROJECTORS = {
    "identity": ProjectorShape(linear_layers=0),
    "linear": ProjectorShape(linear_layers=1),
    "mlp_downsample": ProjectorShape(linear_layers=2, merged_side=2, norm=True),
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    decoder: DecoderShape
    tower: TowerShape | None
    projector: ProjectorShape
    decoder_source: Source | None = None
    tower_source: Source | None = None

    def sources(self) -> dict[str, Source]:
        """Of the parts that are pretrained."""
        named = {"tower": self.tower_source, "llm": self.decoder_source}
        return {part: source for part, source in named.items() if source}


def describe_model(model: ModelConfig) -> Architecture:
    """Settle every null shape key. Fetches configuration files, but no weights."""
    llm, vision = model.mm_cfg.llm.from_pretrained, model.mm_cfg.vision_encoder.from_pretrained
    decoder_source = tower_source = decoder = tower = None
    if llm:
        decoder_source = locate(llm, "model.mm_cfg.llm.from_pretrained")
        decoder = pretrained_shape(_model_config(decoder_source), llm)
    if vision:
        tower_source = locate(vision, "model.mm_cfg.vision_encoder.from_pretrained")
        processor = tower_source.read("preprocessor_config.json") or {}
        tower = pretrained_tower(_model_config(tower_source), processor, vision)
    architecture = Architecture(
        decoder=settle_decoder(model, decoder, llm or "the shape"),
        tower=settle_tower(model.mm_cfg.vision_encoder, tower, vision or "a square tower"),
        projector=projector_shape(model.mm_cfg.mm_mlp_adapter_type),
        decoder_source=decoder_source,
        tower_source=tower_source,
    )
    _check_parts_fit(architecture)
    return architecture


def projector_shape(name: str) -> ProjectorShape:
    if match := re.fullmatch(r"mlp([1-9]\d?)x_gelu", name):
        return ProjectorShape(linear_layers=int(match[1]))
    if name not in PROJECTORS:
        raise ConfigError(
            f"model.mm_cfg.mm_mlp_adapter_type={name} is unknown. "
            f"Choices: {', '.join(PROJECTORS)}, mlp2x_gelu, mlp3x_gelu and so on."
        )
    return PROJECTORS[name]


def _model_config(source: Source) -> dict[str, Any]:
    values = source.read("config.json")
    if not isinstance(values, dict):
        raise WeightsError(f"{source.name} has no config.json. Give a transformers model.")
    return values


def _check_parts_fit(architecture: Architecture) -> None:
    tower, projector, decoder = architecture.tower, architecture.projector, architecture.decoder
    if tower is None:
        return
    if not projector.linear_layers and tower.hidden_size != decoder.hidden_size:
        raise ConfigError(
            f"model.mm_cfg.mm_mlp_adapter_type=identity needs equal widths, but the tower has "
            f"{tower.hidden_size} and the language model {decoder.hidden_size}. Use `linear`."
        )
    if projector.merged_side > 1 and tower.keeps_class_token and tower.class_token_length:
        raise ConfigError(
            "This projector merges a grid of patches, which has no place for the class token. "
            "Set model.mm_cfg.vision_encoder.vision_select_feature=patch."
        )
