"""The settings of a model's parts, under `model.mm_cfg` and `model.tokenizer`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from nemo_mm.config.typed import NonNegativeInt, PositiveInt, Rule

Size = Annotated[list[PositiveInt], Rule("[height, width]", lambda pair: len(pair) == 2)]


@dataclass(kw_only=True, slots=True)
class LlmConfig:
    from_pretrained: str | None = None
    """For a model from parts, the language model: a hub name, a folder or a `.nemo` file. Null
    draws random weights of the configured sizes."""
    freeze: bool = True
    """Freeze the language model's embeddings, layers and output layer. LoRA implies it."""
    model_type: str | None = None
    """NeVA's name for the kind of language model, such as `llama_2`. It picks the media tokens and
    the default `conv_template`."""


@dataclass(kw_only=True, slots=True)
class VisionEncoderConfig:
    from_pretrained: str | None = None
    """For a model from parts, the vision encoder (tower): a hub name, a folder or
    `open_clip:ARCH/TAG`. Null draws random weights if the tower's sizes are set, and else builds no
    tower."""
    freeze: bool = True
    """Freeze the vision tower, which then runs without an autograd graph."""
    model_type: str | None = None
    """The tower's architecture: `clip` or `siglip`."""
    vision_select_layer: int | None = None
    """The layer whose output goes to the projector: 0 is the embeddings, -1 the last. Null is
    -2."""
    vision_select_feature: Literal["patch", "cls_patch"] | None = None
    """The tower's outputs to use. `patch`, the default, drops the class token if there is one."""
    class_token_length: NonNegativeInt | None = None
    """The number of class tokens: 1 for CLIP, 0 for SigLIP."""
    patch_dim: PositiveInt | None = None
    """Side of a patch, in pixels."""
    crop_size: Size | None = None
    """The tower's input size, in pixels."""
    hidden_size: PositiveInt | None = None
    """The tower's hidden size."""
    num_layers: PositiveInt | None = None
    """The tower's number of layers."""
    num_attention_heads: PositiveInt | None = None
    """The tower's number of attention heads."""


@dataclass(kw_only=True, slots=True)
class AudioEncoderConfig:
    from_pretrained: str | None = None
    """A Whisper model's hub name or folder. Null draws random weights if the encoder's sizes are
    set, and else builds no audio encoder."""
    freeze: bool = True
    """Freeze the audio encoder, which then runs without an autograd graph."""
    adapter_type: str | None = None
    """The audio projector: `linear` or `mlp{N}x_gelu`. Null is `mlp2x_gelu`."""
    stack: PositiveInt | None = None
    """How many of the encoder's outputs, of which there are 50 a second, are joined into one token.
    Null is 4."""
    hidden_size: PositiveInt | None = None
    """The audio encoder's hidden size."""
    num_layers: PositiveInt | None = None
    """The audio encoder's number of layers."""
    num_attention_heads: PositiveInt | None = None
    """The audio encoder's number of attention heads."""
    window_seconds: PositiveInt | None = None
    """The seconds of audio that the encoder takes at once; longer audio is split. Null is 30."""


@dataclass(kw_only=True, slots=True)
class LitaConfig:
    lita_video_arch: Literal[
        "temporal_spatial", "temporal_spatial_pool", "temporal_all_resolution"
    ] = "temporal_spatial_pool"
    """How a video's frames are pooled into spatial tokens."""
    visual_token_format: Literal["v1", "im_vid_start_end"] = "v1"
    """The format of a video's tokens. `im_vid_start_end` goes with `temporal_all_resolution`, and
    `v1` with the other two poolings."""
    sample_frames: PositiveInt = 4
    """The number of frames that `temporal_all_resolution` keeps at full resolution."""


@dataclass(kw_only=True, slots=True)
class MultimodalConfig:
    llm: LlmConfig = field(default_factory=LlmConfig)
    vision_encoder: VisionEncoderConfig = field(default_factory=VisionEncoderConfig)
    audio_encoder: AudioEncoderConfig = field(default_factory=AudioEncoderConfig)
    mm_mlp_adapter_type: str | None = None
    """The vision projector: `linear` (the default), `identity`, `mlp{N}x_gelu`, `mlp_downsample` or
    `pixel_shuffle{N}x`."""
    pretrain_mm_mlp_adapter: str | None = None
    """A run, an export, a `.nemo` file or LLaVA's `mm_projector.bin` to take the projector from."""
    freeze_mm_mlp_adapter: bool = False
    """Whether the projectors are frozen."""
    use_im_start_end: bool | None = None
    """Keep a start and an end token around each image's features. If false, features overwrite
    those two positions too."""
    use_lita: bool | None = None
    """Pool a video's frames and add time tokens, as LITA does to locate events in a video."""
    lita: LitaConfig = field(default_factory=LitaConfig)


@dataclass(kw_only=True, slots=True)
class TokenizerConfig:
    library: Literal["huggingface", "sentencepiece", "builtin", "megatron"] | None = None
    """The kind of tokenizer. `builtin` is the byte-level one of the demos. Null follows from `type`
    or `model`."""
    type: str | None = None
    """The tokenizer's hub name or folder. Null is the language model's own tokenizer."""
    model: str | None = None
    """A SentencePiece file."""
    additional_special_tokens: list[str] | None = None
    """Special tokens to add to the tokenizer if it lacks them. Inside a message, each is read as
    one token."""
