"""What the loop asks of an objective. Supervised fine-tuning is the plainest one."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.shards import Shape, Shard
from nemo_mm.objectives.sft import answer_losses

if TYPE_CHECKING:
    from nemo_mm.training.batches import Batches

Rows = dict[str, Tensor | NDArray[Any]]
"""Columns with a row per answer or pair. `item`, the summed `loss` and its `weight` are needed."""
Table = dict[str, NDArray[Any]]
"""The columns over all ranks: summed or listed. `loss` and `weight` are sums by dataset."""


class Objective:
    summed: Mapping[str, Shape] = {}
    """The further columns of which `metrics` needs the sum, each with the shape of one row."""
    listed: Mapping[str, Shape] = {}
    """Those of which it needs every row. A sample has at most one, and unused rows are zero."""
    wants = "log_probs"
    passes = 1
    """How often a micro-batch may go through the model."""

    def set_up(self, batches: "Batches", reason_to_stop: Callable[[], str | None]) -> str | None:
        """A collective, while the optimizer takes no memory yet. Returns why it gave up, if so."""
        return None

    def weight(self, batch: MicroBatch) -> int:
        """The micro-batch's share of the step's divisor."""
        return len(batch.targets)

    def prepare(self, models: Sequence[Any], batches: Sequence[DeviceBatch], train: bool) -> None:
        """A collective, before the policy's pass."""

    def loss(self, output: Tensor, batch: DeviceBatch) -> tuple[Tensor, Rows]:
        """On the last stage."""
        items, answers = batch.host.answers()
        losses = answer_losses(output, batch.put(answers), len(items))
        return losses.sum(), {
            "item": items,
            "loss": losses.detach(),
            "weight": np.bincount(answers),
        }

    def metrics(self, table: Table) -> dict[str, float]:
        """Beside the loss."""
        return {}

    def after_step(self, models: Sequence[Any], step: int) -> None:
        """A collective."""

    def after_validation(self, models: Sequence[Any], step: int) -> None:
        """A collective."""

    def state(self) -> dict[str, Any]:
        """A collective. For the checkpoint's manifest."""
        return {}

    def shards(self) -> list[Shard]:
        """This rank's tensors for the checkpoint."""
        return []


class PairObjective(Objective):
    def weight(self, batch: MicroBatch) -> int:
        return len(batch.answers()[0]) // 2
