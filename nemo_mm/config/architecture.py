"""The whole model described without its weights: each part's shape and where it comes from."""

import re
from dataclasses import dataclass, field
from typing import Any

from nemo_mm.config.audio_shape import AudioShape
from nemo_mm.config.decoder_shape import DecoderShape
from nemo_mm.config.model_schema import LoraConfig, ModelConfig
from nemo_mm.config.tower_shape import TowerShape
from nemo_mm.errors import ConfigError
from nemo_mm.hub import Source

PARTS = {
    "tower": "Tower",
    "projector": "Projector",
    "audio_tower": "Audio",
    "audio_projector": " projector",
    "llm": "LLM",
    "adapter": "LoRA",
    "new_rows": "New tokens",
    "head": "Head",
}
"""Every weight belongs to one. The values are their titles."""


@dataclass(frozen=True, kw_only=True)
class ProjectorShape:
    linear_layers: int
    """With a GELU between each two. 0 passes the features through."""
    bias: bool = True
    merged_side: int = 1
    """Each square of this many patches a side becomes one feature."""
    by_columns: bool = False
    """The order of such features."""
    norm: bool = False
    """A LayerNorm before the first linear layer."""


# A pattern for the name -> the shape, from the number in the name.
PROJECTORS = {
    "identity": lambda _: ProjectorShape(linear_layers=0),
    "linear": lambda _: ProjectorShape(linear_layers=1),
    "mlp{N}x_gelu": lambda count: ProjectorShape(linear_layers=count),
    "mlp_downsample": lambda _: ProjectorShape(
        linear_layers=2, merged_side=2, by_columns=True, norm=True
    ),
    "pixel_shuffle": lambda _: ProjectorShape(linear_layers=1, bias=False, merged_side=2),
    "pixel_shuffle{N}x": lambda side: ProjectorShape(linear_layers=1, bias=False, merged_side=side),
}


def projector_shape(name: str, key: str = "model.mm_cfg.mm_mlp_adapter_type") -> ProjectorShape:
    for pattern, shape in PROJECTORS.items():
        if match := re.fullmatch(pattern.replace("{N}", r"([1-9]\d?)"), name):
            return shape(int(match[1]) if match.groups() else 0)
    raise ConfigError(f"{key}={name} is unknown. Choices: {', '.join(PROJECTORS)}.")


@dataclass(frozen=True, kw_only=True)
class MediaMarks:
    """The tokens that hold a medium's place."""

    patch: str
    start: list[str]
    end: list[str]
    keeps_ends: bool
    """If false, features overwrite the start and end tokens too."""

    @classmethod
    def of_neva(cls, model_type: str | None, use_im_start_end: bool) -> "MediaMarks":
        name = "<|reserved_special_token_{}|>" if model_type == "llama_3" else "<extra_id_{}>"
        patch, start, end = map(name.format, (3, 4, 5))
        return cls(patch=patch, start=[start], end=[end], keeps_ends=use_im_start_end)


@dataclass(frozen=True, kw_only=True)
class LitaShape:
    pooling: str
    kept_frames: int
    time_tokens: int

    @classmethod
    def of(cls, model: ModelConfig) -> "LitaShape | None":
        if not model.mm_cfg.use_lita:
            return None
        settings = model.mm_cfg.lita
        lita = cls(
            pooling=settings.lita_video_arch,
            kept_frames=settings.sample_frames,
            time_tokens=model.data.num_time_tokens,
        )
        needed = "im_vid_start_end" if lita.marks_frames else "v1"
        if needed != settings.visual_token_format:
            raise ConfigError(
                f"model.mm_cfg.lita.lita_video_arch={lita.pooling} needs "
                f"visual_token_format={needed}."
            )
        return lita

    @property
    def marks_frames(self) -> bool:
        """The token format `im_vid_start_end`, which goes with this pooling alone."""
        return self.pooling == "temporal_all_resolution"


_LINEAR_LAYERS = {
    "attention_qkv": "self_attention.linear_qkv",
    "attention_dense": "self_attention.linear_proj",
    "mlp_fc1": "mlp.linear_fc1",
    "mlp_fc2": "mlp.linear_fc2",
}


@dataclass(frozen=True, kw_only=True)
class LoraShape:
    rank: int
    scale: float
    targets: list[str]
    """Linear layers, by their names within a layer."""
    layers: list[int]
    """Counted from 0."""

    @classmethod
    def of(cls, settings: LoraConfig, decoder: DecoderShape) -> "LoraShape":
        wanted, rank = tuple(settings.target_modules), settings.adapter_dim
        names = [name for name in _LINEAR_LAYERS if "all" in wanted or name.startswith(wanted)]
        layers = sorted(set(settings.layer_selection or range(1, decoder.num_layers + 1)))
        if not names or layers[-1] > decoder.num_layers:
            raise ConfigError(
                "model.peft.lora_tuning needs at least one of target_modules, and a "
                f"layer_selection within the model's {decoder.num_layers} layers."
            )
        if decoder.num_moe_experts and names[-1].startswith("mlp"):
            raise ConfigError(
                "Experts take no adapters. Set model.peft.lora_tuning.target_modules=[attention]."
            )
        return cls(
            rank=rank,
            scale=(settings.alpha or rank) / rank,
            targets=[_LINEAR_LAYERS[name] for name in names],
            layers=[number - 1 for number in layers],
        )


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Files that weights are read from."""

    kind: str
    """A key of the table of readers."""
    source: Source
    parts: list[str]

    @property
    def is_lasting(self) -> bool:
        """A checkpoint may refer to such files. Another run's checkpoints get pruned."""
        return self.kind not in ("run", "run_adapter")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    decoder: DecoderShape
    tower: TowerShape | None = None
    projector: ProjectorShape = field(default_factory=lambda: projector_shape("linear"))
    audio: AudioShape | None = None
    audio_projector: ProjectorShape = field(default_factory=lambda: projector_shape("mlp2x_gelu"))
    marks: MediaMarks = field(default_factory=lambda: MediaMarks.of_neva(None, False))
    lita: LitaShape | None = None
    lora: LoraShape | None = None
    scores: int = 0
    """The outputs of a reward model's head, which takes the place of the output layer."""
    origins: list[Origin] = field(default_factory=list)
    """A weight comes from the first that has it. Parts that none names start at random."""
    tokenizer: Source | None = None
    template: str | dict[str, Any] | None = None
    """A restored model's chat template: its name, or its record."""

    def parts(self) -> list[str]:
        present = {
            "tower": self.tower,
            "projector": self.tower and self.projector.linear_layers,
            "audio_tower": self.audio,
            "audio_projector": self.audio,
            "llm": True,
            "adapter": self.lora,
            "head": self.scores,
        }
        return [part for part, is_present in present.items() if is_present]

    def trained_parts(self, model: ModelConfig) -> set[str]:
        settings = model.mm_cfg
        frozen = {
            "tower": settings.vision_encoder.freeze,
            "projector": settings.freeze_mm_mlp_adapter,
            "audio_tower": settings.audio_encoder.freeze,
            "audio_projector": settings.freeze_mm_mlp_adapter,
            "llm": settings.llm.freeze or self.lora,
        }
        return {part for part in self.parts() if not frozen.get(part)}

    def origin_of(self, part: str) -> Origin | None:
        return next((origin for origin in self.origins if part in origin.parts), None)


def part_of(key: str) -> str:
    """The part that the weight of this name belongs to."""
    if key.endswith("row_changes"):
        return "new_rows"
    if ".lora." in key:
        return "adapter"
    first = key.partition(".")[0]
    return first if first in PARTS else "llm"
