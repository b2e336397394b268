"""The settings under `model`. A null architecture key follows from `from_pretrained`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.distill_schema import DistillConfig
from nemo_mm.config.evaluation_schema import EvaluationConfig
from nemo_mm.config.grpo_schema import GrpoConfig
from nemo_mm.config.optimizer_schema import OptimizerConfig
from nemo_mm.config.parts_schema import MultimodalConfig, TokenizerConfig
from nemo_mm.config.peft_schema import PeftConfig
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
)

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
