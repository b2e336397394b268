"""Run a frozen tower on all pipeline stages before a step, and send its output to the first."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_mm.config.model_spec import ModelSpec, part_of
from nemo_mm.data.batches.frame_shares import Frame
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.shards import Placement, place
from nemo_mm.engine.tower_attention import choose_tower_kernels
from nemo_mm.models.media_encoder import MediaEncoder

DEVICE_BYTES = 1 << 30
"""The first stage keeps this much of a step's features on the device, and the rest on the host."""


class _Job(NamedTuple):
    batch: DeviceBatch
    frames: list[Frame]


def copy_of_tower(
    spec: ModelSpec, machine: Machine
) -> tuple[MediaEncoder, dict[Tensor, Placement]]:
    """Build an encoder for a later stage, and place its tower's weights, which no rank saves."""
    encoder = MediaEncoder(replace(spec, audio=None), machine.device, recompute=False, dropout=0.0)
    encoder.to(machine.device, machine.dtype).requires_grad_(False).eval()
    choose_tower_kernels(encoder, machine)
    assert encoder.vision is not None
    return encoder, {
        weight: replace(place(key, tuple(weight.shape), None, 0, 1), is_copy=True)
        for key, weight in encoder.vision.named_parameters()
        if part_of(key) == "tower"
    }


@torch.no_grad()
def encode_on_all_stages(encoder: MediaEncoder, batches: Sequence[DeviceBatch]) -> None:
    """Fill `tower_share` on the first stage. All ranks call this.

    Every stage has computed the same plan, so the sizes of all messages are known.
    """
    group = parallel_state.get_pipeline_model_parallel_group()
    jobs: list[list[_Job]] = [[] for _ in range(group.size())]
    for batch in batches:
        for stage, frames in enumerate(batch.stage_frames or ()):
            jobs[stage] += [_Job(batch, frames)] if frames else []
    outputs = [encoder.encode_frames(job.frames, job.batch) for job in jobs[group.rank()]]
    nothing, held = encoder.encode_frames([], batches[0]), 0
    received: list[list[Tensor]] = [[] for _ in jobs]
    for turn in zip_longest(*jobs):  # one job of each stage at a time, which bounds the buffer
        rows = [encoder.count_patches(job.frames, job.batch) if job else 0 for job in turn]
        parts = _send_to_first_stage(outputs.pop(0) if outputs else nothing, rows, group)
        for stage, part in enumerate(parts):
            held += part.nbytes
            received[stage].append(
                part.to("cpu", non_blocking=True) if held > DEVICE_BYTES else part
            )
    if group.rank() == 0:
        # The stages' frames follow each other, so this restores each micro-batch's order.
        for stage_jobs, stage_parts in zip(jobs, received, strict=True):
            for job, part in zip(stage_jobs, stage_parts, strict=False):
                job.batch.tower_share.append(part)


def _send_to_first_stage(own: Tensor, rows: list[int], group: dist.ProcessGroup) -> list[Tensor]:
    """Return on the first stage each stage's output [its rows, width], and on the others none."""
    none = [0] * len(rows)
    incoming = rows if group.rank() == 0 else none
    arrived = own.new_empty(sum(incoming), own.shape[1])
    dist.all_to_all_single(arrived, own.contiguous(), incoming, [len(own), *none[1:]], group)
    return list(arrived.split(incoming))
