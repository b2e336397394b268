"""A micro-batch as tensors on the device. Nothing here waits for the device."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.engine.attention import Segments
from nemo_mm.engine.key_value_cache import KeyValueCache


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Start the copy from the host. From memory that is not pinned, it would wait for the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """Each stage moves only the arrays that it asks for."""

    host: MicroBatch
    device: torch.device
    cache: KeyValueCache | None = None
    wants: str = "log_probs"
    """Of the output layer: `log_probs`, `statistics` beside them, or whole rows of `logits`."""
    weight: int = 0
    """Its share of the step's divisor, in trained tokens or pairs."""
    tower_output: dict[int, Tensor] | None = None
    """If given, a frozen tower's output for each medium is kept here, and used from here."""
    balance_losses: dict[int, Tensor] = field(default_factory=dict)
    """Of each layer with experts."""

    def put(self, array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(np.require(array, requirements=["C", "W"])), self.device)

    def segments(self, rotation: Tensor | None = None) -> Segments:
        host = self.host
        queries = np.diff(host.query_bounds).tolist()
        keys = np.diff(host.key_bounds).tolist()
        query_bounds = self.put(host.query_bounds)
        return Segments(
            cu_seqlens_q=query_bounds,
            # Equal bounds need only one copy.
            cu_seqlens_kv=query_bounds if queries == keys else self.put(host.key_bounds),
            max_seqlen_q=max(queries),
            max_seqlen_kv=max(keys),
            query_lengths=queries,
            key_lengths=keys,
            key_rows=None if host.key_rows is None else self.put(host.key_rows),
            rotation=rotation,
            cache=self.cache,
            batch=self,
        )
