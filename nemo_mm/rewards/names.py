"""Find what each entry of `reward_funcs` names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nemo_mm.config.rollout_schema import RewardFunctionsConfig
from nemo_mm.errors import ConfigError, suggest
from nemo_mm.rewards.built_in import RewardFunction, built_in_functions, check_installed
from nemo_mm.utils.console import quoted
from nemo_mm.utils.plugins import find_function, script_registrations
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
        raise ConfigError(
            f"A reward must be a function with TRL's signature, not {quoted(function)}."
        )
    REWARDS.register(name, function)


@contextmanager
def handed_over(rewards: Sequence[RewardFunction | str]) -> Iterator[list[str]]:
    """Register the functions for the length of the block, and yield an entry for each reward."""
    names = distinct(list(map(_name_of, rewards)))
    earlier = [one for one in script_registrations if one[0] == "reward"]
    entries = [
        one if isinstance(one, str) else name for one, name in zip(rewards, names, strict=True)
    ]
    try:
        for one, entry in zip(rewards, entries, strict=True):
            if not isinstance(one, str):
                register_reward(entry, one)
        yield entries
    finally:
        script_registrations[:] = [one for one in script_registrations if one[0] != "reward"]
        script_registrations.extend(earlier)


def _name_of(reward: object) -> str:
    named = getattr(reward, "func", reward)  # a partial has no name of its own
    return named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)


def find_rewards(settings: RewardFunctionsConfig) -> list[Reward]:
    rewards = [_find(entry, settings) for entry in settings.reward_funcs]
    names = distinct([reward.name for reward in rewards])
    return [reward._replace(name=name) for reward, name in zip(rewards, names, strict=True)]


def reward_modules(settings: RewardFunctionsConfig) -> list[str]:
    """List the modules and files that the entries name, whose edits a resume tells of."""
    named = (one for one in find_rewards(settings) if one.function and one.entry not in REWARDS)
    return [module for one in named if (module := one.entry.rpartition(":")[0])]


def distinct(names: list[str]) -> list[str]:
    """Number the second and later uses of a name."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        counts[name] += 1
        numbered.append(f"{name}_{counts[name]}" if counts[name] > 1 else name)
    return numbered


def names_a_model(entry: str, settings: RewardFunctionsConfig) -> bool:
    """Return whether an entry is a reward model's folder or hub name."""
    if entry in REWARDS or entry in built_in_functions(settings):
        return False
    return Path(entry).expanduser().is_dir() or ("/" in entry and not _looks_like_code(entry))


def _looks_like_code(entry: str) -> bool:
    return ":" in entry or entry.endswith(".py")


def _find(entry: str, settings: RewardFunctionsConfig) -> Reward:
    built_in = built_in_functions(settings)
    if entry in REWARDS:
        return Reward(entry, entry, REWARDS[entry])
    if entry in built_in:
        check_installed(entry)
        return Reward(entry, entry, built_in[entry])
    if names_a_model(entry, settings):
        return Reward(Path(entry).name or "model", entry, None)
    if _looks_like_code(entry):
        return Reward(entry.rpartition(":")[2], entry, find_function(entry, KEY))
    known = sorted({*built_in, *REWARDS})
    raise ConfigError(
        f"{KEY}: {entry} is unknown.{suggest(entry, known)} Choices: {', '.join(known)}. Name a "
        "function of your own as file.py:function, and a reward model by its folder."
    )
