"""What `against_trl` needs to compare GRPO. Both sides import it, so it imports neither.

The sides draw other completions, so their losses cannot agree. They are compared by the mean length
of their completions instead, which sets the work.
"""

from typing import Any

OPTIONS = {"num_generations": 8, "max_completion_length": 128}
"""These have the same names on both sides, and all other settings the same defaults."""
COMPARED = "completions/mean_length"


def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """Give nearly every completion a reward of its own, so that we can skip none."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def our_settings() -> dict[str, Any]:
    options = OPTIONS | {"reward_funcs": f"['{__file__}:reward']"}
    return {f"grpo.{name}": value for name, value in options.items()}
