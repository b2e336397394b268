"""Find what each entry of `reward_funcs` names."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from nemo_mm.config.rollout_schema import RewardFunctionsConfig
from nemo_mm.errors import ConfigError, suggest
from nemo_mm.training.rewards.built_in import RewardFunction, built_in_functions, check_installed
from nemo_mm.utils.plugins import find_function
from nemo_mm.utils.registry import Registry

KEY = "model.grpo.reward_funcs"
REWARDS: Registry[RewardFunction] = Registry("reward", dict)


class Reward(NamedTuple):
    name: str
    """What metrics and messages call it."""
    entry: str
    """What the settings call it."""
    function: RewardFunction | None
    """None for a reward model, which lies at `entry`."""


def register_reward(name: str, function: RewardFunction) -> None:
    """Let `model.grpo.reward_funcs` name a function that has TRL's signature."""
    if not callable(function):
        raise ConfigError(f"register_reward takes a name and a function, not {function!r:.80}.")
    REWARDS.register(name, function)


def find_rewards(settings: RewardFunctionsConfig) -> list[Reward]:
    rewards = [_find(entry, settings) for entry in settings.reward_funcs]
    names = distinct([reward.name for reward in rewards])
    return [reward._replace(name=name) for reward, name in zip(rewards, names, strict=True)]


def distinct(names: list[str]) -> list[str]:
    """Number the second and later uses of a name."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        counts[name] += 1
        numbered.append(f"{name}_{counts[name]}" if counts[name] > 1 else name)
    return numbered


def _find(entry: str, settings: RewardFunctionsConfig) -> Reward:
    built_in = built_in_functions(settings)
    if entry in REWARDS:
        return Reward(entry, entry, REWARDS[entry])
    if entry in built_in:
        check_installed(entry)
        return Reward(entry, entry, built_in[entry])
    is_folder = Path(entry).expanduser().is_dir()
    if not is_folder and (":" in entry or entry.endswith(".py")):
        return Reward(entry.rpartition(":")[2], entry, find_function(entry, KEY))
    if is_folder or "/" in entry:
        return Reward(Path(entry).name or "model", entry, None)
    known = sorted({*built_in, *REWARDS})
    raise ConfigError(
        f"{KEY}: {entry} is unknown.{suggest(entry, known)} Choices: {', '.join(known)}. Name a "
        "function of your own as file.py:function, and a reward model by its folder."
    )
