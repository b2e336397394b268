"""Start torch's default process group, or use the one that a user's script has started."""

import sys
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError
from nemo_mm.utils.console import counted
from nemo_mm.utils.patching import Patches


def start_default_group(
    backend: str, store: dist.Store, ranks: Ranks, timeout: timedelta | None, patches: Patches
) -> None:
    """Closing `patches` ends every group that has been made since, and no other."""
    earlier = list(distributed_c10d._world.pg_map)
    if dist.is_initialized():
        _check_fits(backend, ranks)
    else:
        patches.set(sys, "excepthook", sys.excepthook)  # torch replaces it
        dist.init_process_group(
            backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=timeout
        )

    def end_groups(kind: object, error: BaseException | None, trace: object) -> None:
        # After an error the ranks may be out of step, and NCCL's orderly end would wait for ever.
        aborts = error is not None and backend == "nccl" and ranks.size > 1
        end = distributed_c10d._abort_process_group if aborts else dist.destroy_process_group
        new = [group for group in distributed_c10d._world.pg_map if group not in earlier]
        for group in reversed(new) if earlier else [None]:  # None stands for all of them
            end(group)

    patches.push(end_groups)


def _check_fits(backend: str, ranks: Ranks) -> None:
    if dist.get_world_size() != ranks.size or backend not in dist.get_backend_config():
        raise ConfigError(
            f"This process has a process group of {counted(dist.get_world_size(), 'rank')} on "
            f"{dist.get_backend_config()}, but the run needs {ranks.size} on {backend}. Leave "
            "init_process_group to nemo_mm, or start it to match."
        )
