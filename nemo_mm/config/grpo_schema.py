"""The settings under `model.grpo`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from nemo_mm.config.rollout_schema import RewardFunctionsConfig, SamplingConfig, VllmConfig
from nemo_mm.config.typed import NonNegativeFloat, PositiveFloat, PositiveInt, Probability, Rule

GroupSize = Annotated[int, Rule("a whole number from 2", lambda value: value >= 2)]


@dataclass(kw_only=True)
class AdvantageConfig:
    num_generations: GroupSize = 8
    """The completions that are sampled for each prompt, and compared with each other."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide the advantages by the standard deviation of the prompt's rewards (`group`), by that of
    the step's rewards (`batch`), or not at all."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = (
        "sum_then_normalize"
    )
    """Whether several rewards are summed as they are, or each is standardised first."""


@dataclass(kw_only=True)
class GrpoLossConfig:
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    """How the tokens' losses are averaged. `dapo` takes the mean over the step's tokens, `grpo`
    averages each completion first, and `dr_grpo` divides each completion's sum by
    `max_completion_length`. `cispo` clips the probability ratio but keeps the token's gradient."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the initial model. At 0 there is no reference model."""
    epsilon: NonNegativeFloat = 0.2
    """How far the probability ratio between the current and the sampling policy may fall below 1
    before it is clipped."""
    epsilon_high: NonNegativeFloat | None = None
    """How far the probability ratio may rise above 1. Null is `epsilon`. For `cispo` it is the
    ratio's upper limit itself, and null is 5."""
    delta: PositiveFloat | None = None
    """An upper limit on the probability ratio where the advantage is negative."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether the probability ratio is taken for each token, or once for each completion (GSPO)."""
    use_bias_correction_kl: bool = True
    """Weight the KL term by the token's ratio, which gives the divergence's true gradient."""


@dataclass(kw_only=True)
class GrpoConfig(
    VllmConfig, GrpoLossConfig, AdvantageConfig, SamplingConfig, RewardFunctionsConfig
):
    num_iterations: PositiveInt = 1
    """The number of optimizer updates that a step makes on the same completions."""
    mask_truncated_completions: bool = False
    """Do not train on completions that reach `max_completion_length`."""
    dynamic_sample: bool = False
    """Replace prompts whose completions all get the same reward by further prompts (DAPO)."""
    max_resample_times: PositiveInt = 3
    """With `dynamic_sample`, the further batches of prompts that a step may draw."""
    sync_ref_model: bool = False
    """Move the reference model towards the policy every `ref_model_sync_steps` steps."""
    ref_model_mixup_alpha: Probability = 0.6
    """With `sync_ref_model`, the policy's share in each update of the reference."""
    ref_model_sync_steps: PositiveInt = 512
    """With `sync_ref_model`, the steps between two updates of the reference."""
