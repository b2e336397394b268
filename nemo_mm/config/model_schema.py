"""The settings under `model`. A null architecture key follows from `from_pretrained`."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.distill_schema import DistillConfig
from nemo_mm.config.evaluation_schema import EvaluationConfig
from nemo_mm.config.grpo_schema import GrpoConfig
from nemo_mm.config.preference_schema import (
    DpoConfig,
    KtoConfig,
    OrpoConfig,
    PairLimits,
    RewardConfig,
    SimpoConfig,
)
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
class LoraConfig:
    adapter_dim: PositiveInt = 32
    """The LoRA rank."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha: an adapter's output is scaled by `alpha / adapter_dim`. Null is the rank, which
    gives the scale 1."""
    adapter_dropout: ProbabilityBelowOne = 0.0
    """Dropout on an adapter's input."""
    target_modules: list[str] = field(default_factory=lambda: ["attention_qkv"])
    """The linear layers that get an adapter: `all`, `attention`, `mlp`, `attention_qkv`,
    `attention_dense`, `mlp_fc1` or `mlp_fc2`; PEFT's names, such as `q_proj` or `all-linear`; and
    `tower`, `tower.NAME` or `projector`."""
    layer_selection: list[PositiveInt] | None = None
    """The decoder layers that get adapters, counted from 1. Null is all."""
    column_init_method: Literal["xavier", "normal", "zero"] = "xavier"
    """How an adapter's down matrix (LoRA's A) is initialised."""
    row_init_method: Literal["zero", "xavier", "normal"] = "zero"
    """How an adapter's up matrix (LoRA's B) is initialised."""


@dataclass(kw_only=True, slots=True)
class PeftConfig:
    peft_scheme: Literal["lora"] | None = None
    """`lora` freezes the language model and trains LoRA adapters. Null uses no adapters."""
    restore_from_path: str | None = None
    """Adapters and a projector to start from: a run, any PEFT adapter or a `.nemo` file."""
    quantization_bit: Literal[4, 8] | None = None
    """Hold the frozen language model's linear layers in 4 bits (NF4, as in QLoRA; needs the
    `bitsandbytes` extra) or in 8."""
    lora_tuning: LoraConfig = field(default_factory=LoraConfig)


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


@dataclass(kw_only=True, slots=True)
class ScheduleConfig:
    name: Literal["CosineAnnealing", "WarmupAnnealing", "Constant"] = "CosineAnnealing"
    """The decay after the warm-up: `CosineAnnealing` is a half cosine to `min_lr`,
    `WarmupAnnealing` a straight line to `min_lr`, and `Constant` no decay."""
    warmup_steps: NonNegativeInt | None = None
    """The number of warm-up steps, in which step s has the learning rate `lr * s / (warmup_steps +
    1)`. It counts only while `warmup_ratio` is null."""
    warmup_ratio: Probability | None = None
    """The warm-up as a share of all steps. If set, it wins over `warmup_steps`."""
    constant_steps: NonNegativeInt = 0
    """The number of steps at the end of the run that stay at `min_lr`."""
    min_lr: NonNegativeFloat = 0.0
    """The final learning rate."""


@dataclass(kw_only=True, slots=True)
class OptimizerConfig:
    name: Literal["fused_adam", "distributed_fused_adam", "adamw"] = "fused_adam"
    """The optimizer. All names mean AdamW, with its state sharded over the data-parallel ranks."""
    lr: PositiveFloat = 2e-3
    """The peak learning rate."""
    projector_lr: PositiveFloat | None = None
    """The projectors' peak learning rate. Null is `lr`, or a tenth of it with LoRA."""
    encoder_lr: PositiveFloat | None = None
    """The peak learning rate of the vision and audio encoders. Null is `lr`."""
    special_token_lr: PositiveFloat | None = None
    """The peak learning rate of added tokens' embeddings, which train even in a frozen language
    model. Null is `lr`."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It is not applied to biases and norms."""
    betas: Betas = field(default_factory=lambda: [0.9, 0.95])
    """Adam's decay rates."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    overlap_grad_sync: bool | Literal["auto"] = "auto"
    """Reduce gradients across ranks during the backward pass. `auto` does so if there are several
    data-parallel ranks."""
    overlap_param_sync: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_sync`."""
    bucket_cap_mb: PositiveFloat | None = None
    """The size of one bucket of float32 gradients under `overlap_grad_sync`, in MiB. Null leaves it
    to Megatron."""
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
    "context_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "micro_batch_tokens",
    "activations_checkpoint_granularity",
]


@dataclass(kw_only=True, slots=True)
class ModelConfig:
    objective: str = "sft"
    """The training objective: `sft`, `dpo`, `kto`, `orpo`, `simpo`, `reward`, `distill`, `grpo`,
    or one that a plugin registers."""
    objective_options: dict[str, Any] | None = None
    """The options of a plugin's objective, such as `model.objective_options.beta=2`."""
    restore_from_path: str | None = None
    """The model to start from: the hub name or folder of a transformers model, a run, an export or
    a `.nemo` file."""
    route: Literal["auto", "megatron", "transformers"] = "auto"
    """Whether that model runs on Megatron's layers, or as transformers' own module, which allows
    only data parallelism. `auto` takes Megatron's layers for every supported family."""
    seed: NonNegativeInt = 1234
    """The seed for the order of the data, the random initial weights and dropout."""
    global_batch_size: PositiveInt = 128
    """The samples of one optimizer step, on all devices together. Under DPO it counts pairs, and
    under GRPO prompts."""
    micro_batch_size: PositiveInt = 16
    """Samples per forward pass. It counts only with `model.data.packing=false`."""
    micro_batch_tokens: PositiveInt | None = None
    """The maximum number of tokens per forward pass; lower it to save memory. A longer sample gets
    a pass of its own. Null is `encoder_seq_length`."""
    micro_batch_frames: PositiveInt = 256
    """The maximum number of images and video frames per forward pass. A sample with more gets a
    pass of its own."""
    generation_cache_gib: PositiveFloat = 2.0
    """The size of each rank's key-value cache in generation, in GiB. It limits how many prompts are
    completed at once, but at least one always is."""
    encoder_seq_length: PositiveInt = 4096
    """The maximum number of tokens per sample, those of images included. Despite NeVA's name for
    it, this is the language model's sequence length."""

    parallel_layout: Literal["manual", "auto"] | list[PlannedKey] = "manual"
    """`auto` lets the planner choose the parallel sizes, `sequence_parallel`, `micro_batch_tokens`
    and recomputation, except for those that you set. A list lets it choose only the listed keys."""
    tensor_model_parallel_size: PositiveInt = 1
    """The number of ranks over which each layer's weights are split."""
    sequence_parallel: bool = False
    """Also split norms and residuals over the tensor-parallel ranks."""
    context_parallel_size: PositiveInt | None = 1
    """The number of ranks over which each micro-batch's tokens are split, for long sequences. Null
    is 1."""
    pipeline_model_parallel_size: PositiveInt = 1
    """The number of pipeline stages. The first also holds the vision tower and the projector."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Model chunks per stage, for the interleaved schedule."""
    expert_model_parallel_size: PositiveInt = 1
    """The number of ranks over which each layer's experts are spread. They are taken from the data-
    and context-parallel ranks."""
    pipeline_layers: list[PositiveInt] | None = None
    """The number of layers in each pipeline stage (or chunk), in order. Null balances the stages'
    FLOPs, counting the vision tower."""
    spread_tower: bool | Literal["auto"] = "auto"
    """Divide a frozen vision tower's work among all pipeline stages. `auto` does so if the tower
    costs more than one decoder layer."""
    activations_checkpoint_granularity: Literal["selective", "full"] | None = None
    """Gradient checkpointing. `full` saves memory by recomputing whole layers in the backward pass.
    `selective` recomputes only the attention scores, and is ignored under flash attention, which
    keeps none."""
    activations_checkpoint_method: Literal["uniform", "block"] | None = None
    """Which layers `full` recomputes: all of them, in groups (`uniform`, the default), or only the
    first layers of each stage (`block`)."""
    activations_checkpoint_num_layers: PositiveInt | None = None
    """Layers per recomputed group, or in the recomputed block. Null is 1."""

    transformer_engine: bool | Literal["auto"] = "auto"
    """Use Transformer Engine's layers. `auto` does so on a GPU, if the library can be imported.
    With false it is never imported."""
    use_flash_attention: bool = True
    """Use flash attention. False computes attention with plain SDPA, one sample at a time, as on
    CPUs."""
    compile_kernels: bool = True
    """On GPUs, fuse the rotary embedding, the activation and the softmax with `torch.compile`,
    which needs `gcc`."""
    fp8: bool = False
    """FP8 matrix products in the decoder. Needs Transformer Engine and Ada, Hopper or later."""
    fp8_e4m3: bool = False
    """Use E4M3 for gradients too, instead of the hybrid format."""
    fp8_margin: NonNegativeInt = 0
    """The margin of FP8 delayed scaling. Changing it or an `fp8_amax_*` key turns delayed scaling
    on."""
    fp8_amax_history_len: PositiveInt = 1024
    """The number of micro-batches whose largest values FP8 delayed scaling remembers."""
    fp8_amax_compute_algo: Literal["max", "most_recent"] = "max"
    """How delayed scaling derives the scaling factor from the amax history."""
    gradient_accumulation_fusion: bool | Literal["auto"] = "auto"
    """Accumulate weight gradients inside the matrix product. `auto` does so on GPUs."""
    native_amp_init_scale: PositiveFloat = 65536
    """The first loss scale under fp16, for a loss that is a mean over a full micro-batch."""
    native_amp_growth_interval: PositiveInt = 1000
    """Under fp16, the number of steps without overflow after which the loss scale doubles."""
    hysteresis: PositiveInt = 2
    """Under fp16, the number of overflows after which the loss scale halves."""

    num_layers: PositiveInt | None = None
    """The language model's number of layers. With pretrained weights, leave this key and the other
    sizes null."""
    hidden_size: PositiveInt | None = None
    """The language model's hidden size."""
    ffn_hidden_size: PositiveInt | None = None
    """The inner size of the language model's MLPs."""
    num_attention_heads: PositiveInt | None = None
    """The language model's number of query heads."""
    num_query_groups: PositiveInt | None = None
    """The language model's number of key and value heads."""
    kv_channels: PositiveInt | None = None
    """The size of an attention head."""
    normalization: Literal["rmsnorm", "layernorm", "layernorm1p"] | None = None
    """The kind of norm in the language model."""
    layernorm_epsilon: PositiveFloat | None = None
    """The epsilon of the language model's norms."""
    activation: Literal["swiglu", "fast-swiglu", "squared-relu", "gelu"] | None = None
    """The activation of the language model's MLPs."""
    bias: bool | None = None
    """Whether all the language model's linear layers have a bias."""
    share_embeddings_and_output_weights: bool | None = None
    """Whether the output layer is tied to the embedding."""
    rotary_base: PositiveFloat | None = None
    """The base (theta) of the rotary position embedding."""
    rotary_percentage: Probability | None = None
    """The share of each attention head that gets the rotary position embedding."""
    seq_len_interpolation_factor: PositiveFloat | None = None
    """Divide positions by this, to stretch the context."""
    num_moe_experts: PositiveInt | None = None
    """The number of experts in each layer of a mixture of experts."""
    moe_router_topk: PositiveInt | None = None
    """Experts per token. Null is 2."""
    moe_grouped_gemm: bool = True
    """Run a rank's experts as one grouped matrix product where the kernels allow it. Otherwise they
    run one by one."""
    moe_aux_loss_coeff: NonNegativeFloat = 0.01
    """The weight of each layer's load-balancing loss."""
    override_vocab_size: PositiveInt | None = None
    """The model's vocabulary size, if it is to be larger than the tokenizer's."""
    make_vocab_size_divisible_by: PositiveInt = 128
    """Each rank's part of the vocabulary is padded to a multiple of this. The padding is left out
    of the softmax."""
    init_method_std: PositiveFloat = 0.02
    """The standard deviation of the language model's random initial weights."""
    hidden_dropout: ProbabilityBelowOne = 0.0
    """Dropout on the embeddings and the residual branches."""
    attention_dropout: ProbabilityBelowOne = 0.0
    """Dropout on attention weights. Without Transformer Engine it rules out flash attention."""

    mm_cfg: MultimodalConfig = field(default_factory=MultimodalConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimizerConfig = field(default_factory=OptimizerConfig)
    peft: PeftConfig = field(default_factory=PeftConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    kto: KtoConfig = field(default_factory=KtoConfig)
    orpo: OrpoConfig = field(default_factory=OrpoConfig)
    simpo: SimpoConfig = field(default_factory=SimpoConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)

    def __post_init__(self) -> None:
        self.objective = self.objective.strip().lower()

    @property
    def pair_limits(self) -> PairLimits:
        """Return how pairs are cut and stored. The preference objectives have settings for that."""
        options = getattr(self, self.objective, None)
        return options if isinstance(options, PairLimits) else PairLimits()

    @property
    def rates_answers(self) -> bool:
        """Return whether each sample is one answer, which is desirable or undesirable."""
        return self.objective == "kto"

    @property
    def reads_prompts(self) -> bool:
        """Return whether the records need no answers, because the model writes all of its own."""
        return self.objective == "grpo" or (self.objective == "distill" and self.distill.lmbda == 1)

    @property
    def completion_room(self) -> int:
        """Count the tokens that a prompt has to leave for its completion."""
        return getattr(self, self.objective).max_completion_length if self.reads_prompts else 0

    def without_dropout(self) -> "ModelConfig":
        peft = replace(self.peft, lora_tuning=replace(self.peft.lora_tuning, adapter_dropout=0.0))
        return replace(self, hidden_dropout=0.0, attention_dropout=0.0, peft=peft)

    def for_second_model(self, location: str) -> "ModelConfig":
        """Return the settings of a frozen model that runs beside this one, on the same data."""
        return ModelConfig(
            restore_from_path=location,
            route=self.route,
            encoder_seq_length=self.encoder_seq_length,
            make_vocab_size_divisible_by=self.make_vocab_size_divisible_by,
            compile_kernels=self.compile_kernels,
            moe_grouped_gemm=self.moe_grouped_gemm,
            data=self.data,
        )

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
