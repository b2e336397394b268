"""A micro-batch as tensors on the device. Nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.batches.context_parts import ContextPart
from nemo_mm.data.batches.frame_shares import Frame
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.engine.jsd import TeacherTargets
from nemo_mm.engine.key_value_cache import KeyValueCache


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Start the copy from the host. From memory that is not pinned, it would wait for the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass
class SampledTokens:
    """Holds what is known of a micro-batch's S sampled completions, which have N tokens."""

    advantages: Tensor  # [S]
    log_probs: Tensor
    """The log-probabilities with which the tokens were drawn [N]."""
    old_log_probs: Tensor | None = None
    """Those that the training pass gave before the step's first update [N]."""


@dataclass(eq=False)
class DeviceBatch:
    """A micro-batch on its way to the device. Each stage copies only the arrays that it needs."""

    host: MicroBatch
    device: torch.device
    cache: KeyValueCache | None = None
    outputs: frozenset[str] = frozenset({"log_probs"})
    """The fields of `HeadOutput` to compute."""
    num_loss_items: int = 0
    """This micro-batch's share of the step's loss divisor, such as its trained tokens or pairs."""
    reference_log_probs: Tensor | None = None
    """The reference model's log-probabilities [sequences], on the last stage, if there is one."""
    teacher: TeacherTargets | None = None
    """If set, on the last stage, the head also computes `divergences` and `entropies`."""
    tower_output: dict[int, Tensor] | None = None
    """If given, a frozen tower's output for each media item is kept here, and used from here."""
    aux_losses: dict[int, Tensor] = field(default_factory=dict)
    """The load-balancing loss of each layer with experts."""
    part: ContextPart | None = None
    """This rank's tokens, under context parallelism. Without it, each rank computes them all."""
    stage_frames: Sequence[list[Frame]] | None = None
    """If the tower is spread: of this rank's share of the frames, those that each stage encodes."""
    tower_share: list[Tensor] = field(default_factory=list)
    """Then, on the first stage, the tower's output for that share, in pieces."""
    sampled: SampledTokens | None = None
    temperature: float = 1.0
    vocabulary: int | None = None
    """Sampled tokens are scored at the sampler's temperature, and among its first token ids."""
    variants: dict[str, "DeviceBatch"] = field(default_factory=dict)
    """The same prompts with other answers, by name."""

    def add_variant(self, name: str, host: MicroBatch, part: ContextPart | None) -> None:
        """Add a batch with the same media. It shares their pixels and a frozen tower's output."""
        host = replace(host, pixels=self.host.pixels, cached=self.host.cached)
        self.variants[name] = replace(self, host=host, part=part, aux_losses={}, variants={})

    def own_tokens(self) -> "DeviceBatch":
        """Return the batch as this rank's layers see it."""
        return replace(self, host=self.part.batch) if self.part else self

    def put(self, array: NDArray[Any]) -> Tensor:
        """Copy an array to the device."""
        return to_device(torch.from_numpy(np.require(array, requirements=["C", "W"])), self.device)
