"""Faults of Megatron that we step around, each with the versions that have it."""

from functools import cache
from typing import Any

import torch
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe import moe_utils


@cache
def install() -> None:
    _exchange_one_direction_at_a_time()
    # 0.16.1: the router names this function, which is only defined with Transformer Engine.
    vars(moe_utils).setdefault("te_general_gemm", None)


def _exchange_one_direction_at_a_time() -> None:
    """0.16.1 and 0.21: the interleaved schedule sends activations and gradients at once.

    With two stages both neighbours are one peer, and 0.16.1 then swaps the two shapes. On gloo,
    both versions hang when a step has exactly as many micro-batches as there are stages.
    """
    both_ways = P2PCommunicator._communicate

    def communicate(self: Any, **call: Any) -> Any:
        if not self.virtual_pipeline_model_parallel_size or not call.get("wait_on_reqs", True):
            return both_ways(self, **call)
        forward = both_ways(self, **call | {"tensor_send_prev": None, "recv_next": False})
        backward = both_ways(self, **call | {"tensor_send_next": None, "recv_prev": False})
        return forward[0], backward[1], None

    P2PCommunicator._communicate = communicate


def keep_recomputed_layers_in_the_graph(hidden: torch.Tensor) -> torch.Tensor:
    """0.16.1 and 0.21: recomputed layers get no gradient unless their input needs one."""
    return hidden if hidden.requires_grad else hidden.detach().clone().requires_grad_()


def mark_as_split(parameter: torch.Tensor, axis: int) -> None:
    """0.16.1: the gradient norm takes an embedding that we initialise for a copy."""
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis)
    vars(parameter).setdefault("partition_stride", 1)
