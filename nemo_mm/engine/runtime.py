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
from nemo_mm.engine import cpu_stand_in, fused_gradients, workarounds
from nemo_mm.engine.machine import Machine, too_few_gpus
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.errors import UserError

T = TypeVar("T")
_GRACE_SECONDS = 30


class Runtime:
    def __init__(
        self,
        ranks: Ranks,
        layout: Layout,
        machine: Machine,
        trainer: TrainerConfig,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """`rendezvous` is the one through which the ranks have met already, if they have."""
        self.ranks, self.layout, self.machine = ranks, layout, machine
        # The watchdog ends a stuck job first, with a better message than a backend's.
        timeout = timedelta(seconds=trainer.timeout_seconds + _GRACE_SECONDS)
        _set_up_device(machine, ranks)
        workarounds.install()
        rendezvous = rendezvous or Rendezvous(ranks, trainer.startup_timeout_seconds)
        rendezvous.choose_gloo_interface()
        _check_own_gpu(machine, ranks, rendezvous)
        self.store = rendezvous.store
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
            create_gloo_process_groups=False,  # they serve Megatron's own save, which we do not use
        )
        # Small messages between hosts go over gloo, so that they never wait for a GPU. Each such
        # group connects every rank with every other, so there are only two: one for each thread.
        patience = max(timeout, timedelta(seconds=trainer.startup_timeout_seconds + _GRACE_SECONDS))
        self._control: Any = dist.new_group(backend="gloo", timeout=patience)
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

    def largest(self, values: Sequence[float]) -> list[float]:
        """All-reduce the maximum of each value, between the hosts."""
        peaks = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(peaks, dist.ReduceOp.MAX, group=self._control)
        return peaks.tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.ranks.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def broadcast(self, value: T | None, source: int) -> T:
        values: list[Any] = [value]
        dist.broadcast_object_list(values, source, group=self._control)
        return values[0]

    def add_up(self, values: Tensor) -> Tensor:
        """All-reduce the sum over all ranks, in place. The host does not wait for a GPU."""
        dist.all_reduce(values)
        return values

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
        for found in self.gather(mistake):
            if found is not None:
                raise found

    def close(self) -> None:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _set_up_device(machine: Machine, ranks: Ranks) -> None:
    if machine.on_gpu:
        torch.cuda.set_device(machine.device)
        torch.backends.cudnn.allow_tf32 = False  # float32 means the same as on a CPU
        # cuDNN's attention takes about a second to plan for each new shape, and ours vary.
        torch.backends.cuda.enable_cudnn_sdp(False)
        fused_gradients.install()
        return
    cpu_stand_in.install()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(ranks.own_cpus())


def _check_own_gpu(machine: Machine, ranks: Ranks, rendezvous: Rendezvous) -> None:
    """Ranks that each see one GPU may all be seeing the same, which NCCL reports obscurely."""
    if machine.on_gpu and ranks.launcher not in (None, "torchrun"):
        own = str(torch.cuda.get_device_properties(machine.device).uuid)
        gpus = rendezvous.all_gather("gpu", own)
        if len(set(gpus)) < len(gpus):
            raise too_few_gpus(ranks, torch.cuda.device_count())
