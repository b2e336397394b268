"""Megatron's distributed optimizer around torch's fused AdamW. No step waits for the device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.optimizer import (
    OptimizerConfig,
    ParamKey,
    get_megatron_optimizer,
    get_standard_config_overrides,
)
from torch import Tensor

from nemo_mm.config.schema import Config
from nemo_mm.engine.loss_scaler import LossScaler
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.shards import Placement, Shard

# State of a parameter -> what precedes the parameter's key in a checkpoint.
_PREFIXES = {
    "param": "",  # the float32 master weights are the checkpoint's weights
    "exp_avg": "optimizer.state.exp_avg.",
    "exp_avg_sq": "optimizer.state.exp_avg_sq.",
}


class Optimizer:
    def __init__(
        self,
        models: Sequence[Any],
        config: Config,
        machine: Machine,
        placements: Mapping[Tensor, Placement],
        rates: Mapping[Tensor, float],
    ) -> None:
        """Build the optimizer. `rates` has each parameter's multiple of the scheduled rate."""
        settings, self._placements = config.model.optim, placements
        self._clip, self._weight_decay = config.trainer.gradient_clip_val, settings.weight_decay
        options = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            use_distributed_optimizer=True,
            overlap_param_gather=settings.overlap_param_sync,
            params_dtype=machine.dtype,
            bf16=machine.dtype == torch.bfloat16,
            fp16=machine.dtype == torch.float16,
        )
        groups = get_standard_config_overrides(options)
        for parameter, rate in rates.items():
            vars(parameter)[f"rate {rate}"] = True
            groups[ParamKey(attr=f"rate {rate}")] = {"lr_mult": rate}
        self._megatron = get_megatron_optimizer(
            options, list(models), config_overrides=groups, use_gloo_process_groups=False
        )
        for part in self._megatron.chained_optimizers:
            part.grad_scaler = None  # Megatron's reads its overflow flag on the host
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        for part in self._parts:
            part.optimizer = _fused_adamw(part.optimizer.param_groups, settings.betas, settings.eps)
        is_fp16 = machine.dtype == torch.float16
        self._scaler = LossScaler(config.model, machine.device) if is_fp16 else None
        self._updates = torch.zeros((), dtype=torch.int64, device=machine.device)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self._scaler.scale if self._scaler else loss

    def zero_grad(self) -> None:
        self._megatron.zero_grad()

    def squared_grad_norm(self) -> Tensor:
        """Return this rank's term of the squared norm of the summed, not yet divided gradient."""
        self._megatron.prepare_grads()
        gradients: list[Any] = [
            states["param"].grad
            for parameter, _, states in self._flat_ranges()
            if not self._placements[parameter].is_copy
        ]
        if not gradients:
            return self._updates.new_zeros((), dtype=torch.float64)
        return torch.nn.utils.get_total_norm(gradients).double().square()

    def step(self, lr: float, squared_norm: Tensor, divisor: Tensor, loss: Tensor) -> Tensor:
        """Update the weights, unless the loss or the gradient is not finite.

        The tensors are scalars over all ranks. The result [3] holds the gradient's norm, whether
        the update was applied, and whether it was skipped only to lower the loss scale.
        """
        divisor = self.scale_loss(divisor.clamp(min=1))
        norm = squared_norm.sqrt() / divisor
        if self._clip:
            divisor = divisor * ((norm + 1e-6) / self._clip).clamp(min=1)
        applies = norm.isfinite() & loss.isfinite()
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group.update(
                    lr=lr * group["lr_mult"], weight_decay=self._weight_decay * group["wd_mult"]
                )
            # The fused kernel reads both on the device. It divides as it goes, so averaging,
            # unscaling and clipping take no pass of their own over the gradients.
            part.optimizer.grad_scale = divisor.float()
            part.optimizer.found_inf = (~applies).float()
        self._megatron.step_with_ready_grads()
        self._updates += applies
        rescaled = self._scaler.update(~norm.isfinite()) if self._scaler else applies.new_zeros(())
        rescaled = rescaled & loss.isfinite()  # no scale cures the forward pass
        return torch.stack([norm, applies.double(), rescaled.double()])

    def shards(self, with_copies: bool) -> list[Shard]:
        """Return this rank's flat range of the master weights and Adam's moments, as views."""
        return [
            shard
            for parameter, start, states in self._flat_ranges()
            if with_copies or not self._placements[parameter].is_copy
            for name, prefix in _PREFIXES.items()
            for shard in self._placements[parameter].shards(states[name], start, prefix)
        ]

    def peaks(self) -> Tensor:
        """Fetch the largest magnitudes [parameters, 3] in this rank's weights and two moments."""
        ends = [
            end
            for _, _, states in self._flat_ranges()
            for name in _PREFIXES
            for end in states[name].detach().aminmax()
        ]
        values = torch.stack(ends).cpu() if ends else torch.empty(0)
        return values.view(-1, len(_PREFIXES), 2).abs().amax(2)

    def counters(self) -> dict[str, Any]:
        """Return the state that is not in `shards`. It is the same on every rank."""
        scaler = self._scaler.state_dict() if self._scaler else {}
        return {"updates": int(self._updates), "loss_scaler": scaler}

    def restore_counters(self, counters: Mapping[str, Any]) -> None:
        self._updates.fill_(counters["updates"])
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(counters["updates"])
        if self._scaler and counters["loss_scaler"]:
            self._scaler.load_state_dict(counters["loss_scaler"])

    def _flat_ranges(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        for part in self._parts:
            for parameter in part.model_param_group_index_map:
                start = part._get_model_param_range_map(parameter)["param"].start
                yield parameter, start, part._get_main_param_and_optimizer_states(parameter)


def _fused_adamw(
    groups: list[dict[str, Any]], betas: Sequence[float], eps: float
) -> torch.optim.AdamW:
    """Build the optimizer that replaces Megatron's choice of Transformer Engine's, Apex's or this.

    Only torch's can divide the gradients and skip an update by values on the device. Its state is
    made at once, so that a checkpoint can be read into it.
    """
    empty = [{"params": [], "lr_mult": g["lr_mult"], "wd_mult": g["wd_mult"]} for g in groups]
    adamw = torch.optim.AdamW(empty, betas=(betas[0], betas[1]), eps=eps, fused=True)
    for group, megatrons in zip(adamw.param_groups, groups, strict=True):
        # The constructor would refuse these: in Megatron 0.16.1, float32 shards are not leaves.
        group["params"] = megatrons["params"]
        for parameter in group["params"]:
            adamw.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return adamw
