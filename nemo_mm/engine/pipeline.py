"""Run one step's micro-batches through the model, on Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_mm.config.model_schema import OptimizerConfig
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.engine.device_batch import DeviceBatch

Report = TypeVar("Report")
LossFunction = Callable[[Any, DeviceBatch], tuple[Tensor, Report]]
"""From the head's output: the summed loss, and a report."""


def wrap_for_training(chunks: Sequence[Any], settings: OptimizerConfig) -> list[Any]:
    """Give the chunks float32 gradient buffers that are reduced over the data-parallel ranks."""
    config = chunks[0].config
    options = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=settings.overlap_grad_sync,
        overlap_param_gather=settings.overlap_param_sync,
        bucket_size=settings.bucket_cap_mb and max(int(settings.bucket_cap_mb * 2**20 / 4), 1),
    )
    # Later chunks finish their backward pass early, so buckets would gain them nothing.
    models = [
        DistributedDataParallel(config, options, chunk, disable_bucketing=at > 0)
        for at, chunk in enumerate(chunks)
    ]
    if settings.overlap_grad_sync:
        config.no_sync_func = (
            [model.no_sync for model in models] if models[1:] else models[0].no_sync
        )
    return models


def finish_gathering(models: Sequence[Any]) -> None:
    """A collective. With `overlap_param_sync`, new weights otherwise arrive in the next pass."""
    for model in models:
        if isinstance(model, DistributedDataParallel) and model.ddp_config.overlap_param_gather:
            for group in model.bucket_groups + model.expert_parallel_bucket_groups:
                group.finish_param_sync(skip_next_bucket_dispatch=True)


def run_schedule(
    models: Sequence[Any],
    micro_batches: Sequence[DeviceBatch],
    loss_function: LossFunction[Report],
    train: bool,
) -> list[Report]:
    """The reports come on the last stage only. Training leaves the reduced, divided gradients."""

    def forward_step(
        batches: Iterator[DeviceBatch], model: Any
    ) -> tuple[Any, Callable[[Any], Any]]:
        batch = next(batches)

        def finish(output: Any) -> tuple[Tensor, Tensor, Report]:
            loss, report = loss_function(output, batch)
            return loss, torch.tensor(batch.weight, dtype=torch.int), report

        return model(batch), finish

    for model in models:
        model.train(train)
        if train:
            model.zero_grad_buffer()
    with torch.set_grad_enabled(train):
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in models],
            model=list(models),
            num_microbatches=len(micro_batches),
            # The stages send each other the real lengths.
            seq_length=ALIGNMENT * models[0].config.tensor_model_parallel_size,
            micro_batch_size=1,
            forward_only=not train,
        )


def run_forward(
    models: Sequence[Any],
    micro_batches: Sequence[DeviceBatch],
    read: Callable[[Tensor, DeviceBatch], Report],
) -> list[Report]:
    """Without gradients or dropout."""
    return run_schedule(
        models,
        micro_batches,
        lambda output, batch: (output.new_zeros(()), read(output, batch)),
        train=False,
    )
