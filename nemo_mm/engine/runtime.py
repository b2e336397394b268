"""The process groups, and the few things that all ranks must agree on."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_mm.config.layout import Layout
from nemo_mm.config.schema import TrainerConfig
from nemo_mm.data.workers import usable_cpus
from nemo_mm.engine import cpu_stand_in, fused_gradients, workarounds
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import meet
from nemo_mm.errors import UserError

T = TypeVar("T")
_GRACE_SECONDS = 30


class Runtime:
    def __init__(self, ranks: Ranks, layout: Layout, machine: Machine, trainer: TrainerConfig):
        self.ranks, self.layout, self.machine = ranks, layout, machine
        # The watchdog ends a stuck job first, with a better message than a backend's.
        timeout = timedelta(seconds=trainer.timeout_seconds + _GRACE_SECONDS)
        _set_up_device(machine, ranks)
        workarounds.install()
        self.store = meet(ranks, trainer.startup_timeout_seconds)
        backend = "nccl" if machine.on_gpu else "gloo"
        dist.init_process_group(
            backend, store=self.store, rank=ranks.rank, world_size=ranks.size, timeout=timeout
        )
        parallel_state.initialize_model_parallel(
            layout.tensor,
            layout.pipeline,
            layout.chunks if layout.chunks > 1 else None,
            expert_model_parallel_size=layout.expert,
            distributed_timeout_minutes=timeout.total_seconds() / 60,
        )
        # Small messages between hosts go over gloo, so that they never wait for a GPU.
        self._control: Any = dist.new_group(backend="gloo", timeout=timeout)
        patience = timedelta(seconds=trainer.startup_timeout_seconds + _GRACE_SECONDS)
        self._patient: Any = dist.new_group(backend="gloo", timeout=patience)
        self.checkpoint_group = dist.new_group(backend="gloo", timeout=patience)
        self.tensor_rank: int = parallel_state.get_tensor_model_parallel_rank()
        self.pipeline_rank: int = parallel_state.get_pipeline_model_parallel_rank()
        self.data_rank: int = parallel_state.get_data_parallel_rank()
        self.expert_data_rank: int = parallel_state.get_expert_data_parallel_rank()
        self.seed(0, 0)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # After an error the ranks may be out of step, and taking NCCL's groups down could hang.
        if error is None or (isinstance(error, UserError) and not self.machine.on_gpu):
            self.close()

    @property
    def is_leader(self) -> bool:
        return self.ranks.rank == 0

    def seed(self, seed: int, step: int) -> None:
        """Dropout follows from the seed and the step, so a checkpoint needs no generator state."""
        entropy = np.random.SeedSequence([seed, step, self.pipeline_rank, self.data_rank])
        tensor_parallel.model_parallel_cuda_manual_seed(int(entropy.generate_state(1)[0]))

    def add_up(self, values: Sequence[float]) -> list[float]:
        """Sums over all ranks."""
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self._control)
        return totals.tolist()

    def largest(self, values: Sequence[float]) -> list[float]:
        peaks = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(peaks, dist.ReduceOp.MAX, group=self._control)
        return peaks.tolist()

    def gather(self, value: T) -> list[T]:
        return self._gather(value, self._control)

    def broadcast(self, value: T | None, source: int) -> T:
        values: list[Any] = [value]
        dist.broadcast_object_list(values, source, group=self._patient)
        return values[0]

    def add_up_side_by_side(self, values: Tensor) -> Tensor:
        """On the device, over the data-parallel ranks of this stage."""
        dist.all_reduce(values, group=parallel_state.get_data_parallel_group())
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """A mistake that one rank finds is raised on all. The block must hold no collective."""
        mistake = None
        try:
            yield
        except UserError as error:
            mistake = error
        for found in self._gather(mistake, self._patient):
            if found is not None:
                raise found

    def close(self) -> None:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()

    def _gather(self, value: T, group: Any) -> list[T]:
        values: list[Any] = [None] * self.ranks.size
        dist.all_gather_object(values, value, group=group)
        return values


def _set_up_device(machine: Machine, ranks: Ranks) -> None:
    if machine.on_gpu:
        torch.cuda.set_device(machine.device)
        torch.backends.cudnn.allow_tf32 = False  # float32 means the same as on a CPU
        fused_gradients.install()
        return
    cpu_stand_in.install()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(usable_cpus() // ranks.local_size, 1))
