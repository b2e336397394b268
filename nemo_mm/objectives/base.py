"""The interface of an objective, and the registry in which the rest of the code finds one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.rollout_schema import RewardFunctionsConfig, SamplingConfig, VllmConfig
from nemo_mm.config.typed import build
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import OUTPUTS, HeadOutput
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.registry import Registry, check_subclass, subclasses_in

T = TypeVar("T")

Losses = tuple[Tensor, Mapping[str, Tensor]]
"""A loss for each sample of a micro-batch, and values to report for each of them."""
Totals = dict[str, NDArray[Any]]
"""A whole step's reported values, its `samples`, and each dataset's `loss` and `weight`."""


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions:
    """Asks for a reference model. By default that is the policy as the run began."""

    model: str | None = None
    """Another model, named as in `model.restore_from_path`."""
    adapter: str | None = None
    """With LoRA: `default` for the first adapter, or a path. None switches the adapter off."""
    precompute: bool | None = None
    """Whether to score all samples once, into a cache. None does so unless there is LoRA."""
    sync_every: int | None = None
    """Move the reference towards the policy after this many steps, by `sync_share`."""
    sync_share: float = 0.0
    generates: bool = False
    """Whether it answers beside the policy at each validation."""
    reads_stored_scores: bool = False
    """Whether a record's `ref_chosen_logps` and `ref_rejected_logps` count as cached scores."""
    scores_partners: bool = False
    """Whether each sample's score is followed by that of its prompt with a partner's answer."""
    key: str = "model.objective_options"
    """Where the user sets these, for messages."""

    def is_precomputed(self, spec: ModelSpec) -> bool:
        if self.precompute is None:
            return not (spec.lora or self.sync_every)
        return self.precompute

    def stays_in_memory(self, spec: ModelSpec) -> bool:
        return self.generates or not self.is_precomputed(spec)


class Judge(Protocol):
    """Turns the rewards [prompts, completions, functions] of a whole step into what is learnt."""

    @property
    def options(self) -> RewardFunctionsConfig: ...

    def advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each completion's advantage [prompts, completions]."""

    def reward_metrics(
        self, rewards: NDArray[np.float64], names: Sequence[str]
    ) -> dict[str, float]: ...

    def has_gradient(self, advantages: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Tell which completions have to be computed."""

    def idle_terms(self, lengths: Ids) -> tuple[Ids, dict[str, Ids]]:
        """Return the weights of those that are not, and any `summed` values that are not zero."""


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Asks that the model's own completions take the place of the data's answers."""

    sampling: SamplingConfig
    completions: int = 1
    """How many are sampled for each prompt."""
    share: float = 1.0
    """The share of steps that sample. The seed and the step's number decide which."""
    judge: Judge | None = None
    """If set, the completions get rewards, and each batch comes with `sampled`."""
    updates: int = 1
    """How many updates a step makes on its completions."""
    resamples: int = 0
    """How many further batches a step may draw, for prompts whose completions are all as good."""
    masks_truncated: bool = False
    """Whether completions that reach the limit are left out of the loss."""
    server: VllmConfig | None = None


@dataclass(frozen=True, kw_only=True)
class TeacherOptions:
    """Asks that the head compare its distribution at each target with a teacher's."""

    model: str
    """The teacher, named as in `model.restore_from_path`."""
    beta: float
    temperature: float
    key: str
    """The setting that names the teacher, for messages."""


class StepContext(Protocol):
    """What an objective may ask of the trainer."""

    @property
    def device(self) -> torch.device: ...

    @property
    def record_formats(self) -> Collection[str]:
        """Return the names of the formats that the data's records have."""

    @property
    def samples_per_micro_batch(self) -> float:
        """Estimate how many samples a typical micro-batch holds."""

    def forward(
        self, batches: Sequence[DeviceBatch], read: Callable[[HeadOutput, DeviceBatch], T]
    ) -> list[T]:
        """Run the policy without gradients, on all ranks. Only the last stage gets results."""

    def dp_all_reduce(self, values: Tensor) -> Tensor:
        """Sum a tensor over the data-parallel ranks of this stage, in place."""


class Objective:
    """Says what a run is trained for. Only `loss` has to be written.

    A sample is one sequence, or a pair of them. The trainer adds up the samples' losses over the
    whole step, and divides by the sum of their weights, so no layout changes the result.
    """

    name: ClassVar[str] = ""
    """For a built-in objective, its value of `model.objective`."""
    description: ClassVar[str] = ""
    """It completes "Trained by" in the model card."""
    Options: ClassVar[type | None] = None
    """The dataclass that checks its settings, of which `self.options` is an instance."""
    options_key: ClassVar[str] = "objective_options"
    sample_format: ClassVar[Literal["single", "pair"]] = "single"

    outputs: Collection[str] = ("log_probs",)
    """The fields of `HeadOutput` that `loss` reads."""
    num_scores: int = 0
    """If set, a head with this many outputs takes the place of the language model's."""
    reference: ReferenceOptions | None = None
    """If set, each batch comes with `reference_log_probs`."""
    rollout: RolloutOptions | None = None
    teacher: TeacherOptions | None = None
    """If set, the output has `divergences` and `entropies`."""
    summed: Mapping[str, Shape] = {}
    """The reported values of which `metrics` gets the sum, each with its shape for one sample."""
    listed: Mapping[str, Shape] = {}
    """Those of which it gets every sample's. Places that no sample has filled are zero."""
    logs_generations: bool = False
    """Whether the model answers a few prompts at each validation."""
    layout_dependence: str | None = None
    """What makes the loss depend on which samples share a micro-batch, if anything does."""

    context: StepContext

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        """Refuse settings that it cannot train with, and return those that the run is to use."""
        return model

    def setup(self, context: StepContext) -> None:
        """Get ready, once the model is built."""
        self.context = context

    def loss_weights(self, batch: MicroBatch) -> NDArray[Any]:
        """Return each sample's whole-numbered share of the divisor: its tokens, or 1 for a pair."""
        items, sequence_index = batch.scored_sequences()
        if self.sample_format == "pair":
            return np.ones(len(items) // 2, np.int64)
        return np.bincount(sequence_index)

    def prepare(self, batches: Sequence[DeviceBatch], train: bool) -> None:
        """Look at all of this rank's micro-batches before the first runs. All ranks call this."""

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        """Compute the losses on the last stage. A reported `loss` is logged in their place."""
        raise NotImplementedError

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Return what to log beside the loss. By default, the mean of each summed number."""
        numbers = (name for name, shape in self.summed.items() if not shape)
        return {name: float(totals[name] / totals["samples"]) for name in numbers}

    def is_headline(self, metric: str) -> bool:
        """Return whether the console shows this metric after a validation."""
        return metric in self.summed

    def sequence_log_probs(self, output: HeadOutput) -> Tensor:
        """Reduce `log_probs` to [sequences]. The reference is scored by this too."""
        return output.sum_per_sequence(output.log_probs)

    def reference_cache_key(self) -> object:
        """Return all that `sequence_log_probs` depends on."""
        if type(self).sequence_log_probs is Objective.sequence_log_probs:
            return None
        return [code_identity(type(self)), self.options]

    def named_scores(self, output: HeadOutput, batch: DeviceBatch) -> dict[str, Tensor]:
        """Reduce a score head's outputs to a value for each sequence, by name."""
        means = output.sum_per_sequence(output.scores) / output.num_targets[:, None]
        return {f"score_{at}": values for at, values in enumerate(means.unbind(1))}

    def after_step(self, step: int) -> None:
        """Act once the weights are updated. All ranks call this."""

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON that a resume needs. That of the last stage is saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what `state_dict` has returned. It is called after `setup`."""


def _built_in() -> dict[str, type[Objective]]:
    """Return the objectives of this package. A class without a name is only a base of others."""
    return {kind.name: kind for kind in subclasses_in(__package__, Objective) if kind.name}


OBJECTIVES: Registry[type[Objective]] = Registry("objective", _built_in)


def register_objective(name: str, objective: type[Objective]) -> None:
    """Make `model.objective=name` train with this class."""
    check_subclass(objective, Objective, "register_objective")
    OBJECTIVES.register(name.lower(), objective)


def make_objective(model: ModelConfig) -> Objective:
    kind = OBJECTIVES.look_up(model.objective, "model.objective")
    has_own_key = kind.options_key != Objective.options_key
    if model.objective_options and (has_own_key or kind.Options is None):
        way_out = f"Its keys are under model.{kind.options_key}" if has_own_key else "Remove them"
        raise ConfigError(
            f"model.objective={model.objective} takes no model.objective_options. {way_out}."
        )
    if has_own_key:
        objective = kind(getattr(model, kind.options_key))
    else:
        given = model.objective_options or {}
        objective = kind(kind.Options and build(kind.Options, given, "model.objective_options"))
        _check_declarations(objective, model)
    if model.data.streaming and objective.reference and objective.reference.precompute is None:
        # A stream's samples are not known ahead, so its reference scores them as they come.
        objective.reference = replace(objective.reference, precompute=False)
    return objective


def _check_declarations(objective: Objective, model: ModelConfig) -> None:
    problem = None
    if objective.sample_format not in ("single", "pair"):
        problem = f"its sample_format is {objective.sample_format!r}, not `single` or `pair`"
    elif unknown := set(objective.outputs) - OUTPUTS - {"scores"}:
        problem = (
            f"its outputs hold {min(unknown)!r}, which is none of {', '.join(sorted(OUTPUTS))}"
        )
    elif taken := {"loss", "losses", "weight", "samples"} & {*objective.summed, *objective.listed}:
        problem = f"it declares the value {min(taken)!r}, a name that the trainer uses"
    elif objective.listed and model.data.packed_sequence:
        problem = "it has `listed` values, for which stored packs have no place"
    if problem:
        raise ConfigError(f"The objective {model.objective} cannot be used: {problem}.")
