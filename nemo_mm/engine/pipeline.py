"""Run one step's micro-batches through the model, on Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_mm.config.optimizer_schema import OptimizerConfig
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.engine import fp8
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput

Report = TypeVar("Report")
LossFunction = Callable[[HeadOutput, DeviceBatch], tuple[Tensor, Report]]
"""A function that maps the head's output to the summed loss and a report."""


def wrap_for_training(chunks: Sequence[Any], settings: OptimizerConfig) -> list[Any]:
    """Give the chunks float32 gradient buffers that are reduced over the data-parallel ranks."""
    config = chunks[0].config
    replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    overlaps = settings.overlaps_reduction(replicas)
    options = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=overlaps,
        overlap_param_gather=settings.overlap_param_sync,
        bucket_size=settings.bucket_cap_mb and max(int(settings.bucket_cap_mb * 2**20 / 4), 1),
    )
    # Later chunks finish their backward pass early, so buckets would gain them nothing.
    models = [
        DistributedDataParallel(config, options, chunk, disable_bucketing=at > 0)
        for at, chunk in enumerate(chunks)
    ]
    if overlaps:
        config.no_sync_func = (
            [model.no_sync for model in models] if models[1:] else models[0].no_sync
        )
    return models


def finish_gathering(models: Sequence[Any]) -> None:
    """Wait for the all-gather of the updated weights. All ranks call this.

    With `overlap_param_sync`, they otherwise arrive only during the next forward pass.
    """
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
    """Run the micro-batches, and return their reports on the last stage only.

    With `train`, the gradient buffers then hold the sums over the data-parallel ranks.
    """
    config = models[0].config
    if not fp8.has_delayed_scales(config):
        return _run_schedule(models, micro_batches, loss_function, train)
    if not getattr(config, "has_seen_values", False):  # in a new run, and after each resume
        _run_schedule(models, micro_batches, _without_loss(lambda *_: None), train=False)
        fp8.update_delayed_scales()
        config.has_seen_values = True
    reports = _run_schedule(models, micro_batches, loss_function, train)
    if not train:
        fp8.update_delayed_scales()
    return reports


def _run_schedule(
    models: Sequence[Any],
    micro_batches: Sequence[DeviceBatch],
    loss_function: LossFunction[Report],
    train: bool,
) -> list[Report]:
    def forward_step(
        batches: Iterator[DeviceBatch], model: Any
    ) -> tuple[Any, Callable[[Any], Any]]:
        batch = next(batches)

        def finish(output: Any) -> tuple[Tensor, Tensor, Report]:
            loss, report = loss_function(output, batch)
            return loss, torch.tensor(batch.num_loss_items, dtype=torch.int), report

        return model(batch), finish

    for model in models:
        if train or model.training:  # for each generated token, the walk would take too long
            model.train(train)
        if train:
            model.zero_grad_buffer()
    models[0].config.incoming_shapes = _incoming_shapes(micro_batches, models[0].config)
    with torch.set_grad_enabled(train):
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in models],
            model=list(models),
            num_microbatches=len(micro_batches),
            # Megatron checks this length, but the stages go by `incoming_shapes`.
            seq_length=ALIGNMENT * parallel_state.get_tensor_and_context_parallel_world_size(),
            micro_batch_size=1,
            forward_only=not train,
        )


def _incoming_shapes(
    micro_batches: Sequence[DeviceBatch], config: Any
) -> list[Iterator[tuple[int, int, int]]]:
    """List the shapes of the activations that this stage will receive, then of the gradients.

    The schedules take the micro-batches in groups, and run a group through one chunk after the
    other. The first chunk of all receives no activations, and the last no gradients.
    """
    stages = config.pipeline_model_parallel_size
    rank = parallel_state.get_pipeline_model_parallel_rank()
    chunks = config.virtual_pipeline_model_parallel_size or 1
    split = config.tensor_model_parallel_size if config.sequence_parallel else 1
    lengths = [len(batch.own_tokens().host.tokens) // split for batch in micro_batches]
    shapes = [(length, 1, config.hidden_size) for length in lengths]
    groups = [shapes[at : at + stages] for at in range(0, len(shapes), stages)]
    receivers = (chunks - 1 if rank == end else chunks for end in (0, stages - 1))
    return [iter([shape for group in groups for shape in group * count]) for count in receivers]


def run_forward(
    models: Sequence[Any],
    micro_batches: Sequence[DeviceBatch],
    read: Callable[[HeadOutput, DeviceBatch], Report],
) -> list[Report]:
    """Run without gradients or dropout. The last stage returns what `read` makes of each output."""
    return run_schedule(models, micro_batches, _without_loss(read), train=False)


def _without_loss(read: Callable[[HeadOutput, DeviceBatch], Report]) -> LossFunction[Report]:
    return lambda output, batch: (torch.zeros((), device=batch.device), read(output, batch))
