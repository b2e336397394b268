"""Megatron's distributed AdamW, with a skipped update when the gradient is not finite."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.optimizer import (
    OptimizerConfig,
    ParamKey,
    get_megatron_optimizer,
    get_standard_config_overrides,
)
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor

from nemo_mm.config.schema import Config
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.shards import Placement, Shard

# State of a parameter -> what precedes the parameter's key in a checkpoint.
_PREFIXES = {
    "param": "",  # the float32 master weights are the checkpoint's weights
    "exp_avg": "optimizer.state.exp_avg.",
    "exp_avg_sq": "optimizer.state.exp_avg_sq.",
}


class Update(NamedTuple):
    grad_norm: float
    applied: bool
    rescaled: bool = False
    """Skipped only because the fp16 loss scale is still finding its level."""


class Optimizer:
    def __init__(
        self, models: Sequence[Any], config: Config, machine: Machine, rates: Mapping[Tensor, float]
    ) -> None:
        """`rates` has each parameter's learning rate, as a multiple of the schedule's."""
        model, settings = config.model, config.model.optim
        self._clip, self._weight_decay = config.trainer.gradient_clip_val, settings.weight_decay
        options = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            use_distributed_optimizer=True,
            overlap_param_gather=settings.overlap_param_sync,
            params_dtype=machine.dtype,
            bf16=machine.dtype == torch.bfloat16,
            fp16=machine.dtype == torch.float16,
            initial_loss_scale=model.native_amp_init_scale,
            loss_scale_window=model.native_amp_growth_interval,
            hysteresis=model.hysteresis,
        )
        groups = get_standard_config_overrides(options)
        for parameter, rate in rates.items():
            vars(parameter)[f"rate {rate}"] = True
            groups[ParamKey(attr=f"rate {rate}")] = {"lr_mult": rate}
        self._megatron = get_megatron_optimizer(options, list(models), config_overrides=groups)
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        self._scalers = [p.grad_scaler for p in self._megatron.chained_optimizers if p.grad_scaler]
        self._updates = 0
        for part in self._parts:
            part.init_state_fn(part.optimizer)
            for group in part.optimizer.param_groups if _is_torch(part) else ():
                group["fused"] = True  # Megatron does not ask for it
        self._set_update_count(0)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self._megatron.scale_loss(loss) if self._scalers else loss

    def zero_grad(self) -> None:
        self._megatron.zero_grad()

    def step(self, lr: float, skip: bool = False) -> Update:
        """Megatron's own `step` reports the norm only after it has spoilt the weights."""
        if self._megatron.prepare_grads():
            return Update(math.inf, applied=False, rescaled=self._scalers[0].scale.item() > 1)
        norm = float(self._megatron.get_grad_norm())
        if skip or not math.isfinite(norm):
            return Update(norm, applied=False)
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group.update(
                    lr=lr * group["lr_mult"], weight_decay=self._weight_decay * group["wd_mult"]
                )
            if self._clip and (parameters := part.get_parameters()):
                clip_grad_by_total_norm_fp32(parameters, self._clip, norm)
        self._megatron.step_with_ready_grads()
        self._updates += 1
        return Update(norm, applied=True)

    def shards(self, placements: Mapping[Tensor, Placement], with_copies: bool) -> list[Shard]:
        """This rank's own stretch of the master weights and of Adam's moments, as views."""
        return [
            shard
            for parameter, start, states in self._stretches()
            if with_copies or not placements[parameter].is_copy
            for name, prefix in _PREFIXES.items()
            for shard in placements[parameter].shards(states[name], start, prefix)
        ]

    def counters(self) -> dict[str, Any]:
        """The state that is not in `shards`. It is the same on every rank."""
        scaler = self._scalers[0].state_dict() if self._scalers else {}
        return {"updates": self._updates, "loss_scaler": {k: float(v) for k, v in scaler.items()}}

    def restore_counters(self, counters: Mapping[str, Any]) -> None:
        self._set_update_count(counters["updates"])
        for scaler in self._scalers if counters["loss_scaler"] else ():
            state = {name: int(value) for name, value in counters["loss_scaler"].items()}
            scaler.load_state_dict(
                state | {"scale": torch.tensor([counters["loss_scaler"]["scale"]])}
            )

    def _stretches(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        for part in self._parts:
            for parameter in part.model_param_group_index_map:
                start = part._get_model_param_range_map(parameter)["param"].start
                yield parameter, start, part._get_main_param_and_optimizer_states(parameter)

    def _set_update_count(self, count: int) -> None:
        """Torch counts per parameter, in a tensor each; TE and Apex count per group."""
        self._updates = count
        for part in self._parts:
            for group in part.optimizer.param_groups:
                for parameter in group["params"] if _is_torch(part) else ():
                    part.optimizer.state[parameter]["step"] = torch.tensor(
                        float(count), device=parameter.device
                    )
                if not _is_torch(part):
                    group["step"] = count


def _is_torch(part: Any) -> bool:
    return isinstance(part.optimizer, torch.optim.Adam | torch.optim.AdamW)
