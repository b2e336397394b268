"""Refuse, before any model is built, what cannot go with training on sampled completions."""

from collections.abc import Collection

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import RolloutOptions
from nemo_mm.training.reward_scoring import check_reward_columns, check_rewards


def check_rollouts(model: ModelConfig, options: RolloutOptions, key: str) -> None:
    """`key` is where the objective's settings stand."""
    data, room = model.data, options.sampling.max_completion_length
    obstacles = {
        "model.data.packed_sequence, as stored packs hold no prompts": data.packed_sequence,
        "model.data.train_on_prompt, as only completions are trained": data.train_on_prompt,
        "model.data.feature_cache_gib; a frozen tower runs once a step anyway": (
            data.feature_cache_gib
        ),
    }
    for obstacle in (obstacle for obstacle, is_set in obstacles.items() if is_set):
        raise ConfigError(
            f"model.objective={model.objective} samples completions, which cannot go with "
            f"{obstacle}. Remove that setting."
        )
    if room >= model.encoder_seq_length:
        raise ConfigError(
            f"{key}.max_completion_length={room} leaves no room for a prompt within "
            f"model.encoder_seq_length={model.encoder_seq_length}. Change one of them."
        )
    if options.judge:
        check_rewards(options.judge.options)


def check_columns(model: ModelConfig, options: RolloutOptions, columns: Collection[str]) -> None:
    """Check the rewards against the data. A stream may bring a column only later."""
    if options.judge and not model.data.streaming:
        check_reward_columns(options.judge.options, columns)
