"""Open the reward models that judge a policy's completions. This reads no weights."""

import json

from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.checkpoint.second_spec import check_shared_layout
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.models.family import PLAIN
from nemo_mm.objectives.base import make_objective
from nemo_mm.rewards.names import KEY, names_a_model


def reward_model_locations(policy: ModelConfig) -> list[str]:
    """List the rewards that are models. The modules of reward functions are not imported."""
    rollout = make_objective(policy).rollout
    if not (rollout and rollout.judge):
        return []
    settings = rollout.judge.options
    return [entry for entry in settings.reward_funcs if names_a_model(entry, settings)]


def open_reward_model(policy: ModelConfig, location: str) -> SavedModel:
    """Open it as `nemo-mm score` does, with its own settings and tokenizer."""
    try:
        saved = SavedModel.open(
            location, [f"model.data.cache_dir={json.dumps(policy.data.cache_dir)}"]
        )
    except WeightsError as error:
        raise ConfigError(f"{KEY}: {location} is no function and no model. {error}") from error
    if not saved.processor.spec.scores:
        raise ConfigError(
            f"{KEY}: {location} is no reward model. Train one with model.objective=reward."
        )
    return saved


def check_reward_layout(location: str, spec: ModelSpec, dims: ParallelDims) -> None:
    """Refuse a layout of the policy under which this reward model cannot run."""
    if spec.family == PLAIN and dims.tp * dims.pp * dims.cp * dims.ep > 1:
        raise ConfigError(
            f"{KEY}: {location} is computed by transformers' own module, which runs under data "
            "parallelism alone. Remove the other parallel sizes."
        )
    check_shared_layout(f"{KEY}: {location}", spec, dims)
