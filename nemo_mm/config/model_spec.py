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
"""The parts of a model, with their titles for display. Every weight belongs to one part."""


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """The sizes of a gated delta net, which some layers have in the place of attention."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    """How many tokens its convolution sees."""

    @property
    def heads_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def convolved_parts(self) -> list[int]:
        """Return the widths of the query, the key and the values that belong to one key head."""
        return [self.key_width, self.key_width, self.heads_per_key * self.value_width]

    @property
    def other_parts(self) -> list[int]:
        """Return the same for the output's gate, the strength of writing, and the decay."""
        return [self.heads_per_key * self.value_width, self.heads_per_key, self.heads_per_key]

    @property
    def projected_width(self) -> int:
        return self.key_heads * sum(self.convolved_parts + self.other_parts)


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """The language model's architecture. Fields that are also settings have the settings' names."""

    family: str = "llama"
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int = 0
    """The number of vocab rows in the pretrained embedding."""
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
    """RoPE scaling, in the terms of transformers' `rope_parameters`; empty for none."""
    max_positions: int = 4096
    num_moe_experts: int | None = None
    moe_router_topk: int = 2
    deepstack_layers: int = 0
    """After this many first layers, further features are added at the places of media. The
    encoder gives [features, hidden size x (1 + deepstack_layers)], the main features first."""
    two_way_images: bool = False
    """Whether the tokens in one run of an image's features all attend to each other."""
    mrope_section: list[int] = field(default_factory=list)
    """For M-RoPE: how many of the rotary frequencies go by time, by row and by column."""
    mrope_interleaved: bool = False
    """Whether the three axes take turns among the frequencies, rather than a block each."""
    layer_types: list[str] = field(default_factory=list)
    """Each layer's kind, in transformers' terms. It is empty if all layers are alike."""
    sliding_rotary_base: float | None = None
    """If set, sliding layers rotate with this base, and without `rope_scaling`."""
    query_pre_attn_scalar: int | None = None
    """Attention scores are divided by its root. None stands for `kv_channels`."""
    attention_gate: bool = False
    """Whether each head's output is multiplied by the sigmoid of a further projection."""
    post_norms: bool = False
    """Whether the outputs of attention and of the MLP are normalised too."""
    scales_embedding: bool = False
    """Whether tokens' embeddings are multiplied by the root of `hidden_size`. Features are not."""
    shared_expert_size: int = 0
    """The width of a gated expert that every token passes beside those chosen for it."""
    delta_net: DeltaNetSpec | None = None

    @property
    def gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def has_norm_bias(self) -> bool:
        return self.normalization.startswith("layernorm")

    @property
    def has_centred_norms(self) -> bool:
        """Return whether a norm multiplies by 1 + its weight."""
        return self.normalization.endswith("1p")

    def window_of(self, layer: int) -> int | None:
        """Return the sliding window of a layer, which is counted from 0 over all stages."""
        slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def delta_net_of(self, layer: int) -> DeltaNetSpec | None:
        is_linear = self.layer_types and self.layer_types[layer] == "linear_attention"
        return self.delta_net if is_linear else None

    def share_of(self, layer_type: str) -> float:
        """Return the fraction of the layers that `layer_types` gives this kind."""
        return self.layer_types.count(layer_type) / self.num_layers


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """The vision tower's architecture, and how its images are preprocessed."""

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
    """Resize an image's short side to this and crop the centre. None resizes both sides."""
    long_side: int | None = None
    """Resize an image's long side to this before all else, as SmolVLM does."""
    resample: int = 3
    """Pillow's resampling filter. 3 is bicubic."""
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
    """The number of linear layers, with a GELU between each two. 0 passes the features through."""
    bias: bool = True
    merged_side: int = 1
    """The spatial merge size: each square of this many patches a side becomes one feature."""
    by_columns: bool = False
    """Whether merged features are ordered column by column, rather than row by row."""
    norm: bool = False
    """Whether a LayerNorm comes before the first linear layer."""


@dataclass(frozen=True, kw_only=True)
class ImageTokens:
    """The special tokens that hold a media item's place in the text."""

    patch: str
    start: list[str]
    end: list[str]
    keeps_ends: bool
    """NeVA's `use_im_start_end`. If false, features overwrite the start and end tokens too."""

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
        """Return whether the token format is `im_vid_start_end`, which only one pooling uses."""
        return self.pooling == "temporal_all_resolution"


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    rank: int
    scale: float
    targets: list[str]
    """The linear layers that get an adapter, by their names within a decoder layer."""
    layers: list[int]
    """The decoder layers that get adapters, counted from 0."""
    split: dict[str, list[str]] = field(default_factory=dict)
    """For a target that joins several of transformers' layers: those that have an adapter of their
    own, as in PEFT, such as `q_proj`. Without an entry, all share one down matrix."""
    others: list[str] = field(default_factory=list)
    """The linear layers with an adapter that are not Megatron's, by their whole names."""

    def members(self, module: str) -> list[str]:
        """List the layers within this module that have an adapter of their own, if it is split."""
        is_parallel = module not in self.others
        return self.split.get(module.split(".", 3)[-1], []) if is_parallel else []

    def rank_of(self, module: str) -> int:
        """Return the rows of the down matrix on the module with this whole name, or 0 for none.

        A split module stacks its members' down matrices. Its up matrix is [outputs, rank] still.
        """
        if module in self.others:
            return self.rank
        *start, name = module.split(".", 3)
        if start[:2] != ["decoder", "layers"] or name not in self.targets:
            return 0
        return self.rank * (len(self.members(module)) or 1) * (int(start[2]) in self.layers)


@dataclass(frozen=True, kw_only=True)
class PublishedSpec:
    """The files by which transformers describes a model. An export gets them back."""

    config: dict[str, Any]
    """The content of `config.json`."""
    processor: dict[str, Any] = field(default_factory=dict)
    """The processor's settings, with those of its parts nested. A text-only model has none."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The content of `generation_config.json`."""


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """The files that the weights of some parts are read from."""

    kind: str
    """The files' format, as a key of the checkpoint package's `READERS`."""
    source: ModelFiles
    parts: list[str]

    @property
    def is_persistent(self) -> bool:
        """Return whether a checkpoint may refer to the files. A run's checkpoints get pruned."""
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
    quantization_bit: int | None = None
    """The bits in which the language model's linear layers are held, under `lora`."""
    scores: int = 0
    """The number of outputs of a reward model's head, which replaces the output layer."""
    origins: list[WeightSource] = field(default_factory=list)
    """The weight sources. A weight comes from the first that has it; parts that none names start at
    random."""
    tokenizer: ModelFiles | None = None
    template: str | dict[str, Any] | None = None
    """A restored model's chat template: its name, or its full definition."""
    family: str | None = None
    """The vision-language family. A model without encoders has only its decoder's."""
    published: PublishedSpec | None = None
    """Set if transformers' own processor makes the tokens and pixels. `tower` and `projector` then
    only give sizes, for display and for the planner."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Values that only the family reads. They must be JSON."""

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
        adapted = self.adapted_parts()
        return {part for part in self.parts() if not frozen.get(part) and part not in adapted}

    def adapted_parts(self) -> set[str]:
        """Return the parts, other than Megatron's layers, whose adapters train in their place."""
        return set(map(part_of, self.lora.others)) if self.lora else set()

    def tower_changes(self, model: ModelConfig) -> bool:
        """Return whether the tower trains, or adapters on it do."""
        return "tower" in self.trained_parts(model) | self.adapted_parts()

    def without_sources(self) -> "ModelSpec":
        """Return a copy without weight sources, tokenizer and template: the computation alone."""
        return replace(self, origins=[], tokenizer=None, template=None)

    def origin_of(self, part: str) -> WeightSource | None:
        """Return the first weight source that names `part`, or None."""
        return next((source for source in self.origins if part in source.parts), None)


def part_of(key: str) -> str:
    """Return the part of the model that the weight named `key` belongs to."""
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
    """Each tensor-parallel rank's vocab rows are padded to a multiple of this."""
    trained_ids: tuple[int, ...] = ()
    """New tokens whose vocab rows train although the rest is frozen. Their deltas are kept
    apart."""

    def rows_per_rank(self, ranks: int) -> int:
        """Count the vocab rows of each tensor-parallel rank, padding included."""
        return -(-self.size // (self.multiple * ranks)) * self.multiple
