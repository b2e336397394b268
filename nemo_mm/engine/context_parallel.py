"""The collectives between the ranks that share a micro-batch's tokens."""

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor


def gather_keys(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """All-gather keys and values [T, G, D], in rank order. Backward reduce-scatters."""
    group = parallel_state.get_context_parallel_group()
    both = torch.cat([key, value], 1)
    key, value = tensor_parallel.gather_from_sequence_parallel_region(both, group=group).chunk(2, 1)
    return key, value


def sum_over_context(values: Tensor) -> Tensor:
    """All-reduce the ranks' terms. Backward passes the gradient on as it is.

    So if all ranks compute the same loss from the sum, their gradients add up to that loss's.
    """
    group = parallel_state.get_context_parallel_group()
    return tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=group)


def for_all_targets(values: Tensor, own_targets: Tensor, count: int) -> Tensor:
    """Return [count, ...] on every rank, from each rank's values for the targets that it holds."""
    placed = values.new_zeros(count, *values.shape[1:]).index_copy(0, own_targets, values)
    return sum_over_context(placed)
