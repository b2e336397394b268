"""The settings under `model.dpo` and `model.reward`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from nemo_mm.config.typed import NonNegativeFloat, PositiveFloat, PositiveInt, Probability, Rule
from nemo_mm.errors import ConfigError

Smoothing = Annotated[float, Rule("a number from 0 to below 0.5", lambda value: 0 <= value < 0.5)]
LossType = Literal[
    "sigmoid", "robust", "exo_pair", "hinge", "ipo", "discopop", "bco_pair", "sppo_hard",
    "nca_pair", "aot", "aot_pair", "apo_zero", "apo_down",
]  # fmt: skip
USES_DIVERGENCE = ("sigmoid", "robust", "exo_pair", "hinge", "ipo", "discopop")
DIMENSIONS = ("VQ", "MQ", "TA")


@dataclass(kw_only=True)
class DpoLossConfig:
    loss_type: LossType = "sigmoid"
    """The loss of a pair."""
    beta: PositiveFloat = 0.1
    """How strongly the policy is held to the reference."""
    label_smoothing: Smoothing = 0.0
    """The share of pairs thought to be labelled wrongly."""
    f_divergence_type: Literal["reverse_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    """The divergence from the reference."""
    f_alpha_divergence_coef: PositiveFloat = 1.0
    """The alpha of `alpha_divergence`: 1 is the forward KL divergence, and values near 0 the
    reverse one."""
    discopop_tau: PositiveFloat = 0.05
    """The temperature of `discopop`."""
    reference_free: bool = False
    """Use no reference model: treat its log-probabilities as 0."""

    def __post_init__(self) -> None:
        if self.f_divergence_type != "reverse_kl" and self.loss_type not in USES_DIVERGENCE:
            raise ConfigError(
                f"model.dpo.loss_type={self.loss_type} has no use for f_divergence_type="
                f"{self.f_divergence_type}. These have: {', '.join(USES_DIVERGENCE)}."
            )


@dataclass(kw_only=True)
class PairLimits:
    shared_prompts: bool = True
    """Compute a pair's prompt once. It changes only speed."""
    max_prompt_length: PositiveInt | None = None
    """Keep only this many tokens from the end of a longer prompt."""
    max_completion_length: PositiveInt | None = None
    """Keep only this many tokens from the start of a longer answer."""
    max_length: PositiveInt | None = None
    """The maximum number of tokens in a prompt and one answer."""
    truncation_mode: Literal["keep_end", "keep_start"] = "keep_end"
    """Which end of a sequence `max_length` keeps."""


@dataclass(kw_only=True)
class DpoConfig(PairLimits, DpoLossConfig):
    rpo_alpha: NonNegativeFloat | None = None
    """The weight of the chosen answers' mean negative log-probability per token."""
    ld_alpha: NonNegativeFloat | None = None
    """The weight of the tokens by which one answer is longer than the other."""
    use_weighting: bool = False
    """Weight pairs by how likely the policy is to write them (WPO)."""
    ref_model: str | None = None
    """Another model as the reference, named as in `restore_from_path`. Null is the initial
    policy."""
    force_use_ref_model: bool = False
    """Allow `ref_model` with LoRA."""
    ref_adapter_name: str | None = None
    """The reference's adapter: `default` for the initial one, or a path. Null switches LoRA off."""
    precompute_ref_log_probs: bool | None = None
    """Score the reference once, into a cache. Null does so unless LoRA or syncing is on."""
    sync_ref_model: bool = False
    """Move the reference towards the policy now and then (TR-DPO)."""
    ref_model_mixup_alpha: Probability = 0.6
    """With `sync_ref_model`, the policy's share in each update of the reference."""
    ref_model_sync_steps: PositiveInt = 512
    """With `sync_ref_model`, the steps between two updates of the reference."""
    disable_dropout: bool = True
    """Set every dropout to 0."""
    generate_during_eval: bool = False
    """At each validation, write answers of the policy and the reference to `RUN/game_log.jsonl`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        no_copy = self.precompute_ref_log_probs or self.reference_free or self.ref_model
        conflicts = {
            "use_weighting cannot go with `aot` or `aot_pair`, which part a loss from its pair": (
                self.use_weighting and self.loss_type.startswith("aot")
            ),
            "sync_ref_model needs a live copy of the policy, so it rules out "
            "precompute_ref_log_probs, reference_free and ref_model": self.sync_ref_model
            and no_copy,
            "only one of reference_free, ref_model and ref_adapter_name can be set": (
                sum(map(bool, (self.reference_free, self.ref_model, self.ref_adapter_name))) > 1
            ),
        }
        for rule in (rule for rule, is_broken in conflicts.items() if is_broken):
            raise ConfigError(f"In model.dpo, {rule}.")


@dataclass(kw_only=True)
class RewardConfig:
    loss_type: Literal["btt", "bt", "margin", "constant_margin", "scaled", "reg"] = "btt"
    """The loss of a pair. `btt` is Bradley-Terry with ties."""
    reward_token: Literal["last", "mean", "special"] = "last"
    """The tokens at which the reward head is read."""
    use_special_tokens: bool = False
    """Add a token per dimension, and read the head there. It implies `reward_token=special`."""
    output_dim: PositiveInt = 1
    """The number of outputs of the reward head."""
    eval_dim: list[Literal["VQ", "MQ", "TA"]] = field(default_factory=lambda: ["VQ"])
    """The label columns of a table of videos: visual quality, motion quality, text alignment."""
    use_tied_data: bool = True
    """Keep tied pairs. If false, records that are `same` in every dimension are dropped."""
    prompt_template_type: Literal[
        "none", "simple", "video_score", "detailed", "detailed_special"
    ] = "none"
    """The question that goes with each video."""
    sample_type: Literal["uniform", "multi_pts"] = "uniform"
    """How frames are sampled: an even number over the whole clip, or four runs of six."""

    def __post_init__(self) -> None:
        if self.use_special_tokens:
            self.reward_token = "special"
        count, is_special = len(self.eval_dim), self.reward_token == "special"
        allowed = {1, len(DIMENSIONS)} if is_special else {count}
        if not count or len(set(self.eval_dim)) < count or self.output_dim not in allowed:
            raise ConfigError(
                f"model.reward.output_dim={self.output_dim} does not fit eval_dim={self.eval_dim}. "
                "Name each dimension once, and give each an output, or a token with "
                "use_special_tokens=true (then output_dim is 1 or 3)."
            )
        if is_special != (self.prompt_template_type == "detailed_special"):
            raise ConfigError(
                "model.reward.use_special_tokens=true and prompt_template_type=detailed_special go "
                "together: that question is the one that holds the tokens."
            )
