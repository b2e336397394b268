"""The settings under `model.dpo`, `model.kto`, `model.orpo`, `model.simpo` and `model.reward`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from nemo_mm.config.typed import NonNegativeFloat, PositiveFloat, PositiveInt, Probability, Rule
from nemo_mm.errors import ConfigError
from nemo_mm.utils.console import counted

Smoothing = Annotated[float, Rule("a number from 0 to below 0.5", lambda value: 0 <= value < 0.5)]
LossType = Literal[
    "sigmoid", "robust", "exo_pair", "hinge", "ipo", "discopop", "bco_pair", "sppo_hard",
    "nca_pair", "aot", "aot_pair", "apo_zero", "apo_down", "sft",
]  # fmt: skip
USES_DIVERGENCE = ("sigmoid", "robust", "exo_pair", "hinge", "ipo", "discopop")
DIMENSIONS = ("VQ", "MQ", "TA")


def _refuse(key: str, conflicts: Mapping[str, object]) -> None:
    """Raise the first of these rules that is broken."""
    for rule in filter(conflicts.get, conflicts):
        raise ConfigError(f"In {key}, {rule}.")


@dataclass(kw_only=True)
class DpoLossConfig:
    loss_type: LossType | list[LossType] = "sigmoid"
    """The loss of a pair, or a list of losses to add up (MPO). `sft` is the chosen answers' mean
    negative log-probability per token."""
    loss_weights: list[NonNegativeFloat] | None = None
    """The weight of each loss in `loss_type`. Null gives each the weight 1."""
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
        types, weights = self.loss_types, self.loss_weights
        if self.f_divergence_type != "reverse_kl" and not {*types} & {*USES_DIVERGENCE}:
            raise ConfigError(
                f"model.dpo.loss_type={self.loss_type} has no use for f_divergence_type="
                f"{self.f_divergence_type}. These have: {', '.join(USES_DIVERGENCE)}."
            )
        if weights is not None and len(weights) != len(types):
            raise ConfigError(
                f"model.dpo.loss_weights has {counted(len(weights), 'weight')}, and "
                f"model.dpo.loss_type {counted(len(types), 'loss', 'losses')}. Give each loss one "
                "weight."
            )
        conflicts = {
            "loss_type and loss_weights leave no loss to train with": not any(self.terms.values()),
            "loss_type must name each loss once": len({*types}) < len(types),
            "loss_type cannot list `ipo` with other losses, since it alone takes means per token": (
                "ipo" in types and len(types) > 1
            ),
        }
        _refuse("model.dpo", conflicts)

    @property
    def loss_types(self) -> list[LossType]:
        return self.loss_type if isinstance(self.loss_type, list) else [self.loss_type]

    @property
    def terms(self) -> dict[str, float]:
        """Return the weight of each loss, by its name."""
        types = self.loss_types
        return dict(zip(types, self.loss_weights or [1.0] * len(types), strict=True))


@dataclass(kw_only=True)
class PairLimits:
    shared_prompts: bool = True
    """Compute a pair's prompt once for both answers. This changes only the speed."""
    max_prompt_length: PositiveInt | None = None
    """Keep only this many tokens from the end of a longer prompt."""
    max_completion_length: PositiveInt | None = None
    """Keep only this many tokens from the start of a longer answer."""
    max_length: PositiveInt | None = None
    """The maximum number of tokens in a prompt and one answer."""
    truncation_mode: Literal["keep_end", "keep_start"] = "keep_end"
    """Which end of a sequence is kept when `max_length` cuts it."""


@dataclass(kw_only=True)
class PreferenceConfig(PairLimits):
    disable_dropout: bool = True
    """Set every dropout to 0."""
    generate_during_eval: bool = False
    """At each validation, write answers of the policy and of any reference to
    `RUN/game_log.jsonl`."""


@dataclass(kw_only=True)
class ReferenceConfig(PreferenceConfig):
    ref_model: str | None = None
    """Another model to use as the reference, named as in `model.restore_from_path`. Null is the
    model as the run began."""
    force_use_ref_model: bool = False
    """Allow `ref_model` with LoRA."""
    ref_adapter_name: str | None = None
    """With LoRA, the adapter that the reference has: `default` for the one that the run starts
    with, or a path. Null is the model without adapters."""
    precompute_ref_log_probs: bool | None = None
    """Compute the reference's log-probabilities before step 1 and cache them, so that no second
    model stays in memory. Null does so unless LoRA or `sync_ref_model` is on."""
    sync_ref_model: bool = False
    """Move the reference model towards the policy every `ref_model_sync_steps` steps (TR-DPO)."""
    ref_model_mixup_alpha: Probability = 0.6
    """With `sync_ref_model`, the policy's share in each update of the reference."""
    ref_model_sync_steps: PositiveInt = 512
    """With `sync_ref_model`, the steps between two updates of the reference."""

    def _check_reference(self, key: str) -> None:
        conflicts = {
            "sync_ref_model needs a live copy of the policy, so it rules out "
            "precompute_ref_log_probs and ref_model": self.sync_ref_model
            and (self.precompute_ref_log_probs or self.ref_model),
            "only one of ref_model and ref_adapter_name can be set": (
                self.ref_model and self.ref_adapter_name
            ),
        }
        _refuse(key, conflicts)


@dataclass(kw_only=True)
class DpoConfig(ReferenceConfig, DpoLossConfig):
    rpo_alpha: NonNegativeFloat | None = None
    """The weight of an added fine-tuning loss on the chosen answers: their mean negative
    log-probability per token (RPO)."""
    ld_alpha: NonNegativeFloat | None = None
    """The weight of the tokens by which one answer is longer than the other. Below 1, length
    matters less (LD-DPO)."""
    use_weighting: bool = False
    """Weight pairs by how likely the policy is to write them (WPO)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_reference("model.dpo")
        conflicts = {
            "use_weighting cannot go with `aot` or `aot_pair`, which part a loss from its pair": (
                self.use_weighting and {"aot", "aot_pair"} & {*self.terms}
            ),
            "reference_free rules out sync_ref_model, ref_model and ref_adapter_name": (
                self.reference_free
                and (self.sync_ref_model or self.ref_model or self.ref_adapter_name)
            ),
            "rpo_alpha and the loss_type `sft` are the same term, so set only one of them": (
                self.rpo_alpha and "sft" in self.terms
            ),
        }
        _refuse("model.dpo", conflicts)


@dataclass(kw_only=True)
class OrpoLossConfig:
    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio loss, which is added to the fine-tuning loss on the chosen
    answers. The paper calls it lambda."""


@dataclass(kw_only=True)
class OrpoConfig(PreferenceConfig, OrpoLossConfig):
    pass


@dataclass(kw_only=True)
class SimpoLossConfig:
    loss_type: Literal["simpo", "alphapo", "sigmoid", "hinge", "ipo"] = "simpo"
    """The loss of a pair. `alphapo` is `simpo` with an `alpha`. The last three are CPO's."""
    beta: PositiveFloat | None = None
    """The factor from a log-probability to a reward. Null is 2, or for CPO's losses 0.1."""
    simpo_gamma: NonNegativeFloat = 1.0
    """The margin by which SimPO wants the chosen answer's reward to win."""
    cpo_alpha: NonNegativeFloat | None = None
    """The weight of the chosen answers' mean negative log-probability per token. Null is 0, or for
    CPO's losses 1."""
    label_smoothing: Smoothing = 0.0
    """The share of pairs thought to be labelled wrongly."""
    alpha: float = 0.0
    """AlphaPO's shape of the reward: (1 - p ** -alpha) / alpha takes the place of log p."""

    def __post_init__(self) -> None:
        conflicts = {
            "loss_type=alphapo needs an alpha other than 0, such as 0.25": (
                self.loss_type == "alphapo" and not self.alpha
            ),
            "alpha needs loss_type=simpo or alphapo. CPO's weight of the NLL is cpo_alpha": (
                self.is_cpo and self.alpha
            ),
        }
        _refuse("model.simpo", conflicts)

    @property
    def is_cpo(self) -> bool:
        return self.loss_type not in ("simpo", "alphapo")

    @property
    def reward_scale(self) -> float:
        """Return `beta`, or the loss's default for it."""
        return self.beta or (0.1 if self.is_cpo else 2.0)

    @property
    def nll_weight(self) -> float:
        """Return `cpo_alpha`, or the loss's default for it."""
        return float(self.is_cpo) if self.cpo_alpha is None else self.cpo_alpha


@dataclass(kw_only=True)
class SimpoConfig(PreferenceConfig, SimpoLossConfig):
    pass


@dataclass(kw_only=True)
class KtoLossConfig:
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """The loss of an answer. `apo_zero_unpaired` has no baseline, and so saves a forward pass."""
    beta: PositiveFloat = 0.1
    """How strongly the policy is held to the reference."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a desirable answer's loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of an undesirable answer's loss."""

    def __post_init__(self) -> None:
        rule = "desirable_weight and undesirable_weight cannot both be 0"
        _refuse("model.kto", {rule: not (self.desirable_weight or self.undesirable_weight)})


@dataclass(kw_only=True)
class KtoConfig(ReferenceConfig, KtoLossConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_reference("model.kto")


@dataclass(kw_only=True)
class RewardConfig:
    loss_type: Literal["btt", "bt", "margin", "constant_margin", "scaled", "reg"] = "btt"
    """The loss of a pair. `btt` is Bradley-Terry with ties."""
    reward_token: Literal["last", "mean", "special"] = "last"
    """Where the reward head is read: at the last token, as the mean over all tokens, or at special
    tokens."""
    use_special_tokens: bool = False
    """Add a special token for each dimension in `eval_dim`, and read the reward head there. It
    implies `reward_token=special`."""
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
    """How a video's frames are sampled: `uniform` spreads an even number of them over the clip, and
    `multi_pts` takes four runs of six."""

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
