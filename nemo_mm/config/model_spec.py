"""The model described without its weights: the size of each part, and where its weights are.

Checkpoints and exports store these records by their fields' names. So a field is never renamed, a
new one has a default, and adding one raises the formats in `checkpoint/manifest.py`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.utils.hub import ModelFiles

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
class DecoderSpec:
    """Fields that are also settings have the settings' names."""

    family: str = "llama"
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int = 0
    """Rows of the pretrained embedding."""
    normalization: str = "rmsnorm"
    layernorm_epsilon: float = 1e-5
    activation: str = "swiglu"
    bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    share_embeddings_and_output_weights: bool = False
    sliding_window: int | None = None
    rotary_base: float = 10000.0
    rotary_percentage: float = 1.0
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    """In the terms of transformers' `rope_parameters`; empty for none."""
    max_positions: int = 4096
    num_moe_experts: int | None = None
    moe_router_topk: int = 2

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    model_type: str
    hidden_size: int
    ffn_hidden_size: int
    num_layers: int
    num_attention_heads: int
    patch_dim: int
    image_size: int
    class_token_length: int
    activation: str
    norm_epsilon: float
    mean: list[float]
    std: list[float]
    short_side: int | None
    """Resize the short side to this and crop the centre. None resizes both sides."""
    long_side: int | None = None
    """Before all else, bring the long side to this, as SmolVLM does."""
    resample: int = 3
    """One of Pillow's filters. 3 is bicubic."""
    aspect: str = "square"
    used_layers: int
    """How many layers run before the features are taken."""
    final_norm: bool = False
    keeps_class_token: bool = False

    @property
    def crop_size(self) -> list[int]:
        return [self.image_size, self.image_size]


@dataclass(frozen=True, kw_only=True)
class AudioSpec:
    hidden_size: int
    ffn_hidden_size: int
    num_layers: int
    num_attention_heads: int
    mel_bins: int = 80
    window_seconds: int = 30
    stack: int = 4


@dataclass(frozen=True, kw_only=True)
class ProjectorSpec:
    linear_layers: int
    """With a GELU between each two. 0 passes the features through."""
    bias: bool = True
    merged_side: int = 1
    """Each square of this many patches a side becomes one feature."""
    by_columns: bool = False
    """The order of such features."""
    norm: bool = False
    """A LayerNorm before the first linear layer."""


@dataclass(frozen=True, kw_only=True)
class ImageTokens:
    """The tokens that hold a medium's place."""

    patch: str
    start: list[str]
    end: list[str]
    keeps_ends: bool
    """If false, features overwrite the start and end tokens too."""

    @classmethod
    def of_neva(cls, model_type: str | None, use_im_start_end: bool) -> "ImageTokens":
        name = "<|reserved_special_token_{}|>" if model_type == "llama_3" else "<extra_id_{}>"
        patch, start, end = map(name.format, (3, 4, 5))
        return cls(patch=patch, start=[start], end=[end], keeps_ends=use_im_start_end)


@dataclass(frozen=True, kw_only=True)
class LitaSpec:
    pooling: str
    kept_frames: int
    time_tokens: int

    @property
    def marks_frames(self) -> bool:
        """The token format `im_vid_start_end`, which goes with this pooling alone."""
        return self.pooling == "temporal_all_resolution"


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    rank: int
    scale: float
    targets: list[str]
    """Linear layers, by their names within a layer."""
    layers: list[int]
    """Counted from 0."""


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """Files that weights are read from."""

    kind: str
    """A key of the table of readers."""
    source: ModelFiles
    parts: list[str]

    @property
    def is_persistent(self) -> bool:
        """A checkpoint may refer to such files. Another run's checkpoints get pruned."""
        return self.kind not in ("run", "run_adapter")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    decoder: DecoderSpec
    tower: VisionSpec | None = None
    projector: ProjectorSpec = field(default_factory=lambda: ProjectorSpec(linear_layers=1))
    audio: AudioSpec | None = None
    audio_projector: ProjectorSpec = field(default_factory=lambda: ProjectorSpec(linear_layers=2))
    marks: ImageTokens = field(default_factory=lambda: ImageTokens.of_neva(None, False))
    lita: LitaSpec | None = None
    lora: LoraSpec | None = None
    scores: int = 0
    """The outputs of a reward model's head, which takes the place of the output layer."""
    origins: list[WeightSource] = field(default_factory=list)
    """A weight comes from the first that has it. Parts that none names start at random."""
    tokenizer: ModelFiles | None = None
    template: str | dict[str, Any] | None = None
    """A restored model's chat template: its name, or its record."""
    family: str | None = None
    """The vision-language family. A model without encoders has only its decoder's."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What only the family reads. It must be JSON."""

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

    def without_sources(self) -> "ModelSpec":
        """Return what describes the computation alone, wherever the files lie."""
        return replace(self, origins=[], tokenizer=None, template=None)

    def origin_of(self, part: str) -> WeightSource | None:
        return next((origin for origin in self.origins if part in origin.parts), None)


def part_of(key: str) -> str:
    """The part that the weight of this name belongs to."""
    if key.endswith("row_changes"):
        return "new_rows"
    if ".lora." in key:
        return "adapter"
    first = key.partition(".")[0]
    return first if first in PARTS else "llm"


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    multiple: int = 128
    """Each tensor rank's rows are padded to a multiple of this."""
    trained_ids: tuple[int, ...] = ()
    """New tokens whose rows train although the rest is frozen. Their changes are kept apart."""

    def rows_per_rank(self, ranks: int) -> int:
        return -(-self.size // (self.multiple * ranks)) * self.multiple
