"""The collectives among the ranks that generate together."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

T = TypeVar("T")


def from_last_stage(values: Tensor) -> Tensor:
    """Broadcast the last stage's values to the other stages of its pipeline, in place."""
    group = parallel_state.get_pipeline_model_parallel_group()
    if group.size() > 1:
        dist.broadcast(values, group=group, group_src=group.size() - 1)
    return values


def from_context_ranks(value: T) -> list[T]:
    """All-gather a picklable value over the context-parallel ranks."""
    group = parallel_state.get_context_parallel_group()
    values: list[Any] = [value] * group.size()
    if group.size() > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def on_any_replica(is_true: bool, device: torch.device) -> bool:
    """Return whether it is true for any data- or context-parallel rank."""
    flag = torch.tensor(float(is_true), device=device)
    dist.all_reduce(flag, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    return bool(flag)
