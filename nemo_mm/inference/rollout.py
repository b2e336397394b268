"""The interface of what samples completions in a run: the ranks themselves, or a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import Ids, Pixels, Sample
from nemo_mm.inference.generation import Sampling


@dataclass(eq=False, kw_only=True)
class Prompt:
    sample: Sample
    """All of its tokens are the prompt's."""
    pixels: list[Pixels]
    """What `library.load` gives for each media item. Only the first pipeline stage needs them."""
    library: MediaLibrary
    key: tuple[int, ...]
    """With the seed, it alone decides the noise of this prompt's completions."""
    count: int = 1
    """How many completions to sample."""
    tower_output: dict[int, Tensor] | None = None
    """If given, a frozen tower's output for each media item is kept here, and used from here."""


class Completion(NamedTuple):
    ids: Ids
    """The sampled tokens [T]. The token that ended the completion is among them."""
    log_probs: NDArray[np.float32]
    """The log-probability of each [T], in the distribution that it was drawn from."""
    entropies: NDArray[np.float32]
    """The entropy at each token [T], or an estimate of it."""
    is_finished: bool
    """False if it was cut off at the limit."""


class Rollout(Protocol):
    """All ranks call these together. The ranks of a data-parallel replica give the same prompts."""

    def complete(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return each prompt's completions, on every rank of the replica. It may have no prompt."""

    def load_weights(self) -> None:
        """Take up the policy's present weights."""

    def close(self) -> None: ...
