"""What all ranks know of a step's completions: a few numbers for each, and their metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.inference.rollout import Completion


class RolloutStats(NamedTuple):
    """Holds arrays for P prompts with G completions each, which F functions have scored."""

    places: NDArray[Any]
    """Each prompt's place among those that the step has drawn [P]."""
    lengths: NDArray[Any]
    is_finished: NDArray[Any]
    entropies: NDArray[Any]
    """The sum over each completion's tokens [P, G]."""
    rewards: NDArray[np.float64]
    """[P, G, F], with NaN where a function has returned None."""

    @classmethod
    def of(
        cls,
        places: Sequence[int],
        completions: Sequence[Completion],
        count: int,
        rewards: NDArray[np.float64],
    ) -> "RolloutStats":
        """Describe prompts with `count` completions each, which are given back to back."""
        rows = [(len(c.ids), c.is_finished, c.entropies.sum(dtype=np.float64)) for c in completions]
        lengths, is_finished, entropies = np.array(rows, np.float64).reshape(-1, 3).T
        grouped = (values.reshape(-1, count) for values in (lengths, is_finished, entropies))
        by_prompt = rewards.reshape(len(places), count, rewards.shape[1])
        return cls(np.array(places, np.int64), *grouped, rewards=by_prompt)  # type: ignore[misc]

    @classmethod
    def joined(cls, parts: Sequence["RolloutStats"]) -> "RolloutStats":
        """Join the stats of several replicas or batches, in the order of their places."""
        whole = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return whole.only(np.argsort(whole.places, kind="stable"))

    def only(self, prompts: NDArray[Any]) -> "RolloutStats":
        return RolloutStats(*(values[prompts] for values in self))

    def metrics(self) -> dict[str, float]:
        lengths = self.lengths
        metrics = {
            "completions/mean_length": lengths.mean(),
            "completions/min_length": lengths.min(),
            "completions/max_length": lengths.max(),
            "completions/clipped_ratio": 1 - self.is_finished.mean(),
            "entropy": self.entropies.sum() / lengths.sum(),
        }
        return {name: float(value) for name, value in metrics.items()}
