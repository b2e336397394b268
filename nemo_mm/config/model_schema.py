"""The settings under `model`. A null shape key follows from `from_pretrained`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.preference_schema import DpoConfig, PairLimits, RewardConfig
from nemo_mm.config.typed import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Probability,
    ProbabilityBelowOne,
    Rule,
)
from nemo_mm.errors import ConfigError

Betas = Annotated[
    list[ProbabilityBelowOne], Rule("two numbers below 1", lambda pair: len(pair) == 2)
]
Size = Annotated[list[PositiveInt], Rule("[height, width]", lambda pair: len(pair) == 2)]


@dataclass(kw_only=True, slots=True)
class LlmConfig:
    from_pretrained: str | None = None
    """A hub name, a folder or a `.nemo` file. Null draws random weights in the given shape."""
    freeze: bool = True
    """Covers the embeddings, the layers and the output layer. LoRA implies it."""
    model_type: str | None = None
    """NeVA's family name. It picks the media tokens and the default `conv_template`."""


@dataclass(kw_only=True, slots=True)
class VisionEncoderConfig:
    from_pretrained: str | None = None
    """A hub name, a folder or `open_clip:ARCH/TAG`. Null: random weights, or no tower."""
    freeze: bool = True
    """A frozen tower runs without a graph."""
    model_type: str | None = None
    """`clip` or `siglip`."""
    vision_select_layer: int | None = None
    """The hidden state to use: 0 is the embeddings, -1 the last. Null is -2."""
    vision_select_feature: Literal["patch", "cls_patch"] | None = None
    """`patch`, the default, drops the class token if there is one."""
    class_token_length: NonNegativeInt | None = None
    """1 for CLIP, 0 for SigLIP."""
    patch_dim: PositiveInt | None = None
    """Side of a patch, in pixels."""
    crop_size: Size | None = None
    """The tower's input, in pixels."""
    hidden_size: PositiveInt | None = None
    """The tower's width."""
    num_layers: PositiveInt | None = None
    """The tower's depth."""
    num_attention_heads: PositiveInt | None = None
    """The tower's heads."""


@dataclass(kw_only=True, slots=True)
class AudioEncoderConfig:
    from_pretrained: str | None = None
    """A Whisper model's hub name or folder. Null: random weights, or no audio."""
    freeze: bool = True
    """A frozen encoder runs without a graph."""
    adapter_type: str | None = None
    """Its projector: `linear` or `mlp{N}x_gelu`. Null is `mlp2x_gelu`."""
    stack: PositiveInt | None = None
    """Of the encoder's 50 outputs a second, this many form one feature. Null is 4."""
    hidden_size: PositiveInt | None = None
    """The encoder's width."""
    num_layers: PositiveInt | None = None
    """Its depth."""
    num_attention_heads: PositiveInt | None = None
    """Its heads."""
    window_seconds: PositiveInt | None = None
    """What it hears at once; a longer sound is split. Null is 30."""


@dataclass(kw_only=True, slots=True)
class LitaConfig:
    lita_video_arch: Literal[
        "temporal_spatial", "temporal_spatial_pool", "temporal_all_resolution"
    ] = "temporal_spatial_pool"
    """How a video's frames are pooled into spatial tokens."""
    visual_token_format: Literal["v1", "im_vid_start_end"] = "v1"
    """`im_vid_start_end` goes with `temporal_all_resolution`, and `v1` with the other two."""
    sample_frames: PositiveInt = 4
    """Frames that `temporal_all_resolution` keeps whole."""


@dataclass(kw_only=True, slots=True)
class MultimodalConfig:
    llm: LlmConfig = field(default_factory=LlmConfig)
    vision_encoder: VisionEncoderConfig = field(default_factory=VisionEncoderConfig)
    audio_encoder: AudioEncoderConfig = field(default_factory=AudioEncoderConfig)
    mm_mlp_adapter_type: str | None = None
    """`linear` (the default), `identity`, `mlp{N}x_gelu`, `mlp_downsample`, `pixel_shuffle{N}x`."""
    pretrain_mm_mlp_adapter: str | None = None
    """A run, an export, a `.nemo` file or LLaVA's `mm_projector.bin` to take the projector from."""
    freeze_mm_mlp_adapter: bool = False
    """Whether the projectors are frozen."""
    use_im_start_end: bool | None = None
    """Keep the start and end tokens around an image's features, rather than overwrite them."""
    use_lita: bool | None = None
    """Pool videos as LITA does, and add time tokens."""
    lita: LitaConfig = field(default_factory=LitaConfig)


LoraTarget = Literal[
    "attention_qkv", "attention_dense", "mlp_fc1", "mlp_fc2", "attention", "mlp", "all"
]


@dataclass(kw_only=True, slots=True)
class LoraConfig:
    adapter_dim: PositiveInt = 32
    """The rank."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / adapter_dim`. Null is the rank."""
    adapter_dropout: ProbabilityBelowOne = 0.0
    """Dropout on an adapter's input."""
    target_modules: list[LoraTarget] = field(default_factory=lambda: ["attention_qkv"])
    """The linear layers of the language model that get an adapter."""
    layer_selection: list[PositiveInt] | None = None
    """The layers that get them, counted from 1. Null is all."""
    column_init_method: Literal["xavier", "normal", "zero"] = "xavier"
    """The start of the down matrix."""
    row_init_method: Literal["zero", "xavier", "normal"] = "zero"
    """The start of the up matrix."""


@dataclass(kw_only=True, slots=True)
class PeftConfig:
    peft_scheme: Literal["lora"] | None = None
    """`lora` trains adapters in the place of the language model."""
    restore_from_path: str | None = None
    """Adapters and a projector to start from: a run, an exported adapter or a `.nemo` file."""
    lora_tuning: LoraConfig = field(default_factory=LoraConfig)


@dataclass(kw_only=True, slots=True)
class TokenizerConfig:
    library: Literal["huggingface", "sentencepiece", "builtin", "megatron"] | None = None
    """`builtin` is the byte-level tokenizer of the demos. Null follows from `type` or `model`."""
    type: str | None = None
    """A hub name or a folder. Null is the language model's own tokenizer."""
    model: str | None = None
    """A SentencePiece file."""
    additional_special_tokens: list[str] | None = None
    """Added if missing, and recognised inside messages."""


@dataclass(kw_only=True, slots=True)
class ScheduleConfig:
    name: Literal["CosineAnnealing", "WarmupAnnealing", "Constant"] = "CosineAnnealing"
    """After the warm-up: a half cosine to `min_lr`, a straight line to it, or no decay."""
    warmup_steps: NonNegativeInt | None = None
    """Step s of the warm-up has the rate `lr * s / (warmup_steps + 1)`."""
    warmup_ratio: Probability | None = None
    """The warm-up as a share of all steps. If set, it wins over `warmup_steps`."""
    constant_steps: NonNegativeInt = 0
    """Steps at `min_lr` that end the run."""
    min_lr: NonNegativeFloat = 0.0
    """The final rate."""


@dataclass(kw_only=True, slots=True)
class OptimizerConfig:
    name: Literal["fused_adam", "distributed_fused_adam", "adamw"] = "fused_adam"
    """All mean AdamW, with its state sharded over the data-parallel ranks."""
    lr: PositiveFloat = 2e-3
    """The peak learning rate."""
    projector_lr: PositiveFloat | None = None
    """The projectors' own peak rate. Null is `lr`, or a tenth of it with LoRA."""
    encoder_lr: PositiveFloat | None = None
    """The same for the vision and audio encoders. Null is `lr`."""
    special_token_lr: PositiveFloat | None = None
    """The same for the rows of new tokens in a frozen language model. Null is `lr`."""
    weight_decay: NonNegativeFloat = 0.0
    """Not applied to biases and norms."""
    betas: Betas = field(default_factory=lambda: [0.9, 0.95])
    """Adam's decay rates."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    overlap_grad_sync: bool | Literal["auto"] = "auto"
    """Reduce gradients during the backward pass. `auto`: with several data-parallel ranks."""
    overlap_param_sync: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_sync`."""
    bucket_cap_mb: PositiveFloat | None = None
    """Float32 gradients per overlapped reduction, in MiB. Null is Megatron's choice."""
    sched: ScheduleConfig = field(default_factory=ScheduleConfig)

    def __post_init__(self) -> None:
        if self.overlap_param_sync and not self.overlap_grad_sync:
            raise ConfigError(
                "model.optim.overlap_param_sync needs model.optim.overlap_grad_sync=true."
            )

    def overlaps_reduction(self, dp_size: int) -> bool:
        if self.overlap_grad_sync == "auto":
            return dp_size > 1 or self.overlap_param_sync
        return self.overlap_grad_sync


PlannedKey = Literal[
    "tensor_model_parallel_size",
    "sequence_parallel",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "micro_batch_tokens",
    "activations_checkpoint_granularity",
]


@dataclass(kw_only=True, slots=True)
class ModelConfig:
    objective: str = "sft"
    """What is trained for: `sft`, `dpo`, `reward`, or an objective that a plugin registers."""
    objective_options: dict[str, Any] | None = None
    """The options of a plugin's objective, such as `model.objective_options.beta=2`."""
    restore_from_path: str | None = None
    """A whole model to start from: a run, an export, LLaVA, SmolVLM or a `.nemo` file."""
    seed: NonNegativeInt = 1234
    """Fixes the order of the data, the random initial weights and dropout."""
    global_batch_size: PositiveInt = 128
    """Samples per step."""
    micro_batch_size: PositiveInt = 16
    """Samples per forward pass. Counts only with `model.data.packing=false`."""
    micro_batch_tokens: PositiveInt | None = None
    """Most tokens per forward pass; a longer sample goes alone. Null is `encoder_seq_length`."""
    micro_batch_frames: PositiveInt = 256
    """Most images and video frames per forward pass; a sample with more goes alone."""
    encoder_seq_length: PositiveInt = 4096
    """Most tokens per sample, media included."""

    parallel_layout: Literal["manual", "auto"] | list[PlannedKey] = "manual"
    """`auto` lets the planner choose those of these keys that you do not set; a list names them."""
    tensor_model_parallel_size: PositiveInt = 1
    """Ranks that share each layer."""
    sequence_parallel: bool = False
    """Also split norms and residuals over the tensor-parallel ranks."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Pipeline stages. The first also holds the tower and the projector."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Model chunks per stage, for the interleaved schedule."""
    expert_model_parallel_size: PositiveInt = 1
    """Data-parallel ranks over which a layer's experts are spread."""
    pipeline_layers: list[PositiveInt] | None = None
    """Layers in each stage (or chunk), in order. Null balances the work, the tower included."""
    activations_checkpoint_granularity: Literal["selective", "full"] | None = None
    """Recompute whole layers in the backward pass. `selective` spares only plain SDPA's scores."""
    activations_checkpoint_method: Literal["uniform", "block"] | None = None
    """With `full`: all layers in groups (the default), or only the first of each stage."""
    activations_checkpoint_num_layers: PositiveInt | None = None
    """The size of a group or of the block. Null is 1."""

    transformer_engine: bool | Literal["auto"] = "auto"
    """`auto` uses Transformer Engine on a GPU if it imports. With false it is never imported."""
    use_flash_attention: bool = True
    """False computes attention with plain SDPA, one sample at a time, as on CPUs."""
    compile_kernels: bool = True
    """On GPUs, fuse rotation, activation and softmax with `torch.compile`, which needs `gcc`."""
    fp8: bool = False
    """FP8 matrix products in the decoder. Needs Transformer Engine and Ada, Hopper or later."""
    fp8_e4m3: bool = False
    """Use E4M3 for gradients too, instead of the hybrid format."""
    fp8_margin: NonNegativeInt = 0
    """Margin of delayed scaling. Changing this or the next two keys turns delayed scaling on."""
    fp8_amax_history_len: PositiveInt = 1024
    """Micro-batches that delayed scaling remembers."""
    fp8_amax_compute_algo: Literal["max", "most_recent"] = "max"
    """How the scaling factor follows from that history."""
    gradient_accumulation_fusion: bool | Literal["auto"] = "auto"
    """Add up weight gradients inside the matrix product. `auto`: on GPUs."""
    native_amp_init_scale: PositiveFloat = 65536
    """The first loss scale under fp16, for a loss that is a mean over a full micro-batch."""
    native_amp_growth_interval: PositiveInt = 1000
    """Steps without overflow before the loss scale doubles."""
    hysteresis: PositiveInt = 2
    """Overflows before the loss scale halves."""

    num_layers: PositiveInt | None = None
    """The language model's depth."""
    hidden_size: PositiveInt | None = None
    """Its width."""
    ffn_hidden_size: PositiveInt | None = None
    """The width inside its MLPs."""
    num_attention_heads: PositiveInt | None = None
    """Its query heads."""
    num_query_groups: PositiveInt | None = None
    """Its key and value heads."""
    kv_channels: PositiveInt | None = None
    """The width of a head."""
    normalization: Literal["rmsnorm", "layernorm", "layernorm1p"] | None = None
    """Its norms."""
    layernorm_epsilon: PositiveFloat | None = None
    """Their epsilon."""
    activation: Literal["swiglu", "fast-swiglu", "squared-relu", "gelu"] | None = None
    """The activation of its MLPs."""
    bias: bool | None = None
    """Whether all its linear layers have a bias."""
    share_embeddings_and_output_weights: bool | None = None
    """Whether the output layer is the embedding."""
    rotary_base: PositiveFloat | None = None
    """The base of the rotary angles."""
    rotary_percentage: Probability | None = None
    """The share of each head that rotates."""
    seq_len_interpolation_factor: PositiveFloat | None = None
    """Divide positions by this, to stretch the context."""
    num_moe_experts: PositiveInt | None = None
    """Experts per layer, in the place of one MLP."""
    moe_router_topk: PositiveInt | None = None
    """Experts per token. Null is 2."""
    moe_grouped_gemm: bool = True
    """Run a rank's experts as one grouped product, where the kernels allow; else one by one."""
    moe_aux_loss_coeff: NonNegativeFloat = 0.01
    """The weight of each layer's load-balancing loss."""
    override_vocab_size: PositiveInt | None = None
    """Least number of tokens in the softmax."""
    make_vocab_size_divisible_by: PositiveInt = 128
    """Each rank's embedding rows are padded to a multiple of this; padding enters no softmax."""
    init_method_std: PositiveFloat = 0.02
    """Spread of the language model's random initial weights."""
    hidden_dropout: ProbabilityBelowOne = 0.0
    """Dropout on the embeddings and the residual branches."""
    attention_dropout: ProbabilityBelowOne = 0.0
    """Dropout on attention weights. Without Transformer Engine it rules out flash attention."""

    mm_cfg: MultimodalConfig = field(default_factory=MultimodalConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimizerConfig = field(default_factory=OptimizerConfig)
    peft: PeftConfig = field(default_factory=PeftConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)

    def __post_init__(self) -> None:
        self.objective = self.objective.strip().lower()

    @property
    def pair_limits(self) -> PairLimits:
        """Return how pairs are cut and stored. These keys of `model.dpo` hold for any objective."""
        return self.dpo

    def planned_keys(self) -> list[PlannedKey]:
        """List the keys whose values the planner is to choose."""
        if isinstance(self.parallel_layout, list):
            return self.parallel_layout
        if self.parallel_layout == "manual":
            return []
        default = ModelConfig()
        return [key for key in get_args(PlannedKey) if getattr(self, key) == getattr(default, key)]

    def fp8_options(self) -> dict[str, Any]:
        """Return Megatron's options for FP8, which are empty without it.

        Each tensor is scaled by its own largest value, unless a key of delayed scaling is changed.
        That way needs no history, so a first step, a resume and a reference's pass are all right.
        """
        if not self.fp8:
            return {}
        names = ("fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo")
        delayed = {name: getattr(self, name) for name in names}
        is_default = delayed == {name: getattr(ModelConfig(), name) for name in names}
        return {"fp8": "e4m3" if self.fp8_e4m3 else "hybrid"} | (
            {"fp8_recipe": "tensorwise"} if is_default else {"fp8_recipe": "delayed"} | delayed
        )
