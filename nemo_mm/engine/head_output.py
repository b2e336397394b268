"""What the model's last stage gives for a micro-batch: N targets in S sequences."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.errors import ConfigError

STATISTICS = frozenset({"mean_logits", "log_sum_squared_probs"})
OUTPUTS = STATISTICS | {"log_probs", "logits"}
"""The fields that an objective may ask of the language model's head."""


@dataclass(frozen=True)
class HeadOutput:
    """The head's results for each target, which is a trained token.

    In a preference pair, the chosen sequence comes just before the rejected one.
    """

    sequence_index: Tensor
    """The sequence that each target belongs to [N], in rising order."""
    num_sequences: int
    computed: Mapping[str, Tensor]

    @classmethod
    def of(cls, batch: DeviceBatch, **computed: Tensor) -> "HeadOutput":
        items, sequence_index = batch.host.scored_sequences()
        return cls(batch.put(sequence_index), len(items), computed)

    @property
    def log_probs(self) -> Tensor:
        """Return each target's log-probability [N], in float32."""
        return self._field("log_probs")

    @property
    def mean_logits(self) -> Tensor:
        """Return the mean logit at each target [N], without a gradient."""
        return self._field("mean_logits")

    @property
    def log_sum_squared_probs(self) -> Tensor:
        """Return the log of the sum of squared probabilities per target [N], with no gradient."""
        return self._field("log_sum_squared_probs")

    @property
    def logits(self) -> Tensor:
        """Return all logits [N, vocabulary]. They are gathered whole, which takes much memory."""
        return self._field("logits")

    @property
    def scores(self) -> Tensor:
        """Return a score head's outputs [N, num_scores]. Such a model has no other field."""
        return self._field("scores")

    @property
    def hidden(self) -> Tensor:
        """Return a teacher's final hidden states [targets of this context rank, width]."""
        return self.computed["hidden"]

    @property
    def divergences(self) -> Tensor:
        """Return each target's divergence from the teacher [N], if the objective has one."""
        return self.computed["divergences"]

    @property
    def entropies(self) -> Tensor:
        """Return, beside `divergences`, the entropy at each target [N], without a gradient."""
        return self.computed["entropies"]

    @property
    def num_targets(self) -> Tensor:
        """Count each sequence's targets [S]."""
        return self.sum_per_sequence(torch.ones_like(self.sequence_index, dtype=torch.float32))

    def sum_per_sequence(self, values: Tensor) -> Tensor:
        """Sum [N, ...] to [S, ...]. A loss that sums only this way holds under any parallelism."""
        sums = values.new_zeros(self.num_sequences, *values.shape[1:])
        return sums.index_add(0, self.sequence_index, values)

    def _field(self, name: str) -> Tensor:
        if name not in self.computed:
            way_out = "Set its `num_scores`" if name == "scores" else "Add it to its `outputs`"
            raise ConfigError(f"The objective reads `{name}`, which was not computed. {way_out}.")
        return self.computed[name]
