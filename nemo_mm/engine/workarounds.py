"""Work around faults of Megatron. Each workaround names the versions that need it."""

from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe import moe_utils

from nemo_mm.utils.patching import Patches


def install(patches: Patches) -> None:
    _exchange_one_direction_at_a_time(patches)
    patches.set(P2PCommunicator, "_communicate_shapes", _known_shapes)
    # 0.16.1: the router names this function, which is only defined with Transformer Engine.
    if not hasattr(moe_utils, "te_general_gemm"):
        patches.set(moe_utils, "te_general_gemm", None)
    # 0.16.1 and 0.21: this tensor outlives a run, and would stay on that run's device.
    patches.set(moe_utils.MoEAuxLossAutoScaler, "main_loss_backward_scale", None)


def _exchange_one_direction_at_a_time(patches: Patches) -> None:
    """Exchange the activations first, and then the gradients.

    In 0.16.1 and 0.21, the interleaved schedule sends both at once. On gloo, that hangs when a
    step has exactly as many micro-batches as there are stages.
    """
    both_ways = P2PCommunicator._communicate

    def communicate(self: Any, **call: Any) -> Any:
        if not self.virtual_pipeline_model_parallel_size or not call.get("wait_on_reqs", True):
            return both_ways(self, **call)
        forward = both_ways(self, **call | {"tensor_send_prev": None, "recv_next": False})
        backward = both_ways(self, **call | {"tensor_send_next": None, "recv_prev": False})
        return forward[0], backward[1], None

    patches.set(P2PCommunicator, "_communicate", communicate)


def _known_shapes(
    self: Any, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool
) -> tuple[Any, Any]:
    """Return the shapes of the incoming tensors without communication.

    In 0.16.1 and 0.21, with varying lengths, the host waits for each tensor's shape to be sent.
    Every stage knows all the lengths, so `run_schedule` lists the shapes beforehand.
    """
    activations, gradients = self.config.incoming_shapes
    return next(activations) if recv_prev else None, next(gradients) if recv_next else None


def submodules_of(spec: Any) -> Any:
    """Return the submodules of an MLP's spec: a `ModuleSpec` in 0.16.1, a `partial` in 0.21."""
    return spec.keywords["submodules"] if isinstance(spec, partial) else spec.submodules


def keep_recomputed_layers_in_the_graph(hidden: torch.Tensor) -> torch.Tensor:
    """Make the input require a gradient, or else recomputed layers get none in 0.16.1 and 0.21."""
    return hidden if hidden.requires_grad else hidden.detach().clone().requires_grad_()
