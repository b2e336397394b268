"""Start the process groups, and offer the collectives through which the ranks agree."""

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

from nemo_mm.config.schema import TrainerConfig
from nemo_mm.engine.default_group import start_default_group
from nemo_mm.engine.device_setup import set_up_device
from nemo_mm.engine.machine import Machine, too_few_gpus
from nemo_mm.engine.mesh import MeshPosition
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.errors import JobError, UserError
from nemo_mm.utils.patching import Patches

T = TypeVar("T")
_GRACE_SECONDS = 30


class Runtime(MeshPosition):
    """Inside this context manager, the process is one rank of a job."""

    def __init__(
        self,
        ranks: Ranks,
        dims: ParallelDims,
        machine: Machine,
        trainer: TrainerConfig,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """Start the process groups. Pass `rendezvous` if the ranks have already met through one."""
        if parallel_state.is_initialized():
            raise JobError("A run is under way in this process. Start the next one after its end.")
        super().__init__(machine, dims)
        self.ranks = ranks
        rendezvous = rendezvous or Rendezvous(ranks, trainer.startup_timeout_seconds)
        with Patches() as patches:
            set_up_device(machine, patches)
            if not machine.on_gpu and "OMP_NUM_THREADS" not in os.environ:
                patches.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(ranks.own_cpus())
            rendezvous.choose_gloo_interface()
            _check_own_gpu(machine, ranks, rendezvous)
            self.store = rendezvous.store
            self._start_groups(trainer, patches)
            self._patches = patches.pop_all()
        self.tp_rank = parallel_state.get_tensor_model_parallel_rank()
        self.cp_rank = parallel_state.get_context_parallel_rank()
        self.pp_rank = parallel_state.get_pipeline_model_parallel_rank()
        self.dp_rank = parallel_state.get_data_parallel_rank()
        self.expert_dp_rank = parallel_state.get_expert_data_parallel_rank()
        self.seed(0, 0)

    def _start_groups(self, trainer: TrainerConfig, patches: Patches) -> None:
        dims = self.dims
        # The watchdog ends a stuck job first, with a better message than a backend's.
        timeout = timedelta(seconds=trainer.timeout_seconds + _GRACE_SECONDS)
        backend = "nccl" if self.machine.on_gpu else "gloo"
        start_default_group(backend, self.store, self.ranks, timeout, patches)
        patches.callback(parallel_state.destroy_model_parallel)
        parallel_state.initialize_model_parallel(
            dims.tp,
            dims.pp,
            dims.vpp if dims.vpp > 1 else None,
            context_parallel_size=dims.cp,
            expert_model_parallel_size=dims.ep,
            distributed_timeout_minutes=timeout.total_seconds() / 60,
            create_gloo_process_groups=False,  # they serve Megatron's own save, which we do not use
        )
        # Small messages between hosts go over gloo, so that they never wait for a GPU. Each such
        # group connects every rank with every other, so there are only two: one for each thread.
        patience = max(timeout, timedelta(seconds=trainer.startup_timeout_seconds + _GRACE_SECONDS))
        self._control: Any = dist.new_group(backend="gloo", timeout=patience)
        self.checkpoint_group = dist.new_group(backend="gloo", timeout=patience)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._patches.__exit__(kind, error, trace)

    @property
    def is_rank_zero(self) -> bool:
        return self.ranks.rank == 0

    def seed(self, seed: int, step: int) -> None:
        """Seed dropout from the seed and the step, so a checkpoint needs no generator state."""
        replica = self.cp_rank * self.dims.dp + self.dp_rank
        entropy = np.random.SeedSequence([seed, step, self.pp_rank, replica])
        tensor_parallel.model_parallel_cuda_manual_seed(int(entropy.generate_state(1)[0]))

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """All-reduce the maximum of each value over all ranks, on the CPU."""
        peaks = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(peaks, dist.ReduceOp.MAX, group=self._control)
        return peaks.tolist()

    def gather(self, value: T) -> list[T]:
        """All-gather one picklable value from each rank, in rank order, on the CPU."""
        values: list[Any] = [None] * self.ranks.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def broadcast(self, value: T | None, source: int) -> T:
        values: list[Any] = [value]
        dist.broadcast_object_list(values, source, group=self._control)
        return values[0]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """All-reduce the sum over all ranks, in place. The host does not wait for a GPU."""
        dist.all_reduce(values)
        return values

    def dp_all_reduce(self, values: Tensor) -> Tensor:
        """All-reduce the sum over this stage's data-parallel ranks, in place on the device."""
        dist.all_reduce(values, group=parallel_state.get_data_parallel_group())
        return values

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """Raise on all ranks a `UserError` that any rank meets in the block.

        All ranks call this. The block must contain no collective.
        """
        local_error = None
        try:
            yield
        except UserError as error:
            local_error = error
        for rank_error in self.gather(local_error):
            if rank_error is not None:
                raise rank_error


def _check_own_gpu(machine: Machine, ranks: Ranks, rendezvous: Rendezvous) -> None:
    """Refuse ranks that each see one GPU but all the same one, which NCCL reports obscurely."""
    if machine.on_gpu and ranks.launcher not in (None, "torchrun"):
        uuid = str(torch.cuda.get_device_properties(machine.device).uuid)
        gpus = rendezvous.all_gather("gpu", uuid)
        if len(set(gpus)) < len(gpus):
            raise too_few_gpus(ranks, torch.cuda.device_count())
